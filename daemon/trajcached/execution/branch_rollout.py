"""A rollout that is a branch: each step lands in its durable history."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from trajcache.errors import LimitExceeded
from trajcache.history import Step
from trajcache.names import BranchId
from trajcached.execution.rollout import Rollout, StepOutcome
from trajcached.tables.branches import Branch, Branches, Cohort
from trajcached.tables.events import Events
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Change
from trajfs.mounts import PrivateFiles

_BEFORE_LIVE = ".before-live"
_decode = msgspec.msgpack.Decoder(PrivateFiles).decode


class PrivateFolder:
    """Each branch's writes into entropy regions. They are kept apart, so that nothing can share them."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder

    def read(self, branch: Branch) -> PrivateFiles:
        return _decode((self._folder / branch.record.id).read_bytes()) if branch.has_private else ()

    def read_before_live(self, branch_id: BranchId) -> PrivateFiles:
        """The writes as they were before the branch's processes started, which is where a replay begins."""
        path = self._folder / f"{branch_id}{_BEFORE_LIVE}"
        return _decode(path.read_bytes()) if path.exists() else ()

    def write(self, branch_id: BranchId, files: PrivateFiles, suffix: str = "") -> None:
        draft = self._folder / f"{branch_id}.new"
        try:
            draft.write_bytes(msgspec.msgpack.encode(files))
        except OSError as error:
            raise LimitExceeded(f"cannot write to {self._folder}: {error.strerror}") from error
        draft.rename(self._folder / f"{branch_id}{suffix}")


class BranchRollout(Rollout):
    """`unborn` is the cohort of a throwaway branch, which is stored only if it takes its step.

    Judging needs only `has_private`. Whoever executes a step sets `private` first, because it may be large.
    """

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
        self.branch = branch
        self.group = branch.cohort
        self.keeps_processes = not branch.throwaway

    @property
    def has_private(self) -> bool:
        return self.branch.has_private

    def has_tried(self, action_digest: bytes) -> bool:
        return self._branches.has_tried(self.branch, action_digest)

    def advance(self, change: Change, outcome: StepOutcome) -> None:
        branch = self._branches.add(change, self._unborn).first if self._unborn else self.branch
        record = branch.record
        if outcome.live and branch.live_since is None and branch.has_private:
            self._private_folder.write(record.id, self.private, _BEFORE_LIVE)
        if outcome.private not in (None, self.private) and not branch.throwaway:
            self._private_folder.write(record.id, outcome.private or ())
            branch = replace(branch, has_private=True)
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
        )
        advanced = self._branches.append(change, branch, step, outcome.action_digest)
        change.afterwards(lambda: self._become(advanced))

    def _become(self, branch: Branch) -> None:
        self.branch, self._unborn = branch, None
