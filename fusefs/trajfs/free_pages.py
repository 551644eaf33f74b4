"""Returns LMDB's free pages to the filesystem while the store is in use.

LMDB never shrinks its file, but a page that it may overwrite can just as well be a hole. Its bindings do not
show the list of such pages, so this reads the list from the file, in the layout of LMDB 0.9 on a 64-bit machine.
"""

import errno
import os
import struct
from array import array
from collections.abc import Iterator
from itertools import groupby, islice

from trajcache.errors import Refused
from trajfs.mounts.kernel import punch_hole
from trajfs.store import Store

_HEADER = struct.Struct("=QHHHH")  # page number, padding, flags, end of the node offsets, start of the nodes
_NODE = struct.Struct("=IHH")  # a value's size or a child's page number, flags or that number's top, key size
_META = struct.Struct("=II16x40xQ48xQQ")  # magic, version, root of the free list, last page, transaction
_NUMBER = struct.Struct("=Q")
_MAGIC_AND_VERSION = (0xBEEFC0DE, 1)
_NO_PAGE = 2**64 - 1
_BRANCH_PAGE = _BIG_VALUE = 1
_RUNS_PER_TURN = 500


def return_free_pages(store: Store) -> Iterator[None]:
    """Writers wait during each step of the iterator, and run between steps. Readers never wait."""
    store.env.reader_check()
    # Pages that the last two transactions freed are not free yet.
    for _ in range(2):
        with store.writing() as txn:
            txn.put(b"\0", b"", db=store.objects)
            txn.delete(b"\0", db=store.objects)
    last_record, place = store.env.info()["last_txnid"], (0, 0)
    with open(store.folder / "data.mdb", "r+b", buffering=0) as file:
        while True:
            with store.writing():
                pages = _Pages(file.fileno(), store.env.stat()["psize"])
                runs = list(
                    islice(pages.free_runs(min(last_record, _oldest_reader(store)), place), _RUNS_PER_TURN)
                )
                for record, first, count in runs:
                    pages.punch(first, count)
                    place = record, first + count
            if not runs:
                return
            yield


def _oldest_reader(store: Store) -> int:
    """A reader that starts while we have the write lock sees the last transaction."""
    numbers = (line.split()[-1] for line in store.env.readers().splitlines() if line)
    return min([store.env.info()["last_txnid"], *(int(each) for each in numbers if each.isdigit())])


class _Pages:
    def __init__(self, descriptor: int, page_bytes: int) -> None:
        self._descriptor, self._page_bytes = descriptor, page_bytes
        metas = [_META.unpack_from(self._read(number), _HEADER.size) for number in (0, 1)]
        *mark, self._root, self._last_page, _ = max(metas, key=lambda meta: meta[-1])
        if tuple(mark) != _MAGIC_AND_VERSION or struct.calcsize("P") != _NUMBER.size:
            raise Refused("the store's file has a layout that cannot be compacted")

    def free_runs(self, oldest_reader: int, start: tuple[int, int]) -> Iterator[tuple[int, int, int]]:
        """The record, first page and length of each run that LMDB itself would reuse, from `start` on."""
        for record, flags, size, value in self._records(self._root) if self._root != _NO_PAGE else ():
            if start[0] <= record < oldest_reader:
                if flags & _BIG_VALUE:
                    at = _NUMBER.unpack_from(value)[0] * self._page_bytes + _HEADER.size
                    value = os.pread(self._descriptor, size, at)
                count, *numbers = array("Q", value[:size])
                ahead = sorted(number for number in numbers[:count] if (record, number) >= start)
                for _, run in groupby(enumerate(ahead), lambda pair: pair[1] - pair[0]):
                    pages = list(run)
                    yield record, pages[0][1], len(pages)

    def punch(self, first: int, count: int) -> None:
        assert first > 1 and first + count - 1 <= self._last_page
        try:
            punch_hole(self._descriptor, first * self._page_bytes, count * self._page_bytes)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            raise Refused(
                "the store's filesystem has no sparse files, so its free pages cannot be returned"
            ) from None

    def _records(self, number: int) -> Iterator[tuple[int, int, int, bytes]]:
        page = self._read(number)
        _, _, page_flags, end, _ = _HEADER.unpack_from(page)
        for at in array("H", page[_HEADER.size : end]):
            size, flags, key_bytes = _NODE.unpack_from(page, at)
            if page_flags & _BRANCH_PAGE:
                yield from self._records(size | flags << 32)
            else:
                yield (
                    _NUMBER.unpack_from(page, at + _NODE.size)[0],
                    flags,
                    size,
                    page[at + _NODE.size + key_bytes :],
                )

    def _read(self, number: int) -> bytes:
        return os.pread(self._descriptor, self._page_bytes, number * self._page_bytes)
