"""A flat folder of files, stored so that a later version costs only the pages that are new.

A memory image is packed, so one new page moves all later ones, and fixed chunks would share almost nothing. Here
each distinct page lies once in a pool, at a slot that it keeps from version to version. An index says which slots
make up each file. Both are ordinary blobs.
"""

import mmap
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count

import msgspec
from msgspec import Struct

from trajcache.errors import Damaged
from trajfs import blobs
from trajfs.objects import CHUNK_BYTES, Blob
from trajfs.store import Batch, Reader

PAGE_BYTES = 4096
_PAGES_PER_CHUNK = CHUNK_BYTES // PAGE_BYTES
# A chunk with fewer pages in use is given up, so a pool holds at most four times what its files need.
_FEWEST_PAGES_IN_USE = _PAGES_PER_CHUNK // 4
_ZERO_PAGE = bytes(PAGE_BYTES)
_NO_SLOT = -1
_SAMPLE = slice(0, None, 89)


class _File(Struct, array_like=True):
    """A small file is `data`. A large one is `runs`: its first page, its first slot and how many follow."""

    size: int
    data: bytes = b""
    runs: list[tuple[int, int, int]] = []


class _Page(Struct, gc=False):
    """One distinct page: where its bytes can be read, and its slot once it has one."""

    source: mmap.mmap
    offset: int
    slot: int = _NO_SLOT

    def read(self) -> bytes:
        return self.source[self.offset : self.offset + PAGE_BYTES].ljust(PAGE_BYTES, b"\0")


_decode_index = msgspec.msgpack.Decoder(dict[str, _File]).decode


def store(batch: Batch, folder: str, earlier_pool: Blob | None = None) -> tuple[Blob, Blob]:
    """The pool and the index. The caller keeps `earlier_pool` from eviction until the new one is named."""
    files: dict[str, _File] = {}
    layouts: dict[str, list[_Page | None]] = {}
    pages = _DistinctPages()
    with ExitStack() as mapped:
        for name in sorted(os.listdir(folder)):
            with open(f"{folder}/{name}", "rb") as file:
                size = os.fstat(file.fileno()).st_size
                files[name] = _File(size, file.read() if size < CHUNK_BYTES else b"")
                if size >= CHUNK_BYTES:
                    source = mapped.enter_context(
                        mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
                    )
                    layouts[name] = [pages.add(source, at) for at in range(0, size, PAGE_BYTES)]
        pool = _fill_pool(batch, pages, earlier_pool or Blob())
    for name, layout in layouts.items():
        files[name].runs = _runs(layout)
    return pool, blobs.write(batch, zlib.compress(msgspec.msgpack.encode(files), 1))


def unpack(reader: Reader, pool: Blob, index: Blob, folder: str) -> None:
    """Write the files into an empty folder. Each chunk is read once."""
    pieces: dict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    with ExitStack() as opened:
        for name, file in _decode_index(zlib.decompress(blobs.read(reader, index))).items():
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
                os.pwrite(descriptor, memoryview(chunk)[start:end], at)


class _DistinctPages:
    """Pages count as equal only once their bytes have been compared.

    Most are found by a few of their bytes, which is far quicker than any hash of all of them.
    """

    def __init__(self) -> None:
        self.all: list[_Page] = []
        self._by_sample: dict[bytes, _Page] = {}
        self._by_hash: dict[int, _Page] = {}

    def add(self, source: mmap.mmap, offset: int) -> _Page | None:
        """None for a page of zeros."""
        page = _Page(source, offset)
        data = page.read()
        if data == _ZERO_PAGE:
            return None
        if self._by_sample.setdefault(data[_SAMPLE], page) is not page:
            if known := self.find(data):
                return known
            self._by_hash[hash(data)] = page
        self.all.append(page)
        return page

    def find(self, data: bytes) -> _Page | None:
        page = self._by_sample.get(data[_SAMPLE])
        if page is None or page.read() == data:
            return page
        page = self._by_hash.get(hash(data))
        return page if page and page.read() == data else None


def _fill_pool(batch: Batch, pages: _DistinctPages, earlier: Blob) -> Blob:
    """Gives every page its slot."""
    kept, given_up = set(), set()
    for offset, chunk in blobs.extents(batch, earlier):
        whole = chunk.ljust(CHUNK_BYTES, b"\0")
        found = (pages.find(whole[at : at + PAGE_BYTES]) for at in range(0, CHUNK_BYTES, PAGE_BYTES))
        in_use = [(slot, page) for slot, page in enumerate(found, offset // PAGE_BYTES) if page]
        if len(in_use) < _FEWEST_PAGES_IN_USE:
            given_up.add(offset // CHUNK_BYTES)
            continue
        kept.add(offset // CHUNK_BYTES)
        for slot, page in in_use:
            page.slot = slot

    new = [page for page in pages.all if page.slot == _NO_SLOT]
    free = (number for number in count() if number not in kept)
    groups = {next(free): new[at : at + _PAGES_PER_CHUNK] for at in range(0, len(new), _PAGES_PER_CHUNK)}

    def changed_chunks() -> Iterator[tuple[int, bytes]]:
        yield from ((number, b"") for number in given_up - groups.keys())
        for number, group in groups.items():
            for slot, page in enumerate(group, number * _PAGES_PER_CHUNK):
                page.slot = slot
            yield number, b"".join(page.read() for page in group)

    size = max(earlier.size, (max(groups, default=-1) + 1) * CHUNK_BYTES)
    return blobs.patch(batch, earlier, changed_chunks(), size)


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
