"""The journal that lets a user's writes on the fuse driver outlive their server."""

import os
import struct
from pathlib import Path

import msgspec

from trajfs.host_files import write_all
from trajfs.mounts.protocol import JOURNAL_FILE, Drafts, decode_drafts, encode

_LENGTH = struct.Struct("<I")
_COMPACT_ABOVE_BYTES = 32 << 20


class Journal:
    """Each step is one filesystem call's changes, and counts whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL_FILE
        self.fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._end = 0
        self._limit = _COMPACT_ABOVE_BYTES

    @property
    def is_long(self) -> bool:
        return self._end > self._limit

    def append(self, step: Drafts) -> None:
        self._end = _write(self.fd, step, self._end)

    def restart(self, everything: Drafts) -> None:
        self._limit *= 2  # in case this fails
        draft = self._path.with_suffix(".new")
        with draft.open("wb") as file:
            end = _write(file.fileno(), everything, 0)
            os.fsync(file.fileno())
            draft.rename(self._path)
            os.dup2(file.fileno(), self.fd, inheritable=False)
        self._end, self._limit = end, max(_COMPACT_ABOVE_BYTES, 4 * end)


def replay(folder: Path) -> Drafts:
    """The changes that a journal records, up to its last whole step."""
    path = folder / JOURNAL_FILE
    data = memoryview(path.read_bytes() if path.exists() else b"")
    total = Drafts(0)
    while len(data) > _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        try:
            step = decode_drafts(data[_LENGTH.size : end])
        except msgspec.DecodeError:
            break
        data = data[end:]
        total.root = step.root
        for id, draft in step.nodes.items():
            if earlier := total.nodes.get(id):
                earlier.chunks.update(draft.chunks)
                earlier.children.update(draft.children)
                draft.chunks, draft.children = earlier.chunks, earlier.children
            total.nodes[id] = draft
        for id in step.dropped:
            total.nodes.pop(id, None)
    for draft in total.nodes.values():
        draft.chunks = {number: slot for number, slot in draft.chunks.items() if slot >= 0}
    return total


def _write(fd: int, step: Drafts, offset: int) -> int:
    data = encode(step)
    write_all(fd, _LENGTH.pack(len(data)) + data, offset)
    return offset + _LENGTH.size + len(data)
