"""One reading of the daemon, for `trajctl stats`, Prometheus and systemd alike."""

# ruff: noqa: C408

import time
from bisect import bisect_left
from contextlib import suppress
from itertools import accumulate
from typing import Any

from msgspec.structs import asdict

from trajcache.errors import LimitExceeded
from trajcached.admin.meter import BUCKET_SECONDS, Histogram, Meter
from trajcached.admin.tally import Tally
from trajcached.base.waiting import FairLimiter, repeat
from trajcached.space.holdings import Holdings
from trajcached.space.usage import measure

_SAVE_SECONDS = 1


class Monitor:
    def __init__(self, db: Holdings, limiter: FairLimiter, meter: Meter) -> None:
        self._db, self._limiter, self.meter = db, limiter, meter
        self._tally = Tally(db.ledger, db.events)
        self._started = time.monotonic()

    @property
    def driver(self) -> str:
        return self._db.mounter.driver

    @property
    def unfinished_steps(self) -> int:
        return self._limiter.running + self._limiter.queued

    async def keep_counts(self) -> None:
        try:
            await repeat("saving the counts", _SAVE_SECONDS, self._save)
        finally:
            await self._save()

    def stats(self) -> dict[str, Any]:
        """By the names of StatsResponse's fields. Safe in any thread."""
        db, counts = self._db, self._tally.counts()
        return dict(
            **{name: count for name, count in asdict(counts).items() if name != "sequence"},
            misses=counts.events.get("executed", 0),
            recipe_misses=counts.events.get("realized", 0) - counts.recipe_hits,
            divergences=counts.events.get("diverged", 0),
            running_steps=self._limiter.running,
            queued_steps=self._limiter.queued,
            step_callers=db.engine.flights.callers,
            live_branches=len(db.containers.live()),
            mounts=len(db.user_mounts.by_path),
            quarantined_tools=len(db.quarantine.toolbox.distrusted),
            disk=self._disk(),
            driver=db.mounter.driver,
            uptime_seconds=time.monotonic() - self._started,
            latencies=[_latency(name, each) for name, each in sorted(self.meter.latencies.copy().items())],
        )

    def summary(self) -> str:
        """Takes the lock that every step needs, so it hangs if they do."""
        counts, limiter = self._tally.counts(), self._limiter
        return (
            f"{counts.hits:,} hits, {counts.events.get('executed', 0):,} misses; "
            f"{limiter.running} steps running, {limiter.queued} queued; {len(self._db.user_mounts.by_path)} mounts"
        )

    def _disk(self) -> dict[str, Any]:
        usage = measure(self._db)
        return dict(
            used_bytes=usage.used,
            budget_bytes=usage.budget,
            anchor_bytes=usage.anchors,
            free_bytes=usage.filesystem_free,
        )

    async def _save(self) -> None:
        with suppress(LimitExceeded):  # the disk is full, and the event log still has the counts
            self._tally.save()


def _latency(operation: str, histogram: Histogram) -> dict[str, Any]:
    so_far = list(accumulate(histogram.counts))
    count = so_far[-1]
    median, p99 = (
        BUCKET_SECONDS[min(bisect_left(so_far, count * share), len(BUCKET_SECONDS) - 1)]
        for share in (0.5, 0.99)
    )
    mean = histogram.seconds / max(count, 1)
    return dict(operation=operation, count=count, mean_seconds=mean, median_seconds=median, p99_seconds=p99)
