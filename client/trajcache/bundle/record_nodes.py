"""Bindings, decisions, outcomes, verifier results and rewards as nodes and as a Bundle's own records."""

from itertools import takewhile
from typing import Any

from msgspec.structs import asdict

from trajcache import records
from trajcache.bundle import model
from trajcache.bundle.decision_payloads import TOKENS, DecisionPayloads
from trajcache.bundle.draft import CALLER, RUNTIME, Actor, Draft
from trajcache.bundle.model import OUTSIDE_SCOPE, REDACTED, UNAVAILABLE, Node
from trajcache.bundle.source import History, Part
from trajcache.bundle.step_nodes import (
    Position,
    StepNodes,
    granted,
    proposed,
    receipt_facts,
    receipt_id,
    stream_value,
)
from trajcache.bundle.times import time_of
from trajcache.bundle.values import CUT, as_text
from trajcache.names import BranchId
from trajcache.records import RECORD_PREFIX, Record, citations


def gather(history: History, parts: list[Part]) -> list[Record]:
    """The records about the selected steps, with all that they cite or correct, oldest first."""
    found = {
        record.id: record
        for part in parts
        for record in history.records(part.branch.id)
        if _concerns(record, part)
    }
    waiting = list(found.values())
    corrections: dict[BranchId, dict[str, str]] = {}
    for record in waiting:
        # A correction lies on the branch of the record that it corrects, which may not be selected.
        if record.branch not in corrections:
            corrections[record.branch] = {each.supersedes: each.id for each in history.records(record.branch)}
        correction = corrections[record.branch].get(record.id, "")
        for name in (*citations(record.body), record.supersedes, correction):
            if name.startswith(RECORD_PREFIX) and name not in found and (cited := history.record(name)):
                found[name] = cited
                waiting.append(cited)
    return sorted(found.values(), key=lambda record: (record.sequence, record.id))


def _concerns(record: Record, part: Part) -> bool:
    body = record.body
    whole = not part.inherited and part.until == part.branch.length
    if isinstance(body, records.Decision):
        return record.step <= part.until + whole
    about_the_rollout = isinstance(body, records.Outcome) or (
        isinstance(body, records.Reward) and not body.per_step
    )
    return record.step <= part.until and not (part.inherited and about_the_rollout)


def causes_no_step(record: Record) -> bool:
    body = record.body
    return isinstance(body, records.Decision) and body.proposal is None and not body.steps


class RecordNodes:
    def __init__(self, draft: Draft, steps: StepNodes, found: list[Record]) -> None:
        self._draft, self._steps, self._mask = draft, steps, draft.scrubber.mask_text
        self._records = {record.id: record for record in found}
        self._corrections = {record.supersedes: record.id for record in found if record.supersedes}
        self.current = [record for record in found if record.id not in self._corrections]
        self.viewed: set[str] = set()
        self._payloads = DecisionPayloads(draft.scrubber)
        # For each reply that caused no step, the one before it at the same place.
        self._follows: dict[str, str | None] = {}
        for record in sorted(filter(causes_no_step, self.current), key=self._first_sequence):
            self._follows[record.id] = steps.replies_before.get((record.branch, record.step))
            steps.replies_before[record.branch, record.step] = f"{record.id}/decision"

    def survey(self) -> None:
        scrubber = self._draft.scrubber
        self._steps.survey_outside({record.branch for record in self._records.values()})
        for record in self._records.values():
            scrubber.learn([value for name, value in asdict(record.body).items() if name not in TOKENS])
            if isinstance(record.body, records.VerifierResult) and (run := record.body.run):
                scrubber.learn_action(run.action)
                scrubber.learn_text(b"\n".join((run.stdout, run.stderr)))

    def add(self) -> None:
        self._draft.notes.superseded_by = self._corrections
        for record in self._records.values():
            match record.body:
                case records.Binding() as body:
                    node = self._binding(record, body)
                case records.Decision() as body:
                    node = self._decision(record, body)
                case records.Outcome() as body:
                    node = self._outcome(record, body)
                case records.VerifierResult() as body:
                    node = self._verifier_result(record, body)
                case records.Reward() as body:
                    node = self._reward(record, body)
            self._link_citations(record, node)

    def _first_sequence(self, record: Record) -> int:
        """A correction takes the place of what it corrects."""
        while record.supersedes in self._records:
            record = self._records[record.supersedes]
        return record.sequence

    def _node(self, record: Record, kind: str, actor: Actor, payload: Any = None, suffix: str = "") -> Node:
        time = time_of(record.time_ns)
        return self._draft.node(
            record.id + suffix,
            kind,
            actor,
            "recorded",
            time,
            payload,
            topic="record",
            sequence=record.sequence,
        )

    def _anchor(self, node: Node, record: Record, relation: str, step: int | None = None) -> Position | None:
        step = record.step if step is None else step
        if position := self._steps.position(record.branch, step):
            self._draft.edge(position.node, node.node_id, relation)
        else:
            self._draft.outside(node, f"{record.branch}@{step}", relation, OUTSIDE_SCOPE)
        return position

    def _link_citations(self, record: Record, node: Node) -> None:
        relation = {"decision": "joins", "reward": "derived_from"}.get(record.kind, "cites")
        for name in dict.fromkeys(citations(record.body)):
            if name in self._records:
                self._draft.edge(name, record.id, relation)
            elif record.kind == "decision":
                self._draft.outside(node, self._mask(name), "triggered_by", OUTSIDE_SCOPE)
        if record.supersedes in self._records:
            self._draft.edge(record.supersedes, record.id, "supersedes")
        self._draft.declare_masking(record.id)

    def _binding(self, record: Record, body: records.Binding) -> Node:
        values = self._draft.scrubber.mask(body.values)
        node = self._node(record, "binding", CALLER, values)
        self._anchor(node, record, "depends_on")
        for name, value in values.items() if record.id not in self._corrections else ():
            known = self._draft.bindings.setdefault(name, set())
            if value is not None:
                known.add(as_text(value))
        return node

    def _decision(self, record: Record, body: records.Decision) -> Node:
        draft, actor = self._draft, (self._mask(body.actor), "agent")
        caused = (self._steps.position(record.branch, record.step + at) for at in range(body.steps))
        decisions = [position.decision for position in takewhile(bool, caused) if position]
        payload = self._payloads.of(record.id, body, any(name in draft.redacted for name in decisions))
        node = self._node(record, "decision_context", actor, payload)
        before = self._anchor(node, record, "depends_on", record.step - 1)
        if body.continues in self._records:
            draft.edge(body.continues, record.id, "continues")
        if body.proposal is not None:
            self._unexecuted(record, body, actor, before)
            return node
        if before and record.id in self._follows:
            decisions.append(self._reply_alone(record, actor, before))
        for decision in decisions:
            draft.edge(record.id, decision, "informs")
        if body.view is not None and record.id not in self._corrections:
            self.viewed.update(decisions)
        return node

    def _reply_alone(self, record: Record, actor: Actor, at: Position) -> str:
        """A decision with no action, between the steps that it came between."""
        node = self._node(record, "decision", actor, {"actions": []}, "/decision")
        node.status, node.state_before = "proposed", str(at.state)
        self._draft.edge(self._follows[record.id] or at.node, node.node_id, "depends_on")
        return node.node_id

    def _unexecuted(self, record: Record, body: records.Decision, actor: Actor, at: Position | None) -> None:
        call = {"proposal": self._draft.scrubber.mask(body.proposal)}
        proposal = self._node(record, "proposal", actor, call, "/proposal")
        proposal.status, proposal.state_before = "not_executed", str(at.state) if at else None
        self._draft.edge(record.id, proposal.node_id, "informs")
        if body.denied:
            denial = self._node(
                record, "admission", CALLER, {"reason": self._mask(body.denied)}, "/admission"
            )
            denial.status = "denied"
            self._draft.edge(proposal.node_id, denial.node_id, "triggered_by")

    def _outcome(self, record: Record, body: records.Outcome) -> Node:
        mask = self._mask
        reason = body.reason or (UNAVAILABLE if body.terminal else None)
        given = {"termination_reason": reason, "budget": body.budget, "value": body.value}
        value = self._draft.scrubber.mask({key: item for key, item in given.items() if item is not None})
        self._draft.outcomes.append(
            model.OutcomeRow(
                record.id,
                str(record.branch),
                mask(body.producer),
                body.authority,
                mask(body.status),
                body.terminal,
                [mask(name) for name in body.evidence],
                record.id,
                value or None,
            )
        )
        node = self._node(record, "outcome", (mask(body.producer), body.authority))
        self._anchor(node, record, "depends_on")
        return node

    def _verifier_result(self, record: Record, body: records.VerifierResult) -> Node:
        draft, mask = self._draft, self._mask
        evidence = [body.state, *map(mask, body.evidence)]
        output = {"scope": f"{record.branch}@{record.step}", "state": body.state}
        if run := body.run:
            receipt = self._verifier_run(record, run, body.state)
            evidence.insert(1, receipt)
            streams = {"stdout": stream_value(draft, run.stdout), "stderr": stream_value(draft, run.stderr)}
            # The daemon masked and cut this output before it stored it.
            if REDACTED.encode() in run.stdout + run.stderr:
                draft.scrubber.withheld()
            draft.omissions["verifier output cut short"] += CUT in run.stdout + run.stderr
            output |= receipt_facts(run) | streams | {"receipt": receipt}
            draft.edge(receipt, record.id, "caused_by")
        else:
            output |= {"receipt": "no_authoritative_receipt", "environment": UNAVAILABLE}
        if body.output is not None:
            output["value"] = draft.scrubber.mask(body.output)
        name = mask(body.verifier)
        draft.verifier_results.append(
            model.VerifierResultRow(
                record.id,
                name,
                mask(body.version),
                mask(body.checked_property),
                evidence,
                body.status,
                output,
                record.id,
            )
        )
        node = self._node(record, "verification", (name, "verifier" if run else "external_or_unspecified"))
        node.state_before = draft.state(body.state, record.step, record.id)
        self._anchor(node, record, "verifies")
        return node

    def _verifier_run(self, record: Record, run: records.VerifierRun, state: str) -> str:
        draft, name = self._draft, receipt_id(run.execution_id)
        if self._steps.holds_receipt(run.execution_id):  # The throwaway branch itself is being exported.
            return name
        grant = granted(draft.scrubber, run.action) | {"actions": [proposed(draft.scrubber, run.action)]}
        grant["reason"] = "a verifier always executes, on a throwaway branch"
        time = time_of(run.started_ns)
        admission = draft.node(
            f"{record.id}/admission", "admission", RUNTIME, "admitted", time, grant, topic="verifier"
        )
        self._anchor(admission, record, "verifies")
        facts, before = receipt_facts(run), draft.state(state, record.step, name)
        draft.node(name, "effect_receipt", RUNTIME, "discarded", time, facts, topic="verifier", before=before)
        draft.edge(admission.node_id, name, "caused_by")
        return name

    def _reward(self, record: Record, body: records.Reward) -> Node:
        mask = self._mask
        target = str(record.branch)
        if body.per_step:
            position = self._steps.position(record.branch, record.step)
            target = position.decision if position and position.decision else f"{target}@{record.step}"
        self._draft.rewards.append(
            model.RewardRecord(
                record.id,
                mask(body.policy),
                mask(body.version),
                list(body.sources),
                str(record.branch),
                target,
                mask(body.signal_type),
                self._draft.scrubber.mask(body.value),
                mask(body.aggregation),
                mask(body.producer),
                time_of(record.time_ns),
                body.timing or "retrospective",
            )
        )
        return self._node(record, "reward", (mask(body.producer), "reward_policy"))
