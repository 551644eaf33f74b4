"""One run of CRIU. It is started early, and loads while the daemon prepares the rest."""

import contextlib
import fcntl
import os
import re
import select
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from typing import TypeVar

from trajcached.sandbox.criu.program import GO_ON, HOOK, REACHED, SYSTEM_PATH, Criu, NotExact, NotExactNow
from trajcached.sandbox.inside import linux, wire

T = TypeVar("T")

# The shell can name only the descriptors below ten.
_FIRST_ENTRANCE, _FIRST_PASSED = 3, max(REACHED, GO_ON) + 1
_LOOK_MS = 1
# Only its page server needs TLS, whose set-up is an eighth of its loading.
_VARIABLES = {"PATH": SYSTEM_PATH, "GNUTLS_NO_IMPLICIT_INIT": "1"}
_COMMON_OPTIONS = (
    "--no-default-config",
    "--manage-cgroups=ignore",
    "--tcp-established",
    "--file-locks",
    # We see to it that the files are the same, so CRIU need not read each program for its build id.
    "--file-validation=filesize",
)
_ERROR = re.compile(r"Error \([^)]*\): (.*)")
_HARMLESS_ERROR = re.compile("Can't setup RLIMIT_NOFILE for self|Dumping FAILED|Restoring FAILED")
_UNACCEPTED, _NEEDS_A_LINK = "In-flight connection", "Can't create link remap"
_EXPLANATIONS = {
    "Can't get rlimit": "a process runs as another user, and the daemon lacks CAP_SYS_RESOURCE",
    _UNACCEPTED: "a connection has not been accepted yet",
    "ctty inheritance detected": "a job in a terminal has /dev/tty open, as `less` and `ssh` do",
    "Iptables configuration failed": "a CRIU before 3.18 needs iptables to copy TCP connections",
    "Unexpected rt vDSO area bounds": "this CRIU is too old for this kernel",
}


class Run:
    """The caller closes it. From `start` until `finish`, CRIU waits for its last options on its standard input.

    Leave one that it cannot do without until then, so that it does nothing if the daemon dies in between.
    """

    def __init__(self, criu: Criu) -> None:
        self._criu, self._pid = criu, 0
        self._passed: list[int] = []
        self._closing = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1, "criu")
        self._thread_id = self._thread.submit(threading.get_native_id)
        # The last to leave a mount namespace takes it apart, and no one need wait for that.
        self._closing.callback(self._thread.shutdown, wait=False)

    def close(self) -> None:
        with self._closing:
            if self._pid:
                os.killpg(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    @property
    def is_waiting(self) -> bool:
        return not os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def pass_on(self, descriptor: int) -> int:
        """Gives its number in CRIU."""
        self._passed.append(descriptor)
        return _FIRST_PASSED + len(self._passed) - 1

    def in_its_thread(self, work: Callable[[], T]) -> T:
        """CRIU starts in the namespaces that this thread has joined."""
        return self._thread.submit(work).result()

    @property
    def mount_namespace(self) -> str:
        """Its thread's, as a path that holds even if CRIU has died."""
        return f"/proc/self/task/{self._thread_id.result()}/ns/mnt"

    def start(self, arguments: Sequence[str | bytes], cgroup_entrances: Sequence[int] = ()) -> None:
        words = [*self._criu.command, *arguments, *_COMMON_OPTIONS, "--config", "/proc/self/fd/0"]
        entrances = dict(enumerate(cgroup_entrances, _FIRST_ENTRANCE))
        if entrances:
            joining = "".join(f"echo 0 >&{number} && " for number in entrances)
            words = ["/bin/sh", "-c", f'{joining}exec "$@"', "sh", *words]
        options, self._options = self._pipe()
        self._news, reaching = self._pipe()
        going_on, self._go_on = self._pipe()
        self._log = self._closing.enter_context(FileIO(linux.memory_file()))
        streams = {0: options, 1: self._log, 2: self._log, REACHED: reaching, GO_ON: going_on}
        descriptors = {number: file.fileno() for number, file in streams.items()}
        descriptors |= entrances | dict(enumerate(self._passed, _FIRST_PASSED))
        try:
            with options, reaching, going_on:
                self._pid = self.in_its_thread(lambda: _spawn(list(map(os.fsencode, words)), descriptors))
        except OSError as error:
            raise NotExact(f"{self._criu.command[0]} cannot be started: {error.strerror}") from None

    def finish(
        self,
        options: Sequence[str],
        at_the_end: Callable[[], object] | None = None,
        meanwhile: Callable[[], bool] = lambda: True,
        at_the_start: Callable[[], object] = lambda: None,
    ) -> str:
        """Gives CRIU's warnings. `options` are lines of its configuration file.

        When all is copied, CRIU waits for `at_the_end`, and gives up if that raises. That costs two milliseconds.
        While CRIU is at work, `at_the_start` is called, and then `meanwhile` until it says that it is done.
        """
        lines = [*options, f"action-script {HOOK}"] if at_the_end else options
        # From here on it must not be killed: it may have its own code in the processes.
        pid, self._pid = self._pid, 0
        try:
            with self._options, contextlib.suppress(BrokenPipeError):
                self._options.write("".join(f"{line}\n" for line in lines).encode())
            at_the_start()
            news = select.poll()
            news.register(self._news, select.POLLIN)
            while not (meanwhile() or news.poll(_LOOK_MS)):
                pass
            if at_the_end and self._news.read(1):
                at_the_end()
                with contextlib.suppress(BrokenPipeError):
                    self._go_on.write(b"\n")
        finally:
            self._go_on.close()
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        if status:
            raise (NotExactNow if _UNACCEPTED in log or _NEEDS_A_LINK in log else NotExact)(
                _cause(log, status)
            )
        return log

    def _pipe(self) -> tuple[FileIO, FileIO]:
        source, sink = os.pipe()
        return self._closing.enter_context(FileIO(source)), self._closing.enter_context(FileIO(sink, "w"))


def _spawn(words: list[bytes], descriptors: dict[int, int]) -> int:
    """Our descriptors move out of the way first, or placing one could overwrite another."""
    above = max(descriptors) + 1
    copies = {theirs: fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, above) for theirs, ours in descriptors.items()}
    try:
        placing = [(os.POSIX_SPAWN_DUP2, copy, theirs) for theirs, copy in copies.items()]
        # It needs no session. In a group of its own, it is spared a Ctrl-C that is meant for the daemon.
        return os.posix_spawn(words[0], words, _VARIABLES, file_actions=placing, setpgroup=0)  # noqa: TID251
    finally:
        wire.close_all(copies.values())


def _cause(log: str, status: int) -> str:
    errors = [error for error in _ERROR.findall(log) if not _HARMLESS_ERROR.search(error)]
    said = "; ".join(errors[:2] or log.splitlines()[-1:])[:400] or f"it ended with status {status}"
    explanation = next((text for sign, text in _EXPLANATIONS.items() if sign in said), "CRIU failed")
    return f"{explanation} ({said})"
