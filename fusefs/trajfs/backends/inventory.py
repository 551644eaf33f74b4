"""A box's listing, checked and put in one form. What a backend says is untrusted input."""

import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from blake3 import blake3
from msgspec.structs import replace

from trajcache.errors import InvalidInput, LimitExceeded, TrajCacheError, Unavailable
from trajfs.backends.protocol import File, Files, Limit
from trajfs.importing import FIXED_TIME_NS, ImportLimits
from trajfs.importing.xattrs import kept_xattrs
from trajfs.objects import MAX_DEPTH, is_name
from trajfs.tar_format import TYPE_FLAGS
from trajfs.trees import show

_DEVICES = (stat.S_IFCHR, stat.S_IFBLK)
_MAX_FILES = ImportLimits().entries

# Sorted, so parents come first. Each later name of an inode has the first as its `link`; the first has none.
Inventory = Mapping[bytes, File]


@contextmanager
def asking(what: str) -> Iterator[None]:
    """Whatever a backend raises becomes one line that says what it was asked."""
    try:
        yield
    except TrajCacheError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise Unavailable(f"the backend could not {what}: {cause[:300]}") from error


def parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def take_inventory(files: Files, *, with_times: bool = True) -> Inventory:
    listed: dict[bytes, File] = {}
    with asking("list its files"):
        for file in files.list():
            _check(file)
            if file.path in listed:
                raise InvalidInput(f"the backend lists {show(file.path)} twice")
            if len(listed) >= _MAX_FILES:
                raise LimitExceeded(f"the backend lists more than {_MAX_FILES:,} files")
            listed[file.path] = _normal(file, with_times)
    inventory: dict[bytes, File] = {}
    first_names: dict[bytes, bytes] = {}
    for path, file in sorted(listed.items()):
        if (parent := parent_of(path)) and not (parent in listed and stat.S_ISDIR(listed[parent].mode)):
            raise InvalidInput(f"the backend lists {show(path)}, but not {show(parent)} as a folder")
        first = first_names.setdefault(file.link, path) if file.link else path
        if replace(listed[first], path=path) != file:
            raise InvalidInput(
                f"the backend lists {show(path)} as a hard link to {show(first)}, which differs"
            )
        inventory[path] = replace(file, link=b"" if first == path else first)
    return inventory


def _check(file: File) -> None:
    names = file.path.split(b"/")
    if not all(map(is_name, names)):
        raise InvalidInput(f"the backend lists {show(file.path[:300])}, which is no plain path inside a box")
    if len(names) >= MAX_DEPTH:
        raise LimitExceeded(f"{show(file.path[:80])}... is nested more than {MAX_DEPTH} folders deep")
    kind = stat.S_IFMT(file.mode)
    if kind not in (*TYPE_FLAGS, stat.S_IFSOCK):
        raise InvalidInput(f"the backend lists {show(file.path)} with mode {file.mode:o}, which has no type")
    if kind == stat.S_IFLNK and (not file.target or b"\0" in file.target):
        raise InvalidInput(f"the backend lists the symlink {show(file.path)} with no valid target")
    if file.size < 0 or (file.uid | file.gid) >> 32:
        raise InvalidInput(f"the backend lists {show(file.path)} with an impossible size or owner")


def _normal(file: File, with_times: bool) -> File:
    kind = stat.S_IFMT(file.mode)
    return replace(
        file,
        mode=kind | 0o777 if kind == stat.S_IFLNK else file.mode,
        size=file.size if kind == stat.S_IFREG else 0,
        mtime_ns=file.mtime_ns if with_times else FIXED_TIME_NS,
        target=file.target if kind == stat.S_IFLNK else b"",
        link=b"" if kind == stat.S_IFDIR else file.link,
        device=file.device if kind in _DEVICES else 0,
        xattrs=kept_xattrs((name, value) for name, value in file.xattrs),
    )


def contents(files: Files, file: File) -> Iterator[bytes]:
    """The bytes that go with this name: none but for the first name of a regular file."""
    if file.link or not stat.S_ISREG(file.mode):
        return
    size = 0
    with asking(f"read {show(file.path)}"):
        for piece in files.read(file.path):
            size += len(piece)
            if size > file.size:
                break
            yield piece
    if size != file.size:
        got = "more" if size > file.size else size
        raise InvalidInput(f"the backend lists {file.size} bytes for {show(file.path)}, but gave {got}")


def digest_of(files: Files, file: File) -> bytes:
    digest = blake3()
    for piece in contents(files, file):
        digest.update(piece)
    return digest.digest()


def needs(inventory: Inventory) -> dict[Limit, list[bytes]]:
    """The limits that would spoil these files, and the paths that each would spoil."""
    parents = set(map(parent_of, inventory))
    found = defaultdict(list)
    for path, file in inventory.items():
        kind = stat.S_IFMT(file.mode)
        plain_modes = {stat.S_IFDIR: (0o755,), stat.S_IFLNK: (0o777,)}.get(kind, (0o644, 0o755))
        for limit, applies in (
            (Limit.TIMES, file.mtime_ns != FIXED_TIME_NS),
            (Limit.NANOSECONDS, file.mtime_ns % 10**9),
            (Limit.MODES, file.mode & 0o7777 not in plain_modes),
            (Limit.SPECIAL_BITS, file.mode & 0o7000),
            (Limit.OWNERS, file.uid or file.gid),
            (Limit.XATTRS, file.xattrs),
            (Limit.EMPTY_FOLDERS, kind == stat.S_IFDIR and path not in parents),
            (Limit.SYMLINKS, kind == stat.S_IFLNK),
            (Limit.HARD_LINKS, file.link),
            (Limit.FIFOS, kind in (stat.S_IFIFO, stat.S_IFSOCK)),
            (Limit.DEVICES, kind in _DEVICES),
            (Limit.BYTE_NAMES, not (_is_text(path) and _is_text(file.target))),
        ):
            if applies:
                found[limit].append(path)
    return found


def _is_text(name: bytes) -> bool:
    return name.decode(errors="replace").encode() == name
