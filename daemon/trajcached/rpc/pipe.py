"""Lookups, forks and steps on one open stream."""

from collections.abc import Iterator

import grpc

from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.admin.meter import Meter
from trajcached.rpc.failures import failure_of
from trajcached.rpc.handlers import operation_of
from trajcached.rpc.steps import StepCalls


class PipeCalls:
    def __init__(self, steps: StepCalls, meter: Meter) -> None:
        self._steps, self._meter = steps, meter

    def Pipe(
        self, requests: Iterator[pb.PipeRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.PipeResponse]:
        steps, caller = self._steps, self._steps.caller(context)
        context.send_initial_metadata(())
        for request in requests:
            kind = request.WhichOneof("request")
            answer: object = None
            self._meter.begin(context)
            try:
                match kind:
                    case "exec":
                        for answer in steps.exec(request.exec, caller):
                            yield pb.PipeResponse(exec=answer)
                    case "lookup":
                        yield pb.PipeResponse(lookup=(answer := steps.lookup(request.lookup)))
                    case "branch":
                        yield pb.PipeResponse(branch=(answer := steps.branch(request.branch, caller)))
                    case _:
                        raise InvalidInput("the request is empty")
            except Exception as error:
                answer = None
                yield pb.PipeResponse(failure=failure_of(error))
            finally:
                self._meter.end(context, operation_of((kind or "pipe").title(), answer))
