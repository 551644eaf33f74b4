"""How long branches last after their release."""

import heapq
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trajcache.names import BranchId, StateId
from trajcached.base import clock
from trajcached.space.barrier import Barrier
from trajcached.space.holdings import Holdings
from trajcached.space.notes import RECEIPT_GRACE_NS
from trajcached.space.pace import Pace
from trajcached.tables.branches import Branch, Cohort
from trajcached.tables.ledger import Change, Table
from trajcached.tables.referrers import COHORT_BYTES

_BRANCH_KEY_BYTES = 12
# Every key starts with this.
_ALL = (b"",)


class BranchHold(Struct, frozen=True):
    """A state that is a kept branch's head, or else in its history."""

    state: StateId
    branch: BranchId
    is_head: bool = False


def with_descendants(db: Holdings, cohorts: Iterable[bytes], pace: Pace) -> set[bytes]:
    found = set(cohorts)
    waiting = list(found)
    for cohort in pace(waiting):
        forks = set(db.graph.referrers.forks_of(cohort)) - found
        found |= forks
        waiting += forks
    return found


class Family(Struct, frozen=True):
    """A cohort, and those of its members that have rows of their own."""

    cohort: Cohort
    rows: dict[BranchId, Branch]

    def ids(self) -> Iterator[BranchId]:
        return (BranchId(f"{self.cohort.prefix}{number:04x}") for number in range(self.cohort.count))

    def unchanged(self) -> Branch | None:
        """One member that stands for all that have no row."""
        if len(self.rows) == self.cohort.count:
            return None
        return self.cohort.first.with_record(id=next(each for each in self.ids() if each not in self.rows))

    def distinct(self) -> list[Branch]:
        return [each for each in (*self.rows.values(), self.unchanged()) if each and not each.forgotten]


class Retention:
    """Under `pressure`, throwaway branches go at once.

    It looks only at the `cohorts` with these keys. To delete any, they must include all their descendants.
    """

    def __init__(
        self,
        db: Holdings,
        pace: Pace,
        *,
        pressure: bool = False,
        cohorts: Collection[bytes] = _ALL,
    ) -> None:
        self._db, self._pace, self._cohorts = db, pace, cohorts
        self._now = clock.now_ns()
        self._period = int(db.config.retention_days * clock.DAY_NS)
        self._throwaway_period = RECEIPT_GRACE_NS if pressure else min(self._period, clock.DAY_NS)
        self._removed = self._branches_in(db.notes.removed_branches.name)
        self._recorded = self._branches_in("records")
        self.deleted = 0
        # For each branch that a kept one descends from, one such fork, and the last step whose state any needs.
        self.kept_forks: dict[BranchId, tuple[BranchId, int]] = {}
        self._parent_cohorts: set[str] = set()
        for family in self.families():
            self._note_ancestors(family)

    def families(self) -> Iterator[Family]:
        branches = self._db.branches
        for prefix in self._cohorts:
            rows: Iterator[tuple[bytes, Any]]
            rows = heapq.merge(
                branches.cohorts.scan(prefix), branches.changed.scan(prefix), key=itemgetter(0)
            )
            for _, group in groupby(self._pace(rows), lambda row: row[0][:COHORT_BYTES]):
                first, *members = (row for _, row in group)
                if isinstance(first, Cohort):
                    yield Family(first, {each.record.id: each for each in members})

    def holds(self, steps_of: Iterable[bytes] = _ALL) -> Iterator[BranchHold]:
        """What kept branches hold. Only the steps of the branches with the keys `steps_of` are read."""
        branches = self._db.branches
        # For each branch whose history counts, who needs it, and up to which step.
        histories = {branch_id: fork for branch_id, fork in self.kept_forks.items() if fork[1] >= 0}
        for branch_id, (fork, _) in histories.items():
            if ancestor := branches.find(branch_id):
                yield BranchHold(ancestor.record.base, fork)
        for family in self.families():
            for record in (each.record for each in family.distinct() if self._holds_states(each)):
                yield BranchHold(record.head, record.id, is_head=True)
                if record.length > record.forked_at or record.head != record.base:
                    yield BranchHold(record.base, record.id)
                    histories[record.id] = record.id, record.length
        for prefix in steps_of:
            for _, row in self._pace(branches.steps.scan(prefix)):
                if (history := histories.get(row.step.branch)) and row.step.index <= history[1]:
                    yield BranchHold(row.step.state, history[0])

    def delete_lapsed(self, barrier: Barrier) -> None:
        """Forks go before their parents, so whatever can still be forked has its whole lineage."""
        parents: list[Family] = []

        def leaves() -> Iterator[Family]:
            for family in self.families():
                if any(map(self._may_go, family.distinct())):
                    if family.cohort.prefix in self._parent_cohorts:
                        parents.append(family)
                    else:
                        yield family

        barrier.change_each(leaves(), lambda change, family: self._delete(change, family, barrier))
        parents.sort(key=lambda family: -family.cohort.first.record.sequence)
        barrier.change_each(parents, lambda change, family: self._delete(change, family, barrier))

    def _branches_in(self, table: str) -> set[BranchId]:
        rows = (row for prefix in self._cohorts for row in self._db.ledger.scan(table, prefix, b""))
        return {BranchId.from_raw(key[:_BRANCH_KEY_BYTES]) for key, _ in self._pace(rows)}

    def _holds_states(self, branch: Branch) -> bool:
        return not self._is_scrap(branch) and not self._has_lapsed(branch)

    def _is_scrap(self, branch: Branch) -> bool:
        return branch.throwaway and branch.record.id not in self._recorded

    def _has_lapsed(self, branch: Branch) -> bool:
        released = branch.released_ns(self._now)
        period = self._throwaway_period if self._is_scrap(branch) else self._period
        return released is not None and (self._now - released >= period or branch.record.id in self._removed)

    def _is_over(self, branch: Branch, barrier: Barrier) -> bool:
        """A release waits for the branch's step, but the end of a lifetime does not."""
        record, longest_step = branch.record, self._db.config.limits.timeout_seconds * 1e9
        expired_lately = record.released_ns is None and self._now - (record.expires_ns or 0) < longest_step
        return self._has_lapsed(branch) and not (expired_lately and record.head in barrier.held)

    def _may_go(self, branch: Branch) -> bool:
        return self._has_lapsed(branch) and branch.record.id not in self.kept_forks

    def _note_ancestors(self, family: Family) -> None:
        record = family.cohort.first.record
        if record.parent is None:
            return
        self._parent_cohorts.add(record.parent[:-4])
        kept = [each for each in family.distinct() if not self._has_lapsed(each)]
        holds = any(map(self._holds_states, kept))
        while kept and record.parent and (parent := self._db.branches.find(record.parent)):
            last = record.forked_at if holds else -1
            if record.parent in self.kept_forks and self.kept_forks[record.parent][1] >= last:
                return
            self.kept_forks[record.parent] = kept[0].record.id, last
            record = parent.record

    def _delete(self, change: Change, family: Family, barrier: Barrier) -> None:
        db, branches = self._db, self._db.branches
        mounted = {each.branch for each in list(db.user_mounts.by_path.values())}
        unchanged = family.unchanged()
        others_go = unchanged is not None and self._is_over(unchanged, barrier)
        going, staying = [], 0
        for branch_id in family.ids() if others_go else family.rows:
            branch = family.rows.get(branch_id)
            if branch and branch.forgotten:
                continue
            in_use = branch_id in mounted or db.containers.busy(branch_id) is not None
            is_needed = in_use or branch_id in self.kept_forks or branch_id in barrier.branches
            if is_needed or (branch and not self._is_over(branch, barrier)):
                staying += 1
                barrier.spare_branch(family.cohort.first.record.parent)
            else:
                going.append(branch_id)
        whole_cohort = not staying and (others_go or unchanged is None)
        ended: set[int] = set()
        for branch_id in going:
            if branch := family.rows.get(branch_id):
                branches.save(change, replace(branch, forgotten=True))
            elif not whole_cohort:
                continue
            self.deleted += 1
            if (gone := branch or unchanged) and not gone.throwaway:
                ended.add(gone.released_ns(self._now) or self._now)
            if branch_id in self._recorded:
                db.records.forget(change, branch_id)
        if ended:
            branches.deletions.note(change, family.cohort.first.record, max(ended))
        if whole_cohort:
            branches.delete(change, family.cohort)
            for branch_id in family.rows:
                change.delete(branches.changed, branch_id.raw)

    def delete_leftovers(self, barrier: Barrier) -> None:
        """A branch may have too many rows for one change, so they follow it."""
        db = self._db

        def is_gone(key: bytes) -> bool:
            return db.branches.find(BranchId.from_raw(key)) is None

        def orphans() -> Iterator[tuple[Table[Any], bytes]]:
            tables: list[Table[Any]] = [db.branches.steps, db.branches.tried, self._db.notes.removed_branches]
            for table in tables:
                keys = (key for key, _ in self._pace(db.ledger.scan(table.name, b"", b"")))
                for owner, owned in groupby(keys, itemgetter(slice(_BRANCH_KEY_BYTES))):
                    if is_gone(owner):
                        yield from ((table, key) for key in owned)

        barrier.change_each(orphans(), lambda change, row: change.delete(*row))
        for path in self._pace((db.store.folder / "private").glob("b-*")):
            if is_gone(BranchId(path.stem).raw):
                path.unlink()
