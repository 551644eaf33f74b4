"""What the store takes on disk, and how much it may."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trajcached.base.disk import Disk
from trajcached.space.holdings import Holdings


class Usage(Struct, frozen=True):
    """`free_pages` lie inside the store's file. They are used again, or returned by `compact`.

    `kept_mounts` is part of `caches`. `passing` is what running steps take for now: nothing is evicted for it.
    """

    objects: int
    ledger: int
    anchors: int
    caches: int
    free_pages: int
    budget: int
    disk: Disk
    kept_mounts: int
    passing: int

    @property
    def used(self) -> int:
        return self.objects + self.ledger + self.anchors + self.caches

    @property
    def on_disk(self) -> int:
        return self.used + self.free_pages

    @property
    def filesystem_free(self) -> int:
        return self.disk.free

    @property
    def free_at_rest(self) -> int:
        return self.disk.free + self.passing

    @property
    def limit(self) -> int:
        return max(0, min(self.budget, self.on_disk + self.free_at_rest - self.disk.headroom))

    @property
    def filesystem_is_full(self) -> bool:
        return self.free_at_rest < self.disk.floor

    @property
    def is_over_budget(self) -> bool:
        """Anchors and kept mounts are left out, since those in use go only when their work ends."""
        return self.used - self.anchors - self.kept_mounts > self.budget

    @property
    def is_exhausted(self) -> bool:
        """Work is refused in this condition, once nothing more can go."""
        return self.is_over_budget or self.filesystem_is_full


def measure(db: Holdings) -> Usage:
    """Costs the same whatever the store holds. Safe in any thread."""
    folder, tables = db.store.folder, db.store.table_bytes()
    disk, pages, kept_mounts = Disk.of(folder), sum(tables.values()), db.disk_guard.kept_bytes()
    return Usage(
        objects=tables["objects"],
        ledger=pages - tables["objects"] + sum(map(_allocated, folder.glob("journal.*"))),
        anchors=db.mounter.anchors.disk_bytes(),
        caches=kept_mounts + sum(_allocated_under(folder / name) for name in ("imports", "scratch")),
        free_pages=max(0, _allocated(folder / "data.mdb") - pages),
        budget=disk.budget(db.config.disk_budget_bytes),
        disk=disk,
        kept_mounts=kept_mounts,
        passing=db.disk_guard.passing_bytes(disk),
    )


def _allocated(path: Path | str) -> int:
    with suppress(FileNotFoundError):
        return os.lstat(path).st_blocks * 512
    return 0


def _allocated_under(folder: Path) -> int:
    return sum(_allocated(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)
