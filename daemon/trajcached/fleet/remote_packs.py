"""The remote's packs and manifests, as far as reading and sending both need them."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from trajcache.errors import Damaged, InvalidInput, Unavailable
from trajcache.hashing import encode
from trajcache.names import StateId
from trajcached.fleet import packs
from trajcached.fleet.bucket import STOPPING, Bucket
from trajcached.fleet.locations import Locations
from trajcached.fleet.packs import PackName
from trajfs.state import State

T = TypeVar("T")
R = TypeVar("R")

_MOST_MANIFEST_BYTES = 16 << 20
_READ_WHOLE_BYTES = 128 << 10
_MOST_INDEX_BYTES = 1 << 30
_MOST_HELD_BYTES = 64 << 20
_REQUESTS_AT_ONCE = 16


class Manifest(Struct, frozen=True, array_like=True):
    """A state, and every pack that it needs. It is unsigned, because the state id proves it."""

    state: State
    packs: tuple[str, ...]


def manifest_path(state_id: StateId) -> str:
    return "states/" + state_id.replace(".", "/")


class RemotePacks:
    def __init__(self, bucket: Bucket, locations: Locations) -> None:
        self.bucket, self.locations = bucket, locations
        self.closed = bucket.closed
        self._requests = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "remote")

    def check_open(self) -> None:
        if self.closed.is_set():
            raise Unavailable(STOPPING)

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Make small requests side by side. `request` must not call this in turn."""
        self.check_open()
        items = list(items)
        return list(self._requests.map(request, items) if len(items) > 1 else map(request, items))

    def manifest(self, state_id: StateId) -> tuple[State, list[PackName]] | None:
        data = self.bucket.get(manifest_path(state_id), _MOST_MANIFEST_BYTES)
        if data is None:
            return None
        with suppress(msgspec.DecodeError, InvalidInput):
            manifest = msgspec.msgpack.decode(data, type=Manifest)
            if manifest.state.id == state_id:
                return manifest.state, list(map(PackName, manifest.packs))
        raise Damaged(f"the manifest of state {state_id[:12]} on the remote is damaged")

    def put_manifest(self, state: State, names: Iterable[PackName]) -> None:
        self.bucket.put(manifest_path(state.id), encode(Manifest(state, tuple(sorted(map(str, names))))))

    def learn(self, names: Iterable[PackName], *, lenient: bool = False) -> dict[PackName, memoryview]:
        """Read the indexes that the locations lacks. Returns the frames of small packs, which came along."""
        new = {name for name in names if not self.locations.knows(name)}
        if sum(name.index_size for name in new) > _MOST_INDEX_BYTES:
            if lenient:
                return {}
            raise Damaged(f"the indexes of its packs take more than {_MOST_INDEX_BYTES >> 20} MiB")
        small = [name for name in new if name.size <= _READ_WHOLE_BYTES]
        whole = set(small[: _MOST_HELD_BYTES // _READ_WHOLE_BYTES])

        def read(name: PackName) -> tuple[PackName, memoryview] | None:
            try:
                packs.check_name(name)
                end = name.size if name in whole else name.index_size
                data = self.bucket.read(name.path, name.size, 0, end)
                packs.read_index(name, data[: name.index_size].tobytes())
            except Damaged:
                if lenient:
                    return None
                raise
            return name, data

        found = list(filter(None, self.each(read, new)))
        self.locations.add((name, data[: name.index_size].tobytes()) for name, data in found)
        return {name: data[name.index_size :] for name, data in found if name in whole}

    def close(self) -> None:
        self.closed.set()
        self._requests.shutdown(cancel_futures=True)
