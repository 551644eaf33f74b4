"""A process that runs beside a branch's steps."""

import signal as signals
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import Self, Unpack

from trajcache import wire
from trajcache.client import results
from trajcache.client.options import OnOutput, StartOptions, Stream, Word, encoded, set_command, set_options
from trajcache.connection import CancelScope, Connection, current_scope
from trajcache.errors import InvalidInput, Unavailable
from trajcache.history import Ending
from trajcache.v1 import processes_pb2 as pb

# Beyond this much unread output, the process waits as it would on a full pipe.
MOST_UNREAD_BYTES = 64 << 20
_DEFAULT_SIZE = (24, 80)
_KILLED = 137
# The daemon runs on Linux, whose numbers differ from those of macOS.
_LINUX_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU "
    "URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)


class Process:
    """Any thread may use it. It lasts until it ends, is closed, or loses its client.

    `step` is the entry in the branch's history. `exit_code` and `ending` are None while it runs.
    """

    def __init__(self, connection: Connection, start: pb.StartProcess, on_output: OnOutput | None) -> None:
        self.exit_code: int | None = None
        self.ending: Ending | None = None
        self._has_terminal, self._on_output = start.HasField("terminal"), on_output
        self._unread: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        self._changed = threading.Condition()
        self._failure: Exception | None = None
        self._is_over = self._is_closed = False
        self._scope = CancelScope()
        self._step: results.Result | None = None
        self._requests: SimpleQueue[pb.StartRequest | None] = SimpleQueue()
        self._requests.put(pb.StartRequest(start=start))
        responses = connection.upload("ProcessService/Start", self._outgoing(), pb.StartResponse)
        self._reader = threading.Thread(target=self._receive, args=(responses,), daemon=True)
        self._reader.start()
        try:
            self._wait_for(lambda: self._step is not None, None)
        except BaseException:
            self._scope.cancel()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def step(self) -> results.Result:
        assert self._step
        return self._step

    def write(self, data: str | bytes) -> None:
        """Returns at once. Input that the process ends without reading is dropped."""
        raw = encoded(data)
        for start in range(0, len(raw), wire.PIECE_BYTES):
            self._send(pb.StartRequest(input=raw[start : start + wire.PIECE_BYTES]))

    def drain(self) -> None:
        """Wait until what was written has left this process, so that a long input does not pile up in memory."""
        self._wait_for(self._requests.empty, None)

    def end_input(self) -> None:
        """Close its standard input, or on a terminal type Ctrl-D."""
        self._send(pb.StartRequest(end_input=True))

    def read(self, *, timeout: float | None = None, stream: Stream = "stdout") -> bytes:
        """All that is unread, as soon as there is any. Empty once the process has ended. Raises TimeoutError."""
        unread = self._stream(stream)
        with self._changed:
            self._wait_for(lambda: bool(unread), timeout)
            return self._take(unread, len(unread))

    def read_until(
        self, marker: str | bytes, *, timeout: float | None = None, stream: Stream = "stdout"
    ) -> bytes:
        """Up to and including `marker`. After TimeoutError, or EOFError if the process ends first, all is unread."""
        unread, wanted, searched = self._stream(stream), encoded(marker), 0

        def has_arrived() -> bool:
            nonlocal searched
            start, searched = max(0, min(searched, len(unread)) - len(wanted)), len(unread)
            if (at := unread.find(wanted, start)) >= 0:
                searched = at
            return at >= 0

        with self._changed:
            self._wait_for(has_arrived, timeout)
            if (at := unread.find(wanted)) < 0:
                raise EOFError(
                    f"the process ended without printing {marker!r}, after {bytes(unread[-200:])!r}"
                )
            return self._take(unread, at + len(wanted))

    def resize(self, rows: int, columns: int) -> None:
        if not self._has_terminal:
            raise InvalidInput("the process has no terminal to resize; start it with tty=True")
        self._send(pb.StartRequest(resize=_size_message(rows, columns)))

    def signal(self, signal: int | str) -> None:
        """To its first process: `signal.SIGINT`, "INT", or Linux's number."""
        name = signal.name if isinstance(signal, signals.Signals) else signal
        if isinstance(name, str):
            known, name = _LINUX_SIGNALS.split(), name.upper().removeprefix("SIG")
            name = known.index(name) + 1 if name in known else 0
        if not 0 < name <= 64:
            raise InvalidInput(f"{signal!r} is not a signal")
        self._send(pb.StartRequest(signal=name))

    def wait(self, timeout: float | None = None) -> int:
        """The exit code. Raises TimeoutError, and the process runs on."""
        self._wait_for(lambda: self.exit_code is not None, timeout)
        assert self.exit_code is not None
        return self.exit_code

    def close(self) -> None:
        """If it still runs, have it killed with all that stems from it. Unread output stays readable."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._scope.cancel()

    def _send(self, request: pb.StartRequest) -> None:
        if not self._is_over:
            self._requests.put(request)

    def _outgoing(self) -> Iterator[pb.StartRequest]:
        for request in iter(self._requests.get, None):
            with self._changed:
                self._changed.notify_all()
            yield request

    def _stream(self, stream: Stream) -> bytearray:
        if self._on_output:
            raise InvalidInput("this process's output goes to its on_output, so there is none to read")
        if stream not in self._unread:
            raise InvalidInput(f"{stream!r} is neither stdout nor stderr")
        return self._unread[stream]

    def _take(self, unread: bytearray, count: int) -> bytes:
        data = bytes(unread[:count])
        del unread[:count]
        self._changed.notify_all()
        return data

    def _wait_for(self, is_ready: Callable[[], bool], timeout: float | None) -> None:
        """Also returns at the end of the process. A cancelled wait takes nothing."""
        waiter = _Waiter(self._changed)
        if scope := current_scope.get():
            scope.watch(waiter)
        with self._changed:
            if not self._changed.wait_for(
                lambda: waiter.is_cancelled or is_ready() or self._is_over, timeout
            ):
                raise TimeoutError(f"the process was still running after {timeout} seconds")
            if waiter.is_cancelled:
                raise Unavailable("the call was cancelled")
            if self._failure and not is_ready():
                raise self._failure

    def _receive(self, responses: Generator[pb.StartResponse, None, None]) -> None:
        current_scope.set(self._scope)
        failure: Exception | None = None
        try:
            with closing(responses):
                for response in responses:
                    self._note(response)
        except Exception as error:
            failure = error
        with self._changed:
            if self.exit_code is None and self._is_closed:
                self.exit_code, self.ending = _KILLED, "cancelled"
            elif self.exit_code is None:
                self._failure = failure or Unavailable("the daemon did not say how the process ended")
            self._is_over = True
            self._changed.notify_all()
        self._requests.put(None)

    def _note(self, response: pb.StartResponse) -> None:
        stream: Stream = "stderr" if response.stderr else "stdout"
        data = response.stderr or response.stdout
        if data and self._on_output:
            self._on_output(stream, data)
            return
        with self._changed:
            if response.HasField("started"):
                self._step = results.result_of(response.started)
            elif response.HasField("exit"):
                self.exit_code, self.ending = response.exit.exit_code, wire.ENDING_OF[response.exit.ending]
            else:
                unread = self._unread[stream]
                self._changed.wait_for(lambda: len(unread) < MOST_UNREAD_BYTES or self._is_closed)
                unread += data
            self._changed.notify_all()


class _Waiter:
    def __init__(self, changed: threading.Condition) -> None:
        self._changed, self.is_cancelled = changed, False

    def cancel(self) -> None:
        with self._changed:
            self.is_cancelled = True
            self._changed.notify_all()


def start_message(
    branch: str, command: str | Sequence[Word], tty: bool | tuple[int, int], **options: Unpack[StartOptions]
) -> pb.StartProcess:
    """Text is a command line for the tool `sh`."""
    if unknown := options.keys() - StartOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    start = pb.StartProcess(branch=branch, owner=wire.owner_number(options.get("owner")))
    if isinstance(command, str):
        set_command(start.action, None, "sh", {"command": command})
    else:
        set_command(start.action, command, None, None)
    set_options(start.action, options)
    if tty:
        start.terminal.CopyFrom(_size_message(*(_DEFAULT_SIZE if tty is True else tty)))
    return start


def _size_message(rows: int, columns: int) -> pb.TerminalSize:
    if not (0 < rows < 1 << 16 and 0 < columns < 1 << 16):
        raise InvalidInput(f"a terminal cannot have {rows} rows and {columns} columns")
    return pb.TerminalSize(rows=rows, columns=columns)
