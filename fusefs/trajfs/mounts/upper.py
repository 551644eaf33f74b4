"""Read the upper folder of an overlay. What runs in the mount may still be changing it, so no path is trusted."""

import errno
import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trajcache.errors import Refused
from trajfs import blobs, trees
from trajfs.editor import check_depth
from trajfs.mounts import kernel
from trajfs.mounts.changes import OVERLAY_XATTR, Changes, Intake, Seen, SideBatch, links_of
from trajfs.mounts.mount import MountSpec
from trajfs.mounts.plain import Handles
from trajfs.objects import Blob, Entry, Listing
from trajfs.store import Batch
from trajfs.trees import join, show

UPPER, WORK = "upper", "work"
# Beside them, one file with this suffix for each plain layer that holds hard links.
HANDLES_SUFFIX = ".handles"

_ESCAPED = OVERLAY_XATTR + b"overlay."
_HOST_LABEL = b"security.selinux"
_READS_OF_A_CHANGING_FILE = 8
_SETTLED_AFTER_NS = 20_000_000
# An index entry is named by a header, the lower filesystem's UUID, and its handle for the file.
_HANDLE_OFFSET = 21
_FUSE_HANDLE = struct.Struct("=III")
_LOW = 0xFFFFFFFF


def exists(plan: MountSpec) -> bool:
    return (plan.folder / UPPER).is_dir()


def read_offline(plan: MountSpec, intake: Intake) -> Changes:
    return Reader(plan, intake, None, []).changes()


def written_bytes(folder: Path) -> int:
    total, pending = 0, [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as listing:
            for item in listing:
                with suppress(FileNotFoundError):
                    status = item.stat(follow_symlinks=False)
                    total += 256 + status.st_blocks * 512 // (
                        1 if stat.S_ISDIR(status.st_mode) else status.st_nlink
                    )
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(item.path)
    return total


class Reader:
    """`merged` is the overlay itself, while it is mounted. `handles` are the files that describe its layers."""

    def __init__(self, plan: MountSpec, intake: Intake, merged: Path | None, handles: list[Path]) -> None:
        self._plan = plan
        self._intake = intake
        self._merged = merged and bytes(merged)
        self._handles = handles if merged else list(plan.folder.glob(f"*{HANDLES_SUFFIX}"))
        self._group_by_inode: dict[int, int] = {}
        self._relinked: dict[int, Entry] = {}
        self._linked_blobs: dict[int, Blob] = {}

    def changes(self) -> Changes:
        plan = self._plan
        if plan.state.tree.links:
            self._read_index()
        with _located(bytes(plan.folder / UPPER), None) as fd:
            shown = plan.top_entry(self._intake.batch)
            entry, _ = self._describe(fd, os.fstat(fd))
            top = Seen(replace(entry, listing=shown.listing, inode=shown.inode), plan.top)
            self._read_folder(fd, top, plan.top)
        return Changes(top, self._relinked)

    def restat(self, path: bytes, entry: Entry) -> Entry:
        """The entry with the ctime and inode number that the mount shows."""
        if self._merged:
            with suppress(OSError):
                status = os.lstat(self._merged + b"/" + path[len(self._plan.top) :])
                return replace(entry, ctime_ns=status.st_ctime_ns, inode=status.st_ino & _LOW)
        return entry

    def _read_folder(self, located: int, folder: Seen, path: bytes) -> None:
        for name in os.listdir(_through(located)):
            # A name can go between the listing and the look.
            with suppress(FileNotFoundError), _located(name, located) as fd:
                folder.children[name] = self._read(fd, folder, name, join(path, name))

    def _read(self, fd: int, parent: Seen, name: bytes, path: bytes) -> Seen | None:
        check_depth(path)
        status = os.fstat(fd)
        if stat.S_ISCHR(status.st_mode) and status.st_rdev == 0:
            return None
        if (group := self._group_by_inode.get(status.st_ino)) is not None:
            return Seen(self._relinked[group], link=group)
        entry, marks = self._describe(fd, status)
        if entry.listing is None:
            entry = self._with_content(fd, status, entry, path)
            if b"origin" in marks:
                entry = replace(entry, inode=self.restat(path, entry).inode)
            return Seen(entry, link=-status.st_ino if status.st_nlink > 1 else None)
        origin, lower = self._continued(parent, name, marks)
        seen = Seen(replace(entry, listing=lower.listing, inode=lower.inode) if lower else entry, origin)
        self._read_folder(fd, seen, path)
        return seen

    def _continued(
        self, parent: Seen, name: bytes, marks: dict[bytes, bytes]
    ) -> tuple[bytes | None, Entry | None]:
        """The path and entry of the lower directory that shows through an upper one."""
        batch, plan = self._intake.batch, self._plan
        name = marks.get(b"redirect", name)
        if marks.get(b"opaque") == b"y":
            return None, None
        if name.startswith(b"/"):
            origin = join(plan.top, name[1:])
            lower = trees.lookup(batch, plan.state.tree.root, origin)
        elif parent.origin is not None:
            origin, lower = join(parent.origin, name), trees.lookup(batch, parent.entry, name)
        else:
            return None, None
        if lower is None and origin in plan.added:
            lower = plan.added[origin].entry
        return (origin, lower) if lower and lower.listing is not None else (None, None)

    def _read_index(self) -> None:
        """A hard-linked lower file is copied to the index, which may be the only place that shows the change."""
        index = self._plan.folder / WORK / "index"
        with suppress(FileNotFoundError):
            names = [name for name in os.listdir(index) if not name.startswith("#")]
            if not names:
                return
            plain: Handles = {}
            for file in self._handles:
                plain |= msgspec.msgpack.decode(file.read_bytes(), type=Handles)
            links = links_of(self._intake.batch.store, self._plan.state.tree.links)
            for name in names:
                handle = bytes.fromhex(name)[_HANDLE_OFFSET:]
                if handle in plain:
                    member, inode = plain[handle]
                    group = links.group_of[member]
                else:
                    _, inode, generation = _FUSE_HANDLE.unpack(handle)
                    group = generation - 1
                with suppress(FileNotFoundError), _located(bytes(index / name), None) as fd:
                    status = os.fstat(fd)
                    entry = self._with_content(
                        fd, status, self._describe(fd, status)[0], links.groups[group][0]
                    )
                    self._relinked[group] = replace(entry, inode=inode & _LOW)
                    self._group_by_inode[status.st_ino] = group

    def _describe(self, fd: int, status: os.stat_result) -> tuple[Entry, dict[bytes, bytes]]:
        """The entry, without a file's content, and the marks that overlayfs has put on it."""
        xattrs, marks = [], {}
        for name in map(os.fsencode, os.listxattr(_through(fd))):
            try:
                value = os.getxattr(_through(fd), name)
            except OSError as error:
                if error.errno == errno.ENODATA:
                    continue
                raise
            if name.startswith(_ESCAPED):
                xattrs.append((OVERLAY_XATTR + name[len(_ESCAPED) :], value))
            elif name.startswith(OVERLAY_XATTR):
                marks[name[len(OVERLAY_XATTR) :]] = value
            elif name != _HOST_LABEL:
                xattrs.append((name, value))
        mode = status.st_mode
        entry = Entry(
            mode,
            status.st_uid,
            status.st_gid,
            status.st_mtime_ns,
            status.st_ctime_ns,
            status.st_ino & _LOW,
            xattrs=tuple(sorted(xattrs)),
            listing=Listing() if stat.S_ISDIR(mode) else None,
            target=os.readlink(b"", dir_fd=fd) if stat.S_ISLNK(mode) else b"",
            device=status.st_rdev,
        )
        return entry, marks

    def _with_content(self, located: int, status: os.stat_result, entry: Entry, path: bytes) -> Entry:
        if not stat.S_ISREG(status.st_mode):
            return entry
        intake = self._intake
        batch = intake.batch_for(path)
        blob = intake.recall(_version(status)) or self._linked_blobs.get(status.st_ino)
        if blob is None:
            with open(_through(located), "rb", buffering=0) as file:
                status, blob, lasting = self._read_steadily(batch, file.fileno(), path)
            entry = replace(entry, mtime_ns=status.st_mtime_ns, ctime_ns=status.st_ctime_ns)
        else:
            lasting = status.st_ino not in self._linked_blobs
        if batch is intake.batch:
            if lasting:
                intake.learned[_version(status)] = blob
            elif status.st_nlink > 1:
                self._linked_blobs[status.st_ino] = blob
        return replace(entry, blob=blob)

    def _read_steadily(self, batch: Batch, fd: int, path: bytes) -> tuple[os.stat_result, Blob, bool]:
        """The file as it was at one moment, and whether any later change is sure to alter its times."""
        if self._intake.quiet:
            status = os.fstat(fd)
            return status, blobs.write_file(batch, fd, status.st_size), False
        unstored = SideBatch(batch, keeps=False)
        earlier: tuple[os.stat_result, Blob] | None = None
        for _ in range(_READS_OF_A_CHANGING_FILE):
            status = os.fstat(fd)
            lasting = status.st_ctime_ns < time.time_ns() - _SETTLED_AFTER_NS and kernel.watch_mapped_writes(
                fd
            )
            blob = blobs.write_file(batch, fd, status.st_size)
            after = os.fstat(fd)
            if _version(after) == _version(status):
                # Times miss writes through a mapping.
                if blob == blobs.write_file(unstored, fd, blob.size):
                    return status, blob, lasting
            elif (
                # A log never rests, but it only grows.
                earlier
                and earlier[1].size < blob.size < after.st_size
                and earlier[1] == blobs.write_file(unstored, fd, earlier[1].size)
            ):
                return *earlier, False
            earlier = status, blob
        raise Refused(f"{show(path)} keeps changing while it is read; pause what writes to it and try again")


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def _located(name: bytes, folder: int | None) -> Iterator[int]:
    """A descriptor that pins one inode of any kind, without opening it."""
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        yield fd
    finally:
        os.close(fd)


def _through(fd: int) -> bytes:
    return b"/proc/self/fd/%d" % fd
