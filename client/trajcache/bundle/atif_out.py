"""One rollout in Harbor's Agent Trajectory Interchange Format."""

from typing import Any

from trajcache.bundle.adapting import Judgements, calls_of, origin_of, replies_of
from trajcache.bundle.model import UNAVAILABLE, Bundle
from trajcache.bundle.times import UNKNOWN_TIME
from trajcache.bundle.turns import Rollouts, Turn, bindings_along, output_of, text_of
from trajcache.bundle.values import as_text, member, pick
from trajcache.errors import Refused

DROPPED = [
    "other rollouts, and where this one was forked",
    "State Views: a step's message is what the model said, not what it saw",
    "admissions, deltas and write sets",
    "proposals that never ran, superseded records and verifier output",
    "the split of output into streams, and bytes that are not UTF-8 (approximated as text)",
    "images and audio (approximated as text)",
]


def to_atif(bundle: Bundle, rollout: str | None = None) -> dict[str, Any]:
    rollouts = Rollouts(bundle)
    name = rollouts.only(rollout)
    path = rollouts.path(name)
    turns = [turn for turn in path if turn.node.kind != "branch"]
    if not turns:
        raise Refused("the rollout has no steps, and ATIF needs one")
    bound = bindings_along(path)
    harness = bound.get("harness")
    agent = {
        "name": as_text(member(harness, "name") or harness or UNAVAILABLE),
        "version": as_text(member(harness, "version") or UNAVAILABLE),
    }
    if model := bound.get("model"):
        agent["model_name"] = as_text(member(model, "name") or model)
    about = origin_of(bundle, DROPPED) | {"bindings": bound} | Judgements(bundle, rollouts).of(name, path)
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": name,
        "agent": agent,
        "steps": [_step(number, turn) for number, turn in enumerate(turns, 1)],
        "final_metrics": {"total_steps": len(turns)},
        "extra": {"trajcache": about},
    }


def _step(number: int, turn: Turn) -> dict[str, Any]:
    node = turn.node
    step: dict[str, Any] = {"step_id": number}
    # Python's datetime, which ATIF readers use, has no leap seconds.
    if node.timestamp != UNKNOWN_TIME and node.timestamp[17:19] != "60":
        step["timestamp"] = node.timestamp
    calls = []
    if node.kind == "input":
        step["source"] = "system" if node.actor == "system" else "user"
        step["message"] = text_of(pick(node.payload, "message", object, node.payload))
    else:
        calls = calls_of(turn, number)
        withheld = node.payload if isinstance(node.payload, str) else ""
        step |= {"source": "agent", "message": text_of(turn.said("message") or withheld)}
        if reasoning := turn.said("reasoning") or turn.said("reasoning_summary"):
            step["reasoning_content"] = as_text(reasoning)
    if calls:
        step["tool_calls"] = [
            {"tool_call_id": name, "function_name": tool, "arguments": arguments}
            for name, tool, arguments in calls
        ]
    if replies := replies_of(turn, calls):
        results = [({"source_call_id": c} if c else {}) | {"content": output_of(seen)} for c, seen in replies]
        step["observation"] = {"results": results}
    if member(node.payload, "copied_context") is True:
        step["is_copied_context"] = True
    trail: dict[str, Any] = {"node_id": node.node_id}
    if effect := turn.effect:
        trail |= {
            "effect": effect.kind,
            "state_before": effect.state_before,
            "state_after": effect.state_after,
        }
        trail["receipt"] = member(effect.payload, "receipt") or effect.node_id
    step["extra"] = {"trajcache": trail}
    return step
