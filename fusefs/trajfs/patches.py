"""A rewritten tree object is stored as its difference from an older one, its base.

A step that changes one file rewrites a node or two for each folder above it, and nearly all of each node stays
the same. Only the bytes on disk differ: the object's key and what a reader gets are those of the whole node.
"""

import zlib
from contextlib import suppress
from typing import Any

import lmdb
from zlib_ng import zlib_ng

from trajfs.objects import DIGEST_BYTES, Kind

_TREE = Kind.TREE.letter
# MessagePack never uses this byte, so no whole node starts with it.
_MARK = b"\xc1"
_HEAD_BYTES = len(_MARK) + DIGEST_BYTES
_HALF = DIGEST_BYTES // 2
_RAW_DEFLATE = -15
_SMALLEST_BYTES = 256


def base_of(key: bytes, stored: bytes) -> bytes | None:
    """The key of the base, if these stored bytes are a patch."""
    is_patch = stored.startswith(_MARK) and key.startswith(_TREE)
    return _TREE + stored[len(_MARK) : _HEAD_BYTES] if is_patch else None


def apply(patch: bytes, base: bytes | None) -> bytes:
    """A patch that cannot be applied comes back as it is, and so fails its digest like any damaged object."""
    if base:
        with suppress(zlib.error):
            return zlib.decompressobj(_RAW_DEFLATE, base).decompress(patch[_HEAD_BYTES:])
    return patch


class Patches:
    """Works inside the caller's write transaction, so a base cannot go while a patch is made for it."""

    def __init__(self, objects: Any, uses: Any) -> None:
        self._objects, self._uses = objects, uses

    def put(self, txn: "lmdb.Transaction[bytes]", key: bytes, data: bytes, like: bytes) -> None:
        """Store a node as a patch, if it is new and that halves it. `like` is the key of the node it replaces."""
        if len(data) < _SMALLEST_BYTES or not (base := txn.get(like, db=self._objects)):
            return
        # A base is always whole, so that a read costs two lookups however long the history.
        if older := base_of(like, base):
            like, base = older, txn.get(older, b"", db=self._objects)
        if Kind.TREE.digest(base) != like[1:]:
            return
        deflater = zlib_ng.compressobj(wbits=_RAW_DEFLATE, memLevel=4, zdict=base)
        patch = _MARK + like[1:] + deflater.compress(data) + deflater.flush()
        if len(patch) <= len(data) // 2 and txn.put(key, patch, overwrite=False, db=self._objects):
            txn.put(_use(like, key), b"", db=self._uses)

    def is_base(self, txn: "lmdb.Transaction[bytes]", key: bytes) -> bool:
        return key.startswith(_TREE) and self._first_use(txn, key) is not None

    def detach(self, txn: "lmdb.Transaction[bytes]", key: bytes) -> None:
        """Call before an object is deleted. Its patches are made whole: damage may have missed what they copy."""
        if not key.startswith(_TREE):
            return
        stored = txn.get(key, b"", db=self._objects)
        if base := base_of(key, stored):
            txn.delete(_use(base, key), db=self._uses)
        while use := self._first_use(txn, key):
            txn.delete(use, db=self._uses)
            with txn.cursor(self._objects) as found:
                if found.set_range(_TREE + use[_HALF:]) and base_of(found.key(), found.value()) == key:
                    found.put(found.key(), apply(found.value(), stored))

    def _first_use(self, txn: "lmdb.Transaction[bytes]", base: bytes) -> bytes | None:
        with txn.cursor(self._uses) as cursor:
            cursor.set_range(prefix := _use(base, b""))
            return cursor.key() if cursor.key().startswith(prefix) else None


def _use(base: bytes, patch: bytes) -> bytes:
    return base[1:][:_HALF] + patch[1:][:_HALF]
