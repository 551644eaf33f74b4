"""Keeps the store under its limit, and refuses new work when that cannot be done."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import outcome
import trio

from trajcache.errors import LimitExceeded
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.base.waiting import Admission, FairLimiter, in_thread, repeat
from trajcached.space.collector import ANCHOR_SHARE, EARLIEST_FILL, Collector, Order, Report
from trajcached.space.holdings import Holdings
from trajcached.space.pace import Pace
from trajcached.space.reserve import Reserve
from trajcached.space.usage import Usage, measure
from trajcached.tables.events import Event

T = TypeVar("T")

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_SAVE_SECONDS = 30
_ROUTINE_SECONDS = 3600
_RETRY_SECONDS = 5
_REMOVAL_SECONDS = 60
_MOST_OVERSHOOT = 1.05
# After these events, something that was protected may no longer be.
_LOOSENING = frozenset({"untagged", "unpinned"})


class Budget:
    def __init__(self, db: Holdings, reserve: Reserve, limiter: FairLimiter, admission: Admission) -> None:
        self._db, self._reserve, self._limiter, self._admission = db, reserve, limiter, admission
        self._deleting = trio.Lock()
        # What the last collection left, and until when another would be of no use unless something changes.
        self._left_bytes = 0
        self._only_protected = False
        self._in_use: set[StateId] = set()
        self._not_before = 0.0
        self._has_changed = self._was_exhausted = False
        self._collection_seconds = 0.0
        # Whether `rm` has left objects for the next collection.
        self.has_garbage = False
        self._garbage_due_ns = 0
        self._save_at = time.monotonic() + _SAVE_SECONDS
        self._routine_at = time.monotonic() + _ROUTINE_SECONDS
        db.events.subscribe(self._hear)

    async def alone(self, work: Callable[[Pace], T]) -> T:
        """Run blocking work while nothing else deletes. If the caller is cancelled, it stops at its next rest."""

        def run(pace: Pace) -> T:
            # Deleting takes room too.
            self._release_reserve()
            try:
                return work(pace)
            finally:
                self._look()

        async with self._deleting:
            return await in_thread(lambda stop: run(Pace(stop)))

    def collect(self, order: Order, pace: Pace) -> Report:
        """Call it through `alone`."""
        db, started = self._db, time.monotonic()
        if order.down_to is None:
            self._has_changed = False
        report = Collector(db, order, pace).run()
        after, now = report.after, time.monotonic()
        self.has_garbage, self._collection_seconds = False, now - started
        self._left_bytes, self._routine_at = after.used, now + _ROUTINE_SECONDS
        if order.down_to is None:
            self._only_protected, self._in_use = report.only_protected, report.in_use
            self._was_exhausted = after.is_exhausted
            self._not_before = now + max(_RETRY_SECONDS, 10 * (now - started)) if report.is_stuck else now
        if any(report.counts.values()):
            counts = {name: str(count) for name, count in report.counts.items()}
            with db.ledger.change() as change:
                db.events.emit(change, "collected", used=str(after.used), **counts)
        return report

    def collect_after_removal(self, pace: Pace) -> None:
        """Removals share one later collection, unless work is waiting for the room. Call it through `alone`."""
        if not self.has_garbage:
            delay = max(_REMOVAL_SECONDS, 20 * self._collection_seconds)
            self._garbage_due_ns = clock.now_ns() + int(delay * 1e9)
        self.has_garbage = self._has_changed = True
        if measure(self._db).is_exhausted:
            self.collect(Order(), pace)

    def _hear(self, event: Event) -> None:
        if (
            event.kind in _LOOSENING
            or (event.kind == "released" and not self._db.config.retention_days)
            # A step that was let in before the refusal has left a result.
            or (event.kind in ("executed", "put") and self._was_exhausted)
        ):
            self._has_changed = True

    async def watch(self) -> None:
        await repeat("a collection", _TICK_SECONDS, self._collect_if_due)

    async def _collect_if_due(self) -> None:
        if not await in_thread(lambda _: self._is_due()):
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._slow_steps_if_over)
            done = await outcome.acapture(self.alone, partial(self.collect, Order(automatic=True)))
            nursery.cancel_scope.cancel()
        done.unwrap()

    async def _slow_steps_if_over(self) -> None:
        """Steps can fill the store faster than a collection empties it. Then they run one at a time, or wait."""
        limiter, usual = self._limiter, self._limiter.capacity
        try:
            while True:
                usage = await in_thread(lambda _: measure(self._db))
                stored = usage.used - usage.kept_mounts
                if stored > usage.budget * _MOST_OVERSHOOT:
                    limiter.resize(0)
                elif stored > usage.budget or usage.free_at_rest < usage.disk.headroom // 2:
                    limiter.resize(1)
                else:
                    limiter.resize(usual)
                await trio.sleep(_TICK_SECONDS)
        finally:
            limiter.resize(usual)

    def _is_due(self) -> bool:
        usage, now = self._look(), time.monotonic()
        if usage.filesystem_is_full:
            self._release_reserve()
        if now > self._save_at:
            self._save_at = now + _SAVE_SECONDS
            self._db.notes.save()
        # The less the last collection could free, the later the next begins.
        lead = max(0, min(usage.limit * (1 - EARLIEST_FILL), (usage.limit - self._left_bytes) / 3))
        # Idle mounts are only warm caches, so they go before any result does.
        if usage.kept_mounts and (excess := int(usage.used - (usage.limit - lead))) > 0:
            self._db.disk_guard.close_idle(excess)
            usage = measure(self._db)
        is_tight = usage.used > usage.limit - lead or (
            usage.filesystem_is_full and usage.free_pages > usage.disk.headroom
        )
        hold_ended = self._admission.refusal and not self._in_use <= self._db.graph.held()
        may_help = now >= self._not_before or self._has_changed or bool(hold_ended)
        garbage_is_due = self.has_garbage and clock.now_ns() >= self._garbage_due_ns
        return (is_tight and may_help) or garbage_is_due or now >= self._routine_at

    def _release_reserve(self) -> None:
        self._db.mounter.check_disk()
        self._reserve.release_if_needed()

    def _look(self) -> Usage:
        db, usage = self._db, measure(self._db)
        db.mounter.anchors.most_bytes = int(usage.limit * ANCHOR_SHARE)
        # While there is room, work adds to the cache. So running out of it takes a new collection, at once.
        if not usage.is_exhausted:
            self._only_protected = False
        elif not self._was_exhausted:
            self._has_changed = True
        self._was_exhausted = usage.is_exhausted
        refusal = _refusal(usage) if self._only_protected else ""
        began, self._admission.refusal = refusal and not self._admission.refusal, refusal
        if began:
            _log.warning("%s", refusal)
            with suppress(LimitExceeded), db.ledger.change() as change:
                db.events.emit(change, "full", used=str(usage.used), limit=str(usage.limit))
        return usage


def _refusal(usage: Usage) -> str:
    advice = "see `trajctl du`, remove something with `trajctl rm`, or"
    used = f"only protected data is left in the store ({usage.used / 1e6:,.1f} MB)"
    if usage.is_over_budget:
        return f"{used}, and its budget is {usage.budget / 1e6:,.1f} MB; {advice} raise disk_budget_bytes"
    return f"the store's disk is full, and {used}; {advice} free space on that filesystem"
