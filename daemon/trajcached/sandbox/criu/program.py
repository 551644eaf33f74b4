"""Runs the CRIU program, in a mount namespace of its own that holds little more than the host's programs."""

import contextlib
import fcntl
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from trajcache.errors import Refused
from trajcached.sandbox.criu import procfs
from trajcached.sandbox.inside import linux, walls, wire
from trajcached.sandbox.link import KEEPER_GONE

T = TypeVar("T")

# CRIU remembers what it has learnt about the kernel only if this is a tmpfs.
SCRATCH = "/run"
_KEPT_FOLDERS = ("/dev", "/proc", "/sys", "/usr", "/etc", "/nix", "/opt")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The shell can name only the descriptors below ten.
_FIRST_ENTRANCE, _REACHED, _GO_ON, _FIRST_PASSED = 3, 10, 11, 12
_HOOK = f"""#!/bin/sh
[ "$CRTOOLS_SCRIPT_ACTION" = "$PAUSE_AT" ] || exit 0
echo >/proc/$PPID/fd/{_REACHED} && read -r _ </proc/$PPID/fd/{_GO_ON}
"""
_COMMON_OPTIONS = ("--no-default-config", "--manage-cgroups=ignore", "--tcp-established", "--file-locks")
_ERROR = re.compile(r"Error \([^)]*\): (.*)")
_HARMLESS_ERROR = re.compile("Can't setup RLIMIT_NOFILE for self|Dumping FAILED|Restoring FAILED")
_UNACCEPTED = "In-flight connection"
_EXPLANATIONS = {
    "Can't get rlimit": "a process runs as another user, and the daemon lacks CAP_SYS_RESOURCE",
    _UNACCEPTED: "a connection has not been accepted yet",
    "ctty inheritance detected": "a job in a terminal has /dev/tty open, as `less` and `ssh` do",
    "Unexpected rt vDSO area bounds": "this CRIU is too old for this kernel",
}


class NotExact(Refused):
    """The processes cannot be copied exactly. The message is the cause alone."""


class NotExactNow(NotExact):
    """The cause is of a kind that often passes within moments."""


class Pause(NamedTuple):
    """CRIU waits at this one of its actions while `work` runs, and gives up if that raises.

    `meanwhile` runs first, while CRIU is on its way there.
    """

    action: str
    work: Callable[[], None]
    meanwhile: Callable[[], object] = lambda: None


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


def join(pid: int, kind: str) -> None:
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

    @property
    def program(self) -> str:
        if os.geteuid():
            raise NotExact("CRIU needs a daemon that runs as root")
        found = shutil.which(self._name) or shutil.which(self._name, path=_SYSTEM_PATH)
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
        """Move the calling thread, which must be one of `in_own_thread`, into CRIU's mount namespace."""
        assert self._mounts is not None
        linux.unshare(linux.OWN_DIRECTORIES)
        linux.join(self._mounts)

    def run(
        self,
        arguments: Callable[[Callable[[int], int]], Sequence[str | bytes]],
        pause: Pause | None = None,
        cgroup_entrances: Sequence[int] = (),
        enter: Callable[[], None] | None = None,
    ) -> str:
        """Gives CRIU's warnings. `arguments` is handed a function that passes a descriptor on and numbers it.

        `enter` runs in a thread of its own, from which CRIU is then started. A pause's work runs in the caller's.
        """
        passed: list[int] = []

        def pass_on(descriptor: int) -> int:
            passed.append(descriptor)
            return _FIRST_PASSED + len(passed) - 1

        words = [self.program, *arguments(pass_on), *_COMMON_OPTIONS, *self._no_network_lock]
        if pause:
            words += ["--action-script", f"{SCRATCH}/hook"]
        entrances = dict(enumerate(cgroup_entrances, _FIRST_ENTRANCE))
        if entrances:
            joining = "".join(f"echo 0 >&{number} && " for number in entrances)
            words = ["/bin/sh", "-c", f'{joining}exec "$@"', "sh", *words]
        status, log = self._run(words, entrances | dict(enumerate(passed, _FIRST_PASSED)), pause, enter)
        if status:
            raise (NotExactNow if _UNACCEPTED in log else NotExact)(_cause(log, status))
        return log

    def close(self) -> None:
        if self._mounts is not None:
            os.close(self._mounts)

    @cached_property
    def _no_network_lock(self) -> list[str]:
        """We lock the network ourselves. Before 3.18, CRIU insists on doing so too."""
        _, usage = self._run([self.program, "--help"], {}, None)
        described = usage.partition("--network-lock")[2].partition("  --")[0]
        return ["--network-lock", "skip"] if "skip" in described else []

    def _run(
        self,
        words: Sequence[str | bytes],
        passed: dict[int, int],
        pause: Pause | None,
        enter: Callable[[], None] | None = None,
    ) -> tuple[int, str]:
        environment = {b"PATH": _SYSTEM_PATH.encode(), b"PAUSE_AT": pause.action.encode() if pause else b""}
        (reached, reaching), (going_on, go_on) = os.pipe(), os.pipe()
        with (
            open(linux.memory_file(), "rb") as log,
            open(reached, "rb", 0) as news,
            open(go_on, "wb", 0) as answer,
        ):
            try:
                with opened(os.devnull) as null:
                    streams = {
                        0: null,
                        1: log.fileno(),
                        2: log.fileno(),
                        _REACHED: reaching,
                        _GO_ON: going_on,
                    }
                    spawn = partial(
                        _spawn, list(map(os.fsencode, words)), environment, streams | passed, enter
                    )
                    pid = in_own_thread(spawn) if enter else spawn()
            except OSError as error:
                raise NotExact(f"{self._name} cannot be started: {error.strerror}") from None
            finally:
                wire.close_all([reaching, going_on])
            try:
                if pause:
                    pause.meanwhile()
                if pause and news.read(1):
                    pause.work()
                    with contextlib.suppress(BrokenPipeError):
                        answer.write(b"\n")
            finally:
                answer.close()
                _, status = os.waitpid(pid, 0)
            log.seek(0)
            return os.waitstatus_to_exitcode(status), log.read().decode(errors="replace")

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
        with open(os.open(f"{SCRATCH}/hook", os.O_WRONLY | os.O_CREAT, 0o700), "w") as hook:
            hook.write(_HOOK)
        # Its first run probes the kernel, which it cannot do in a sandbox's locked network.
        self._run([self.program, "check", "--no-default-config", "--feature", "tun"], {}, None)
        return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)


def _spawn(
    words: list[bytes],
    environment: dict[bytes, bytes],
    descriptors: dict[int, int],
    enter: Callable[[], None] | None,
) -> int:
    """Our descriptors move out of the way first, or placing one could overwrite another."""
    if enter:
        enter()
    above = max(descriptors) + 1
    copies = {theirs: fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, above) for theirs, ours in descriptors.items()}
    try:
        placing = [(os.POSIX_SPAWN_DUP2, copy, theirs) for theirs, copy in copies.items()]
        # It needs no session. In a group of its own, it is spared a Ctrl-C that is meant for the daemon.
        return os.posix_spawn(words[0], words, environment, file_actions=placing, setpgroup=0)  # noqa: TID251
    finally:
        wire.close_all(copies.values())


def _cause(log: str, status: int) -> str:
    errors = [error for error in _ERROR.findall(log) if not _HARMLESS_ERROR.search(error)]
    said = "; ".join(errors[:2] or log.splitlines()[-1:])[:400] or f"it ended with status {status}"
    explanation = next((text for sign, text in _EXPLANATIONS.items() if sign in said), "CRIU failed")
    return f"{explanation} ({said})"
