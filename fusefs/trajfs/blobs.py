"""File contents: a fixed-fanout tree of digests over fixed-size chunks.

A chunk is stored without its trailing zeros, so a chunk of zeros is a hole and growing a file rewrites nothing.
A file of one chunk has that chunk's digest. An index is its children's digests, without trailing holes.
"""

import errno
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

from trajfs.objects import CHUNK_BYTES, DIGEST_BYTES, HOLE, INDEX_FANOUT, Blob, Kind
from trajfs.pieces import split
from trajfs.store import Batch, Reader

_ZEROS = bytes(CHUNK_BYTES)


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def height(size: int) -> int:
    """How many levels of index lie above the chunks of a file of this size."""
    levels, span = 0, CHUNK_BYTES
    while span < size:
        levels, span = levels + 1, span * INDEX_FANOUT
    return levels


def children(reader: Reader, digest: bytes) -> list[bytes]:
    return [] if digest == HOLE else list(split(reader.get(Kind.INDEX, digest), DIGEST_BYTES))


def chunk_digests(
    reader: Reader, blob: Blob, first: int = 0, end: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """The number and digest of each chunk in [first, end) that is no hole, in order."""
    stop = chunk_count(blob.size) if end is None else end

    def descend(digest: bytes, level: int, start: int) -> Iterator[tuple[int, bytes]]:
        if digest == HOLE:
            return
        if level == 0:
            yield start, digest
            return
        span = INDEX_FANOUT ** (level - 1)
        data = reader.get(Kind.INDEX, digest)
        slots = min(len(data) // DIGEST_BYTES, -(-(stop - start) // span))
        for slot in range(max(0, (first - start) // span), slots):
            child = data[slot * DIGEST_BYTES : (slot + 1) * DIGEST_BYTES]
            yield from descend(child, level - 1, start + slot * span)

    if first < min(stop, chunk_count(blob.size)):
        yield from descend(blob.digest, height(blob.size), 0)


def extents(reader: Reader, blob: Blob) -> Iterator[tuple[int, bytes]]:
    """The offset and bytes of everything that the file holds. All else, up to its size, is zeros."""
    for number, digest in chunk_digests(reader, blob):
        # The tree of a fetched state may name a chunk that is longer than its file.
        yield number * CHUNK_BYTES, reader.get(Kind.CHUNK, digest)[: blob.size - number * CHUNK_BYTES]


def read(reader: Reader, blob: Blob, offset: int = 0, length: int | None = None) -> bytes:
    end = blob.size if length is None else min(blob.size, offset + length)
    if offset >= end:
        return b""
    if blob.size <= CHUNK_BYTES:
        data = b"" if blob.digest == HOLE else reader.get(Kind.CHUNK, blob.digest)
        return data[offset:end].ljust(end - offset, b"\0")
    first, stop = offset // CHUNK_BYTES, chunk_count(end)
    pieces = [_ZEROS] * (stop - first)
    for number, digest in chunk_digests(reader, blob, first, stop):
        pieces[number - first] = reader.get(Kind.CHUNK, digest).ljust(CHUNK_BYTES, b"\0")
    return b"".join(pieces)[offset - first * CHUNK_BYTES : end - first * CHUNK_BYTES]


def stream(reader: Reader, blob: Blob, piece_bytes: int = 16 * CHUNK_BYTES) -> Iterator[bytes]:
    for offset in range(0, blob.size, piece_bytes):
        yield read(reader, blob, offset, piece_bytes)


def write(batch: Batch, data: bytes) -> Blob:
    if len(data) <= CHUNK_BYTES:
        digest = _put_chunk(batch, data)
        return Blob(digest, len(data), int(digest == HOLE and bool(data)))
    return patch(batch, Blob(), enumerate(split(data, CHUNK_BYTES)), len(data))


def write_stream(batch: Batch, source: IO[bytes], size: int) -> Blob:
    """Store the next `size` bytes of a buffered stream."""
    chunks = (source.read(min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES))
    return patch(batch, Blob(), enumerate(chunks), size)


def write_pieces(batch: Batch, pieces: Iterable[bytes]) -> Blob:
    """Store a stream whose length is not known beforehand."""
    digests: dict[int, bytes] = {}
    held = bytearray()
    for piece in pieces:
        held += piece
        while len(held) >= CHUNK_BYTES:
            digests[len(digests)] = _put_chunk(batch, bytes(held[:CHUNK_BYTES]))
            del held[:CHUNK_BYTES]
    size = len(digests) * CHUNK_BYTES + len(held)
    if held:
        digests[len(digests)] = _put_chunk(batch, bytes(held))
    return _with_digests(batch, Blob(), digests, size) if size else Blob()


def write_file(batch: Batch, fd: int, size: int) -> Blob:
    """Store the first `size` bytes of an open file, without reading its holes."""
    if size <= CHUNK_BYTES:
        return write(batch, os.pread(fd, size, 0).ljust(size, b"\0"))
    chunks = (
        (number, os.pread(fd, min(CHUNK_BYTES, size - number * CHUNK_BYTES), number * CHUNK_BYTES))
        for number in allocated_chunks(fd, size)
    )
    return patch(batch, Blob(), chunks, size)


def allocated_chunks(fd: int, size: int) -> Iterator[int]:
    number = 0
    while number * CHUNK_BYTES < size:
        try:
            start = os.lseek(fd, number * CHUNK_BYTES, os.SEEK_DATA)
            end = os.lseek(fd, start, os.SEEK_HOLE)
        except OSError as error:
            # There is no more data, or a program has just cut the file.
            if error.errno == errno.ENXIO:
                return
            raise
        number = max(chunk_count(end), start // CHUNK_BYTES + 1)
        yield from range(start // CHUNK_BYTES, min(number, chunk_count(size)))


def truncate(batch: Batch, blob: Blob, size: int) -> Blob:
    """The file cut, or extended with zeros, to `size`."""
    if size >= blob.size:
        return patch(batch, blob, (), size)
    whole, rest = divmod(size, CHUNK_BYTES)
    digests = dict(chunk_digests(batch, blob, 0, whole))
    if rest:
        digests[whole] = _put_chunk(batch, read(batch, blob, whole * CHUNK_BYTES, rest))
    return _with_digests(batch, Blob(), digests, size)


def patch(batch: Batch, blob: Blob, chunks: Iterable[tuple[int, bytes]], size: int) -> Blob:
    """The file with these whole chunks replaced, at a size no smaller than before. Costs what changed."""
    return _with_digests(batch, blob, {number: _put_chunk(batch, data) for number, data in chunks}, size)


def _put_chunk(batch: Batch, data: bytes) -> bytes:
    # The comparison is far quicker than stripping a whole chunk of zeros.
    held = b"" if data == _ZEROS else data.rstrip(b"\0")
    return batch.put(Kind.CHUNK, held) if held else HOLE


def _with_digests(batch: Batch, blob: Blob, digests: Mapping[int, bytes], size: int) -> Blob:
    held = chunk_count(blob.size) - blob.holes
    old_height = height(blob.size)

    def rebuild(digest: bytes, level: int, changes: Mapping[int, bytes], above_old_root: bool) -> bytes:
        nonlocal held
        if level == old_height and above_old_root:
            digest, above_old_root = blob.digest, False
        if not changes and not above_old_root:
            return digest
        if level == 0:
            held += (changes[0] != HOLE) - (digest != HOLE)
            return changes[0]
        by_slot: dict[int, dict[int, bytes]] = defaultdict(dict, {0: {}})
        span = INDEX_FANOUT ** (level - 1)
        for number, changed in changes.items():
            by_slot[number // span][number % span] = changed
        slots = children(batch, digest)
        slots += [HOLE] * (max(by_slot) + 1 - len(slots))
        for slot, inner in by_slot.items():
            slots[slot] = rebuild(slots[slot], level - 1, inner, above_old_root and slot == 0)
        while slots and slots[-1] == HOLE:
            slots.pop()
        return batch.put(Kind.INDEX, b"".join(slots)) if slots else HOLE

    root = rebuild(HOLE, height(size), digests, True)
    return Blob(root, size, chunk_count(size) - held)
