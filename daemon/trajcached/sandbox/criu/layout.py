"""What a sandbox holds from outside. CRIU is told not to copy it, and is given its like at a restore."""

import os

from trajcached.sandbox.criu import procfs
from trajcached.sandbox.criu.procfs import MountRow
from trajcached.sandbox.criu.program import NotExactNow
from trajcached.sandbox.inside.walls import WORKSPACE_FOLDERS
from trajfs.state import RootKind

# These belong to the sandbox's own namespaces, so CRIU mounts them afresh.
_OWN_FILESYSTEMS = (b"proc", b"devpts", b"mqueue")


class Layout:
    def __init__(self, pid: int) -> None:
        self._process = f"/proc/{pid}"
        self._mounts = procfs.mounts(self._process)

    @property
    def external_mounts(self) -> list[bytes]:
        return sorted({row.point for row in self._mounts if _is_external(row)})

    def state_mounts(self, kind: RootKind) -> set[int]:
        points = [b"/"] if kind == "image" else [f"/{name}".encode() for name in WORKSPACE_FOLDERS]
        return {row.id for row in self._mounts if row.point in points}

    def channel(self) -> int:
        """The inode of the keeper's socket to the daemon."""
        targets = (each.target for each in procfs.descriptors(self._process))
        inodes = {int(target[8:-1]) for target in targets if target.startswith(b"socket:[")}
        if len(inodes) != 1:
            raise NotExactNow("a connection is being forwarded into the sandbox")
        return inodes.pop()


def keeper_files(pid: int) -> dict[bytes, str]:
    """A link to each file that the keeper runs from, by its path. Their mounts are in no namespace now."""
    return {each.path.removesuffix(procfs.DELETED): each.link for each in procfs.mappings(f"/proc/{pid}")}


def file_key(link: str) -> str:
    return f"file[{procfs.mount_id(link):x}:{os.stat(link).st_ino:x}]"


def _is_external(row: MountRow) -> bool:
    return row.point != b"/" and row.kind not in _OWN_FILESYSTEMS
