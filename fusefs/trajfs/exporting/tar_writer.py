"""A state's files as a pax archive. `tar_format` says why `tarfile` does not write it."""

import heapq
import os
import stat
from collections.abc import Iterable, Iterator

from trajcache.errors import NotFound
from trajfs import blobs, tar_format, trees
from trajfs.objects import CHUNK_BYTES, Blob, Entry
from trajfs.pieces import grouped
from trajfs.state import State, read_links
from trajfs.store import Reader

END = bytes(2 * tar_format.BLOCK)
_PIECE_BYTES = 1 << 20
_SHORT_NUMBERS = 8**7
_LONG_NUMBERS = 8**11
_NAME_BYTES = 100

Records = list[tuple[bytes, bytes]]


def tar(reader: Reader, state: State, *, sparse_from: int = 1) -> Iterator[bytes]:
    """The shown folder, in pieces of under 2 MiB. Sockets are left out, because tar has no way to write one.

    A file with at least `sparse_from` chunks of zeros is written as a sparse file.
    """
    return gathered(_archive(reader, state, sparse_from))


def gathered(parts: Iterable[bytes]) -> Iterator[bytes]:
    return (b"".join(group) for group in grouped(parts, len, _PIECE_BYTES))


def member(
    path: bytes, entry: Entry, size: int = 0, parts: Iterable[bytes] = (), linked_to: bytes = b""
) -> Iterator[bytes]:
    """One name in an archive. The empty path is the top folder."""
    name = (path or b".") + b"/" if stat.S_ISDIR(entry.mode) else path
    yield _header(name, entry, size, [] if path else [(b"comment", tar_format.EXPORT_COMMENT)], linked_to)
    yield from parts
    yield bytes(tar_format.padding(size))


def _archive(reader: Reader, state: State, sparse_from: int) -> Iterator[bytes]:
    top = trees.lookup(reader, state.tree.root, state.shown)
    if top is None:
        raise NotFound(f"the state has no folder {trees.show(state.shown)}")
    group_of = {path: group[0] for group in read_links(reader, state.tree) for path in group}
    written: dict[bytes, bytes] = {}
    names: Iterable[tuple[bytes, Entry]] = trees.walk(reader, top)
    if state.slots:
        names = heapq.merge(names, sorted(_slots(reader, state), key=_place), key=_place)
    for path, entry in names:
        if stat.S_ISSOCK(entry.mode):
            continue
        first = written.setdefault(group_of[trees.join(state.shown, path)], path) if entry.links > 1 else path
        if first != path:
            yield from member(path, entry, linked_to=first)
        elif entry.blob is None:
            yield from member(path, entry)
        elif entry.blob.holes >= sparse_from and entry.blob.size > CHUNK_BYTES:
            yield from _sparse_file(reader, path, entry, entry.blob)
        else:
            yield from member(path, entry, entry.blob.size, blobs.stream(reader, entry.blob))
    yield END


def _slots(reader: Reader, state: State) -> Iterator[tuple[bytes, Entry]]:
    """Entropy regions, as empty files. That is also how an image asks for a new machine id."""
    start = state.shown + b"/" if state.shown else b""
    for slot in state.slots:
        parent, _, name = slot.path.rpartition(b"/")
        folder = trees.lookup(reader, state.tree.root, parent)
        if (
            slot.path.startswith(start)
            and folder
            and folder.listing
            and not trees.find(reader, folder.listing, name)
        ):
            yield slot.path.removeprefix(start), slot.entry


def _place(item: tuple[bytes, Entry]) -> list[bytes]:
    return item[0].split(b"/")


def _sparse_file(reader: Reader, path: bytes, entry: Entry, blob: Blob) -> Iterator[bytes]:
    """GNU's sparse format 1.0: a list of the runs that hold data, and then those runs."""
    runs: list[list[int]] = []
    for number, _ in blobs.chunk_digests(reader, blob):
        start = number * CHUNK_BYTES
        if not runs or runs[-1][1] != start:
            runs.append([start, start])
        runs[-1][1] = min(start + CHUNK_BYTES, blob.size)
    if not runs or runs[-1][1] != blob.size:
        runs.append([blob.size, blob.size])
    listed = b"%d\n" % len(runs) + b"".join(b"%d\n%d\n" % (start, end - start) for start, end in runs)
    listed += bytes(tar_format.padding(len(listed)))
    size = len(listed) + sum(end - start for start, end in runs)
    records = [
        (b"GNU.sparse.major", b"1"),
        (b"GNU.sparse.minor", b"0"),
        (b"GNU.sparse.name", path),
        (b"GNU.sparse.realsize", b"%d" % blob.size),
    ]
    yield _header((b"GNUSparseFile.0/" + path.rpartition(b"/")[2])[:_NAME_BYTES], entry, size, records)
    yield listed
    for offset, data in blobs.extents(reader, blob):
        yield data.ljust(min(CHUNK_BYTES, blob.size - offset), b"\0")
    yield bytes(tar_format.padding(size))


def _header(name: bytes, entry: Entry, size: int, records: Records, linked_to: bytes = b"") -> bytes:
    link = linked_to or entry.target
    seconds, fraction = divmod(entry.mtime_ns, 10**9)
    if len(name) > _NAME_BYTES:
        records.append((b"path", name))
    if len(link) > _NAME_BYTES:
        records.append((b"linkpath", link))
    if fraction or not 0 <= seconds < _LONG_NUMBERS:
        sign = b"-" if seconds < 0 else b""
        records.append((b"mtime", b"%s%d.%09d" % (sign, *divmod(abs(entry.mtime_ns), 10**9))))
    for key, value in entry.xattrs:
        records.append((tar_format.XATTR + key.replace(b"%", b"%25").replace(b"=", b"%3D"), value))
    header = _block(
        name,
        stat.S_IMODE(entry.mode),
        _fitted(records, b"uid", entry.uid, _SHORT_NUMBERS),
        _fitted(records, b"gid", entry.gid, _SHORT_NUMBERS),
        _fitted(records, b"size", size, _LONG_NUMBERS),
        seconds if 0 <= seconds < _LONG_NUMBERS else 0,
        tar_format.HARD_LINK if linked_to else tar_format.TYPE_FLAGS[stat.S_IFMT(entry.mode)],
        link,
        entry.device,
    )
    if not records:
        return header
    extended = b"".join([_record(key, value) for key, value in records])
    lead = _block(b"././@PaxHeader", 0o644, 0, 0, len(extended), 0, tar_format.PAX, b"", 0)
    return lead + extended + bytes(tar_format.padding(len(extended))) + header


def _fitted(records: Records, key: bytes, number: int, limit: int) -> int:
    if number < limit:
        return number
    records.append((key, b"%d" % number))
    return 0


def _record(key: bytes, value: bytes) -> bytes:
    # The length counts its own digits.
    rest = len(key) + len(value) + 3
    return b"%d %s=%s\n" % (rest + len(str(rest + len(str(rest)))), key, value)


def _block(
    name: bytes, mode: int, uid: int, gid: int, size: int, seconds: int, flag: bytes, link: bytes, device: int
) -> bytes:
    block = tar_format.HEADER.pack(
        name,
        b"%07o" % mode,
        b"%07o" % uid,
        b"%07o" % gid,
        b"%011o" % size,
        b"%011o" % seconds,
        b"",
        flag,
        link,
        tar_format.USTAR,
        b"%07o" % os.major(device),
        b"%07o" % os.minor(device),
        b"",
    )
    return b"%s%06o\0 %s" % (block[:148], tar_format.checksum(block), block[156:])
