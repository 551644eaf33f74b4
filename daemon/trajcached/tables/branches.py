"""Branches and their durable histories.

The branches of one fork are a cohort, stored as one row. A branch gets a row of its own when it first changes,
so forking thousands costs what forking one does.
"""

import os
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Action, Reuse
from trajcache.errors import InvalidInput, LimitExceeded, NotFound, Refused
from trajcache.hashing import Domain
from trajcache.history import BranchRecord, Output, Step
from trajcache.names import BranchId, StateId
from trajcached.base import clock
from trajcached.tables.deletions import Deletions
from trajcached.tables.events import Events
from trajcached.tables.jobs import NO_MEMBERSHIP, Jobs, Membership
from trajcached.tables.ledger import Change, Ledger, Table, number_key
from trajcached.tables.referrers import COHORT_BYTES, Referrer, Referrers

MOST_PER_FORK = 1 << 16
_SEED = Domain("branch seed")
_NO_ACTION = Action()


class Carried(Struct, frozen=True, array_like=True):
    """What a branch's sandbox holds beside its state and its processes. The next sandbox starts with it.

    `volatile` is the saved files of /dev/shm and the like. The receipt of a step in the history keeps their blob.
    `saw_secrets` says that those files, or the branch's writes into entropy regions, may hold a secret.
    """

    last_pid: int = 0
    volatile: Output = Output()
    saw_secrets: bool = False


NOTHING_CARRIED = Carried()


class Branch(Struct, frozen=True, array_like=True):
    """A branch's public record, and what only the daemon may see.

    `live_since` is the last step after which no process was running, if some have been since.
    `has_private` says that a step wrote into an entropy region. A `throwaway` served a single step.
    A `forgotten` one is the tombstone of a deleted member of a cohort.
    `lost` is why the branch lost its processes, until a step has told of it.
    """

    record: BranchRecord
    cohort_seed: bytes
    live_since: int | None = None
    has_private: bool = False
    throwaway: bool = False
    forgotten: bool = False
    lost: str = ""
    takes_checkpoints: bool = False
    carried: Carried = NOTHING_CARRIED

    @property
    def seed(self) -> bytes:
        return _SEED.of_bytes(self.cohort_seed + self.record.id.raw)

    @property
    def cohort(self) -> bytes:
        return self.record.id.raw[:COHORT_BYTES]

    def released_ns(self, now_ns: int) -> int | None:
        """When the branch was released or ran out of its lifetime, if it has."""
        record = self.record
        expired = record.expires_ns if record.expires_ns and record.expires_ns <= now_ns else None
        return record.released_ns or expired

    def check_open(self) -> None:
        if self.released_ns(clock.now_ns()):
            raise Refused(f"branch {self.record.id} has been released; fork it to go on from where it ended")

    def with_record(self, **fields: object) -> "Branch":
        return replace(self, record=replace(self.record, **fields))


class Cohort(Struct, frozen=True, array_like=True):
    first: Branch
    count: int

    @property
    def prefix(self) -> str:
        return self.first.record.id[:-4]

    def member(self, number: int) -> Branch:
        return self.first.with_record(id=BranchId(f"{self.prefix}{number:04x}"))


class ForkPoint(Struct, frozen=True):
    """Where new branches start: a state, and the history that leads to it if there is one."""

    state: StateId
    parent: Branch | None = None
    index: int = 0
    live_since: int | None = None
    lost: str = ""
    carried: Carried = NOTHING_CARRIED


class _StepRow(Struct, frozen=True, array_like=True):
    """A step whose action is stored apart, once for all the rollouts that take it."""

    step: Step
    action_digest: bytes
    live_since: int | None
    carried: Carried = NOTHING_CARRIED


class Branches:
    def __init__(self, ledger: Ledger, events: Events, actions: Table[Action]) -> None:
        self._events = events
        self._actions = actions
        self._referrers = Referrers(ledger)
        self.cohorts: Table[Cohort] = ledger.table("cohorts", Cohort, raw_names=True)
        self.changed: Table[Branch] = ledger.table("branches", Branch, raw_names=True).remembering()
        self.steps: Table[_StepRow] = ledger.table("steps", _StepRow, raw_names=True)
        # The number of the step at which a branch first took an action from a state.
        self.tried: Table[int] = ledger.table("tried", int)
        self.jobs = Jobs(ledger)
        self.deletions = Deletions(ledger, self.cohorts)

    def find(self, branch_id: BranchId) -> Branch | None:
        key = branch_id.raw
        if branch := self.changed.get(key):
            return None if branch.forgotten else branch
        cohort, number = self.cohorts.get(key[:COHORT_BYTES]), int.from_bytes(key[COHORT_BYTES:])
        return cohort.member(number) if cohort and number < cohort.count else None

    def get(self, branch_id: BranchId) -> Branch:
        branch = self.find(branch_id)
        if branch is None:
            raise NotFound(f"no branch is called {branch_id}")
        return branch

    def get_open(self, branch_id: BranchId) -> Branch:
        branch = self.get(branch_id)
        branch.check_open()
        return branch

    def members(self, cohort: Cohort) -> Iterator[Branch]:
        for number in range(cohort.count):
            member = self.changed.get(cohort.first.cohort + number.to_bytes(2)) or cohort.member(number)
            if not member.forgotten:
                yield member

    def all(self) -> Iterator[Branch]:
        for _, cohort in self.cohorts.scan():
            yield from self.members(cohort)

    def of(self, chosen: Membership) -> Iterator[Branch]:
        """The branches of a job, a task or both, released ones included, without the throwaways."""
        for key in self.jobs.cohorts(self.jobs.resolve(chosen)):
            if cohort := self.cohorts.get(key):
                yield from self.members(cohort)

    def plan(
        self,
        point: ForkPoint,
        count: int,
        reuse: Reuse | None,
        lifetime_seconds: float = 0,
        membership: Membership = NO_MEMBERSHIP,
    ) -> Cohort:
        """New branches, which exist only once they are passed to `add`."""
        if count > MOST_PER_FORK:
            raise LimitExceeded(f"one fork makes at most {MOST_PER_FORK} branches, not {count}")
        if not 0 <= lifetime_seconds < 1e9:
            raise InvalidInput(f"a lifetime of {lifetime_seconds} seconds is not between 0 and 30 years")
        now, parent = clock.now_ns(), point.parent and point.parent.record
        record = BranchRecord(
            id=BranchId.from_raw(os.urandom(COHORT_BYTES) + b"\0\0"),
            base=point.state,
            parent=parent.id if parent else None,
            forked_at=point.index,
            sequence=0,
            created_ns=now,
            head=point.state,
            length=point.index,
            reuse=reuse or (parent.reuse if parent else None),
            inexact=parent.inexact if parent else "",
            expires_ns=now + int(lifetime_seconds * 1e9) if lifetime_seconds else None,
            job=membership.job or (parent.job if parent else ""),
            task=membership.task or (parent.task if parent else ""),
        )
        return Cohort(
            Branch(record, os.urandom(32), point.live_since, lost=point.lost, carried=point.carried), count
        )

    def add(self, change: Change, cohort: Cohort) -> Cohort:
        record = cohort.first.record
        if record.parent:
            parent = self.get(record.parent)  # it may have been deleted since the plan was made
            self._referrers.add_fork(change, parent.cohort, cohort.first.cohort)
            self.keep_throwaway(change, parent)
        if not cohort.first.throwaway:
            self._referrers.add(change, record.base, Referrer.COHORT, cohort.first.cohort)
        event = self._events.emit(
            change,
            "branched",
            prefix=cohort.prefix,
            count=str(cohort.count),
            state=record.base,
            parent=record.parent or "",
        )
        cohort = replace(cohort, first=cohort.first.with_record(sequence=event.sequence))
        change.put(self.cohorts, cohort.first.cohort, cohort)
        self.deletions.begin(change)
        if not cohort.first.throwaway:
            self.jobs.add(change, cohort.first.cohort, record)
        return cohort

    def delete(self, change: Change, cohort: Cohort) -> None:
        change.delete(self.cohorts, cohort.first.cohort)
        self.jobs.delete(change, cohort.first.cohort, cohort.first.record)

    def save(self, change: Change, branch: Branch) -> None:
        record = branch.record
        change.put(self.changed, record.id.raw, branch)
        if record.head != record.base and not branch.throwaway:
            self._referrers.add(change, record.head, Referrer.BRANCH, record.id.raw)

    def keep_throwaway(self, change: Change, branch: Branch) -> None:
        """A throwaway branch holds its states only once it has a record or a fork, and is indexed then."""
        if branch.throwaway:
            self._referrers.add(change, branch.record.base, Referrer.COHORT, branch.cohort)
            self._referrers.add(change, branch.record.head, Referrer.BRANCH, branch.record.id.raw)

    def append(self, change: Change, branch: Branch, step: Step, action_digest: bytes) -> Branch:
        """Add `step` to the history and move the head to its state."""
        record, key = branch.record, branch.record.id.raw
        live_since = None
        if step.live:
            live_since = record.length if branch.live_since is None else branch.live_since
        if action_digest not in self._actions:
            change.put(self._actions, action_digest, step.action)
        row = _StepRow(replace(step, action=_NO_ACTION), action_digest, live_since, branch.carried)
        change.put(self.steps, key + number_key(step.index), row)
        branch = replace(
            branch, record=replace(record, head=step.state, length=step.index), live_since=live_since
        )
        change.put(self.changed, key, branch)
        if step.state != record.head and not branch.throwaway:
            self._referrers.add(change, step.state, Referrer.BRANCH, key)
        return branch

    def note_tried(self, change: Change, record: BranchRecord, action_digest: bytes) -> None:
        """The branch's next step takes this action."""
        if (attempt := _attempt(record.id, record.head, action_digest)) not in self.tried:
            change.put(self.tried, attempt, record.length + 1)

    def has_tried(self, branch: Branch, action_digest: bytes) -> bool:
        """Whether this rollout, inherited steps included, has already taken the action from its head."""
        record, head, last = branch.record, branch.record.head, branch.record.length
        while True:
            index = self.tried.get(_attempt(record.id, head, action_digest))
            if index is not None and index <= last:
                return True
            # Times only move on, so a state that was reached after a fork was not seen before it.
            if record.parent is None or record.base != head:
                return False
            record, last = self.get(record.parent).record, record.forked_at

    def has_acted(self, branch: Branch, after: int) -> bool:
        """Whether a later step did more than store what was there."""
        return any(step.kind != "commit" for step in self.history(branch.record, after))

    def point(self, branch: Branch, index: int | None = None) -> ForkPoint:
        """The branch as it was after a step, by default as it is now."""
        record = branch.record
        if index is None or (index == record.length and not branch.lost):
            return ForkPoint(
                record.head, branch, record.length, branch.live_since, branch.lost, branch.carried
            )
        if index > record.length:
            raise NotFound(f"branch {record.id} has {record.length} steps, so it has no step {index}")
        while record.parent is not None and index <= record.forked_at:
            branch = self.get(record.parent)
            record = branch.record
        if index == 0:
            return ForkPoint(record.base, branch)
        row = self.steps[record.id.raw + number_key(index)]
        return ForkPoint(row.step.state, branch, index, row.live_since, carried=row.carried)

    def own_steps(self, record: BranchRecord, after: int = 0, last: int | None = None) -> Iterator[Step]:
        """The steps that this branch took itself."""
        for index in range(max(after, record.forked_at) + 1, (record.length if last is None else last) + 1):
            row = self.steps[record.id.raw + number_key(index)]
            yield replace(row.step, action=self._actions[row.action_digest])

    def history(self, record: BranchRecord, after: int = 0, last: int | None = None) -> Iterator[Step]:
        """The rollout's steps, oldest first, inherited ones included."""
        lineage = [(record, last)]
        while record.parent is not None and record.forked_at > after:
            lineage.append((self.get(record.parent).record, record.forked_at))
            record = lineage[-1][0]
        for ancestor, end in reversed(lineage):
            yield from self.own_steps(ancestor, after, end)


def _attempt(branch_id: BranchId, state_id: StateId, action_digest: bytes) -> bytes:
    return branch_id.raw + state_id.stamp + action_digest[:16]
