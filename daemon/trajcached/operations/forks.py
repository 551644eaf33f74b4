"""New branches from a state or from a branch, with or without its processes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio
from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Reuse
from trajcache.errors import InvalidInput
from trajcached.base import eager
from trajcached.cache.database import Database
from trajcached.execution.containers import Containers
from trajcached.execution.engine import Engine
from trajcached.operations.replay import Replayer
from trajcached.operations.rollouts import Rollouts, refusal_of_live
from trajcached.sandbox.criu import NotExact
from trajcached.tables.branches import Branch, Cohort, ForkPoint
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
    checkpoints: bool = False
    # Whether the point was given as a branch's head, and not as a step in its history.
    is_head: bool = False


class Forks:
    def __init__(
        self, db: Database, engine: Engine, containers: Containers, replayer: Replayer, rollouts: Rollouts
    ) -> None:
        self._rollouts = rollouts
        self._ledger, self._graph, self._branches = db.ledger, db.graph, db.branches
        self._engine, self._containers, self._replayer = engine, containers, replayer

    def try_plain(self, order: ForkOrder) -> Cohort | None:
        """Make the forks, unless they need processes, or their state has been evicted. Safe in any thread."""
        if order.files_only and order.accept_inexact:
            raise InvalidInput(
                "files_only leaves the processes out, and accept_inexact replays them; choose one"
            )
        point = self._rollouts.without_processes(order.point) if order.files_only else order.point
        with self._graph.holding(point.state):
            if point.live_since is None and not self._graph.record(point.state).evicted:
                return self._add(self._plan(order, point))
        return None

    async def fork_live(self, order: ForkOrder) -> Cohort:
        """All the forks or none. If the caller is cancelled, their containers are closed."""
        # A branch's head is never evicted, so it does not begin as a state that a rebuild may fail to give.
        with self._graph.holding(order.point.state):
            await self._engine.make_present(order.point.state)
            if cohort := self.try_plain(order):
                return cohort
        try:
            return await self._copy(order)
        except NotExact as cause:
            if not (order.accept_inexact and order.point.parent):
                raise refusal_of_live(order.point, f"their memory cannot be copied: {cause}") from None
        return await self._replay(order)

    async def _copy(self, order: ForkOrder) -> Cohort:
        """The first fork is restored at once, which proves the checkpoint. The others wait for their first use.

        A copy that is in memory alone does not last, so then all of them are restored.
        """
        point, copy, parent = order.point, None, order.point.parent
        is_latest = (
            parent and point.index == parent.record.length and not self._graph.is_checkpoint(point.state)
        )
        if parent and (order.is_head or is_latest) and self._containers.busy(parent.record.id):
            self._containers.check_room()
            taken = await self._rollouts.copy_processes(
                parent, may_store=True, must_be_unmoved=not order.is_head
            )
            point, copy = taken or (point, None)
        cohort = self._plan(order, point)
        if point.live_since is None:
            return self._add(cohort)
        if copy:
            self._containers.check_room(order.count)
        else:
            self._rollouts.check_has_memory(point)

        async def restore(fork: Branch) -> None:
            with self._engine.rollout(point.state, "replay", fork.seed) as rollout:
                rollout.key = fork.record.id
                await self._engine.restore(rollout, copy)

        with self._graph.holding(point.state):
            async with self._starting([cohort.member(n) for n in range(order.count if copy else 1)], restore):
                return self._add(cohort)

    async def _replay(self, order: ForkOrder) -> Cohort:
        cohort = self._plan(order, order.point)
        self._containers.check_room(order.count)
        flaws = []

        async def replay(fork: Branch) -> None:
            flaws.append(await self._replayer.replay(order.point, fork))

        async with self._starting([cohort.member(number) for number in range(order.count)], replay):
            inexact = cohort.first.record.inexact or next(filter(None, flaws), _REPLAYED)
            return self._add(replace(cohort, first=cohort.first.with_record(inexact=inexact)))

    @asynccontextmanager
    async def _starting(
        self, forks: list[Branch], start: Callable[[Branch], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Starts the forks' processes side by side, and ends them if that fails, or the block does."""
        try:
            await (start(forks[0]) if len(forks) == 1 else _side_by_side(start, forks))
            yield
        except BaseException:
            await eager.enter_trio()
            with trio.CancelScope(shield=True):
                for fork in forks:
                    await self._engine.discard(fork.record.id)
            raise

    def _plan(self, order: ForkOrder, point: ForkPoint) -> Cohort:
        cohort = self._branches.plan(
            point, order.count, order.reuse, order.lifetime_seconds, order.membership
        )
        if order.checkpoints or (point.parent and point.parent.takes_checkpoints):
            return replace(cohort, first=replace(cohort.first, takes_checkpoints=True))
        return cohort

    def _add(self, cohort: Cohort) -> Cohort:
        with self._ledger.change() as change:
            self._graph.record(cohort.first.record.base)
            return self._branches.add(change, cohort)


async def _side_by_side(start: Callable[[Branch], Awaitable[None]], forks: list[Branch]) -> None:
    await eager.enter_trio()
    try:
        async with trio.open_nursery() as nursery:
            for fork in forks:
                nursery.start_soon(start, fork)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
