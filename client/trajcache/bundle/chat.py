"""Rollouts as chat messages for trainers, one conversation a line. `weight` is 1 on a target, else 0."""

from collections.abc import Iterator
from typing import Any

from trajcache.bundle.adapting import Judgements, calls_of, origin_of, replies_of
from trajcache.bundle.episode import require_training_right
from trajcache.bundle.model import REDACTED, UNAVAILABLE, Bundle
from trajcache.bundle.turns import Rollouts, Turn, bindings_along, output_of, text_of
from trajcache.bundle.values import as_text, member, pick
from trajcache.errors import Refused

DROPPED = [
    "forks: each rollout repeats the steps that it shares with others",
    "states, deltas and write sets",
    "admissions, receipts, and the difference between a hit and an execution",
    "proposals that never ran, runtime-only views and reasoning summaries",
    "the split of output into streams, and bytes that are not UTF-8 (approximated as text)",
    "State Views not recorded as messages (approximated by the transcript, and marked reconstructed)",
]

Message = dict[str, Any]


def to_chat(bundle: Bundle) -> Iterator[dict[str, Any]]:
    require_training_right(bundle)
    rollouts = Rollouts(bundle)
    if not any(turn.node.kind == "decision" and _is_target(turn) for turn in rollouts.turns.values()):
        raise Refused("no step has an unmasked action to train on")
    return _lines(bundle, rollouts)


def _lines(bundle: Bundle, rollouts: Rollouts) -> Iterator[dict[str, Any]]:
    judgements, origin = Judgements(bundle, rollouts), origin_of(bundle, DROPPED)
    for name in rollouts.tips:
        path = rollouts.path(name)
        about = origin | {"rollout": name, "bindings": bindings_along(path)} | judgements.of(name, path)
        for messages, trace in _conversations(path):
            yield {"messages": messages, "trajcache": about | {"transitions": trace}}


def _is_target(turn: Turn) -> bool:
    return turn.trainable and turn.view[0] != "redacted" and bool(turn.actions or turn.said("message"))


def _as_messages(view: Any) -> list[Message] | None:
    view = member(view, "messages") or view
    shaped = isinstance(view, list) and view and all(pick(item, "role", str, "") for item in view)
    return view if shaped else None


def _conversations(path: list[Turn]) -> Iterator[tuple[list[Message], list[dict[str, Any]]]]:
    """A recorded view is the prompt, word for word. One that does not extend the last starts a new line."""
    messages: list[Message] = []
    trace: list[dict[str, Any]] = []
    for number, turn in enumerate(path):
        if turn.node.kind == "input":
            role = "system" if turn.node.actor == "system" else "user"
            said = turn.node.payload
            messages.append({"role": role, "content": text_of(pick(said, "message", object, said))})
            messages += [{"role": "user", "content": output_of(seen)} for seen in turn.observations]
        if turn.node.kind != "decision":
            continue
        kind, view = turn.view
        if exact := _as_messages(view):
            if trace and not _extends(exact, messages, trace[-1]["message"]):
                yield from _weighted(messages, trace)
                trace = []
            messages = list(exact)
        else:
            kind = "reconstructed"
            if view is not None:
                messages.append({"role": "user", "content": as_text(view)})
        source = {"message": len(messages), "node_id": turn.node.node_id}
        trace.append(source | {"view": kind, "target": _is_target(turn)})
        messages += _exchange(turn, number)
    yield from _weighted(messages, trace)


def _extends(view: list[Message], messages: list[Message], answer: int) -> bool:
    return len(view) > answer and view[:answer] == messages[:answer] and view[answer]["role"] == "assistant"


def _exchange(turn: Turn, number: int) -> list[Message]:
    answer: Message = {"role": "assistant", "content": text_of(turn.said("message") or "")}
    calls = calls_of(turn, number)
    if calls:
        answer["tool_calls"] = [
            {"id": name, "type": "function", "function": {"name": tool, "arguments": as_text(arguments)}}
            for name, tool, arguments in calls
        ]
    replies: dict[str | None, list[str]] = {name: [] for name, _, _ in calls}
    for call, seen in replies_of(turn, calls):
        replies.setdefault(call, []).append(output_of(seen))
    silent = "" if turn.effect else UNAVAILABLE
    return [answer] + [
        {"role": "tool", "tool_call_id": call, "content": "\n".join(texts) if texts else silent}
        if call
        else {"role": "user", "content": "\n".join(texts)}
        for call, texts in replies.items()
    ]


def _weighted(
    messages: list[Message], trace: list[dict[str, Any]]
) -> Iterator[tuple[list[Message], list[dict[str, Any]]]]:
    for entry in trace:
        # A later view gives the answer in its own words, which may have been masked.
        entry["target"] = entry["target"] and REDACTED not in as_text(messages[entry["message"]])
    if targets := {entry["message"] for entry in trace if entry["target"]}:
        weighted = [
            message | {"weight": int(at in targets)} if message["role"] == "assistant" else message
            for at, message in enumerate(messages)
        ]
        yield weighted, trace
