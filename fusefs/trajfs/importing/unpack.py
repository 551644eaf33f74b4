"""Apply tar members to a tree, as extracting them would. Nothing here touches the host's files."""

import io
import posixpath
import stat

from msgspec.structs import replace

from trajcache.errors import InvalidInput
from trajfs.editor import Editor
from trajfs.importing.job import FIXED_TIME_NS, Job
from trajfs.importing.tar_reader import Member, TarReader
from trajfs.objects import MAX_DEPTH, MAX_SYMLINKS, Entry, Listing, inode_for
from trajfs.oci_format import OPAQUE, WHITEOUT
from trajfs.state import Tree
from trajfs.trees import join, show

_HELD_ENTRIES = 100_000
_HELD_BYTES = 32 << 20
_MAX_PATH_BYTES = 256 * MAX_DEPTH


class Unpacker:
    """With `layers`, whiteouts delete, and an absolute symlink leads to the image's own root."""

    def __init__(self, job: Job, *, layers: bool = False) -> None:
        self._job = job
        self._layers = layers
        self._editor = Editor(job.batch, job.frame(Listing()))
        self._held_entries = self._held_bytes = 0
        # Members come folder by folder, so each folder is resolved about once.
        self._folder: tuple[bytes, bytes] | None = None
        self._in_this_layer: set[bytes] = set()
        self._has_lower = False
        self._once_linked: set[bytes] = set()

    def add(self, source: io.BufferedReader) -> None:
        reader = TarReader(source, self._job, is_layer=self._layers)
        self._in_this_layer = set()
        for number, member in enumerate(reader.members()):
            if number == 0 and not member.starts_export:
                self._job.own(member.uid, member.gid)
            self._add(reader, member)
            self._held_entries += 1
            self._held_bytes += len(member.link) + sum(len(value) for _, value in member.xattrs)
            if self._held_entries >= _HELD_ENTRIES or self._held_bytes >= _HELD_BYTES:
                self._editor = Editor(self._job.batch, self._editor.finish())
                self._held_entries = self._held_bytes = 0
        self._has_lower = True

    def finish(self) -> Tree:
        # A file that outlives its other names must not keep an inode number that came from one of them.
        editor = Editor(self._job.batch, self._editor.finish())
        for path in self._once_linked:
            if (entry := editor.get(path)) and entry.links == 1:
                editor.update(path, replace(entry, inode=inode_for(path)))
        return editor.finish()

    def _add(self, reader: TarReader, member: Member) -> None:
        editor = self._editor
        folder, name = self._locate(member.name, member)
        if not name:
            if not stat.S_ISDIR(member.mode):
                raise InvalidInput(f"{show(member.name)} is not a name that a file can have")
            if member.starts_export:
                editor.update(folder, self._entry(reader, member, folder))
            return
        if self._layers and (name.startswith(WHITEOUT) or b"/" + WHITEOUT in b"/" + folder):
            self._white_out(folder, name, member)
            return
        path = join(folder, name)
        if self._folder is None:
            editor.make_parents(path, FIXED_TIME_NS)
            spelled, _, last = member.name.rstrip(b"/").rpartition(b"/")
            self._folder = (spelled, folder) if last == name else None
        if self._has_lower:
            self._note(path)
        old = editor.get(path)
        if old is not None:
            self._folder = None
        if member.is_hard_link:
            existing = join(*self._locate(member.link, member))
            editor.link(existing, path)
            self._once_linked |= {existing, path}
            if self._layers:
                self._restamp(path, member)
        elif old and old.listing and stat.S_ISDIR(member.mode):
            editor.update(path, self._entry(reader, member, path))
        else:
            editor.put(path, self._entry(reader, member, path))

    def _restamp(self, path: bytes, link: Member) -> None:
        """Container engines give the file its hard link's mode, owner and time. GNU tar does not."""
        old = self._editor.get(path)
        assert old is not None
        mode = stat.S_IFMT(old.mode) | stat.S_IMODE(link.mode)
        xattrs = tuple(sorted(dict(old.xattrs + link.xattrs).items()))
        new = self._job.entry(
            path, mode, link.uid, link.gid, link.mtime_ns, xattrs, old.blob, None, old.target, old.device
        )
        if replace(new, inode=old.inode, links=old.links) != old:
            self._editor.update(path, new)

    def _entry(self, reader: TarReader, member: Member, path: bytes) -> Entry:
        mode = member.mode
        return self._job.entry(
            path,
            mode,
            member.uid,
            member.gid,
            member.mtime_ns,
            member.xattrs,
            reader.blob(member) if stat.S_ISREG(mode) else None,
            Listing() if stat.S_ISDIR(mode) else None,
            member.link if stat.S_ISLNK(mode) else b"",
            member.device,
        )

    def _locate(self, path: bytes, member: Member) -> tuple[bytes, bytes]:
        """The real folder that a path lies in, and its last name, which is empty for the top folder."""
        if len(path) > _MAX_PATH_BYTES:
            raise InvalidInput(f"{show(path[:80])}... is longer than any path can be")
        if path.startswith(b"/") and self._job.kind == "workspace":
            raise _escape(member, f"{show(path)} is an absolute path")
        parent, _, name = path.rstrip(b"/").rpartition(b"/")
        if self._folder and self._folder[0] == parent and name not in (b"", b".", b".."):
            return self._folder[1], name
        self._folder = None
        # Container engines drop `a/..` without looking at `a`.
        cleaned = posixpath.normpath(path) if self._layers else path
        names = [name for name in cleaned.split(b"/") if name not in (b"", b".")]
        if b".." in names:
            raise _escape(member, f"{show(path)} contains '..'")
        return self._resolve(names[:-1], member), names[-1] if names else b""

    def _resolve(self, names: list[bytes], member: Member) -> bytes:
        top = here = self._job.top
        ahead, followed, link = names[::-1], 0, b""
        while ahead:
            name = ahead.pop()
            if name == b"..":
                if here == top and not self._layers:
                    raise _escape(member, f"it passes through a symlink to {show(link)}")
                here = here.rpartition(b"/")[0]
            elif name not in (b"", b"."):
                entry = self._editor.get(join(here, name))
                if entry is None or not entry.target:
                    here = join(here, name)
                    if here.count(b"/") > MAX_DEPTH:
                        break  # the editor refuses it
                    continue
                link, followed = entry.target, followed + 1
                if followed > MAX_SYMLINKS:
                    raise InvalidInput(f"{show(member.name)} passes through too many symlinks")
                if link.startswith(b"/"):
                    if not self._layers:
                        raise _escape(member, f"it passes through a symlink to {show(link)}")
                    here = top
                ahead += link.split(b"/")[::-1]
        return here

    def _note(self, path: bytes) -> None:
        while path and path not in self._in_this_layer:
            self._in_this_layer.add(path)
            path = path.rpartition(b"/")[0]

    def _white_out(self, folder: bytes, name: bytes, member: Member) -> None:
        parent = join(*self._locate(member.name.rstrip(b"/").rpartition(b"/")[0], member))
        self._folder = None
        # A layer may put a file or a symlink in a folder's place, and still list what the folder held.
        if parent in self._in_this_layer and (entry := self._editor.get(parent)) and not entry.listing:
            return
        if name == OPAQUE:
            self._editor.make_parents(join(folder, name), FIXED_TIME_NS)
            if self._has_lower:
                self._note(folder)
                self._hide_lower_inside(folder)
        elif name.startswith(WHITEOUT) and self._has_lower:
            self._hide_lower(join(folder, name[len(WHITEOUT) :] or b"."))

    def _hide_lower(self, path: bytes) -> None:
        """A whiteout hides only what earlier layers made, wherever it stands in its own."""
        if path not in self._in_this_layer:
            self._editor.remove(path)
        elif (entry := self._editor.get(path)) and entry.listing:
            self._hide_lower_inside(path)

    def _hide_lower_inside(self, folder: bytes) -> None:
        if (marker := join(folder, OPAQUE)) not in self._in_this_layer:  # once in a layer is enough
            self._in_this_layer.add(marker)
            for name in list(self._editor.names(folder)):
                self._hide_lower(join(folder, name))


def _escape(member: Member, how: str) -> InvalidInput:
    return InvalidInput(f"the member {show(member.name[:200])} escapes the archive's root: {how[:300]}")
