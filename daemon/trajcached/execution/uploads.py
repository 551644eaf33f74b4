"""Writes a caller's files into a mounted state, as a process whose root is that state would."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trajcache.errors import InvalidInput, LimitExceeded
from trajfs import blobs, trees
from trajfs.objects import MAX_SYMLINKS
from trajfs.state import WORKSPACE_FOLDERS, State
from trajfs.store import Reader
from trajfs.trees import show

_NO_FOLLOW = os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC
_COVERED_FILES = (b"/etc/hostname", b"/etc/resolv.conf")
_COVERED_FOLDERS = (b"/dev/", b"/proc/", b"/sys/")


class Upload(Struct, frozen=True):
    """A `mode` of 0, and an owner or time of None, leave the choice to what is there already.

    A folder that is there already always keeps its mode, as under `cp -r`.
    """

    path: bytes
    mode: int = 0
    uid: int | None = None
    gid: int | None = None
    mtime_ns: int | None = None
    target: bytes = b""
    pieces: Iterable[bytes] = ()


def uploads_from(reader: Reader, state: State, paths: Iterable[bytes]) -> Iterator[Upload]:
    """The uploads that would put these paths of the tree as they are in `state`."""
    for path in paths:
        if entry := trees.lookup(reader, state.tree.root, path[1:]):
            pieces = blobs.stream(reader, entry.blob) if entry.blob else ()
            yield Upload(path, entry.mode, entry.uid, entry.gid, None, entry.target, pieces)


def refusing_covered(state: State, uploads: Iterable[Upload]) -> Iterator[Upload]:
    """Raises at a file that no step would see, because its sandbox mounts something else there."""
    for upload in uploads:
        if not (state.shown or stat.S_ISDIR(upload.mode)):
            path = os.path.normpath(b"/" + state.locate(upload.path))
            if path in _COVERED_FILES or path.startswith(_COVERED_FOLDERS):
                raise InvalidInput(
                    f"cannot put {show(path)}: each sandbox has its own, outside the state; write it with a step"
                )
        yield upload


def write_uploads(root: Path, state: State, uploads: Iterable[Upload]) -> tuple[bytes, ...]:
    """Gives the absolute paths that were written, with symlinks resolved."""
    written: list[bytes] = []
    folders: dict[bytes, Upload] = {}
    made: set[bytes] = set()
    for upload in uploads:
        is_folder = stat.S_ISDIR(upload.mode)
        path, found_mode = _write(root, state, upload, made, keep_open=is_folder)
        written.append(path)
        if is_folder:
            mode = upload.mode if path in made else folders[path].mode if path in folders else found_mode
            folders[path] = replace(upload, path=path, mode=mode)
    # Last, and from the inside out: an ordinary user cannot fill a read-only folder, and filling moves its time.
    for path in sorted(folders, reverse=True):
        _write(root, state, folders[path], made)
    return tuple(written)


def _write(
    root: Path, state: State, upload: Upload, made: set[bytes], *, keep_open: bool = False
) -> tuple[bytes, int]:
    """Gives the resolved path and the mode that was found there. Adds the paths that it makes to `made`."""
    kind = stat.S_IFMT(upload.mode) or stat.S_IFREG
    if kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) or 0 in upload.path + upload.target:
        raise InvalidInput(f"cannot put {show(upload.path)}: only files, folders and symlinks can be put")
    try:
        with ExitStack() as descriptors:
            path = os.path.join(state.config.cwd, upload.path)
            folder, names = _walk(
                descriptors, root, path, bool(state.shown), made, follow=kind != stat.S_IFLNK
            )
            name = names[-1] if names else b"."
            if _make(folder, name, kind, upload.target):
                made.add(_joined(names))
            found = _open(descriptors, name, folder)
            if stat.S_IFMT(found_mode := os.fstat(found).st_mode) != kind:
                raise InvalidInput(f"cannot put {show(upload.path)}: something of another kind is there")
            _fill(found, kind, replace(upload, mode=found_mode | 0o700) if keep_open else upload)
            if upload.mtime_ns is not None:
                times = (upload.mtime_ns, upload.mtime_ns)
                os.utime(name, ns=times, dir_fd=folder, follow_symlinks=False)
            return _joined(names), found_mode
    except OSError as error:
        failure = LimitExceeded if error.errno in (errno.ENOSPC, errno.EDQUOT) else InvalidInput
        raise failure(f"cannot put {show(upload.path)}: {error.strerror}") from None
    except OverflowError:
        raise InvalidInput(f"cannot put {show(upload.path)}: its owner or time is out of range") from None


def _open(descriptors: ExitStack, name: bytes, folder: int | None) -> int:
    descriptor = os.open(name, _NO_FOLLOW, dir_fd=folder)
    descriptors.callback(os.close, descriptor)
    return descriptor


def _walk(
    descriptors: ExitStack, root: Path, path: bytes, is_workspace: bool, made: set[bytes], *, follow: bool
) -> tuple[int, list[bytes]]:
    """The folder that holds the path's last name, and the names that lead there. Makes missing folders.

    The kernel never follows a symlink here, so a live process cannot swap one in and lead out of the state.
    """
    folders = [_open(descriptors, bytes(root) + b"/.", None)]
    names: list[bytes] = []
    ahead, followed = _steps(path), 0
    while ahead:
        name = ahead.pop()
        if name == b"..":
            if names:
                folders.pop()
                names.pop()
            continue
        if is_workspace and not names and name not in WORKSPACE_FOLDERS:
            raise OSError(errno.EROFS, "a workspace holds only /workspace, /tmp and /root")
        try:
            found = _open(descriptors, name, folders[-1])
        except FileNotFoundError:
            if not ahead:
                return folders[-1], [*names, name]
            _make(folders[-1], name, stat.S_IFDIR, b"")
            made.add(_joined([*names, name]))
            found = _open(descriptors, name, folders[-1])
        if stat.S_ISLNK(os.fstat(found).st_mode) and (ahead or follow):
            if (followed := followed + 1) > MAX_SYMLINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            target = os.readlink(b"", dir_fd=found)
            if target.startswith(b"/"):
                del folders[1:], names[:]
            ahead += _steps(target)
        else:
            folders.append(found)
            names.append(name)
    return folders[-2] if names else folders[0], names


def _steps(path: bytes) -> list[bytes]:
    return [name for name in reversed(path.split(b"/")) if name not in (b"", b".")]


def _joined(names: list[bytes]) -> bytes:
    return b"/" + b"/".join(names)


def _make(folder: int, name: bytes, kind: int, target: bytes) -> bool:
    """Says whether it made anything."""
    if kind == stat.S_IFLNK:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        os.symlink(target, name, dir_fd=folder)
        return True
    # The daemon's umask is that of the envelope.
    with suppress(FileExistsError):
        if kind == stat.S_IFDIR:
            os.mkdir(name, 0o755, dir_fd=folder)
        else:
            os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o644, dir_fd=folder))
        return True
    return False


def _fill(found: int, kind: int, upload: Upload) -> None:
    inode = f"/proc/self/fd/{found}"
    permissions = stat.S_IMODE(upload.mode or os.fstat(found).st_mode)
    if kind == stat.S_IFREG:
        if not os.access(inode, os.W_OK):
            os.chmod(inode, 0o600)  # an ordinary user's daemon stands in for root, whom no mode stops
        with open(inode, "wb") as file:
            file.writelines(upload.pieces)
    if upload.uid is not None or upload.gid is not None:
        os.chown(inode, _host_id(upload.uid, os.geteuid()), _host_id(upload.gid, os.getegid()))
    if kind != stat.S_IFLNK:
        os.chmod(inode, permissions)


def _host_id(wanted: int | None, own: int) -> int:
    return -1 if wanted is None else wanted or own
