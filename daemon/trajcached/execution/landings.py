"""How any work on a rollout's container ends: it is recorded, and the container equals the new head or is closed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from trajcache.errors import LimitExceeded
from trajcached.cache.reuse import Judgement
from trajcached.cache.sessions import with_shell
from trajcached.execution.checkpoints import Checkpoints, TakeMemory
from trajcached.execution.container import OUT_OF_ROOM, Container
from trajcached.execution.containers import Containers
from trajcached.execution.recorder import Recorder
from trajcached.execution.rollout import Rollout, StepOutcome
from trajcached.execution.work import Capture, Put, Ran, Saved, Setting, Start, Work
from trajcached.sandbox.criu import NotExact
from trajcached.tables.graph import Graph
from trajfs.state import RunConfig
from trajfs.store import Batch

NO_CHECKPOINT = "no checkpoint was taken: "
WRITTEN_SINCE = Saved(Judgement("live", "running processes wrote this after the last step"))
_OUTPUT_KEPT_BYTES = 1 << 20


class Landings:
    """Every method blocks, and is called under the rollout's lock."""

    def __init__(
        self, graph: Graph, recorder: Recorder, containers: Containers, checkpoints: Checkpoints
    ) -> None:
        self._graph, self._recorder = graph, recorder
        self._containers, self._checkpoints = containers, checkpoints

    @contextmanager
    def using(self, rollout: Rollout) -> Iterator[Container]:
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

    def land(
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
            container.saw_secrets,
        )
        if container.is_dropped:
            return self._land_without_writes(rollout, container, work, setting)

        def take_files(batch: Batch, window: tuple[int, int] | None, keeps_private: bool) -> Capture:
            taken = container.snapshot(batch, window, keeps_private, is_quiet=not is_live)
            if isinstance(work, Ran) and work.shell:
                return replace(taken, state=with_shell(batch, taken.state, work.action.session, work.shell))
            return replace(taken, state=replace(taken.state, config=config)) if config else taken

        def is_mere_look(taken: Capture) -> bool:
            """Looking at processes that have written nothing makes no step, and keeps their checkpoint."""
            return work is WRITTEN_SINCE and taken.state.id == setting.parent.without_checkpoint.id

        def take(memory: TakeMemory | None, batch: Batch, *how: Any) -> Capture:
            files = partial(take_files, batch, *how)
            taken = memory(container, batch, files) if memory else files()
            return replace(taken, state=setting.parent) if is_mere_look(taken) else taken

        def checkpoint_if_a_step(_: Container, batch: Batch, files: Callable[[], Capture]) -> Capture:
            if work is WRITTEN_SINCE and is_mere_look(taken := files()):
                return taken
            return self._checkpoints.stored(container, batch, files)

        if is_live and rollout.takes_checkpoints and not memory:
            try:
                landed = self._recorder.record(rollout, partial(take, checkpoint_if_a_step), setting, work)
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


def _without_writes(work: Work) -> Work:
    """How work is recorded once its container's writes have been dropped."""
    if isinstance(work, Put):
        raise LimitExceeded(f"the files were not put, as the branch's processes were stopped: {OUT_OF_ROOM}")
    if not isinstance(work, Ran):
        return work
    work.transcript.cut(_OUTPUT_KEPT_BYTES)
    finish = replace(work.finish, ending="disk", exit_code=work.finish.exit_code or 137, processes_left=False)
    return replace(work, finish=finish, lost_its_writes=True)
