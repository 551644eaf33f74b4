"""Read the upper folder of an overlay. What runs in the mount may still be changing it, so no path is trusted."""

import errno
import os
import stat
import struct
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trajfs.editor import check_depth
from trajfs.mounts import kernel, steady
from trajfs.mounts.baseline import Baseline, Known, Note
from trajfs.mounts.changes import OVERLAY_XATTR, Changes, Intake, Relinked, Seen, links_of
from trajfs.mounts.mount import MountSpec
from trajfs.mounts.plain import Handles
from trajfs.mounts.upper_watch import (
    INDEX,
    UPPER,
    Inode,
    UpperWatch,
    names_to_read,
    space_of,
    version_of,
)
from trajfs.objects import Entry, Listing
from trajfs.trees import join

# Beside the upper folder, one file with this suffix for each plain layer that holds hard links.
HANDLES_SUFFIX = ".handles"

_ESCAPED = OVERLAY_XATTR + b"overlay."
_HOST_LABEL = b"security.selinux"
# An index entry is named by a header, the lower filesystem's UUID, and its handle for the file.
_HANDLE_OFFSET = 21
_FUSE_HANDLE = struct.Struct("=III")
_LOW = 0xFFFFFFFF
_NOTES_PER_QUEUE = 2048


def exists(plan: MountSpec) -> bool:
    return (plan.folder / UPPER).is_dir()


def read_offline(plan: MountSpec, intake: Intake) -> Changes:
    return Reader(plan, intake, None, [], None).changes()


class Reader:
    """`merged` is the overlay itself, while it is mounted. `handles` are the files that describe its layers.

    With a `watch`, it reads only what may have changed since the baseline, and leaves `notes` for the next one.
    """

    def __init__(
        self,
        plan: MountSpec,
        intake: Intake,
        merged: Path | None,
        handles: list[Path],
        watch: UpperWatch | None,
    ) -> None:
        self.notes: list[Note] = []
        self.writable: set[bytes] = set()
        self._plan = plan
        self._intake = intake
        self._merged = merged and bytes(merged)
        self._handles = handles if merged else list(plan.folder.glob(f"*{HANDLES_SUFFIX}"))
        self._watch = watch
        self._baseline = watch.baseline if watch else Baseline()
        self._is_quiet = intake.processes == "none"
        self._started_ns = kernel.file_clock_ns()
        self._suspects = watch.suspects(mappings=not self._is_quiet) if watch else {}
        # What each hard-linked inode holds, or None if it is unchanged.
        self._linked: dict[Hashable, tuple[Known, Seen | None]] = {}

    def changes(self) -> Changes:
        plan, changes = self._plan, Changes(None)
        if plan.state.tree.links and self._is_suspect(INDEX.encode()):
            with suppress(FileNotFoundError), Inode(bytes(plan.folder / INDEX)) as index:
                changes.relinked = self._read_index(index)
        if self._is_suspect(UPPER.encode()):
            with Inode(bytes(plan.folder / UPPER), is_quiet=self._is_quiet) as inode:
                key, status = self._identify(inode)
                changes.top = self._read_folder(
                    inode, key, status, Note(None, UPPER.encode()), plan.top, None
                )
        if self._watch and len(self.notes) > _NOTES_PER_QUEUE:
            self._watch.make_room()
        return changes

    @cached_property
    def _is_in_memory(self) -> bool:
        """There, a write through a mapping changes no time."""
        return kernel.is_in_memory(self._plan.folder)

    def _is_suspect(self, root: bytes) -> bool:
        top = self._baseline.top
        return root not in (top.names or ()) or root in self._suspects.get(top, ())

    def _identify(self, inode: Inode) -> tuple[Hashable, os.stat_result]:
        """The inode's key and status. From now on, every change to it is noticed."""
        status = os.fstat(inode.fd)
        if self._watch is None or _is_whiteout(status):
            return status.st_ino, status
        # Unlike an inode number, a handle is never given to another file.
        key = kernel.handle_of(inode.fd)
        if self._watch.subscription and not self._baseline.get(key):
            self._watch.subscription.watch(inode.place, is_folder=stat.S_ISDIR(status.st_mode))
        return key, status

    def _note(self, note: Note) -> None:
        if self._watch:
            self.notes.append(note)
            if len(self.notes) % _NOTES_PER_QUEUE == 0:
                self._watch.make_room()

    def _found(self, key: Hashable, status: os.stat_result) -> Known:
        lasting = steady.is_older(status, self._started_ns)
        return Known(key, version_of(status), lasting, space_of(status))

    def _read_folder(
        self,
        inode: Inode,
        key: Hashable,
        status: os.stat_result,
        note: Note,
        path: bytes,
        above: Known | None,
    ) -> Seen | None:
        """None if nothing in it has changed."""
        entry, marks = _describe(inode, status)
        known = self._baseline.get(key)
        origin = known.origin if known else self._origin(above, note.name, marks)
        source = (
            self._baseline.path(known) if known else None if origin is None else self._baseline.follow(origin)
        )
        old = self._intake.settled_folder(source)
        found = note.found = replace(
            self._found(key, status), names={}, origin=origin if known or old else None
        )
        self._note(note)
        seen = Seen(replace(entry, listing=old.listing, inode=old.inode), source) if old else Seen(entry)
        if known and old:
            names = names_to_read(inode, known, self._suspects) | self._intake.unstored_names(
                seen, path, known
            )
        else:
            names = {*inode.names(), *((known and known.names) or ())}
        for name in names:
            self._read_name(inode, found, known, seen, name, join(path, name))
        is_same = known and source == path and old and replace(seen.entry, ctime_ns=old.ctime_ns) == old
        return None if is_same and not seen.children else seen

    def _origin(self, above: Known | None, name: bytes, marks: dict[bytes, bytes]) -> bytes | None:
        """The mounted path of the lower directory that would show through an upper one."""
        if above is None:
            return self._plan.top
        name = marks.get(b"redirect", name)
        if marks.get(b"opaque") == b"y":
            return None
        if name.startswith(b"/"):
            return join(self._plan.top, name[1:])
        return None if above.origin is None else join(above.origin, name)

    def _read_name(
        self, above: Inode, folder: Known, before: Known | None, seen: Seen, name: bytes, path: bytes
    ) -> None:
        note, earlier = Note(folder.key, name), (before and before.names) or {}
        try:
            with Inode(name, above, is_quiet=self._is_quiet) as inode:
                check_depth(path)
                key, status = self._identify(inode)
                if _is_whiteout(status):
                    note.hides = True
                    self._note(note)
                    if earlier.get(name) or self._intake.settled_child(seen, name):
                        seen.children[name] = None
                    return
                if stat.S_ISDIR(status.st_mode):
                    child = self._read_folder(inode, key, status, note, path, folder)
                else:
                    stays = (known := earlier.get(name)) and known.key == key
                    old = self._intake.settled_child(seen, name) if stays else None
                    child = self._read_file(inode, key, status, note, path, old)
                if child:
                    seen.children[name] = child
        except FileNotFoundError:
            # A name can go at any moment.
            if name in earlier or note.found:
                self._note(Note(folder.key, name))
                seen.children[name] = None

    def _read_file(
        self, inode: Inode, key: Hashable, status: os.stat_result, note: Note, path: bytes, old: Entry | None
    ) -> Seen | None:
        """None if it is unchanged. `old` is its settled entry, if it had this name then."""
        if key in self._linked:
            note.found, seen = self._linked[key]
            self._note(note)
            return seen and replace(seen)
        intake, found, known = self._intake, self._found(key, status), self._baseline.get(key)
        is_regular = stat.S_ISREG(status.st_mode)
        has_writer = is_regular and steady.may_have_writer(inode.fd, intake.processes)
        if has_writer and isinstance(key, bytes):
            self.writable.add(key)
        is_same = old is not None and known is not None and known.version == found.version
        if is_same and known and known.lasting:
            seen = None
        else:
            entry, marks = _describe(inode, status)
            if is_regular:
                entry, found.lasting = steady.with_content(
                    intake,
                    inode,
                    status,
                    entry,
                    path,
                    has_writer=has_writer,
                    is_old=found.lasting and not self._is_in_memory,
                    must_be_whole=self._plan.at is not None,
                )
            if is_same and old:
                entry = replace(entry, ctime_ns=old.ctime_ns, inode=old.inode)
            elif b"origin" in marks:
                entry = replace(entry, inode=self._shown_inode(path, entry))
            seen = Seen(entry, link=-status.st_ino if status.st_nlink > 1 else None)
        note.found = found
        self._note(note)
        if status.st_nlink > 1 and intake.batch_for(path) is intake.batch:
            self._linked[key] = found, seen
        return seen

    def _shown_inode(self, path: bytes, entry: Entry) -> int:
        if self._merged:
            with suppress(OSError):
                return os.lstat(self._merged + b"/" + path[len(self._plan.top) :]).st_ino & _LOW
        return entry.inode

    def _read_index(self, index: Inode) -> list[Relinked]:
        """A hard-linked lower file is copied to the index, which may be the only place that shows the change."""
        folder_key, status = self._identify(index)
        self._note(Note(None, INDEX.encode(), replace(self._found(folder_key, status), names={})))
        before = self._baseline.get(folder_key)
        names = names_to_read(index, before, self._suspects) if before else index.names()
        names = [name for name in names if not name.startswith(b"#")]
        plain: Handles = {}
        for file in self._handles if names else ():
            plain |= msgspec.msgpack.decode(file.read_bytes(), type=Handles)
        relinked = []
        for name in names:
            links = links_of(self._intake.batch.store, self._plan.state.tree.links)
            handle = bytes.fromhex(name.decode())[_HANDLE_OFFSET:]
            if handle in plain:
                member, number = plain[handle]
                group = links.groups[links.group_of[member]]
            else:
                _, number, generation = _FUSE_HANDLE.unpack(handle)
                group = links.groups[generation - 1]
            paths = list(filter(None, map(self._baseline.follow, group)))
            try:
                with Inode(name, index) as inode:
                    key, status = self._identify(inode)
                    old = self._settled_link(key, folder_key, paths)
                    seen = self._read_file(inode, key, status, Note(folder_key, name), group[0], old)
            except FileNotFoundError:
                self._note(Note(folder_key, name))
                continue
            if seen:
                seen.entry, seen.link = replace(seen.entry, inode=number & _LOW), -status.st_ino
                relinked.append(Relinked(seen, paths))
        return relinked

    def _settled_link(self, key: Hashable, index_key: Hashable, paths: list[bytes]) -> Entry | None:
        if known := self._baseline.get(key):
            named = [(folder, name) for folder, name in known.places if folder.key != index_key]
            if paths := paths or [join(self._baseline.path(folder), name) for folder, name in named]:
                return self._intake.settled_entry(paths[0])
        return None


def _is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def _describe(inode: Inode, status: os.stat_result) -> tuple[Entry, dict[bytes, bytes]]:
    """The entry, without a file's content, and the marks that overlayfs has put on it."""
    xattrs, marks = [], {}
    for name in map(os.fsencode, os.listxattr(inode.place)):
        try:
            value = os.getxattr(inode.place, name)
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
        target=os.readlink(b"", dir_fd=inode.fd) if stat.S_ISLNK(mode) else b"",
        device=status.st_rdev,
    )
    return entry, marks
