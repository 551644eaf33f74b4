"""From groups of methods to gRPC's handlers, which time each call and end it with a status when it raises."""

import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import grpc

from trajcache.v1 import trajcache_pb2 as pb
from trajcached.admin.meter import Meter
from trajcached.rpc.failures import abort

# These last until their caller leaves, so they are neither timed nor waited for.
_ENDLESS = ("Watch", "Pipe", "Start", "Forward")


def exposed(meter: Meter, *groups: object) -> Any:
    """The groups' capitalized methods, as one servicer."""
    methods = {
        name: _handler(name, method, Meter() if name in _ENDLESS else meter)
        for group in groups
        for name, method in inspect.getmembers(group, inspect.ismethod)
        if name[0].isupper()
    }
    return SimpleNamespace(**methods)


def operation_of(name: str, last_response: Any) -> str:
    """A call's name, with its result for steps and lookups. A call that failed has no response."""
    name = "Exec" if name == "Step" else name
    if last_response is None:
        return f"{name} failed"
    if name == "Exec":
        return "Exec hit" if last_response.result.status == pb.STATUS_HIT else "Exec executed"
    if name == "Lookup":
        return "Lookup hit" if last_response.hit else "Lookup miss"
    return name


def _handler(name: str, method: Callable[..., Any], meter: Meter) -> Callable[..., Any]:
    def unary(request: object, context: grpc.ServicerContext) -> Any:
        response = None
        meter.begin(context)
        try:
            return (response := method(request, context))
        except Exception as error:
            abort(context, error)
        finally:
            meter.end(context, operation_of(name, response))

    def streaming(request: object, context: grpc.ServicerContext) -> Iterator[Any]:
        last, response = None, True
        meter.begin(context)
        try:
            for response in method(request, context):
                yield response
            last = response
        except Exception as error:
            abort(context, error)
        finally:
            meter.end(context, operation_of(name, last))

    return streaming if inspect.isgeneratorfunction(method) else unary
