"""Keeps a dump from cutting a `poll` or a sleep short.

On x86-64 the kernel goes on with these from a record that CRIU cannot copy, so CRIU makes them fail with EINTR,
in the parent as in every copy. `tail -f` dies of that. While the sandbox is frozen, we have them start again instead.
"""

import contextlib
import ctypes
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from trajcached.sandbox.criu.procfs import field
from trajcached.sandbox.criu.program import NotExactNow
from trajcached.sandbox.inside.processes import read

_POLL, _NANOSLEEP, _CLOCK_NANOSLEEP, _RESTART = 7, 35, 230, 219
_GO_ON_FROM_RECORD, _START_AGAIN = -516, -514
_GET_REGISTERS, _SET_REGISTERS, _DETACH, _SEIZE, _INTERRUPT = 12, 13, 17, 0x4206, 0x4207
_ANY_THREAD = 0x40000000
# Places in the kernel's user_regs_struct.
_REGISTERS, _RESULT, _CALL, _CODE_SEGMENT, _ARGUMENTS = 27, 10, 15, 17, (14, 13, 12, 7)
_64_BIT_CODE = 0x33
_CLOCKS = 16
# The kernel mostly hides the functions of a sleep, and names the one that called them.
_SLEEP = re.compile(rb"nanosleep|sys_?call")
# The first 31. The C library catches some later ones for itself.
_PROGRAMS_SIGNALS = 0x7FFFFFFF

_ptrace = ctypes.CDLL(None).ptrace
_ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


class Waits:
    """Make it just before the freeze: only a sleeping thread shows which call an earlier freeze interrupted."""

    def __init__(self, cgroup: Path) -> None:
        self._cgroup = cgroup
        self._sleeping_in = {
            thread: read(f"/proc/{thread}/wchan") for thread, call in self._calls() if call == _RESTART
        }

    def start_again(self) -> None:
        """The sandbox is frozen."""
        for thread, call in self._calls():
            if call in (_POLL, _NANOSLEEP, _CLOCK_NANOSLEEP, _RESTART):
                with _registers(thread) as registers:
                    self._rewind(thread, registers)

    def _calls(self) -> Iterator[tuple[int, int]]:
        threads = read(f"{self._cgroup}/cgroup.threads").split() if platform.machine() == "x86_64" else []
        for thread in map(int, threads):
            if (call := read(f"/proc/{thread}/syscall").partition(b" ")[0]).isdigit():
                yield thread, int(call)

    def _rewind(self, thread: int, registers: list[int]) -> None:
        if registers[_RESULT] != _GO_ON_FROM_RECORD or registers[_CODE_SEGMENT] != _64_BIT_CODE:
            return
        call, arguments = registers[_CALL], [registers[place] for place in _ARGUMENTS]
        if call == _RESTART:
            sleeping_in = self._sleeping_in.get(thread, b"")
            if sleeping_in in (b"", b"0"):
                raise NotExactNow("a thread had yet to go back into a wait, so there is no telling which")
            if b"poll" in sleeping_in:
                call = _POLL
            elif _SLEEP.search(sleeping_in):
                call = _CLOCK_NANOSLEEP if arguments[0] < _CLOCKS else _NANOSLEEP
            else:
                return  # a stopped thread, or a futex, whose caller expects to be woken for nothing
        # A sleep whose remainder overwrites its request goes on for just the time that is left.
        keeps_its_end = {
            _POLL: ctypes.c_int(arguments[2]).value < 0,
            _NANOSLEEP: arguments[0] == arguments[1],
            _CLOCK_NANOSLEEP: arguments[2] == arguments[3],
        }[call]
        # Any other wait would begin its time again, which is worse only for a program that expects EINTR.
        expects_signals = (
            int(field(read(f"/proc/{thread}/status"), b"SigCgt") or b"0", 16) & _PROGRAMS_SIGNALS
        )
        if keeps_its_end or not expects_signals:
            registers[_CALL], registers[_RESULT] = call, _START_AGAIN


@contextlib.contextmanager
def _registers(thread: int) -> Iterator[list[int]]:
    """Changes to the list are written back. It is all zeros if the thread cannot be traced."""
    values = (ctypes.c_long * _REGISTERS)()
    if _ptrace(_SEIZE, thread, None, None):
        yield list(values)
        return
    try:
        _ptrace(_INTERRUPT, thread, None, None)
        os.waitpid(thread, _ANY_THREAD)
        _ptrace(_GET_REGISTERS, thread, None, values)
        yield (registers := list(values))
        if registers != list(values):
            _ptrace(_SET_REGISTERS, thread, None, (ctypes.c_long * _REGISTERS)(*registers))
    finally:
        _ptrace(_DETACH, thread, None, None)
