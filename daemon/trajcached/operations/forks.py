"""New branches from a state or from a branch, with or without its processes."""

import trio
from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Reuse
from trajcache.errors import InvalidInput
from trajcached.cache.database import Database
from trajcached.execution.containers import Containers
from trajcached.execution.engine import Engine
from trajcached.operations.replay import Replayer
from trajcached.operations.rollouts import refusal_of_live
from trajcached.tables.branches import Cohort, ForkPoint
from trajcached.tables.jobs import NO_MEMBERSHIP, Membership

_REPLAYED = "its processes were started again by a replay, so their memory may differ"


class ForkOrder(Struct, frozen=True):
    """`accept_inexact` and `files_only` matter only at a point that has processes."""

    point: ForkPoint
    count: int
    reuse: Reuse | None = None
    lifetime_seconds: float = 0
    accept_inexact: bool = False
    files_only: bool = False
    membership: Membership = NO_MEMBERSHIP


class Forks:
    def __init__(self, db: Database, engine: Engine, containers: Containers, replayer: Replayer) -> None:
        self._ledger, self._graph, self._branches = db.ledger, db.graph, db.branches
        self._engine, self._containers, self._replayer = engine, containers, replayer

    def try_plain(self, order: ForkOrder) -> Cohort | None:
        """Make the forks, unless they need processes. Safe in any thread."""
        if order.files_only and order.accept_inexact:
            raise InvalidInput(
                "files_only leaves the processes out, and accept_inexact replays them; choose one"
            )
        point = replace(order.point, live_since=None) if order.files_only else order.point
        return self._add(self._plan(order, point)) if point.live_since is None else None

    async def fork_live(self, order: ForkOrder) -> Cohort:
        """All the forks or none. If the caller is cancelled, their containers are closed."""
        if not order.accept_inexact:
            raise refusal_of_live(order.point, "their memory cannot be copied")
        return await self._replay(order)

    async def _replay(self, order: ForkOrder) -> Cohort:
        cohort = self._plan(order, order.point)
        self._containers.check_room(order.count)
        forks, flaws = [cohort.member(number) for number in range(order.count)], []

        async def replay(number: int) -> None:
            flaws.append(await self._replayer.replay(order.point, forks[number]))

        try:
            try:
                async with trio.open_nursery() as nursery:
                    for number in range(order.count):
                        nursery.start_soon(replay, number)
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            inexact = cohort.first.record.inexact or next(filter(None, flaws), _REPLAYED)
            return self._add(replace(cohort, first=cohort.first.with_record(inexact=inexact)))
        except BaseException:
            with trio.CancelScope(shield=True):
                for fork in forks:
                    await self._engine.discard(fork.record.id)
            raise

    def _plan(self, order: ForkOrder, point: ForkPoint) -> Cohort:
        return self._branches.plan(point, order.count, order.reuse, order.lifetime_seconds, order.membership)

    def _add(self, cohort: Cohort) -> Cohort:
        with self._ledger.change() as change:
            self._graph.record(cohort.first.record.base)
            return self._branches.add(change, cohort)
