"""`client.admin`: how the daemon is doing."""

from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import Struct

from trajcache.client.forking import label_text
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


class Work(Struct, frozen=True):
    """Some steps, and how long they took when they ran."""

    steps: int
    seconds: float


class RolloutStats(Struct, frozen=True):
    """`steps` are `executed` and `hits`. `saved_seconds` are those of `hits`, `setup_skipped` and `inherited`.

    `incomplete` says why the counts may be too low, and is empty if they are whole.
    """

    rollouts: int
    steps: int
    executed: Work
    hits: Work
    setup_skipped: Work
    inherited: Work
    saved_seconds: float
    incomplete: list[str]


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

    def rollout_stats(
        self, *, job: str = "", task: str = "", since: datetime | None = None, until: datetime | None = None
    ) -> RolloutStats:
        """What the rollouts of a job, a task or a span of time ran and were spared. A naive time is local."""
        request = pb.RolloutStatsRequest(
            job=label_text(job),
            task=label_text(task),
            since_ns=_nanoseconds(since) if since else 0,
            until_ns=_nanoseconds(until) if until else None,
        )
        reply = self._connection.unary("AdminService/RolloutStats", request, pb.RolloutStatsResponse)
        executed, hits, setup, inherited = (
            copied(Work, each) for each in (reply.executed, reply.hits, reply.setup_skipped, reply.inherited)
        )
        steps, saved = executed.steps + hits.steps, hits.seconds + setup.seconds + inherited.seconds
        return RolloutStats(
            reply.rollouts, steps, executed, hits, setup, inherited, saved, list(reply.incomplete)
        )


def _nanoseconds(moment: datetime) -> int:
    """Held within what the wire takes, which is all that a store can know of."""
    if not 1970 <= moment.year < 2262:
        return 0 if moment.year < 1970 else (1 << 63) - 1
    return (moment.astimezone(UTC) - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000
