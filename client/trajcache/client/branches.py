"""The calls of `Client` on branches, and the handles that they give.

The daemon holds a branch's state, so any process may make a handle.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from trajcache.actions import Reuse
from trajcache.client import results
from trajcache.client.forking import branch_id, branch_request, label_text
from trajcache.client.options import (
    OnOutput,
    StartOptions,
    StepOptions,
    Target,
    Word,
    target_text,
)
from trajcache.client.results import FileInfo, LogEntry, Result
from trajcache.client.steps import StepCalls
from trajcache.errors import InvalidInput
from trajcache.history import Owner
from trajcache.names import BranchId, StateId
from trajcache.v1 import trajcache_pb2 as pb

if TYPE_CHECKING:
    from trajcache.client.ports import Forward
    from trajcache.client.processes import Process


B = TypeVar("B")


class Branches(Sequence[B]):
    """Siblings, made only as they are asked for. `inexact` says why they may differ from a live parent."""

    def __init__(self, response: pb.BranchResponse, attach: Callable[[str], B]) -> None:
        self.response = response
        self._attach = attach

    @property
    def state(self) -> StateId:
        return StateId(self.response.state)

    @property
    def inexact(self) -> str:
        return self.response.inexact

    def __len__(self) -> int:
        return self.response.count

    @overload
    def __getitem__(self, index: int) -> B: ...
    @overload
    def __getitem__(self, index: slice) -> list[B]: ...
    def __getitem__(self, index: int | slice) -> B | list[B]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return self._attach(branch_id(self.response, range(len(self))[index]))

    def __repr__(self) -> str:
        return f"<{len(self)} branches {self.response.prefix}*>"


class BranchHandle:
    """Passes as a target, and equals any other handle on the same branch."""

    id: BranchId

    @property
    def target(self) -> str:
        return self.id

    def __str__(self) -> str:
        return str(self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BranchHandle) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def at(self, step: int) -> str:
        """The target for the state after that step. 0 is the start."""
        return f"{self.id}@{step}"


class Branch(BranchHandle):
    """One rollout. Steps that are sent at once run at once. Leaving a `with` block releases it."""

    def __init__(self, client: "BranchCalls", id: str) -> None:
        self.client = client
        self.id = BranchId(id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def exec(self, argv: Sequence[Word], **options: Unpack[StepOptions]) -> Result:
        return self.client.exec(self.id, argv, **options)

    def sh(self, command: str, **options: Unpack[StepOptions]) -> Result:
        return self.client.sh(self.id, command, **options)

    def call(
        self, tool: str, args: Mapping[str, Any] | None = None, **options: Unpack[StepOptions]
    ) -> Result:
        return self.client.call(self.id, tool, args, **options)

    def start(
        self,
        command: str | Sequence[Word],
        *,
        tty: bool | tuple[int, int] = False,
        on_output: OnOutput | None = None,
        **options: Unpack[StartOptions],
    ) -> "Process":
        return self.client.start(self.id, command, tty=tty, on_output=on_output, **options)

    def forward(self, port: int, *, local_port: int = 0) -> "Forward":
        return self.client.forward(self.id, port, local_port=local_port)

    def fork(
        self,
        n: int = 1,
        *,
        at: int | None = None,
        reuse: Reuse | None = None,
        lifetime: float | None = None,
        accept_inexact: bool = False,
        files_only: bool = False,
        checkpoints: bool = False,
    ) -> Branches["Branch"]:
        """Continue `n` ways from the head, or from after step `at`."""
        target = self.id if at is None else self.at(at)
        return self.client.branch(
            target,
            n,
            reuse=reuse,
            lifetime=lifetime,
            accept_inexact=accept_inexact,
            files_only=files_only,
            checkpoints=checkpoints,
        )

    def checkpoint(self) -> StateId:
        return self.client.checkpoint(self.id)

    def head(self) -> StateId:
        return self.client.describe(self.id).state

    def log(self, *, output: bool = True) -> list[LogEntry]:
        return self.client.log(self.id, output=output)

    def files(self, path: Word = "", *, recursive: bool = False) -> list[FileInfo]:
        return self.client.ls(self.id, path, recursive=recursive)

    def read_file(self, path: Word) -> bytes:
        return self.client.read_file(self.id, path)

    def write_file(
        self, path: Word, contents: str | bytes, *, mode: int = 0, owner: Owner | None = None
    ) -> Result:
        return self.client.write_file(self.id, path, contents, mode=mode, owner=owner)

    def put(self, source: Word, destination: Word, *, owner: Owner | None = None) -> Result:
        return self.client.put(self.id, source, destination, owner=owner)

    def get(self, source: Word, destination: Word) -> list[bytes]:
        return self.client.get(self.id, source, destination)

    def release(self) -> None:
        self.client.release(self.id)


class BranchCalls(StepCalls):
    def branch(
        self,
        target: Target,
        n: int = 1,
        *,
        reuse: Reuse | None = None,
        lifetime: float | None = None,
        accept_inexact: bool = False,
        files_only: bool = False,
        checkpoints: bool = False,
        job: str = "",
        task: str = "",
    ) -> Branches[Branch]:
        """Start `n` rollouts, to be released after `lifetime` seconds. A branch passes its history on."""
        request = branch_request(target_text(target), n, reuse, accept_inexact, lifetime)
        request.job, request.task = label_text(job), label_text(task)
        request.files_only, request.checkpoints = files_only, checkpoints
        return Branches(self.connection.unary("Branch", request, pb.BranchResponse), self.attach)

    def attach(self, branch: Target) -> Branch:
        """A handle on a branch that exists, given its whole id. Makes no call."""
        return Branch(self, target_text(branch))

    def forward(self, branch: Target, port: int, *, local_port: int = 0) -> "Forward":
        """An address on this machine's loopback that leads to the branch's `port`."""
        from trajcache.client.ports import Forward

        info = self.describe(branch).branch
        if info is None or info.released or "@" in target_text(branch):
            raise InvalidInput(f"{target_text(branch)} is not a branch that is open, so it has no ports")
        return Forward(self.connection, info.id, port, local_port)

    def checkpoint(self, branch: Target) -> StateId:
        """A state with the branch's files and its running processes. Branches that start there have both."""
        request = pb.CheckpointRequest(target=target_text(branch))
        return StateId(self.connection.unary("Checkpoint", request, pb.CheckpointResponse).state)

    def release(self, *branches: Target) -> None:
        """End branches and their processes. They can be exported and forked for the retention period."""
        request = pb.ReleaseRequest(branches=map(target_text, branches))
        self.connection.unary("Release", request, pb.ReleaseResponse)

    def describe(self, target: Target) -> results.Description:
        request = pb.DescribeRequest(target=target_text(target))
        return results.description_of(self.connection.unary("Describe", request, pb.DescribeResponse))

    def log(self, branch: Target, *, output: bool = True, last: int = 0) -> list[results.LogEntry]:
        """A branch's steps, oldest first, with those that it inherited; or only the `last` few.

        `output=False` skips what they printed.
        """
        if last < 0:
            raise InvalidInput(f"last is {last}, and must not be negative")
        request = pb.LogRequest(branch=target_text(branch), output=output, last=last)
        responses = self.connection.stream("Log", request, pb.LogResponse)
        entries = [entry for response in responses for entry in response.entries]
        for entry in entries:
            if entry.output_truncated:
                entry.stdout, entry.stderr = self.output(entry.result.execution_id)
        return [results.log_entry_of(entry) for entry in entries]

    def branches(self, *, job: str = "", task: str = "") -> list[results.BranchInfo]:
        """The branches that have not been released, or all those of a job, a task or both."""
        request = pb.ListBranchesRequest(job=label_text(job), task=label_text(task))
        responses = self.connection.stream("ListBranches", request, pb.ListBranchesResponse)
        return [results.branch_of(info) for response in responses for info in response.branches]

    def jobs(self) -> list[results.JobInfo]:
        """The jobs that still have branches, by name."""
        responses = self.connection.stream("ListJobs", pb.ListJobsRequest(), pb.ListJobsResponse)
        return [results.copied(results.JobInfo, job) for response in responses for job in response.jobs]
