"""A command that runs beside a sandbox's steps, for as long as its caller likes."""

import contextlib
from collections.abc import Callable

from trajcache.errors import InvalidInput
from trajcache.history import Ending
from trajcached.sandbox.inside.jobs import KILLED
from trajcached.sandbox.link import KEEPER_GONE
from trajcached.sandbox.steps import exit_code_of
from trajcached.sandbox.streams import TerminalSize
from trajcached.sandbox.supervision import OnOutput, Supervision

_END_OF_FILE = b"\x04"
_LAST_SIGNAL = 64


class Process:
    """One thread calls `follow` or `let_go`, once. Any thread may call the rest, which do nothing after the end.

    `tell` sends the keeper a message about this command.
    """

    def __init__(self, supervision: Supervision, tell: Callable[..., None]) -> None:
        self._supervision, self._tell = supervision, tell
        self._is_terminal = supervision.streams.is_terminal
        self._survives = False

    def follow(self, on_output: OnOutput) -> tuple[int, Ending]:
        """Until its first process ends. The others go on, unless it was killed or ran out of time."""
        with contextlib.closing(self._supervision) as supervision:
            try:
                report = supervision.follow(on_output, self._stop)
            except KEEPER_GONE:
                return KILLED, supervision.ending or "fault"
        ending = supervision.ending or ("fault" if report["fault"] else "exited")
        return exit_code_of(report["exit_code"], supervision.ending), ending

    def let_go(self) -> None:
        """It runs on. Its output is discarded, and its input stays open."""
        self._supervision.close()

    def cancel(self, *, survives: bool = False) -> None:
        """Make `follow` return. Unless it `survives`, the command is killed with all that stems from it."""
        self._survives = survives
        self._supervision.cancel()

    def write(self, data: bytes) -> None:
        self._supervision.feed(data)

    def end_input(self) -> None:
        if self._is_terminal:
            self.write(_END_OF_FILE)
        else:
            self._supervision.end_input()
            self._send("end_input")

    def resize(self, size: TerminalSize) -> None:
        if not self._is_terminal:
            raise InvalidInput("the process has no terminal to resize")
        self._supervision.resize(size)

    def signal(self, number: int) -> None:
        if not 0 < number <= _LAST_SIGNAL:
            raise InvalidInput(f"{number} is not a signal")
        self._send("signal", number)

    def _stop(self) -> None:
        if self._survives:
            raise EOFError
        self._tell("stop")

    def _send(self, *message: object) -> None:
        with contextlib.suppress(*KEEPER_GONE):
            self._tell(*message)
