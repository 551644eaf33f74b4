"""An ATIF transcript as a Bundle. It has no states, admissions or receipts, and none is made up."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from trajcache.bundle.draft import IMPLEMENTATION, VERSION, Draft
from trajcache.bundle.model import CORE, OUTSIDE_SCOPE, UNAVAILABLE, Bundle, Lineage, Rights, Source
from trajcache.bundle.reading import MAX_BYTES
from trajcache.bundle.times import UNKNOWN_TIME, normal_time
from trajcache.bundle.values import as_text, member, pick
from trajcache.errors import InvalidInput, Refused
from trajcache.messages import json_text
from trajcache.text import documents

Content = str | list[dict[str, Any]]

_REPORTER = ("transcript", "external_or_unspecified")
_PER_TOKEN = ("prompt_token_ids", "completion_token_ids", "logprobs")
_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")


class _Agent(Struct):
    name: str
    version: str
    model_name: str | None = None
    tool_definitions: list[dict[str, Any]] | None = None
    extra: dict[str, Any] | None = None


class _Call(Struct):
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any]
    extra: dict[str, Any] | None = None


class _Result(Struct):
    source_call_id: str | None = None
    content: Content | None = None
    subagent_trajectory_ref: list[dict[str, Any]] | None = None


class _Observation(Struct):
    results: list[_Result]


class _Step(Struct):
    step_id: int
    source: Literal["system", "user", "agent"]
    message: Content
    timestamp: str | None = None
    model_name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    observation: _Observation | None = None
    metrics: dict[str, Any] | None = None
    is_copied_context: bool | None = None
    llm_call_count: int | None = None
    extra: dict[str, Any] | None = None


class _Trajectory(Struct):
    agent: _Agent
    steps: Annotated[list[_Step], Meta(min_length=1)]
    schema_version: Annotated[str, Meta(pattern=r"^ATIF-v1\.\d+$")] = "ATIF-v1.8"
    continued_trajectory_ref: str | None = None
    subagent_trajectories: list[Any] | None = None
    extra: dict[str, Any] | None = None


_EXPECTED = "expected ATIF, one object with `agent` and `steps`; `trajctl measure` reads other formats"


def from_atif(file: Path | bytes, rights: Rights | None = None) -> Bundle:
    """`rights` are the importer's to give, but never more than the file says that its source gave."""
    where = str(file) if isinstance(file, Path) else "ATIF"
    data = documents.read_bytes(file, MAX_BYTES) if isinstance(file, Path) else file
    try:
        document = documents.parse(data, where)
    except InvalidInput as error:
        raise InvalidInput(f"{error}; {_EXPECTED}") from None
    if not (member(document, "agent") and "steps" in document):
        raise InvalidInput(f"{where}: {_EXPECTED}")
    trajectories = [document]
    for each in trajectories:
        trajectories += pick(each, "subagent_trajectories", list, [])
        for step in pick(each, "steps", list, []):
            # Token ids would spell out a masked credential, and log probabilities may be infinite.
            for name in _PER_TOKEN:
                pick(step, "metrics", dict, {}).pop(name, None)
    documents.check_values(document, where)
    trajectory = documents.convert(document, _Trajectory, where)
    lineage = _lineage(member(trajectory.extra, "trajcache"), where)
    if lineage and (wider := sorted(set(rights.granted if rights else ()) - set(lineage.rights.granted))):
        raise Refused(f"the file's source does not grant {wider[0]}, and an import cannot add it")
    source = f"sha256:{hashlib.sha256(msgspec.json.encode(document, order='sorted')).hexdigest()}"
    draft = Draft(f"atif-{source[7:31]}")
    draft.scrubber.learn(document)
    _add_steps(draft, trajectory)
    draft.notes.derived_from = lineage
    draft.notes.identifiers["authority_domain"] = (
        "sha256 over the file as compact sorted JSON, without per-token metrics"
    )
    steps = len(trajectory.steps)
    draft.omissions["steps with no State View, state, admission or receipt, which ATIF lacks"] = steps
    draft.omissions["steps whose token ids, log probabilities and extra fields are dropped"] = steps
    draft.omissions["rollouts with no Outcome, which ATIF lacks"] = 1
    goes_on = trajectory.continued_trajectory_ref or (lineage and lineage.completeness == "open")
    return draft.bundle(
        profiles=[CORE],
        source=Source(IMPLEMENTATION, VERSION, f"atif:{source}"),
        selection=f"every step of one {trajectory.schema_version} file",
        still_open="the rollout goes on past this file" if goes_on else "",
        operations=["atif_import"],
        reasoning="included" if any(step.reasoning_content for step in trajectory.steps) else "not_collected",
        rights=rights or (lineage.rights if lineage else Rights.default_and()),
    )


def _lineage(about: Any, where: str) -> Lineage | None:
    if about is None:
        return None
    given = {
        "trajectory_id": member(about, "source_trajectory_id"),
        "digest": None,
        "completeness": member(member(about, "completeness"), "status"),
        "rights": member(about, "rights"),
    }
    return documents.convert(given, Lineage, where, "extra.trajcache")


def _add_steps(draft: Draft, trajectory: _Trajectory) -> None:
    start, agent = draft.context, trajectory.agent
    draft.state(UNAVAILABLE, 0, start)
    draft.states[UNAVAILABLE].availability = "unavailable"
    payload: dict[str, Any] = {"step": 0}
    if trajectory.subagent_trajectories:
        payload["subagent_trajectories"] = draft.scrubber.mask(trajectory.subagent_trajectories)
    if trajectory.continued_trajectory_ref:
        payload["continued_trajectory_ref"] = draft.scrubber.mask_text(trajectory.continued_trajectory_ref)
    draft.node(start, "branch", _REPORTER, "reported", UNKNOWN_TIME, payload, after=UNAVAILABLE)
    harness: dict[str, Any] = {"name": agent.name, "version": agent.version}
    given = {"harness": harness, "model": agent.model_name, "harness_settings": agent.extra}
    bound = draft.scrubber.mask({name: value for name, value in given.items() if value})
    tools = draft.scrubber.mask(
        {"tool_definitions": json_text(agent.tool_definitions)} if agent.tool_definitions else {}
    )
    draft.node(f"{start}/binding", "binding", _REPORTER, "reported", UNKNOWN_TIME, bound | tools)
    draft.edge(start, f"{start}/binding", "depends_on")
    for name in ("task", "environment", "model", "decoding", *bound):
        draft.bindings[name] = {as_text(bound.get(name, UNAVAILABLE))}
    tips = [start]
    for at, step in enumerate(trajectory.steps):
        tips = _add_step(draft, at, step, tips)
        if step.model_name:
            draft.bindings["model"].add(draft.scrubber.mask_text(step.model_name))
    draft.notes.rollouts[start] = tips[0]


def _add_step(draft: Draft, at: int, step: _Step, tips: list[str]) -> list[str]:
    """Returns the nodes that the next step depends on. Results of one step get no order among themselves."""
    mask, stem, time = draft.scrubber.mask, f"{draft.context}/{at + 1}/", _time(draft, at, step.timestamp)
    trail = pick(step.extra, "trajcache", dict, {})
    marks = {"copied_context": step.is_copied_context, "new_conversation": trail.get("new_conversation")}
    payload: dict[str, Any] = {"step": at + 1} | {key: True for key, given in marks.items() if given}
    if step.source == "agent":
        name, actor = stem + "decision", ("agent", "agent")
        said = {"message": step.message, "reasoning": step.reasoning_content}
        context = {
            "view_is": "unavailable",
            "model_output": {key: value for key, value in said.items() if value},
            "metrics": {key: value for key, value in (step.metrics or {}).items() if key in _COUNTS},
        }
        draft.node(stem + "context", "decision_context", actor, "reported", time, mask(context))
        draft.edge(stem + "context", name, "informs")
        actions = [_action(call) for call in step.tool_calls or ()]
        payload |= {"actions": actions, "receipt": "no_authoritative_receipt"}
        # The first release wrote a step's action as if the model had called it.
        if step.llm_call_count == 0 or ("effect" in trail and "reply" not in trail):
            payload["no_model_call"] = True
        draft.node(name, "decision", actor, "proposed", time, mask(payload), before=UNAVAILABLE)
    else:
        name, actor = stem + "input", (step.source, "principal" if step.source == "user" else _REPORTER[1])
        draft.node(name, "input", actor, "reported", time, mask(payload | {"message": step.message}))
    for tip in tips:
        draft.edge(tip, name, "depends_on")
    observations = []
    for index, result in enumerate(step.observation.results if step.observation else ()):
        seen = {"content": UNAVAILABLE if result.content is None else result.content}
        if result.source_call_id:
            seen["call_id"] = result.source_call_id
        if result.subagent_trajectory_ref:
            seen["subagents"] = result.subagent_trajectory_ref
        node = draft.node(
            f"{stem}observation/{index}", "observation", _REPORTER, "reported", time, mask(seen)
        )
        draft.edge(name, node.node_id, "caused_by")
        observations.append(node.node_id)
        for delegate in result.subagent_trajectory_ref or ():
            names = (
                pick(delegate, key, str, "") for key in ("trajectory_id", "trajectory_path", "session_id")
            )
            draft.outside(node, mask(next(filter(None, names), UNAVAILABLE)), "delegated_to", OUTSIDE_SCOPE)
    return observations or [name]


def _action(call: _Call) -> dict[str, Any]:
    action = {"call_id": call.tool_call_id, "tool": call.function_name, "args": call.arguments}
    # A Bundle sorts the keys of `args`, and the model did not.
    written = pick(member(call.extra, "trajcache"), "arguments", str, json_text(call.arguments))
    is_sorted = written == json.dumps(call.arguments, ensure_ascii=False, sort_keys=True)
    return action if is_sorted else action | {"arguments": written}


def _time(draft: Draft, at: int, text: str | None) -> str:
    if text is None:
        draft.omissions[f"steps with no time, shown as {UNKNOWN_TIME}"] += 1
        return UNKNOWN_TIME
    try:
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is None:
            draft.omissions["times with no zone, taken as UTC"] += 1
        return normal_time(moment.isoformat() + ("" if moment.tzinfo else "Z"))
    except ValueError:
        raise InvalidInput(f"field 'steps[{at}].timestamp': {text[:60]!r} is not an ISO 8601 time") from None
