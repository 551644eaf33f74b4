"""Writes to the host's files that are whole, or survive a power cut."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path


def sync_path(path: Path, sync: Callable[[int], None] = os.fsync) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes) -> None:
    """All or nothing. Only its owner may read it."""
    draft = path.with_suffix(".new")
    with open(draft, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
    sync_path(path.parent)


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    """A short write is followed by one that says why."""
    while (written := os.pwrite(fd, data, offset)) < len(data):
        data, offset = data[written:], offset + written
