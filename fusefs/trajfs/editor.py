"""Make a new tree from an old one, at the cost of what changes, keeping hard-link groups true."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from trajcache.errors import InvalidInput, LimitExceeded
from trajfs import trees
from trajfs.objects import MAX_DEPTH, Entry, is_name, new_directory
from trajfs.state import Tree, read_links, write_links
from trajfs.store import Batch
from trajfs.trees import join, show


class _Folder:
    """A directory with unwritten changes."""

    __slots__ = ("changes", "entry")

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.changes: dict[bytes, _Folder | Entry | None] = {}


class _Paths:
    """Paths by the folders above them, so that those beneath one folder are found without looking at the rest."""

    def __init__(self, paths: Iterable[bytes]) -> None:
        self._inside: defaultdict[bytes, set[bytes]] = defaultdict(set)
        for path in paths:
            self.add(path)

    def add(self, path: bytes) -> None:
        while path and path not in (siblings := self._inside[parent := path.rpartition(b"/")[0]]):
            siblings.add(path)
            path = parent

    def pop_beneath(self, folder: bytes) -> Iterator[bytes]:
        """Gives the folders between too."""
        for path in self._inside.pop(folder, ()):
            yield path
            yield from self.pop_beneath(path)


class Editor:
    """Paths are exact: symlinks are not followed. Nothing here changes a time on its own."""

    def __init__(self, batch: Batch, tree: Tree | None = None) -> None:
        self._batch = batch
        self._tree = tree or Tree(new_directory(b""))
        self._root = _Folder(self._tree.root)
        self._group_of: dict[bytes, set[bytes]] | None = None
        self._linked: _Paths | None = None
        self._regrouped: list[set[bytes]] = []
        # New entries of groups in `_regrouped`, by `id`. Only `finish` gives them to every member.
        self._updated: dict[int, Entry] = {}

    def get(self, path: bytes) -> Entry | None:
        """The entry as it is now, except that `listing` and `links` are brought up to date only by `finish`."""
        found = (self._updated and self._updated.get(id(self._groups().get(path)))) or self._find(path)
        return found.entry if isinstance(found, _Folder) else found

    def names(self, path: bytes) -> Iterator[bytes]:
        folder = self._folder(path)
        assert folder.entry.listing is not None
        stored = (name for name, _ in trees.entries(self._batch, folder.entry.listing))
        return (name for name in sorted({*stored, *folder.changes}) if folder.changes.get(name, True))

    def put(self, path: bytes, entry: Entry) -> None:
        """Put a new inode at `path`, in place of what was there. A directory brings its listing."""
        self.remove(path)
        self._set(path, entry if entry.links == 1 else replace(entry, links=1))

    def update(self, path: bytes, entry: Entry) -> None:
        """Change the inode at `path`: its hard links follow, and a directory keeps what is in it."""
        if entry.listing is not None:
            folder = self._folder(path)
            folder.entry = replace(entry, listing=folder.entry.listing)
        elif group := self._group(path):
            self._updated[id(group)] = replace(entry, links=len(group))
            self._regrouped.append(group)
        else:
            self._set(path, replace(entry, links=1))

    def link(self, existing: bytes, path: bytes) -> None:
        entry = self.get(existing)
        if entry is None or entry.listing is not None or existing.startswith(path + b"/"):
            raise InvalidInput(f"{show(path)} is a hard link to {show(existing)}, which is not a file")
        if path != existing:
            self.remove(path)
            self._set(path, entry)
            groups = self._groups()
            group = groups[path] = groups.setdefault(existing, {existing})
            group.add(path)
            if self._linked:
                self._linked.add(existing)
                self._linked.add(path)
            self._regrouped.append(group)

    def remove(self, path: bytes) -> None:
        """Remove what is at `path`, if anything, and all beneath it."""
        entry = self.get(path)
        if entry is None:
            return
        if entry.listing is None:
            leaving = [path] if self._group(path) else []
        else:
            groups = self._groups()
            self._linked = self._linked or _Paths(groups)
            leaving = [member for member in self._linked.pop_beneath(path) if member in groups]
        for member in leaving:
            group = self._groups().pop(member)
            group.discard(member)
            self._regrouped.append(group)
        self._set(path, None)

    def make_parents(self, path: bytes, time_ns: int = 0) -> None:
        parent = path.rpartition(b"/")[0]
        if parent and self._find(parent) is None:
            check_depth(path)
            self.make_parents(parent, time_ns)
            self._set(parent, new_directory(parent, time_ns=time_ns))

    def finish(self) -> Tree:
        links = self._tree.links
        if self._regrouped:
            for group in {id(group): group for group in self._regrouped if group}.values():
                entry = self.get(next(iter(group)))
                assert entry is not None
                for member in group:
                    self._set(member, replace(entry, links=len(group)))
            self._updated.clear()
            groups = {id(group): group for group in self._groups().values() if len(group) > 1}
            links = write_links(self._batch, tuple(sorted(tuple(sorted(group)) for group in groups.values())))
        return Tree(self._write(self._root), links)

    def _write(self, folder: _Folder) -> Entry:
        assert folder.entry.listing is not None
        changes = {
            name: self._write(change) if isinstance(change, _Folder) else change
            for name, change in folder.changes.items()
        }
        return replace(folder.entry, listing=trees.update(self._batch, folder.entry.listing, changes))

    def _groups(self) -> dict[bytes, set[bytes]]:
        if self._group_of is None:
            groups = map(set, read_links(self._batch, self._tree))
            self._group_of = {path: group for group in groups for path in group}
        return self._group_of

    def _group(self, path: bytes) -> set[bytes] | None:
        # Most edits touch no hard link, and so never read the table.
        if self._group_of is None and ((entry := self.get(path)) is None or entry.links == 1):
            return None
        return self._groups().get(path)

    def _child(self, parent: _Folder | Entry | None, name: bytes) -> _Folder | Entry | None:
        if isinstance(parent, _Folder):
            if name in parent.changes:
                return parent.changes[name]
            parent = parent.entry
        return trees.find(self._batch, parent.listing, name) if parent and parent.listing else None

    def _find(self, path: bytes) -> _Folder | Entry | None:
        found: _Folder | Entry | None = self._root
        for name in path.split(b"/") if path else ():
            found = self._child(found, name)
        return found

    def _folder(self, path: bytes) -> _Folder:
        folder, reached = self._root, b""
        for name in path.split(b"/") if path else ():
            child, reached = self._child(folder, name), join(reached, name)
            if not isinstance(child, _Folder):
                if child is None or child.listing is None:
                    raise InvalidInput(f"{show(reached)} is not a directory")
                child = folder.changes[name] = _Folder(child)
            folder = child
        return folder

    def _set(self, path: bytes, entry: Entry | None) -> None:
        parent, _, name = path.rpartition(b"/")
        if not is_name(name):
            raise InvalidInput(f"{show(path)} is not a name that a file can have")
        check_depth(path)
        self._folder(parent).changes[name] = entry


def check_depth(path: bytes) -> None:
    if path.count(b"/") >= MAX_DEPTH:
        raise LimitExceeded(f"{show(path[:80])}... is nested more than {MAX_DEPTH} folders deep")
