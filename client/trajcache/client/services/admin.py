"""`client.admin`: how the daemon is doing."""

from typing import Any

from msgspec import Struct

from trajcache.client.results import copied
from trajcache.connection import Connection
from trajcache.v1 import admin_pb2 as pb


class Disk(Struct, frozen=True):
    used_bytes: int
    budget_bytes: int
    anchor_bytes: int
    free_bytes: int


class Latency(Struct, frozen=True):
    """Time inside the daemon. The median and the 99th percentile are the upper ends of their buckets."""

    count: int
    mean_seconds: float
    median_seconds: float
    p99_seconds: float


class Stats(Struct, frozen=True):
    """Counts cover the store's whole life, and latencies the time since the daemon started."""

    hits: int
    misses: int
    miss_reasons: dict[str, int]
    saved_seconds: float
    executed_seconds: float
    overhead_seconds: float
    recipe_hits: int
    recipe_misses: int
    divergences: int
    events: dict[str, int]
    running_steps: int
    queued_steps: int
    step_callers: int
    live_branches: int
    mounts: int
    quarantined_tools: int
    disk: Disk
    driver: str
    uptime_seconds: float
    latencies: dict[str, Latency]


class Admin:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def stats(self) -> Stats:
        reply = self._connection.unary("AdminService/Stats", pb.StatsRequest(), pb.StatsResponse)
        nested: dict[str, Any] = {
            "miss_reasons": dict(sorted(reply.miss_reasons.items(), key=lambda pair: (-pair[1], pair[0]))),
            "events": dict(sorted(reply.events.items())),
            "disk": copied(Disk, reply.disk),
            "latencies": {each.operation: copied(Latency, each) for each in reply.latencies},
        }
        return copied(Stats, reply, **nested)
