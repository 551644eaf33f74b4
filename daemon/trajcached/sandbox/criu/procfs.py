"""What /proc says about a sandbox's processes, read from outside."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from trajcached.sandbox.inside.processes import read

_ESCAPE = re.compile(rb"\\([0-7]{3})")
DELETED = b" (deleted)"


class MountRow(NamedTuple):
    id: int
    device: bytes
    root: bytes
    point: bytes
    kind: bytes


class Mapping(NamedTuple):
    """`link` leads to the mapped file. Its `path` ends with DELETED if it has lost its name."""

    link: str
    path: bytes
    is_shared: bool


class Descriptor(NamedTuple):
    """`details` is the text of its fdinfo."""

    link: str
    target: bytes
    details: bytes


def field(text: bytes, name: bytes) -> bytes:
    """From a file of `name: value` lines."""
    found = re.search(rb"^%s:[ \t]*(.*)" % name, text, re.MULTILINE)
    return found[1] if found else b""


def mounts(process: str) -> list[MountRow]:
    rows = (line.split(b" ") for line in read(f"{process}/mountinfo").splitlines())
    return [
        MountRow(int(row[0]), row[2], row[3], _unescape(row[4]), row[row.index(b"-") + 1]) for row in rows
    ]


def mount_id(link: str) -> int:
    descriptor = os.open(link, os.O_PATH)
    try:
        return int(field(read(f"/proc/thread-self/fdinfo/{descriptor}"), b"mnt_id"))
    finally:
        os.close(descriptor)


def mappings(process: str) -> list[Mapping]:
    """One for each file, and one more if it is mapped both shared and privately."""
    found = {}
    for line in read(f"{process}/maps").splitlines():
        span, permissions, _, _, _, *name = line.split(maxsplit=5)
        if name and name[0].startswith(b"/"):
            found[name[0], permissions.endswith(b"s")] = span
    listed = []
    for (path, is_shared), span in found.items():
        start, end = (int(address, 16) for address in span.split(b"-"))
        listed.append(
            Mapping(f"{process}/map_files/{start:x}-{end:x}", path.replace(rb"\012", b"\n"), is_shared)
        )
    return listed


def descriptors(process: str) -> Iterator[Descriptor]:
    for number in os.listdir(f"{process}/fd"):
        link = f"{process}/fd/{number}"
        # A keeper without other processes is not frozen, and may be closing the pipes of the last one.
        with contextlib.suppress(FileNotFoundError):
            yield Descriptor(link, os.readlink(link.encode()), read(f"{process}/fdinfo/{number}"))


def _unescape(path: bytes) -> bytes:
    return _ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), path)
