"""Memory and process caps through control groups, always beneath the daemon's own."""

import contextlib
import fcntl
import itertools
import os
import secrets
from pathlib import Path

from trajcache.actions import Limits
from trajcache.history import Ending

_PREFIX = "trajcache-"
_DAEMON_LEAF = "daemon"
_CONTROLLERS = ("memory", "pids")
_MOST_PIDS = 4 << 20
_MOST_BYTES = 1 << 62
_ROOM_FOR_A_KEEPER = 256 << 20


class Group:
    """One sandbox's control group. Making one is slow, so sandboxes take turns in it."""

    def __init__(self, memory: Path, pids: Path) -> None:
        self._memory, self._pids = memory, pids
        self.unified = (memory.parent / "cgroup.controllers").exists()
        self._tight = False
        self._caps: dict[Path, str] = {}
        for folder in {memory, pids}:
            folder.mkdir(exist_ok=True)
        swap = memory / ("memory.swap.max" if self.unified else "memory.swappiness")
        if swap.exists():  # not in a kernel without swap accounting
            swap.write_text("0")
        self._counters: dict[Ending, tuple[str, bytes]] = {
            "memory": (
                str(memory / ("memory.events" if self.unified else "memory.oom_control")),
                b"oom_kill",
            ),
            "processes": (str(pids / "pids.events"), b"max"),
        }
        self._seen = dict.fromkeys(self._counters, 0)

    def open_entrances(self) -> list[int]:
        """What a new process needs in order to join: the folder for clone3, or each `tasks` file."""
        if self.unified:
            return [os.open(self._memory, os.O_DIRECTORY)]
        return [os.open(folder / "tasks", os.O_WRONLY) for folder in (self._memory, self._pids)]

    def cap(self, limits: Limits) -> None:
        """Raises OSError if the group already holds more memory than it can give up."""
        memory, processes = limits.memory_bytes, limits.processes
        self._tight = memory is not None and memory < _ROOM_FOR_A_KEEPER
        name, no_cap = ("memory.max", "max") if self.unified else ("memory.limit_in_bytes", "-1")
        self._set(self._memory / name, no_cap if memory is None else str(min(memory, _MOST_BYTES)))
        with_keeper = "max" if processes is None or processes >= _MOST_PIDS else str(processes + 1)
        self._set(self._pids / "pids.max", with_keeper)

    def reset(self) -> None:
        """Ready the group for its next sandbox."""
        self.breach()
        if self._tight:
            self.cap(Limits())

    def breach(self) -> Ending | None:
        """The cap that something ran into since the last call."""
        found = None
        for ending, (path, key) in self._counters.items():
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                return None  # the daemon is shutting down
            try:
                words = os.read(descriptor, 4096).split()
            finally:
                os.close(descriptor)
            count = int(words[words.index(key) + 1])
            if count != self._seen[ending]:
                self._seen[ending], found = count, found or ending
        return found

    def _set(self, path: Path, value: str) -> None:
        if self._caps.get(path) != value:
            path.write_text(value)
            self._caps[path] = value


class Groups:
    """One daemon's groups. Its folders stay locked while it lives, so any later daemon can tell leftovers."""

    def __init__(self, parents: dict[str, Path]) -> None:
        name = _PREFIX + secrets.token_hex(6)
        self._folders = {controller: parent / name for controller, parent in parents.items()}
        self._numbers = itertools.count()
        self._locks: list[int] = []
        try:
            for folder in set(self._folders.values()):
                self._take_over(folder)
        except OSError:
            self.close()
            raise

    @classmethod
    def if_writable(cls) -> "Groups | None":
        own = own_groups(Path("/proc/self/cgroup").read_text(), Path("/proc/self/mountinfo").read_text())
        try:
            if all(controller in own for controller in _CONTROLLERS):
                return cls({controller: own[controller] for controller in _CONTROLLERS})
            if "" in own and (parent := _make_room(own[""])):
                return cls(dict.fromkeys(_CONTROLLERS, parent))
        except OSError:
            pass
        return None

    def new(self) -> Group:
        name = str(next(self._numbers))
        return Group(self._folders["memory"] / name, self._folders["pids"] / name)

    def close(self) -> None:
        for folder in self._folders.values():
            _remove(folder)
        while self._locks:
            os.close(self._locks.pop())

    def _take_over(self, folder: Path) -> None:
        parent = _lock(folder.parent, fcntl.LOCK_EX)  # so that nobody sweeps the folder before it is locked
        try:
            for other in folder.parent.glob(_PREFIX + "*"):
                with contextlib.suppress(OSError):
                    os.close(_lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    _remove(other)
            folder.mkdir()
            self._locks.append(_lock(folder, fcntl.LOCK_EX))
        finally:
            os.close(parent)
        if (folder / "cgroup.subtree_control").exists():
            _share_controllers(folder)


def own_groups(memberships: str, mountinfo: str) -> dict[str, Path]:
    """This process's folder for each version 1 controller, and under "" its version 2 folder."""
    paths = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    folders = {}
    for line in mountinfo.splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        for controller in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if controller in paths and paths[controller].is_relative_to(root):
                folders[controller] = mount_point / paths[controller].relative_to(root)
    return folders


def _make_room(own: Path) -> Path | None:
    """Version 2 lets only a group without processes have capped children, so the daemon moves to a leaf."""
    if not set(_CONTROLLERS) <= set((own / "cgroup.controllers").read_text().split()):
        return None
    if own.name == _DAEMON_LEAF:
        return own.parent
    if (own / "cgroup.type").exists():  # the root group has no such file, and is exempt
        members = (own / "cgroup.procs").read_text().split()
        if not all(map(_is_ours, members)):
            return None
        (own / _DAEMON_LEAF).mkdir(exist_ok=True)
        for pid in members:
            (own / _DAEMON_LEAF / "cgroup.procs").write_text(pid)
    _share_controllers(own)
    return own


def _is_ours(pid: str) -> bool:
    while pid not in ("0", str(os.getpid())):
        pid = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
    return pid != "0"


def _share_controllers(folder: Path) -> None:
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in _CONTROLLERS))


def _lock(folder: Path, how: int) -> int:
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path) -> None:
    for group, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):  # still in use: the next daemon sweeps it
            os.rmdir(group)
