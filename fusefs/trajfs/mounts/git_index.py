"""Git's index, which holds the ctime and inode number of each tracked file."""

import hashlib
import posixpath
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache

from trajcache.errors import InvalidInput, NotFound
from trajfs import blobs, trees
from trajfs.diff import Change
from trajfs.objects import Blob, Entry
from trajfs.store import Reader
from trajfs.trees import join

DOT_GIT = b".git"

# A file's ctime in ns, and the low 32 bits of its inode number.
Stamp = tuple[int, int]

_HEADER = struct.Struct(">4sII")
# Each entry begins with its ctime, mtime, device, inode, mode, owner and size.
_STATUS = struct.Struct(">10I")
_EXTENDED, _NAME_LENGTH = 0x4000, 0xFFF
_SECOND_NS, _LOW = 10**9, 0xFFFFFFFF
_LARGEST_INDEX, _LONGEST_POINTER = 1 << 30, 4096


class Index:
    """`places` has the offset of each entry, by its path in the work tree. A damaged index has none.

    One that `is_split` keeps most entries in a second file, which is named by its own hash.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.places: dict[bytes, int] = {}
        self.is_split = False
        self._hash = "sha1"
        # The file does not say which hash its repository uses.
        for self._hash in ("sha1", "sha256"):
            try:
                self._parse(hashlib.new(self._hash).digest_size)
                return
            except (ValueError, IndexError, struct.error):
                self.places = {}

    def _parse(self, hash_bytes: int) -> None:
        data, places, name = self.data, self.places, b""
        signature, version, count = _HEADER.unpack_from(data)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError
        at, fixed = _HEADER.size, _STATUS.size + hash_bytes + 2
        for _ in range(count):
            flags = data[at + fixed - 2] << 8 | data[at + fixed - 1]
            start = at + fixed + (2 if flags & _EXTENDED else 0)
            if version == 4:
                dropped = data[start] & 0x7F
                while data[start] & 0x80:
                    start += 1
                    dropped = (dropped + 1) << 7 | data[start] & 0x7F
                end = data.index(0, start + 1)
                name, following = name[: len(name) - dropped] + data[start + 1 : end], end + 1
            else:
                end = data.index(0, start)
                name, following = data[start:end], at + (end - at + 8 & ~7)
            if flags & _NAME_LENGTH not in (len(name), _NAME_LENGTH):
                raise ValueError
            places[name], at = at, following
        is_split = False
        while at < len(data) - hash_bytes:
            is_split |= data[at : at + 4] == b"link"
            at += 8 + int.from_bytes(data[at + 4 : at + 8])
        if at != len(data) - hash_bytes:
            raise ValueError
        self.is_split = is_split

    @cached_property
    def folders(self) -> set[bytes]:
        """Those that lead to a tracked file."""
        folders = {b""}
        for path in self.places:
            while (path := path.rpartition(b"/")[0]) not in folders:
                folders.add(path)
        return folders

    def may_take_as_clean(self, name: bytes, file: Entry | None) -> bool:
        """Whether nothing but its stamp can tell git that this file has changed."""
        if file is None or file.listing is not None or name not in self.places:
            return False
        status = _STATUS.unpack_from(self.data, self.places[name])
        size = file.blob.size if file.blob else len(file.target)
        return bool(status[2] == file.mtime_ns // _SECOND_NS & _LOW and status[9] == size & _LOW)

    def differences(self, other: bytes) -> dict[bytes, bytes]:
        """The status that each entry has in a restamped copy, by its status here, where the two differ."""
        data, size = self.data, _STATUS.size
        pairs = ((data[at : at + size], other[at : at + size]) for at in self.places.values())
        return {ours: theirs for ours, theirs in pairs if ours != theirs}

    def restamped(
        self,
        stamps: Callable[[bytes, Stamp], tuple[Stamp, Stamp] | None],
        known: Mapping[bytes, bytes],
        unknown: Iterable[bytes] = (),
    ) -> bytes:
        """A copy whose entries agree with each file's new stamp exactly as far as they agreed with its old one.

        `stamps` is given an entry's name and stamp, and gives those two of its file. `known` are `differences`
        that save asking, except for the `unknown` names.
        """
        data, size, asked = self.data, _STATUS.size, set(unknown)
        copy = bytearray(data)
        for name, at in self.places.items():
            if name not in asked and (status := known.get(data[at : at + size])):
                copy[at : at + size] = status
                continue
            seconds, nanoseconds, *middle, inode, mode, uid, gid, length = _STATUS.unpack_from(data, at)
            if pair := stamps(name, (seconds * _SECOND_NS + nanoseconds, inode)):
                old, new = (
                    (ctime // _SECOND_NS & _LOW, ctime % _SECOND_NS, number) for ctime, number in pair
                )
                seconds, nanoseconds, inode = map(_carried, (seconds, nanoseconds, inode), old, new)
                _STATUS.pack_into(copy, at, seconds, nanoseconds, *middle, inode, mode, uid, gid, length)
        if copy == data:
            return data
        digest = hashlib.new(self._hash)
        body = len(data) - digest.digest_size
        # With `index.skipHash`, git leaves zeros there.
        if any(data[body:]):
            digest.update(copy[:body])
            copy[body:] = digest.digest()
        return bytes(copy)


def _carried(recorded: int, old: int, new: int) -> int:
    return new if recorded == old else recorded ^ 1 if recorded == new else recorded


def read(reader: Reader, blob: Blob) -> Index:
    is_index = blob.size <= _LARGEST_INDEX and blobs.read(reader, blob, 0, 4) == b"DIRC"
    return Index(blobs.read(reader, blob) if is_index else b"")


# For what is in the store, by the store itself.
read_stored = lru_cache(16)(read)


def index_of(reader: Reader, root: Entry, work_tree: bytes) -> tuple[bytes, Entry] | None:
    """The path and entry of the index that git uses in this folder, if the folder has a `.git`."""
    try:
        path, entry = trees.resolve(reader, root, join(work_tree, DOT_GIT))
        if entry and entry.blob and entry.blob.size <= _LONGEST_POINTER:
            pointer = blobs.read(reader, entry.blob).removeprefix(b"gitdir: ").rstrip(b"\r\n")
            path = posixpath.join(work_tree, pointer)
        path, entry = trees.resolve(reader, root, path + b"/index")
    except (NotFound, InvalidInput):
        return None
    return (path, entry) if entry and entry.blob else None


def in_work_trees(reader: Reader, changes: Iterable[Change]) -> Iterator[tuple[bytes, Change]]:
    """Of changes that come parents first, those to files in a work tree, each with the innermost one."""
    work_trees: list[bytes] = []
    for change in changes:
        path, _, new = change
        while work_trees and not path.startswith(work_trees[-1]):
            work_trees.pop()
        if new and new.listing is not None:
            if trees.find(reader, new.listing, DOT_GIT):
                work_trees.append(path and path + b"/")
        elif new and work_trees and DOT_GIT not in path.split(b"/"):
            yield work_trees[-1][:-1], change


def would_notice(reader: Reader, root: Entry, changes: list[Change]) -> bool:
    """Whether git could answer otherwise if these changes, which lead to `root`, gave files other stamps."""
    if any(change.in_content and is_index_path(change.path) for change in changes):
        return True
    indexes: dict[bytes, Index] = {}
    for work_tree, change in in_work_trees(reader, changes):
        if work_tree not in indexes:
            found = index_of(reader, root, work_tree)
            indexes[work_tree] = read(reader, found[1].blob or Blob()) if found else Index(b"")
        index = indexes[work_tree]
        if index.is_split or index.may_take_as_clean(change.path[len(work_tree) :].lstrip(b"/"), change.new):
            return True
    return False


def is_index_path(path: bytes) -> bool:
    return path.endswith(b"/index")
