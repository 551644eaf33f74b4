"""A state's files as a step would find them, without mounting it. Whatever leads out of the state raises."""

import fnmatch
import glob
import re
from collections.abc import Iterator
from itertools import islice

from trajcache.tools.readers import NotPlain, Reach
from trajcache.tools.shell_words import Glob
from trajfs import blobs, trees
from trajfs.objects import MAX_SYMLINKS, Blob, Entry, Listing
from trajfs.state import WORKSPACE_FOLDERS, State
from trajfs.store import Reader

# A sandbox puts its own files in these places.
_MOUNT_POINTS = frozenset(
    {
        b"/proc",
        b"/sys",
        b"/dev",
        b"/etc/hostname",
        b"/etc/hosts",
        b"/etc/resolv.conf",
        b"/etc/mtab",
        b"/.dockerenv",
    }
)
_ABOVE_MOUNT_POINTS = {b"": b"/proc", b"/etc": b"/etc/hostname"}
_OWN_STREAMS = (b"/dev/null", b"/dev/stdin")
_MOST_MATCHES = 20_000
_MOST_SEARCHED_ENTRIES = 500_000
_MOST_REMEMBERED_FOLDERS = 20_000
_MOST_TEXT_BYTES = 32 << 20

# The symlinks beneath a folder, by its stored object. States share most of their folders.
_symlinks: dict[bytes, tuple[bytes, ...]] = {}


class Outside(NotPlain):
    """`path` is where the state was left, with the rest of the path that was being followed."""

    def __init__(self, path: bytes) -> None:
        super().__init__(f"it can reach {trees.show(path[:100])}, which is no part of the state")
        self.path = path


class FileView:
    """Places are absolute and free of symlinks, and the root is the empty one."""

    def __init__(self, reader: Reader, state: State) -> None:
        self._reader, self._root = reader, state.tree.root
        self.is_workspace = state.config.kind == "workspace"

    def resolve(self, folder: bytes, path: bytes) -> tuple[bytes, Entry | None]:
        """Where a path leads from a place, and what is there. The first missing name ends it."""
        trail = [(b"", self._root)]
        ahead, followed = (path if path[:1] == b"/" else folder + b"/" + path).split(b"/")[::-1], 0
        while ahead:
            name, (here, above) = ahead.pop(), trail[-1]
            if not above.listing:
                return here + b"/" + name, None
            if name == b".." and len(trail) > 1:
                trail.pop()
            if name in (b"", b".", b".."):
                continue
            place = here + b"/" + name
            if place in _MOUNT_POINTS or (self.is_workspace and not here and name not in WORKSPACE_FOLDERS):
                raise Outside(b"/".join([place, *reversed(ahead)]))
            if (entry := trees.find(self._reader, above.listing, name)) is None:
                return place, None
            if entry.target:
                # The kernel stops here, but `realpath` goes on.
                if (followed := followed + 1) > MAX_SYMLINKS:
                    raise NotPlain(f"it follows too many symlinks at {trees.show(place[:100])}")
                trail = trail[:1] if entry.target[:1] == b"/" else trail
                ahead += entry.target.split(b"/")[::-1]
            else:
                trail.append((place, entry))
        return trail[-1]

    def check(self, folder: bytes, path: bytes, reach: Reach) -> None:
        """Raises NotPlain unless a read of this reach stays in the state."""
        waiting, seen = [(folder, path)], set()
        while waiting:
            try:
                place, entry = self.resolve(*waiting.pop())
            except Outside as outside:
                if reach in ("content", "text") and outside.path in _OWN_STREAMS:
                    return
                raise
            if reach in ("tree", "links") and place in _ABOVE_MOUNT_POINTS:
                raise Outside(_ABOVE_MOUNT_POINTS[place])
            if self.is_workspace and not place:
                raise Outside(b"/")
            if reach == "text" and entry and entry.blob and not self._is_text(entry.blob):
                raise NotPlain(f"it pipes {trees.show(place)}, which is binary or very large, to `grep`")
            if reach == "links" and entry and entry.listing and place not in seen:
                seen.add(place)
                if entry.listing.entries > _MOST_SEARCHED_ENTRIES or len(seen) > _MOST_MATCHES:
                    raise NotPlain(f"it follows symlinks in {trees.show(place)}, which is too large to check")
                waiting += ((place, link) for link in self._symlinks_in(entry.listing))

    def matches(self, folder: bytes, word: Glob) -> list[bytes]:
        """Every path that the glob may stand for, in any shell and locale, and perhaps more."""
        paths, at = [b""], 0
        for part in word.split("/"):
            bare, lead = word.bare[at : at + len(part)], b"/" if at else b""
            at += len(part) + 1
            if not re.search(r"[*?[]", bare):
                paths = [path + lead + part.encode("latin-1") for path in paths]
                continue
            pattern = _loose_pattern(part, bare)
            found = (
                path + lead + name
                for path in paths
                for name in self._names(folder, path + lead)
                if fnmatch.fnmatchcase(name, pattern) and (name[:1] != b"." or part[0] in ".[")
            )
            if len(paths := list(islice(found, _MOST_MATCHES + 1))) > _MOST_MATCHES:
                raise NotPlain(f"a glob in it matches more than {_MOST_MATCHES:,} files, too many to check")
        return paths

    def _is_text(self, blob: Blob) -> bool:
        return blob.size <= _MOST_TEXT_BYTES and 0 not in blobs.read(self._reader, blob)

    def _names(self, folder: bytes, path: bytes) -> Iterator[bytes]:
        place, entry = self.resolve(folder, path)
        if place in _ABOVE_MOUNT_POINTS:
            if self.is_workspace:
                raise Outside(b"/")
            yield from (
                name for above, _, name in (p.rpartition(b"/") for p in _MOUNT_POINTS) if above == place
            )
        if entry and entry.listing:
            yield from (b".", b"..")
            yield from (name for name, _ in trees.entries(self._reader, entry.listing))

    def _symlinks_in(self, listing: Listing) -> tuple[bytes, ...]:
        if (known := _symlinks.get(listing.node)) is not None:
            return known
        found: list[bytes] = []
        for name, entry in trees.entries(self._reader, listing):
            if entry.target:
                found.append(name)
            elif entry.listing:
                found += (name + b"/" + link for link in self._symlinks_in(entry.listing))
        if len(_symlinks) > _MOST_REMEMBERED_FOLDERS:
            _symlinks.clear()
        return _symlinks.setdefault(listing.node, tuple(found))


def _loose_pattern(part: str, bare: str) -> bytes:
    """What `?` and brackets match depends on the locale, so here they match anything."""
    if (opening := bare.find("[")) >= 0:
        closing = max(part.rfind("]"), opening)
        part, bare = (text[:opening] + "*" + text[closing + 1 :] for text in (part, bare))
    pieces = (
        "*" if mark in "*?" else glob.escape(character) for character, mark in zip(part, bare, strict=True)
    )
    return "".join(pieces).encode("latin-1")
