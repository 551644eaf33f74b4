"""Find where an overlay's upper folder may have changed since its baseline: by notices, or else by a scan."""

import os
import stat
import struct
import threading
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from trajfs.mounts import kernel
from trajfs.mounts.baseline import Baseline, Known, Note, Suspects
from trajfs.mounts.notices import News, Subscription

UPPER, WORK = "upper", "work"
INDEX = f"{WORK}/index"

_NAME_BYTES = 256
_SAFE_TO_OPEN = (stat.S_IFREG, stat.S_IFDIR)
# A baseline has one for each written file, and a tuple would take four times the memory.
_VERSION = struct.Struct("=QIQqIqI")


class UpperWatch:
    """Notices add up until `advance`, so a reading that is never settled hides nothing from the next."""

    def __init__(self, folder: Path, subscription: Subscription | None) -> None:
        self.baseline = Baseline()
        self.subscription = subscription
        self._folder = bytes(folder)
        self._lock = threading.Lock()
        self._news = News()

    def suspects(self, *, mappings: bool) -> Suspects:
        """`mappings` says that some process may still have a file mapped."""
        with self._lock:
            return self._suspects(mappings)

    def make_room(self) -> None:
        """Empty the kernel's queue, which a long reading would fill with notices of itself."""
        if self.subscription:
            self.subscription.put_back(self.subscription.take())

    def advance(self, notes: list[Note], writable: set[bytes]) -> None:
        """`writable` are the files that a process may have open for writing."""
        with self._lock:
            self.baseline.advance(notes)
            self._news = News(changed=set(writable))

    def growth(self) -> int:
        """The disk space taken since the baseline."""
        with self._lock:
            if not self.baseline.top.names:
                return _space_under(self._folder + b"/" + UPPER.encode(), None)
            with Inode(self._folder) as top:
                return max(0, _growth(top, self.baseline.top, self._suspects(mappings=False, keep=True)))

    def _suspects(self, mappings: bool, keep: bool = False) -> Suspects:
        news = self._news
        if self.subscription:
            fresh = self.subscription.take()
            news.add(fresh)
            if keep:
                # A reading may be waiting to be settled, and it has not seen these.
                self.subscription.put_back(fresh)
        if self.subscription and not news.incomplete:
            return self.baseline.suspects(
                news.changed | news.opened if mappings else news.changed, news.names
            )
        if self.subscription and mappings:
            # Any file may have been opened, to be written later through a mapping.
            return self.baseline.suspects((), _everything_in(self.baseline.top))
        with Inode(self._folder) as top:
            return self.baseline.suspects(news.changed, list(_scan(top, self.baseline.top)))


def version_of(status: os.stat_result) -> bytes:
    mtime, ctime = divmod(status.st_mtime_ns, 10**9), divmod(status.st_ctime_ns, 10**9)
    return _VERSION.pack(status.st_ino, status.st_nlink, status.st_size, *mtime, *ctime)


def space_of(status: os.stat_result) -> int:
    return _NAME_BYTES + status.st_blocks * 512


class Inode:
    """Pins one inode of any kind until the end of `with`. Calls take its `place` instead of a path.

    It is not opened, unless `is_quiet` promises that nothing can put a device or a pipe in its place meanwhile.
    Opening is quicker, since the other way leads through /proc.
    """

    def __init__(self, name: bytes, folder: "Inode | None" = None, *, is_quiet: bool = False) -> None:
        above: int | None = folder.fd if folder else None
        self.is_open = is_quiet and stat.S_IFMT(os.lstat(name, dir_fd=above).st_mode) in _SAFE_TO_OPEN
        self.fd: int = os.open(
            name, os.O_NOFOLLOW | (os.O_RDONLY if self.is_open else os.O_PATH), dir_fd=above
        )
        self.place = self.fd if self.is_open else through(self.fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self.fd)

    def names(self) -> list[bytes]:
        return list(map(os.fsencode, os.listdir(self.place)))


def through(fd: int) -> bytes:
    return b"/proc/self/fd/%d" % fd


def _scan(inode: Inode, folder: Known) -> Iterator[tuple[Hashable, bytes]]:
    """The names that are not as the baseline has them. An empty name asks for its folder to be listed."""
    for name, known in (folder.names or {}).items():
        if known is None:
            continue
        try:
            if known.names is None:
                if not _is_unchanged(known, os.lstat(name, dir_fd=inode.fd)):
                    yield folder.key, name
                continue
            with Inode(name, inode) as inner:
                if kernel.handle_of(inner.fd) != known.key:
                    raise FileNotFoundError
                if not _is_unchanged(known, os.fstat(inner.fd)):
                    yield known.key, b""
                yield from _scan(inner, known)
        except FileNotFoundError:
            yield folder.key, name
            yield from _everything_in(known)


def _is_unchanged(known: Known, status: os.stat_result) -> bool:
    return known.lasting and known.version == version_of(status)


def _everything_in(folder: Known) -> Iterator[tuple[Hashable, bytes]]:
    if folder.names is not None:
        yield folder.key, b""
        for name, known in folder.names.items():
            yield folder.key, name
            if known:
                yield from _everything_in(known)


def names_to_read(inode: Inode, folder: Known, suspects: Suspects) -> set[bytes]:
    names = suspects.get(folder, set())
    if b"" not in names:
        return names
    written = {name for name, known in (folder.names or {}).items() if known}
    return (names - {b""}) | (set(inode.names()) | (folder.names or {}).keys()) - written


def _growth(inode: Inode, folder: Known, suspects: Suspects) -> int:
    total = 0
    for name in names_to_read(inode, folder, suspects) - {INDEX.encode()}:
        known = (folder.names or {}).get(name)
        if known and known.names is not None:
            with suppress(FileNotFoundError), Inode(name, inode) as inner:
                if kernel.handle_of(inner.fd) == known.key:
                    total += _growth(inner, known, suspects)
                    continue
        total += _space_under(name, inode.fd) - _known_space(known)
    return total


def _known_space(known: Known | None) -> int:
    if known is None:
        return 0
    return known.disk_bytes // len(known.places) + sum(map(_known_space, (known.names or {}).values()))


def _space_under(name: bytes, folder: int | None) -> int:
    total, pending = 0, [through(folder) + b"/" + name if folder else name]
    while pending:
        with suppress(OSError):
            status = os.lstat(path := pending.pop())
            if stat.S_ISDIR(status.st_mode):
                total += space_of(status)
                pending += [path + b"/" + inner for inner in os.listdir(path)]
            elif status.st_nlink:
                total += max(_NAME_BYTES, space_of(status) // status.st_nlink)
    return total
