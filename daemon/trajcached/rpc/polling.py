"""Answers a stream's requests in the thread that polls gRPC's queue.

grpcio hands each request to the stream's own thread, and wakes that again when the response has gone. The
switches cost more than a hit does. This is the only module of the daemon that knows grpcio's private layer.
"""

from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from grpc import _server
from grpc._cython import cygrpc  # type: ignore[attr-defined]

# gRPC keeps a call, and its server, alive while something is due on it.
_DUE = "answer and receive"


class Unanswered:
    """The requests to which `answer` gave None. Iterate over this in place of the handler's own requests.

    Every call of the server waits while `answer` runs, so it must be quick, and it must not raise.
    """

    def __init__(self, context: Any, answer: Callable[[bytes], bytes | None]) -> None:
        self._state, self._call, self._answer = context._state, context._rpc_event.call, answer
        self._left_over: SimpleQueue[bytes | None] = SimpleQueue()
        context.send_initial_metadata(())

    def __iter__(self) -> Iterator[bytes]:
        while True:
            self._receive()
            if (request := self._left_over.get()) is None:
                return
            yield request

    def _receive(self, *also: Any) -> None:
        with self._state.condition:
            if _server._is_rpc_state_active(self._state):
                self._call.start_server_batch((cygrpc.ReceiveMessageOperation(0), *also), self._received)
                self._state.due.add(_DUE)
            else:
                self._left_over.put(None)

    def _received(self, event: Any) -> Any:
        request = event.batch_operations[0].message()
        response = None if request is None else self._answer(request)
        with self._state.condition:
            ending = _server._possibly_finish_call(self._state, _DUE)
            if response is None:
                self._left_over.put(request)
            else:
                self._receive(cygrpc.SendMessageOperation(response, 0))
        return ending
