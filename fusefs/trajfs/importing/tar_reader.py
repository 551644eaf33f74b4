"""The members of a tar, in order: v7, ustar, GNU and pax, with GNU's four sparse formats.

`tar_format` says why `tarfile` does not read them.
"""

import io
import os
import re
import stat
from collections.abc import Iterator

from msgspec import Struct

from trajcache.errors import InvalidInput, LimitExceeded
from trajfs import blobs
from trajfs.importing.job import Job
from trajfs.importing.xattrs import Xattrs, kept_xattrs
from trajfs.objects import CHUNK_BYTES, MAX_NAME_BYTES, MAX_TARGET_BYTES, MAX_XATTR_BYTES, Blob
from trajfs.tar_format import (
    BLOCK,
    EXPORT_COMMENT,
    HARD_LINK,
    HEADER,
    PAX,
    TYPE_FLAGS,
    USTAR,
    XATTR,
    checksum,
    padding,
)
from trajfs.trees import show

_END = bytes(BLOCK)
_OLD_SPARSE = b"S"
_GLOBAL = b"g"
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}
_EXTENSIONS = {PAX, _GLOBAL, b"X", b"V", *_LONG_NAMES}
_FILE_TYPES = {flag: kind for kind, flag in TYPE_FLAGS.items()} | {
    b"\0": stat.S_IFREG,
    b"7": stat.S_IFREG,
    _OLD_SPARSE: stat.S_IFREG,
    HARD_LINK: stat.S_IFREG,
    b"D": stat.S_IFDIR,
}
_SPARSE_MAP = b"GNU.sparse.map"
_TIME = re.compile(rb"(-?)(\d+)(?:\.(\d{0,9})\d*)?")
_MAX_GLOBAL_RECORDS = 64

Records = dict[bytes, bytes]


class Member(Struct, gc=False):
    """`runs` is a sparse file's offsets and lengths in turn. `stored` is how many bytes the archive holds."""

    name: bytes
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    size: int
    stored: int
    link: bytes = b""
    is_hard_link: bool = False
    device: int = 0
    xattrs: Xattrs = ()
    runs: list[int] | None = None
    starts_export: bool = False


class TarReader:
    """`source` is uncompressed. `offset` is how far it has been read.

    A layer is read as container engines read it: it may lack its end marker or go on after it, and global
    records and empty ones do not count. Unless it is our own export, the names of its xattrs have no escapes, and
    a time before 1970 or out of range is zero.
    """

    def __init__(
        self, source: io.BufferedReader, job: Job, *, may_seek: bool = False, is_layer: bool = False
    ) -> None:
        self._is_layer = self._is_foreign_layer = is_layer
        self._source = source
        self._job = job
        self._may_seek = may_seek
        self._global: Records = {}
        self._metadata_bytes = 0
        self.offset = 0

    def members(self) -> Iterator[Member]:
        """Whatever the caller leaves unread of a member is skipped."""
        records: Records = {}
        while (block := self._source.read(BLOCK)) != _END:
            if not block and self._is_layer and not records:
                return
            try:
                member = self._member(block, records)
            except (ValueError, OverflowError) as error:
                if self.offset <= BLOCK:
                    raise InvalidInput("it is not a folder, a tar archive or an image") from error
                raise InvalidInput(f"the archive is corrupt near byte {self.offset:,}: {error}") from error
            if member:
                end = self.offset + member.stored
                self._job.expect(member.stored)
                yield member
                if rest := end - self.offset + (0 if self._is_layer else padding(end)):
                    self._skip(rest)
                if self._is_layer:
                    self.offset += len(self._source.read(padding(end)))
                records, self._metadata_bytes = {}, 0
        # Reading on also checks the compression's own checksum.
        may_go_on = False
        while rest_of_file := self._source.read(CHUNK_BYTES):
            self._job.count(0, len(rest_of_file))
            may_go_on |= self._is_layer and rest_of_file.startswith(_END)
            if not may_go_on and rest_of_file != bytes(len(rest_of_file)):
                raise InvalidInput(f"the archive is corrupt: data follows its end at byte {self.offset:,}")
        if records:
            raise EOFError

    def blob(self, member: Member) -> Blob:
        """Store the bytes of the member that was yielded last."""
        if member.runs is None and member.size <= CHUNK_BYTES:
            return blobs.write(self._job.batch, self._read(member.size))
        runs = [0, member.size] if member.runs is None else member.runs
        return blobs.patch(self._job.batch, Blob(), self._chunks(runs), member.size)

    def _chunks(self, runs: list[int]) -> Iterator[tuple[int, bytes]]:
        current, held = 0, b""
        for at, length in zip(runs[::2], runs[1::2], strict=True):
            end = at + length
            while at < end:
                number, inside = divmod(at, CHUNK_BYTES)
                if number != current:
                    yield current, held
                    current, held = number, b""
                data = self._read(min(end - at, CHUNK_BYTES - inside))
                held = held.ljust(inside, b"\0") + data
                at += len(data)
        yield current, held

    def _read(self, size: int) -> bytes:
        data = self._source.read(size)
        if len(data) < size:
            raise EOFError
        self.offset += size
        self._job.count(0, size)
        return data

    def _skip(self, size: int) -> None:
        if self._may_seek:
            self._source.seek(size, os.SEEK_CUR)
            self.offset += size
        else:
            for at in range(0, size, CHUNK_BYTES):
                self._read(min(CHUNK_BYTES, size - at))

    def _read_metadata(self, size: int) -> bytes:
        self._metadata_bytes += size + BLOCK
        if self._metadata_bytes > self._job.limits.metadata_bytes:
            limit = self._job.limits.metadata_bytes
            raise LimitExceeded(f"the headers near byte {self.offset:,} pass the limit of {limit:,} bytes")
        return self._read(size + padding(size))[:size]

    def _member(self, block: bytes, records: Records) -> Member | None:
        """None for a header that only adds to `records`."""
        if len(block) < BLOCK:
            raise EOFError if self.offset or not block or block[257:262] == b"ustar" else ValueError
        self.offset += BLOCK
        name, mode, uid, gid, size, mtime, total, flag, link, magic, major, minor, prefix = HEADER.unpack(
            block
        )
        if _number(total) != checksum(block):
            raise ValueError("a header does not match its checksum")
        if flag in _EXTENSIONS:
            self._extend(flag, self._read_metadata(_ranged(_number(size), 63)), records)
            return None
        self._job.count(1)
        name = name.partition(b"\0")[0]
        if prefix[0] and magic[:6] == USTAR[:6]:
            name = prefix.partition(b"\0")[0] + b"/" + name
        if flag not in _FILE_TYPES:
            raise InvalidInput(f"{show(name)} has the tar type {show(flag)}, which is no kind of file")
        stored = _number(size)
        member = Member(
            name, _number(mode) & 0o7777, _number(uid), _number(gid), _number(mtime) * 10**9, stored, stored
        )
        member.link = link.partition(b"\0")[0]
        member.is_hard_link = flag == HARD_LINK
        if self._global and not self._is_layer:
            records = self._global | records
        if records:
            self._is_foreign_layer &= records.get(b"comment") != EXPORT_COMMENT
            _apply(records, member, has_escapes=not self._is_foreign_layer)
        if self._is_foreign_layer and member.mtime_ns >> 63:
            member.mtime_ns = 0
        kind = _FILE_TYPES[flag]
        if kind == stat.S_IFREG and member.name.endswith(b"/") and not member.is_hard_link:
            kind = stat.S_IFDIR
        member.mode |= kind
        if kind in (stat.S_IFCHR, stat.S_IFBLK):
            member.device = os.makedev(_ranged(_number(major), 12), _ranged(_number(minor), 20))
        if member.is_hard_link or (kind != stat.S_IFREG and flag != b"D"):
            member.stored = 0
        elif flag == _OLD_SPARSE:
            self._read_old_map(block, member)
        elif b"GNU.sparse.major" in records:
            self._read_map(member, int(records.get(b"GNU.sparse.realsize", b"")))
        elif _SPARSE_MAP in records:
            size = int(records.get(b"GNU.sparse.size", b""))
            _set_runs(member, list(map(int, records[_SPARSE_MAP].split(b","))), size)
        if kind == stat.S_IFLNK and (not 0 < len(member.link) <= MAX_TARGET_BYTES or b"\0" in member.link):
            raise ValueError(f"the symlink {show(member.name[:200])} has an impossible target")
        _ranged(member.uid | member.gid, 32)
        _ranged(member.size | member.stored, 63)
        _ranged(abs(member.mtime_ns), 63)
        return member

    def _extend(self, flag: bytes, data: bytes, records: Records) -> None:
        if flag in _LONG_NAMES:
            records[_LONG_NAMES[flag]] = data.partition(b"\0")[0]
        elif flag == _GLOBAL:
            self._global |= _parse_records(data)
            self._global.pop(b"comment", None)
            if len(self._global) > _MAX_GLOBAL_RECORDS:
                raise ValueError("it has too many global records")
        elif flag != b"V":
            for key, value in _parse_records(data).items():
                if value or key.startswith(XATTR) or not self._is_layer:
                    records[key] = value

    def _read_map(self, member: Member, size: int) -> None:
        start = self.offset
        parts = [self._read_metadata(BLOCK)]
        count = _ranged(int(parts[0].partition(b"\n")[0]), 32)
        lines = parts[0].count(b"\n")
        while lines <= 2 * count:
            parts.append(self._read_metadata(BLOCK))
            lines += parts[-1].count(b"\n")
        member.stored -= self.offset - start
        _set_runs(member, list(map(int, b"".join(parts).split(b"\n")[1 : 1 + 2 * count])), size)

    def _read_old_map(self, header: bytes, member: Member) -> None:
        parts, continued = [header[386:482]], header[482]
        while continued:
            block = self._read_metadata(BLOCK)
            parts.append(block[:504])
            continued = block[504]
        fields = b"".join(parts)
        runs = [_number(fields[at : at + 12]) for at in range(0, len(fields), 12) if fields[at]]
        _set_runs(member, runs, _number(header[483:495]))


def _number(field: bytes) -> int:
    if field[0] < 0x80:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    return int.from_bytes(field, signed=True) if field[0] == 0xFF else int.from_bytes(field[1:])


def _ranged(number: int, bits: int) -> int:
    if number >> bits:
        raise ValueError("a number in a header is out of range")
    return number


def _parse_records(data: bytes) -> Records:
    records: Records = {}
    runs = []
    at = 0
    while at < len(data):
        space = data.index(b" ", at, at + 20)
        end = at + int(data[at:space])
        key, equals, value = data[space + 1 : end - 1].partition(b"=")
        if not space < end <= len(data) or not equals or data[end - 1] != ord("\n"):
            raise ValueError("a pax record is malformed")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            runs.append(value)
        records[key] = value
        at = end
    if runs:
        records[_SPARSE_MAP] = b",".join(runs)
    return records


def _apply(records: Records, member: Member, *, has_escapes: bool) -> None:
    xattrs = []
    for key, value in records.items():
        if key == b"mtime":
            if not (time := _TIME.fullmatch(value)):
                raise ValueError("a time is malformed")
            member.mtime_ns = int(time[1] + time[2] + (time[3] or b"").ljust(9, b"0"))
        elif key == b"path":
            member.name = value
        elif key == b"linkpath":
            member.link = value
        elif key == b"size":
            member.size = member.stored = int(value)
        elif key == b"uid":
            member.uid = int(value)
        elif key == b"gid":
            member.gid = int(value)
        elif key == b"comment":
            member.starts_export = value == EXPORT_COMMENT
        elif key.startswith(XATTR):
            name = key[len(XATTR) :]
            name = name.replace(b"%3D", b"=").replace(b"%25", b"%") if has_escapes else name
            if len(name) > MAX_NAME_BYTES or b"\0" in name or len(value) > MAX_XATTR_BYTES:
                raise ValueError(f"the xattr {show(name[:80])} is larger than Linux allows, or misnamed")
            xattrs.append((name, value))
    member.name = records.get(b"GNU.sparse.name", member.name)
    if xattrs:
        member.xattrs = kept_xattrs(dict(xattrs).items())


def _set_runs(member: Member, runs: list[int], size: int) -> None:
    reached = 0
    for offset, length in zip(runs[::2], runs[1::2], strict=True):
        if offset < reached or length < 0:
            raise ValueError("a sparse map is out of order")
        reached = offset + length
    if reached > size or sum(runs[1::2]) != member.stored:
        raise ValueError("a sparse map does not match its file")
    member.runs, member.size = runs, size
