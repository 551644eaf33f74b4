"""Follows one running command: moves its input and output, and stops it at a limit."""

import contextlib
import errno
import math
import os
import select
import termios
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from trajcache.history import Ending
from trajcached.sandbox.inside import wire
from trajcached.sandbox.steps import Command
from trajcached.sandbox.streams import Streams, TerminalSize

OnOutput = Callable[[int, bytes], None]

_READ_BYTES = 1 << 16
_MOST_UNSENT = 16 << 20
# No pipe holds more, and a terminal holds less.
_MOST_BUFFERED = 1 << 20
# What a step has written is measured more often the sooner it could reach its limit.
_SHORTEST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 0.1, 1
_FASTEST_BYTES_PER_SECOND = 10e9
# Measuring what a step wrote may take at most one part in this many of its time.
_CHECK_SHARE = 10
# A keeper that takes longer than this to end a command is killed, and its sandbox with it.
_STOP_SECONDS = 10


class Supervision:
    """Owns `streams`. The command's input ends after its `stdin`, unless `is_fed`.

    `cancel`, `feed` and `end_input` may be called from any thread, at any time.
    """

    def __init__(self, command: Command, streams: Streams, *, is_fed: bool = False) -> None:
        self.ending: Ending | None = None
        self.failure: BaseException | None = None
        self.streams, self._command = streams, command
        self._room = math.inf if command.limits.output_bytes is None else command.limits.output_bytes
        self._unsent = bytearray(command.stdin)
        self._is_fed, self._is_closed = is_fed, False
        self._changed = threading.Condition()
        self._poll = select.poll()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def cancel(self) -> None:
        self._end("cancelled")
        self._wake()

    def feed(self, data: bytes) -> None:
        """Blocks while much is unread. Input that the command will never read is dropped."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._unsent) < _MOST_UNSENT or self._is_closed)
            if self._is_fed and not self._is_closed:
                self._unsent += data
        self._wake()

    def end_input(self) -> None:
        self._is_fed = False
        self._wake()

    def resize(self, size: TerminalSize) -> None:
        with self._changed:
            if not self._is_closed and self.streams.input is not None:
                termios.tcsetwinsize(self.streams.input, size)

    def follow(
        self, on_output: OnOutput, stop: Callable[[], None], written: Callable[[], int] | None = None
    ) -> dict[str, Any]:
        """Returns the keeper's report. Raises EOFError if the keeper dies or stops answering.

        `stop` has the keeper end the command's processes, and returns once the keeper is able to.
        """
        self._on_output, self._written = on_output, written
        streams = self.streams
        for descriptor in (streams.reports, self._wakeup, *streams.outputs):
            self._poll.register(descriptor, select.POLLIN)
        self._write()
        now = time.monotonic()
        timeout = self._command.limits.timeout_seconds
        deadline = math.inf if timeout is None else now + timeout
        soonest = (self._command.limits.written_bytes or math.inf) / _FASTEST_BYTES_PER_SECOND
        pause = min(max(soonest, _SHORTEST_CHECK_SECONDS), _LONGEST_CHECK_SECONDS)
        next_check = now + pause
        stopping = False
        while True:
            ready = [fd for fd, _ in self._poll.poll(max(0, min(deadline, next_check) - now) * 1000)]
            for descriptor in ready:
                if descriptor in streams.outputs:
                    self._read(descriptor, _READ_BYTES)
                elif descriptor == streams.input:
                    self._write()
                elif descriptor == self._wakeup:
                    os.eventfd_read(descriptor)
                    self._write()
            if streams.reports in ready:
                self._read_what_is_left()
                report: dict[str, Any] = wire.read(streams.reports)
                # A command may exit by itself before its ending is known. What it left must still go.
                if not self.ending or report["stopped"] or not report["processes_left"]:
                    return report
            now = time.monotonic()
            if now >= deadline:
                # The time may have gone on a slow callback, while the keeper's report was waiting.
                if any(descriptor == streams.reports for descriptor, _ in self._poll.poll(0)):
                    continue
                if stopping:
                    raise EOFError
                self._end("timeout")
            elif now >= next_check:
                self._check_written()
                next_check = now + max(pause, (time.monotonic() - now) * _CHECK_SHARE)
            if self.ending and not stopping:
                stop()
                now = time.monotonic()
                stopping, deadline = True, now + _STOP_SECONDS

    def close(self) -> None:
        with self._changed:
            if not self._is_closed:
                self._is_closed = True
                self.streams.close()
                os.close(self._wakeup)
                self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            if not self._is_closed:
                os.eventfd_write(self._wakeup, 1)

    def _end(self, ending: Ending) -> None:
        self.ending = self.ending or ending

    @contextlib.contextmanager
    def _calling_back(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or error
            self._end("fault")

    def _check_written(self) -> None:
        cap = self._command.limits.written_bytes
        with self._calling_back():
            if cap is not None and self._written and self._written() > cap:
                self._end("disk")

    def _read(self, descriptor: int, size: int) -> int:
        """Gives how much there was."""
        try:
            data = os.read(descriptor, size)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            data = b""  # a terminal that no process has open any more
        count = len(data)
        if not data:
            self._poll.unregister(descriptor)
            self.streams.close_output(descriptor)
            return 0
        if len(data) > self._room:
            data = data[: int(self._room)]
            self._end("output")
        self._room -= len(data)
        if data and not self.failure:
            with self._calling_back():
                self._on_output(self.streams.outputs[descriptor], data)
        return count

    def _read_what_is_left(self) -> None:
        """No more than can have been waiting, because a process that was left may write for ever."""
        for descriptor, _ in self._poll.poll(0):
            room = _MOST_BUFFERED if descriptor in self.streams.outputs else 0
            # One read empties a pipe, but a terminal gives a little at a time.
            while room > 0 and (count := self._read(descriptor, room)) and self.streams.is_terminal:
                room -= count

    def _write(self) -> None:
        with self._changed:
            if (descriptor := self.streams.input) is None:
                return
            try:
                del self._unsent[: os.write(descriptor, self._unsent[:_MOST_BUFFERED]) if self._unsent else 0]
            except BlockingIOError:
                if not self.streams.outputs and self.streams.is_terminal:
                    self._unsent.clear()
            except OSError:
                self._unsent.clear()
                self._is_fed = False
            self._changed.notify_all()
            self._poll.register(descriptor, select.POLLOUT)
            if not self._unsent:
                self._poll.unregister(descriptor)
                if not self._is_fed:
                    self.streams.close_input()
