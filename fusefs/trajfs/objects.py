"""The stored objects and how each is hashed. Changing anything here changes the store format."""

import stat
import zlib
from enum import Enum

from msgspec import Struct

from trajcache.hashing import Domain

FORMAT_VERSION = 1
CHUNK_BYTES = 64 * 1024
INDEX_FANOUT = 128
DIGEST_BYTES = 32
# Stands for a chunk of zeros, or an index of such chunks. Nothing is stored under it.
HOLE = bytes(DIGEST_BYTES)
KEY_BYTES = 1 + DIGEST_BYTES
MAX_DEPTH = 256
# Linux's own limits.
MAX_NAME_BYTES = 255
MAX_TARGET_BYTES = 4095
MAX_XATTR_BYTES = 65536
MAX_SYMLINKS = 40


class Kind(Enum):
    """An object's key is its kind's letter followed by its digest."""

    CHUNK = b"c"
    INDEX = b"i"
    TREE = b"t"
    LINKS = b"l"

    def __init__(self, letter: bytes) -> None:
        self.letter = letter
        self.digest = Domain(self.name.lower()).of_bytes


_KINDS = {kind.letter: kind for kind in Kind}


def kind_of(key: bytes) -> Kind | None:
    return _KINDS.get(key[:1])


class Blob(Struct, frozen=True, array_like=True, gc=False):
    """A file's bytes. `holes` counts its chunks of zeros."""

    digest: bytes = HOLE
    size: int = 0
    holes: int = 0


class Listing(Struct, frozen=True, array_like=True, gc=False):
    """A directory's entries, or one part of a large directory's.

    `node` is the stored object, times included; `content` is the same entries hashed without times.
    `names` and `subdirs` count direct entries. `entries`, `size` and `holes` total everything beneath.
    """

    node: bytes = b""
    content: bytes = b""
    names: int = 0
    subdirs: int = 0
    entries: int = 0
    size: int = 0
    holes: int = 0


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """One name in a directory. `mode` includes the file type, and `xattrs` is sorted.

    Only a regular file has `blob`, a directory `listing`, a symlink `target` and a device `device`.
    Hard links repeat the whole entry, with `links` set to the size of their group.
    `ctime_ns` and `inode` (its low 32 bits) are kept as the writer saw them, because git's index compares both.
    """

    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    inode: int = 0
    links: int = 1
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    blob: Blob | None = None
    listing: Listing | None = None
    target: bytes = b""
    device: int = 0

    def content(self) -> tuple[object, ...]:
        """The fields that a content name covers."""
        if self.blob is not None:
            body: object = (self.blob.digest, self.blob.size)
        elif self.listing is not None:
            body = self.listing.content
        else:
            body = self.target or self.device
        return self.mode, self.uid, self.gid, self.links, self.xattrs, body


def is_name(name: bytes) -> bool:
    """Whether a directory can hold it."""
    return 0 < len(name) <= MAX_NAME_BYTES and name not in (b".", b"..") and 47 not in name and 0 not in name


def inode_for(path: bytes) -> int:
    """An inode number for a file that no step made, the same on every machine."""
    return zlib.crc32(path) or 1


def new_directory(path: bytes, permissions: int = 0o755, time_ns: int = 0) -> Entry:
    return Entry(stat.S_IFDIR | permissions, 0, 0, time_ns, time_ns, inode_for(path), listing=Listing())
