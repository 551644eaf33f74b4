"""Caps and freezing, where the daemon has no control group to do them."""

import os
import resource
import signal
import time

from . import processes
from .processes import Process

_POLL_SECONDS = 0.05
# A process that takes longer to stop is in the kernel, and will stop before it runs its own code again.
_STOP_SECONDS = 1


class PolledCaps:
    def __init__(self, memory_bytes: int | None, most_processes: int | None, cpus: float | None) -> None:
        """The caps on processes and cores hold for commands that start from now on."""
        self._memory_bytes, self._most_processes = memory_bytes, most_processes
        self.next_poll = time.monotonic() + _POLL_SECONDS
        self._uncounted = _threads(processes.census()) - processes.last_pid()
        _, ceiling = resource.getrlimit(resource.RLIMIT_NPROC)
        with_keeper = ceiling if most_processes is None else min(most_processes + 1, ceiling % 2**63)
        resource.setrlimit(resource.RLIMIT_NPROC, (with_keeper, ceiling))
        os.sched_setaffinity(0, range(os.cpu_count() or 1) if cpus is None else _some_cores(cpus))

    def enforce(self) -> str:
        """Kill the largest process if the sandbox is over its memory cap. Names a cap that was reached."""
        started, last_pid, current = time.monotonic(), processes.last_pid(), processes.census()
        reached = ""
        # The kernel does not count the forks that it refuses, so this asks whether it could have refused one.
        if self._most_processes is not None and self._uncounted + last_pid >= self._most_processes:
            reached = "processes"
        self._uncounted = _threads(current) - last_pid
        if current and self._memory_bytes is not None and _is_over(self._memory_bytes, current):
            processes.kill(max(current, key=lambda pid: current[pid].resident_bytes))
            reached = "memory"
        self.next_poll = started + max(_POLL_SECONDS, 10 * (time.monotonic() - started))
        return reached


def _threads(current: dict[int, Process]) -> int:
    return sum(process.threads for process in current.values())


def _some_cores(cpus: float) -> list[int]:
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    cores = sorted(os.sched_getaffinity(0))
    first = int.from_bytes(os.urandom(2)) % len(cores)  # so that sandboxes spread over the machine
    return (cores[first:] + cores[:first])[: -int(-cpus // 1)]


def _is_over(memory_bytes: int, current: dict[int, Process]) -> bool:
    shm = os.statvfs("/dev/shm")
    room = memory_bytes - (shm.f_blocks - shm.f_bfree) * shm.f_frsize
    # Resident sizes count shared pages again and again, but are far cheaper to read.
    resident = sum(process.resident_bytes for process in current.values())
    return resident > room and sum(_own_bytes(pid, process) for pid, process in current.items()) > room


def _own_bytes(pid: int, process: Process) -> int:
    words = processes.read(f"/proc/{pid}/smaps_rollup").split()
    if b"Pss_Anon:" not in words:
        return process.resident_bytes
    return sum(int(words[words.index(key) + 1]) for key in (b"Pss_Anon:", b"Pss_Shmem:")) << 10


def pause() -> list[int]:
    """Stop every process that runs, and return them for `resume`.

    Parents stop first and go on last, so that no shell sees its job stopped.
    """
    paused: list[int] = []
    while True:
        running = {
            pid: process
            for pid, process in processes.census().items()
            if not (process.stopped or process.dead or pid in paused)
        }
        if not running:
            return paused
        eldest = [pid for pid, process in running.items() if process.parent not in running] or list(running)
        for pid in eldest:
            processes.kill(pid, signal.SIGSTOP)
        paused += eldest
        deadline = time.monotonic() + _STOP_SECONDS
        while not all(map(_has_stopped, eldest)) and time.monotonic() < deadline:
            time.sleep(0.0005)


def resume(paused: list[int]) -> None:
    for pid in reversed(paused):
        processes.kill(pid, signal.SIGCONT)


def _has_stopped(pid: int) -> bool:
    threads = processes.census(f"/proc/{pid}/task").values()
    return all(thread.stopped or not thread.resident_bytes for thread in threads)
