"""Does a step's work on a rollout's container. Every method blocks.

Commands run at the same time. Their beginnings and landings, and all else, take turns under the rollout's lock.
"""

from collections.abc import Iterable

from trajcache.errors import InvalidInput
from trajcache.history import Owner
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.base.stop import Stop
from trajcached.cache.calls import Call, Calls
from trajcached.cache.outputs import Transcript
from trajcached.cache.reuse import LIVE, PRIVATE, Judgement
from trajcached.cache.sessions import shell_for
from trajcached.execution.container import OUT_OF_ROOM, Container
from trajcached.execution.containers import Containers
from trajcached.execution.disk_guard import DiskGuard
from trajcached.execution.edits import Edit
from trajcached.execution.landings import Landings
from trajcached.execution.live_processes import LiveProcesses
from trajcached.execution.recorder import Recorder
from trajcached.execution.rollout import OVERLAP, Rollout, StepOutcome
from trajcached.execution.uploads import Upload, refusing_covered, write_uploads
from trajcached.execution.work import Put, Ran
from trajcached.host.fingerprint import Fingerprints
from trajcached.sandbox import Finish
from trajfs.store import Store


class Executor:
    def __init__(
        self,
        store: Store,
        calls: Calls,
        recorder: Recorder,
        containers: Containers,
        fingerprints: Fingerprints,
        disk_guard: DiskGuard,
        landings: Landings,
        live: LiveProcesses,
    ) -> None:
        self._store, self._landings, self._live = store, landings, live
        self._calls, self._recorder = calls, recorder
        self._containers, self._fingerprints = containers, fingerprints
        self._disk_guard = disk_guard

    def run(
        self,
        rollout: Rollout,
        call: Call,
        miss: Judgement,
        transcript: Transcript,
        judged_at: StateId,
        stop: Stop,
    ) -> StepOutcome:
        """`miss`, and what is known of `call`, hold for the state `judged_at`."""
        limits = self._calls.limits(call.action)
        with rollout.lock:
            self._live.wake(rollout)
            if rollout.purpose == "branch" and rollout.keeps_processes and not rollout.is_live:
                self._containers.check_room()
            with self._landings.using(rollout) as container:
                fingerprint = self._fingerprints.current(container.mount.settled.config.kind)
                was_live = container.is_live
                # The step was judged before it waited for its turn.
                miss = LIVE if was_live else PRIVATE if rollout.has_private else miss
                if rollout.head != judged_at and not was_live:
                    miss = OVERLAP
                shell = shell_for(self._store, container.mount.settled, call.action.session)
                start = container.start()
                running = container.begin(call, transcript)
        try:
            finish, shell, note = container.run(
                running, limits, stop, shell, is_guest=not rollout.keeps_processes
            )
        except BaseException:
            with rollout.lock, self._landings.using(rollout):
                container.running.remove(running)
                raise
        duration_ns = clock.now_ns() - start.time_ns
        if finish.ending != "exited" and self._ran_away(container, call, finish):
            container.drop_writes()
        with rollout.lock, self._landings.using(rollout):
            container.running.remove(running)
            has_processes = finish.processes_left
            if running.had_company:
                miss = OVERLAP
                has_processes = bool(container.running) or container.has_processes()
            if has_processes and not rollout.keeps_processes:
                container.end_processes()
                has_processes = False
            work = Ran(call, miss, finish, fingerprint, transcript, duration_ns, shell=shell, note=note)
            outcome = self._landings.land(
                rollout, container, work, start, was_live or running.had_company, has_processes
            )
            assert outcome is not None
            if container.is_dropped and was_live and not rollout.is_live:
                self._recorder.note_no_processes(rollout, OUT_OF_ROOM)
            return outcome

    def put(self, rollout: Rollout, uploads: Iterable[Upload], owner: Owner = "agent") -> StepOutcome:
        if rollout.keeps_processes:
            self._live.wake(rollout)
        with rollout.lock, self._landings.using(rollout) as container:
            container.disturb()
            start, is_busy = container.start(), container.is_busy
            head = container.mount.settled
            paths = write_uploads(container.mount.path, head, refusing_covered(head, uploads))
            outcome = self._landings.land(rollout, container, Put(paths, owner), start, is_busy, is_busy)
            assert outcome is not None
            return outcome

    def edit(
        self, rollout: Rollout, call: Call, miss: Judgement, transcript: Transcript, edit: Edit
    ) -> StepOutcome:
        """A step that runs no program. One that cannot be made fails as a command would."""
        self._live.wake(rollout)
        with rollout.lock, self._landings.using(rollout) as container:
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
            outcome = self._landings.land(rollout, container, work, start, is_busy, is_busy, config)
            assert outcome is not None
            return outcome

    def _ran_away(self, container: Container, call: Call, finish: Finish) -> bool:
        """Whether a command that was cut short has written so much that storing it would harm others."""
        reached_daemons_limit = finish.ending == "disk" and not call.action.limits.written_bytes
        return reached_daemons_limit or self._disk_guard.would_crowd_the_store(container)
