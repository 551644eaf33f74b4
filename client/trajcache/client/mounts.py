"""The calls of `Client` on mounts, and the handles that they give."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

from trajcache import wire
from trajcache.actions import Reuse
from trajcache.client import results
from trajcache.client.forking import reuse_number
from trajcache.client.options import (
    ActionOptions,
    Target,
    Word,
    host_path,
    set_command,
    set_options,
    target_text,
)
from trajcache.client.results import Committed
from trajcache.connection import Connection
from trajcache.errors import InvalidInput, TrajCacheError
from trajcache.history import Ending
from trajcache.names import BranchId, StateId
from trajcache.v1 import trajcache_pb2 as pb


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
    def __init__(self, client: "MountCalls", info: pb.MountInfo, discard: bool = False) -> None:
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


class MountCalls:
    connection: Connection

    def mount(self, target: Target, path: Word | None = None, *, discard: bool = False) -> Mount:
        """A writable folder. Leaving a `with` block unmounts it; `discard` lets that drop uncommitted changes."""
        folder = host_path(path) if path else b""
        request = pb.MountRequest(
            target=target_text(target), host_path=folder, uid=os.geteuid(), gid=os.getegid()
        )
        return Mount(self, self.connection.unary("Mount", request, pb.MountResponse).mount, discard)

    def mounts(self) -> list[Mount]:
        response = self.connection.unary("ListMounts", pb.ListMountsRequest(), pb.ListMountsResponse)
        return [Mount(self, info) for info in response.mounts]

    def commit(self, path: Word, *, tag: str | None = None) -> Committed:
        """Store what a mount holds now. The mount stays, and a mounted branch advances."""
        return self._commit(pb.CommitRequest(host_path=host_path(path), tag=tag or ""))

    def commit_step(
        self,
        path: Word,
        argv: Sequence[Word] | None = None,
        *,
        runtime: str,
        exit_code: int,
        stdout: bytes = b"",
        stderr: bytes = b"",
        tool: str | None = None,
        args: Mapping[str, Any] | None = None,
        ending: Ending = "exited",
        processes_left: bool = False,
        duration: float = 0,
        reuse: Reuse | None = None,
        tag: str | None = None,
        **options: Unpack[ActionOptions],
    ) -> Committed:
        """Commit, and record for `lookup_step` the one step that you ran there in a sandbox of your own."""
        if ending not in wire.ENDING:
            raise InvalidInput(f"ending: {ending!r} is not one of {', '.join(wire.ENDING)}")
        step = pb.ExternalStep(
            runtime=runtime,
            exit_code=exit_code,
            stdout=stdout,
            stderr=stderr,
            ending=wire.ENDING[ending],
            processes_left=processes_left,
            duration_ns=int(duration * 1e9),
            reuse=reuse_number(reuse),
        )
        set_command(step.action, argv, tool, args)
        set_options(step.action, options)
        return self._commit(pb.CommitRequest(host_path=host_path(path), step=step, tag=tag or ""))

    def unmount(self, path: Word, *, discard: bool = False) -> None:
        """Raises Refused if the mount is in use, or has uncommitted changes and `discard` is not set."""
        request = pb.UnmountRequest(host_path=host_path(path), discard=discard)
        self.connection.unary("Unmount", request, pb.UnmountResponse)

    def _commit(self, request: pb.CommitRequest) -> Committed:
        response = self.connection.unary("Commit", request, pb.CommitResponse)
        return Committed(*results.state_and_content(response), response.reason)
