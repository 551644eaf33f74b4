"""Branches and their steps as nodes. A step is four: decision, admission, effect and observation."""

from collections import Counter
from sys import intern
from typing import Any, NamedTuple

from msgspec.structs import asdict

from trajcache.actions import Action, Limits
from trajcache.bundle.credentials import Scrubber, is_credential
from trajcache.bundle.differences import without_quoted_lines
from trajcache.bundle.draft import CALLER, RUNTIME, Actor, Draft
from trajcache.bundle.model import OUTSIDE_SCOPE, UNAVAILABLE, Node
from trajcache.bundle.source import History, Part
from trajcache.bundle.step_patches import StepPatches
from trajcache.bundle.times import time_of
from trajcache.bundle.values import as_text, encode_sorted, from_bytes, shortened
from trajcache.history import Execution, Step
from trajcache.names import BranchId, StateId
from trajcache.records import VerifierRun

MAX_STREAM_BYTES = 1 << 20
MAX_PATHS = 10_000

_NO_LIMITS = Limits()
_UNCHANGED = {"status": "unchanged"}
_NOT_LISTED = {"status": "referenced"}
_LOST = {"status": "unavailable"}


class Position(NamedTuple):
    """Where a rollout stands after a step: the node that it goes on from, and the state."""

    node: str
    state: StateId
    decision: str = ""


def receipt_id(execution_id: str) -> str:
    return f"receipt:{execution_id}"


def proposed(scrubber: Scrubber, action: Action) -> dict[str, Any]:
    """The part of an action that an agent chooses."""
    call: dict[str, Any] = {"tool": intern(scrubber.mask_text(action.tool))}
    if action.argv:
        call["argv"] = scrubber.mask_argv(action.argv)
    if action.args:
        call["args"] = scrubber.mask(action.args)
    if action.session:
        call["session"] = scrubber.mask_text(action.session)
    if action.cwd:
        call["cwd"] = scrubber.portable(action.cwd)
    if action.stdin:
        call["stdin"] = scrubber.portable(action.stdin)
    return call


def granted(scrubber: Scrubber, action: Action) -> dict[str, Any]:
    """The part that the runtime allows. A secret appears as its variable's name alone."""
    grant: dict[str, Any] = {"network": action.network}
    variables = {name: value for name, value in action.env.items() if value is not None}
    if variables:
        grant["env"] = {
            as_text(scrubber.portable(name)): (
                scrubber.withheld() if is_credential(name, value) else scrubber.portable(value)
            )
            for name, value in variables.items()
        }
    if unset := sorted(action.env.keys() - variables.keys()):
        grant["unset_env"] = [as_text(scrubber.portable(name)) for name in unset]
    if action.background:
        grant["background"] = True
    if action.secrets:
        grant["secret_aliases"] = sorted(action.secrets)
    if action.user:
        grant["user"] = scrubber.mask_text(action.user)
    if action.merge_stderr:
        grant["merge_stderr"] = True
    if action.limits != _NO_LIMITS:
        grant["limits"] = {name: cap for name, cap in asdict(action.limits).items() if cap is not None}
    return grant


def receipt_facts(receipt: Execution | VerifierRun) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "duration_ns": receipt.duration_ns,
        "ending": receipt.ending,
        "exit_code": receipt.exit_code,
        "environment": intern(receipt.fingerprint.hex()),
        "mount": intern(receipt.arrangement),
    }
    if receipt.networked:
        facts["network_effects"] = "no_authoritative_receipt"
    if isinstance(receipt, VerifierRun) and receipt.place != "fork":
        facts["place"] = receipt.place
    if isinstance(receipt, Execution) and receipt.origin:
        facts["origin"] = receipt.origin
    if isinstance(receipt, Execution) and receipt.runtime:
        facts |= {"reported_by": receipt.runtime, "authority": "no_authoritative_receipt"}
    return facts


def _witness(receipt: Execution | None) -> Actor:
    """A step that ran in the caller's own sandbox has only the caller's word for its exit code and output."""
    return CALLER if receipt and receipt.runtime else RUNTIME


class StepNodes:
    """Call `survey` on every part, then `add` on each in order, then `join_starts`."""

    def __init__(self, history: History, draft: Draft, write_sets: bool, patches: bool) -> None:
        self._lists_writes = write_sets
        self._patches = StepPatches(history, draft) if patches else None
        self._history, self._draft, self._scrubber = history, draft, draft.scrubber
        self._parts: dict[BranchId, Part] = {}
        self._positions: dict[BranchId, list[Position]] = {}
        self._executed_at: dict[str, tuple[BranchId, int]] = {}
        self._makers: dict[str, tuple[int, str]] = {}
        self._grants: dict[bytes, dict[str, Any]] = {}
        # The last reply that caused no step, by the branch and the step that it comes before.
        self.replies_before: dict[tuple[BranchId, int], str] = {}
        self.agent_steps: set[str] = set()
        self.last_agent_step: dict[BranchId, int] = {}
        self.tools: set[str] = set()
        self.environments: set[bytes] = set()
        self.totals: Counter[str] = Counter()

    def position(self, branch: BranchId | None, index: int) -> Position | None:
        """None if that step is not in the Bundle."""
        while branch and (part := self._parts.get(branch)):
            own = index - part.branch.forked_at
            if own >= 0 and branch in self._positions:
                return self._positions[branch][own] if index <= part.until else None
            branch = part.branch.parent
        return None

    def holds_receipt(self, execution_id: str) -> bool:
        return execution_id in self._executed_at

    def survey(self, part: Part) -> None:
        """Learn the credentials, and which receipts the Bundle will hold."""
        self._parts[part.branch.id] = part
        self._learn(part, self._executed_at)

    def survey_outside(self, branches: set[BranchId]) -> None:
        """Records that are cited from other branches may hold those branches' credentials."""
        waiting, seen = sorted(branches), set(self._parts)
        for name in waiting:
            if name not in seen and (branch := self._history.branch(name)):
                seen.add(name)
                self._learn(Part(branch, branch.length), {})
                waiting += [branch.parent] if branch.parent else []

    def _learn(self, part: Part, executed_at: dict[str, tuple[BranchId, int]]) -> None:
        history, scrubber, branch = self._history, self._scrubber, part.branch
        for action in history.makers(branch.base):
            scrubber.learn_action(action)
        for seeded in history.entropy(branch) if part.until > branch.forked_at else ():
            scrubber.add_entropy(seeded)
        state = branch.base
        for step in part.steps(history):
            scrubber.learn_action(step.action)
            if scrubber.seeking and step.state != state:
                changes = history.changes(state, step.state) or []
                scrubber.learn_text(b"\n".join(path for _, path in changes[:MAX_PATHS]))
            if self._patches:
                self._patches.learn(state, step.state)
            state = step.state
            if receipt := history.receipt(step.execution_id):
                for stream in receipt.stdout, receipt.stderr:
                    if stream.size:
                        scrubber.learn_text(history.output(stream) or b"")
            if step.status == "executed" and step.kind == "exec":
                executed_at.setdefault(step.execution_id, (step.branch, step.index))

    def add(self, part: Part) -> None:
        positions = [self._start(part)]
        tried: dict[tuple[str, bytes], str] = {}
        for step in part.steps(self._history):
            last = positions[-1]
            positions.append(self._step(step, last))
            attempt = (last.state, step.action.digest())
            if step.kind == "exec" and attempt in tried:
                self._draft.edge(tried[attempt], positions[-1].decision, "retries")
            tried[attempt] = positions[-1].decision
        self._positions[part.branch.id] = positions

    def join_starts(self) -> None:
        """A branch that began at a state inherits no history, but does depend on the step that made it."""
        for branch in (part.branch for part in self._parts.values() if not part.branch.parent):
            sequence, node = self._makers.get(branch.base, (branch.sequence, ""))
            if sequence < branch.sequence:
                self._draft.edge(node, branch.id, "starts_from")

    def _start(self, part: Part) -> Position:
        draft, branch = self._draft, part.branch
        fork, state = self.position(branch.parent, branch.forked_at), branch.base
        name = str(branch.id)
        payload: dict[str, Any] = {"step": branch.forked_at}
        if branch.reuse:
            payload["reuse"] = branch.reuse
        for key, label in ("job", branch.job), ("task", branch.task):
            if label:
                payload[key] = self._scrubber.mask_text(label)
        if branch.inexact:
            payload["inexact"] = self._scrubber.mask_text(without_quoted_lines(branch.inexact))
            draft.omissions["forks of live branches that may differ from their parents"] += 1
        held = draft.state(state, branch.forked_at, name)
        time = time_of(branch.created_ns)
        node = draft.node(
            name, "branch", RUNTIME, "committed", time, payload, topic="branch", sequence=branch.sequence
        )
        node.state_after = held
        if fork:
            draft.edge(fork.node, name, "forked_from")
        elif branch.parent:
            draft.outside(node, f"{branch.parent}@{branch.forked_at}", "forked_from", "unavailable")
            draft.omissions["forks whose earlier steps are no longer stored"] += 1
        return Position(name, state, fork.decision if fork else "")

    def _step(self, step: Step, last: Position) -> Position:
        draft, scrubber, sequence = self._draft, self._scrubber, step.sequence
        stem = f"{step.branch}/{step.index}/"
        decision, admission, observation = stem + "decision", stem + "admission", stem + "observation"
        receipt = self._history.receipt(step.execution_id)
        ended = time_of(step.time_ns)
        began = ended
        if receipt and step.status == "executed":
            began = time_of(min(receipt.started_ns, step.time_ns))
        before = draft.states[last.state].state_id

        action = proposed(scrubber, step.action)
        call = {"actions": [action], "step": step.index}
        if step.owner == "agent":
            self.agent_steps.add(decision)
            if step.kind != "commit":  # Processes may go on writing after the end.
                self.last_agent_step[step.branch] = step.index
        else:
            call["owner"] = step.owner
        draft.node(decision, "decision", CALLER, "proposed", began, call, sequence=sequence, before=before)
        grant = granted(scrubber, step.action)
        grant["reason"] = scrubber.mask_text(without_quoted_lines(step.reason))
        grant = self._grants.setdefault(encode_sorted(grant), grant)  # Most steps have one of a few.
        draft.node(admission, "admission", RUNTIME, "admitted", began, grant, sequence=sequence)
        effect = self._effect(step, stem, receipt, last.state, began).node_id
        draft.edge(self.replies_before.get((step.branch, step.index), last.node), decision, "depends_on")
        draft.edge(decision, admission, "triggered_by")
        draft.edge(admission, effect, "caused_by")
        self.tools.add(action["tool"])
        tip = effect
        if step.kind == "exec":
            seen, status = (self._observed(receipt), "observed") if receipt else (UNAVAILABLE, "unavailable")
            draft.node(observation, "observation", _witness(receipt), status, ended, seen, sequence=sequence)
            draft.edge(effect, observation, "caused_by")
            tip = observation
        if step.state != last.state and sequence < self._makers.get(step.state, (sequence + 1,))[0]:
            self._makers[step.state] = (sequence, tip)
        return Position(tip, step.state, decision)

    def _effect(self, step: Step, stem: str, receipt: Execution | None, before: StateId, time: str) -> Node:
        draft = self._draft
        facts: dict[str, Any] = receipt_facts(receipt) if receipt else {}
        original, actor = receipt_id(step.execution_id), RUNTIME
        if step.kind != "exec" and step.status == "executed":
            name, kind, status = stem + "transaction", "state_transaction", "committed"
            if step.kind == "commit":
                facts["receipt"] = "no_authoritative_receipt"
                draft.omissions["commits of work that the daemon did not run"] += 1
        elif self._executed_at.get(step.execution_id) == (step.branch, step.index):
            name, kind, actor = original, "effect_receipt", _witness(receipt)
            status = "unavailable" if not receipt else "committed" if receipt.ending == "exited" else "failed"
            self.totals.update(executions=1, executed_ns=facts.get("duration_ns", 0))
        else:
            name, kind, status = stem + "replay", "replay", "replayed"
            self.totals.update(hits=1, saved_ns=facts.get("duration_ns", 0))
            facts = {"receipt": original, "original": facts or UNAVAILABLE}
        if receipt:
            self.environments.add(receipt.fingerprint)
            self.totals["networked"] += receipt.networked
        elif step.kind == "exec":
            draft.omissions["receipts that are no longer stored"] += 1
        if step.live:
            facts["processes_left_running"] = True
        if step.lost_processes:
            facts["processes_lost_before"] = True
        facts["write_set"] = written = self._write_set(before, step.state)
        if self._patches and (hunks := self._patches.of(before, step.state)):
            facts["patches"] = hunks
        held = draft.states[before].state_id
        node = draft.node(name, kind, actor, status, time, facts, sequence=step.sequence, before=held)
        node.state_after = draft.state(step.state, step.index, name, {"from": held, "changes": written})
        if kind == "replay" and step.execution_id in self._executed_at:
            draft.edge(original, name, "replays")
        elif kind == "replay":
            draft.outside(node, original, "replays", OUTSIDE_SCOPE if receipt else "unavailable")
        return node

    def _write_set(self, before: StateId, after: StateId) -> dict[str, Any]:
        if before == after:
            return _UNCHANGED
        if not self._lists_writes:
            return _NOT_LISTED
        changes = self._history.changes(before, after)
        if changes is None:
            self._draft.omissions["write sets whose states are no longer stored"] += 1
            return _LOST
        written: dict[str, Any] = {"status": "listed" if changes else "empty"}
        for how, path in changes[:MAX_PATHS]:
            written.setdefault(how, []).append(self._scrubber.portable(path))
        if len(changes) > MAX_PATHS:
            written["omitted_paths"] = len(changes) - MAX_PATHS
            self._draft.omissions[f"write sets cut to {MAX_PATHS} paths"] += 1
        return written

    def _observed(self, receipt: Execution) -> dict[str, Any]:
        seen: dict[str, Any] = {"exit_code": receipt.exit_code}
        for name, stream in ("stdout", receipt.stdout), ("stderr", receipt.stderr):
            data = self._history.output(stream) if stream.size else b""
            if data is None:
                self._draft.omissions["output that is no longer stored"] += 1
            seen[name] = UNAVAILABLE if data is None else stream_value(self._draft, data) if data else ""
        return seen


def stream_value(draft: Draft, data: bytes) -> Any:
    # Masked whole, so that the cut cannot leave half of a credential unrecognized.
    masked = draft.scrubber.mask_bytes(data)
    if len(masked) > MAX_STREAM_BYTES:
        draft.omissions[f"output streams cut to {MAX_STREAM_BYTES} bytes"] += 1
    return from_bytes(shortened(masked, MAX_STREAM_BYTES))
