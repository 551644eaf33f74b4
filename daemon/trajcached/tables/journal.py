"""An append-only log of ledger changes that have not reached LMDB yet."""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from trajcache.errors import LimitExceeded
from trajfs.host_files import sync_path

_HEADER = struct.Struct("<II")
_SWITCH_BYTES = 4 << 20
# A file grows by this many zeros at a time. A sync is quicker if it has no new size and blocks to record.
_GROWTH_BYTES = 64 << 10


class Journal:
    """Two files that take turns, so that one can be emptied while the other is written.

    An append outlives the process as soon as it returns, and the machine once it is synced or in LMDB.
    """

    def __init__(self, folder: Path) -> None:
        self._paths = [folder / "journal.0", folder / "journal.1"]
        self._active, self._spare = (os.open(path, os.O_RDWR | os.O_CREAT, 0o600) for path in self._paths)
        self._length = self._size = 0
        self._spare_is_empty = False
        sync_path(folder)

    def leftovers(self) -> Iterator[bytes]:
        """The whole records that an earlier process wrote, in no particular order."""
        for path in self._paths:
            data, at = path.read_bytes(), 0
            while at + _HEADER.size < len(data):
                size, checksum = _HEADER.unpack_from(data, at)
                at += _HEADER.size + size
                if not size or at > len(data) or zlib.crc32(record := data[at - size : at]) != checksum:
                    break
                yield record

    def append(self, record: bytes) -> None:
        framed = _HEADER.pack(len(record), zlib.crc32(record)) + record
        zeros = bytes(_GROWTH_BYTES if self._length + len(framed) > self._size else 0)
        try:
            written = os.pwrite(self._active, framed + zeros, self._length)
        except OSError as error:
            raise LimitExceeded(f"cannot write to {self._paths[0].parent}: {error.strerror}") from error
        if written < len(framed):
            raise LimitExceeded(f"cannot write to {self._paths[0].parent}: the disk is full")
        self._size = max(self._size, self._length + written)
        self._length += len(framed)

    def files_in_use(self) -> tuple[int, ...]:
        """What `sync` needs in order to cover every append so far. Call it between appends."""
        return (self._active,) if self._spare_is_empty else (self._spare, self._active)

    def sync(self, files: tuple[int, ...]) -> None:
        try:
            for file in files:
                os.fdatasync(file)
        except OSError as error:
            raise LimitExceeded(f"cannot write to {self._paths[0].parent}: {error.strerror}") from error

    def switch_if_long(self) -> None:
        if self._length > _SWITCH_BYTES and self._spare_is_empty:
            self._active, self._spare, self._length, self._size = self._spare, self._active, 0, 0
            self._spare_is_empty = False

    def empty_spare(self) -> None:
        """Call once everything appended before the last switch is in LMDB."""
        if not self._spare_is_empty:
            os.ftruncate(self._spare, 0)
            self._spare_is_empty = True

    def empty(self) -> None:
        self.empty_spare()
        os.ftruncate(self._active, 0)
        self._length = self._size = 0
        # Records that followed a gap must not come back, once new ones have filled it.
        self.sync((self._spare, self._active))

    def close(self) -> None:
        os.close(self._active)
        os.close(self._spare)
