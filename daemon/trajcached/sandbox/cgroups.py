"""Caps and freezing through control groups, always beneath the daemon's own."""

import contextlib
import errno
import fcntl
import itertools
import os
import secrets
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from trajcache.errors import Refused
from trajcached.sandbox.inside.processes import read
from trajcached.sandbox.steps import Cap, Caps
from trajfs.mounts.kernel import MountEntry, mount_table

_PREFIX = "trajcache-"
_DAEMON_LEAF = "daemon"
_USUAL_MOUNTS = "/sys/fs/cgroup"
# Version 2's hierarchy. It freezes, even on a host that keeps its controllers under version 1.
_UNIFIED = ""
_NEEDED, _WANTED = ("memory", "pids"), ("cpu", "cpuacct", _UNIFIED)
_MOST_PIDS = 4 << 20
_MOST_BYTES = 1 << 62
_MOST_CPUS = 1 << 16
_CPU_PERIOD_US, _LEAST_CPU_QUOTA_US = 100_000, 1000
# A process that takes longer to freeze is in the kernel, and will freeze before it runs its own code again.
_FREEZE_SECONDS = 10


class Group:
    """One sandbox's control group, given its folder for each controller. Sandboxes take turns in it."""

    def __init__(self, folders: dict[str, Path]) -> None:
        self.folders = folders
        self.can_freeze, self.can_cap_cpus = _UNIFIED in folders, "cpu" in folders
        self.can_cap = "memory" in folders
        self._is_version_2 = folders.get("memory") == folders.get(_UNIFIED)
        self._caps = Caps()
        for folder in set(folders.values()):
            folder.mkdir(exist_ok=True)
        self._counters: dict[Cap, tuple[int, bytes]] = {}
        self.close = weakref.finalize(self, _close_counters, self._counters)
        if not self.can_cap:
            return
        swap = folders["memory"] / ("memory.swap.max" if self._is_version_2 else "memory.swappiness")
        if swap.exists():  # not in a kernel without swap accounting
            swap.write_text("0")
        memory_events = folders["memory"] / ("memory.events" if self._is_version_2 else "memory.oom_control")
        self._counters["memory"] = os.open(memory_events, os.O_RDONLY), b"oom_kill"
        self._counters["processes"] = os.open(folders["pids"] / "pids.events", os.O_RDONLY), b"max"

    def open_entrances(self) -> list[int]:
        """What a new process needs in order to join: the folder for clone3 if it can freeze, then `tasks` files."""
        unified = self.folders.get(_UNIFIED)
        first = [os.open(unified, os.O_DIRECTORY)] if unified else []
        others = (folder for folder in set(self.folders.values()) if folder != unified)
        return first + [os.open(folder / "tasks", os.O_WRONLY) for folder in others]

    def open_member_lists(self) -> list[int]:
        """The files to which a process with one thread writes 0 in order to join."""
        unified = self.folders.get(_UNIFIED)
        lists = (
            each / ("cgroup.procs" if each == unified else "tasks") for each in set(self.folders.values())
        )
        return [os.open(path, os.O_WRONLY) for path in lists]

    @property
    def freezer(self) -> Path:
        return self.folders[_UNIFIED]

    def cap(self, caps: Caps, is_in_use: bool) -> bool:
        """Caps below what a sandbox in use holds are Refused. False if an unused one cannot fit in the memory."""
        if is_in_use:
            self._check_room(caps)
        if caps.memory_bytes != self._caps.memory_bytes and not self._cap_memory(caps.memory_bytes):
            if is_in_use:
                raise Refused(
                    f"the sandbox already uses more memory than the cap of {caps.memory_bytes} bytes"
                )
            return False
        if (most := caps.processes) != self._caps.processes:
            with_keeper = "max" if most is None or most >= _MOST_PIDS else str(most + 1)
            (self.folders["pids"] / "pids.max").write_text(with_keeper)
        if caps.cpus != self._caps.cpus and self.can_cap_cpus:
            self._cap_cpus(caps.cpus)
        self._caps = caps
        return True

    def reset(self) -> None:
        """Ready the group for its next sandbox."""
        self.cap(Caps(), is_in_use=False)

    def breaches(self) -> dict[Cap, int]:
        """How often the kernel has killed a process for memory, and refused a fork."""
        counters = self._counters.copy()
        try:
            return {cap: _value(os.pread(file, 4096, 0), key) for cap, (file, key) in counters.items()}
        except OSError:  # the daemon is shutting down
            return {}

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        folder = self.folders[_UNIFIED]
        (folder / "cgroup.freeze").write_text("1")
        try:
            # The kernel announces changes at most every 10 ms, and freezing takes far less.
            started = time.monotonic()
            while not _field(f"{folder}/cgroup.events", b"frozen"):
                if (waited := time.monotonic() - started) > _FREEZE_SECONDS:
                    break
                time.sleep(waited / 4)
            yield
        finally:
            with contextlib.suppress(OSError):  # the daemon is shutting down
                (folder / "cgroup.freeze").write_text("0")

    def _check_room(self, caps: Caps) -> None:
        statistics = f"{self.folders['memory']}/memory.stat"
        used = _field(statistics, b"anon" if self._is_version_2 else b"rss") + _field(statistics, b"shmem")
        if caps.memory_bytes is not None and used > caps.memory_bytes:
            raise Refused(
                f"the sandbox already uses {used} bytes of memory, above the cap of {caps.memory_bytes}"
            )
        count = int((self.folders["pids"] / "pids.current").read_text()) - 1
        if caps.processes is not None and count >= caps.processes:
            raise Refused(
                f"the sandbox already has {count} processes, which fill the cap of {caps.processes}"
            )

    def _cap_memory(self, size: int | None) -> bool:
        name, no_cap = ("memory.max", "max") if self._is_version_2 else ("memory.limit_in_bytes", "-1")
        try:
            (self.folders["memory"] / name).write_text(
                no_cap if size is None else str(min(size, _MOST_BYTES))
            )
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    def _cap_cpus(self, cpus: float | None) -> None:
        quota = cpus and max(round(min(cpus, _MOST_CPUS) * _CPU_PERIOD_US), _LEAST_CPU_QUOTA_US)
        if self._is_version_2:
            (self.folders["cpu"] / "cpu.max").write_text(f"{quota or 'max'} {_CPU_PERIOD_US}")
            return
        setting = self.folders["cpu"] / "cpu.cfs_quota_us"
        try:
            setting.write_text(str(quota or -1))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            setting.write_text("-1")  # the daemon's own quota is lower still


class Groups:
    """One daemon's groups. Its folders stay locked while it lives, so any later daemon can tell leftovers.

    They are reached through open descriptors, which outlast the mounts that they were opened on.
    """

    def __init__(self, parents: dict[str, Path]) -> None:
        # Of the hierarchy that caps, if there is one.
        self.version = (
            None if "memory" not in parents else 2 if parents["memory"] == parents.get(_UNIFIED) else 1
        )
        self._name = _PREFIX + secrets.token_hex(6)
        self._numbers = itertools.count()
        self._descriptors: list[int] = []
        self._made: weakref.WeakSet[Group] = weakref.WeakSet()
        self._folders: dict[str, Path] = {}
        for parent in dict.fromkeys(parents.values()):
            controllers = [controller for controller in parents if parents[controller] == parent]
            try:
                self._folders |= dict.fromkeys(controllers, self._take_over(parent))
            except OSError:
                if set(controllers) & set(_NEEDED) or not self.version:
                    self.close()
                    raise
        if self.version == 2 and "cpu" not in _share_controllers(self._folders[_UNIFIED]):
            self._folders.pop("cpu", None)

    @classmethod
    def if_writable(cls) -> "Groups | None":
        own = own_groups(os.fsdecode(read("/proc/self/cgroup")), mount_table())
        with contextlib.suppress(OSError):
            if all(controller in own for controller in _NEEDED):
                return cls({name: own[name] for name in (*_NEEDED, *_WANTED) if name in own})
            if _UNIFIED in own and (parent := _make_room(own[_UNIFIED])):
                return cls(dict.fromkeys((*_NEEDED, *_WANTED), parent))
        # A group that the daemon shares, such as a login's, can still have children that freeze.
        with contextlib.suppress(OSError):
            if _UNIFIED in own:
                return cls({_UNIFIED: own[_UNIFIED]})
        return None

    def new(self) -> Group:
        name = str(next(self._numbers))
        group = Group({controller: folder / name for controller, folder in self._folders.items()})
        self._made.add(group)
        return group

    def close(self) -> None:
        for group in self._made:
            group.close()
        for folder in set(self._folders.values()):
            _remove(folder)
        self._folders = {}
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _take_over(self, parent: Path) -> Path:
        descriptor = _lock(parent, fcntl.LOCK_EX)  # so that nobody sweeps the folder before it is locked
        self._descriptors.append(descriptor)
        try:
            for other in parent.glob(_PREFIX + "*"):
                with contextlib.suppress(OSError):
                    os.close(_lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    _remove(other)
            folder = Path(f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}", self._name)
            folder.mkdir()
            self._descriptors.append(_lock(folder, fcntl.LOCK_EX))
            return folder
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def own_groups(memberships: str, mounts: list[MountEntry]) -> dict[str, Path]:
    """This process's folder for each version 1 controller, and under "" its version 2 folder.

    A hierarchy may also be mounted in passing, as by a container tool, so the usual place wins, and else the first.
    """
    paths = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    folders: dict[str, Path] = {}
    for root, mount_point, kind, _, options in mounts:
        for controller in {"cgroup": options, "cgroup2": [_UNIFIED]}.get(kind, []):
            wins = controller not in folders or mount_point.is_relative_to(_USUAL_MOUNTS)
            if wins and controller in paths and paths[controller].is_relative_to(root):
                folders[controller] = mount_point / paths[controller].relative_to(root)
    return folders


def _close_counters(counters: dict[Cap, tuple[int, bytes]]) -> None:
    while counters:
        os.close(counters.popitem()[1][0])


def _field(path: str, key: bytes) -> int:
    """Zero if the group has gone, as when the daemon is shutting down."""
    return _value(read(path), key)


def _value(text: bytes, key: bytes) -> int:
    words = text.split()
    return int(words[words.index(key) + 1]) if key in words else 0


def _make_room(own: Path) -> Path | None:
    """Version 2 lets only a group without processes have capped children, so the daemon moves to a leaf."""
    if not set(_NEEDED) <= set((own / "cgroup.controllers").read_text().split()):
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


def _share_controllers(folder: Path) -> list[str]:
    control = folder / "cgroup.subtree_control"
    control.write_text(" ".join(f"+{name}" for name in _NEEDED))
    with contextlib.suppress(OSError):  # older systemd does not delegate it to users
        control.write_text("+cpu")
    return control.read_text().split()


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
