"""This machine's files, on their way to or from a state."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from trajcache.client.options import Word, named_path
from trajcache.errors import InvalidInput
from trajcache.v1 import trajcache_pb2 as pb
from trajcache.wire import PIECE_BYTES

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# O_PATH opens a folder that may be entered but not listed. macOS lacks it.
_PASSAGE = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
_STREAMS = {b"/dev/stdout": 1, b"/dev/stderr": 2}


@contextmanager
def naming_errors(path: Word) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidInput(f"{os.fsdecode(path)}: {error.strerror}") from None


@contextmanager
def _draft(name: bytes, folder: int | None = None) -> Iterator[bytes]:
    """A new name beside `name`, which replaces it unless the block fails."""
    draft = os.path.join(os.path.dirname(name), b".trajcache-" + os.urandom(8).hex().encode())
    try:
        yield draft
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise


def _descriptor_named(path: bytes) -> int | None:
    numbered = re.fullmatch(rb"/(?:dev|proc/self)/fd/(\d{1,9})", path)
    return int(numbered[1]) if numbered else _STREAMS.get(path)


@contextmanager
def replacing(path: Word) -> Iterator[BinaryIO]:
    """Write a file that the user named, so that a failure leaves what was there. A device or a pipe is written to."""
    with naming_errors(path):
        # Behind /dev/stdout may be a file that the shell appends to, which must be neither replaced nor emptied.
        descriptor = _descriptor_named(named_path(path))
        if descriptor is not None or (os.path.exists(path) and not os.path.isfile(path)):
            with open(path if descriptor is None else os.dup(descriptor), "wb") as file:
                yield file
            return
        with _draft(os.path.realpath(os.fsencode(path))) as draft, open(draft, "xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), os.stat(path).st_mode & 0o777)
            yield file


def walk(top: bytes) -> Iterator[tuple[bytes, bytes, os.stat_result]]:
    """Each entry's path, its path from `top` and its status, parents first. Only `top` may be a followed link."""
    pending = [(top, b"")]
    while pending:
        path, relative = pending.pop()
        with naming_errors(path):
            status = os.stat(path, follow_symlinks=not relative)
            names = sorted(os.listdir(path), reverse=True) if stat.S_ISDIR(status.st_mode) else []
        pending += [(os.path.join(path, name), os.path.join(relative, name)) for name in names]
        yield path, relative, status


def chunks(path: bytes) -> Iterator[bytes]:
    with naming_errors(path), open(path, "rb") as file:
        while chunk := file.read(PIECE_BYTES):
            yield chunk


def pieces_of(source: bytes, destination: bytes) -> Iterator[pb.FilePiece]:
    """Times are left out, as `cp` leaves them, so that `make` sees the files as new."""
    for path, relative, status in walk(source):
        info = pb.FileInfo(path=os.path.join(destination, relative) if relative else destination)
        if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            info.mode = status.st_mode
        elif relative:
            raise InvalidInput(f"{os.fsdecode(path)}: only files, folders and symlinks can be put")
        if stat.S_ISLNK(status.st_mode):
            with naming_errors(path):
                info.symlink_target = os.readlink(path)
        yield pb.FilePiece(file=info)
        if stat.S_IFMT(info.mode) in (stat.S_IFREG, 0):
            yield from (pb.FilePiece(data=chunk) for chunk in chunks(path))


def write_pieces(pieces: Iterable[pb.FilePiece], destination: bytes) -> list[bytes]:
    """Write what GetFiles sent, and return the paths of the devices, FIFOs and sockets, which are left out.

    A state is untrusted. No symlink at or below the destination is followed, and nothing is made setuid.
    """
    # An earlier copy may have left a link here, and a device must not be replaced.
    if os.path.islink(destination) or (
        os.path.exists(destination) and not os.path.isfile(destination) and not os.path.isdir(destination)
    ):
        raise InvalidInput(
            f"{os.fsdecode(destination)} is a symlink or a special file; remove it, or copy elsewhere"
        )
    above, top = os.path.split(os.path.realpath(destination))
    entries = _Entries(iter(pieces))
    skipped: list[bytes] = []
    # The open folders down to the current entry, each with its path and what to finish it with.
    trail: list[tuple[bytes | None, int, pb.FileInfo | None]] = []
    try:
        with naming_errors(above):
            trail.append((None, os.open(above, _PASSAGE), None))
        while (info := entries.next_entry()) is not None:
            parent, name = os.path.split(info.path) if info.path else (None, top or b".")
            if info.path and any(
                part in (b"", b".", b"..") or b"\0" in part for part in info.path.split(b"/")
            ):
                raise InvalidInput(f"the path {os.fsdecode(info.path)!r} would leave the destination")
            with naming_errors(os.path.join(destination, info.path) if info.path else destination):
                while len(trail) > 1 and trail[-1][0] != parent:
                    _finish(*trail.pop()[1:])
                if trail[-1][0] != parent:
                    raise InvalidInput(f"the path {os.fsdecode(info.path)!r} is not in a folder of the copy")
                folder = trail[-1][1]
                if stat.S_ISDIR(info.mode):
                    made = _make_folder(name, folder)
                    trail.append((info.path, os.open(name, _FOLDER, dir_fd=folder), info if made else None))
                elif stat.S_ISLNK(info.mode):
                    with _draft(name, folder) as draft:
                        os.symlink(info.symlink_target, draft, dir_fd=folder)
                elif stat.S_ISREG(info.mode):
                    _write_file(name, folder, info, entries.contents())
                else:
                    skipped.append(info.path)
    finally:
        while trail:
            _finish(*trail.pop()[1:])
    return skipped


class _Entries:
    def __init__(self, pieces: Iterator[pb.FilePiece]) -> None:
        self._pieces = pieces
        self._next = next(pieces, None)
        self._first_data = b""

    def next_entry(self) -> pb.FileInfo | None:
        if (piece := self._next) is None:
            return None
        self._first_data, self._next = piece.data, next(self._pieces, None)
        return piece.file

    def contents(self) -> Iterator[bytes]:
        yield self._first_data
        while self._next is not None and not self._next.HasField("file"):
            yield self._next.data
            self._next = next(self._pieces, None)


def _make_folder(name: bytes, parent: int) -> bool:
    try:
        os.mkdir(name, 0o700, dir_fd=parent)
    except FileExistsError:
        return False
    return True


def _write_file(name: bytes, folder: int, info: pb.FileInfo, contents: Iterator[bytes]) -> None:
    with _draft(name, folder) as draft:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        with open(descriptor, "wb") as file:
            for chunk in contents:
                if len(chunk) >= 4096 and chunk == bytes(len(chunk)):
                    file.seek(len(chunk), os.SEEK_CUR)
                else:
                    file.write(chunk)
            file.truncate()
            _set_metadata(descriptor, info)


def _set_metadata(descriptor: int, info: pb.FileInfo) -> None:
    os.fchmod(descriptor, info.mode & 0o777)
    os.utime(descriptor, ns=(info.mtime_ns, info.mtime_ns))


def _finish(folder: int, info: pb.FileInfo | None) -> None:
    try:
        if info is not None:
            _set_metadata(folder, info)
    finally:
        os.close(folder)
