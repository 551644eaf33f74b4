"""What becomes of a live rollout's processes between its steps: they write, end, are copied, or are lost."""

from functools import partial

from trajcache.errors import Refused, TrajCacheError
from trajcache.names import StateId
from trajcached.cache.reuse import Judgement
from trajcached.execution.checkpoints import Checkpoints, ProcessCopy, TakeMemory
from trajcached.execution.containers import Containers
from trajcached.execution.landings import WRITTEN_SINCE, Landings
from trajcached.execution.recorder import Recorder
from trajcached.execution.rollout import Rollout
from trajcached.execution.work import Saved, Start
from trajcached.sandbox.criu import Image, NotExact
from trajcached.tables.graph import Graph

RESTARTED = "the daemon was restarted"
_CHECKPOINT = Saved(Judgement("live", "a checkpoint of the running processes was taken"))
_NOT_RESTORED = Saved(Judgement("live", "the checkpoint could not be restored, and these are its files"))
_BEFORE_A_GUEST = Saved(Judgement("live", "a verifier was about to run beside the processes"))
_LEFT_BEHIND = Saved(Judgement("live", "the last processes ended, and this is what they left"))


class LiveProcesses:
    """Every method blocks."""

    def __init__(
        self,
        graph: Graph,
        recorder: Recorder,
        containers: Containers,
        checkpoints: Checkpoints,
        landings: Landings,
    ) -> None:
        self._graph, self._recorder, self._landings = graph, recorder, landings
        self._containers, self._checkpoints = containers, checkpoints

    def review(self, rollout: Rollout) -> None:
        """If a live rollout's processes have ended or been lost, turn it back into a plain one."""
        with rollout.lock:
            if not rollout.is_live:
                return
            container = self._containers.busy(rollout.key)
            if container is None:
                if not self._graph.is_checkpoint(rollout.head):
                    # It is live by its history, but has no processes here.
                    cause = "the replay left none" if rollout.key in self._containers else RESTARTED
                    self._recorder.note_no_processes(rollout, cause)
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
                self._save(rollout, WRITTEN_SINCE, has_processes=True)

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
                rollout, WRITTEN_SINCE, has_processes=True, memory=partial(self._checkpoints.aside, images)
            )
            return ProcessCopy(self._graph.state(rollout.head), images[0], dict(container.secrets))

    def hand_over(self, owner: Rollout, guest: Rollout, lost: str) -> None:
        """Give a live rollout's container, processes and all, to one with the same head."""
        with owner.lock:
            if self._graph.is_checkpoint(owner.head):
                # Their memory may have moved on since, and restoring that checkpoint would undo it unseen.
                self._save(owner, _BEFORE_A_GUEST, has_processes=True)
            self._containers.rename(owner.key, guest.key)
            if not self._graph.is_checkpoint(owner.head):  # one that has just been taken is restored
                self._recorder.note_no_processes(owner, lost)

    def peek(self, rollout: Rollout) -> StateId:
        """The files as they are now, stored without making a step of them."""
        with rollout.lock:
            container = self._containers.busy(rollout.key)
            if container is None or container.fault:
                return rollout.head
            take_snapshot = partial(container.snapshot, is_quiet=False)
            return self._recorder.store_aside(take_snapshot, rollout.head, container.saw_secrets)

    def _is_asleep(self, rollout: Rollout) -> bool:
        return (
            rollout.is_live
            and not self._containers.busy(rollout.key)
            and self._graph.is_checkpoint(rollout.head)
        )

    def _save(
        self, rollout: Rollout, work: Saved, *, has_processes: bool, memory: TakeMemory | None = None
    ) -> None:
        with self._landings.using(rollout) as container:
            self._landings.land(rollout, container, work, Start.now(), True, has_processes, memory=memory)
        if rollout.is_live and not has_processes:
            self._recorder.note_no_processes(rollout, "")
