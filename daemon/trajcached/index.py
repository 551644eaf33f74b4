"""The learned index of steps: receipts, and the evidence that they add up to for each step key."""

import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.history import Execution
from trajcached import comparison, reuse
from trajcached.calls import Call
from trajcached.events import Events
from trajcached.fleet.pooling import pooled
from trajcached.graph import Graph
from trajcached.ledger import Change, Ledger, Table
from trajcached.quarantine import Quarantine
from trajcached.reuse import Bar, Evidence, Finding, Track, Verdict
from trajfs.state import State
from trajfs.store import Store


class Lesson(Struct, frozen=True):
    """What one execution taught. `outlook` is how the next call would be judged."""

    finding: Finding
    report: tuple[str, ...]
    outlook: Verdict


class Index:
    def __init__(
        self, store: Store, ledger: Ledger, graph: Graph, events: Events, quarantine: Quarantine
    ) -> None:
        self._store, self._graph, self._events, self._quarantine = store, graph, events, quarantine
        self.actions: Table[Action] = ledger.table("actions", Action)
        self.executions: Table[Execution] = ledger.table("executions", Execution, raw_names=True)
        self.evidence: Table[Evidence] = ledger.table("evidence", Evidence, raw_names=True)
        # The keyed hash of every secret that a step was given, by which an export finds one that it left in a file.
        self.secret_hashes: Table[bool] = ledger.table("secret hashes", bool)
        # Told, under the ledger's lock, of each key whose evidence an execution has changed.
        self.on_learned: Callable[[bytes], None] = lambda key: None
        # Goes up whenever something that was a hit may have stopped being one.
        self.generation = 0
        # The stores whose word counts. This one is the empty string.
        self.trusted = frozenset({""})

    def doubt(self) -> None:
        self.generation += 1

    def execution(self, execution_id: str) -> Execution:
        return self.executions[execution_id.encode()]

    def known(self, key: bytes) -> Evidence | None:
        """The evidence to judge by: this store's, pooled with that of the stores that it trusts."""
        evidence = self.evidence.get(key)
        return evidence and self._pooled(evidence)

    def _pooled(self, evidence: Evidence) -> Evidence:
        for track in evidence.tracks:
            if track.origin:
                break
        else:
            if not evidence.disputes:
                return evidence
        return pooled(evidence, self.trusted, self._graph.is_present)

    def is_trusted(self, track: Track) -> bool:
        return track.origin in self.trusted

    def is_usable(self, track: Track) -> bool:
        return self.is_trusted(track) and self._graph.is_present(track.state)

    def judge(
        self,
        key: bytes,
        policy: reuse.Policy,
        *,
        waiting_since_ns: int | None = None,
        in_recipe: bool = False,
    ) -> Verdict:
        return reuse.judge(
            self.known(key),
            policy,
            self.is_usable,
            time.time_ns(),
            waiting_since_ns=waiting_since_ns,
            drops_entropy_writes=in_recipe,
        )

    def keep_receipt(self, change: Change, execution: Execution) -> None:
        change.put(self.executions, execution.id.encode(), execution)

    def note_secrets(self, change: Change, action: Action) -> None:
        for hashed in action.secrets.values():
            change.put(self.secret_hashes, hashed, True)

    def note_bar(self, change: Change, key: bytes, call: Call, execution: Execution, bar: Bar) -> None:
        """Remember a step that cannot be recorded, so that its callers do not wait for each other."""
        if bar.lasting and call.policy != "never" and key not in self.evidence:
            self._save(change, key, call, replace(self._blank(call, execution), unreusable=bar.reason))

    def learn(
        self,
        change: Change,
        key: bytes,
        call: Call,
        execution: Execution,
        state: State,
        run: Track,
        in_recipe: bool,
    ) -> Lesson:
        """Add an execution that may be recorded. One under `never` can contradict others but is never served."""
        known = self.evidence.get(key) or self._blank(call, execution)
        now = time.time_ns()
        evidence, finding, contradicted = reuse.with_run(known, run, self.is_usable, now)
        if call.policy == "never":
            evidence = known
        report: tuple[str, ...] = ()
        if contradicted:
            report = known.divergence or self._explain(call, contradicted, execution, state)
            evidence = replace(evidence, divergence=report)
            if not known.divergence:
                self._announce_divergence(change, call, execution, report)
        elif rival := self._foreign_rival(known, run):
            # It stands only while that store is trusted, and so quarantines no tool.
            finding, report = "diverged", self._explain(call, rival, execution, state)
            if rival.origin not in dict(known.disputes):
                evidence = replace(evidence, disputes=(*known.disputes, (rival.origin, report[0])))
                step = comparison.summary(call.action)
                self._events.emit(
                    change, "diverged", step=step, parent=execution.parent, report="; ".join(report)
                )
        if evidence is not known:
            self._save(change, key, call, evidence)
            change.afterwards(lambda: self.on_learned(key))
            if known.tracks:
                change.afterwards(self.doubt)
        outlook = reuse.judge(
            self._pooled(evidence),
            call.policy,
            lambda track: track.state == execution.state or self.is_usable(track),
            now,
            drops_entropy_writes=in_recipe,
        )
        return Lesson(finding, report, outlook)

    def _foreign_rival(self, evidence: Evidence, run: Track) -> Track | None:
        foreign = (track for track in evidence.tracks if track.origin and self.is_trusted(track))
        return next((track for track in foreign if track.outcome != run.outcome), None)

    def _explain(self, call: Call, track: Track, execution: Execution, state: State) -> tuple[str, ...]:
        earlier = self.executions.get(track.execution_id.encode())
        if earlier is None:
            return ("the outcome differed from one that has since been evicted",)
        record = self._graph.states.get(earlier.state.raw)
        states = (record.state if record else None, state)
        return comparison.differences(self._store, call.invocation, (earlier, execution), states)

    def _announce_divergence(
        self, change: Change, call: Call, execution: Execution, report: tuple[str, ...]
    ) -> None:
        step = comparison.summary(call.action)
        self._events.emit(change, "diverged", step=step, parent=execution.parent, report="; ".join(report))
        if call.invocation.deterministic:
            claim = (
                f"it is declared deterministic, but two runs of {step} on {execution.parent[:12]} differed"
            )
            self._quarantine.add(change, call.action.tool, (claim, *report))

    def _blank(self, call: Call, execution: Execution) -> Evidence:
        return Evidence(execution.parent, call.digest, call.runtime)

    def _save(self, change: Change, key: bytes, call: Call, evidence: Evidence) -> None:
        change.put(self.evidence, key, evidence)
        if call.digest not in self.actions:
            change.put(self.actions, call.digest, call.action)
