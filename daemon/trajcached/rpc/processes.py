"""ProcessService. Each call lasts as long as its process or connection, and moves data in threads of its own."""

import contextlib
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from functools import partial

import grpc
from msgspec.structs import replace

from trajcache import wire
from trajcache.errors import InvalidInput, TrajCacheError
from trajcache.v1 import processes_pb2 as pb
from trajcached.cache.calls import Call
from trajcached.cache.outputs import Masker
from trajcached.rpc.bridge import Job
from trajcached.rpc.messages import CallGroup, taken_result
from trajcached.sandbox import Process, TerminalSize

_READ_BYTES = 1 << 18
_MOST_WAITING_RESPONSES = 16
_MOST_CHARACTERS = 65535


class ProcessCalls(CallGroup):
    def Start(
        self, requests: Iterator[pb.StartRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StartResponse]:
        self.refuse_if_stopping()
        first = next(requests, pb.StartRequest())
        if not first.HasField("start"):
            raise InvalidInput("the first request must say what to start")
        target = self.parts.targets.locate(first.start.branch)
        with contextlib.ExitStack() as stack:
            if first.start.release_branch and target.branch:
                ids = [target.branch.record.id]
                stack.callback(self.bridge.start, Job(), lambda _: self.parts.rollouts.release(ids))
            relay = _Relay(lambda: self.bridge.is_draining)
            stack.callback(relay.hang_up)
            call = self._call_to_start(first.start)
            call = replace(call, on_start=partial(relay.follow, call))
            taken = self.caller(context).wait(lambda: self.parts.processes.start(target, call))
            if not context.add_callback(relay.hang_up):
                return
            _in_background(relay.obey, requests)
            yield pb.StartResponse(started=taken_result(taken))
            yield from relay.responses()

    def Forward(
        self, requests: Iterator[pb.ForwardRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.ForwardResponse]:
        self.refuse_if_stopping()
        first = next(requests, pb.ForwardRequest())
        target = self.parts.targets.locate(first.branch)
        with self.caller(context).wait(
            lambda: self.parts.processes.connect(target, first.port)
        ) as connection:
            if not context.add_callback(partial(_shut_down, connection, socket.SHUT_RDWR)):
                return
            sender = _in_background(_send_all, first, requests, connection)
            yield pb.ForwardResponse()
            with contextlib.suppress(ConnectionError):
                while data := connection.recv(_READ_BYTES):
                    yield pb.ForwardResponse(data=data)
                yield pb.ForwardResponse(end=True)
                sender.join()

    def _call_to_start(self, start: pb.StartProcess) -> Call:
        call = self.call_of(start.action, "never")
        terminal = _size_of(start.terminal) if start.HasField("terminal") else None
        action = replace(
            call.action, background=True, terminal=terminal and (terminal.rows, terminal.columns)
        )
        return replace(
            self.parts.calls.prepare(action, "never", call.secrets), owner=wire.owner_of(start.owner)
        )


class _Relay:
    """Between one process and its caller. A daemon that is stopping leaves the process to its branch."""

    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping = is_stopping
        self._process: Process | None = None
        self._is_abandoned = False
        self._waiting: queue.SimpleQueue[pb.StartResponse | Exception] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MOST_WAITING_RESPONSES)

    def follow(self, call: Call, process: Process) -> None:
        self._process = process
        _in_background(self._follow, process, list(call.secrets.values()))

    def obey(self, requests: Iterator[pb.StartRequest]) -> None:
        assert self._process
        try:
            for request in requests:
                match request.WhichOneof("request"):
                    case "input":
                        self._process.write(request.input)
                    case "end_input":
                        self._process.end_input()
                    case "resize":
                        self._process.resize(_size_of(request.resize))
                    case "signal":
                        self._process.signal(request.signal)
                    case _:
                        raise InvalidInput("a request after the first must have input, a size or a signal")
        except TrajCacheError as error:
            self._waiting.put(error)
        except grpc.RpcError:
            return

    def responses(self) -> Iterator[pb.StartResponse]:
        while not isinstance(response := self._waiting.get(), Exception):
            self._room.release()
            yield response
            if response.HasField("exit"):
                return
        raise response

    def hang_up(self) -> None:
        if self._process:
            self._process.cancel(survives=self._is_stopping())
        self._is_abandoned = True
        self._room.release()

    def _follow(self, process: Process, secrets: list[bytes]) -> None:
        maskers = {1: Masker(secrets), 2: Masker(secrets)}

        def emit(stream: int, data: bytes) -> None:
            if data and not self._is_abandoned:
                self._room.acquire()
                self._waiting.put(
                    pb.StartResponse(stdout=data) if stream == 1 else pb.StartResponse(stderr=data)
                )

        try:
            exit_code, ending = process.follow(lambda stream, data: emit(stream, maskers[stream].feed(data)))
            for stream, masker in maskers.items():
                emit(stream, masker.finish())
            self._waiting.put(
                pb.StartResponse(exit=pb.ProcessExit(exit_code=exit_code, ending=wire.ENDING[ending]))
            )
        except Exception as error:
            self._waiting.put(error)


def _size_of(size: pb.TerminalSize) -> TerminalSize:
    if not (0 < size.rows <= _MOST_CHARACTERS and 0 < size.columns <= _MOST_CHARACTERS):
        raise InvalidInput(f"a terminal has 1 to {_MOST_CHARACTERS} rows and columns")
    return TerminalSize(size.rows, size.columns)


def _send_all(first: pb.ForwardRequest, rest: Iterator[pb.ForwardRequest], connection: socket.socket) -> None:
    with contextlib.suppress(OSError, grpc.RpcError):
        connection.sendall(first.data)
        for request in rest:
            connection.sendall(request.data)
        connection.shutdown(socket.SHUT_WR)


def _shut_down(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
