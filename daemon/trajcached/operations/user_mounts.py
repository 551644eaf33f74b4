"""The mounts that users ask for, and the steps that they run on them themselves."""

import logging
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import Struct

from trajcache.actions import Reuse
from trajcache.errors import NotFound, Refused, TrajCacheError
from trajcache.names import BranchId, StateId
from trajcached.base import clock
from trajcached.base.waiting import Admission, KeyedLocks, in_thread
from trajcached.cache.adoption import Window
from trajcached.cache.calls import Call, Calls
from trajcached.cache.database import Database
from trajcached.cache.reuse import MIXED, Judgement, obstacle
from trajcached.execution.engine import Engine
from trajcached.execution.recorder import Recorder
from trajcached.execution.rollout import Rollout
from trajcached.execution.work import Capture, Ran, Saved, Setting, Start, Work
from trajcached.operations.rollouts import Rollouts
from trajcached.operations.targets import Target
from trajcached.sandbox import Finish
from trajfs.mounts import Mount, Mounter, Owner, PrivateFiles
from trajfs.store import Batch

_log = logging.getLogger(__name__)
_COMMITTED = Saved(Judgement("commit", "a mount was committed"))


class ExternalStep(Struct, frozen=True):
    """`call` is prepared without a policy, which is `reuse` or else the mounted branch's."""

    call: Call
    finish: Finish
    stdout: bytes
    stderr: bytes
    duration_ns: int
    reuse: Reuse | None


class UserMount(Struct):
    """`state` is what the mount held at its last commit. `length` is how far its branch had got by then.

    `live` says that the last step left processes, and `secrets` is what those may have been given.
    `attempts` counts the commits that were asked for since the last one that succeeded.
    """

    path: Path
    mount: Mount
    state: StateId
    seed: bytes
    private: PrivateFiles
    start: Start
    branch: BranchId | None
    length: int
    chosen_here: bool
    fingerprint: bytes
    attempts: int = 0
    live: bool = False
    secrets: frozenset[bytes] = frozenset()


class UserMounts:
    def __init__(
        self,
        db: Database,
        calls: Calls,
        mounter: Mounter,
        recorder: Recorder,
        engine: Engine,
        rollouts: Rollouts,
        admission: Admission,
        folder: Path,
    ) -> None:
        self._store, self._ledger, self._graph, self._events = db.store, db.ledger, db.graph, db.events
        self._branches, self._calls, self._mounter, self._recorder = db.branches, calls, mounter, recorder
        self._engine, self._rollouts, self._admission, self._folder = engine, rollouts, admission, folder
        self._locks = KeyedLocks()
        self.by_path: dict[Path, UserMount] = {}

    async def mount(self, target: Target, path: Path | None, caller: Owner | None = None) -> UserMount:
        """A mount that completes after its caller has gone stays, and is listed."""
        at = path or self._folder / f"{target.state[:8]}-{os.urandom(4).hex()}"
        branch, seed = target.branch, os.urandom(32)

        def make(_: object) -> UserMount:
            private = self._rollouts.private_folder.read(branch) if branch else ()
            fingerprint, start = self._engine.fingerprint(target.state), Start.now()
            state = self._graph.state(target.state)
            mount = self._mounter.mount(state, seed=seed, private=private, at=at, caller=caller)
            owner = branch.record.id if branch else None
            made = UserMount(
                at,
                mount,
                target.state,
                seed,
                private,
                start,
                owner,
                target.point.index,
                not path,
                fingerprint,
            )
            self._graph.hold(target.state)
            self.by_path[at] = made
            return made

        async with self._locks.holding(at):
            if at in self.by_path:
                raise Refused(f"{at} is busy: state {self.by_path[at].state[:12]} is mounted there")
            with self._graph.holding(target.state):
                await self._engine.make_present(target.state)
                return await in_thread(make)

    async def commit(self, path: Path, step: ExternalStep | None, tag: str = "") -> tuple[StateId, str]:
        """The stored state, and why a step will or will not be reused."""
        async with self._using(path) as mounted:
            mounted.attempts += 1
            if step:
                mounted.secrets |= set(step.call.secrets.values())
            self._admission.check()
            if mounted.branch and not (stuck := self._why_stuck(mounted)):
                async with self._rollouts.alone(mounted.branch) as rollout:
                    if not (stuck := self._why_stuck(mounted)):
                        result = await self._record(mounted, rollout, step, rollout.branch.record.reuse, tag)
                        mounted.length = rollout.branch.record.length
                        return result
            with self._engine.rollout(mounted.state, "branch", mounted.seed) as plain:
                state, reason = await self._record(mounted, plain, step, None, "" if mounted.branch else tag)
            if mounted.branch:
                raise Refused(f"the files are stored as {state}, but branch {mounted.branch} {stuck}")
            return state, reason

    async def note_bad_commit(self, path: Path) -> None:
        """A commit was refused before it got here, so the mount holds more than its next step will write."""
        async with self._using(path) as mounted:
            mounted.attempts += 1

    async def unmount(self, path: Path, *, discard: bool) -> None:
        def close(mounted: UserMount) -> None:
            if not discard:
                with self._store.batch() as batch:
                    snapshot = mounted.mount.snapshot(batch, None, keeps_private=False)
                if snapshot.state.id != mounted.state:
                    raise Refused(f"{path} has uncommitted changes; commit them, or unmount with --discard")
            mounted.mount.close(force=False)
            del self.by_path[path]
            self._graph.let_go(mounted.state)
            if mounted.chosen_here:
                with suppress(OSError):
                    path.rmdir()

        async with self._using(path) as mounted:
            await in_thread(lambda _: close(mounted))

    def recover(self) -> None:
        """Store and tag what was written to the mounts of an earlier run. Blocks."""
        for lost in self._mounter.abandoned():
            try:
                with self._store.batch() as batch:
                    state = lost.snapshot(batch)
                    if state.id != lost.state.id:
                        name = re.sub("[^A-Za-z0-9_.-]", "_", lost.path.name)[:100]
                        tag = (
                            f"recovered/{name}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{state.id[:6]}"
                        )
                        batch.commit()
                        with self._ledger.change() as change:
                            self._graph.add(change, state, "commit", lost.state.id)
                            self._graph.tag(change, tag, state.id)
                            self._events.emit(change, "recovered", state=state.id, tag=tag)
                        self._ledger.flush()
                        _log.warning(
                            "%s had uncommitted changes; `trajctl mount %s` has them", lost.path, tag
                        )
                    elif state.id != lost.base.id:
                        _log.info("%s was last committed as %s", lost.path, state.id)
                self._mounter.discard(lost)
            except (TrajCacheError, OSError) as error:
                _log.error("the changes in %s are kept, but could not be stored yet: %s", lost.path, error)
        for leftover in self._folder.glob("????????-????????"):
            with suppress(OSError):
                leftover.rmdir()

    @asynccontextmanager
    async def _using(self, path: Path) -> AsyncIterator[UserMount]:
        async with self._locks.holding(path):
            if path not in self.by_path:
                raise NotFound(f"no state is mounted at {path}; `trajctl mounts` lists those that are")
            yield self.by_path[path]

    def _why_stuck(self, mounted: UserMount) -> str:
        assert mounted.branch is not None
        branch = self._branches.find(mounted.branch)
        if branch is None or branch.released_ns(clock.now_ns()):
            return "has been released"
        if branch.record.length != mounted.length:
            return "has moved since it was mounted, so it was left where it is"
        if branch.live_since is not None:
            return "has running processes, so it was left where it is; put files into it instead"
        return ""

    async def _record(
        self, mounted: UserMount, rollout: Rollout, step: ExternalStep | None, reuse: Reuse | None, tag: str
    ) -> tuple[StateId, str]:
        def take_snapshot(batch: Batch, window: Window | None, keeps_private: bool) -> Capture:
            return Capture.of(mounted.mount.snapshot(batch, window, keeps_private=keeps_private))

        def record(_: object) -> tuple[StateId, str]:
            next_start = Start.now()
            # The mount's own seed, times and private files are what the step really had.
            setting = Setting(
                self._graph.state(mounted.state),
                mounted.start,
                mounted.seed,
                mounted.private,
                mounted.mount.arrangement,
                was_live=bool(step and mounted.live),
                is_users_mount=True,
                tag=tag,
            )
            work: Work = _COMMITTED
            with self._engine.transcript(step.call.secrets if step else {}) as transcript:
                if step:
                    transcript.mask(mounted.secrets)
                    transcript.write(1, step.stdout)
                    transcript.write(2, step.stderr)
                    call = self._calls.prepare(
                        step.call.action, step.reuse or reuse, step.call.secrets, step.call.runtime
                    )
                    miss = self._miss(call, mounted)
                    work = Ran(call, miss, step.finish, mounted.fingerprint, transcript, step.duration_ns)
                    # Its processes run on even if the step cannot be stored.
                    mounted.live |= step.finish.processes_left
                outcome, snapshot, _ = self._recorder.record(rollout, take_snapshot, setting, work)
            mounted.mount.settle(own := snapshot.state)
            if step and not step.finish.processes_left:
                mounted.live, mounted.secrets = False, frozenset()
            self._graph.hold(own.id)
            self._graph.let_go(mounted.state)
            mounted.state, mounted.private, mounted.start = own.id, snapshot.private, next_start
            mounted.attempts, mounted.fingerprint = 0, self._engine.fingerprint(own.id)
            return rollout.head, outcome.reason if outcome and step else ""

        return await in_thread(record)

    @staticmethod
    def _miss(call: Call, mounted: UserMount) -> Judgement:
        if mounted.attempts > 1:
            return MIXED
        live, private = mounted.live, bool(mounted.private)
        never = obstacle(call.policy, call.invocation, live=live, private=private)
        return never or Judgement("external", f"it was run by the runtime {call.runtime!r}")
