"""One command in the keeper's care, from its start until the daemon lets go of it."""

from __future__ import annotations

import os
import resource
import time

from . import processes, traffic, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KILLED = 137
# How long a process may outlive its command and not count as left: when it sleeps, and when it is at work.
_IDLE_GRACE_SECONDS, _BUSY_GRACE_SECONDS = 0.05, 0.3

# About what a process loses each time that it gives up the processor, and each time that it is made to.
_FUSE_REQUEST_NS, _TIME_SLICE_NS = 200_000, 3_000_000


class Job:
    """The daemon hears of it through the pipe `reports`, and lets go by closing the other end.

    A restored copy of the sandbox finds that end closed too. From then on the keeper discards `outputs`, so that
    the job's processes neither block nor die of SIGPIPE. `held_input` keeps them from reading an end of file.
    """

    def __init__(
        self, mark: int, reports: int, outputs: list[int], held_input: list[int], has_uplink: bool
    ) -> None:
        self.mark, self.reports, self.outputs, self.held_input = mark, reports, outputs, held_input
        self.leader = 0
        self.is_alone = False  # every process in the sandbox stems from this job
        self.exit_code: int | None = None
        self.cpu_ns = self.stalled_ns = 0
        self.stopping = self.reported = False
        self.facts: dict[str, Any] = {"refusal": "", "fault": False, "cap_reached": "", "disturbed": ""}
        self._packets = traffic.sent() if has_uplink else None
        self._ended_at = 0.0

    def end(self, exit_code: int) -> None:
        self.exit_code, self._ended_at = exit_code, time.monotonic()

    def count(self, usage: resource.struct_rusage) -> None:
        self.cpu_ns += int((usage.ru_utime + usage.ru_stime) * 1e9)
        self.stalled_ns += usage.ru_nvcsw * _FUSE_REQUEST_NS + usage.ru_nivcsw * _TIME_SLICE_NS

    def stop(self) -> None:
        self.stopping, self.reported = True, False

    def is_ending(self) -> bool:
        return not self.reported and (self.stopping or self.exit_code is not None)

    def has_settled(self, has_children: bool) -> bool:
        """Whether an ending job can be reported. One that is being stopped loses its processes here."""
        if not has_children or not self.leader:
            return True
        if self.is_alone and self.stopping:
            processes.kill(-1)
            return False
        if self.stopping:
            return not processes.kill_stemming_from(self.leader, self.mark) and self.exit_code is not None
        members = processes.census() if self.is_alone else processes.stemming_from(self.leader, self.mark)
        living = {pid: process for pid, process in members.items() if not process.dead}
        grace = _BUSY_GRACE_SECONDS if any(each.busy for each in living.values()) else _IDLE_GRACE_SECONDS
        return not (living or self.is_alone) or time.monotonic() - self._ended_at > grace

    def report(self, processes_left: bool) -> None:
        self.reported = True
        report = self.facts | {
            "exit_code": KILLED if self.exit_code is None else self.exit_code,
            "stopped": self.stopping,
            "networked": traffic.left_since(self._packets),
            "processes_left": processes_left,
            "cpu_ns": self.cpu_ns,
            "stalled_ns": self.stalled_ns,
            "last_pid": processes.last_pid(),
        }
        try:
            os.write(self.reports, wire.pack(report))
        except BrokenPipeError:
            return
