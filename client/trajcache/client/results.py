"""What the client returns."""

import stat
from typing import Any, Literal, TypeVar

from msgspec import Struct

from trajcache import wire
from trajcache.actions import Action, Reuse
from trajcache.errors import NotFound, TrajCacheError
from trajcache.history import Ending, Owner, Status
from trajcache.names import BranchId, ContentName, ProvenanceName, StateId
from trajcache.v1 import trajcache_pb2 as pb

S = TypeVar("S", bound=Struct)

# Names from the daemon need no second check, which would cost more than the rest of a result.
trusted: Any = str.__new__


class OfState(Struct, frozen=True):
    """Passes as a target, standing for its state."""

    state: StateId

    @property
    def target(self) -> str:
        return self.state


class Result(OfState, frozen=True):
    """One step. For a hit, `duration` is the seconds that were saved. `index` counts a branch's steps from 1."""

    content: ContentName
    status: Status
    reason: str
    exit_code: int
    stdout: bytes
    stderr: bytes
    ending: Ending
    duration: float
    execution_id: str
    branch: str
    index: int
    live: bool
    lost_processes: bool

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.ending == "exited"


class Lookup(Struct, frozen=True):
    """True if it is a hit. `result` is set for a step that hit."""

    hit: bool
    state: StateId | None
    reason: str
    result: Result | None = None

    def __bool__(self) -> bool:
        return self.hit

    @property
    def target(self) -> str:
        if self.state is None:
            raise NotFound(f"the lookup was a miss: {self.reason}")
        return self.state


class Realized(OfState, frozen=True):
    """A recipe's state. It is a hit if no step was executed for this call."""

    content: ContentName
    status: Status
    reason: str
    name: ProvenanceName
    executed_steps: int


class StepFailed(TrajCacheError):
    """Step number `step` of a recipe, counted from 1, failed. `state` is the one before it, which is kept."""

    def __init__(
        self,
        message: str,
        step: int,
        exit_code: int,
        stdout: bytes,
        stderr: bytes,
        state: StateId,
        status: Status,
    ) -> None:
        super().__init__(message, step, exit_code, stdout, stderr, state, status)
        self.step, self.exit_code, self.state = step, exit_code, state
        self.stdout, self.stderr, self.status = stdout, stderr, status

    def __str__(self) -> str:
        return str(self.args[0])


class Imported(OfState, frozen=True):
    content: ContentName
    pinned_reference: str


class Committed(OfState, frozen=True):
    """With a step, `reason` says whether it was recorded for reuse."""

    content: ContentName
    reason: str


class Explanation(Struct, frozen=True):
    name: ProvenanceName
    lines: list[str]


class FileInfo(Struct, frozen=True):
    """`mode` is `st_mode`, with the file's type."""

    path: bytes
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    size: int
    symlink_target: bytes

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Change(Struct, frozen=True):
    kind: Literal["added", "removed", "modified", "touched"]
    path: bytes
    old: FileInfo | None
    new: FileInfo | None


class BranchInfo(Struct, frozen=True):
    id: BranchId
    base: StateId
    head: StateId
    length: int
    parent: BranchId | None
    forked_at: int
    reuse: Reuse | None
    live: bool
    released: bool
    inexact: str
    created_ns: int
    job: str
    task: str


class JobInfo(Struct, frozen=True):
    name: str
    branches: int
    tasks: int
    created_ns: int


class Description(OfState, frozen=True):
    content: ContentName
    root_kind: str
    env: dict[bytes, bytes]
    cwd: bytes
    user: str
    entropy: dict[bytes, str]
    entries: int
    size: int
    fingerprint: dict[str, str]
    branch: BranchInfo | None
    sessions: list[str]
    entrypoint: list[str]
    command: list[str]


class LogEntry(Struct, frozen=True):
    """`kind` is "exec", "put" or "commit". The action has no stdin."""

    kind: str
    action: Action
    result: Result
    time_ns: int
    owner: Owner


class Verdict(Struct, frozen=True):
    """`verdict` is "agreed", "diverged" or "skipped"."""

    verdict: str
    step: str
    parent: str
    report: list[str]


class QuarantinedTool(Struct, frozen=True):
    tool: str
    report: list[str]
    time_ns: int


class Event(Struct, frozen=True):
    """`missed` counts the events just before this one that are no longer kept."""

    sequence: int
    time_ns: int
    kind: str
    details: dict[str, str]
    missed: int = 0


def copied(shape: type[S], message: object, **others: object) -> S:
    """A struct from a message whose fields have the same names, but for `others`."""
    return shape(**{name: getattr(message, name) for name in shape.__struct_fields__} | others)


def state_and_content(message: Any) -> tuple[StateId, ContentName]:
    return trusted(StateId, message.state), trusted(ContentName, message.content)


def result_of(message: pb.StepResult, stdout: bytes = b"", stderr: bytes = b"") -> Result:
    return Result(
        *state_and_content(message),
        wire.STATUS_OF.get(message.status, "executed"),
        message.reason,
        message.exit_code,
        stdout,
        stderr,
        wire.ENDING_OF.get(message.ending, "exited"),
        message.duration_ns / 1e9,
        message.execution_id,
        message.branch,
        message.index,
        message.live,
        message.lost_processes,
    )


def lookup_of(message: pb.LookupResponse) -> Lookup:
    if not message.hit:
        return Lookup(False, None, message.reason)
    result = result_of(message.result, message.stdout, message.stderr) if message.HasField("result") else None
    return Lookup(True, trusted(StateId, message.state), message.reason, result)


def file_of(info: pb.FileInfo) -> FileInfo:
    return FileInfo(info.path, info.mode, info.uid, info.gid, info.mtime_ns, info.size, info.symlink_target)


def change_of(message: pb.FileChange) -> Change:
    old = file_of(message.old) if message.HasField("old") else None
    new = file_of(message.new) if message.HasField("new") else None
    if old is None or new is None:
        return Change("added" if old is None else "removed", message.path, old, new)
    return Change("touched" if message.times_only else "modified", message.path, old, new)


def branch_of(message: pb.BranchInfo) -> BranchInfo:
    return BranchInfo(
        BranchId(message.id),
        StateId(message.base),
        StateId(message.head),
        message.length,
        BranchId(message.parent) if message.parent else None,
        message.forked_at,
        wire.REUSE_OF[message.reuse],
        message.live,
        message.released,
        message.inexact,
        message.created_ns,
        message.job,
        message.task,
    )


def description_of(message: pb.DescribeResponse) -> Description:
    return Description(
        *state_and_content(message),
        message.root_kind,
        {variable.name: variable.value for variable in message.env},
        message.cwd,
        message.user,
        {region.path: region.policy for region in message.entropy},
        message.entries,
        message.size,
        dict(sorted(message.fingerprint.items())),
        branch_of(message.branch) if message.HasField("branch") else None,
        list(message.sessions),
        list(message.entrypoint),
        list(message.command),
    )


def log_entry_of(message: pb.LogEntry) -> LogEntry:
    secrets = {variable.name.decode(errors="replace"): b"" for variable in message.action.secrets}
    action = wire.action_of(message.action, secrets)
    result = result_of(message.result, message.stdout, message.stderr)
    return LogEntry(message.kind, action, result, message.time_ns, wire.owner_of(message.owner))
