"""A sandbox's volatile files: those that last as long as a container does, and are in none of its states.

They are /dev/shm, what was added to /dev, and edits of the generated files in /etc. Only what differs from a fresh
sandbox is saved. The daemon saves through descriptors, so the sandbox may be frozen or dead. The keeper restores,
so the memory counts against the sandbox's cap.
"""

import contextlib
import errno
import io
import os
import stat
import struct
from collections.abc import Iterator

HOST_NAME = "localhost"  # the one name that every image's own /etc/hosts resolves
ETC_FILES = {
    b"/etc/hostname": f"{HOST_NAME}\n".encode(),
    b"/etc/hosts": b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n",
    b"/etc/resolv.conf": b"nameserver 10.0.2.3\n",  # where slirp4netns relays DNS
}
FOLDERS = {b"/dev": 0o755, b"/dev/shm": 0o1777}
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
DEVICE_FOLDERS = ("pts", "shm", "mqueue")
DEVICE_LINKS = {
    b"/dev/fd": b"/proc/self/fd",
    b"/dev/stdin": b"/proc/self/fd/0",
    b"/dev/stdout": b"/proc/self/fd/1",
    b"/dev/stderr": b"/proc/self/fd/2",
    b"/dev/core": b"/proc/kcore",
    b"/dev/ptmx": b"pts/ptmx",
}

_MOUNTED = {f"/dev/{name}".encode() for name in (*DEVICES, *DEVICE_FOLDERS)}
# Mode, owner, group, mtime, size or device, and the lengths of the path and of a link's target.
_ENTRY = struct.Struct("<IIIqQII")
# A file's entry is followed by pieces of it, each with its offset and length, and then by an empty piece.
_PIECE = struct.Struct("<QI")
_PIECE_BYTES = 1 << 20
_REMOVED, _HARD_LINK = 0, 1
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def open_places() -> dict[bytes, int]:
    """In the keeper: the folders, and those files in /etc that are the sandbox's and not the state's."""
    places = {path: os.open(path, _READ) for path in FOLDERS}
    for path in ETC_FILES:
        with contextlib.suppress(OSError):
            if os.lstat(path).st_dev == os.fstat(places[b"/dev"]).st_dev:
                places[path] = os.open(path, _READ)
    return places


def save(places: dict[bytes, int]) -> Iterator[bytes]:
    """Yields nothing for a fresh sandbox."""
    first_names: dict[int, bytes] = {}
    for path, descriptor in places.items():
        status = os.fstat(descriptor)
        is_fresh = (stat.S_IMODE(status.st_mode), *_owner(status)) == (FOLDERS.get(path, 0o644), 0, 0)
        if path in FOLDERS:
            if not is_fresh:
                yield _entry(path, status)
            yield from _save_folder(path, b".", descriptor, first_names)
        elif not is_fresh or os.pread(descriptor, 4096, 0) != ETC_FILES[path]:
            yield from _save_file(path, descriptor)


def _save_folder(path: bytes, name: bytes, parent: int, first_names: dict[int, bytes]) -> Iterator[bytes]:
    with _opened(name, parent, os.O_DIRECTORY) as folder:
        paths = {path + b"/" + os.fsencode(child) for child in os.listdir(folder)} - _MOUNTED
        for child in sorted(paths | (DEVICE_LINKS.keys() if path == b"/dev" else set())):
            try:
                yield from _save_child(child, folder, first_names)
            except FileNotFoundError:
                if child in DEVICE_LINKS:
                    yield _ENTRY.pack(_REMOVED, 0, 0, 0, 0, len(child), 0) + child


def _save_child(path: bytes, folder: int, first_names: dict[int, bytes]) -> Iterator[bytes]:
    name = path.rpartition(b"/")[2]
    status = os.lstat(name, dir_fd=folder)
    if stat.S_ISLNK(status.st_mode):
        if (target := os.readlink(name, dir_fd=folder)) != DEVICE_LINKS.get(path):
            yield _entry(path, status, target)
    elif (first := first_names.setdefault(status.st_ino, path)) != path:
        yield _ENTRY.pack(_HARD_LINK, 0, 0, 0, 0, len(path), len(first)) + path + first
    elif stat.S_ISREG(status.st_mode):
        with _opened(name, folder, 0) as file:
            yield from _save_file(path, file, status)
    else:
        yield _entry(path, status)
        if stat.S_ISDIR(status.st_mode):
            yield from _save_folder(path, name, folder, first_names)


def _save_file(path: bytes, file: int, status: os.stat_result | None = None) -> Iterator[bytes]:
    yield _entry(path, status or os.fstat(file))
    offset = 0
    try:
        while True:
            offset = os.lseek(file, offset, os.SEEK_DATA)
            data = os.pread(file, min(os.lseek(file, offset, os.SEEK_HOLE) - offset, _PIECE_BYTES), offset)
            if not data:
                break
            yield _PIECE.pack(offset, len(data)) + data
            offset += len(data)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    yield _PIECE.pack(0, 0)


@contextlib.contextmanager
def _opened(name: bytes, folder: int, flags: int) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        needed = 0o500 if flags & os.O_DIRECTORY else 0o400
        if os.geteuid():  # such a daemon owns every file, but lacks root's right to read them all
            handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            stack.callback(os.close, handle)
            mode = os.fstat(handle).st_mode
            if mode & needed != needed:
                os.chmod(f"/proc/self/fd/{handle}", mode | needed)
                stack.callback(os.chmod, f"/proc/self/fd/{handle}", mode)
        descriptor = os.open(name, _READ | flags, dir_fd=folder)
        stack.callback(os.close, descriptor)
        yield descriptor


def _owner(status: os.stat_result) -> tuple[int, int]:
    return (0, 0) if os.geteuid() else (status.st_uid, status.st_gid)


def _entry(path: bytes, status: os.stat_result, target: bytes = b"") -> bytes:
    size = status.st_size if stat.S_ISREG(status.st_mode) else status.st_rdev
    mtime = max(-(2**63), min(status.st_mtime_ns, 2**63 - 1))
    return _ENTRY.pack(status.st_mode, *_owner(status), mtime, size, len(path), len(target)) + path + target


def restore(source: io.BufferedReader) -> None:
    """In the keeper of a fresh sandbox."""
    made, places = [], open_places()
    for descriptor in places.values():
        os.close(descriptor)
    while source.peek(1):
        mode, uid, gid, mtime, size, path_bytes, target_bytes = _unpack(_ENTRY, source)
        path, target = source.read(path_bytes), source.read(target_bytes)
        if path in DEVICE_LINKS:
            os.unlink(path)
        if path in ETC_FILES and path not in places:  # the state has since got a file of its own
            _restore_file(b"/dev/null", source, None)
            continue
        if mode == _HARD_LINK:
            os.link(target, path)
        elif stat.S_ISLNK(mode):
            os.symlink(target, path)
        elif stat.S_ISREG(mode):
            _restore_file(path, source, size)
        elif stat.S_ISDIR(mode):
            os.makedirs(path, exist_ok=True)
        elif mode != _REMOVED:
            os.mknod(path, mode, size)
        if stat.S_IFMT(mode):
            made.append((path, mode, uid, gid, mtime))
    for path, mode, uid, gid, mtime in made:
        os.chown(path, uid, gid, follow_symlinks=False)
        if not stat.S_ISLNK(mode):
            os.chmod(path, mode)
        os.utime(path, ns=(mtime, mtime), follow_symlinks=False)


def _restore_file(path: bytes, source: io.BufferedReader, size: int | None) -> None:
    with open(path, "wb") as file:
        while (piece := _unpack(_PIECE, source))[1]:
            file.seek(piece[0])
            file.write(source.read(piece[1]))
        if size is not None:
            file.truncate(size)


def _unpack(layout: struct.Struct, source: io.BufferedReader) -> tuple[int, ...]:
    if len(data := source.read(layout.size)) < layout.size:
        raise OSError("the saved files are cut short")
    return layout.unpack(data)
