"""What the rollouts of a job, a task or a span of time ran and were spared, counted from their histories."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from trajcache.errors import InvalidInput, NotFound, Unavailable
from trajcache.history import BranchRecord, Step
from trajcache.names import BranchId, StateId
from trajcached.cache.database import Database
from trajcached.tables.branches import Branch
from trajcached.tables.jobs import Membership
from trajcached.tables.referrers import Referrer

_NEVER_NS = 1 << 63


class Work(NamedTuple):
    steps: int = 0
    duration_ns: int = 0

    def plus(self, other: "Work") -> "Work":
        return Work(self.steps + other.steps, self.duration_ns + other.duration_ns)


class Savings(Struct):
    """`gaps` says why the counts may be too low."""

    rollouts: int = 0
    executed: Work = Work()
    hits: Work = Work()
    setup: Work = Work()
    inherited: Work = Work()
    gaps: set[str] = set()


class SavingsCount:
    """Serves one question, for as long as it `is_wanted`. It takes no lock."""

    def __init__(self, db: Database, is_wanted: Callable[[], bool]) -> None:
        self._db, self._is_wanted = db, is_wanted
        self._found = Savings()
        self._setups: dict[StateId, Work] = {}
        self._first_users: dict[StateId, BranchId | None] = {}
        # For a branch that was forked: its first ancestor's base, and the work up to each of its own steps.
        self._pasts: dict[BranchId, tuple[StateId, list[Work]]] = {}

    def count(self, chosen: Membership, since_ns: int, until_ns: int | None) -> Savings:
        """A step counts where it ended, and a rollout with what it skipped where it began."""
        found, span = self._found, range(since_ns, _NEVER_NS if until_ns is None else until_ns)
        if span.start > span.stop:
            raise InvalidInput("the span of time ends before it begins")
        chosen, branches = self._select(chosen)
        for branch in branches:
            record = branch.record
            if not self._is_wanted():
                raise Unavailable("the caller has gone")
            if (
                branch.throwaway
                or record.created_ns >= span.stop
                or (record.released_ns or _NEVER_NS) < since_ns
            ):
                continue
            if record.created_ns in span:
                self._count_start(record)
            for step in self._steps(record):
                if step.time_ns in span and step.status == "hit":
                    found.hits = found.hits.plus(self._work(step))
                elif step.time_ns in span:
                    found.executed = found.executed.plus(self._work(step))
        if (deleted_ns := self._db.branches.deletions.latest_ns(chosen)) and deleted_ns >= since_ns:
            moment = datetime.fromtimestamp(deleted_ns // 10**9 + 1, UTC).isoformat()
            found.gaps.add(f"branches that ended before {moment} may have been deleted")
        return found

    def _select(self, asked: Membership) -> tuple[Membership, Iterable[Branch]]:
        branches = self._db.branches
        if not asked:
            return asked, branches.all()
        was_deleted = branches.deletions.latest_ns(asked) > 0
        try:
            chosen = branches.jobs.resolve(asked)
        except NotFound:
            if was_deleted:
                return asked, ()
            raise
        if not was_deleted and next(branches.of(chosen), None) is None:
            raise NotFound(f"no branch has the {chosen}")
        return chosen, branches.of(chosen)

    def _count_start(self, record: BranchRecord) -> None:
        """Work has to run once, so one of the rollouts that start from its result skips nothing."""
        found = self._found
        found.rollouts += 1
        if record.parent is None:
            if record.id != self._first_user(record.base):
                found.setup = found.setup.plus(self._setup(record.base))
        elif parent := self._db.branches.find(record.parent):
            takes_over = record.forked_at == parent.record.length and record.id.endswith("0000")
            if not takes_over:
                base, work = self._past(parent.record)
                found.setup = found.setup.plus(self._setup(base))
                if not record.inexact:  # A replay has run them again.
                    found.inherited = found.inherited.plus(_until(work, parent.record, record.forked_at))

    def _first_user(self, state: StateId) -> BranchId | None:
        if state not in self._first_users:
            cohorts = map(self._db.branches.cohorts.get, self._db.graph.referrers.of(state, Referrer.COHORT))
            records = [each.first.record for each in cohorts if each and not each.first.throwaway]
            self._first_users[state] = min(records, key=lambda each: each.sequence).id if records else None
        return self._first_users[state]

    def _setup(self, state: StateId) -> Work:
        """The steps that made a state from an imported one."""
        chain: dict[StateId, Work] = {}
        reached: StateId | None = state
        while reached and reached not in self._setups and reached not in chain:
            record = self._db.graph.states.get(reached.raw)
            if record is None or (record.origin == "remote" and record.parent):
                self._found.gaps.add("some set-up ran on another machine, or its states have been collected")
            parent = record.parent if record and record.origin != "import" else None
            chain[reached] = Work(1, record.cost_ns) if record and parent else Work()
            reached = parent
        total = self._setups.get(reached, Work()) if reached else Work()
        for made, work in reversed(chain.items()):
            total = self._setups[made] = total.plus(work)
        return self._setups[state]

    def _past(self, record: BranchRecord) -> tuple[StateId, list[Work]]:
        lineage = [record]
        while lineage[-1].id not in self._pasts and (parent_id := lineage[-1].parent):
            if not (parent := self._db.branches.find(parent_id)):
                break
            lineage.append(parent.record)
        older: BranchRecord | None = None
        for each in reversed(lineage):
            if each.id not in self._pasts:
                base, work = self._pasts[older.id] if older else (each.base, [])
                start = _until(work, older, each.forked_at) if older else Work()
                own = map(self._work, self._steps(each))
                self._pasts[each.id] = base, list(accumulate(own, Work.plus, initial=start))
            older = each
        return self._pasts[record.id]

    def _steps(self, record: BranchRecord) -> Iterator[Step]:
        rows = self._db.branches.steps.scan(record.id.raw) if record.length > record.forked_at else ()
        return (row.step for _, row in rows)

    def _work(self, step: Step) -> Work:
        if step.kind != "exec":
            return Work()
        if receipt := self._db.index.executions.get(step.execution_id.encode()):
            return Work(1, receipt.duration_ns)
        self._found.gaps.add("the times of some steps are no longer stored")
        return Work(1)


def _until(work: list[Work], record: BranchRecord, step: int) -> Work:
    """The branch may have moved on since its work was added up."""
    return work[min(step - record.forked_at, len(work) - 1)]
