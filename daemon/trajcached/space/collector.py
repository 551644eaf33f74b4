"""One collection, from the survey to the sweep. Everything here blocks, and one runs at a time."""

import shutil
from collections.abc import Collection
from contextlib import suppress

from msgspec import Struct

from trajcache.errors import Refused
from trajcache.names import StateId
from trajcached.space.barrier import Barrier
from trajcached.space.holdings import Holdings
from trajcached.space.pace import Pace
from trajcached.space.plan import EvictionPlan, settle_fates
from trajcached.space.pruning import Pruning
from trajcached.space.retention import Retention
from trajcached.space.survey import Fate, Survey
from trajcached.space.sweep import sweep
from trajcached.space.usage import Usage, measure
from trajfs.free_pages import return_free_pages

# Anchors are the cheapest thing to make again, but without any, every step is slower.
ANCHOR_SHARE = 0.25
# The daemon's own collections may begin early, since steps go on storing meanwhile,
EARLIEST_FILL = 0.9
# and they leave a margin, so that the next is not due at once.
_AUTOMATIC_FILL = 0.75
_FRESH_NS = 10 * 10**9


class Order(Struct, frozen=True):
    """`down_to` replaces the limit."""

    down_to: int | None = None
    automatic: bool = False
    evict_rebuildable: bool = False


class Report(Struct):
    """`is_stuck` says that the store is still too large, and that another collection would not change that.

    It may then still have a cache, unless `only_protected`. `in_use` would not be protected but for running work.
    """

    before: Usage
    after: Usage
    evicted_states: int = 0
    deleted_states: int = 0
    deleted_branches: int = 0
    deleted_objects: int = 0
    is_stuck: bool = False
    only_protected: bool = False
    in_use: set[StateId] = set()

    @property
    def counts(self) -> dict[str, int]:
        names = ("evicted_states", "deleted_states", "deleted_branches", "deleted_objects")
        return {name: getattr(self, name) for name in names}


class Collector:
    def __init__(self, db: Holdings, order: Order, pace: Pace) -> None:
        self._db, self._order, self._pace = db, order, pace
        db.ledger.flush()
        db.disk_guard.look()
        before = measure(db)
        # An idle mount also keeps the objects of the state that it began from.
        if order.evict_rebuildable or self._is_over(before):
            db.disk_guard.close_idle()
        self._report = Report(before, measure(db))

    def run(self) -> Report:
        """Sizes are estimates, so a round that frees too little is followed by a harder one."""
        report, first = self._report, _AUTOMATIC_FILL if self._order.automatic else 1.0
        for share in (first, first * 0.8, first * 0.5, 0):
            gone = report.evicted_states + report.deleted_states
            self._round(share)
            # Callers may have stored more meanwhile, which is no reason to cut deeper.
            made_room = self._order.automatic and report.evicted_states + report.deleted_states > gone
            if not self._is_over(report.after) or report.is_stuck or made_room:
                break
        return report

    def _limit(self, usage: Usage) -> int:
        return usage.limit if self._order.down_to is None else self._order.down_to

    def _is_over(self, usage: Usage) -> bool:
        return usage.used > self._limit(usage)

    def _round(self, share: float) -> None:
        db, pace, report = self._db, self._pace, self._report
        pressure = report.after.used > self._limit(report.after) * (
            EARLIEST_FILL if self._order.automatic else 1
        )
        unwanted, room, allowed = set[bytes](), 1, 1
        with Barrier(db, pace) as barrier:
            db.notes.save()
            retention = Retention(db, pace, pressure=pressure)
            retention.delete_lapsed(barrier)
            retention.delete_leftovers(barrier)
            survey = Survey(db, retention, pace)
            if pressure:
                plan, room, allowed = self._plan(survey, share)
                unwanted = plan.fill(int(allowed * share), _FRESH_NS if self._order.automatic else 0)
                del plan
            removed = {key for key, _ in db.notes.removed_states.scan()}
            for node in filter(None, map(survey.by_key.get, removed)):
                if not node.need:
                    node.fate = Fate.DELETE
            settle_fates(survey, pace, evict_rebuildable=self._order.evict_rebuildable)
            pruning = Pruning(db, survey, barrier, pace)
            pruning.run(unwanted)
            kept_nothing = not allowed or (share == 0 and not barrier.states)
            barrier.catch_up()
        thinned = {node.key for node in survey.nodes if node.fetchable and node.fate is Fate.EVICT}
        thinned -= barrier.states
        report.in_use = survey.in_use | pruning.spared
        report.evicted_states += pruning.evicted
        report.deleted_states += pruning.deleted
        report.deleted_branches += retention.deleted
        del survey, pruning, barrier
        drop_anchors_of_removed(db, removed)
        report.deleted_objects += sweep(db, pace, thinned)
        after = measure(db)
        if after.on_disk > after.budget or after.free_at_rest < after.disk.headroom:
            with suppress(Refused):
                compact(db, pace)
            after = measure(db)
        report.after = after
        report.only_protected = kept_nothing and self._is_over(after)
        report.is_stuck = report.only_protected or (
            room < allowed and self._is_over(after) and not after.is_exhausted
        )

    def _plan(self, survey: Survey, share: float) -> tuple[EvictionPlan, int, int]:
        """A plan to fill, the room that protected data leaves under the limit, and how much else may stay."""
        db, limit = self._db, self._limit(self._report.after)
        db.mounter.anchors.evict(db.mounter.anchors.disk_bytes() - int(limit * ANCHOR_SHARE * share))
        plan = EvictionPlan(db, survey, self._pace)
        db.ledger.flush()
        usage = measure(db)
        if share == 0 or plan.protected_bytes + usage.anchors + usage.caches > limit:
            shutil.rmtree(db.store.folder / "imports", ignore_errors=True)
            if db.mounter.anchors.evict(usage.anchors):
                plan = EvictionPlan(db, survey, self._pace)
            usage = measure(db)
        fixed = plan.protected_bytes + usage.anchors + usage.caches + max(0, usage.ledger - plan.appraise())
        room = allowed = self._limit(usage) - fixed
        if self._order.down_to is None:
            # Where the headroom cannot be had in full, the cache and the filesystem share what there is.
            spare = usage.on_disk + usage.free_at_rest - usage.disk.floor - fixed
            allowed = max(room, min(usage.budget - fixed, spare // 2))
        return plan, room, max(0, allowed)


def drop_anchors_of_removed(db: Holdings, removed: Collection[bytes]) -> None:
    """An anchor is a copy of a state's files, and keeps its objects too."""
    anchored = (state.id.raw for state in db.mounter.held_states())
    if any(key in removed and key not in db.graph.states for key in anchored):
        db.mounter.anchors.evict(db.mounter.anchors.disk_bytes())


def compact(db: Holdings, pace: Pace) -> None:
    db.ledger.flush()
    for _ in pace(return_free_pages(db.store)):
        pass
