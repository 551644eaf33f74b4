"""A rollout that is a branch: each step lands in its durable history."""

from msgspec.structs import replace

from trajcache.history import Step
from trajcached.base import clock
from trajcached.execution.private_folder import PrivateFolder
from trajcached.execution.rollout import Rollout, StepOutcome
from trajcached.tables.branches import Branch, Branches, Cohort
from trajcached.tables.events import Events
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Change
from trajfs.mounts import PrivateFiles


class BranchRollout(Rollout):
    """`unborn` is the cohort of a throwaway branch, which is stored only if it takes its step."""

    def __init__(
        self,
        graph: Graph,
        events: Events,
        branches: Branches,
        private_folder: PrivateFolder,
        branch: Branch,
        unborn: Cohort | None = None,
    ) -> None:
        super().__init__(graph, events, branch.record.head, "branch", branch.seed)
        self._branches, self._private_folder, self._unborn = branches, private_folder, unborn
        self.branch, self.carried = branch, branch.carried
        self.key, self.group = branch.record.id, branch.cohort
        self.reuse = branch.record.reuse
        self.keeps_processes = self.keeps_container = not branch.throwaway
        self.takes_checkpoints = branch.takes_checkpoints

    @property
    def is_live(self) -> bool:
        return self.branch.live_since is not None

    @property
    def private(self) -> PrivateFiles:
        if self.has_private and not self._private:
            self._private = self._private_folder.read(self.branch)
        return self._private

    @property
    def has_private(self) -> bool:
        return self.branch.has_private

    def has_tried(self, action_digest: bytes) -> bool:
        return self._branches.has_tried(self.branch, action_digest)

    def advance(self, change: Change, outcome: StepOutcome) -> StepOutcome:
        branch = self._branches.add(change, self._unborn).first if self._unborn else self.branch
        record = branch.record
        if branch.lost and outcome.kind != "commit":
            news = f"the branch lost its processes ({branch.lost}), and went on from its files"
            outcome = replace(outcome, reason=f"{news}; {outcome.reason}", lost_processes=True)
            branch = replace(branch, lost="")
        if outcome.private is not None and not branch.throwaway:
            branch = replace(branch, has_private=True)
        if outcome.carried:
            branch = replace(branch, carried=outcome.carried)
        event = self._announce(change, outcome, record.id)
        step = Step(
            record.id,
            record.length + 1,
            event.sequence,
            event.time_ns,
            outcome.kind,
            outcome.action,
            outcome.status,
            outcome.reason,
            outcome.execution.id,
            outcome.execution.state,
            outcome.live,
            outcome.owner,
            outcome.lost_processes,
        )
        if outcome.cause != "plain":  # repeating such a hit is no retry
            self._branches.note_tried(change, record, outcome.action_digest)
        advanced = self._branches.append(change, branch, step, outcome.action_digest)
        change.afterwards(lambda: self._become(advanced))
        return replace(outcome, index=step.index)

    def keep_private(self, files: PrivateFiles) -> None:
        if not self.branch.throwaway:
            self._private_folder.write(self.branch.record.id, files)

    def release(self, change: Change) -> None:
        if not self.branch.released_ns(clock.now_ns()):
            event = self._events.emit(change, "released", branch=self.branch.record.id)
            self._save(change, self.branch.with_record(released_ns=event.time_ns))

    def note_no_processes(self, change: Change, lost: str) -> None:
        self._save(change, replace(self.branch, live_since=None, lost=lost))
        if lost and not self.branch.released_ns(clock.now_ns()):
            self._events.emit(change, "lost", branch=self.branch.record.id, cause=lost)

    def _save(self, change: Change, branch: Branch) -> None:
        self._branches.save(change, branch)
        change.afterwards(lambda: self._become(branch))

    def _become(self, branch: Branch) -> None:
        self.branch, self._unborn = branch, None
