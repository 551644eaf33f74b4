"""How long branches last after their release."""

import heapq
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trajcache.names import BranchId
from trajcached.base import clock
from trajcached.space.barrier import Barrier
from trajcached.space.holdings import Holdings
from trajcached.space.notes import RECEIPT_GRACE_NS, Notes
from trajcached.space.pace import Pace
from trajcached.tables.branches import Branch, Cohort
from trajcached.tables.ledger import Change, Table

_BRANCH_KEY_BYTES = 12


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
    """Under `pressure`, throwaway branches go at once."""

    def __init__(self, db: Holdings, notes: Notes, pace: Pace, *, pressure: bool = False) -> None:
        self._db, self._notes, self._pace = db, notes, pace
        self._now = clock.now_ns()
        self._period = int(db.config.retention_days * clock.DAY_NS)
        self._throwaway_period = RECEIPT_GRACE_NS if pressure else min(self._period, clock.DAY_NS)
        self._removed = {BranchId.from_raw(key) for key, _ in notes.removed_branches.scan()}
        self._recorded = {
            BranchId.from_raw(key[:_BRANCH_KEY_BYTES]) for key, _ in pace(db.ledger.scan("records", b"", b""))
        }
        self.deleted = 0
        # For each branch that a kept one descends from, one such fork, and the last step whose state any needs.
        self.heirs: dict[BranchId, tuple[BranchId, int]] = {}
        self._parent_cohorts: set[str] = set()
        for family in self.families():
            self._note_ancestors(family)

    def families(self) -> Iterator[Family]:
        branches = self._db.branches
        rows: Iterator[tuple[bytes, Any]]
        rows = heapq.merge(branches.cohorts.scan(), branches.changed.scan(), key=itemgetter(0))
        for _, group in groupby(self._pace(rows), lambda row: row[0][: _BRANCH_KEY_BYTES - 2]):
            first, *members = (row for _, row in group)
            if isinstance(first, Cohort):
                yield Family(first, {each.record.id: each for each in members})

    def holds_states(self, branch: Branch) -> bool:
        return not self._is_scrap(branch) and not self._has_lapsed(branch)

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
        self._delete_leftovers(barrier)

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
        return self._has_lapsed(branch) and branch.record.id not in self.heirs

    def _note_ancestors(self, family: Family) -> None:
        record = family.cohort.first.record
        if record.parent is None:
            return
        self._parent_cohorts.add(record.parent[:-4])
        kept = [each for each in family.distinct() if not self._has_lapsed(each)]
        holds = any(map(self.holds_states, kept))
        while kept and record.parent and (parent := self._db.branches.find(record.parent)):
            last = record.forked_at if holds else -1
            if record.parent in self.heirs and self.heirs[record.parent][1] >= last:
                return
            self.heirs[record.parent] = kept[0].record.id, last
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
            in_use = branch_id in mounted or branch_id in db.rollouts.containers
            is_needed = in_use or branch_id in self.heirs or branch_id in barrier.branches
            if is_needed or (branch and not self._is_over(branch, barrier)):
                staying += 1
                barrier.spare_branch(family.cohort.first.record.parent)
            else:
                going.append(branch_id)
        whole_cohort = not staying and (others_go or unchanged is None)
        for branch_id in going:
            if branch := family.rows.get(branch_id):
                branches.save(change, replace(branch, forgotten=True))
            elif not whole_cohort:
                continue
            self.deleted += 1
            if branch_id in self._recorded:
                db.records.forget(change, branch_id)
        if whole_cohort:
            change.delete(branches.cohorts, family.cohort.first.cohort)
            for branch_id in family.rows:
                change.delete(branches.changed, branch_id.raw)

    def _delete_leftovers(self, barrier: Barrier) -> None:
        """A branch may have too many rows for one change, so they follow it."""
        db = self._db

        def is_gone(key: bytes) -> bool:
            return db.branches.find(BranchId.from_raw(key)) is None

        def orphans() -> Iterator[tuple[Table[Any], bytes]]:
            tables: list[Table[Any]] = [
                db.branches.steps,
                db.branches.tried,
                self._notes.removed_branches,
            ]
            for table in tables:
                keys = (key for key, _ in self._pace(db.ledger.scan(table.name, b"", b"")))
                for owner, owned in groupby(keys, itemgetter(slice(_BRANCH_KEY_BYTES))):
                    if is_gone(owner):
                        yield from ((table, key) for key in owned)

        barrier.change_each(orphans(), lambda change, row: change.delete(*row))
        for path in self._pace((db.store.folder / "private").glob("b-*")):
            if is_gone(BranchId(path.stem).raw):
                path.unlink()
