"""A flat folder of files, stored so that a later version costs only the pages that are new.

A memory image is packed, so one new page moves all later ones, and fixed chunks would share almost nothing. Here
each distinct page lies once in a pool, at a slot that it keeps from version to version. An index says which slots
make up each file. Both are ordinary blobs.
"""

import math
import mmap
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count, islice

import msgspec
from msgspec import Struct
from zlib_ng import zlib_ng

from trajcache.errors import Damaged
from trajfs import blobs
from trajfs.host_files import write_all
from trajfs.objects import CHUNK_BYTES, Blob, Kind
from trajfs.store import Batch, Reader

PAGE_BYTES = 4096
_PAGES_PER_CHUNK = CHUNK_BYTES // PAGE_BYTES
# A chunk with fewer pages in use is given up, so a pool holds at most four times what its files need.
_FEWEST_PAGES_IN_USE = _PAGES_PER_CHUNK // 4
_ZERO_PAGE = bytes(PAGE_BYTES)
_NO_SLOT = -1
_ZERO_CHECKSUM = zlib_ng.crc32(_ZERO_PAGE)


class _File(Struct, array_like=True):
    """A small file is `data`. A large one is `runs`: its first page, its first slot and how many follow."""

    size: int
    data: bytes = b""
    runs: list[tuple[int, int, int]] = []


class _Page(Struct, gc=False):
    """One distinct page, and its slot once it has one. A file's last page may be short."""

    data: memoryview
    slot: int = _NO_SLOT


_decode_index = msgspec.msgpack.Decoder(dict[str, _File]).decode


class EarlierPool:
    """Where each page of a pool may be. Reading it all takes time, which the caller can spend before it has files."""

    def __init__(self, reader: Reader, blob: Blob) -> None:
        self.blob, self.digests = blob, dict(blobs.chunk_digests(reader, blob))
        self.slots: dict[int, int] = {}
        for offset, chunk in blobs.extents(reader, blob):
            whole = memoryview(chunk.ljust(CHUNK_BYTES, b"\0"))
            for at in range(0, len(chunk), PAGE_BYTES):
                self.slots[zlib_ng.crc32(whole[at : at + PAGE_BYTES])] = (offset + at) // PAGE_BYTES


class Packer:
    """Stores one folder. The caller keeps the earlier pool from eviction until the new one is named."""

    def __init__(self, batch: Batch, folder: str, earlier: EarlierPool) -> None:
        self._batch, self._folder, self._earlier = batch, folder, earlier
        self._files: dict[str, _File] = {}
        self._layouts: dict[str, list[_Page | None]] = {}
        self._pages, self._bytes = _DistinctPages(), 0
        # By chunk of the earlier pool, the pages that it holds already, each with its slot.
        self._found: dict[int, list[tuple[int, _Page]]] = defaultdict(list)

    def add(self, name: str, most_bytes: float = math.inf) -> None:
        """Read a file that is finished, while others may not be. `most_bytes` limits all the files that are read."""
        if name in self._files:
            return
        with open(f"{self._folder}/{name}", "rb", 0) as file:
            size = os.fstat(file.fileno()).st_size
            if self._bytes + size > most_bytes:
                return
            self._bytes += size
            self._files[name] = _File(size, file.read() if size < CHUNK_BYTES else b"")
            if size < CHUNK_BYTES:
                return
            data = memoryview(
                mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            )
        pages, known = self._pages, len(self._pages.by_checksum)
        self._layouts[name] = [pages.add(data[at : at + PAGE_BYTES]) for at in range(0, size, PAGE_BYTES)]
        self._find(islice(pages.by_checksum.items(), known, None))

    def finish(self) -> tuple[Blob, Blob]:
        """The pool and the index."""
        for name in sorted(os.listdir(self._folder)):
            self.add(name)
            if self._files[name].size != os.path.getsize(f"{self._folder}/{name}"):
                return Packer(
                    self._batch, self._folder, self._earlier
                ).finish()  # it was not finished after all
        pool = self._fill_pool()
        for name, layout in self._layouts.items():
            self._files[name].runs = _runs(layout)
        return pool, blobs.write(self._batch, zlib_ng.compress(msgspec.msgpack.encode(self._files), 1))

    def _find(self, pages: Iterable[tuple[int, _Page]]) -> None:
        candidates: dict[int, list[tuple[int, _Page]]] = defaultdict(list)
        for checksum, page in pages:
            if (slot := self._earlier.slots.get(checksum)) is not None:
                candidates[slot // _PAGES_PER_CHUNK].append((slot, page))
        for number, inside in candidates.items():
            stored = self._batch.store.peek(Kind.CHUNK.letter + self._earlier.digests[number])
            whole = (stored or b"").ljust(CHUNK_BYTES, b"\0")
            self._found[number] += [
                (slot, page)
                for slot, page in inside
                if whole.startswith(page.data, slot % _PAGES_PER_CHUNK * PAGE_BYTES)
            ]

    def _fill_pool(self) -> Blob:
        """Gives every page its slot."""
        kept = {number for number, found in self._found.items() if len(found) >= _FEWEST_PAGES_IN_USE}
        for number in kept:
            for slot, page in self._found[number]:
                page.slot = slot
        new = [page for page in self._pages.all if page.slot == _NO_SLOT]
        free = (number for number in count() if number not in kept)
        groups = {next(free): new[at : at + _PAGES_PER_CHUNK] for at in range(0, len(new), _PAGES_PER_CHUNK)}

        def changed_chunks() -> Iterator[tuple[int, bytes]]:
            yield from ((number, b"") for number in self._earlier.digests.keys() - kept - groups.keys())
            for number, group in groups.items():
                for slot, page in enumerate(group, number * _PAGES_PER_CHUNK):
                    page.slot = slot
                yield number, b"".join(bytes(page.data).ljust(PAGE_BYTES, b"\0") for page in group)

        size = max(self._earlier.blob.size, (max(groups, default=-1) + 1) * CHUNK_BYTES)
        return blobs.patch(self._batch, self._earlier.blob, changed_chunks(), size)


def unpack(reader: Reader, pool: Blob, index: Blob, folder: str) -> None:
    """Write the files into an empty folder. Each chunk is read once."""
    pieces: dict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    with ExitStack() as opened:
        for name, file in _decode_index(zlib_ng.decompress(blobs.read(reader, index))).items():
            if "/" in name:
                raise Damaged(f"a memory image names the file {name[:80]!r}")
            with open(f"{folder}/{name}", "xb") as target:
                target.write(file.data)
                target.truncate(file.size)
                if file.runs:
                    opened.callback(os.close, descriptor := os.dup(target.fileno()))
            for page, slot, length in file.runs:
                number, first = divmod(slot, _PAGES_PER_CHUNK)
                offset, start = page * PAGE_BYTES, first * PAGE_BYTES
                end = start + min(length * PAGE_BYTES, file.size - offset)
                pieces[number].append((descriptor, offset, start, end))
        for offset, chunk in blobs.extents(reader, pool):
            for descriptor, at, start, end in pieces[offset // CHUNK_BYTES]:
                write_all(descriptor, memoryview(chunk)[start:end], at)


class _DistinctPages:
    """A checksum only finds a candidate. Pages count as equal once their bytes have been compared."""

    def __init__(self) -> None:
        self.all: list[_Page] = []
        self.by_checksum: dict[int, _Page] = {}

    def add(self, data: memoryview) -> _Page | None:
        """None for a page of zeros."""
        checksum, page = zlib_ng.crc32(data), _Page(data)
        if checksum == _ZERO_CHECKSUM and _ZERO_PAGE.startswith(data):
            return None
        known = self.by_checksum.setdefault(checksum, page)
        if known is not page and bytes(known.data) == bytes(data):
            return known
        self.all.append(page)
        return page


def _runs(layout: list[_Page | None]) -> list[tuple[int, int, int]]:
    """No run crosses from one chunk into the next."""
    runs: list[tuple[int, int, int]] = []
    for number, page in enumerate(layout):
        if page is None:
            continue
        if runs and page.slot % _PAGES_PER_CHUNK:
            first_page, first_slot, length = runs[-1]
            if (first_page + length, first_slot + length) == (number, page.slot):
                runs[-1] = first_page, first_slot, length + 1
                continue
        runs.append((number, page.slot, 1))
    return runs
