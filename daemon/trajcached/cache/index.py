"""The learned index of steps: receipts, and the evidence that they add up to for each step key."""

from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.history import Execution, Step
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.cache import comparison, near_matches, reuse
from trajcached.cache.assessment import Assessment, Assessor
from trajcached.cache.calls import Call, step_key
from trajcached.cache.pooling import pooled
from trajcached.cache.quarantine import Quarantine
from trajcached.cache.reuse import Evidence, Finding, Judgement, NotRecorded, Variant
from trajcached.tables.events import Events
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Change, Ledger, Table
from trajfs.store import Store

_MOST_NEAR_MATCHES = 8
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
        self._graph, self._events, self._quarantine = graph, events, quarantine
        self.actions: Table[Action] = ledger.table("actions", Action)
        self.executions: Table[Execution] = ledger.table("executions", Execution, raw_names=True)
        self.evidence: Table[Evidence] = ledger.table("evidence", Evidence, raw_names=True)
        # The digests of the latest actions that were recorded for each command, which explain near misses.
        self.commands: Table[tuple[bytes, ...]] = ledger.table("commands", tuple[bytes, ...])
        # Call it before `learn`'s change.
        self.assess = Assessor(store, graph, self.executions).assess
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
        call: Call,
        *,
        waiting_since_ns: int | None = None,
        drops_entropy_writes: bool = False,
        must_succeed: bool = False,
    ) -> Judgement:
        return reuse.judge(
            self.known(key),
            call.policy,
            self.is_usable,
            clock.now_ns(),
            volatile=call.invocation.volatile.digest,
            plain=call.plain,
            waiting_since_ns=waiting_since_ns,
            drops_entropy_writes=drops_entropy_writes,
            must_succeed=must_succeed,
        )

    def any_run(self, key: bytes) -> Variant | None:
        """What a recipe would be served under `first` or, if the step has only failed, a run that failed."""
        judge = partial(reuse.judge, self.known(key), "first", self.is_usable, 0, drops_entropy_writes=True)
        return judge(must_succeed=True).variant or judge().variant

    def with_near_match(self, reason: str, call: Call, parent: StateId, fingerprint: bytes) -> str:
        """The reason for a miss, and how a recorded step that nearly matches differs, if there is one."""
        others = (
            self.actions.get(digest)
            for digest in self.commands.get(near_matches.command_digest(call.action)) or ()
            if digest != call.digest
            and replace(call, digest=digest).key(parent, fingerprint) in self.evidence
        )
        recorded = list(filter(None, others))
        return f"{reason}; {near_matches.explanation(call.action, recorded)}" if recorded else reason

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

    def learn(
        self,
        change: Change,
        key: bytes,
        call: Call,
        execution: Execution,
        assessment: Assessment,
        in_recipe: bool,
    ) -> Learned:
        """Add an execution that may be recorded. One under `never` can contradict others but is never served."""
        stored = self.evidence.get(key) or self._blank(call, execution)
        now, volatile, run, reports = (
            clock.now_ns(),
            call.invocation.volatile.digest,
            assessment.run,
            assessment.reports,
        )
        known = stored
        if not reuse.stands_diverged(stored, volatile):
            # Runs that differed under other volatile patterns have been compared afresh.
            distinct = tuple(
                each for each in stored.variants if each.origin or each.outcome not in assessment.alike
            )
            known = replace(stored, variants=distinct, divergence=(), diverged_under=b"")
        evidence, finding, contradicted = reuse.with_run(known, run, self.is_usable, now)
        if call.policy == "never":
            evidence = stored
        report: tuple[str, ...] = ()
        if contradicted:
            report = known.divergence or reports.get(contradicted.outcome, _DIFFERED)
            # Other patterns can clear a divergence only if the runs are kept to be compared again.
            may_clear = call.policy != "never" and all(
                each.succeeded == run.succeeded for each in known.variants
            )
            under = (known.diverged_under if known.divergence else volatile) if may_clear else b""
            evidence = replace(evidence, divergence=report, diverged_under=under)
            if not known.divergence:
                self._announce_divergence(change, call, execution, contradicted, report)
        elif rival := self._foreign_rival(known, assessment):
            # It stands only while that store is trusted, and so quarantines no tool.
            finding, report = "diverged", reports.get(rival.outcome, _DIFFERED)
            if rival.origin not in dict(known.disputes):
                evidence = replace(evidence, disputes=(*known.disputes, (rival.origin, report[0])))
                step = comparison.summary(call.action)
                self._events.emit(
                    change, "diverged", step=step, parent=execution.parent, report="; ".join(report)
                )
        if evidence is not stored:
            self._save(change, key, call, evidence)
            if stored.variants:
                change.afterwards(self.doubt)
        outlook = reuse.judge(
            self._pooled(evidence),
            call.policy,
            lambda variant: variant.state == execution.state or self.is_usable(variant),
            now,
            volatile=volatile,
            plain=call.plain,
            drops_entropy_writes=in_recipe,
            must_succeed=in_recipe,
        )
        return Learned(finding, report, outlook, evidence is not stored)

    def _foreign_rival(self, evidence: Evidence, assessment: Assessment) -> Variant | None:
        foreign = (variant for variant in evidence.variants if variant.origin and self.is_trusted(variant))
        agreeing = {assessment.run.outcome, *assessment.alike}
        return next((variant for variant in foreign if variant.outcome not in agreeing), None)

    def _announce_divergence(
        self, change: Change, call: Call, execution: Execution, rival: Variant, report: tuple[str, ...]
    ) -> None:
        step = comparison.summary(call.action)
        self._events.emit(change, "diverged", step=step, parent=execution.parent, report="; ".join(report))
        earlier = self.executions.get(rival.execution_id.encode())
        # The order of a listing is the mount's doing, and no fault of the tool.
        may_be_the_mounts = (
            earlier is not None
            and earlier.arrangement != execution.arrangement
            and (earlier.state.content, earlier.exit_code) == (execution.state.content, execution.exit_code)
        )
        if call.invocation.deterministic and not may_be_the_mounts:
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
        command = near_matches.command_digest(call.action)
        if call.digest not in (digests := self.commands.get(command) or ()):
            change.put(self.commands, command, (call.digest, *digests)[:_MOST_NEAR_MATCHES])
