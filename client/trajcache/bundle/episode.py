"""A Bundle's decisions as a training Episode."""

import hashlib
from itertools import takewhile
from typing import Any, NamedTuple

from trajcache.bundle.exchanges import Conversations, Exchange, uses_tools
from trajcache.bundle.left_out import LeftOut
from trajcache.bundle.model import (
    REDACTED,
    SPEC_VERSION,
    TRAINING,
    UNAVAILABLE,
    UNSEALED,
    Bundle,
    Episode,
    Field,
    Node,
    Transition,
)
from trajcache.bundle.turns import Turn
from trajcache.bundle.values import as_text
from trajcache.errors import Refused
from trajcache.messages import json_text, messages_in

_MASKS = (
    "Ids and reward_refs are metadata, outside the loss. Termination is the source's completeness. "
    "Dropped: the harness's and the verifiers' steps, decisions whose action is masked or copied, "
    "runtime-only views, reasoning summaries, bindings, "
    "edges, outcomes, verifier results and reward values, all of which the source Bundle holds. "
    "The id is sha256 over the source's id and this text."
)


def require_training_right(bundle: Bundle) -> None:
    if not bundle.rights.training:
        raise Refused(
            "the training right is not granted; if it is yours to give, export with --rights training"
        )


def to_episode(
    bundle: Bundle, *, reconstruct_views: bool = False, left_out: LeftOut | None = None
) -> Episode:
    require_training_right(bundle)
    left_out = LeftOut() if left_out is None else left_out
    conversations = Conversations(bundle)
    rollouts, claimed = conversations.rollouts, TRAINING in bundle.profiles
    # Other producers claim the profile with the state before a decision as its State View.
    referenced = claimed and not rollouts.notes.training_targets
    transitions, gaps = [], LeftOut()
    for name, (exchange, is_chat, may_refer) in _decisions(conversations).items():
        view = (
            _view(exchange, referenced, reconstruct_views and may_refer)
            if claimed or reconstruct_views
            else None
        )
        if is_chat and not exchange.reply:
            gaps["reply"] += exchange.lacks_reply
        elif not exchange.trainable:
            gaps["masked"] += REDACTED in as_text([exchange.reply, exchange.turn.node.payload])
        elif not view:
            gaps["prompt"] += 1
        elif exchange.reply or not exchange.turn.is_reply_alone:
            rewards = [
                each.reward_id
                for turn in exchange.turns
                for each in rollouts.rewards.get(turn.node.node_id, ())
            ]
            target, outputs = _target(exchange), _outputs(exchange)
            transitions.append(Transition(f"transition:{name}", name, view, target, outputs, rewards))
    left_out.update(gaps)
    if not transitions:
        raise gaps.refusal()
    which = "whose State View is not redacted" if reconstruct_views else "with a recorded State View"
    selection = " ".join(
        [f"Every decision {which}.", _MASKS, *(f"Of these, {note}." for note in gaps.notes())]
    )
    name = hashlib.sha256(f"{bundle.trajectory_id}\n{selection}".encode()).hexdigest()
    return Episode(
        SPEC_VERSION,
        f"episode:{name}",
        bundle.trajectory_id,
        selection,
        bundle.completeness.status,
        transitions,
        [reward.reward_id for rewards in rollouts.rewards.values() for reward in rewards],
        bundle.rights,
        UNSEALED,
    )


class _Decision(NamedTuple):
    """`is_chat`: its model answers in messages, so an action cannot stand in for a reply.

    `has_clean_state`: no verifier has written to the state before it, so that can stand in for a view.
    """

    exchange: Exchange
    is_chat: bool
    has_clean_state: bool


def _decisions(conversations: Conversations) -> dict[str, _Decision]:
    """Each once, by its node. Only one of the rollouts that share a step may show the reply behind it."""
    found: dict[str, _Decision] = {}
    for rollout in conversations.rollouts.tips:
        path = conversations.rollouts.path(rollout)
        exchanges, clean = conversations.of(path), set(takewhile(_is_no_verifiers_write, path))
        is_chat = uses_tools(exchanges) or any(each.has_whole_reply for each in exchanges)
        for exchange in exchanges:
            known = found.get(name := exchange.turn.node.node_id)
            if (
                exchange.turns
                and not exchange.is_input
                and not (known and (known.exchange.reply or not is_chat))
            ):
                found[name] = _Decision(exchange, is_chat, exchange.turn in clean)
    return found


def _is_no_verifiers_write(turn: Turn) -> bool:
    effect = turn.effect
    return turn.owner != "verifier" or not effect or effect.state_before == effect.state_after


def _view(exchange: Exchange, referenced: bool, reconstruct: bool) -> Field | None:
    turn, prompt = exchange.turn, exchange.prompt
    kind, view = turn.view
    if prompt and (view is None or messages_in(view) is not None):
        kind, messages = exchange.view, prompt.messages()
        view = {"messages": messages, "tools": json_text(prompt.tools)} if prompt.tools else messages
    elif kind == "unavailable" and referenced and turn.node.state_before:
        kind, view = "referenced", turn.node.state_before
    elif kind == "unavailable" and reconstruct:
        follows = turn.parent
        while follows and follows.owner != "agent":
            follows = follows.parent
        view = {"state": turn.node.state_before or UNAVAILABLE, "follows": follows and follows.node.node_id}
        kind = "reconstructed"
    elif kind == "unavailable":
        return None
    return Field("model_input", "excluded", _included(view) if kind == "exact" else kind, view)


def _included(value: Any) -> str:
    return "partly_redacted" if REDACTED in repr(value) else "included"


def _target(exchange: Exchange) -> Field:
    turn = exchange.turn
    if exchange.has_whole_reply:
        answer = {"reply": exchange.reply} | exchange.tokens
    else:
        actions = [action for each in exchange.turns for action in each.actions]
        answer = {"actions": actions, "message": turn.said("message")}
    value = {key: item for key, item in answer.items() if item} or turn.node.payload
    return Field("supervised_target", "included", "included", value)


def _outputs(exchange: Exchange) -> list[Field]:
    """Behind a reply, the actions are the harness's reading of it, and so belong to the environment."""
    is_reply = exchange.has_whole_reply
    nodes = [node for turn in exchange.turns if turn.parts for node in [turn.node] * is_reply + turn.parts]
    return [_output(node) for node in nodes] or [_environment("unavailable", UNAVAILABLE)]


def _output(part: Node) -> Field:
    availability = _included(part.payload)
    if part.payload is None or part.payload in (REDACTED, UNAVAILABLE):
        availability = {None: "metadata_only", REDACTED: "redacted", UNAVAILABLE: "unavailable"}[part.payload]
    value = {
        "source_node_id": part.node_id,
        "kind": part.kind,
        "status": part.status,
        "payload": part.payload,
    }
    return _environment(availability, value | ({"state_after": part.state_after} if part.state_after else {}))


def _environment(availability: str, value: Any) -> Field:
    return Field("environment_output", "excluded", availability, value)
