"""Builds the view of the host with bubblewrap, and starts the processes that make sandboxes from it."""

import contextlib
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trajcache.errors import Refused
from trajcached.sandbox import envelope, seccomp
from trajcached.sandbox.cgroups import Group
from trajcached.sandbox.host import PROGRAM_FOLDERS, HostView
from trajcached.sandbox.inside import kernel_folders, linux, volatile, wire
from trajcached.sandbox.inside.launcher import CODE, PYTHON, python_command
from trajcached.sandbox.inside.walls import STAGE, WORKSPACE_FOLDERS

_PACKAGE = Path(__file__).parent
_REMEDY = (
    "it needs Linux 5.12, and either root with CAP_SYS_ADMIN or user namespaces "
    "(on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)"
)


def is_rootless() -> bool:
    return os.geteuid() != 0


class Factory:
    """Everything it made ends when it is closed, or when the daemon dies and its sockets close."""

    def __init__(self, view: HostView, log_path: Path, cgroup_version: int | None) -> None:
        self.view = view
        self._rootless = is_rootless()
        self._lock = threading.Lock()
        inherited_filters, last_filter = seccomp.filters()
        with log_path.open("w+b") as log:
            try:
                self._start(log)
                wire.send(
                    self._zygote,
                    {
                        "rootless": self._rootless,
                        "cgroup_version": cgroup_version,
                        "environment": b"".join(
                            b"%s=%s\0" % pair for pair in envelope.DOCKER_VARIABLES.items()
                        ),
                        "umask": envelope.UMASK,
                        "resource_limits": envelope.RESOURCE_LIMITS,
                        "etc_files": envelope.ETC_FILES,
                        "inherited_filters": inherited_filters,
                        "last_filter": last_filter,
                    },
                )
                wire.receive(self._zygote)
            except (EOFError, OSError) as error:
                if hasattr(self, "_process"):
                    self.close()
                cause = (log_path.read_text(errors="replace").splitlines() or [str(error)])[-1]
                raise Refused(f"bubblewrap cannot make a sandbox here ({cause}): {_REMEDY}") from None

    def order_keeper(self, group: Group | None) -> socket.socket:
        """Returns at once. The keeper speaks on the socket when it is ready."""
        ours, theirs = socket.socketpair()
        entrances = group.open_entrances() if group else []
        # If the zygote is dead, the socket reads as closed, just as for a keeper that died later.
        with theirs, contextlib.suppress(ConnectionError):
            try:
                wire.send(self._zygote, bool(group and group.can_freeze), [theirs.fileno(), *entrances])
            finally:
                wire.close_all(entrances)
        return ours

    def detach(self, folders: list[str]) -> list[int]:
        """Mounts of the folders that belong to no namespace yet, for a keeper to attach."""
        if not self._rootless:
            return linux.clone_mounts(folders)
        with self._lock:
            wire.send(self._launcher, folders)
            failure, mounts = wire.receive(self._launcher)
        if failure:
            raise OSError(*failure)
        return mounts

    def is_alive(self) -> bool:
        events = select.poll()
        events.register(self._zygote, select.POLLIN)  # it has nothing more to say, so any event is a hang-up
        events.register(self._launcher, 0)
        return not events.poll(0)

    def close(self) -> None:
        self._zygote.close()
        self._launcher.close()
        self._process.wait()

    def _start(self, log: IO[bytes]) -> None:
        with _namespaces(self.view, self._rootless, log) as namespaces:
            self._zygote, zygote_end = socket.socketpair()
            self._launcher, launcher_end = socket.socketpair()
            with zygote_end, launcher_end:
                passed = [zygote_end.fileno(), launcher_end.fileno(), *namespaces]
                self._process = subprocess.Popen(
                    python_command(str(_PACKAGE), "launcher", passed),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    pass_fds=passed,
                    cwd="/",
                    env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                    start_new_session=True,
                )


@contextlib.contextmanager
def _namespaces(view: HostView, rootless: bool, log: IO[bytes]) -> Iterator[list[int]]:
    """Bubblewrap's mount namespace, then its user namespace if it needed one.

    The zygote joins them from outside, because bubblewrap's own children can never run `sudo` or `su`.
    """
    program = shutil.which("bwrap")
    if program is None:
        raise Refused("bubblewrap is missing: install it (apt install bubblewrap)")
    identity = ["--unshare-user", "--uid", "0", "--gid", "0"] if rootless else []
    with subprocess.Popen(
        [program, *identity, *_zygote_layout(), *_stage_layout(view), "/bin/sh", "-c", "echo $$; read _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        env={},
    ) as builder:
        assert builder.stdout
        pid = builder.stdout.readline().strip().decode()
        if not pid:
            raise EOFError("it ended without a word")
        kinds = ("mnt", "user") if rootless else ("mnt",)
        namespaces = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]
    try:
        yield namespaces
    finally:
        wire.close_all(namespaces)


def _zygote_layout() -> list[str]:
    """What Python needs in order to start, read-only so that /proc/self/exe leads to nothing writable.

    Then the parts of the kernel's folders. Only where /proc and /sys are in view may a user namespace mount its own.
    """
    needed = [f"/{name}" for name in PROGRAM_FOLDERS]
    needed += ["/etc/ld.so.cache", sys.base_prefix, sys.base_exec_prefix, PYTHON]
    arguments = [word for path in dict.fromkeys(needed) for word in ("--ro-bind-try", path, path)]
    arguments += ["--ro-bind", str(_PACKAGE / "inside"), f"{CODE}/inside", "--proc", "/proc"]
    arguments += ["--ro-bind-try", "/sys", "/sys"]
    arguments += [
        word for folder in ("/dev", *kernel_folders.WORKING_FOLDERS) for word in ("--tmpfs", folder)
    ]
    return arguments + [word for name in volatile.DEVICES for word in ("--dev-bind", *[f"/dev/{name}"] * 2)]


def _stage_layout(view: HostView) -> list[str]:
    """The root of every workspace."""
    empty = ("proc", "sys", "etc", "run", "var", "dev", *WORKSPACE_FOLDERS)
    links = view.links | {"/var/tmp": "../tmp", "/etc/mtab": "../proc/self/mounts"}
    links |= {"/etc/localtime": "/usr/share/zoneinfo/Etc/UTC"}
    folders = {STAGE + str(parent) for path in view.shown for parent in Path(path).parents}
    steps: list[tuple[str, ...]] = [("--tmpfs", STAGE)]
    steps += [("--dir", folder) for folder in sorted(folders | {f"{STAGE}/{name}" for name in empty})]
    steps += [("--ro-bind", real, STAGE + path) for path, (real, _) in view.shown.items()]
    steps += [("--tmpfs", STAGE + path) for path in view.hidden]
    steps += [("--symlink", target, STAGE + path) for path, target in links.items()]
    return [word for step in steps for word in step]
