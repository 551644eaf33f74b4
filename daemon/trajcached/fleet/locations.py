"""Which packs of the remote hold each object. It is kept in the store, so it outlives a restart."""

from collections.abc import Iterable
from functools import lru_cache

import msgspec

from trajcache.hashing import encode
from trajcached.fleet.packs import PackIndex, PackName, decode_index
from trajfs.store import Store

_ID_BYTES = 16
_CACHED_INDEXES = 256
_decode_pack = msgspec.msgpack.Decoder(tuple[str, bytes]).decode


def _id(name: PackName) -> bytes:
    return bytes.fromhex(name[: 2 * _ID_BYTES])


class Locations:
    """Safe in any thread. What it says comes from the remote, so it is a hint until the bytes are checked."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._places = store.table("remote objects", dupsort=True, dupfixed=True)
        self._packs = store.table("remote packs")
        self._pack = lru_cache(_CACHED_INDEXES)(self._read_pack)

    def has(self, key: bytes) -> bool:
        with self._store.env.begin(db=self._places) as txn:
            return txn.get(key) is not None

    def places(self, key: bytes) -> list[tuple[PackName, int]]:
        """Each pack that holds the object, and in which frame."""
        with self._store.env.begin() as txn, txn.cursor(self._places) as cursor:
            found = list(cursor.iternext_dup()) if cursor.set_key(key) else []
        return [(self._pack(place[:_ID_BYTES])[0], int.from_bytes(place[_ID_BYTES:])) for place in found]

    def knows(self, name: PackName) -> bool:
        with self._store.env.begin(db=self._packs, buffers=True) as txn:
            return txn.get(_id(name)) is not None

    def index(self, name: PackName) -> PackIndex:
        return self._pack(_id(name))[1]

    def add(self, heads: Iterable[tuple[PackName, bytes]], *, supersede: bool = False) -> None:
        """Note packs, each with its checked index. With `supersede`, forget their objects' other places."""
        packs = {_id(name): (name, head) for name, head in heads}
        places: list[tuple[bytes, bytes]] = []
        for pack_id, (_, head) in packs.items():
            index = decode_index(head)
            for frame in range(len(index.frames)):
                place = pack_id + frame.to_bytes(4)
                places += [(key, place) for key in index.keys(frame)]
        if packs:
            places.sort()
            with self._store.writing() as txn, txn.cursor(self._places) as cursor:
                for key, _ in places if supersede else ():
                    txn.delete(key, db=self._places)
                cursor.putmulti(places)
                for pack_id, (name, head) in packs.items():
                    txn.put(pack_id, encode((str(name), head)), db=self._packs)

    def _read_pack(self, pack_id: bytes) -> tuple[PackName, PackIndex]:
        with self._store.env.begin(db=self._packs) as txn:
            name, head = _decode_pack(txn.get(pack_id) or b"")
        return PackName(name), decode_index(head)
