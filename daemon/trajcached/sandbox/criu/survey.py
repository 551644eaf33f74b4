"""Looks through a sandbox's processes for what CRIU would copy wrongly, or refuse without saying why."""

import contextlib
import os
import stat

from trajcached.sandbox.criu import procfs
from trajcached.sandbox.criu.image import FilesInUse
from trajcached.sandbox.criu.procfs import DELETED, Descriptor, field
from trajcached.sandbox.criu.program import NotExact, NotExactNow, opened
from trajcached.sandbox.inside.processes import read
from trajfs.trees import show

_SQLITE_HEADER = b"SQLite format 3\0"


class Survey:
    """The sandbox is frozen. Raises NotExact at the first obstacle."""

    def __init__(self, pid: int, state_mounts: set[int]) -> None:
        self.sockets: set[int] = set()
        # Whether a process uses a file under a name that has been removed. It may have another.
        self.has_lost_names = False
        self.has_watches = False
        self._state_mounts = state_mounts
        self._paths: set[bytes] = set()
        self._mapped: set[bytes] = set()
        self._shared: set[bytes] = set()
        self._written: set[bytes] = set()
        self._inodes: dict[bytes, int] = {}
        for process in _processes(pid):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                self._look_at(process)

    def files(self, private: frozenset[bytes]) -> FilesInUse:
        shared = self._shared | (self._mapped & self._written)
        return FilesInUse(frozenset(shared), self._inodes, private & (self._paths | self._mapped))

    def _look_at(self, process: str) -> None:
        _check_threads(process)
        mappings = procfs.mappings(process)
        for mapping in mappings:
            if mapping.path.endswith(DELETED):
                self.has_lost_names = True
            elif procfs.mount_id(mapping.link) in self._state_mounts:
                self._mapped.add(mapping.path[1:])
                if mapping.is_shared:
                    self._shared.add(mapping.path[1:])
        for descriptor in procfs.descriptors(process):
            path = descriptor.target
            self.has_lost_names |= path.endswith(DELETED)
            self.has_watches |= path == b"anon_inode:inotify"
            if path.startswith(b"socket:["):
                self.sockets.add(int(path[8:-1]))
            elif b"POSIX" in descriptor.details and _is_among(descriptor.link, mappings):
                raise NotExact(
                    f"{_name(process)} holds a lock on {show(path)}, which it also maps, and CRIU would lose the "
                    "lock (SQLite does this in WAL mode)"
                )
            elif int(field(descriptor.details, b"mnt_id")) in self._state_mounts:
                self._look_at_state_file(process, descriptor)
            elif path.startswith(b"/dev/shm/") and _is_database(descriptor):
                raise NotExact(
                    f"{_name(process)} has the SQLite database {show(path)} open, whose inode would change"
                )

    def _look_at_state_file(self, process: str, descriptor: Descriptor) -> None:
        path, found = descriptor.target, os.stat(descriptor.link)
        if stat.S_ISDIR(found.st_mode) and int(field(descriptor.details, b"pos")):
            raise NotExactNow(
                f"{_name(process)} is listing {show(path)}, and a copy may list it in another order"
            )
        if path.endswith(DELETED) and not found.st_nlink:
            return
        self._paths.add(path[1:])
        if _flags(descriptor) & os.O_ACCMODE != os.O_RDONLY:
            self._written.add(path[1:])
        if _is_database(descriptor):
            self._inodes[path[1:]] = found.st_ino


def _check_threads(process: str) -> None:
    for thread in os.listdir(f"{process}/task"):
        status = read(f"{process}/task/{thread}/status")
        if int(field(status, b"TracerPid") or 0):
            raise NotExact(f"{_name(process)} is being traced, as by a debugger or strace")
        # Mostly it has called vfork, and waits for a child that is frozen. CRIU would wait for it in vain.
        if field(status, b"State").startswith(b"D"):
            raise NotExactNow(f"{_name(process)} is waiting in the kernel, where it cannot be stopped")


def _processes(pid: int) -> list[str]:
    """In the sandbox's own /proc, so that messages give the numbers that its steps see. Without the keeper."""
    proc = f"/proc/{pid}/root/proc"
    return [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit() and name != "1"]


def _name(process: str) -> str:
    return (
        f"process {process.rpartition('/')[2]} ({read(f'{process}/comm').decode(errors='replace').strip()})"
    )


def _flags(descriptor: Descriptor) -> int:
    return int(field(descriptor.details, b"flags"), 8)


def _is_among(link: str, mappings: list[procfs.Mapping]) -> bool:
    file = os.stat(link)
    return any(os.path.samestat(file, os.stat(mapping.link)) for mapping in mappings)


def _is_database(descriptor: Descriptor) -> bool:
    """SQLite stops writing to a database whose inode number has changed. One that it has just made is empty."""
    found, flags = os.stat(descriptor.link), _flags(descriptor)
    if not stat.S_ISREG(found.st_mode) or not found.st_nlink or flags & os.O_ACCMODE != os.O_RDWR:
        return False
    if flags & os.O_NOFOLLOW and not found.st_size:
        return True
    if b"LEASE" in descriptor.details:  # opening the file would break it
        return False
    with opened(descriptor.link) as file:
        return os.read(file, len(_SQLITE_HEADER)) == _SQLITE_HEADER
