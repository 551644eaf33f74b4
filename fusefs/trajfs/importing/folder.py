"""Read a folder into a tree, writing each directory as soon as it is finished."""

import errno
import fcntl
import os
import signal
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from trajcache.errors import Forbidden, InvalidInput, LimitExceeded, Refused
from trajcache.hashing import Domain
from trajfs import blobs, trees
from trajfs.editor import Editor
from trajfs.importing.filesystems import Filesystem, filesystem_of
from trajfs.importing.job import Job
from trajfs.importing.stat_cache import Known, StatCache, signature
from trajfs.importing.xattrs import read_xattrs
from trajfs.objects import CHUNK_BYTES, MAX_DEPTH, Blob, Entry, Listing
from trajfs.state import Tree
from trajfs.trees import join, show

_ATTEMPTS = 5
_NAMES_AT_ONCE = 20_000
_FILES_AHEAD = 64
_BYTES_AHEAD = 256 << 10
# Two changes within one tick of the filesystem's clock have the same ctime.
_TICK_NS = 25_000_000
_COARSE_TICK_NS = 2_000_000_000
# One write call sets the times as it starts, and may then go on for this long.
_LONGEST_WRITE_NS = 60 * 10**9
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_REPLACED = (errno.ELOOP, errno.ENOTDIR, errno.ENXIO, errno.EINVAL, errno.ENODATA, errno.EISDIR, errno.ESPIPE)
_CACHE_KEY = Domain("stat cache key")

Identities = set[tuple[int, int]]
Files = dict[bytes, Known]


def identities(paths: Iterable[Path]) -> Identities:
    """These paths and the files directly in them, as inodes, so that no link or bind mount disguises one."""
    found = set()
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            found.add((status.st_dev, status.st_ino))
            for child in list(os.scandir(path)):
                if child.is_file(follow_symlinks=False):
                    found.add((status.st_dev, child.inode()))
    return found


def read_folder(job: Job, folder: Path, cache: Path | None, excluded: Identities) -> Tree:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(fd)
        job.own(status.st_uid, status.st_gid)
        job.own(os.geteuid(), os.getegid())
        with closing(StatCache(job.batch, cache, folder)) as known:
            walk = _Walk(job, known, excluded | identities([cache] if cache else []))
            tree = job.frame(walk.listing(fd, status, job.top))
            known.drop_unvisited()
    finally:
        os.close(fd)
    editor = Editor(job.batch, tree)
    for first, other in walk.hard_links:
        editor.link(first, other)
    return editor.finish()


class _Walk:
    def __init__(self, job: Job, cache: StatCache, excluded: Identities) -> None:
        self._job = job
        self._cache = cache
        self._excluded = excluded
        self._filesystems: dict[int, Filesystem] = {}
        self._first_path: dict[int, bytes] = {}
        self.hard_links: list[tuple[bytes, bytes]] = []

    def listing(self, fd: int, status: os.stat_result, path: bytes) -> Listing:
        filesystem = self._filesystem(fd, status)
        listing = Listing()
        names, folders = _names_in(fd) if filesystem.holds_files else ([], set())
        if names and path and path.count(b"/") + 1 >= MAX_DEPTH:
            raise LimitExceeded(f"{show(path[:80])}... is nested more than {MAX_DEPTH} folders deep")
        for part, some in _in_parts(names):
            key = _CACHE_KEY.of(filesystem.identity, path, part)
            before = self._cache.load(key) if filesystem.has_honest_times else {}
            after: Files = {}
            entries = self._files(fd, [name for name in some if name not in folders], path, before, after)
            for name in filter(folders.__contains__, some):
                entries[name] = self._entry(fd, name, join(path, name), before, after)
            if filesystem.has_honest_times and after != before:
                self._cache.save(key, after)
            listing = trees.update(self._job.batch, listing, entries)
        return listing

    def _filesystem(self, fd: int, status: os.stat_result) -> Filesystem:
        if status.st_dev not in self._filesystems:
            self._filesystems[status.st_dev] = filesystem_of(fd)
        return self._filesystems[status.st_dev]

    def _files(
        self, parent: int, names: list[bytes], folder: bytes, before: Files, after: Files
    ) -> dict[bytes, Entry | None]:
        """Asks the disk for many files before it reads the first. One at a time, it would mostly wait."""
        entries: dict[bytes, Entry | None] = {}
        start = join(folder, b"")
        for at in range(0, len(names), _FILES_AHEAD):
            statuses: dict[bytes, os.stat_result] = {}
            opened: dict[bytes, int] = {}
            some = names[at : at + _FILES_AHEAD]
            try:
                for name in some:
                    try:
                        status = statuses[name] = os.lstat(name, dir_fd=parent)
                        is_file = stat.S_ISREG(status.st_mode)
                        if not is_file or (status.st_dev, status.st_ino) in self._excluded:
                            continue
                        if name not in before or before[name].signature != signature(status):
                            fd = opened[name] = os.open(name, _OPEN, dir_fd=parent)
                            os.posix_fadvise(fd, 0, _BYTES_AHEAD, os.POSIX_FADV_WILLNEED)
                    except OSError:
                        continue  # `_entry` meets it again, and knows what it means
                for name in some:
                    entries[name] = self._entry(
                        parent, name, start + name, before, after, statuses.get(name), opened.get(name)
                    )
            finally:
                for fd in opened.values():
                    os.close(fd)
        return entries

    def _entry(
        self,
        parent: int,
        name: bytes,
        path: bytes,
        before: Files,
        after: Files,
        status: os.stat_result | None = None,
        opened: int | None = None,
    ) -> Entry | None:
        """None for a name that is excluded, or gone since it was listed. `status` and `opened` serve one try."""
        self._job.count(1)
        for attempt in range(_ATTEMPTS):
            try:
                if attempt or status is None:
                    status, opened = os.lstat(name, dir_fd=parent), None
                if (status.st_dev, status.st_ino) in self._excluded:
                    return None
                blob, listing, target, device = None, None, b"", 0
                if stat.S_ISREG(status.st_mode):
                    known = before.get(name)
                    if known and known.signature == signature(status):
                        after[name] = known
                    else:
                        fd = os.open(name, _OPEN, dir_fd=parent) if opened is None else opened
                        try:
                            known = self._read_file(fd, name, status, after)
                        finally:
                            if opened is None:
                                os.close(fd)
                        if known is None:
                            continue
                    blob, xattrs = known.blob, known.xattrs
                elif stat.S_ISDIR(status.st_mode):
                    fd = os.open(name, _OPEN | os.O_DIRECTORY, dir_fd=parent)
                    try:
                        xattrs, listing = read_xattrs(fd), self.listing(fd, status, path)
                    finally:
                        os.close(fd)
                else:
                    xattrs, device = read_xattrs(b"/proc/self/fd/%d/%s" % (parent, name)), status.st_rdev
                    if stat.S_ISLNK(status.st_mode):
                        target = os.readlink(name, dir_fd=parent)
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno in _REPLACED:
                    continue
                refusal = Forbidden if isinstance(error, PermissionError) else InvalidInput
                raise refusal(f"cannot read {self._shown(path)}: {error.strerror}") from error
            if status.st_nlink > 1 and listing is None:
                # The ctime keeps apart two files that had one inode number in turn, or one file that changed.
                inode = status.st_ctime_ns << 128 | status.st_dev << 64 | status.st_ino
                if (first := self._first_path.setdefault(inode, path)) != path:
                    self.hard_links.append((first, path))
            mode, uid, gid = status.st_mode, status.st_uid, status.st_gid
            return self._job.entry(
                path, mode, uid, gid, status.st_mtime_ns, xattrs, blob, listing, target, device
            )
        raise Refused(f"{self._shown(path)} keeps changing; stop what writes to it, and import again")

    def _read_file(self, fd: int, name: bytes, status: os.stat_result, remembered: Files) -> Known | None:
        """None if the file is no longer as `status` says."""
        age = _let_settle(status)
        # A write through a memory map need not move the times, so they prove nothing while one may exist.
        busy = _is_open_for_writing(fd)
        if busy is None:
            busy = age < _LONGEST_WRITE_NS
        # Tools that build disk images set ctimes, in whole seconds, so two images can agree in all else.
        is_kernels_time = age >= 0 and status.st_ctime_ns % 10**9
        may_remember = is_kernels_time and not busy and self._filesystem(fd, status).times_show_writes(fd)
        known = Known(signature(status), self._read_bytes(fd, status), read_xattrs(fd))
        if busy and self._read_bytes(fd, status) != known.blob:
            return None
        if signature(os.fstat(fd)) != known.signature:
            return None
        if may_remember:
            remembered[name] = known
        return known

    def _read_bytes(self, fd: int, status: os.stat_result) -> Blob:
        job, size = self._job, status.st_size
        if size <= CHUNK_BYTES:
            job.count(0, size)
            return blobs.write_file(job.batch, fd, size)
        job.expect(min(size, status.st_blocks * 512))

        def chunks() -> Iterator[tuple[int, bytes]]:
            for number in blobs.allocated_chunks(fd, size):
                data = os.pread(fd, min(CHUNK_BYTES, size - number * CHUNK_BYTES), number * CHUNK_BYTES)
                job.count(0, len(data))
                yield number, data

        return blobs.patch(job.batch, Blob(), chunks(), size)

    def _shown(self, path: bytes) -> str:
        return show(path[len(self._job.top) :].lstrip(b"/"))


def _names_in(fd: int) -> tuple[list[bytes], set[bytes]]:
    """A directory's names, and those of its folders. The order of inodes is roughly the order on disk."""
    inodes, folders = {}, set()
    with os.scandir(b"/proc/self/fd/%d" % fd) as found:
        for each in found:
            inodes[each.name] = each.inode()
            if each.is_dir(follow_symlinks=False):
                folders.add(each.name)
    return sorted(inodes, key=inodes.__getitem__), folders


def _in_parts(names: list[bytes]) -> Iterable[tuple[int, Sequence[bytes]]]:
    """A huge directory is read one branch of its trie at a time, so that no part of it is written twice."""
    if len(names) <= _NAMES_AT_ONCE:
        return [(-1, names)]
    parts = defaultdict(list)
    for name in names:
        parts[trees.slot_of(name, 0)].append(name)
    return parts.items()


def _let_settle(status: os.stat_result) -> int:
    """Wait until any further change must move the ctime. Gives its age, which is negative if it lies ahead."""
    tick = _TICK_NS if status.st_ctime_ns % 10_000_000 else _COARSE_TICK_NS
    age = time.time_ns() - status.st_ctime_ns
    if 0 <= age < tick:
        time.sleep((tick - age) / 1e9)
    return age


def _is_open_for_writing(fd: int) -> bool | None:
    """The kernel refuses a read lease on such a file. Only its owner and root may ask; others get None."""
    try:
        # If a writer comes during the lease we get a signal, and the default one would end this process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    return False
