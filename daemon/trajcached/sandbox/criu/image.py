"""A folder of CRIU's files, with what a restore must know beside them."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path

import msgspec
from msgspec import Struct

from trajcached.sandbox.criu.program import NotExact
from trajcached.sandbox.inside import linux
from trajcached.sandbox.steps import Caps

_NOTES, _VOLATILE_FILES = "trajcache-notes", "trajcache-volatile-files"
_PIECE_BYTES = 1 << 20


class FilesInUse(Struct, frozen=True):
    """Of the state's files, by their paths in its tree: the kinds of open or mapped ones that need care.

    `shared` are mapped, and must show later writes. `inodes` are the numbers that a process will look for again.
    `private` are the branch's own writes into entropy regions, which its forks do not get.
    """

    shared: frozenset[bytes]
    inodes: dict[bytes, int]
    private: frozenset[bytes]


class Notes(Struct, frozen=True):
    """`channel` and the keys of `keeper_files` are CRIU's names for what process 1 holds from outside."""

    keeper_build: str
    mount_points: list[bytes]
    channel: str
    keeper_files: dict[str, bytes]
    files: FilesInUse
    has_data_in_flight: bool
    last_pid: int
    has_network: bool
    caps: Caps


class Image:
    """It lies in a filesystem in memory that is mounted nowhere, and goes with the last reference to it."""

    def __init__(self) -> None:
        self.descriptor = linux.memory_folder()
        self.path = f"/proc/self/fd/{self.descriptor}"

    def __del__(self) -> None:
        if hasattr(self, "descriptor"):
            os.close(self.descriptor)

    @property
    def size(self) -> int:
        space = os.fstatvfs(self.descriptor)
        return (space.f_blocks - space.f_bfree) * space.f_frsize

    @cached_property
    def notes(self) -> Notes:
        try:
            return msgspec.msgpack.decode(Path(self.path, _NOTES).read_bytes(), type=Notes)
        except msgspec.DecodeError:
            raise NotExact("another release of TrajCache took it") from None

    def finished_files(self) -> tuple[list[str], bool]:
        """While CRIU writes it: the files that are complete, and whether those are all.

        It writes the pages of one process after another, and its statistics last.
        """
        names = os.listdir(self.path)
        if "stats-dump" in names:
            return [name for name in names if name != "stats-dump"], True
        return [
            f"pages-{number}.img" for number in range(1, sum(name.startswith("pages-") for name in names))
        ], False

    def write_notes(self, notes: Notes) -> None:
        Path(self.path, _NOTES).write_bytes(msgspec.msgpack.encode(notes))

    @property
    def has_volatile_files(self) -> bool:
        return os.path.getsize(f"{self.path}/{_VOLATILE_FILES}") > 0

    def volatile_files(self) -> Iterator[bytes]:
        with open(f"{self.path}/{_VOLATILE_FILES}", "rb") as file:
            yield from iter(partial(file.read, _PIECE_BYTES), b"")

    def write_volatile_files(self, stream: Iterable[bytes]) -> None:
        with open(f"{self.path}/{_VOLATILE_FILES}", "wb") as file:
            file.writelines(stream)
