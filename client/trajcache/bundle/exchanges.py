"""A rollout as the model's calls: each prompt with the reply that was recorded for it. None is made up."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from trajcache.bundle.model import REDACTED, UNAVAILABLE, Bundle, Node
from trajcache.bundle.prompts import Prompt, Prompts, tidied
from trajcache.bundle.turns import Rollouts, Turn, output_of, text_of
from trajcache.bundle.values import as_text, member, pick
from trajcache.messages import Message, json_value, messages_in, tool_call, tool_calls_of

# Where a reply is known from: its own record, the view after it, a record of its text, or an imported file.
Evidence = Literal["reply", "next view", "message", "transcript"]


@dataclass(eq=False, slots=True)
class Exchange:
    """One call of the model with the steps that it caused, or an imported transcript's input.

    `view` is `exact`, `reconstructed`, `redacted` or `unavailable`. A reply that is known only from a later
    view may have no turn of its own; `turn` is then the one before it, and `turns` is empty.
    """

    turn: Turn
    turns: list[Turn] = field(default_factory=list)
    view: str = "unavailable"
    prompt: Prompt | None = None
    reply: Message | None = None
    evidence: Evidence | None = None

    @property
    def is_input(self) -> bool:
        return self.turn.node.kind == "input"

    @property
    def has_whole_reply(self) -> bool:
        return self.evidence in ("reply", "next view")

    @property
    def lacks_reply(self) -> bool:
        """Whether something was done that no recorded reply asked for. Files that were put need none."""
        return self.reply is None and any(turn.actions and not turn.only_stores_files for turn in self.turns)

    @property
    def is_copied(self) -> bool:
        return member(self.turn.node.payload, "copied_context") is True

    @property
    def trainable(self) -> bool:
        clean = self.view != "redacted" and REDACTED not in as_text(self.reply)
        # A whole reply is the target, whatever was stored after it, as when a live branch is forked.
        return clean and all(
            turn.trainable or (self.has_whole_reply and turn.only_stores_files and turn is not self.turn)
            for turn in self.turns
        )

    @property
    def tokens(self) -> dict[str, Any]:
        context = self.turn.context if self.turns else None
        return pick(context.payload, "tokens", dict, {}) if context else {}

    def observations(self) -> list[tuple[str | None, Node]]:
        """What came of the reply, each with the call that it answers where that is known."""
        seen = [node for turn in self.turns for node in turn.observations]
        calls = [pick(call, "id", str, "") for call in tool_calls_of(self.reply or {})]
        if self.turn.effect:
            # A step does not say which call it served, so only a single call is certain.
            return [(calls[0] if len(calls) == 1 else None, node) for node in seen]
        return [
            (name if (name := pick(node.payload, "call_id", str, "")) in calls else None, node)
            for node in seen
        ]

    def as_messages(self) -> list[Message]:
        """What it adds to a conversation that has to be put together afterwards."""
        if self.is_input:
            role = "system" if self.turn.node.actor == "system" else "user"
            said = self.turn.node.payload
            first = {"role": role, "content": text_of(pick(said, "message", object, said))}
        elif self.reply:
            first = self.reply
        else:
            return []
        results: dict[str | None, list[str]] = {
            pick(call, "id", str, ""): [] for call in tool_calls_of(first)
        }
        for call, seen in self.observations():
            results.setdefault(call, []).append(output_of(seen))
        return [first] + [
            {"role": "user", "content": "\n".join(texts)}
            if call is None
            else {"role": "tool", "tool_call_id": call, "content": "\n".join(texts or [UNAVAILABLE])}
            for call, texts in results.items()
        ]


class Conversations:
    """Reads a Bundle's rollouts as exchanges. The harness's and the verifiers' steps are in none."""

    def __init__(self, bundle: Bundle) -> None:
        self.rollouts = Rollouts(bundle)
        self._prompts = Prompts(self.rollouts.contexts)

    def of(self, path: list[Turn]) -> list[Exchange]:
        exchanges: list[Exchange] = []
        for turn in path:
            if turn.node.kind == "branch" or turn.owner != "agent":
                continue
            if exchanges and turn.context and turn.context is exchanges[-1].turn.context:
                exchanges[-1].turns.append(turn)
            else:
                exchanges.append(self._exchange(turn))
        exchanges = list(_with_replies_from_views(exchanges))
        if not uses_tools(exchanges):
            # Otherwise the text is only part of a reply, and would teach the model to stop before its call.
            for exchange in exchanges:
                if not exchange.evidence and exchange.turns and (text := exchange.turn.said("message")):
                    exchange.reply = {"role": "assistant", "content": text_of(text)}
                    exchange.evidence = "message"
        return exchanges

    def _exchange(self, turn: Turn) -> Exchange:
        kind, view = turn.view
        exchange = Exchange(turn, [turn], kind)
        if turn.context and messages_in(view) is not None:
            exchange.prompt = self._prompts.of(turn.context)
            exchange.view = kind if exchange.prompt else "redacted"
        elif view is not None:
            exchange.prompt = Prompt([{"role": "user", "content": as_text(view)}], 1)
            exchange.view = kind if isinstance(view, str) else "reconstructed"
        if isinstance(reply := turn.said("reply"), dict):
            exchange.reply, exchange.evidence = tidied(reply) | {"role": "assistant"}, "reply"
        elif reply == REDACTED:
            exchange.reply, exchange.evidence = {"role": "assistant", "content": REDACTED}, "reply"
        elif is_transcribed(turn):
            exchange.evidence = "transcript"
            exchange.reply = None if member(turn.node.payload, "no_model_call") else _transcribed(turn)
        return exchange


def is_transcribed(turn: Turn) -> bool:
    return pick(turn.node.payload, "receipt", str, "") == "no_authoritative_receipt"


def calls_in(turn: Turn) -> list[dict[str, Any]]:
    """A turn's actions in the shape of tool calls. Only a transcript's are the model's own words."""
    return [
        tool_call(
            pick(action, "call_id", str, "") or f"call_{pick(turn.node.payload, 'step', int, 0)}_{at}",
            as_text(action.get("tool", "")),
            pick(action, "arguments", str, "")
            or {key: action[key] for key in ("argv", "cwd", "stdin") if key in action}
            | pick(action, "args", dict, {}),
        )
        for at, action in enumerate(turn.actions)
    ]


def uses_tools(exchanges: list[Exchange]) -> bool:
    """Whether the model was offered tools, or is seen to call one."""
    prompts = [exchange.prompt for exchange in exchanges if exchange.prompt]
    replies = [exchange.reply for exchange in exchanges if exchange.reply]
    return any(prompt.tools for prompt in prompts) or any(
        map(tool_calls_of, [*replies, *(prompts[-1].messages() if prompts else ())])
    )


def is_same_reply(one: Message, other: Message) -> bool:
    """Servers parse a call's arguments before the model sees them again, so their spacing does not count."""

    def meaning(message: Message) -> object:
        calls = [
            (call.get("id"), call["function"]["name"], json_value(call["function"].get("arguments")))
            for call in tool_calls_of(message)
        ]
        return message["role"], text_of(message["content"]), message.get("reasoning_content") or "", calls

    return meaning(one) == meaning(other)


def _transcribed(turn: Turn) -> Message:
    parts = {"reasoning_content": turn.said("reasoning"), "tool_calls": calls_in(turn)}
    said = {"role": "assistant", "content": text_of(turn.said("message") or "")}
    return said | {key: value for key, value in parts.items() if value}


def _with_replies_from_views(exchanges: list[Exchange]) -> Iterator[Exchange]:
    viewed = [at for at, exchange in enumerate(exchanges) if exchange.prompt]
    yield from exchanges[: viewed[0]] if viewed else exchanges
    for start, end in pairwise(viewed):
        yield from _answered_by(exchanges[end], exchanges[start:end])
    yield from exchanges[viewed[-1] :] if viewed else ()


def _answered_by(later: Exchange, stretch: list[Exchange]) -> list[Exchange]:
    """The assistant messages that a view adds to the one before it are the replies in between."""
    first, shown = stretch[0], later.prompt
    assert first.prompt and shown
    if not shown.extends(first.prompt):
        return stretch
    added = enumerate(shown.messages(first.prompt.length), first.prompt.length)
    places = [at for at, message in added if message["role"] == "assistant"]
    if not places and not first.reply and not later.reply and shown.length == first.prompt.length:
        # The same view again: one reply that caused several steps, recorded for each of them.
        later.turn, later.turns = first.turn, [turn for each in [*stretch, later] for turn in each.turns]
        return []
    if not places or places[0] != first.prompt.length:
        return stretch
    if not first.reply:
        # A harness that records its replies would have recorded any others that were the model's.
        stretch = stretch + [Exchange(stretch[-1].turn) for _ in places[len(stretch) :]]
    for exchange, at in zip(stretch, places, strict=False):
        if not exchange.reply:
            exchange.reply, exchange.evidence = shown.shared[at], "next view"
        if (
            not exchange.prompt
            and exchange.view != "redacted"
            and is_same_reply(exchange.reply, shown.shared[at])
        ):
            exchange.prompt, exchange.view = shown.up_to(at), later.view
    answered = stretch[: len(places)]
    for exchange in stretch[len(places) :]:
        if exchange.turn.context:
            answered.append(exchange)
        else:
            answered[-1].turns += exchange.turns
    return answered
