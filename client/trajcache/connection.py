"""gRPC calls to one daemon, with its errors raised as ours.

A module that wraps any of the daemon's services needs only `client.connection`:

    connection.unary("AdminService/Stats", pb.StatsRequest(), pb.StatsResponse)
    for response in connection.stream("AdminService/Fsck", pb.FsckRequest(), pb.FsckResponse): ...
    for response in connection.upload("FleetService/Attach", requests, pb.AttachResponse): ...

A request that may have reached the daemon is never sent again.
"""

import os
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from trajcache import errors
from trajcache.endpoint import Endpoint
from trajcache.endpoint.addresses import certificate_fault
from trajcache.endpoint.variables import asked_settings
from trajcache.open_stream import OpenStream
from trajcache.v1 import trajcache_pb2 as pb

M = TypeVar("M", bound=Message)
_FilePath = str | os.PathLike[str]

_ERRORS: dict[str, type[errors.TrajCacheError]] = {
    **{kind.code: kind for kind in vars(errors).values() if hasattr(kind, "code")},
    "UNAUTHENTICATED": errors.Forbidden,
    "UNIMPLEMENTED": errors.Refused,
    "CANCELLED": errors.Unavailable,
}
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 360_000),
)
# gRPC's words for a call that never had a connection, so that nothing of it was sent.
_NEVER_CONNECTED = "failed to connect to all addresses"
_RECONNECT_SECONDS = 3
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
# grpcio raises ValueError for a call on a channel that has just been closed.
_CALL_ERRORS = (grpc.RpcError, grpc.FutureCancelledError, ValueError)


def error_of(failure: pb.Failure) -> errors.TrajCacheError:
    return _ERRORS.get(failure.code, errors.TrajCacheError)(failure.message)


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class CancelScope:
    """Lets another thread end the calls that are made while this is the `current_scope`."""

    def __init__(self) -> None:
        self._cancelled = False
        self._call: Cancellable | None = None

    def watch(self, call: Cancellable | None) -> None:
        self._call = call
        if self._cancelled:
            raise errors.Unavailable("the call was cancelled")

    def cancel(self) -> None:
        self._cancelled = True
        if call := self._call:
            call.cancel()


current_scope: ContextVar[CancelScope | None] = ContextVar("trajcache cancel scope", default=None)


@contextmanager
def _under_way(call: Any) -> Iterator[Any]:
    """Cancels the call if the block is left early, or the current scope is cancelled."""
    try:
        if scope := current_scope.get():
            scope.watch(call)
        yield call
    finally:
        call.cancel()


_GRPC_SURVIVES_FORK = os.environ.get("GRPC_ENABLE_FORK_SUPPORT") != "0"
_FORKED = "a client does not survive fork(); start workers with spawn or forkserver"
# A forked child inherits this, and knows by it that a new channel would hang.
_connected_processes: set[int] = set()


class Connection:
    """Connects on first use. Threads may share one."""

    def __init__(
        self,
        endpoint: Endpoint,
        token: str | None = None,
        tls_ca: _FilePath | None = None,
        tls_cert: _FilePath | None = None,
        tls_key: _FilePath | None = None,
    ) -> None:
        self.endpoint = endpoint
        self._token = token or os.environ.get("TRAJCACHE_TOKEN")
        given = {"TRAJCACHE_TLS_CA": tls_ca, "TRAJCACHE_TLS_KEY": tls_key, "TRAJCACHE_TLS_CERT": tls_cert}
        self._tls_files = [path or os.environ.get(variable) for variable, path in given.items()]
        self._lock = threading.Lock()
        self._address = ""
        self._channels: dict[str, grpc.Channel] = {}
        self._metadata: tuple[tuple[str, str], ...] | None = None
        self._methods: dict[tuple[str, str, str], Any] = {}
        self._stream: OpenStream | None = None
        self._stream_lock = threading.Lock()
        self._was_answered = False
        self._process = 0
        self._closed = False
        self._compares_settings = True

    def __reduce__(self) -> tuple[Any, ...]:
        ca, key, cert = self._tls_files
        return Connection, (self.endpoint, self._token, ca, cert, key)

    def to(self, address: str) -> "Connection":
        """A new connection with the same credentials, which starts no daemon and takes it as it is."""
        ca, key, cert = self._tls_files
        pinned = Connection(Endpoint(address), self._token, ca, cert, key)
        pinned._compares_settings = False
        return pinned

    @property
    def is_local(self) -> bool:
        """Whether the daemon takes paths of this machine."""
        self._channel()
        return self._address.startswith("unix:")

    def close(self) -> None:
        """Cancels the calls that are under way."""
        with self._lock:
            self._closed = True
        if self._process == os.getpid():
            for channel in self._channels.values():
                channel.close()
            self._stream = None

    def unary(self, method: str, request: Message, reply: type[M]) -> M:
        data, deadline = request.SerializeToString(), 0.0
        while True:
            try:
                call = self._method("unary_unary", method)
                if current_scope.get() is None:
                    # The quickest way, but only a signal can end it.
                    answer = call(data, metadata=self._metadata)
                else:
                    with _under_way(call.future(data, metadata=self._metadata)) as future:
                        answer = future.result()
                self._was_answered = True
                return reply.FromString(answer)
            except _CALL_ERRORS as error:
                deadline = self._prepare_retry(error, deadline)

    def exchange(self, request: pb.PipeRequest) -> list[pb.PipeResponse] | None:
        """The responses on the open stream, or None if nothing was sent and the caller should make a call.

        There is one stream, opened after a first call, so a burst of callers never waits for streams to open.
        """
        if not (self._was_answered and self._stream_lock.acquire(blocking=False)):
            return None
        try:
            responses = self._ask(request)
        finally:
            self._stream_lock.release()
        if responses and responses[-1].HasField("failure"):
            raise error_of(responses[-1].failure)
        return responses

    def stream(self, method: str, request: Message, reply: type[M]) -> Generator[M, None, None]:
        """The call starts with the first response that is asked for. Dropping the iterator cancels it."""
        data, deadline = request.SerializeToString(), 0.0
        while True:
            try:
                with _under_way(self._method("unary_stream", method)(data, metadata=self._metadata)) as call:
                    yield from map(reply.FromString, call)
                return
            except _CALL_ERRORS as error:
                deadline = self._prepare_retry(error, deadline)

    def upload(self, method: str, requests: Iterable[Message], reply: type[M]) -> Generator[M, None, None]:
        """The requests are taken in another thread. If they raise, the call is cancelled and that is raised here."""
        failures: list[Exception] = []
        started: SimpleQueue[Cancellable] = SimpleQueue()

        def serialized() -> Iterator[bytes]:
            try:
                yield from (request.SerializeToString() for request in requests)
            except Exception as error:
                failures.append(error)
                started.get().cancel()

        from google.protobuf.empty_pb2 import Empty

        # Requests may come from a pipe, which cannot be read twice, so take none without a connection.
        self.unary(_HEALTH_CHECK, Empty(), Empty)
        try:
            call = self._method("stream_stream", method)(serialized(), metadata=self._metadata)
            started.put(call)
            with _under_way(call):
                yield from map(reply.FromString, call)
        except _CALL_ERRORS as error:
            raise (failures[0] if failures else self._error_of(error)) from None

    def _ask(self, request: pb.PipeRequest) -> list[pb.PipeResponse] | None:
        self._check_usable()
        stream, self._stream, scope = self._stream, None, current_scope.get()
        if stream and stream.call.done():
            return None
        try:
            stream = stream or OpenStream(
                partial(self._method("stream_stream", "Pipe"), metadata=self._metadata)
            )
            if scope:
                scope.watch(stream.call)
            responses = stream.ask(request)
            if scope:
                scope.watch(
                    None
                )  # raises after a late cancellation, which must not hit the stream's next user
        except BaseException as error:
            if stream:
                stream.call.cancel()
            if not isinstance(error, _CALL_ERRORS):
                raise
            if _never_connected(error):
                return None
            raise self._error_of(error) from None
        self._stream = stream
        return responses

    def _method(self, shape: str, method: str) -> Any:
        channel = self._channel()
        if known := self._methods.get(key := (self._address, shape, method)):
            return known
        service = "" if "/" in method else "TrajCacheService/"
        path = method if method.startswith("/") else f"/trajcache.v1.{service}{method}"
        return self._methods.setdefault(key, getattr(channel, shape)(path))

    def _error_of(self, error: Exception) -> Exception:
        self._check_usable()
        if not isinstance(error, grpc.RpcError):
            is_cancelled = isinstance(error, grpc.FutureCancelledError)
            return errors.Unavailable("the call was cancelled") if is_cancelled else error
        code, details = error.code().name, error.details()
        if code == "UNAVAILABLE":
            return errors.Unavailable(f"the daemon did not finish the call: {details or 'it is stopping'}")
        return error_of(pb.Failure(code=code, message=details or code))

    def _prepare_retry(self, error: Exception, deadline: float) -> float:
        """Raise our error for gRPC's, unless nothing was sent and the daemon is there again."""
        self._check_usable()
        if not (details := _never_connected(error)):
            raise self._error_of(error) from None
        if deadline and time.monotonic() > deadline:
            cause = details.rpartition("last error: ")[2]
            if not self._address.startswith("unix:"):
                cause = certificate_fault(self._address, self._tls_files[0]) or cause
            raise errors.Unavailable(f"cannot connect to the daemon at {self._address}: {cause}") from None
        self._connect()
        time.sleep(0.02)
        return deadline or time.monotonic() + _RECONNECT_SECONDS

    def _check_usable(self) -> None:
        if self._closed:
            raise errors.Refused("the client is closed")
        if self._process and self._process != os.getpid():
            raise errors.Refused(_FORKED)

    def _channel(self) -> grpc.Channel:
        self._check_usable()
        if not self._address:
            self._connect()
        return self._channels[self._address]

    def _connect(self) -> None:
        if _connected_processes - {os.getpid()} and not _GRPC_SURVIVES_FORK:
            raise errors.Refused(_FORKED)
        _connected_processes.add(os.getpid())
        address = self.endpoint.reach()
        # Only at first: editing a file must not break the clients that are at work.
        if self._compares_settings and not self._address and asked_settings():
            from trajcache.endpoint import settings

            settings.check(self.endpoint.store, address, lambda: self._annotations_at(address))
        with self._lock:
            self._check_usable()
            if address not in self._channels:
                self._channels[address] = self._open(address)
            self._address, self._process = address, os.getpid()

    def _annotations_at(self, address: str) -> bytes:
        with closing(self.to(address)) as pinned:
            return pinned.unary("GetTools", pb.GetToolsRequest(), pb.GetToolsResponse).annotations_json

    def _open(self, address: str) -> grpc.Channel:
        if address.startswith("unix:"):
            self._metadata = None
            return grpc.insecure_channel(_as_uri(address), _OPTIONS)
        if token := (self._token or "").strip():
            if not (token.isascii() and token.isprintable()):
                raise errors.InvalidInput("the token must be printable ASCII on one line")
            self._metadata = (("authorization", f"Bearer {token}"),)
        ca, key, cert = map(_read_pem, self._tls_files, ("CERTIFICATE", "PRIVATE KEY", "CERTIFICATE"))
        if (key is None) != (cert is None):
            raise errors.InvalidInput("TRAJCACHE_TLS_CERT and TRAJCACHE_TLS_KEY go together")
        return grpc.secure_channel(f"dns:///{address}", grpc.ssl_channel_credentials(ca, key, cert), _OPTIONS)


def _never_connected(error: BaseException) -> str:
    """gRPC's account, if the call failed before anything was sent."""
    details = (isinstance(error, grpc.RpcError) and error.details()) or ""
    return details if details.startswith(_NEVER_CONNECTED) else ""


def _as_uri(address: str) -> str:
    """urllib's `quote` would do, but for the time that it takes to import."""
    return "unix:" + "%".join(["", *map("{:02x}".format, os.fsencode(address.removeprefix("unix:")))])


def _read_pem(path: _FilePath | None, kind: str) -> bytes | None:
    if not path:
        return None
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(16 << 20)
    except OSError as error:
        raise errors.InvalidInput(f"{path}: {error.strerror}") from None
    if f"{kind}-----".encode() not in data:
        raise errors.InvalidInput(f"{path}: not a PEM file with a {kind.lower()}")
    return data
