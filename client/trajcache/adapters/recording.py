"""What every adapter records for training: each call of the model, how the rollout ended, and its rewards."""

import logging
import math
import sys
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from msgspec import Struct

from trajcache.adapters.rollout import Rollout
from trajcache.client.blocking import Client
from trajcache.errors import TrajCacheError
from trajcache.messages import Message, tool_call, tool_calls_of
from trajcache.records import Binding, Decision, Outcome, Reward, VerifierResult, VerifierStatus

_MESSAGE_FIELDS = ("role", "name", "content", "reasoning_content", "tool_call_id")
# How many earlier prompts a new one is compared with. Subagents keep several conversations going.
_MOST_REMEMBERED = 16
# The runtime view of a call that is no turn of the agent's own conversation, such as one for a summary.
ASIDE = {"conversation": "aside"}

_log = logging.getLogger(__name__)


class ModelCall(Struct, frozen=True):
    """`after` is the last step that had been taken when the reply came."""

    after: int
    messages: list[Message]
    reply: Message
    tools: list[dict[str, Any]] | None = None
    tokens: Mapping[str, Any] = {}
    reconstructed: bool = False
    aside: bool = False


class Recorder:
    """A call is filed once it is known which of the agent's steps it caused. Every method blocks.

    A record that cannot be stored is logged and never ends the rollout. The export says what it lacks.
    """

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._lock = threading.Lock()
        self._waiting: ModelCall | None = None
        self._filed: deque[tuple[str, ModelCall]] = deque(maxlen=_MOST_REMEMBERED)
        self.calls = 0

    def answered(self, call: ModelCall) -> None:
        with self._lock:
            self._file(call.after)
            self._waiting = call
            self.calls += 1

    def correct(self, call: ModelCall) -> None:
        """More has become known of the last call."""
        with self._lock:
            self._waiting = self._waiting and call

    def end_turn(self, last_step: int | None = None) -> None:
        """The last reply will cause no more steps."""
        with self._lock:
            self._file(self._rollout.steps if last_step is None else last_step)

    def bind(self, **values: Any) -> None:
        if known := {name: value for name, value in values.items() if value}:
            with self._client() as client:
                client.records.add(self._rollout.branch, Binding(known))

    def ended(self, producer: str, status: str, reason: str) -> None:
        self.end_turn()
        with self._client() as client:
            client.records.add(self._rollout.branch, Outcome(status, "runtime", producer, reason=reason))

    def scored(self, verifier: str, version: str, values: Mapping[str, Any], output: Any = None) -> None:
        with self._client() as client:
            record_score(client, self._rollout.branch.id, verifier, version, values, output)

    def _file(self, last_step: int) -> None:
        call, self._waiting = self._waiting, None
        if call is None:
            return
        taken = self._rollout.agent_steps
        caused = taken[bisect_right(taken, call.after) : bisect_right(taken, last_step)]
        earlier, shared = self._continued_by(call)
        view: dict[str, Any] = {"messages": call.messages[shared:]}
        decision = Decision(
            view=view | {"tools": call.tools} if call.tools and not earlier else view,
            continues=earlier,
            reconstructed=call.reconstructed,
            runtime_view=ASIDE if call.aside else None,
            reply=call.reply,
            steps=caused[-1] - caused[0] + 1 if caused else 0,
            **call.tokens,
        )
        with self._client() as client:
            target = self._rollout.branch.at(caused[0] if caused else call.after)
            self._filed.appendleft((client.records.add(target, decision).id, call))

    def _continued_by(self, call: ModelCall) -> tuple[str, int]:
        """So that a conversation is stored once, and not once for each of its turns."""
        for record_id, earlier in self._filed:
            shared = len(earlier.messages)
            if earlier.tools == call.tools and call.messages[:shared] == earlier.messages:
                return record_id, shared
        return "", 0

    @contextmanager
    def _client(self) -> Iterator[Client]:
        try:
            with self._rollout.connected() as client:
                yield client
        except TrajCacheError as error:
            _log.warning("TrajCache could not add a record to %s: %s", self._rollout.branch, error)


def record_score(
    client: Client, branch: str, verifier: str, version: str, values: Mapping[str, Any], output: Any = None
) -> None:
    """A result, and a reward for each of its values by name. They correct what the verifier said before."""
    earlier = {
        (record.kind, body.policy if isinstance(body, Reward) else body.verifier): record.id
        for record in client.records.list(branch, kinds=("verifier_result", "reward"))
        if isinstance(body := record.body, Reward | VerifierResult)
    }
    values = {name: value for name, value in values.items() if _is_known(value)}
    found = VerifierResult(verifier, version, "the task is solved", _status(list(values.values())), output)
    result = client.records.add(branch, found, supersedes=earlier.get(("verifier_result", verifier), ""))
    for name, value in values.items():
        kind = "scalar" if type(value) in (int, float) else "vector" if isinstance(value, list) else "label"
        reward = Reward(name, version, value, (result.id,), verifier, kind)
        client.records.add(branch, reward, supersedes=earlier.get(("reward", name), ""))


def _is_known(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and not math.isfinite(value))


def _status(values: list[Any]) -> VerifierStatus:
    if not values:
        return "error"
    if all(value == 1 for value in values):
        return "pass"
    return "fail" if all(value == 0 for value in values) else "indeterminate"


def chat_message(message: Mapping[str, Any]) -> Message:
    """An OpenAI-style message without what a client or a harness keeps beside the model's input."""
    kept = {name: message[name] for name in _MESSAGE_FIELDS if message.get(name) is not None}
    calls = [
        tool_call(call.get("id") or "", call["function"]["name"], call["function"].get("arguments", ""))
        for call in tool_calls_of(dict(message))
    ]
    return {"content": ""} | kept | ({"tool_calls": calls} if calls else {})


def tokens(
    prompt_token_ids: Sequence[int] | None, token_ids: Sequence[int] | None, logprobs: Sequence[float] | None
) -> dict[str, Any]:
    """A decision's fields. Log probabilities that do not fit their tokens are worse than none."""
    if logprobs and not (all(map(math.isfinite, logprobs)) and len(token_ids or logprobs) == len(logprobs)):
        logprobs = None
    given = {"prompt_token_ids": prompt_token_ids, "token_ids": token_ids, "logprobs": logprobs}
    return {name: tuple(values) for name, values in given.items() if values}


def tokens_in(response: Any) -> dict[str, Any]:
    """From a chat completion, as vLLM sends it or as LiteLLM passes it on."""
    if not (isinstance(response, dict) and response.get("choices")):
        return {}
    choice = response["choices"][0]
    ids = choice.get("token_ids") or (choice.get("provider_specific_fields") or {}).get("token_ids")
    logprobs = [token["logprob"] for token in (choice.get("logprobs") or {}).get("content") or ()]
    return tokens(response.get("prompt_token_ids"), ids, logprobs)


def calling_objects() -> Iterator[Any]:
    """Whose methods led here, nearest first. No framework hands its agent or its trial to a sandbox."""
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        if "self" in frame.f_code.co_varnames[:1] or "self" in frame.f_code.co_cellvars:
            yield frame.f_locals.get("self")
