"""The pipes, or the terminal, between the daemon and one command."""

import contextlib
import fcntl
import os
import struct
import termios
from collections.abc import Iterator
from typing import Any, NamedTuple

from trajcached.sandbox.inside import wire

_GET_TERMINAL_NUMBER, _LOCK_TERMINAL = 0x80045430, 0x40045431


class TerminalSize(NamedTuple):
    rows: int
    columns: int


class Streams:
    """`outputs` maps each of the daemon's ends to 1 or 2. The keeper's reports arrive on `reports`.

    `passed` goes to the keeper, and `layout` tells it what each of those descriptors is.
    """

    def __init__(self) -> None:
        self.reports, reporting = os.pipe()
        self.outputs: dict[int, int] = {}
        self.input: int | None = None
        self.passed = [reporting]
        self.layout: dict[str, Any] = {
            "streams": [],
            "outputs": [],
            "held_input": [],
            "extra": [],
            "terminal": b"",
        }
        self._theirs = [reporting]

    @classmethod
    @contextlib.contextmanager
    def building(cls) -> Iterator["Streams"]:
        """Closed if the block fails."""
        streams = cls()
        try:
            yield streams
        except BaseException:
            streams.close()
            raise

    @property
    def is_terminal(self) -> bool:
        return bool(self.layout["terminal"])

    def add_outputs(self, merge_stderr: bool) -> None:
        for stream in (1,) if merge_stderr else (1, 2):
            ours, theirs = os.pipe()
            self.outputs[ours] = stream
            self._theirs.append(theirs)
            self._pass("outputs", ours)
            self._pass("streams", theirs)
        if merge_stderr:
            self.layout["streams"] *= 2

    def add_input(self, *, held: bool) -> None:
        """A `held` input stays open in the keeper, and so in a restored copy, until the keeper is told."""
        theirs, self.input = os.pipe()
        os.set_blocking(self.input, False)
        self._theirs.append(theirs)
        self._pass("streams", theirs)
        if held:
            self._pass("held_input", self.input)

    def add_extra(self, descriptor: int) -> None:
        """It stays the caller's to close."""
        self._pass("extra", descriptor)

    def add_terminal(self, master: int, size: TerminalSize) -> None:
        """Takes over a new master of the sandbox's terminals."""
        self.outputs[master] = 1
        self.input = os.dup(master)
        fcntl.ioctl(master, _LOCK_TERMINAL, bytes(4))
        (number,) = struct.unpack("I", fcntl.ioctl(master, _GET_TERMINAL_NUMBER, bytes(4)))
        termios.tcsetwinsize(master, size)
        self.layout["terminal"] = b"/dev/pts/%d" % number
        self._pass("outputs", master)

    def close_theirs(self) -> None:
        wire.close_all(self._theirs)
        self._theirs = []

    def close_output(self, descriptor: int) -> None:
        del self.outputs[descriptor]
        os.close(descriptor)

    def close_input(self) -> None:
        if self.input is not None:
            os.close(self.input)
            self.input = None

    def close(self) -> None:
        """From now on the keeper discards whatever the command's processes print."""
        self.close_theirs()
        self.close_input()
        wire.close_all([*self.outputs, self.reports])

    def _pass(self, role: str, descriptor: int) -> None:
        self.layout[role].append(len(self.passed))
        self.passed.append(descriptor)
