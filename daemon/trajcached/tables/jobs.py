"""The branches of each job and each task, found without reading any other's."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from trajcache.client.forking import label_text
from trajcache.errors import InvalidInput, NotFound
from trajcache.history import BranchRecord
from trajcached.tables.ledger import Change, Ledger, Table

_JOB, _TASK = b"j", b"t"
_END = b"\0"


class Membership(Struct, frozen=True):
    """A job and a task. Either may be empty."""

    job: str = ""
    task: str = ""

    def __post_init__(self) -> None:
        label_text(self.job)
        label_text(self.task)

    def __bool__(self) -> bool:
        return bool(self.job or self.task)

    def __str__(self) -> str:
        named = {"job": self.job, "task": self.task}
        return " and ".join(f"{kind} {name!r}" for kind, name in named.items() if name)


NO_MEMBERSHIP = Membership()


class Jobs:
    """A row for each cohort's job and another for its task. Each row holds the other name."""

    def __init__(self, ledger: Ledger) -> None:
        self._rows: Table[str] = ledger.table("jobs and tasks", str)

    def add(self, change: Change, cohort: bytes, record: BranchRecord) -> None:
        for key, other in _rows_of(cohort, record):
            change.put(self._rows, key, other)

    def delete(self, change: Change, cohort: bytes, record: BranchRecord) -> None:
        for key, _ in _rows_of(cohort, record):
            change.delete(self._rows, key)

    def names(self, prefix: str = "") -> Iterator[str]:
        """The jobs, in order, at the cost of one row each."""
        wanted, start = _JOB + prefix.encode(), b""
        while row := next(self._rows.scan(wanted, start), None):
            name = row[0].partition(_END)[0]
            yield name.removeprefix(_JOB).decode()
            start = name + b"\1"

    def resolve(self, asked: Membership) -> Membership:
        """With its job's whole name. The adapters call a job NAME/ID, so that two runs are never mixed."""
        if not asked.job or next(self.names(asked.job), None) == asked.job:
            return asked
        found = list(islice(self.names(asked.job + "/"), 2))
        if not found:
            raise NotFound(f"no job is called {asked.job!r}; `trajctl jobs` lists them")
        if len(found) > 1:
            raise InvalidInput(
                f"{asked.job!r} is ambiguous: there is the job {found[0]}, and also {found[1]}"
            )
        return Membership(found[0], asked.task)

    def cohorts(self, chosen: Membership) -> Iterator[bytes]:
        kind, name, other = (_TASK, chosen.task, chosen.job) if chosen.task else (_JOB, chosen.job, "")
        prefix = kind + name.encode() + _END
        return (key.removeprefix(prefix) for key, held in self._rows.scan(prefix) if other in ("", held))


def _rows_of(cohort: bytes, record: BranchRecord) -> Iterator[tuple[bytes, str]]:
    for kind, name, other in (_JOB, record.job, record.task), (_TASK, record.task, record.job):
        if name:
            yield kind + name.encode() + _END + cohort, other
