"""What had been written to a mount when it was last settled, so that a commit need look only at what came after.

A *mounted* path is one in the tree that was mounted, and a *settled* path one in the tree that was last settled.
"""

from collections.abc import Hashable, Iterable

from msgspec import Struct

from trajfs.trees import join


class Known(Struct, eq=False):
    """A written inode, under the driver's own `key` for it.

    `lasting` says that any later change alters `version`. Only a folder has `names`, where None hides a name of
    the folder at the mounted path `origin`.
    """

    key: Hashable
    version: Hashable = None
    lasting: bool = False
    disk_bytes: int = 0
    origin: bytes | None = None
    names: "dict[bytes, Known | None] | None" = None
    places: "tuple[tuple[Known, bytes], ...]" = ()


class Note(Struct, gc=False):
    """What a reading found at one name in the folder with this key."""

    folder: Hashable
    name: bytes
    found: Known | None = None
    hides: bool = False


# The names to look at in each folder. They include the way to every folder that has some.
Suspects = dict[Known, set[bytes]]


class Baseline:
    """`top` stands above the driver's own roots, and has the key None."""

    def __init__(self) -> None:
        self.top = Known(None, names={})
        self.disk_bytes = 0
        self._by_key: dict[Hashable, Known] = {None: self.top}
        self._by_origin: dict[bytes, Known] = {}

    def get(self, key: Hashable) -> Known | None:
        return self._by_key.get(key)

    def path(self, known: Known) -> bytes:
        """One settled path of this inode."""
        names = []
        folder, name = known.places[-1]
        while folder is not self.top:
            names.append(name)
            folder, name = folder.places[-1]
        return b"/".join(reversed(names))

    def follow(self, mounted: bytes) -> bytes | None:
        """The settled path of what was at a mounted path, unless it had been written or removed by then."""
        above = mounted
        while above:
            above, _, name = above.rpartition(b"/")
            if folder := self._by_origin.get(above):
                if name in (folder.names or ()):
                    return None
                return join(self.path(folder), mounted[len(above) :].lstrip(b"/"))
        return mounted

    def suspects(self, keys: Iterable[Hashable], names: Iterable[tuple[Hashable, bytes]]) -> Suspects:
        """Where to look for changes to these inodes, and to these names in the folders with these keys."""
        suspects: Suspects = {}
        pending = [place for key in keys if (known := self._by_key.get(key)) for place in known.places]
        pending += [(folder, name) for key, name in names if (folder := self._by_key.get(key))]
        while pending:
            folder, name = pending.pop()
            if name not in suspects.setdefault(folder, set()):
                suspects[folder].add(name)
                pending += folder.places
                if known := (folder.names or {}).get(name):
                    pending += known.places
        return suspects

    def advance(self, notes: Iterable[Note]) -> None:
        """Take in a reading of one moment. A folder's note comes before those of its names."""
        displaced = []
        for note in notes:
            folder = self._by_key[note.folder]
            assert folder.names is not None
            old, new = folder.names.get(note.name), note.found and self._update(note.found)
            if old and old is not new:
                old.places = _without(old.places, folder, note.name)
                displaced.append(old)
            if new and old is not new:
                new.places += ((folder, note.name),)
            if new or note.hides:
                folder.names[note.name] = new
            else:
                folder.names.pop(note.name, None)
        self._forget(displaced)

    def _update(self, found: Known) -> Known:
        known = self._by_key.setdefault(found.key, found)
        self.disk_bytes += found.disk_bytes - (0 if known is found and not known.places else known.disk_bytes)
        known.version, known.lasting, known.disk_bytes = found.version, found.lasting, found.disk_bytes
        if known.origin is not None:
            self._by_origin[known.origin] = known
        return known

    def _forget(self, displaced: list[Known]) -> None:
        while displaced:
            known = displaced.pop()
            if known.places or self._by_key.pop(known.key, None) is None:
                continue
            self.disk_bytes -= known.disk_bytes
            if known.origin is not None and self._by_origin.get(known.origin) is known:
                del self._by_origin[known.origin]
            for name, inner in (known.names or {}).items():
                if inner:
                    inner.places = _without(inner.places, known, name)
                    displaced.append(inner)


def _without(
    places: tuple[tuple[Known, bytes], ...], folder: Known, name: bytes
) -> tuple[tuple[Known, bytes], ...]:
    return tuple(place for place in places if place != (folder, name))
