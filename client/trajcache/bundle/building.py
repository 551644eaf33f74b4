"""History to Bundle, and what the result may truly claim."""

from collections import defaultdict

from trajcache import records
from trajcache.bundle.credentials import Scrubber
from trajcache.bundle.draft import IMPLEMENTATION, VERSION, Draft
from trajcache.bundle.hashed_secrets import HashedSecrets
from trajcache.bundle.model import CORE, EVALUATION, TRAINING, UNAVAILABLE, Bundle, Rights, Source
from trajcache.bundle.record_nodes import RecordNodes, causes_no_step, gather
from trajcache.bundle.source import History, Part, Selection
from trajcache.bundle.step_nodes import StepNodes
from trajcache.bundle.values import member
from trajcache.names import BranchId
from trajcache.records import Record

EXPECTED_BINDINGS = ("task", "model", "harness", "decoding")

_IDENTIFIERS = {
    "state": "BLAKE3 over the trajcache 1 state encoding: the content name, a dot, and the stamp",
    "environment": "BLAKE3 over the trajcache 1 fingerprint encoding",
}


def build(
    history: History,
    selection: Selection,
    rights: Rights | None = None,
    *,
    write_sets: bool = True,
    patches: bool = False,
) -> Bundle:
    """Reads the history and changes nothing. The same history gives the same Bundle."""
    rights = rights or Rights.default_and()
    draft = Draft(str(selection.context), Scrubber(hashed=HashedSecrets(history.hash_secret)))
    steps = StepNodes(history, draft, write_sets, patches)
    recorded = RecordNodes(draft, steps, gather(history, selection.parts))
    _survey(selection.parts, steps, recorded)
    if draft.scrubber.hashed:
        # A secret may stand in text that came before the first step to be given it.
        draft.scrubber.seeking = True
        _survey(selection.parts, steps, recorded)
    for part in selection.parts:
        steps.add(part)
    steps.join_starts()
    recorded.add()

    rollouts = _rollouts(selection.parts, recorded.current)
    # A verifier's or the harness's steps may follow the end.
    concluded = {
        record.branch
        for record in recorded.current
        if isinstance(record.body, records.Outcome)
        and record.body.terminal
        and record.step >= steps.last_agent_step.get(record.branch, 0)
    }
    unconcluded = [part for part in rollouts if part.branch.id not in concluded]
    running = [p for p in unconcluded if p.branch.released_ns is None or p.until < p.branch.length]
    unbound = _declare_bindings(draft, steps, selection.parts, rollouts, recorded.current)
    draft.omissions["steps whose State View was not recorded"] = len(steps.agent_steps - recorded.viewed)
    draft.omissions["ended rollouts with no terminal Outcome"] = len(unconcluded) - len(running)
    _write_notes(draft, steps, rollouts, unbound)

    profiles = [CORE]
    if not unconcluded and "task" not in unbound and _all_verified(rollouts, recorded.current):
        profiles.append(EVALUATION)
    if rights.training and recorded.viewed:
        profiles.append(TRAINING)
        draft.notes.training_targets = "the decisions that a decision_context with a view informs"
    sequences = [node.sequence for node in draft.nodes if node.sequence is not None]
    return draft.bundle(
        profiles=profiles,
        source=Source(IMPLEMENTATION, VERSION, history.domain, min(sequences), max(sequences)),
        selection=selection.rule,
        still_open=f"rollouts with no terminal Outcome and no release: {len(running)}" if running else "",
        operations=["causal_projection", "entropy_masking"],
        reasoning="included" if any(map(_has_reasoning, recorded.current)) else "not_collected",
        rights=rights,
    )


def _has_reasoning(record: Record) -> bool:
    return isinstance(record.body, records.Decision) and bool(member(record.body.reply, "reasoning_content"))


def _survey(parts: list[Part], steps: StepNodes, recorded: RecordNodes) -> None:
    for part in parts:
        steps.survey(part)
    recorded.survey()


def _rollouts(parts: list[Part], current: list[Record]) -> list[Part]:
    """A trunk that forks take over at its last step is no rollout of its own, unless it was judged as one."""
    continued = {(part.branch.parent, part.branch.forked_at) for part in parts}
    judged = {
        record.branch for record in current if record.kind in ("outcome", "reward") or causes_no_step(record)
    }
    return [
        part
        for part in parts
        if not part.inherited and (part.branch.id in judged or (part.branch.id, part.until) not in continued)
    ]


def _all_verified(rollouts: list[Part], current: list[Record]) -> bool:
    verified = {record.branch for record in current if record.kind == "verifier_result"}
    return all(part.branch.id in verified for part in rollouts)


def _declare_bindings(
    draft: Draft, steps: StepNodes, parts: list[Part], rollouts: list[Part], current: list[Record]
) -> list[str]:
    """Mark the bindings that some rollout lacks, and return their names."""
    since: dict[BranchId | None, dict[str, int]] = defaultdict(dict)
    for record in current:
        for name in record.body.values if isinstance(record.body, records.Binding) else ():
            since[record.branch][name] = min(record.step, since[record.branch].get(name, record.step))
    for branch in (part.branch for part in parts):
        for name, label in ("job", branch.job), ("task", branch.task):
            if label:
                since[branch.id][name] = branch.forked_at
                draft.bindings.setdefault(name, set()).add(draft.scrubber.mask_text(label))
        for name, step in since[branch.parent].items():
            if step <= branch.forked_at:
                since[branch.id][name] = min(step, since[branch.id].get(name, step))
    unbound = [n for n in EXPECTED_BINDINGS if any(n not in since[part.branch.id] for part in rollouts)]
    for name in unbound:
        draft.bindings.setdefault(name, set()).add(UNAVAILABLE)
    observed = {
        "environment": {fingerprint.hex() for fingerprint in steps.environments},
        "base_state": {str(part.branch.base) for part in parts if not part.branch.parent},
        "tool": steps.tools,
    }
    for name, values in observed.items():
        draft.bindings.setdefault(name, set()).update(values)
    return unbound


def _write_notes(draft: Draft, steps: StepNodes, rollouts: list[Part], unbound: list[str]) -> None:
    notes = draft.notes
    notes.identifiers |= _IDENTIFIERS
    notes.resources = {name: total for name, total in steps.totals.items() if total}
    notes.uncontrolled = ["the clock", "scheduling and machine load", "the kernel's random numbers"]
    if steps.totals["networked"]:
        notes.uncontrolled.append("the network")
    notes.uncontrolled += [f"the {name} binding, which was not recorded" for name in unbound]
    for part in rollouts:
        if position := steps.position(part.branch.id, part.until):
            last_reply = steps.replies_before.get((part.branch.id, part.until + 1))
            notes.rollouts[str(part.branch.id)] = last_reply or position.node
