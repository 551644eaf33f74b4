"""The system calls that Python lacks. Each releases the GIL and raises OSError."""

import ctypes
import errno
import os
import re
import signal
import struct
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from trajcache.errors import Refused

NOSUID, NODEV, NOATIME = 2, 4, 1024
# How the mount table names the source of each of our mounts.
SOURCE_PREFIX = "trajcache-"

_DETACH, _NOFOLLOW = 2, 8
_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_OPEN_TREE_CLONE, _MOVE_MOUNT_FROM_FD = 1, 4
_PUNCH_HOLE_KEEPING_SIZE = 3
_WAIT_THEN_WRITE = 3
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MAX_HANDLE_BYTES = 128
# FAN_CLOEXEC, FAN_NONBLOCK, FAN_UNLIMITED_MARKS, FAN_REPORT_FID and FAN_REPORT_DFID_NAME.
_NOTICES_BY_HANDLE_AND_NAME = 0x1 | 0x2 | 0x20 | 0x200 | 0xC00
_FAN_MARK_ADD, _FAN_MARK_FLUSH = 0x1, 0x80
_TMPFS_MAGIC = 0x01021994
_CLOCK_REALTIME_COARSE = 5

_libc = ctypes.CDLL(None, use_errno=True)
_long = ctypes.c_long
# A handle follows its size and its type.
_Handle, _Int = ctypes.c_uint * (2 + _MAX_HANDLE_BYTES // 4), ctypes.c_int * 1


class MountEntry(NamedTuple):
    """`root` is the folder of its filesystem that it shows at `path`."""

    root: str
    path: Path
    kind: str
    source: str
    options: list[str]


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def file_clock_ns() -> int:
    """The time by the coarse clock that the kernel stamps files with."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def mount_overlay(source: str, target: Path, flags: int, options: str) -> None:
    _checked(_libc.mount(source.encode(), bytes(target), b"overlay", _long(flags), options.encode()))


def bind_without_privileges(source: Path, target: Path) -> None:
    """A bind mount that is nosuid and nodev from its first moment."""
    tree = _checked(_libc.syscall(_OPEN_TREE, _AT_FDCWD, bytes(source), _OPEN_TREE_CLONE | os.O_CLOEXEC))
    try:
        change = struct.pack("4Q", NOSUID | NODEV, 0, 0, 0)
        _checked(_libc.syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, change, _long(len(change))))
        _checked(_libc.syscall(_MOVE_MOUNT, tree, b"", _AT_FDCWD, bytes(target), _MOVE_MOUNT_FROM_FD))
    finally:
        os.close(tree)


def unmount(path: Path, *, force: bool = True) -> None:
    """Take away the mount at `path`, if there is one. Without `force`, raises Refused if it is in use."""
    if os.geteuid() == 0:
        if _libc.umount2(bytes(path), _NOFOLLOW | (_DETACH if force else 0)) == 0:
            return
        busy = ctypes.get_errno() == errno.EBUSY
    else:
        command = ["fusermount3", "-uz" if force else "-u", "--", str(path)]
        done = subprocess.run(command, capture_output=True, env={"PATH": os.environ.get("PATH", os.defpath)})
        busy = os.strerror(errno.EBUSY).encode() in done.stderr
        if done.returncode and not busy and not force and is_ours(path):
            raise Refused(f"cannot unmount {path}: {done.stderr.decode(errors='replace').strip()}")
    if busy:
        raise Refused(f"{path} is in use; leave it and end the programs that have files open in it")


def mount_table() -> list[MountEntry]:
    return parse_mounts(Path("/proc/self/mountinfo").read_bytes())


def parse_mounts(mountinfo: bytes) -> list[MountEntry]:
    def unescape(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))

    rows = (line.split(b" ") for line in mountinfo.split(b"\n") if line)
    fields = (map(unescape, row[3:5] + row[-3:]) for row in rows)
    return [
        MountEntry(root, Path(path), kind, source, rest.split(","))
        for root, path, kind, source, rest in fields
    ]


def is_ours(path: Path) -> bool:
    sources = [entry.source for entry in mount_table() if entry.path == path]
    return bool(sources) and sources[-1].startswith(SOURCE_PREFIX)


def file_handle(path: bytes, folder: int = _AT_FDCWD) -> bytes:
    """The bytes by which overlayfs knows a lower file in its index, and by which a notice names an inode."""
    handle = _Handle(_MAX_HANDLE_BYTES)
    _checked(_libc.name_to_handle_at(folder, path, handle, _Int(), _AT_EMPTY_PATH))
    return bytes(handle)[8 : 8 + handle[0]]


def handle_of(fd: int) -> bytes:
    return file_handle(b"", fd)


def open_notice_queue() -> int:
    return _checked(_libc.fanotify_init(_NOTICES_BY_HANDLE_AND_NAME, os.O_RDONLY))


def ask_for_notices(queue: int, file: bytes | int, mask: int) -> None:
    where = (file, None) if isinstance(file, int) else (_AT_FDCWD, file)
    _checked(_libc.fanotify_mark(queue, _FAN_MARK_ADD, ctypes.c_uint64(mask), *where))


def cancel_notices(queue: int) -> None:
    _checked(_libc.fanotify_mark(queue, _FAN_MARK_FLUSH, ctypes.c_uint64(0), _AT_FDCWD, None))


def punch_hole(fd: int, offset: int, length: int) -> None:
    _checked(_libc.fallocate(fd, _PUNCH_HOLE_KEEPING_SIZE, _long(offset), _long(length)))


def watch_mapped_writes(fd: int) -> bool:
    """Make the next write through any mapping of this file change its times. False if that cannot be done."""
    return bool(_libc.sync_file_range(fd, _long(0), _long(0), _WAIT_THEN_WRITE) == 0)


def is_in_memory(path: Path) -> bool:
    details = ctypes.create_string_buffer(256)
    _checked(_libc.statfs(bytes(path), details))
    return bool(struct.unpack_from("l", details)[0] == _TMPFS_MAGIC)


def sync_filesystem(fd: int) -> None:
    _checked(_libc.syncfs(fd))


def keep_freed_memory() -> None:
    """Have malloc reuse large buffers. By default it maps each afresh, and the page faults cost more than hashing."""
    _libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def use_one_heap() -> None:
    """malloc would give the threads eight heaps for each processor, and each would creep up to its own worst moment."""
    _libc.mallopt(_M_ARENA_MAX, 1)


def die_with_parent() -> None:
    """Have this process killed when the thread that started it ends."""
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, _long(signal.SIGKILL)))
