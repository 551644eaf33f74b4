"""Finds the CRIU program, and gives it a mount namespace of its own that holds little more than the host's programs."""

import contextlib
import os
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from trajcache.errors import Refused
from trajcached.sandbox.criu import procfs
from trajcached.sandbox.criu.spares import Spares
from trajcached.sandbox.inside import linux, walls
from trajcached.sandbox.link import KEEPER_GONE

T = TypeVar("T")

# CRIU remembers what it has learnt about the kernel only if this is a tmpfs.
SCRATCH = "/run"
_KEPT_FOLDERS = ("/dev", "/proc", "/sys", "/usr", "/etc", "/nix", "/opt")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# This script has CRIU wait at the end of its work. It speaks to the daemon through CRIU's two descriptors.
HOOK, REACHED, GO_ON = f"{SCRATCH}/hook", 10, 11
_HOOK_TEXT = f"""#!/bin/sh
case "$CRTOOLS_SCRIPT_ACTION" in post-dump|post-restore) ;; *) exit 0 ;; esac
echo >/proc/$PPID/fd/{REACHED} && read -r _ </proc/$PPID/fd/{GO_ON}
"""


class NotExact(Refused):
    """The processes cannot be copied exactly. The message is the cause alone."""


class NotExactNow(NotExact):
    """The cause is of a kind that often passes within moments."""


@contextlib.contextmanager
def refusing_on_failure() -> Iterator[None]:
    """What fails here costs a copy, and must not cost the step or the branch that wanted one."""
    try:
        yield
    except KEEPER_GONE:
        raise NotExact("the sandbox died") from None
    except OSError as error:
        raise NotExact(walls.describe(error)) from None


def in_own_thread(work: Callable[[], T]) -> T:
    """For work that joins namespaces: the thread ends with it."""
    with ThreadPoolExecutor(1, "criu") as thread:
        return thread.submit(work).result()


def join(pid: int | str, kind: str) -> None:
    with opened(f"/proc/{pid}/ns/{kind}") as namespace:
        linux.join(namespace)


@contextlib.contextmanager
def opened(path: str | bytes, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class Criu:
    """One per daemon. Nothing is looked for or set up until it is first used. Safe in any thread."""

    def __init__(self, program: str) -> None:
        self._name = program
        self._lock = threading.Lock()
        self._mounts: int | None = None
        self.spares = Spares()
        # How every run begins, once it is prepared.
        self.command: list[str] = []

    @property
    def program(self) -> str:
        if os.geteuid():
            raise NotExact("CRIU needs a daemon that runs as root")
        found = shutil.which(self._name) or shutil.which(self._name, path=SYSTEM_PATH)
        if not found:
            raise NotExact(
                f"there is no program {self._name!r}; install CRIU, or name it in the setting `criu`"
            )
        return os.path.realpath(found)

    def prepare(self) -> None:
        """Call it before each use, outside any sandbox's namespaces. Raises NotExact if there is no CRIU."""
        with self._lock:
            if self._mounts is None:
                with refusing_on_failure():
                    self._mounts = in_own_thread(self._make_mounts)

    def enter_mounts(self) -> None:
        """Move the calling thread, which must end with its work, into CRIU's mount namespace."""
        assert self._mounts is not None
        linux.unshare(linux.OWN_DIRECTORIES)
        linux.join(self._mounts)

    def close(self) -> None:
        """Before the sandboxes are closed, which would wait for a spare restore."""
        self.spares.close()
        if self._mounts is not None:
            os.close(self._mounts)

    def _ask(self, *arguments: str) -> bytes:
        command, environment = [self.program, *arguments], {"PATH": SYSTEM_PATH}
        try:
            return subprocess.run(
                command, input=b"", capture_output=True, env=environment, process_group=0
            ).stdout
        except OSError as error:
            raise NotExact(f"{self._name} cannot be started: {error.strerror}") from None

    def _make_mounts(self) -> int:
        """A copy of any other mount would keep it busy, and CRIU reads the whole table each time."""
        program = Path(self.program)
        linux.unshare(linux.NEW_MOUNTS)
        linux.restrict("/", 0)
        for mount in reversed(procfs.mounts("/proc/thread-self")):
            path = Path(os.fsdecode(mount.point))
            if not program.is_relative_to(path) and not any(map(path.is_relative_to, _KEPT_FOLDERS)):
                with contextlib.suppress(OSError):  # it lay beneath another, or is locked
                    linux.detach_mount(mount.point)
        linux.mount("criu", SCRATCH, "tmpfs", options="mode=700")
        with open(os.open(HOOK, os.O_WRONLY | os.O_CREAT, 0o700), "w") as hook:
            hook.write(_HOOK_TEXT)
        # Its first run probes the kernel, which it cannot do in a sandbox's locked network.
        self._ask("check", "--no-default-config", "--feature", "tun")
        # We lock the network ourselves. Before 3.18, CRIU insists on doing so too.
        described = self._ask("--help").partition(b"--network-lock")[2].partition(b"  --")[0]
        self.command = [self.program, *(["--network-lock", "skip"] if b"skip" in described else [])]
        return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)
