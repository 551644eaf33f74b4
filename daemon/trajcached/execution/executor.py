"""Does the work of a step on a rollout's container. Every method blocks, and is called in a worker thread."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.errors import Refused
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.base.waiting import Stop
from trajcached.cache.calls import Call, Calls
from trajcached.cache.outputs import Transcript
from trajcached.cache.reuse import Judgement
from trajcached.execution.container import Container
from trajcached.execution.recorder import CLEAN_FINISH, Recorder, Start, Work
from trajcached.execution.rollout import Rollout, StepOutcome
from trajcached.execution.uploads import Upload, write_uploads
from trajcached.host.fingerprint import Fingerprints
from trajcached.sandbox import Sandboxes
from trajcached.tables.graph import Graph
from trajfs.mounts import Mounter
from trajfs.state import State

_PUT = Judgement("put", "files were put")
_WOUND_DOWN = Judgement("live", "the last processes ended, and this is what they left")
_BEYOND_A_QUICK_STEP = 8 << 30


class Executor:
    def __init__(
        self,
        graph: Graph,
        calls: Calls,
        recorder: Recorder,
        mounter: Mounter,
        sandboxes: Sandboxes,
        fingerprints: Fingerprints,
    ) -> None:
        self._graph, self._calls, self._recorder = graph, calls, recorder
        self._mounter, self._sandboxes, self._fingerprints = mounter, sandboxes, fingerprints

    def run(
        self, rollout: Rollout, call: Call, miss: Judgement, transcript: Transcript, stop: Stop
    ) -> StepOutcome:
        parent, was_live = self._graph.state(rollout.head), rollout.is_live
        fingerprint, limits = self._fingerprints.current(parent.config.kind), self._calls.limits(call.action)
        with self._container(rollout, parent) as container:
            # A process from an earlier step can still print what it was given.
            for secrets in container.secrets.values():
                transcript.mask(secrets.values())
            start = Start.now()
            rollout.interruption = Stop()
            try:
                finish = container.run(call, limits, transcript.write, stop, rollout.interruption)
            finally:
                rollout.interruption = None
            duration_ns = clock.now_ns() - start.time_ns
            # The sandbox polls this limit, so a quick step can pass it unseen.
            most_written = (
                limits.written_bytes if (limits.written_bytes or 0) < _BEYOND_A_QUICK_STEP else None
            )
            if most_written and finish.ending == "exited" and container.mount.written_bytes() > most_written:
                finish = replace(finish, ending="disk", exit_code=finish.exit_code or 137)
            stays = finish.processes_left and rollout.keeps_processes
            if not stays:
                container.end_processes()
            rollout.container = container if stays else None
            work = Work(
                "exec",
                call.action,
                miss,
                parent,
                start,
                finish,
                call,
                fingerprint,
                transcript,
                duration_ns,
                was_live,
                stays,
            )
            return self._record(rollout, container, work)

    def put(self, rollout: Rollout, uploads: Iterable[Upload]) -> StepOutcome:
        parent, live = self._graph.state(rollout.head), rollout.is_live
        with self._container(rollout, parent) as container:
            start = Start.now()
            action = Action("put", argv=write_uploads(container.mount.path, parent, uploads))
            finish = replace(CLEAN_FINISH, processes_left=live)
            work = Work("put", action, _PUT, parent, start, finish, was_live=live, keeps_mount=live)
            return self._record(rollout, container, work)

    def wind_down(self, rollout: Rollout) -> None:
        """End a live rollout's processes, and keep what they wrote since its last step."""
        parent = self._graph.state(rollout.head)
        with self._container(rollout, parent) as container:
            container.end_processes()
            rollout.container = None
            work = Work("commit", Action("commit"), _WOUND_DOWN, parent, Start.now(), was_live=True)
            self._recorder.record(rollout, container.mount, work)

    def peek(self, container: Container, head: StateId) -> StateId | None:
        """Store a live container's files without making a step of it. Gives None if it has just been closed."""
        with suppress(Refused):
            return self._recorder.store_aside(container.mount, head)
        return None

    def _record(self, rollout: Rollout, container: Container, work: Work) -> StepOutcome:
        outcome, _ = self._recorder.record(rollout, container.mount, work)
        assert outcome is not None
        return outcome

    @contextmanager
    def _container(self, rollout: Rollout, state: State) -> Iterator[Container]:
        """The rollout's container or a new one. It is closed at the end, unless the rollout then has it."""
        container, head = rollout.container, rollout.head
        is_new = container is None
        if container is None:
            mount = self._mounter.mount(state, seed=rollout.seed, private=rollout.private)
            container = Container(mount, state.config, self._sandboxes)
        try:
            yield container
        except BaseException:
            if is_new and rollout.head == head:
                rollout.container = None
            raise
        finally:
            if rollout.container is not container:
                container.close()
