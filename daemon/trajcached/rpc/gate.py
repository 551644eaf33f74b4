"""What stands between a TCP caller and the services. The Unix socket does not pass through it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import grpc

if TYPE_CHECKING:
    from trajcached.rpc.credentials import Credentials

Handler = Any

# What is not listed is for the Unix socket alone, so a new call starts out closed.
OPEN_CALLS = {
    "trajcache.v1.TrajCacheService": (
        "Import Name Lookup BatchLookup Realize Branch Exec Step Pipe Release PutFiles GetFiles Diff Export "
        "Interrupt Patch Checkpoint "
        "Describe Log ListBranches ListJobs Tag ListTags GetTools Verify Quarantine Watch"
    ),
    "trajcache.v1.ProcessService": "Start Forward",
    "trajcache.v1.RecordService": "AddRecord RunVerifier ListRecords",
    "trajcache.v1.SpaceService": "Usage Pin ListPins",
    "trajcache.v1.AdminService": "Stats RolloutStats",
    "trajcache.v1.FleetService": "Pull GetKey AttachMemory ReadMemory",
    "grpc.health.v1.Health": "Check Watch",
    "grpc.reflection.v1alpha.ServerReflection": "ServerReflectionInfo",
}
# Calls that are open as long as they only read: the request's fields that would change something.
LOCAL_FIELDS = {"/trajcache.v1.TrajCacheService/Quarantine": ("lift",)}

_OPEN = {f"/{service}/{name}" for service, names in OPEN_CALLS.items() for name in names.split()}
_LOCAL_ONLY = "is offered over the Unix socket only; run it on the daemon's machine"


class Gate(grpc.ServerInterceptor):
    def __init__(self, credentials: "Credentials") -> None:
        self._credentials = credentials

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Handler], details: grpc.HandlerCallDetails
    ) -> Handler:
        offered = dict(details.invocation_metadata).get("authorization", "")
        if not self._credentials.accepts(str(offered)):
            problem = "the token is wrong" if offered else "this daemon needs a token; set TRAJCACHE_TOKEN"
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, problem)
        handler, name = continuation(details), details.method.rpartition("/")[2]
        if handler and details.method not in _OPEN:
            return _refusal(grpc.StatusCode.PERMISSION_DENIED, f"{name} {_LOCAL_ONLY}")
        if handler and (fields := LOCAL_FIELDS.get(details.method)):
            return _without(fields, handler, name)
        return handler


def _refusal(code: grpc.StatusCode, message: str) -> Handler:
    # As a stream, so that gRPC does not first take in the request.
    return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(code, message))


def _without(fields: tuple[str, ...], handler: Handler, name: str) -> Handler:
    shape = "unary_stream" if handler.response_streaming else "unary_unary"

    def checked(request: Any, context: grpc.ServicerContext) -> Any:
        for field, _ in request.ListFields():
            if field.name in fields:
                context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{name} with `{field.name}` {_LOCAL_ONLY}")
        return getattr(handler, shape)(request, context)

    return handler._replace(**{shape: checked})
