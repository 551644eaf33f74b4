"""Follows one running command: moves its input and output, and stops it at a limit."""

import contextlib
import fcntl
import math
import os
import select
import time
from collections.abc import Callable, Iterator
from typing import Any

from trajcache.history import Ending
from trajcached.sandbox.inside import wire
from trajcached.sandbox.steps import Command
from trajcached.sandbox.streams import Streams

_READ_BYTES = 1 << 16
_CHECK_SECONDS = 0.1
# Measuring what a step wrote may take at most one part in this many of its time.
_CHECK_SHARE = 10
# A keeper that takes longer than this to end a command is killed, and its sandbox with it.
_STOP_SECONDS = 10


class Supervision:
    def __init__(
        self, command: Command, on_output: Callable[[int, bytes], None], written: Callable[[], int] | None
    ) -> None:
        self.ending: Ending | None = None
        self.failure: BaseException | None = None
        self._command, self._on_output, self._written = command, on_output, written
        self._room = math.inf if command.limits.output_bytes is None else command.limits.output_bytes
        self._unsent = memoryview(command.stdin)
        self._poll = select.poll()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.streams = Streams()
        try:
            self.streams.add_outputs(command.merge_stderr)
            if command.stdin:
                self.streams.add_input(held=False)
        except OSError:
            self.close()
            raise

    def cancel(self) -> None:
        """From any thread, until `close`."""
        self._end("cancelled")
        os.eventfd_write(self._wakeup, 1)

    def follow(self, stop: Callable[[], None]) -> dict[str, Any]:
        """Returns the keeper's report. Raises EOFError if the keeper dies or stops answering.

        `stop` has the keeper end the command's processes, and returns once the keeper is able to.
        """
        streams = self.streams
        for descriptor in (streams.reports, self._wakeup, *streams.outputs):
            self._poll.register(descriptor, select.POLLIN)
        if streams.input is not None:
            self._poll.register(streams.input, select.POLLOUT)
        now = time.monotonic()
        timeout = self._command.limits.timeout_seconds
        deadline = math.inf if timeout is None else now + timeout
        next_check = now + _CHECK_SECONDS
        stopping = False
        while True:
            ready = [fd for fd, _ in self._poll.poll(max(0, min(deadline, next_check) - now) * 1000)]
            for descriptor in ready:
                if descriptor in streams.outputs:
                    self._read(descriptor, _READ_BYTES)
                elif descriptor == streams.input:
                    self._write(descriptor)
                elif descriptor == self._wakeup:
                    os.eventfd_read(descriptor)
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
                next_check = now + max(_CHECK_SECONDS, (time.monotonic() - now) * _CHECK_SHARE)
            if self.ending and not stopping:
                stop()
                now = time.monotonic()
                stopping, deadline = True, now + _STOP_SECONDS

    def close(self) -> None:
        self.streams.close()
        os.close(self._wakeup)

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

    def _read(self, descriptor: int, size: int) -> None:
        data = os.read(descriptor, size)
        if not data:
            self._poll.unregister(descriptor)
            self.streams.close_output(descriptor)
            return
        if len(data) > self._room:
            data = data[: int(self._room)]
            self._end("output")
        self._room -= len(data)
        if data and not self.failure:
            with self._calling_back():
                self._on_output(self.streams.outputs[descriptor], data)

    def _read_what_is_left(self) -> None:
        """One read of a pipe's whole capacity, because a process that was left may write for ever."""
        for descriptor, _ in self._poll.poll(0):
            if descriptor in self.streams.outputs:
                self._read(descriptor, fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ))

    def _write(self, descriptor: int) -> None:
        try:
            self._unsent = self._unsent[os.write(descriptor, self._unsent) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._poll.unregister(descriptor)
            self.streams.close_input()
