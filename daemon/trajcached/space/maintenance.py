"""What callers ask about disk space. If one is cancelled, its work stops at the next rest."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from trajcache.names import BranchId, StateId
from trajcached.base.waiting import in_thread
from trajcached.space.budget import Budget
from trajcached.space.collector import Order, Report, compact
from trajcached.space.fsck import Fsck, Problem
from trajcached.space.holders import Holders, index_older_store, mark_new_store
from trajcached.space.holdings import Holdings
from trajcached.space.marks import Marks
from trajcached.space.pace import Pace
from trajcached.space.plan import EvictionPlan
from trajcached.space.removal import RemovalTarget, remove
from trajcached.space.retention import Retention
from trajcached.space.survey import Survey
from trajcached.space.usage import Usage, measure
from trajfs import reach


class StateUsage(Struct, frozen=True):
    holders: list[str]
    evicted: bool
    size: int


class Maintenance:
    def __init__(self, db: Holdings, budget: Budget) -> None:
        self._db, self._budget = db, budget
        mark_new_store(db)

    async def finish_removals(self) -> None:
        """Delete the objects that `remove` has left, so that sizes show what it freed."""
        if self._budget.has_garbage:
            await self.collect(Order())

    def usage(self) -> Usage:
        """Safe in any thread."""
        return measure(self._db)

    async def protected_bytes(self) -> int:
        def plan(pace: Pace) -> EvictionPlan:
            return EvictionPlan(self._db, Survey(self._db, Retention(self._db, pace), pace), pace)

        return (await self._budget.alone(plan)).protected_bytes

    async def usage_of(self, state: StateId) -> StateUsage:
        def look(pace: Pace) -> StateUsage:
            record, marks = self._db.graph.record(state), Marks(self._db.store, pace)
            size = (
                marks.outline(record.state) if record.evicted else marks.whole(reach.of_state(record.state))
            )
            index_older_store(self._db, pace)
            return StateUsage(Holders(self._db, pace).of(state), record.evicted, size)

        return await self._budget.alone(look)

    async def collect(self, order: Order) -> Report:
        return await self._budget.alone(partial(self._budget.collect, order))

    async def remove(self, targets: list[RemovalTarget]) -> list[list[str]]:
        """For each, what still holds it."""
        await self._db.rollouts.release([each.id for each in targets if isinstance(each.id, BranchId)])
        return await self._budget.alone(partial(remove, self._db, self._budget, targets))

    async def compact(self) -> None:
        await self.finish_removals()
        await self._budget.alone(partial(compact, self._db))

    async def fsck(self, report: Callable[[Fsck, Problem | None], None], *, repair: bool) -> None:
        fsck: Fsck = Fsck(self._db, lambda problem: report(fsck, problem), repair=repair)
        await in_thread(lambda stop: fsck.rehash(Pace(stop)))
        await self._budget.alone(fsck.check)
        report(fsck, None)
