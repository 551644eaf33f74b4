"""The store's filesystem, and the margins that are kept on it."""

import os
from pathlib import Path

from msgspec import Struct

from trajfs.store import MAP_BYTES

_MOST_HEADROOM_BYTES = 2 << 30
_MOST_FLOOR_BYTES = 64 << 20
# The rest of LMDB's map is for free pages, and for what is stored while a collection runs.
_MOST_BUDGET_BYTES = MAP_BYTES * 3 // 4


class Disk(Struct, frozen=True):
    size: int
    free: int

    @classmethod
    def of(cls, folder: Path) -> "Disk":
        status = os.statvfs(folder)
        return cls(status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize)

    @property
    def headroom(self) -> int:
        """Left free for running steps, and for whoever shares the filesystem."""
        return min(self.size // 10, _MOST_HEADROOM_BYTES)

    @property
    def floor(self) -> int:
        """With less than this free, the filesystem counts as full."""
        return min(self.size // 20, _MOST_FLOOR_BYTES)

    def budget(self, configured: int | None) -> int:
        return min(configured or self.size // 2, _MOST_BUDGET_BYTES)
