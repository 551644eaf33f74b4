"""What to keep when not everything fits.

States share objects, so none has a size of its own. The plan marks what is protected, and then adds the rest
in order of worth, each at the cost of the objects that it adds, for as long as there is room.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

from trajcached.base import clock
from trajcached.space.holdings import Holdings
from trajcached.space.marks import Marks
from trajcached.space.pace import Pace
from trajcached.space.receipts import output_refs
from trajcached.space.survey import Fate, Need, StateNode, Survey
from trajfs import reach
from trajfs.reach import Ref
from trajfs.state import State

_STATE_ROW_BYTES = 800
_EVIDENCE_ROW_BYTES = 1200
_HOUR_NS = 3600 * 10**9
_FETCH_NS_PER_BYTE = 10
# The most of the room that goes to keeping the names of evicted states.
_OUTLINE_SHARE = 0.5
_LEAST_WASTED_VISITS = 100_000


class EvictionPlan:
    def __init__(self, db: Holdings, survey: Survey, pace: Pace) -> None:
        self._db, self._survey, self._pace = db, survey, pace
        self._now = clock.now_ns()
        self._marks = Marks(db.store, pace)
        self._room = self._spare_visits = 0
        self._nodes = [node for node in survey.nodes if node.need is not Need.WHOLE]
        self._states: dict[StateNode, float] = {}
        self._other_steps: dict[bytes, float] = {}
        self.protected_bytes = self._mark_protected()

    def appraise(self) -> int:
        """Work out the worth of all that may go. Returns about how much of the ledger its rows take."""
        self._marks.settle()
        self._states, self._other_steps = self._worth_of_states(), self._worth_of_other_steps()
        self._marks.undo()
        return sum(map(_row_bytes, self._nodes)) + _EVIDENCE_ROW_BYTES * len(self._other_steps)

    def fill(self, room: int, fresh_ns: int) -> set[bytes]:
        """Set each node's fate, and return the keys of the other evidence that got no room.

        States that were used in the last `fresh_ns` get their files first: their callers are likely to go on from them.
        """
        self._room, self._spare_visits = room, max(_LEAST_WASTED_VISITS, 2 * self._marks.visits)
        for node in self._nodes:
            node.fate = Fate.EVICT if node.need else Fate.DELETE
        self._keep_names()
        fresh = (node for node in self._states if self._now - node.used_ns < fresh_ns)
        for node in self._pace(sorted(fresh, key=lambda node: -node.used_ns)):
            self._keep(node)
        unwanted = set()
        worths: list[tuple[StateNode | bytes, float]] = [*self._states.items(), *self._other_steps.items()]
        for each, _ in self._pace(sorted(worths, key=itemgetter(1), reverse=True)):
            if isinstance(each, StateNode):
                self._keep(each)
            elif not self._fits(partial(self._mark_step, each)):
                unwanted.add(each)
        return unwanted

    def _mark_protected(self) -> int:
        db, marks = self._db, self._marks
        total = sum(marks.whole(reach.of_state(state)) for state in db.mounter.held_states())
        for node in self._pace(self._survey.nodes):
            if node.need:
                is_whole = node.key in self._db.notes.losses if node.evicted else node.need is Need.WHOLE
                state = self._state(node)
                total += marks.whole(reach.of_state(state)) if is_whole else marks.outline(state)
                total += marks.whole(self._outputs(node.step_key))
        for _, row in self._pace(db.branches.steps.scan()):
            if execution := db.index.executions.get(row.step.execution_id.encode()):
                total += marks.whole(output_refs(execution))
        return total

    def _worth_of_states(self) -> dict[StateNode, float]:
        """Time to recompute per byte. A state is worth no more than its unprotected line, whose bytes it shares."""
        worths: dict[StateNode, float] = {}
        lines: dict[StateNode | None, tuple[int, int]] = {}
        for node in self._pace(self._nodes):
            size = 0 if node.evicted else self._mark_state(node)
            cost = size * _FETCH_NS_PER_BYTE if node.fetchable else node.cost_ns
            line_cost, line_size = lines.get(node.parent, (0, 0))
            line_cost, line_size = lines[node] = line_cost + cost, line_size + size
            if not node.evicted:
                worths[node] = self._aged(min(cost / (size + 1), line_cost / (line_size + 1)), node.used_ns)
        return worths

    def _worth_of_other_steps(self) -> dict[bytes, float]:
        """Steps that made no state of their own, such as reads, are kept for their output alone."""
        db, worths = self._db, {}
        makers = {node.step_key for node in self._survey.nodes}
        for key, evidence in self._pace(db.index.evidence.scan()):
            if key not in makers:
                worths[key] = 0.0
                for variant in evidence.variants[-1:]:
                    if run := db.index.executions.get(variant.execution_id.encode()):
                        size = _EVIDENCE_ROW_BYTES + run.stdout.size + run.stderr.size
                        used_ns = self._db.notes.last_used.get(variant.state.raw) or run.started_ns
                        worths[key] = self._aged(run.duration_ns / size, used_ns)
        return worths

    def _keep_names(self) -> None:
        nodes = self._nodes
        latest = {node: node.used_ns for node in nodes}
        for node in self._pace(reversed(nodes)):
            if node.parent in latest:
                latest[node.parent] = max(latest[node.parent], latest[node])
        set_aside = self._room - int(self._room * _OUTLINE_SHARE)
        self._room -= set_aside
        for node in self._pace(sorted(nodes, key=lambda node: -latest[node])):
            is_candidate = node.fate is Fate.DELETE and (node.repeatable or node.fetchable)
            if is_candidate and self._fits(partial(self._mark_state, node, contents=False)):
                node.fate = Fate.EVICT
        self._room += set_aside

    def _keep(self, node: StateNode) -> None:
        if node.fate is not Fate.KEEP and self._fits(partial(self._mark_state, node)):
            node.fate = Fate.KEEP

    def _fits(self, mark: Callable[[], int]) -> bool:
        # Many states may share one large thing that does not fit, and each would walk it again.
        if self._spare_visits < 0:
            return False
        visits = self._marks.visits
        self._marks.settle()
        size = mark()
        if size > self._room:
            self._marks.undo()
            self._spare_visits -= self._marks.visits - visits
            return False
        self._room -= size
        return True

    def _mark_state(self, node: StateNode, *, contents: bool = True) -> int:
        marks, state = self._marks, self._state(node)
        size = marks.whole(reach.of_state(state)) if contents else marks.outline(state)
        rows = 0 if node.fate is Fate.EVICT else _row_bytes(node)
        return size + rows + marks.whole(self._outputs(node.step_key))

    def _mark_step(self, key: bytes) -> int:
        return _EVIDENCE_ROW_BYTES + self._marks.whole(self._outputs(key))

    def _outputs(self, key: bytes) -> list[Ref]:
        index = self._db.index
        evidence = index.evidence.get(key) if key else None
        variants = evidence.variants if evidence else ()
        runs = (index.executions.get(variant.execution_id.encode()) for variant in variants)
        return [ref for run in runs if run for ref in output_refs(run)]

    def _state(self, node: StateNode) -> State:
        return self._db.graph.states[node.key].state

    def _aged(self, worth: float, used_ns: int) -> float:
        return worth / (1 + max(0, self._now - used_ns) / _HOUR_NS)


def _row_bytes(node: StateNode) -> int:
    return 0 if node.need else _STATE_ROW_BYTES + _EVIDENCE_ROW_BYTES * bool(node.step_key)


def settle_fates(survey: Survey, pace: Pace, *, evict_rebuildable: bool) -> None:
    """A state can be without its files only if there is a way to get them back."""
    for node in pace(survey.nodes):
        has_source = node.parent is not None and node.parent.fate is not Fate.DELETE
        can_return = node.fetchable or (node.repeatable and has_source)
        if node.fate is Fate.KEEP and (
            node.evicted or (evict_rebuildable and can_return and node.need is not Need.WHOLE)
        ):
            node.fate = Fate.EVICT
        if node.fate is Fate.EVICT and not can_return and not node.need:
            node.fate = Fate.DELETE
