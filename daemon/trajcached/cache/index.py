"""The learned index of steps: receipts, and the evidence that they add up to for each step key."""

from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.history import Execution, Step
from trajcached.base import clock
from trajcached.cache import comparison, reuse
from trajcached.cache.calls import Call, step_key
from trajcached.cache.pooling import pooled
from trajcached.cache.quarantine import Quarantine
from trajcached.cache.reuse import Evidence, Finding, Judgement, NotRecorded, Variant
from trajcached.tables.events import Events
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Change, Ledger, Table
from trajfs.state import State
from trajfs.store import Store

# By the outcome of the run that is compared with.
Reports = dict[bytes, tuple[str, ...]]
_DIFFERED = ("the outcome differed from that of a run which ended at the same time",)


class Learned(Struct, frozen=True):
    """What one execution taught. `outlook` is how the next call would be judged."""

    finding: Finding
    report: tuple[str, ...]
    outlook: Judgement
    changed_evidence: bool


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
        # Goes up whenever something that was a hit may have stopped being one.
        self.generation = 0
        # The stores whose word counts. This one is the empty string.
        self.trusted = frozenset({""})

    def doubt(self) -> None:
        self.generation += 1

    def trust(self, stores: frozenset[str]) -> None:
        self.trusted = stores | {""}
        self.doubt()

    def key_of(self, step: Step) -> bytes | None:
        """The key under which a step of a history is judged, if it has one and its tool is still defined."""
        definition = self._quarantine.toolbox.definitions.get(step.action.tool)
        receipt = self.executions.get(step.execution_id.encode())
        if step.kind != "exec" or not (receipt and definition):
            return None
        return step_key(receipt.parent, step.action.digest(), definition, receipt.fingerprint)

    def execution(self, execution_id: str) -> Execution:
        return self.executions[execution_id.encode()]

    def known(self, key: bytes) -> Evidence | None:
        """The evidence to judge by: this store's, pooled with that of the stores that it trusts."""
        evidence = self.evidence.get(key)
        return evidence and self._pooled(evidence)

    def _pooled(self, evidence: Evidence) -> Evidence:
        for variant in evidence.variants:
            if variant.origin:
                break
        else:
            if not evidence.disputes:
                return evidence
        return pooled(evidence, self.trusted, self._graph.is_present)

    def is_trusted(self, variant: Variant) -> bool:
        return variant.origin in self.trusted

    def is_usable(self, variant: Variant) -> bool:
        return self.is_trusted(variant) and self._graph.is_present(variant.state)

    def judge(
        self,
        key: bytes,
        policy: reuse.Policy,
        *,
        waiting_since_ns: int | None = None,
        in_recipe: bool = False,
    ) -> Judgement:
        return reuse.judge(
            self.known(key),
            policy,
            self.is_usable,
            clock.now_ns(),
            waiting_since_ns=waiting_since_ns,
            drops_entropy_writes=in_recipe,
        )

    def keep_receipt(self, change: Change, execution: Execution) -> None:
        change.put(self.executions, execution.id.encode(), execution)

    def note_secrets(self, change: Change, action: Action) -> None:
        for hashed in action.secrets.values():
            change.put(self.secret_hashes, hashed, True)

    def note_not_recorded(
        self, change: Change, key: bytes, call: Call, execution: Execution, not_recorded: NotRecorded
    ) -> None:
        """Remember a step that cannot be recorded, so that its callers do not wait for each other."""
        if not_recorded.lasting and call.policy != "never" and key not in self.evidence:
            self._save(
                change, key, call, replace(self._blank(call, execution), unreusable=not_recorded.reason)
            )

    def compare(self, key: bytes, call: Call, execution: Execution, state: State, run: Variant) -> Reports:
        """How a run differs from each recorded one. It reads trees and output, so call it before `learn`'s change."""
        known = self.evidence.get(key)
        rivals = (each for each in (known.variants if known else ()) if each.outcome != run.outcome)
        if known and known.divergence:
            return {each.outcome: known.divergence for each in rivals}
        return {each.outcome: self._explain(call, each, execution, state) for each in rivals}

    def learn(
        self,
        change: Change,
        key: bytes,
        call: Call,
        execution: Execution,
        run: Variant,
        reports: Reports,
        in_recipe: bool,
    ) -> Learned:
        """Add an execution that may be recorded. One under `never` can contradict others but is never served."""
        known = self.evidence.get(key) or self._blank(call, execution)
        now = clock.now_ns()
        evidence, finding, contradicted = reuse.with_run(known, run, self.is_usable, now)
        if call.policy == "never":
            evidence = known
        report: tuple[str, ...] = ()
        if contradicted:
            report = known.divergence or reports.get(contradicted.outcome, _DIFFERED)
            evidence = replace(evidence, divergence=report)
            if not known.divergence:
                self._announce_divergence(change, call, execution, report)
        elif rival := self._foreign_rival(known, run):
            # It stands only while that store is trusted, and so quarantines no tool.
            finding, report = "diverged", reports.get(rival.outcome, _DIFFERED)
            if rival.origin not in dict(known.disputes):
                evidence = replace(evidence, disputes=(*known.disputes, (rival.origin, report[0])))
                step = comparison.summary(call.action)
                self._events.emit(
                    change, "diverged", step=step, parent=execution.parent, report="; ".join(report)
                )
        if evidence is not known:
            self._save(change, key, call, evidence)
            if known.variants:
                change.afterwards(self.doubt)
        outlook = reuse.judge(
            self._pooled(evidence),
            call.policy,
            lambda variant: variant.state == execution.state or self.is_usable(variant),
            now,
            drops_entropy_writes=in_recipe,
        )
        return Learned(finding, report, outlook, evidence is not known)

    def _foreign_rival(self, evidence: Evidence, run: Variant) -> Variant | None:
        foreign = (variant for variant in evidence.variants if variant.origin and self.is_trusted(variant))
        return next((variant for variant in foreign if variant.outcome != run.outcome), None)

    def _explain(self, call: Call, variant: Variant, execution: Execution, state: State) -> tuple[str, ...]:
        earlier = self.executions.get(variant.execution_id.encode())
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
