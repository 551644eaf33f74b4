"""Does work on a rollout's container, and has it recorded. Every method blocks.

Commands run at the same time. Their beginnings and landings, and all else, take turns under the rollout's lock.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from trajcache.errors import InvalidInput, LimitExceeded, Refused, TrajCacheError
from trajcache.history import Owner
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.base.waiting import Stop
from trajcached.cache.calls import Call, Calls
from trajcached.cache.outputs import Transcript
from trajcached.cache.reuse import LIVE, PRIVATE, Judgement
from trajcached.cache.sessions import shell_for, with_shell
from trajcached.execution.checkpoints import Checkpoints, ProcessCopy, TakeMemory
from trajcached.execution.container import OUT_OF_ROOM, Container
from trajcached.execution.containers import Containers
from trajcached.execution.disk_guard import DiskGuard
from trajcached.execution.edits import Edit
from trajcached.execution.recorder import Recorder
from trajcached.execution.rollout import OVERLAP, Rollout, StepOutcome
from trajcached.execution.uploads import Upload, write_uploads
from trajcached.execution.work import Capture, Put, Ran, Saved, Setting, Start, Work
from trajcached.host.fingerprint import Fingerprints
from trajcached.sandbox import Finish
from trajcached.sandbox.criu import Image, NotExact
from trajcached.tables.graph import Graph
from trajfs.state import RunConfig
from trajfs.store import Batch, Store

RESTARTED = "the daemon was restarted"
NO_CHECKPOINT = "no checkpoint was taken: "
_WRITTEN_SINCE = Saved(Judgement("live", "running processes wrote this after the last step"))
_CHECKPOINT = Saved(Judgement("live", "a checkpoint of the running processes was taken"))
_NOT_RESTORED = Saved(Judgement("live", "the checkpoint could not be restored, and these are its files"))
_OUTPUT_KEPT_BYTES = 1 << 20
_LEFT_BEHIND = Saved(Judgement("live", "the last processes ended, and this is what they left"))


class Executor:
    def __init__(
        self,
        store: Store,
        graph: Graph,
        calls: Calls,
        recorder: Recorder,
        containers: Containers,
        fingerprints: Fingerprints,
        disk_guard: DiskGuard,
        checkpoints: Checkpoints,
    ) -> None:
        self._store, self._checkpoints = store, checkpoints
        self._graph, self._calls, self._recorder = graph, calls, recorder
        self._containers, self._fingerprints = containers, fingerprints
        self._disk_guard = disk_guard

    def run(
        self, rollout: Rollout, call: Call, miss: Judgement, transcript: Transcript, stop: Stop
    ) -> StepOutcome:
        limits = self._calls.limits(call.action)
        with rollout.lock:
            self.wake(rollout)
            if rollout.purpose == "branch" and rollout.keeps_processes and not rollout.is_live:
                self._containers.check_room()
            with self._using(rollout) as container:
                fingerprint = self._fingerprints.current(container.mount.settled.config.kind)
                was_live = container.is_live
                # The step was judged before it waited for its turn.
                miss = LIVE if was_live else PRIVATE if rollout.has_private else miss
                shell = shell_for(self._store, container.mount.settled, call.action.session)
                start = container.start()
                running = container.begin(call, transcript)
        try:
            finish, shell, note = container.run(
                running, limits, stop, shell, is_guest=not rollout.keeps_processes
            )
        except BaseException:
            with rollout.lock, self._using(rollout):
                container.running.remove(running)
                raise
        duration_ns = clock.now_ns() - start.time_ns
        if finish.ending != "exited" and self._ran_away(container, call, finish):
            container.drop_writes()
        with rollout.lock, self._using(rollout):
            container.running.remove(running)
            has_processes = finish.processes_left
            if running.had_company:
                miss = miss if miss is LIVE and not container.running else OVERLAP
                has_processes = bool(container.running) or container.has_processes()
            if has_processes and not rollout.keeps_processes:
                container.end_processes()
                has_processes = False
            work = Ran(call, miss, finish, fingerprint, transcript, duration_ns, shell=shell, note=note)
            outcome = self._land(
                rollout, container, work, start, was_live or running.had_company, has_processes
            )
            assert outcome is not None
            if container.is_dropped and was_live and not rollout.is_live:
                self._recorder.note_no_processes(rollout, OUT_OF_ROOM)
            return outcome

    def put(self, rollout: Rollout, uploads: Iterable[Upload], owner: Owner = "agent") -> StepOutcome:
        self.wake(rollout)
        with rollout.lock, self._using(rollout) as container:
            container.disturb()
            start, is_busy = container.start(), container.is_busy
            paths = write_uploads(container.mount.path, container.mount.settled, uploads)
            outcome = self._land(rollout, container, Put(paths, owner), start, is_busy, is_busy)
            assert outcome is not None
            return outcome

    def edit(
        self, rollout: Rollout, call: Call, miss: Judgement, transcript: Transcript, edit: Edit
    ) -> StepOutcome:
        """A step that runs no program. One that cannot be made fails as a command would."""
        self.wake(rollout)
        with rollout.lock, self._using(rollout) as container:
            had_company, is_busy, parent = container.disturb(), container.is_busy, container.mount.settled
            miss = OVERLAP if had_company else LIVE if is_busy else PRIVATE if rollout.has_private else miss
            fingerprint, start = self._fingerprints.current(parent.config.kind), container.start()
            try:
                config, exit_code = edit(container.mount.path, parent), 0
            except InvalidInput as error:
                config, exit_code = parent.config, 1
                transcript.write(2, f"trajcache: {error}\n".encode())
            finish = Finish(exit_code, "exited", networked=False, processes_left=is_busy)
            work = Ran(call, miss, finish, fingerprint, transcript, clock.now_ns() - start.time_ns)
            outcome = self._land(rollout, container, work, start, is_busy, is_busy, config)
            assert outcome is not None
            return outcome

    def review(self, rollout: Rollout) -> None:
        """If a live rollout's processes have ended or been lost, turn it back into a plain one."""
        with rollout.lock:
            if not rollout.is_live:
                return
            container = self._containers.busy(rollout.key)
            if container is None:
                if not self._graph.is_checkpoint(rollout.head):
                    self._revive(rollout)
            elif container.running:
                return
            elif container.fault:
                self.end(rollout, lost=container.fault)
            elif not container.has_processes():
                self._save(rollout, _LEFT_BEHIND, has_processes=False)

    def catch_up(self, rollout: Rollout) -> None:
        """Move a live rollout's head on to all that its processes have written."""
        with rollout.lock:
            self.review(rollout)
            if rollout.is_live and self._containers.busy(rollout.key):
                self._save(rollout, _WRITTEN_SINCE, has_processes=True)

    def end(self, rollout: Rollout, lost: str = "") -> None:
        """End the processes, keep what they wrote, and close the container. No command may be running.

        `lost` is the cause, if the rollout's next step should tell of it.
        """
        with rollout.lock:
            had_processes = rollout.is_live
            try:
                if container := self._containers.busy(rollout.key):
                    had_processes = bool(container.fault) or container.has_processes()
                    container.end_processes()
                    self._save(rollout, _LEFT_BEHIND, has_processes=False)
            except (TrajCacheError, OSError) as error:
                if not lost:
                    raise
                had_processes = True
                lost = f"{lost}, and what they wrote after the last step could not be stored: {error}"
            finally:
                self._containers.close(rollout.key)
            if had_processes:
                self._recorder.note_no_processes(rollout, lost)

    def wake(self, rollout: Rollout) -> None:
        """Restore the processes of a rollout that is at a checkpoint and has none here yet.

        If that fails, a branch goes on from its files, and anything else is Refused.
        """
        with rollout.lock:
            if not self._is_asleep(rollout):
                return
            try:
                self.restore(rollout, None)
            except NotExact as cause:
                if rollout.purpose != "branch" or not rollout.keeps_processes:
                    raise Refused(f"the checkpoint {rollout.head[:12]} cannot be restored: {cause}") from None
                self._save(rollout, _NOT_RESTORED, has_processes=False)
                self._recorder.note_no_processes(rollout, f"their checkpoint cannot be restored: {cause}")

    def restore(self, rollout: Rollout, copy: ProcessCopy | None) -> None:
        """Start the copy's processes, or else those of the rollout's head. Raises NotExact."""
        if rollout.keeps_processes:
            self._containers.check_room()
        self._containers.restore(rollout, copy or self._checkpoints.load(rollout.head))

    def checkpoint(self, rollout: Rollout) -> StateId:
        """Move a live rollout's head on to a checkpoint, and give its head. Raises NotExact."""
        with rollout.lock:
            self.review(rollout)
            if rollout.is_live and not self._is_asleep(rollout):
                self._save(rollout, _CHECKPOINT, has_processes=True, memory=self._checkpoints.stored)
            return rollout.head

    def copy_processes(self, rollout: Rollout) -> ProcessCopy | None:
        """Into memory alone, with the head moved on to the files of that moment. Raises NotExact."""
        with rollout.lock:
            self.review(rollout)
            if not (rollout.is_live and (container := self._containers.busy(rollout.key))):
                return None
            images: list[Image] = []
            self._save(
                rollout, _WRITTEN_SINCE, has_processes=True, memory=partial(self._checkpoints.aside, images)
            )
            return ProcessCopy(self._graph.state(rollout.head), images[0], dict(container.secrets))

    def hand_over(self, owner: Rollout, guest: Rollout, lost: str) -> None:
        """Give a live rollout's container, processes and all, to one with the same head."""
        with owner.lock:
            self._containers.rename(owner.key, guest.key)
            if not self._graph.is_checkpoint(owner.head):  # else it is restored from there
                self._recorder.note_no_processes(owner, lost)

    def peek(self, rollout: Rollout) -> StateId:
        """The files as they are now, stored without making a step of them."""
        with rollout.lock:
            container = self._containers.busy(rollout.key)
            if container is None or container.fault:
                return rollout.head
            return self._recorder.store_aside(partial(container.snapshot, is_quiet=False), rollout.head)

    def _is_asleep(self, rollout: Rollout) -> bool:
        return (
            rollout.is_live
            and not self._containers.busy(rollout.key)
            and self._graph.is_checkpoint(rollout.head)
        )

    def _ran_away(self, container: Container, call: Call, finish: Finish) -> bool:
        """Whether a command that was cut short has written so much that storing it would harm others."""
        reached_daemons_limit = finish.ending == "disk" and not call.action.limits.written_bytes
        return reached_daemons_limit or self._disk_guard.would_crowd_the_store(container)

    def _revive(self, rollout: Rollout) -> None:
        """The rollout is live by its history, but has no processes here."""
        was_replayed = rollout.key in self._containers
        self._recorder.note_no_processes(rollout, "the replay left none" if was_replayed else RESTARTED)

    def _save(
        self, rollout: Rollout, work: Saved, *, has_processes: bool, memory: TakeMemory | None = None
    ) -> None:
        with self._using(rollout) as container:
            self._land(rollout, container, work, Start.now(), True, has_processes, memory=memory)
        if rollout.is_live and not has_processes:
            self._recorder.note_no_processes(rollout, "")

    def _land(
        self,
        rollout: Rollout,
        container: Container,
        work: Work,
        start: Start,
        was_live: bool,
        is_live: bool,
        config: RunConfig | None = None,
        memory: TakeMemory | None = None,
    ) -> StepOutcome | None:
        """Record the work, and leave the container equal to the new head, or closed. `config` is the new head's."""
        setting = Setting(
            self._graph.state(rollout.head),
            start,
            rollout.seed,
            rollout.private,
            container.mount.arrangement,
            was_live,
            is_live,
            bool(container.secrets),
        )
        if container.is_dropped:
            return self._land_without_writes(rollout, container, work, setting)

        def take_files(batch: Batch, window: tuple[int, int] | None, keeps_private: bool) -> Capture:
            taken = container.snapshot(batch, window, keeps_private, is_quiet=not is_live)
            if isinstance(work, Ran) and work.shell:
                return replace(taken, state=with_shell(batch, taken.state, work.action.session, work.shell))
            return replace(taken, state=replace(taken.state, config=config)) if config else taken

        def take(memory: TakeMemory | None, batch: Batch, *how: Any) -> Capture:
            files = partial(take_files, batch, *how)
            taken = memory(container, batch, files) if memory else files()
            # Looking at processes that have written nothing does not leave their checkpoint behind.
            if work is _WRITTEN_SINCE and taken.state.id == setting.parent.without_checkpoint.id:
                return replace(taken, state=setting.parent)
            return taken

        if is_live and rollout.takes_checkpoints and not isinstance(work, Saved):
            try:
                landed = self._recorder.record(
                    rollout, partial(take, self._checkpoints.stored), setting, work
                )
            except NotExact as cause:
                setting = replace(setting, remark=f"{NO_CHECKPOINT}{cause}")
                landed = self._recorder.record(rollout, partial(take, None), setting, work)
        else:
            landed = self._recorder.record(rollout, partial(take, memory), setting, work)
        outcome, snapshot, state = landed
        is_exact = rollout.keeps_container and container.settle(state, snapshot, is_live=is_live)
        if not (is_exact or is_live):
            self._containers.close(rollout.key)
        elif not (is_live or rollout.keeps_entropy_writes):
            # Each step of a recipe starts in a new sandbox, as each of a Dockerfile does.
            container.close_sandbox()
        return outcome

    def _land_without_writes(
        self, rollout: Rollout, container: Container, work: Work, setting: Setting
    ) -> StepOutcome | None:
        """The files stay as they were. The container goes once its last command has landed."""
        try:
            unchanged = Capture(setting.parent.without_checkpoint, setting.private)
            setting = replace(setting, stays_live=bool(container.running))
            return self._recorder.record(rollout, lambda *_: unchanged, setting, _without_writes(work))[0]
        finally:
            if not container.running:
                container.is_live = False
                self._containers.close(rollout.key)

    @contextmanager
    def _using(self, rollout: Rollout) -> Iterator[Container]:
        """What failed work wrote goes with the container, unless other processes need that."""
        key = rollout.key
        container = self._containers.take(rollout, self._graph.state(rollout.head))
        try:
            yield container
        except BaseException:
            if not container.is_busy:
                self._containers.close(key)
            elif not container.running:
                container.mount.forget_fault()
            raise
        if key in self._containers:
            self._containers.put_back(key)


def _without_writes(work: Work) -> Work:
    """How work is recorded once its container's writes have been dropped."""
    if isinstance(work, Put):
        raise LimitExceeded(f"the files were not put, as the branch's processes were stopped: {OUT_OF_ROOM}")
    if not isinstance(work, Ran):
        return work
    work.transcript.cut(_OUTPUT_KEPT_BYTES)
    finish = replace(work.finish, ending="disk", exit_code=work.finish.exit_code or 137, processes_left=False)
    return replace(work, finish=finish, lost_its_writes=True)
