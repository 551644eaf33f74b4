"""What callers do with one branch: step it, read it, and release it."""

import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio
from msgspec.structs import replace

from trajcache.errors import Refused, TrajCacheError
from trajcache.history import Owner
from trajcache.names import BranchId, StateId
from trajcached.base import clock, eager
from trajcached.base.waiting import in_thread
from trajcached.cache.calls import Call
from trajcached.cache.database import Database
from trajcached.cache.outputs import Transcript
from trajcached.cache.reuse import LIVE, Judgement
from trajcached.execution.branch_rollout import BranchRollout
from trajcached.execution.checkpoints import ProcessCopy
from trajcached.execution.containers import Containers
from trajcached.execution.engine import Engine
from trajcached.execution.landings import NO_CHECKPOINT
from trajcached.execution.live_processes import RESTARTED, LiveProcesses
from trajcached.execution.private_folder import PrivateFolder
from trajcached.execution.rollout import OVERLAP, StepOutcome
from trajcached.execution.uploads import Upload
from trajcached.operations.targets import Target
from trajcached.sandbox.criu import NotExact
from trajcached.tables.branches import Branch, Cohort, ForkPoint

Taken = tuple[StepOutcome, Branch]

_log = logging.getLogger(__name__)


class Rollouts:
    def __init__(
        self,
        db: Database,
        private_folder: PrivateFolder,
        engine: Engine,
        live: LiveProcesses,
        containers: Containers,
    ) -> None:
        self._ledger, self._graph, self._events, self._branches = db.ledger, db.graph, db.events, db.branches
        self._engine, self._live, self._containers = engine, live, containers
        self.private_folder = private_folder
        # All who use a branch share one rollout. Both are changed under the ledger's lock.
        self._in_use: dict[BranchId, BranchRollout] = {}
        self._users: Counter[BranchId] = Counter()

    def judge(self, target: Target, call: Call, key: bytes) -> Judgement:
        """Whether this step would be a hit. Safe in any thread."""
        if target.point.live_since is not None:
            return LIVE
        if target.point.parent is None:
            return self._engine.judge(self._engine.rollout(target.state, "branch", b"unused"), call, key)
        if target.branch and self._containers.busy(target.branch.record.id):
            return OVERLAP
        return self._engine.judge(self._rollout(target.branch, target.point), call, key)

    def try_hit(self, target: Target, call: Call) -> Taken | None:
        """Take the step if that needs no waiting and no work. Safe in any thread."""
        key, branch = self._engine.key(target.state, call), target.branch
        with self._ledger.change() as change:
            if target.point.live_since is not None:
                return None
            if branch and (
                branch.record.id in self._in_use or self._branches.get_open(branch.record.id) != branch
            ):
                return None
            rollout = self._rollout(branch, target.point)
            judgement = self._engine.judge(rollout, call, key)
            if judgement.variant is None:
                return None
            outcome = self._engine.take_hit(change, rollout, call, judgement)
        return outcome, rollout.branch

    async def exec(self, target: Target, call: Call, transcript: Transcript) -> Taken:
        async with self.sharing(target) as rollout:
            return await self._engine.step(rollout, call, transcript), rollout.branch

    async def put(self, target: Target, uploads: Iterable[Upload], owner: Owner = "agent") -> Taken:
        async with self.sharing(target) as rollout:
            return await self._engine.put(rollout, uploads, owner), rollout.branch

    async def checkpoint(self, target: Target) -> StateId:
        """The target's state, with a live branch's processes in it."""
        if target.point.live_since is None:
            return target.state
        try:
            if target.branch is None:
                self.check_has_memory(target.point)
                return target.state
            with self._using(target.branch.record.id) as rollout:
                return await self._engine.checkpoint(rollout)
        except NotExact as cause:
            raise refusal_of_live(target.point, f"no checkpoint of them can be had: {cause}") from None

    def without_processes(self, point: ForkPoint) -> ForkPoint:
        """Safe in any thread."""
        with self._ledger.change() as change:
            return replace(point, state=self._graph.files_of(change, point.state), live_since=None, lost="")

    def check_has_memory(self, point: ForkPoint) -> None:
        """Raises NotExact if the processes of a past step are in no checkpoint."""
        if not self._graph.is_checkpoint(point.state):
            assert point.parent is not None
            steps = self._branches.history(point.parent.record, max(point.index - 1, 0), point.index)
            cause = "".join(step.reason.partition(NO_CHECKPOINT)[2] for step in steps)
            raise NotExact(
                cause or "none was taken at that step, as on a branch that is made with `checkpoints`"
            )

    async def copy_processes(
        self, branch: Branch, *, may_store: bool, must_be_unmoved: bool
    ) -> tuple[ForkPoint, ProcessCopy | None] | None:
        """The branch's head as it is now, with a copy of its processes unless the head holds them or it has none.

        Gives None if it must be unmoved, and has taken a step since it was `branch`. Raises NotExact.
        """

        def take(_: object) -> tuple[ForkPoint, ProcessCopy | None] | None:
            with rollout.lock:
                if must_be_unmoved and self._branches.has_acted(rollout.branch, branch.record.length):
                    return None
                container, copy = self._containers.busy(rollout.key), None
                if may_store and not (container and container.secrets):
                    self._live.checkpoint(rollout)
                else:
                    copy = self._live.copy_processes(rollout)
                return self._branches.point(rollout.branch), copy

        with self._using(branch.record.id) as rollout:
            return await in_thread(take)

    async def exec_on_copy(
        self, point: ForkPoint, copy: ProcessCopy | None, call: Call, transcript: Transcript
    ) -> Taken:
        """Run a command among copies of the point's processes, as the one step of a throwaway fork. Raises NotExact."""
        async with self._throwaway(point) as guest:
            await self._engine.restore(guest, copy)
            return await self._engine.execute(guest, call, LIVE, transcript), guest.branch

    async def exec_beside(
        self, branch: Branch, call: Call, transcript: Transcript, lost: str
    ) -> Taken | None:
        """Run a command among a live branch's processes, as the one step of a throwaway fork.

        The branch then loses its processes, for the cause `lost`, and keeps nothing that was written meanwhile.
        Gives None if the branch has no processes any more, or has taken another step.
        """
        async with self.alone(branch.record.id) as owner:
            await in_thread(lambda _: self._live.catch_up(owner))
            has_processes = owner.is_live and self._containers.busy(owner.key)
            if not has_processes or self._branches.has_acted(owner.branch, branch.record.length):
                return None
            self._engine.check_admission()  # before it costs the branch its processes
            async with self._throwaway(self._branches.point(owner.branch)) as guest:
                await in_thread(lambda _: self._live.hand_over(owner, guest, lost))
                return await self._engine.execute(guest, call, LIVE, transcript), guest.branch

    def interrupt(self, branch_id: BranchId, call_id: str) -> bool:
        """End the branch's running commands and keep their steps. Safe in any thread."""
        container = self._containers.busy(branch_id)
        return container is not None and container.interrupt(call_id)

    def is_live(self, branch: Branch) -> bool:
        """Not if a crash has taken its processes, though that is noted only when it is next used."""
        record = branch.record
        return branch.live_since is not None and (
            self._containers.busy(record.id) is not None or self._graph.is_checkpoint(record.head)
        )

    def catch_up(self, branch_id: BranchId) -> Branch:
        """The branch, with all that its processes have written in its head. Blocks."""
        with self._using(branch_id) as rollout:
            self._live.catch_up(rollout)
            return rollout.branch

    def files_now(self, target: Target) -> StateId:
        """What the target's processes and running commands have written so far, with no step. Blocks."""
        if not (target.branch and self._containers.busy(target.branch.record.id)):
            return target.state
        with self._using(target.branch.record.id) as rollout:
            return self._live.peek(rollout)

    @asynccontextmanager
    async def sharing(self, target: Target) -> AsyncIterator[BranchRollout]:
        """An open branch beside its other steps, or else a throwaway one."""
        if target.branch is None:
            if target.point.live_since is not None and not self._graph.is_checkpoint(target.state):
                raise refusal_of_live(target.point, "a step cannot start from them without a branch")
            async with self._throwaway(target.point) as rollout:
                yield rollout
            return
        with self._using(target.branch.record.id) as rollout:
            async with rollout.callers.sharing():
                rollout.branch.check_open()
                yield rollout

    @asynccontextmanager
    async def alone(self, branch_id: BranchId) -> AsyncIterator[BranchRollout]:
        """A branch, once none of its steps is under way."""
        with self._using(branch_id) as rollout:
            async with rollout.callers.alone():
                yield rollout

    async def release(self, branch_ids: list[BranchId]) -> None:
        for number, branch_id in enumerate(branch_ids):
            if number:
                await eager.enter_trio()
                await trio.lowlevel.checkpoint()
            async with self.alone(branch_id) as rollout:
                with self._ledger.change() as change:
                    rollout.release(change)
                await self._engine.end(rollout, "it was released")

    async def tidy(self) -> None:
        """Release the live branches whose lifetime is over, and close containers that have long been idle."""
        now = clock.now_ns()
        expired = [each for each in self._live_branches() if self._branches.get(each).released_ns(now)]
        await self.release([each for each in expired if each not in self._in_use])
        if self._containers.has_overdue:
            await in_thread(lambda _: self._containers.close_overdue())

    async def close(self) -> None:
        """For a daemon that is stopping, and has no step under way. Live branches are kept as checkpoints."""
        turns = trio.Semaphore(len(os.sched_getaffinity(0)))

        async def put_to_sleep(branch_id: BranchId) -> None:
            async with turns, self.alone(branch_id) as rollout:
                try:
                    await in_thread(lambda _: self._live.checkpoint(rollout))
                except (TrajCacheError, OSError) as cause:
                    await self._engine.end(rollout, f"{RESTARTED}, and {NO_CHECKPOINT}{cause}")

        async def spare_the_others(branch_id: BranchId) -> None:
            try:
                await put_to_sleep(branch_id)
            except Exception:
                _log.exception("branch %s could not be saved before the stop", branch_id)

        async with trio.open_nursery() as nursery:
            for branch_id in self._live_branches():
                nursery.start_soon(spare_the_others, branch_id)
        await in_thread(lambda _: self._containers.close_all())

    def _live_branches(self) -> list[BranchId]:
        """A fork that is being made has a container before it exists."""
        return [
            key for key in self._containers.live() if isinstance(key, BranchId) and self._branches.find(key)
        ]

    @contextmanager
    def _using(self, branch_id: BranchId) -> Iterator[BranchRollout]:
        # Under the ledger's lock, a hit that began before the branch was marked as in use has landed.
        with self._ledger.lock:
            if branch_id not in self._in_use:
                branch = self._branches.get(branch_id)
                self._in_use[branch_id] = self._rollout(branch, self._branches.point(branch)).__enter__()
            self._users[branch_id] += 1
        try:
            yield self._in_use[branch_id]
        finally:
            with self._ledger.lock:
                self._users[branch_id] -= 1
                if not self._users[branch_id]:
                    del self._users[branch_id]
                    self._in_use.pop(branch_id).__exit__()

    @asynccontextmanager
    async def _throwaway(self, point: ForkPoint) -> AsyncIterator[BranchRollout]:
        """No one can release it, so whatever becomes of its step, its processes end here."""
        with self._rollout(None, point) as rollout:
            try:
                yield rollout
            finally:
                await self._engine.discard(rollout.key)

    def _rollout(self, branch: Branch | None, point: ForkPoint) -> BranchRollout:
        unborn = None
        if branch is None:
            planned = self._branches.plan(point, 1, None).first
            branch = replace(planned.with_record(released_ns=planned.record.created_ns), throwaway=True)
            unborn = Cohort(branch, 1)
        return BranchRollout(self._graph, self._events, self._branches, self.private_folder, branch, unborn)


def refusal_of_live(point: ForkPoint, why: str) -> Refused:
    if point.parent is None:
        return Refused(
            f"the checkpoint {point.state[:12]} holds processes, and {why}; use files_only to leave them out"
        )
    return Refused(
        f"branch {point.parent.record.id} has running processes at step {point.index}, and {why}; fork it with "
        "accept_inexact to replay its steps, or with files_only to leave the processes out"
    )
