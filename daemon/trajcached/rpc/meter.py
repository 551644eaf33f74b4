"""Times the calls, and knows which are under way."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import grpc
import trio

from trajcache.v1 import trajcache_pb2 as pb

Handler = Any

# Upper ends, from 25 microseconds to 5,000 seconds. One more bucket takes the rest.
BUCKET_SECONDS = tuple(float(f"{digits}e{power}") for power in range(-5, 4) for digits in (1, 2.5, 5))[1:]
_SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
# A pipe counts each of its requests itself.
_ENDLESS = ("Watch", "Pipe")


class Histogram:
    """Written without a lock: under the GIL, threads do not switch inside these additions."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


class Meter(grpc.ServerInterceptor):
    """An operation is a call's name. Exec and Lookup have their result after it, and any call may have "failed"."""

    def __init__(self) -> None:
        self.latencies: defaultdict[str, Histogram] = defaultdict(Histogram)
        self._under_way: set[object] = set()
        self._handlers: dict[str, Handler] = {}

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Handler], details: grpc.HandlerCallDetails
    ) -> Handler:
        if known := self._handlers.get(details.method):
            return known
        handler, name = continuation(details), details.method.rpartition("/")[2]
        if handler is None or name in _ENDLESS or not details.method.startswith("/trajcache."):
            return handler
        shape = next(shape for shape in _SHAPES if getattr(handler, shape))
        timed = self._stream if handler.response_streaming else self._single
        self._handlers[details.method] = handler._replace(**{shape: timed(name, getattr(handler, shape))})
        return self._handlers[details.method]

    async def present_calls_ended(self) -> None:
        present = self._under_way.copy()
        while present := present & self._under_way.copy():
            await trio.sleep(0.01)

    @contextmanager
    def under_way(self, context: grpc.ServicerContext) -> Iterator[None]:
        self._under_way.add(context)
        try:
            yield
        finally:
            self._under_way.discard(context)

    def count(self, name: str, last_response: object, began: float) -> None:
        """A call that failed has no response."""
        self.latencies[_operation(name, last_response)].add(perf_counter() - began)

    def _single(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(request: object, context: grpc.ServicerContext) -> Any:
            began, response = perf_counter(), None
            with self.under_way(context):
                try:
                    return (response := method(request, context))
                finally:
                    self.count(name, response, began)

        return timed

    def _stream(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(request: object, context: grpc.ServicerContext) -> Iterator[Any]:
            began, last, response = perf_counter(), None, True
            with self.under_way(context):
                try:
                    for response in method(request, context):
                        yield response
                    last = response
                finally:
                    self.count(name, last, began)

        return timed


def _operation(name: str, last_response: Any) -> str:
    if last_response is None:
        return f"{name} failed"
    if name == "Exec":
        return "Exec hit" if last_response.result.status == pb.STATUS_HIT else "Exec executed"
    if name == "Lookup":
        return "Lookup hit" if last_response.hit else "Lookup miss"
    return name
