"""Keep git's view of a state the same in every mount.

A plain copy of a file has its own stamp: its ctime and inode number. A stored index holds the stored stamps, so a
mount is served an index that holds its own, and an index that git has written is stored with the stored ones.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trajcache.errors import Refused
from trajfs import blobs, diff, trees
from trajfs.editor import Editor
from trajfs.mounts import git_index
from trajfs.mounts.changes import regrouped
from trajfs.mounts.git_index import DOT_GIT, Index, Stamp
from trajfs.mounts.plain import Stack
from trajfs.objects import Blob, Entry, Listing
from trajfs.state import Tree
from trajfs.store import Batch, Reader, Store
from trajfs.trees import join, show

_LOW = 0xFFFFFFFF
_EMPTY = Listing()


class NeedsStoredStamps(Refused):
    """A state has an index that cannot be rewritten, so its files cannot be served from plain copies."""


class Repository(Struct):
    """`differing` are the tracked files that the layers beneath lack, by their path in the work tree."""

    work_tree: bytes
    index_path: bytes
    index_entry: Entry
    index: Index
    differing: dict[bytes, Entry]

    def doubtful_paths(self) -> Iterator[bytes]:
        """The differing files whose stamps decide what git says of them."""
        clean = (name for name, file in self.differing.items() if self.index.may_take_as_clean(name, file))
        return (join(self.work_tree, name) for name in clean)


def work_trees_in(reader: Reader, root: Entry, folders: Iterable[bytes]) -> set[bytes]:
    return {folder for folder in folders if trees.lookup(reader, root, join(folder, DOT_GIT))}


def new_work_trees(reader: Reader, ours: Listing, beneath: Listing, path: bytes = b"") -> Iterator[bytes]:
    """Among the folders that both trees have. Only those can hold files from beneath."""
    for name, old, new in diff.changed_names(reader, beneath, ours):
        if name == DOT_GIT:
            yield path
        elif old and old.listing and new and new.listing:
            yield from new_work_trees(reader, new.listing, old.listing, join(path, name))


def repositories(
    store: Store, tree: Tree, beneath: Stack | None, work_trees: Iterable[bytes]
) -> list[Repository]:
    """Those in these work trees, and in the ones that the layers beneath have. Raises NeedsStoredStamps."""
    found = []
    for work_tree in sorted({*work_trees, *(beneath.work_trees if beneath else ())}):
        folder = trees.lookup(store, tree.root, work_tree)
        if not (folder and folder.listing and (located := git_index.index_of(store, tree.root, work_tree))):
            continue
        path, entry = located
        index = git_index.read_stored(store, entry.blob or Blob())
        if index.is_split or entry.links > 1:
            raise NeedsStoredStamps(f"the git index {show(path)} is split or has hard links")
        under = beneath and trees.lookup(store, beneath.tree.root, work_tree)
        differing = dict(_differing(store, index, b"", folder.listing, (under and under.listing) or _EMPTY))
        prefix = work_tree and work_tree + b"/"
        for above, names in regrouped(store, tree.links, beneath.tree.links).items() if beneath else ():
            for name in (join(above, name).removeprefix(prefix) for name in names):
                if name in index.places and (file := trees.lookup(store, folder, name)) and file.links > 1:
                    differing[name] = file
        found.append(Repository(work_tree, path, entry, index, differing))
    return found


def _differing(
    reader: Reader, index: Index, path: bytes, ours: Listing, beneath: Listing
) -> Iterator[tuple[bytes, Entry]]:
    for name, old, new in diff.changed_names(reader, beneath, ours):
        name = join(path, name)
        if new and new.listing is None and name in index.places:
            yield name, new
        elif new and new.listing and name in index.folders:
            yield from _differing(reader, index, name, new.listing, (old and old.listing) or _EMPTY)


def served_index(
    store: Store,
    tree: Tree,
    repository: Repository,
    beneath: Stack | None,
    copies: Stack,
    is_copied: Callable[[bytes], bool],
) -> bytes | None:
    """The index for a mount of `tree`, unless it would show that one anyway.

    `copies` are all its plain layers, and `is_copied` says which of the differing files come from them.
    """
    index, differing, path = repository.index, repository.differing, repository.index_path
    earlier = beneath and trees.lookup(store, beneath.tree.root, path)
    earlier_file = beneath.find(path) if beneath and earlier and earlier.blob else None
    is_inherited = earlier == repository.index_entry
    was_served = beneath is not None and repository.work_tree in beneath.work_trees
    if is_inherited and was_served and not any(repository.doubtful_paths()):
        return None
    file_at = _finder(store, tree.root, repository.work_tree)

    def stamps(name: bytes, recorded: Stamp) -> tuple[Stamp, Stamp] | None:
        full = join(repository.work_tree, name)
        if (name in differing and not is_copied(full)) or not (file := file_at(name)):
            return None
        status = copies.status(full)
        return status and ((file.ctime_ns, file.inode), _stamp(status))

    known: Mapping[bytes, bytes] = {}
    if earlier and earlier.blob and earlier_file:
        known = _differences(store, earlier.blob, earlier_file)[0]
    data = index.restamped(stamps, known, differing)
    shown = Path(os.fsdecode(earlier_file)).read_bytes() if is_inherited and earlier_file else index.data
    return None if data == shown else data


class StoredIndexes:
    """Gives the indexes that are written in one mount the stored stamps. `path` shows the folder `top`.

    `served` has, by path, the stored blob of each index that the mount was served from a plain file, and that file.
    """

    def __init__(
        self, store: Store, path: Path, top: bytes, served: Mapping[bytes, tuple[Blob, bytes]]
    ) -> None:
        self._store = store
        self._path, self._top = bytes(path), top
        self._served = served
        self._work_trees: dict[bytes, bytes | None] = {}

    def restamp(self, batch: Batch, tree: Tree, paths: Collection[bytes]) -> Tree:
        editor = Editor(batch, tree)
        for path in paths:
            entry = editor.get(path)
            assert entry is not None and entry.blob is not None
            index = git_index.read(batch, entry.blob)
            if (
                index.places
                and not index.is_split
                and (data := self._stored(batch, tree, path, index)) != index.data
            ):
                editor.update(path, replace(entry, blob=blobs.write(batch, data)))
        return editor.finish()

    def _stored(self, reader: Reader, tree: Tree, path: bytes, index: Index) -> bytes:
        known: dict[bytes, bytes] = {}
        # An index at a new path may have been moved or copied from any of them.
        for blob, file in [self._served[path]] if path in self._served else self._served.values():
            known |= _differences(self._store, blob, file)[1]
        work_tree = self._work_tree(reader, tree.root, path)
        if work_tree is None:
            return index.restamped(lambda name, recorded: None, known)
        file_at = _finder(reader, tree.root, work_tree)

        def stamps(name: bytes, recorded: Stamp) -> tuple[Stamp, Stamp] | None:
            if (file := file_at(name)) and (file.ctime_ns, file.inode) != recorded:
                with suppress(OSError):
                    status = os.lstat(self._path + b"/" + join(work_tree, name)[len(self._top) :])
                    if status.st_mtime_ns == file.mtime_ns:
                        return _stamp(status), (file.ctime_ns, file.inode)
            return None

        return index.restamped(stamps, known)

    def _work_tree(self, reader: Reader, root: Entry, index_path: bytes) -> bytes | None:
        above, _, name = index_path.rpartition(b"/")[0].rpartition(b"/")
        if name == DOT_GIT:
            return above

        def uses_it(folder: bytes) -> bool:
            found = git_index.index_of(reader, root, folder)
            return found is not None and found[0] == index_path

        # That of a submodule or a second work tree, which only a search finds.
        earlier = self._work_trees.get(index_path)
        if index_path not in self._work_trees or (earlier is not None and not uses_it(earlier)):
            self._work_trees[index_path] = None
            for path, entry in trees.walk(reader, root):
                folder, _, name = path.rpartition(b"/")
                if (
                    name == DOT_GIT
                    and not entry.listing
                    and (found := git_index.index_of(reader, root, folder))
                ):
                    self._work_trees[found[0]] = folder
        return self._work_trees[index_path]


@lru_cache(8)
def _differences(
    store: Store, stored: Blob, served_file: bytes
) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
    """From the stored statuses to the served ones, and back."""
    with open(served_file, "rb") as file:
        forward = git_index.read_stored(store, stored).differences(file.read())
    return forward, {served: status for status, served in forward.items()}


def _finder(reader: Reader, root: Entry, work_tree: bytes) -> Callable[[bytes], Entry | None]:
    """Looks up the files of a work tree, quickly if they come in the order of their paths."""

    @lru_cache(64)
    def listing(folder: bytes) -> Listing:
        entry = trees.lookup(reader, root, join(work_tree, folder) if folder else work_tree)
        return (entry and entry.listing) or _EMPTY

    def file_at(path: bytes) -> Entry | None:
        folder, _, name = path.rpartition(b"/")
        entry = trees.find(reader, listing(folder), name)
        return entry if entry and entry.listing is None else None

    return file_at


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ctime_ns, status.st_ino & _LOW
