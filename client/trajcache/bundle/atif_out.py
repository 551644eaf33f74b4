"""One rollout in Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from typing import Any

from trajcache.bundle.adapting import Judgements, origin_of, place_of
from trajcache.bundle.exchanges import Conversations, Exchange, calls_in
from trajcache.bundle.left_out import LeftOut
from trajcache.bundle.model import UNAVAILABLE, Bundle, Node
from trajcache.bundle.prompts import Prompt
from trajcache.bundle.times import UNKNOWN_TIME
from trajcache.bundle.turns import Turn, output_of, text_of
from trajcache.bundle.values import as_text, member, pick
from trajcache.errors import Refused
from trajcache.messages import Message, json_text, json_value, tool_calls_of

DROPPED = [
    "other rollouts, and the harness's and the verifiers' steps",
    "admissions, deltas and write sets",
    "proposals that never ran, superseded records and verifier output",
    "the split of output into streams, and bytes that are not UTF-8 (approximated as text)",
    "images and audio (approximated as text)",
]
_METRICS = {
    "prompt_token_ids": "prompt_token_ids",
    "token_ids": "completion_token_ids",
    "logprobs": "logprobs",
}

Step = dict[str, Any]


def to_atif(bundle: Bundle, rollout: str | None = None, *, left_out: LeftOut | None = None) -> dict[str, Any]:
    left_out = LeftOut() if left_out is None else left_out
    conversations = Conversations(bundle)
    for document in _documents(bundle, conversations, [conversations.rollouts.only(rollout)], left_out):
        return document
    raise Refused("the agent has no steps, and ATIF needs one")


def atif_documents(bundle: Bundle, left_out: LeftOut) -> Iterator[dict[str, Any]]:
    """One for each rollout."""
    conversations = Conversations(bundle)
    return _documents(bundle, conversations, list(conversations.rollouts.tips), left_out)


def _documents(
    bundle: Bundle, conversations: Conversations, names: list[str], left_out: LeftOut
) -> Iterator[dict[str, Any]]:
    judgements, origin = Judgements(bundle, conversations.rollouts), origin_of(bundle, DROPPED)
    for name in names:
        path = conversations.rollouts.path(name)
        exchanges = conversations.of(path)
        transcript = _Transcript(not any(each.reply for each in exchanges), bundle.rights.training)
        for exchange in exchanges:
            transcript.add(exchange)
        left_out.update(transcript.gaps)
        left_out["rollout"] += not transcript.steps
        if transcript.steps:
            place = place_of(name, path)
            about = (
                place | judgements.of(name, path) | origin | {"left_out": "\n".join(transcript.gaps.notes())}
            )
            yield {
                "schema_version": "ATIF-v1.8",
                "session_id": name,
                "agent": _agent(place["bindings"], transcript.tools),
                "steps": [{"step_id": number} | step for number, step in enumerate(transcript.steps, 1)],
                "final_metrics": {"total_steps": len(transcript.steps)},
                "extra": {"trajcache": about},
            } | _embedded(path[0].node)


def _agent(bound: dict[str, Any], tools: Any) -> dict[str, Any]:
    harness = bound.get("harness")
    agent: dict[str, Any] = {
        "name": as_text(member(harness, "name") or harness or UNAVAILABLE),
        "version": as_text(member(harness, "version") or UNAVAILABLE),
    }
    if model := bound.get("model"):
        agent["model_name"] = as_text(member(model, "name") or model)
    tools = tools or json_value(bound.get("tool_definitions"))
    if tools and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        agent["tool_definitions"] = tools
    return agent


def _embedded(start: Node) -> dict[str, Any]:
    """What an imported file's references to other trajectories lead to."""
    found = {
        "subagent_trajectories": pick(start.payload, "subagent_trajectories", list, []),
        "continued_trajectory_ref": pick(start.payload, "continued_trajectory_ref", str, ""),
    }
    return {key: value for key, value in found.items() if value}


class _Transcript:
    """Each prompt adds the messages that the steps so far lack. With no replies at all, it lists the actions."""

    def __init__(self, lists_actions: bool, is_for_training: bool) -> None:
        self._lists_actions, self._is_for_training = lists_actions, is_for_training
        self.steps: list[Step] = []
        self.gaps = LeftOut()
        self.tools: Any = None
        self._shown: Prompt | None = None
        self._answered = False

    def add(self, exchange: Exchange) -> None:
        if exchange.prompt:
            self._show(exchange.prompt)
        turn = exchange.turn
        if exchange.is_input:
            said = exchange.as_messages()[0]
            self.steps.append({"source": said["role"], "message": said["content"]} | _facts(exchange))
        elif exchange.reply:
            step = _agent_step(exchange.reply) | _facts(exchange)
            if not exchange.trainable:
                step["is_copied_context"] = True
                self.gaps["masked"] += not exchange.is_copied
            if "reasoning_content" not in step and (summary := turn.said("reasoning_summary")):
                step["extra"]["trajcache"]["reasoning_summary"] = as_text(summary)
            if metrics := {_METRICS[key]: value for key, value in exchange.tokens.items() if key in _METRICS}:
                step["metrics"] = metrics
            self.steps.append(step)
            self._answered = bool(exchange.prompt) or self._answered
        elif self._lists_actions or exchange.evidence == "transcript":
            self.steps += [self._action_step(turn) for turn in exchange.turns if not turn.is_reply_alone]
            self.gaps["reply"] += exchange.lacks_reply and self._is_for_training
        else:
            self.gaps["reply"] += exchange.lacks_reply

    def _action_step(self, turn: Turn) -> Step:
        """What was done, marked as no call of the model."""
        done = {"content": turn.said("message") or "", "tool_calls": calls_in(turn)}
        step = _agent_step(done) | _facts(Exchange(turn, [turn], reply=done)) | {"llm_call_count": 0}
        # Harbor's own exporter goes by this mark alone.
        return step | {"is_copied_context": True} if self._is_for_training else step

    def _show(self, prompt: Prompt) -> None:
        shown, first = self._shown, len(self.steps)
        goes_on = bool(shown and prompt.extends(shown))
        added = prompt.messages(shown.length if shown and goes_on else 0)
        if goes_on and self._answered:
            if goes_on := bool(added) and added[0]["role"] == "assistant":
                del added[0]
                # What the model was shown takes the place of what the sandbox printed.
                self.steps[-1].pop("observation", None)
            else:
                added = prompt.messages()
        for message in added:
            self._add_message(message)
        if shown and not goes_on and self.steps[first:]:
            self.steps[first]["extra"] = {"trajcache": {"new_conversation": True}}
        self._shown, self._answered, self.tools = prompt, False, prompt.tools or self.tools

    def _add_message(self, message: Message) -> None:
        role, text = message["role"], text_of(message["content"])
        if role == "assistant":
            self.steps.append(_agent_step(message) | {"is_copied_context": True})
        elif role == "tool" and self.steps:
            step, call = self.steps[-1], message.get("tool_call_id")
            known = any(each["tool_call_id"] == call for each in step.get("tool_calls", ()))
            result = ({"source_call_id": call} if known else {}) | {"content": text}
            step.setdefault("observation", {"results": []})["results"].append(result)
        else:
            self.steps.append(
                {"source": "system" if role in ("system", "developer") else "user", "message": text}
            )


def _agent_step(reply: Message) -> Step:
    step: Step = {"source": "agent", "message": text_of(reply["content"])}
    if reasoning := reply.get("reasoning_content"):
        step["reasoning_content"] = as_text(reasoning)
    for call in tool_calls_of(reply):
        written = json_text(call["function"].get("arguments", {}))
        arguments = json_value(written)
        entry = {
            "tool_call_id": as_text(call.get("id") or ""),
            "function_name": call["function"]["name"],
            "arguments": arguments if isinstance(arguments, dict) else {},
        }
        if json_text(entry["arguments"]) != written:
            entry["extra"] = {"trajcache": {"arguments": written}}
        if not isinstance(arguments, dict):
            step["is_copied_context"] = True  # ATIF cannot hold what the model wrote.
        step.setdefault("tool_calls", []).append(entry)
    return step


def _facts(exchange: Exchange) -> Step:
    """When it happened, what came of it, and where it is in the Bundle."""
    node, step = exchange.turn.node, Step()
    # Python's datetime, which ATIF readers use, has no leap seconds.
    if node.timestamp != UNKNOWN_TIME and node.timestamp[17:19] != "60":
        step["timestamp"] = node.timestamp
    # Without a tool call, the steps behind a whole reply are the harness's way of carrying it out.
    is_carried_out = exchange.has_whole_reply and not tool_calls_of(exchange.reply or {})
    if not is_carried_out and (results := [_result(call, seen) for call, seen in exchange.observations()]):
        step["observation"] = {"results": results}
    if exchange.is_copied:
        step["is_copied_context"] = True
    trail: dict[str, Any] = {"node_id": node.node_id}
    if member(node.payload, "new_conversation"):
        trail["new_conversation"] = True
    if exchange.evidence and exchange.evidence != "transcript":
        trail["reply"] = exchange.evidence
    if effects := [turn.effect for turn in exchange.turns if turn.effect]:
        trail |= {
            "effect": effects[0].kind,
            "state_before": effects[0].state_before,
            "state_after": effects[-1].state_after,
            "receipt": member(effects[0].payload, "receipt") or effects[0].node_id,
        }
    return step | {"extra": {"trajcache": trail}}


def _result(call: str | None, seen: Node) -> dict[str, Any]:
    result: dict[str, Any] = {"source_call_id": call} if call else {}
    if delegates := pick(seen.payload, "subagents", list, []):
        result["subagent_trajectory_ref"] = delegates
    return result if member(seen.payload, "content") == UNAVAILABLE else result | {"content": output_of(seen)}
