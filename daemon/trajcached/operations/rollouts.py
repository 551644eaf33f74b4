"""What callers do with branches: step, fork and release them. Keeps the sandboxes of live ones."""

from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager

import trio
from msgspec.structs import replace

from trajcache.actions import Reuse
from trajcache.errors import LimitExceeded
from trajcache.names import BranchId, StateId
from trajcached.base import clock
from trajcached.base.waiting import Admission, KeyedLocks, in_thread
from trajcached.cache.calls import Call
from trajcached.cache.database import Database
from trajcached.cache.outputs import Transcript
from trajcached.cache.reuse import LIVE, Judgement
from trajcached.execution.branch_rollout import BranchRollout, PrivateFolder
from trajcached.execution.container import Container
from trajcached.execution.engine import Engine
from trajcached.execution.executor import Executor
from trajcached.execution.rollout import StepOutcome
from trajcached.execution.uploads import Upload
from trajcached.operations.replay import Replayer
from trajcached.operations.targets import Target
from trajcached.tables.branches import Branch, Cohort, ForkPoint
from trajfs.mounts import PrivateFiles

Taken = tuple[StepOutcome, Branch]


class Rollouts:
    def __init__(
        self,
        db: Database,
        private_folder: PrivateFolder,
        engine: Engine,
        executor: Executor,
        replayer: Replayer,
        admission: Admission,
        most_live: int,
    ) -> None:
        self._ledger, self._graph, self._events, self._branches = db.ledger, db.graph, db.events, db.branches
        self._engine, self._executor, self._replayer = engine, executor, replayer
        self.private_folder = private_folder
        self._admission, self._most_live = admission, most_live
        self._locks = KeyedLocks()
        self.containers: dict[BranchId, Container] = {}
        self._stepping: dict[BranchId, BranchRollout] = {}

    def judge(self, target: Target, call: Call, key: bytes) -> Judgement:
        """Whether this step would be a hit. Safe in any thread."""
        if target.point.live_since is not None:
            return LIVE
        if target.point.parent is None:
            return self._engine.judge(self._engine.rollout(target.state, "branch", b"unused"), call, key)
        return self._engine.judge(self._rollout(target.branch, target.point), call, key)

    def try_hit(self, target: Target, call: Call) -> Taken | None:
        """Take the step if that needs no waiting and no work. Safe in any thread."""
        key, branch = self._engine.key(target.state, call), target.branch
        with self._ledger.change() as change:
            if target.point.live_since is not None:
                return None
            if branch and (
                branch.record.id in self._locks.busy or self._branches.get_open(branch.record.id) != branch
            ):
                return None
            rollout = self._rollout(branch, target.point)
            judgement = self._engine.judge(rollout, call, key)
            if judgement.variant is None:
                return None
            outcome = self._engine.take_hit(change, rollout, call, judgement)
        return outcome, rollout.branch

    def files_now(self, branch: Branch) -> StateId | None:
        """What a live branch's processes have written so far, as a state. Blocks."""
        container = self.containers.get(branch.record.id)
        return self._executor.peek(container, branch.record.head) if container else None

    async def exec(self, target: Target, call: Call, transcript: Transcript) -> Taken:
        async with self.entered(target) as rollout:
            if rollout.keeps_processes and not rollout.container:
                rollout.admit = self._need_room
            self._stepping[branch_id := rollout.branch.record.id] = rollout
            try:
                return await self._engine.step(rollout, call, transcript), rollout.branch
            finally:
                del self._stepping[branch_id]

    def interrupt(self, branch_id: BranchId) -> bool:
        """End the branch's running command and keep its step. Safe in any thread."""
        rollout = self._stepping.get(branch_id)
        if interruption := rollout and rollout.interruption:
            interruption.request()
        return bool(interruption)

    async def put(self, target: Target, uploads: Iterable[Upload]) -> Taken:
        self._admission.check()
        async with self.entered(target) as rollout:
            await self._engine.wind_down(rollout, only_if_quiet=True)
            await self._engine.make_present(rollout.head)
            return await in_thread(lambda _: self._executor.put(rollout, uploads)), rollout.branch

    @asynccontextmanager
    async def entered(self, target: Target) -> AsyncIterator[BranchRollout]:
        """The sole use of a branch, or a throwaway one. Processes that were lost in a restart are replayed."""
        async with self._locks.holding(target.branch.record.id if target.branch else object()):
            # Under the ledger's lock, a hit that began before this branch was marked busy has landed.
            with self._ledger.lock:
                branch = target.branch and self._branches.get_open(target.branch.record.id)
            rollout = self._rollout(branch, target.point)
            rollout.private = self.private_folder.read(rollout.branch)
            branch_id = rollout.branch.record.id
            with rollout:
                rollout.container = self.containers.get(branch_id)
                if rollout.branch.live_since is not None and rollout.container is None:
                    point = self._branches.point(branch) if branch else target.point
                    private = self.private_folder.read_before_live(branch_id)
                    rollout.container, _ = await self._replay(
                        point, rollout.seed, private, accept_inexact=False
                    )
                try:
                    yield rollout
                finally:
                    await self._leave(rollout)

    def fork_plain(self, cohort: Cohort) -> Cohort:
        """Safe in any thread."""
        with self._ledger.change() as change:
            self._graph.record(cohort.first.record.base)
            return self._branches.add(change, cohort)

    async def fork_live(
        self, target: Target, count: int, reuse: Reuse | None, lifetime_seconds: float, accept_inexact: bool
    ) -> Cohort:
        """All the forks or none. If the caller is cancelled, their sandboxes are closed."""
        point = target.point
        if target.branch and target.branch.record.id in self.containers:
            async with self.entered(target) as rollout:
                await self._engine.wind_down(rollout, only_if_quiet=True)
            point = self._branches.point(rollout.branch)
        cohort = self._branches.plan(point, count, reuse, lifetime_seconds)
        if point.live_since is None:
            return self.fork_plain(cohort)
        self._need_room(count)
        containers: dict[BranchId, Container | None] = {}
        flaws = [cohort.first.record.inexact]

        async def replay(member: Branch) -> None:
            containers[member.record.id], flaw = await self._replay(
                point, member.seed, (), accept_inexact=accept_inexact
            )
            flaws.append(flaw)

        try:
            try:
                async with trio.open_nursery() as nursery:
                    for number in range(count):
                        nursery.start_soon(replay, cohort.member(number))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            first = cohort.first.with_record(inexact=next(filter(None, flaws), ""))
            cohort = self.fork_plain(replace(cohort, first=first))
        except BaseException:
            await _close(containers.values())
            raise
        for number, container in enumerate(
            containers[cohort.member(number).record.id] for number in range(count)
        ):
            self._keep(cohort.member(number), container)
        return cohort

    async def release(self, branch_ids: list[BranchId]) -> None:
        for branch_id in branch_ids:
            async with self._locks.holding(branch_id):
                with self._ledger.change() as change:
                    branch = self._branches.get(branch_id)
                    if not branch.released_ns(clock.now_ns()):
                        event = self._events.emit(change, "released", branch=branch_id)
                        self._branches.save(change, branch.with_record(released_ns=event.time_ns))
                await _close([self.containers.pop(branch_id, None)])
            await trio.lowlevel.checkpoint()

    async def end_expired(self) -> None:
        now = clock.now_ns()
        expired = [each for each in self.containers if self._branches.get(each).released_ns(now)]
        await self.release([each for each in expired if each not in self._locks.busy])

    async def close(self) -> None:
        containers, self.containers = self.containers, {}
        await _close(containers.values())

    def _rollout(self, branch: Branch | None, point: ForkPoint) -> BranchRollout:
        unborn = None
        if branch is None:
            planned = self._branches.plan(point, 1, None).first
            branch = replace(planned.with_record(released_ns=planned.record.created_ns), throwaway=True)
            unborn = Cohort(branch, 1)
        return BranchRollout(self._graph, self._events, self._branches, self.private_folder, branch, unborn)

    async def _replay(
        self, point: ForkPoint, seed: bytes, private: PrivateFiles, *, accept_inexact: bool
    ) -> tuple[Container | None, str]:
        secrets = {
            digest: values
            for container in self.containers.values()
            for digest, values in container.secrets.items()
        }
        return await self._replayer.replay(point, seed, private, secrets, accept_inexact=accept_inexact)

    async def _leave(self, rollout: BranchRollout) -> None:
        if rollout.branch.throwaway:
            await _close([rollout.container])
        else:
            rollout.branch = self._keep(rollout.branch, rollout.container)

    def _keep(self, branch: Branch, container: Container | None) -> Branch:
        if container:
            self.containers[branch.record.id] = container
            return branch
        self.containers.pop(branch.record.id, None)
        if branch.live_since is not None:
            branch = replace(branch, live_since=None)
            with self._ledger.change() as change:
                self._branches.save(change, branch)
        return branch

    def _need_room(self, count: int = 1) -> None:
        if len(self.containers) + count > self._most_live:
            raise LimitExceeded(
                f"{len(self.containers)} branches have running processes, and limits.live_branches is "
                f"{self._most_live}; release some"
            )


async def _close(containers: Iterable[Container | None]) -> None:
    """Finishes even if the caller is cancelled."""
    closing = ExitStack()
    if [closing.callback(container.close) for container in containers if container]:
        await in_thread(lambda _: closing.close())
