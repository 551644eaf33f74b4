"""What one run of a step adds to its evidence. This reads trees and output, so it is done outside the ledger's lock."""

import re

from msgspec import Struct
from msgspec.structs import replace

from trajcache.errors import Damaged
from trajcache.history import Execution
from trajcached.cache import comparison, reuse
from trajcached.cache.calls import Call
from trajcached.cache.outputs import stream_output
from trajcached.cache.reuse import Doubt, Evidence, Variant
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Table
from trajfs.state import State
from trajfs.store import Store


class Assessment(Struct, frozen=True):
    """`alike` holds the recorded outcomes that differ from the run's only in what is volatile.

    `reports` says how it differs from each of the others.
    """

    run: Variant
    alike: frozenset[bytes] = frozenset()
    reports: dict[bytes, tuple[str, ...]] = {}


class Assessor:
    def __init__(self, store: Store, graph: Graph, executions: Table[Execution]) -> None:
        self._store, self._graph, self._executions = store, graph, executions

    def assess(
        self,
        known: Evidence | None,
        call: Call,
        execution: Execution,
        states: tuple[State, State],
        doubt: Doubt,
        wrote_entropy: bool,
    ) -> Assessment:
        """`states` are those before and after the run."""
        volatile, exact = call.invocation.volatile.digest, comparison.exact_digest(execution)
        plain_runs = self._plain_runs(call, execution) if states[0].tree == states[1].tree else 0
        run = reuse.variant_of(execution, exact, wrote_entropy, doubt, plain_runs)
        if known and reuse.stands_diverged(known, volatile):
            return Assessment(run, reports={each.outcome: known.divergence for each in known.variants})
        variants, alike = known.variants if known else (), []
        # Masking is put off until there is a run to compare with, unless other stores may want to compare.
        wanted = call.policy in ("confirmed", "deterministic") or any(
            each.outcome != exact for each in variants
        )
        if wanted and not plain_runs:
            steady, masked = self._steady_digest(call, execution, states)
            rivals = (each for each in variants if each.outcome != exact)
            alike = [each.outcome for each in rivals if self._has_digest(call, each, states[0], steady)]
            if all(each.outcome != exact for each in variants) and (alike or masked):
                run = replace(run, outcome=alike[0] if alike else steady, volatile=volatile)
        others = (each for each in variants if each.outcome not in (run.outcome, *alike))
        reports = {each.outcome: self._explain(call, each, execution, states[1]) for each in others}
        return Assessment(run, frozenset(alike) - {run.outcome}, reports)

    def _plain_runs(self, call: Call, execution: Execution) -> int:
        # The rollout may have moved on while the step waited for its turn.
        if call.plain.state != execution.parent or execution.networked:
            return 0
        if not call.plain.piped:
            return call.plain.runs
        # The programs of a pipeline race, so their complaints may come in another order, or not at all.
        complaint = re.compile(b"(?:%b): " % b"|".join(re.escape(name.encode()) for name in call.plain.piped))
        merged = stream_output(self._store, execution.stdout) if call.action.merge_stderr else ()
        return 2 if execution.stderr.size or any(map(complaint.search, merged)) else call.plain.runs

    def _steady_digest(
        self, call: Call, execution: Execution, states: tuple[State, State]
    ) -> tuple[bytes, bool]:
        # A deterministic tool's states are rebuilt by running it, so all their files must agree.
        skipping = None if call.invocation.deterministic else states
        return comparison.steady_digest(self._store, execution, call.invocation.volatile, skipping)

    def _has_digest(self, call: Call, variant: Variant, parent: State, steady: bytes) -> bool:
        if variant.outcome == steady:
            return True
        receipt, record = (
            self._executions.get(variant.execution_id.encode()),
            self._graph.states.get(variant.state.raw),
        )
        if not (receipt and record) or variant.plain_runs:
            return False
        try:
            return self._steady_digest(call, receipt, (parent, record.state))[0] == steady
        except Damaged:
            return False

    def _explain(self, call: Call, variant: Variant, execution: Execution, state: State) -> tuple[str, ...]:
        earlier = self._executions.get(variant.execution_id.encode())
        if earlier is None:
            return ("the outcome differed from one that has since been evicted",)
        record = self._graph.states.get(earlier.state.raw)
        states = (record.state if record else None, state)
        return comparison.differences(self._store, call.invocation, (earlier, execution), states)
