"""The sandbox's processes, as its own /proc shows them."""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Iterator

from . import linux

PID_COUNTER = "/proc/sys/kernel/ns_last_pid"
OOM_SCORE = "/proc/self/oom_score_adj"
MARKS = 1024

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# A process that waits in vfork, or for a disk, does not stop.
_STOPPING_SECONDS = 0.5


class Process:
    def __init__(self, fields: list[bytes]) -> None:
        self.parent, self.session, self.threads = int(fields[1]), int(fields[3]), int(fields[17])
        self.busy = fields[0] in b"RD"
        self.stopped = fields[0] in b"Tt"
        self.dead = fields[0] in b"ZX" and self.threads <= 1
        self.resident_bytes = int(fields[21]) * _PAGE_BYTES


def read(path: str) -> bytes:
    """Empty if the process has gone."""
    parts = []
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            while part := os.read(descriptor, 1 << 14):
                parts.append(part)
        finally:
            os.close(descriptor)
    return b"".join(parts)


def write_setting(path: str, value: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, value)
    finally:
        os.close(descriptor)


def census(folder: str = "/proc", first: int = 2) -> dict[int, Process]:
    """Everything but the keeper. Given a process's `task` folder, its threads."""
    found = {}
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for name in os.listdir(folder):
            if name.isdigit() and int(name) >= first and (status := read(f"{folder}/{name}/stat")):
                found[int(name)] = Process(status.rpartition(b")")[2].split())
    return found


@contextlib.contextmanager
def marking(mark: int, own_score: bytes) -> Iterator[None]:
    """Processes that start meanwhile, and all that stem from them, carry the mark, from 1 to MARKS.

    Nothing else ties a daemonized process to its command. The mark is subtracted from the limit of pending
    signals, which differs from host to host anyway. They are also the first that the kernel kills for memory.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_SIGPENDING)
    write_setting(OOM_SCORE, b"1000")
    resource.setrlimit(resource.RLIMIT_SIGPENDING, (max(soft - mark, 0), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_SIGPENDING, (soft, hard))
        write_setting(OOM_SCORE, own_score)


def stemming_from(leader: int, mark: int) -> dict[int, Process]:
    """The processes of one command. One that lost its mark, as to `su`, goes by its ancestors or its session."""
    younger = census(first=leader if last_pid() >= leader else 2)
    marks = {pid: _mark_of(pid) for pid in younger}

    def belongs(pid: int) -> bool:
        for _ in younger:
            if pid not in younger:
                break
            if younger[pid].session == leader or marks[pid]:
                return younger[pid].session == leader or marks[pid] == mark
            pid = younger[pid].parent
        return False

    return {pid: process for pid, process in younger.items() if belongs(pid)}


def kill_stemming_from(leader: int, mark: int) -> bool:
    """Says whether any was alive. All are stopped first, because one without the mark is lost once it is an orphan."""
    doomed: set[int] = set()
    deadline, were_still = time.monotonic() + _STOPPING_SECONDS, False
    while True:
        living = {pid: each for pid, each in stemming_from(leader, mark).items() if not each.dead}
        # One that is in the middle of a fork stops only after it, so look once more when all are still.
        moving = [pid for pid, each in living.items() if not each.stopped]
        if living.keys() <= doomed and (
            not living or (were_still and not moving) or time.monotonic() > deadline
        ):
            break
        for pid in moving:
            kill(pid, signal.SIGSTOP)
        doomed |= living.keys()
        were_still = not moving
        time.sleep(0.001 if moving else 0)
    for pid in doomed:
        kill(pid)
    return bool(doomed)


def _mark_of(pid: int) -> int:
    words = read(f"/proc/{pid}/limits").partition(b"Max pending signals")[2].split(None, 1)
    if not words or not words[0].isdigit():
        return 0
    mark = resource.getrlimit(resource.RLIMIT_SIGPENDING)[0] - int(words[0])
    return mark if 0 < mark <= MARKS else 0


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def last_pid() -> int:
    return int(read("/proc/loadavg").split()[-1])


def raise_last_pid(pid: int) -> None:
    if pid > last_pid():
        with contextlib.suppress(OSError):  # past this host's largest id, where the counter comes round
            write_setting(PID_COUNTER, b"%d" % pid)


def has_ipc_objects() -> bool:
    """System V objects and message queues outlast their makers, and cannot be stored."""
    return linux.has_system_v_objects() or bool(os.listdir("/dev/mqueue"))
