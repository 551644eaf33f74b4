"""Whether a program on the overlay driver can have found the disk full, which overlayfs does not report."""

import mmap
import os
import re
import threading
import time
from pathlib import Path

from trajfs.mounts import kernel

_FULL_BYTES, _FULL_INODES = 1 << 20, 16
# Room for what the counters miss or report late, such as new directories. At most this share of a small disk.
_MARGIN_BYTES, _MARGIN_INODES, _MARGIN_SHARE = 64 << 20, 32768, 20
_COUNTERS = re.compile(rb"\nnr_dirtied (\d+)\n.*?\npgpgout (\d+)\n", re.DOTALL)


def is_full(disk: os.statvfs_result) -> bool:
    return _has_under(disk, _FULL_BYTES, _FULL_INODES)


class DiskWatch:
    """Between two looks, free space fell by no more than the whole machine wrote, whatever was freed again.

    `full_ns` is when the disk was last seen full, and `doubt_ns` when it last may have been.
    """

    def __init__(self, folder: Path) -> None:
        self.full_ns = self.doubt_ns = 0
        self._folder = bytes(folder)
        self._lock = threading.Lock()
        # The kernel counts no write to tmpfs, so its counters say nothing about one.
        self._counters = None if kernel.is_in_memory(folder) else os.open("/proc/vmstat", os.O_RDONLY)
        self._written, self._disk = self._bytes_written(), os.statvfs(folder)

    def look(self) -> None:
        with self._lock:
            written, disk = self._bytes_written(), os.statvfs(self._folder)
            if is_full(disk):
                self.full_ns = time.time_ns()
            if _is_within_reach(self._disk, written - self._written) or _is_within_reach(disk, 0):
                self.doubt_ns = time.time_ns()
            self._written, self._disk = written, disk

    def close(self) -> None:
        with self._lock:
            if self._counters is not None:
                os.close(self._counters)
            self._counters = None

    def _bytes_written(self) -> int:
        """Into the page cache, and to devices, which covers direct writes."""
        text = b""
        while self._counters is not None and (page := os.pread(self._counters, mmap.PAGESIZE, len(text))):
            if found := _COUNTERS.search(text := text + page):
                return int(found[1]) * mmap.PAGESIZE + int(found[2]) * 1024
        return 0


def _is_within_reach(disk: os.statvfs_result, written: int) -> bool:
    margin = min(_MARGIN_BYTES, disk.f_blocks * disk.f_frsize // _MARGIN_SHARE)
    return _has_under(disk, written + margin, min(_MARGIN_INODES, disk.f_files // _MARGIN_SHARE))


def _has_under(disk: os.statvfs_result, free_bytes: int, inodes: int) -> bool:
    return disk.f_bavail * disk.f_frsize < free_bytes or (disk.f_files > 0 and disk.f_favail < inodes)
