"""Builds /proc, /sys and /dev as a container has them. They wait in a folder until the sandbox has a root."""

import contextlib
import os

from . import linux, processes, volatile

FOLDERS = ("/dev", "/sys", "/proc")
INERT = linux.NO_SETUID | linux.NO_DEVICES | linux.NO_EXEC
# Places in the zygote's own root, which no sandbox keeps.
BUILT, EMPTY, PROCESS_ONE, VOLATILE = WORKING_FOLDERS = ("/built", "/empty", "/process-one", "/volatile")

_MASKED = (
    *(f"/proc/{name}" for name in ("acpi", "asound", "interrupts", "kcore", "keys", "latency_stats")),
    *(f"/proc/{name}" for name in ("sched_debug", "scsi", "timer_list", "timer_stats")),
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
)
_READ_ONLY = tuple(f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger"))
_MODES = {"/dev/pts": 0o755, "/dev/pts/ptmx": 0o666, "/dev/mqueue": 0o1777}
# What runtimes read in order to size their thread pools and heaps.
_SYSTEM_FACTS = ("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage")
# Java ignores its caps unless it finds all of these.
_SHOWN_CONTROLLERS = {"memory", "pids", "cpu", "cpuacct", "cpuset"}


class KernelFolders:
    """Made once, in the zygote."""

    def __init__(self, rootless: bool, cgroup_version: int | None, environment: bytes) -> None:
        self._terminals = "newinstance,ptmxmode=0666,mode=0620" + ("" if rootless else ",gid=5")
        self._cgroup_version = cgroup_version
        memberships = (
            line.split(":")[1] for line in processes.read("/proc/self/cgroup").decode().splitlines()
        )
        self._hierarchies = [names for names in memberships if _SHOWN_CONTROLLERS & set(names.split(","))]
        for folder in FOLDERS:
            os.mkdir(BUILT + folder)
        _imitate_process_one(environment)
        for folder in (EMPTY, PROCESS_ONE):
            linux.restrict(folder, linux.READ_ONLY)

    def build(self) -> None:
        """In a keeper that has its namespaces."""
        self._build_dev()
        self._build_sys()
        _build_proc()
        for path in _MASKED:
            if os.path.exists(BUILT + path):
                _bind(EMPTY if os.path.isdir(BUILT + path) else "/dev/null", BUILT + path)

    def _build_dev(self) -> None:
        linux.mount("shm", VOLATILE, "tmpfs", INERT, "size=1g")
        for folder in ("etc", "shm", "dev", *(f"dev/{name}" for name in volatile.DEVICE_FOLDERS)):
            os.mkdir(f"{VOLATILE}/{folder}")
        os.chmod(f"{VOLATILE}/shm", volatile.FOLDERS[b"/dev/shm"])
        for path, text in volatile.ETC_FILES.items():
            write_file(VOLATILE + path.decode(), text)
        for path, target in volatile.DEVICE_LINKS.items():
            os.symlink(target, VOLATILE.encode() + path)
        _bind(f"{VOLATILE}/dev", f"{BUILT}/dev")
        for name in volatile.DEVICES:
            write_file(f"{BUILT}/dev/{name}", b"")
            _bind(f"/dev/{name}", f"{BUILT}/dev/{name}")
        _bind(f"{VOLATILE}/shm", f"{BUILT}/dev/shm")
        linux.mount("devpts", f"{BUILT}/dev/pts", "devpts", linux.NO_SETUID | linux.NO_EXEC, self._terminals)
        linux.mount("mqueue", f"{BUILT}/dev/mqueue", "mqueue", INERT)

    def _build_sys(self) -> None:
        top, groups = f"{BUILT}/sys", f"{BUILT}/sys/fs/cgroup"
        try:
            linux.mount("sysfs", top, "sysfs", INERT | linux.READ_ONLY)
        except PermissionError:  # the daemon is in a container that hides parts of /sys from it
            linux.mount("sysfs", top, "tmpfs", INERT, "mode=755")
            os.makedirs(groups)
            for path in filter(os.path.isdir, _SYSTEM_FACTS):
                os.makedirs(BUILT + path)
                _bind(path, BUILT + path)
        if self._cgroup_version == 2:
            linux.mount("cgroup", groups, "cgroup2", INERT)
        elif self._cgroup_version == 1:
            linux.mount("tmpfs", groups, "tmpfs", INERT, "mode=755")
            for names in self._hierarchies:
                os.mkdir(f"{groups}/{names}")
                linux.mount("cgroup", f"{groups}/{names}", "cgroup", INERT, names)
                for name in set(names.split(",")) - {names}:
                    os.symlink(names, f"{groups}/{name}")
        linux.restrict(top, linux.READ_ONLY)


def has_changed_modes() -> bool:
    """In a keeper. These are all that a step can change in the kernel's folders, besides the volatile files."""
    found = {path: os.stat(path) for path in _MODES}
    return any((each.st_mode & 0o7777, each.st_uid) != (_MODES[path], 0) for path, each in found.items())


def _build_proc() -> None:
    linux.mount("proc", f"{BUILT}/proc", "proc", INERT)
    for path in filter(os.path.exists, _READ_ONLY):
        _bind(BUILT + path, BUILT + path)
        linux.restrict(BUILT + path, linux.READ_ONLY)
    if os.path.exists(processes.PID_COUNTER):
        # Writing it takes a capability that only the keeper has.
        _bind(BUILT + processes.PID_COUNTER, BUILT + processes.PID_COUNTER)
        linux.restrict(BUILT + processes.PID_COUNTER, 0, linux.READ_ONLY)
    [threads] = linux.clone_mounts([f"{BUILT}/proc/1/task"])
    _bind(PROCESS_ONE, f"{BUILT}/proc/1")
    linux.attach(threads, f"{BUILT}/proc/1/task")
    os.close(threads)


def _imitate_process_one(environment: bytes) -> None:
    """The keeper is closed to steps. Programs expect to read these parts of process 1, so they get stand-ins."""
    links = {name: f"task/1/{name}" for name in os.listdir("/proc/thread-self")}
    links |= {"root": "/", "cwd": "/", "exe": "/bin/sh", "ns": "../self/ns"}
    links |= {f"fd/{number}": "/dev/null" for number in range(3)}
    for folder in ("task", "fd"):
        os.mkdir(f"{PROCESS_ONE}/{folder}")
    write_file(f"{PROCESS_ONE}/environ", environment)
    os.chmod(f"{PROCESS_ONE}/environ", 0o400)
    for name, target in links.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(target, f"{PROCESS_ONE}/{name}")


def _bind(source: str, target: str) -> None:
    linux.mount(source, target, flags=linux.BIND)


def write_file(path: str, data: bytes) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(data)
