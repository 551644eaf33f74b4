"""Handles on branches and mounts. The daemon holds their state, so any process may make one."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from trajcache.actions import Reuse
from trajcache.client.forking import branch_id
from trajcache.client.options import OnOutput, StartOptions, StepOptions, Word
from trajcache.client.results import Committed, FileInfo, LogEntry, Result
from trajcache.errors import TrajCacheError
from trajcache.history import Owner
from trajcache.names import BranchId, StateId
from trajcache.v1 import trajcache_pb2 as pb

if TYPE_CHECKING:
    from trajcache.client.blocking import Client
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

    def __init__(self, client: "Client", id: str) -> None:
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


class MountHandle:
    """Passes as a path. `state` is the one that was mounted, and `branch` is set if a branch was."""

    def __init__(self, info: pb.MountInfo) -> None:
        self.info = info
        self.path = Path(os.fsdecode(info.host_path))
        self.state = StateId(info.state)
        self.branch = BranchId(info.branch) if info.branch else None
        self.driver = info.driver

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.path / name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path}>"


class Mount(MountHandle):
    def __init__(self, client: "Client", info: pb.MountInfo, discard: bool = False) -> None:
        super().__init__(info)
        self.client = client
        self._discard = discard
        self._unmounted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if not self._unmounted:
                self.unmount(discard=self._discard)
        except TrajCacheError as refusal:
            if error is None:
                raise
            error.add_note(f"{self.path} is still mounted: {refusal}")

    def commit(self, *, tag: str | None = None) -> Committed:
        return self.client.commit(self.path, tag=tag)

    def unmount(self, *, discard: bool = False) -> None:
        self.client.unmount(self.path, discard=discard)
        self._unmounted = True
