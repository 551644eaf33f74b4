"""The open stream. A request that needs no waiting is answered at once, and the rest by the stream's thread."""

from collections.abc import Iterator
from time import perf_counter

import grpc
from google.protobuf.message import DecodeError

from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.hurry import WouldWait, without_waiting
from trajcached.rpc.bridge import Caller
from trajcached.rpc.failures import failure_of
from trajcached.rpc.meter import Meter
from trajcached.rpc.polling import Unanswered
from trajcached.rpc.steps import StepCalls

_MOST_QUICK_BYTES = 16 << 10


class PipeCalls:
    def __init__(self, steps: StepCalls, meter: Meter) -> None:
        self._steps, self._meter = steps, meter

    def Pipe(self, _: object, context: grpc.ServicerContext) -> Iterator[pb.PipeResponse]:
        caller = self._steps.caller(context)

        def at_once(request: bytes) -> bytes | None:
            if len(request) > _MOST_QUICK_BYTES:
                return None
            try:
                [response] = without_waiting(lambda: list(self._responses(request, caller)))
            except WouldWait:
                return None
            return response.SerializeToString()

        for request in Unanswered(context, at_once):
            with self._meter.under_way(context):
                yield from self._responses(request, caller)

    def _responses(self, data: bytes, caller: Caller) -> Iterator[pb.PipeResponse]:
        began, steps, name = perf_counter(), self._steps, "Pipe"
        answer: object = None
        try:
            request = pb.PipeRequest.FromString(data)
            match request.WhichOneof("request"):
                case "exec":
                    name = "Exec"
                    for answer in steps.exec(request.exec, caller):
                        yield pb.PipeResponse(exec=answer)
                case "lookup":
                    name = "Lookup"
                    yield pb.PipeResponse(lookup=(answer := steps.lookup(request.lookup)))
                case "branch":
                    name = "Branch"
                    yield pb.PipeResponse(branch=(answer := steps.branch(request.branch, caller)))
                case _:
                    raise InvalidInput("the request is empty")
        except Exception as error:
            answer = None
            cause = InvalidInput("the request is no PipeRequest") if isinstance(error, DecodeError) else error
            yield pb.PipeResponse(failure=failure_of(cause))
        self._meter.count(name, answer, began)
