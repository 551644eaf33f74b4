"""Watches and digests a tree, folder by folder.

A whole tree is scanned in a process of its own, which adds its watches to the caller's inotify descriptor.
In a thread, each of its many system calls could wait behind any other thread for the interpreter.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Collection, Iterable

import msgspec

from trajcache.errors import Unavailable
from trajcache.hashing import Domain

_CREATED_OR_REMOVED = 0x40 | 0x80 | 0x100 | 0x200
_WRITTEN = 0x2 | 0x4 | 0x8
_SELF_GONE = 0x400 | 0x800
_ONLY_FOLDERS = 0x1000000
UNWATCHED = -1

_FOLDER = Domain("host folder")
_IGNORED = re.compile(rb"/(__pycache__|share/(doc|doc-base|gtk-doc|info|man))\Z")
_libc = ctypes.CDLL(None)


class Folder(msgspec.Struct, array_like=True, gc=False):
    watch: int
    digest: bytes
    children: list[bytes]


def add_watch(inotify: int, path: bytes) -> int:
    """UNWATCHED when there are no watches left."""
    return int(
        _libc.inotify_add_watch(inotify, path, _CREATED_OR_REMOVED | _WRITTEN | _SELF_GONE | _ONLY_FOLDERS)
    )


def identity(status: os.stat_result) -> tuple[int, ...]:
    """No program can set the change time, so it shows even an overwrite that keeps the size and mtime."""
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def scan_folder(inotify: int, path: bytes, skipped: Collection[bytes]) -> Folder:
    watch = add_watch(inotify, path)  # first, so that no change falls between the scan and the watch
    entries: list[tuple[bytes | int, ...]] = []
    children = []
    try:
        with os.scandir(path) as listing:
            for entry in listing:
                try:
                    if not entry.is_dir(follow_symlinks=False):
                        entries.append((entry.name, *identity(entry.stat(follow_symlinks=False))))
                    elif entry.path not in skipped and not _IGNORED.search(entry.path):
                        children.append(entry.path)
                except (FileNotFoundError, PermissionError):
                    entries.append((entry.name,))
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        # Its parent's watch tells when that changes.
        return Folder(max(watch, 0), _FOLDER.of(path), [])
    return Folder(watch, _FOLDER.of(path, mode, sorted(entries)), children)


def scan_trees(inotify: int, roots: Iterable[bytes], skipped: Collection[bytes]) -> dict[bytes, Folder]:
    folders = {}
    waiting = list(roots)
    while waiting:
        path = waiting.pop()
        folders[path] = scan_folder(inotify, path, skipped)
        waiting += folders[path].children
    return folders


def scan_trees_apart(inotify: int, roots: list[bytes], skipped: Collection[bytes]) -> dict[bytes, Folder]:
    answer = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgspec.msgpack.encode((inotify, roots, list(skipped))),
        stdout=subprocess.PIPE,
        pass_fds=[inotify] if inotify >= 0 else [],
        start_new_session=True,
    )
    if answer.returncode:
        raise Unavailable(f"the scan of the host's programs ended with status {answer.returncode}; try again")
    return msgspec.msgpack.decode(answer.stdout, type=dict[bytes, Folder])


if __name__ == "__main__":
    _request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[int, list[bytes], set[bytes]])
    sys.stdout.buffer.write(msgspec.msgpack.encode(scan_trees(*_request)))
