"""Measures what containers have written, and stops one that has written more than could be stored.

Measuring a mount looks at its files, so no step waits for it: one thread does it, more often as the disk fills.
"""

import logging
import threading
import time
from pathlib import Path

from trajcache.errors import TrajCacheError
from trajcached.base.config import Config
from trajcached.base.disk import Disk
from trajcached.base.stop import Stop
from trajcached.base.waiting import in_thread
from trajcached.execution.container import Container
from trajcached.execution.containers import Containers

_log = logging.getLogger(__name__)
_FASTEST_BYTES_PER_SECOND = 4e9
# Mounts are measured whenever this share of the free space has gone,
_LOOK_SHARE = 0.1
# and otherwise now and then, for at most this share of the time.
_ROUTINE_SHARE = 0.02
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.01, 1
# A step that has written less is not what filled the disk.
_HARMLESS_BYTES = 1 << 20


class DiskGuard:
    """Safe in any thread. Writes are *unstored* until their step has landed, and after that they are *kept*."""

    def __init__(self, containers: Containers, config: Config) -> None:
        self._containers, self._config = containers, config
        self._lock = threading.RLock()
        # At the last look: each container's unstored bytes and all of its bytes, and what was free but for the first.
        self._unstored: dict[Container, int] = {}
        self._sizes: dict[Container, int] = {}
        self._free_at_rest = self._disk().free
        # A closed mount is deleted a little later. These are their folders, each with its size.
        self._closing: dict[Path, int] = {}

    def kept_bytes(self) -> int:
        return sum(each.mount.kept_bytes for each in self._containers.all())

    def passing_bytes(self, disk: Disk) -> int:
        """How much of the disk is taken only until running steps end and closed mounts are deleted."""
        is_working = any(self._unstored.values()) or self._containers.in_use()
        return max(self._soon_free(disk), self._free_at_rest if is_working else 0) - disk.free

    def close_idle(self, bytes_wanted: int | None = None) -> None:
        with self._lock:
            self._note_sizes()
            self._containers.close_idle(bytes_wanted)
            self._note_sizes()

    def would_crowd_the_store(self, container: Container) -> bool:
        """Whether its unstored writes would take over half of the budget. It measures them."""
        return _unstored_bytes(container) > self._disk().budget(self._config.disk_budget_bytes) // 2

    async def watch(self) -> None:
        await in_thread(self._watch)

    def look(self) -> None:
        with self._lock:
            disk, before = self._disk(), self._unstored
            now = self._unstored = {each: _unstored_bytes(each) for each in self._containers.in_use()}
            self._note_sizes()
            self._free_at_rest = self._soon_free(disk) + sum(now.values())
            # One whose step is being stored has stopped growing, and it is the copy that takes the room.
            growing = [each for each in now if each.is_busy and now[each] > before.get(each, 0)]
            # The others are judged once the largest has stopped.
            largest = max(growing, key=now.__getitem__, default=None)
            if largest and not self._fits(now[largest]):
                _log.warning("a step has written more than the store's disk has room for, and is stopped")
                largest.drop_writes()

    def _watch(self, stop: Stop) -> None:
        stopped, routine_at, most_free = threading.Event(), 0.0, 0
        with stop.calling(stopped.set):
            while True:
                started, free = time.monotonic(), self._disk().free
                most_free = max(most_free, free)
                if started >= routine_at or free < most_free * (1 - _LOOK_SHARE):
                    try:
                        self.look()
                    except (TrajCacheError, OSError) as error:
                        _log.error("cannot measure what steps have written: %s", error)
                    most_free = free
                    routine_at = started + max(
                        _LONGEST_SECONDS, (time.monotonic() - started) / _ROUTINE_SHARE
                    )
                pause = free * _LOOK_SHARE / _FASTEST_BYTES_PER_SECOND
                if stopped.wait(min(max(pause, _SHORTEST_SECONDS), _LONGEST_SECONDS)):
                    return

    def _fits(self, unstored: int) -> bool:
        """Storing makes a copy, so a step can have about half of the free space. Idle mounts give way to it."""

        def spare() -> int:
            disk = self._disk()
            free = self._soon_free(disk) if disk.free > disk.headroom else disk.free
            return max(_HARMLESS_BYTES, free - disk.floor)

        if unstored > spare():
            self.close_idle()
        return unstored <= spare()

    def _note_sizes(self) -> None:
        sizes = {each: each.mount.kept_bytes + self._unstored.get(each, 0) for each in self._containers.all()}
        closed = {
            each.mount.plan.folder: max(size, each.dropped_bytes)
            for each, size in self._sizes.items()
            if each not in sizes or each.dropped_bytes
        }
        self._closing = {folder: size for folder, size in (closed | self._closing).items() if folder.exists()}
        self._sizes = sizes

    def _soon_free(self, disk: Disk) -> int:
        return disk.free + sum(size for folder, size in self._closing.items() if folder.exists())

    def _disk(self) -> Disk:
        return Disk.of(self._config.store)


def _unstored_bytes(container: Container) -> int:
    output = sum(command.transcript.size for command in list(container.running))
    return container.mount.written_bytes() + output
