"""Rollouts as chat messages for trainers, one conversation a line. `weight` is 1 on a target, else 0."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from trajcache.bundle.adapting import Judgements, origin_of, place_of
from trajcache.bundle.episode import require_training_right
from trajcache.bundle.exchanges import Conversations, Exchange, is_same_reply
from trajcache.bundle.left_out import LeftOut
from trajcache.bundle.model import Bundle
from trajcache.bundle.prompts import Prompt
from trajcache.bundle.turns import Turn
from trajcache.bundle.values import member
from trajcache.messages import Message, json_value

DROPPED = [
    "forks: each rollout repeats the turns that it shares with others",
    "the harness's and the verifiers' steps, states, deltas and write sets",
    "admissions, receipts, and the difference between a hit and an execution",
    "proposals that never ran, runtime-only views and reasoning summaries",
    "what followed the last reply of each conversation",
]
# How many conversations may be under way at once, as with subagents, before one is begun again on a new line.
_MOST_OPEN = 64


def to_chat(
    bundle: Bundle, *, reconstruct_views: bool = False, left_out: LeftOut | None = None
) -> Iterator[dict[str, Any]]:
    require_training_right(bundle)
    left_out = LeftOut() if left_out is None else left_out
    lines = chat_lines(bundle, reconstruct_views, left_out)
    if (first := next(lines, None)) is None:
        raise left_out.refusal()
    return chain([first], lines)


def chat_lines(bundle: Bundle, reconstruct_views: bool, left_out: LeftOut) -> Iterator[dict[str, Any]]:
    conversations = Conversations(bundle)
    rollouts = conversations.rollouts
    judgements, origin = Judgements(bundle, rollouts), origin_of(bundle, DROPPED)
    for name in rollouts.tips:
        path, gaps = rollouts.path(name), LeftOut()
        exchanges = conversations.of(path)
        place = place_of(name, path)
        _reconstruct_prompts(
            exchanges, json_value(place["bindings"].get("tool_definitions")), reconstruct_views
        )
        lines = [line for line in _lines(exchanges, gaps) if any(each.trainable for each in line)]
        left_out.update(gaps)
        left_out["rollout"] += not lines
        about = place | judgements.of(name, path) | origin | {"left_out": "\n".join(gaps.notes())}
        branch_of = _branches_along(path)
        for line in lines:
            yield _line(line, about, branch_of)


def _reconstruct_prompts(exchanges: list[Exchange], tools: Any, of_any: bool) -> None:
    """An imported transcript has no views, and stands for them itself."""
    last, since = Prompt([], 0, tools), list[Message]()
    for exchange in exchanges:
        if member(exchange.turn.node.payload, "new_conversation"):
            last, since = Prompt([], 0, tools), []
        wanted = exchange.evidence == "transcript" or (of_any and exchange.view == "unavailable")
        if wanted and exchange.reply and not exchange.prompt and (last.length or since):
            exchange.prompt = last.followed_by(since)
            exchange.view = "reconstructed" if exchange.view == "unavailable" else exchange.view
        if exchange.prompt:
            last, since = exchange.prompt, []
        if of_any or exchange.is_input or exchange.evidence == "transcript":
            since += exchange.as_messages()


def _lines(exchanges: list[Exchange], gaps: LeftOut) -> list[list[Exchange]]:
    """A prompt that does not hold an earlier prompt and its reply, as after a summary, starts a new line."""
    lines: list[list[Exchange]] = []
    for exchange in exchanges:
        if not exchange.reply:
            gaps["reply"] += exchange.lacks_reply
        elif not exchange.prompt or not exchange.prompt.length:
            gaps["masked" if exchange.view == "redacted" else "prompt"] += 1
        else:
            gaps["masked"] += not (exchange.trainable or exchange.is_copied)
            if line := next(
                (each for each in lines[: -_MOST_OPEN - 1 : -1] if _goes_on(each[-1], exchange)), None
            ):
                line.append(exchange)
            else:
                lines.append([exchange])
    return lines


def _goes_on(earlier: Exchange, later: Exchange) -> bool:
    before, after = earlier.prompt, later.prompt
    assert before and after and earlier.reply
    return (
        after.length > before.length
        and after.tools == before.tools
        and is_same_reply(after.shared[before.length], earlier.reply)
        and after.extends(before)
    )


def _branches_along(path: list[Turn]) -> dict[Turn, str]:
    taken_by, branch = {}, ""
    for turn in path:
        taken_by[turn] = branch = turn.node.node_id if turn.node.kind == "branch" else branch
    return taken_by


def _line(exchanges: list[Exchange], about: dict[str, Any], branch_of: dict[Turn, str]) -> dict[str, Any]:
    prompt = exchanges[-1].prompt
    assert prompt
    messages = [each | {"weight": 0} if each["role"] == "assistant" else each for each in prompt.messages()]
    transitions = []
    for exchange in exchanges:
        assert exchange.prompt and exchange.reply
        at, target = exchange.prompt.length, exchange.trainable
        messages[at : at + 1] = [exchange.reply | {"weight": int(target)}]
        source = {"message": at, "node_id": exchange.turn.node.node_id, "branch": branch_of[exchange.turn]}
        facts = {"view": exchange.view, "reply": exchange.evidence, "target": target}
        transitions.append(source | facts | exchange.tokens)
    tools = prompt.tools if isinstance(prompt.tools, list) and prompt.tools else None
    line = {"messages": messages} | ({"tools": tools} if tools else {})
    return line | {"trajcache": about | {"transitions": transitions}}
