"""Records a run of mini-swe-agent from its agent's messages, and takes in SWE-bench's verdicts."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minisweagent import __version__
from minisweagent.models.utils.actions_toolcall import BASH_TOOL
from msgspec import Struct

from trajcache.adapters.recording import (
    ModelCall,
    Recorder,
    calling_objects,
    chat_message,
    record_score,
    tokens_in,
)
from trajcache.adapters.rollout import Rollout
from trajcache.client.blocking import Client
from trajcache.messages import Message, tool_call
from trajcache.text.documents import MOST_TRAJECTORY_BYTES, convert, load

_DECODING = ("temperature", "top_p", "top_k", "max_tokens", "seed", "reasoning_effort")


class AgentRecording:
    """`inherited` counts the first messages of a continued conversation, which an earlier branch has recorded."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout, self.recorder = rollout, Recorder(rollout)
        self.inherited = 0
        self._messages: list[Message] | None = None
        self._read = 0
        self._prompt: list[Message] = []
        self._has_tools = False

    def catch_up(self, environment: object) -> None:
        """Call it before each command, and whenever the agent saves itself, which it does after each turn."""
        agent = next((each for each in calling_objects() if _runs_in(each, environment)), None)
        if agent is None:
            return
        if agent.messages is not self._messages:
            if self._messages is None:
                self._bind(agent.model)
            self._messages, self._read, self._prompt = agent.messages, 0, []
        for message in agent.messages[self._read :]:
            self._read += 1
            if self._read > self.inherited:
                self._record(message)
            if message.get("role") != "exit":
                self._prompt.append(_as_chat(message))

    def _bind(self, model: Any) -> None:
        self._has_tools = any(
            name.startswith("BASH_TOOL") for name in vars(sys.modules[type(model).__module__])
        )
        settings = getattr(model.config, "model_kwargs", {})
        self.recorder.bind(
            harness={"name": "mini-swe-agent", "version": __version__},
            model=getattr(model.config, "model_name", None),
            decoding={name: settings[name] for name in _DECODING if name in settings},
        )

    def _record(self, message: Message) -> None:
        extra = message.get("extra", {})
        response = extra.get("response")
        if message.get("role") == "exit":
            reason = extra.get("exit_status") or "exit"
            self.recorder.ended("mini-swe-agent", "completed" if reason == "Submitted" else "failed", reason)
        elif message.get("role") == "assistant" or message.get("object") == "response":
            self._answered(message, response)
        elif extra.get("interrupt_type") == "FormatError" and isinstance(response, dict):
            # The agent drops a reply that it cannot use from the conversation.
            self._answered(response["choices"][0]["message"] if "choices" in response else response, response)
        else:
            self.recorder.end_turn()

    def _answered(self, message: Message, response: Any) -> None:
        reply = _as_chat(message)
        self._has_tools |= "tool_calls" in reply
        tools = [BASH_TOOL] if self._has_tools else None
        self.recorder.answered(
            ModelCall(self._rollout.steps, list(self._prompt), reply, tools, tokens_in(response))
        )


def _runs_in(agent: Any, environment: object) -> bool:
    own = getattr(agent, "__dict__", {})
    return own.get("env") is environment and isinstance(own.get("messages"), list)


def _as_chat(message: Message) -> Message:
    """The models for OpenAI's Responses API keep items in place of chat messages."""
    if message.get("type") == "function_call_output":
        return chat_message(
            {"role": "tool", "tool_call_id": message["call_id"], "content": message["output"]}
        )
    if not isinstance(items := message.get("output"), list):
        parts = message.get("content")
        is_text = isinstance(parts, list) and all(part.get("type") == "input_text" for part in parts)
        return chat_message(message | {"content": _text_in([message])} if is_text else message)
    of_kind = {
        kind: [item for item in items if item.get("type") == kind]
        for kind in ("message", "reasoning", "function_call")
    }
    return chat_message(
        {
            "role": "assistant",
            "content": _text_in(of_kind["message"]),
            "reasoning_content": _text_in(of_kind["reasoning"]) or None,
            "tool_calls": [
                tool_call(each["call_id"], each["name"], each["arguments"])
                for each in of_kind["function_call"]
            ],
        }
    )


def _text_in(items: list[Message]) -> str:
    return "".join(part.get("text", "") for item in items for part in item.get("content") or ())


class _Report(Struct):
    resolved_ids: list[str]
    unresolved_ids: list[str]
    empty_patch_ids: list[str] = []


class _Branch(Struct):
    branch: str


class _Info(Struct):
    trajcache: _Branch
    config: dict[str, dict[str, Any] | str]


class _Trajectory(Struct):
    info: _Info


def record_report(output: Path, report: Path) -> Iterator[tuple[str, int]]:
    """Reward each instance of a batch that SWE-bench's evaluation judged. Yields those that it did."""
    judged = convert(load(report), _Report, str(report))
    rewards = dict.fromkeys([*judged.unresolved_ids, *judged.empty_patch_ids], 0) | dict.fromkeys(
        judged.resolved_ids, 1
    )
    for path in sorted(output.glob("*/*.traj.json")):
        instance = path.parent.name
        if instance in rewards and path.name == f"{instance}.traj.json":
            info = convert(load(path, MOST_TRAJECTORY_BYTES), _Trajectory, str(path)).info
            options = info.config.get("environment")
            with Client(options.get("address") if isinstance(options, dict) else None) as client:
                record_score(client, info.trajcache.branch, "swe-bench", "1", {"reward": rewards[instance]})
            yield instance, rewards[instance]
