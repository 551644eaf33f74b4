"""Disk space that is set aside for a full disk: half to delete things with, and half to start again with."""

import os
from contextlib import suppress
from pathlib import Path

from trajcached.base.disk import Disk
from trajcached.base.waiting import in_thread, repeat

_START_BYTES = 8 << 20
_RESERVE_BYTES = 2 * _START_BYTES
_LEFT_FREE_BYTES = 1 << 20
_CHECK_SECONDS = 1


class Reserve:
    def __init__(self, store: Path) -> None:
        self._path = store / "reserve"

    def release_if_needed(self, *, to_start: bool = False) -> None:
        """A running daemon keeps the second half, since whatever filled the disk may take the first."""
        kept = 0 if to_start else _START_BYTES
        with suppress(OSError), open(self._path, "r+b") as file:
            if Disk.of(self._path.parent).free < _RESERVE_BYTES and file.seek(0, os.SEEK_END) > kept:
                file.truncate(kept)
                # ext4 counts the blocks as free only once its journal has the change.
                os.fsync(file.fileno())

    def refill(self) -> None:
        with suppress(OSError), open(self._path, "ab") as file:
            room = file.tell() + Disk.of(self._path.parent).free
            size = (
                _RESERVE_BYTES if room >= 2 * _RESERVE_BYTES else min(_START_BYTES, room - _LEFT_FREE_BYTES)
            )
            if size > file.tell():
                os.posix_fallocate(file.fileno(), 0, size)

    async def keep_filled(self) -> None:
        await repeat("filling the reserve", _CHECK_SECONDS, lambda: in_thread(lambda _: self.refill()))
