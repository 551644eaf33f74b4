"""The gRPC servers: one on the Unix socket, and one behind TLS and a gate if TCP is asked for."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trajcache.errors import Refused
from trajcache.v1 import (
    admin_pb2_grpc,
    fleet_pb2_grpc,
    processes_pb2_grpc,
    records_pb2_grpc,
    space_pb2_grpc,
    trajcache_pb2_grpc,
)
from trajcache.wire import MAX_MESSAGE_BYTES
from trajcached.base.listener import Listener
from trajcached.base.waiting import in_thread
from trajcached.rpc.admin import AdminCalls
from trajcached.rpc.bridge import Bridge
from trajcached.rpc.catalog import CatalogCalls
from trajcached.rpc.files import FileCalls
from trajcached.rpc.fleet import FleetCalls
from trajcached.rpc.gate import Gate
from trajcached.rpc.handlers import exposed
from trajcached.rpc.mounts import MountCalls
from trajcached.rpc.oversight import OversightCalls
from trajcached.rpc.parts import Parts
from trajcached.rpc.pipe import PipeCalls
from trajcached.rpc.processes import ProcessCalls
from trajcached.rpc.records import RecordCalls
from trajcached.rpc.space import SpaceCalls
from trajcached.rpc.steps import StepCalls

if TYPE_CHECKING:
    from trajcached.rpc.credentials import Credentials

# Every open stream and every waiting caller holds a thread. They are made as they are needed.
_MOST_CALLS = 8192
_SERVICES: dict[str, Callable[..., None]] = {
    "TrajCacheService": trajcache_pb2_grpc.add_TrajCacheServiceServicer_to_server,
    "ProcessService": processes_pb2_grpc.add_ProcessServiceServicer_to_server,
    "RecordService": records_pb2_grpc.add_RecordServiceServicer_to_server,
    "SpaceService": space_pb2_grpc.add_SpaceServiceServicer_to_server,
    "FleetService": fleet_pb2_grpc.add_FleetServiceServicer_to_server,
    "AdminService": admin_pb2_grpc.add_AdminServiceServicer_to_server,
}
_GROUPS = (
    FileCalls,
    MountCalls,
    CatalogCalls,
    OversightCalls,
    ProcessCalls,
    RecordCalls,
    SpaceCalls,
    FleetCalls,
    AdminCalls,
)
_OPTIONS = (("grpc.max_receive_message_length", MAX_MESSAGE_BYTES), ("grpc.so_reuseport", 0))
# A machine that vanishes says nothing, and its streams would keep their threads for hours.
_TCP_OPTIONS = (("grpc.keepalive_time_ms", 60_000), ("grpc.keepalive_timeout_ms", 60_000))
_LAST_WORDS_SECONDS = 0.2


class Servers:
    """Bound when made. Each has threads of its own, so TCP callers cannot crowd out the socket's."""

    def __init__(self, parts: Parts, listener: Listener, credentials: "Credentials | None") -> None:
        self.bridge, self._meter = Bridge(), parts.monitor.meter
        steps, others = StepCalls(parts, self.bridge), (group(parts, self.bridge) for group in _GROUPS)
        self._servicer = exposed(self._meter, steps, PipeCalls(steps, self._meter), *others)
        self._health = health.HealthServicer()
        self._servers: list[grpc.Server] = []
        address = listener.address
        try:
            if credentials:
                remote = self._add([Gate(credentials)], _TCP_OPTIONS)
                for address in listener.tcp:
                    remote.add_secure_port(address, credentials.for_grpc())
            address = listener.address
            # Connecting takes write permission, which the umask leaves to the owner until the mode is set.
            self._add([], ()).add_insecure_port(listener.uri)
        except RuntimeError:
            raise Refused(f"cannot listen on {address}; it is in use, or not this machine's") from None
        listener.admit(listener.socket, 0o660)

    def start(self) -> None:
        for server in self._servers:
            server.start()

    async def drain(self) -> None:
        """Refuse new work, and wait for what is under way."""
        self._health.enter_graceful_shutdown()
        await self.bridge.drain()
        await self._meter.present_calls_ended()

    async def stop(self) -> None:
        """Cancels what is still under way."""
        await self.bridge.cancel()
        stopped = [server.stop(_LAST_WORDS_SECONDS) for server in self._servers]
        await in_thread(lambda _: [each.wait() for each in stopped])

    def _add(self, gates: list[grpc.ServerInterceptor], options: tuple[tuple[str, int], ...]) -> grpc.Server:
        server = grpc.server(
            ThreadPoolExecutor(_MOST_CALLS),
            interceptors=gates,
            options=_OPTIONS + options,
            maximum_concurrent_rpcs=_MOST_CALLS,
        )
        for add_service in _SERVICES.values():
            add_service(self._servicer, server)
        services = [f"trajcache.v1.{name}" for name in _SERVICES]
        for name in services:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        self._servers.append(server)
        return server
