"""Deletes the ledger's rows, those that refer before those that are referred to. Any prefix of this is sound."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from trajcache.hashing import Domain
from trajcache.history import Execution
from trajcache.names import BranchId, StateId
from trajcached.base import clock
from trajcached.cache.derivations import NameRecord
from trajcached.cache.reuse import Evidence
from trajcached.space.barrier import Barrier
from trajcached.space.holdings import Holdings
from trajcached.space.notes import RECEIPT_GRACE_NS
from trajcached.space.pace import Pace
from trajcached.space.survey import Fate, StateNode, Survey
from trajcached.tables.ledger import Change, Table
from trajcached.tables.referrers import COHORT_BYTES, Referrer, Referrers
from trajfs.keyset import KeySet

V = TypeVar("V")

# A KeySet wants keys that are evenly spread.
_spread = Domain("execution id").of_bytes


class Pruning:
    def __init__(self, db: Holdings, survey: Survey, barrier: Barrier, pace: Pace) -> None:
        self._db, self._survey, self._barrier, self._pace = db, survey, barrier, pace
        self._states = db.graph.states
        self._needed_steps, self._receipts, self._actions = KeySet(), KeySet(), KeySet()
        self.evicted = self.deleted = 0
        self.spared: set[StateId] = set()

    def run(self, unwanted: set[bytes]) -> None:
        db = self._db
        self._sift(self._db.notes.losses, self._is_still_lost)
        self._prune_states()
        self._sift(db.derivations.names, self._is_useful_name)
        self._sift(db.derivations.heard, self._is_useful_hearsay)
        self._rewrite(db.index.evidence, lambda key, row: self._evidence_if_useful(key, row, unwanted))
        for _, evidence in self._pace(db.index.evidence.scan()):
            self._actions.add(evidence.action_digest)
            for variant in evidence.variants:
                self._receipts.add(_spread(variant.execution_id.encode()))
        for _, row in self._pace(db.branches.steps.scan()):
            self._actions.add(row.action_digest)
            self._receipts.add(_spread(row.step.execution_id.encode()))
        self._sift(db.index.executions, self._is_needed_receipt)
        self._sift(db.index.actions, lambda key, _: key in self._actions or key in self._barrier.actions)
        self._sift_within(db.index.commands, lambda digest: digest in db.index.actions)
        self._sift_within(db.adoption.candidates, lambda each: each.state.raw in self._states)
        self._sift(self._db.notes.last_used, lambda key, _: key in self._states)
        self._sift(self._db.notes.removed_states, lambda key, _: key in self._states)
        self._sift(db.ledger.table("references", StateId), lambda _, state: state.raw in self._states)
        self._sift(db.graph.referrers.by_state, lambda key, _: self._still_refers(key))
        self._sift(db.graph.referrers.forks, lambda key, _: key[COHORT_BYTES:] in db.branches.cohorts)

    def _sift(self, table: Table[V], stays: Callable[[bytes, V], bool]) -> None:
        self._rewrite(table, lambda key, row: row if stays(key, row) else None)

    def _sift_within(self, table: Table[tuple[V, ...]], stays: Callable[[V], bool]) -> None:
        self._rewrite(
            table, lambda _, row: row if all(map(stays, row)) else tuple(filter(stays, row)) or None
        )

    def _rewrite(self, table: Table[V], revise: Callable[[bytes, V], V | None]) -> None:
        """`revise` gives the row itself to leave it, or None to delete it. It is asked again under the lock."""

        def apply(change: Change, key: bytes) -> None:
            row = table.get(key)
            if row is None or (revised := revise(key, row)) is row:
                return
            if revised is None:
                change.delete(table, key)
            else:
                change.put(table, key, revised)

        stale = (key for key, row in self._pace(table.scan()) if revise(key, row) is not row)
        self._barrier.change_each(stale, apply)

    def _prune_states(self) -> None:
        nodes, firsts = self._survey.nodes, self._db.graph.first_by_content
        going = [node for node in reversed(nodes) if _loses_something(node)]
        # Of the states with one content, the oldest that stays answers to the content name.
        successors: dict[bytes, bytes] = {node.key[:32]: b"" for node in going if node.fate is Fate.DELETE}
        for node in self._pace(reversed(nodes)):
            if node.fate is not Fate.DELETE and node.key[:32] in successors:
                successors[node.key[:32]] = node.key
        # Children go first, so that whatever can still be asked for can still be rebuilt.
        self._barrier.change_each(going, lambda change, node: self._evict_or_delete(change, node, successors))

        def restore(change: Change, key: bytes) -> None:
            if key[:32] not in firsts:
                change.put(firsts, key[:32], StateId.from_raw(key))

        self._barrier.catch_up()
        keys = [*(node.key for node in nodes), *self._barrier.states]
        nameless = (key for key in self._pace(keys) if key[:32] not in firsts and key in self._states)
        self._barrier.change_each(nameless, restore)
        for node in self._pace(nodes):
            if node.step_key and node.fate is not Fate.DELETE:
                self._needed_steps.add(node.step_key)

    def _evict_or_delete(self, change: Change, node: StateNode, successors: dict[bytes, bytes]) -> None:
        barrier, firsts = self._barrier, self._db.graph.first_by_content
        state_id = StateId.from_raw(node.key)
        # A run of its step since the survey may have diverged.
        was_run = node.fate is Fate.EVICT and node.step_key in barrier.evidence
        if node.key in barrier.states or state_id in barrier.held or was_run:
            barrier.spare_state(node.key)
            node.fate = Fate.KEEP
            self.spared.add(state_id)
        elif node.fate is Fate.EVICT:
            self._db.graph.evict(change, self._states[node.key])
            self.evicted += 1
        else:
            change.delete(self._states, node.key)
            self.deleted += 1
            if firsts.get(content := node.key[:32]) == state_id:
                if successors[content]:
                    change.put(firsts, content, StateId.from_raw(successors[content]))
                else:
                    change.delete(firsts, content)

    def _is_useful_name(self, _: bytes, record: NameRecord) -> bool:
        kept = tuple(each for each in record.derivations if each.state.raw in self._states)
        for derivation in kept:
            for link in derivation.links:
                self._needed_steps.add(link.key)
        # A chain whose state has gone is never served, but it may still contradict one that is.
        return bool(kept or record.conflict)

    def _is_useful_hearsay(self, key: bytes, said: dict[str, NameRecord]) -> bool:
        # One store's chain may contradict another's, so they go together or not at all.
        useful = [self._is_useful_name(key, record) for record in said.values()]
        return any(useful)

    def _evidence_if_useful(self, key: bytes, evidence: Evidence, unwanted: set[bytes]) -> Evidence | None:
        if key in self._needed_steps or key in self._barrier.evidence:
            return evidence
        if evidence.parent.raw not in self._states:
            return None
        can_serve = not evidence.variants or any(
            variant.state.raw in self._states for variant in evidence.variants
        )
        if can_serve and key not in unwanted:
            return evidence
        # Forgetting that a step diverged would let two runs confirm it again.
        if evidence.divergence or evidence.disputes:
            return replace(evidence, variants=()) if evidence.variants else evidence
        return None

    def _is_needed_receipt(self, key: bytes, run: Execution) -> bool:
        is_new = abs(clock.now_ns() - run.started_ns - run.duration_ns) < RECEIPT_GRACE_NS
        is_named = _spread(key) in self._receipts or key in self._barrier.receipts
        return is_named or is_new or self._db.notes.is_being_served(run.id)

    def _still_refers(self, row_key: bytes) -> bool:
        stamp, kind, key = Referrers.parse(row_key)
        match kind:
            case Referrer.TAG:
                tagged = self._db.graph.tags.get(key)
                return tagged is not None and tagged.stamp == stamp
            case Referrer.EVICTED_CHILD:
                child = self._states.get(key)
                return child is not None and child.evicted
            case Referrer.COHORT:
                return key in self._db.branches.cohorts
            case Referrer.BRANCH:
                return self._db.branches.find(BranchId.from_raw(key)) is not None

    def _is_still_lost(self, key: bytes, _: str) -> bool:
        if record := self._states.get(key):
            return record.evicted
        return key in self._survey.dangling or key in self._db.index.executions


def _loses_something(node: StateNode) -> bool:
    return node.fate is Fate.DELETE or (node.fate is Fate.EVICT and not node.evicted and not node.fetchable)
