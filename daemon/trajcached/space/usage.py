"""What the store takes on disk, and how much it may."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trajcached.space.holdings import Holdings
from trajfs.store import MAP_BYTES

_MOST_HEADROOM_BYTES = 2 << 30
_MOST_FLOOR_BYTES = 64 << 20
# The rest of LMDB's map is for free pages, and for what is stored while a collection runs.
_MOST_BUDGET_BYTES = MAP_BYTES * 3 // 4


class Usage(Struct, frozen=True):
    """`free_pages` lie inside the store's file. They are used again, or returned by `compact`."""

    objects: int
    ledger: int
    anchors: int
    caches: int
    free_pages: int
    budget: int
    filesystem_size: int
    filesystem_free: int

    @property
    def used(self) -> int:
        return self.objects + self.ledger + self.anchors + self.caches

    @property
    def on_disk(self) -> int:
        return self.used + self.free_pages

    @property
    def headroom(self) -> int:
        """Left free for running steps, and for whoever shares the filesystem."""
        return min(self.filesystem_size // 10, _MOST_HEADROOM_BYTES)

    @property
    def limit(self) -> int:
        return max(0, min(self.budget, self.on_disk + self.filesystem_free - self.headroom))

    @property
    def floor(self) -> int:
        """With less than this free, the filesystem counts as full."""
        return min(self.filesystem_size // 20, _MOST_FLOOR_BYTES)

    @property
    def filesystem_is_full(self) -> bool:
        return self.filesystem_free < self.floor

    @property
    def is_over_budget(self) -> bool:
        """Anchors are left out, since those in use go only when their mounts do."""
        return self.used - self.anchors > self.budget

    @property
    def is_exhausted(self) -> bool:
        """Work is refused in this condition, once nothing more can go."""
        return self.is_over_budget or self.filesystem_is_full


def budget_of(configured: int | None, filesystem_size: int) -> int:
    return min(configured or filesystem_size // 2, _MOST_BUDGET_BYTES)


def measure(db: Holdings) -> Usage:
    """Costs the same whatever the store holds. Safe in any thread."""
    folder, tables = db.store.folder, db.store.table_bytes()
    disk = os.statvfs(folder)
    size, pages = disk.f_blocks * disk.f_frsize, sum(tables.values())
    return Usage(
        objects=tables["objects"],
        ledger=pages - tables["objects"] + sum(map(_allocated, folder.glob("journal.*"))),
        anchors=db.mounter.anchor_bytes(),
        caches=sum(_allocated_under(folder / name) for name in ("imports", "scratch")),
        free_pages=max(0, _allocated(folder / "data.mdb") - pages),
        budget=budget_of(db.config.disk_budget_bytes, size),
        filesystem_size=size,
        filesystem_free=disk.f_bavail * disk.f_frsize,
    )


def _allocated(path: Path | str) -> int:
    with suppress(FileNotFoundError):
        return os.lstat(path).st_blocks * 512
    return 0


def _allocated_under(folder: Path) -> int:
    return sum(_allocated(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)
