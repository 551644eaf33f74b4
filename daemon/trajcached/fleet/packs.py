"""A pack: an index, then frames. A frame is a run of neighbouring objects, compressed together.

A pack is named by the digest of its index, which lists the digest of every object, so each part of it
can be read and checked alone. Frames of trees, file indexes and link tables come first.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate

import msgspec
import zstandard
from msgspec import Struct

from trajcache.errors import Damaged
from trajcache.hashing import Domain, encode
from trajcache.names import Name
from trajfs.objects import KEY_BYTES, Kind
from trajfs.pieces import split

FRAME_BYTES = 256 << 10
PACK_BYTES = 16 << 20
LARGE_PACK_BYTES = 1 << 20
LARGE_PACKS = "packs/large"

_MOST_INDEX_BYTES = 128 << 20
_MOST_PACK_BYTES = 2 << 30
_MOST_FRAME_BYTES = {True: 128 << 20, False: 1 << 20}
_LEVEL = 1
_INDEX = Domain("pack index")
_decode_objects = msgspec.msgpack.Decoder(list[bytes]).decode


class PackName(Name):
    """The digest of the index, the size of the index and the size of the whole pack."""

    __slots__ = ()
    spelling = re.compile("[0-9a-f]{64}-[1-9][0-9]{0,8}-[1-9][0-9]{0,11}")
    noun = "pack name"

    @property
    def index_size(self) -> int:
        return int(self.split("-")[1])

    @property
    def size(self) -> int:
        return int(self.split("-")[2])

    @property
    def is_large(self) -> bool:
        return self.size >= LARGE_PACK_BYTES

    @property
    def path(self) -> str:
        return f"{LARGE_PACKS if self.is_large else 'packs/small'}/{self}"


class Frame(Struct, frozen=True):
    keys: bytes
    data: bytes


class PackIndex(Struct, frozen=True, array_like=True, dict=True):
    """`needs` is the packs that hold what this one's objects point to. `frames` gives each one's size and keys."""

    needs: tuple[str, ...]
    metadata_frames: int
    frames: tuple[tuple[int, bytes], ...]

    @cached_property
    def offsets(self) -> list[int]:
        """Where each frame starts, counted from the end of the index, and then where the last one ends."""
        return [0, *accumulate(size for size, _ in self.frames)]

    def keys(self, frame: int) -> list[bytes]:
        return list(split(self.frames[frame][1], KEY_BYTES))


decode_index = msgspec.msgpack.Decoder(PackIndex).decode


def make_frame(objects: list[tuple[bytes, bytes]]) -> Frame:
    data = zstandard.compress(encode([data for _, data in objects]), _LEVEL)
    return Frame(b"".join(key for key, _ in objects), data)


def make_pack(needs: Iterable[str], metadata: list[Frame], chunks: list[Frame]) -> tuple[PackName, bytes]:
    frames = metadata + chunks
    index = PackIndex(tuple(sorted(needs)), len(metadata), tuple((len(f.data), f.keys) for f in frames))
    head = encode(index)
    data = b"".join([head, *(frame.data for frame in frames)])
    return PackName(f"{_INDEX.of_bytes(head).hex()}-{len(head)}-{len(data)}"), data


def check_name(name: PackName) -> None:
    if not name.index_size < min(name.size, _MOST_INDEX_BYTES) or name.size > _MOST_PACK_BYTES:
        raise Damaged(f"{name.path} on the remote has an impossible size")


def read_index(name: PackName, head: bytes) -> PackIndex:
    try:
        index: PackIndex | None = decode_index(head) if name.startswith(_INDEX.of_bytes(head).hex()) else None
    except msgspec.DecodeError:
        index = None
    if not (
        index
        and index.offsets[-1] + len(head) == name.size
        and 0 <= index.metadata_frames <= len(index.frames)
        and all(map(PackName.spelling.fullmatch, index.needs))
        and all(_is_plausible(*frame, at < index.metadata_frames) for at, frame in enumerate(index.frames))
    ):
        raise Damaged(f"the index of {name.path} on the remote is damaged")
    return index


def _is_plausible(size: int, keys: bytes, is_metadata: bool) -> bool:
    letters = b"itl" if is_metadata else Kind.CHUNK.letter
    whole = not len(keys) % KEY_BYTES and not keys[::KEY_BYTES].strip(letters)
    return whole and 0 < size <= _MOST_FRAME_BYTES[is_metadata]


def read_frame(name: PackName, index: PackIndex, frame: int, data: memoryview) -> list[tuple[bytes, bytes]]:
    """A frame's keys and objects. The caller checks each object's digest."""
    try:
        if not 0 < zstandard.frame_content_size(data) <= _MOST_FRAME_BYTES[frame < index.metadata_frames]:
            raise ValueError
        return list(zip(index.keys(frame), _decode_objects(zstandard.decompress(data)), strict=True))
    except (zstandard.ZstdError, ValueError):
        raise Damaged(f"{name.path} on the remote is damaged in frame {frame}") from None
