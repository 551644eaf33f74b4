"""Write a stored tree into a plain folder, as a lower layer for overlayfs."""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trajcache.errors import Damaged
from trajfs import blobs, diff, trees
from trajfs.host_files import write_all
from trajfs.mounts import kernel
from trajfs.mounts.changes import escape_xattr, links_of, regrouped, with_ancestors
from trajfs.mounts.git_index import DOT_GIT
from trajfs.mounts.protocol import encode
from trajfs.objects import CHUNK_BYTES, Entry, Kind, Listing
from trajfs.state import Tree
from trajfs.store import Fork, Leaf, Reader, Store, shown_key
from trajfs.trees import join

# In a layer's folder.
TREE, HANDLES_FILE = "tree", "handles"

# For each hard-linked file's handle: one of its paths, and its inode number.
Handles = dict[bytes, tuple[bytes, int]]

_WHITEOUT = Entry(stat.S_IFCHR)
_ACLS = {"system.posix_acl_access", "system.posix_acl_default"}
_SECOND_NS = 10**9


class Stack(Struct, frozen=True):
    """The folders of plain layers, from the top, that hold files of `tree`. Git's indexes in `work_trees` fit them."""

    tree: Tree
    folders: tuple[Path, ...]
    work_trees: tuple[bytes, ...] = ()

    def find(self, path: bytes) -> bytes | None:
        """The topmost copy of this path."""
        return next(
            filter(os.path.lexists, (join(bytes(folder / TREE), path) for folder in self.folders)), None
        )

    def status(self, path: bytes) -> os.stat_result | None:
        for folder in self.folders:
            with suppress(FileNotFoundError, NotADirectoryError):
                return os.lstat(f"{folder}/{TREE}/{os.fsdecode(path)}")
        return None


def shown(folder: Path, top: bytes) -> Path:
    return folder / TREE / os.fsdecode(top)


def write_layer(
    store: Store,
    tree: Tree,
    folder: Path,
    *,
    beneath: Tree | None = None,
    only: Mapping[bytes, set[bytes]] | None = None,
    top: bytes = b"",
    early: Iterable[bytes] = (),
    downloads: bool = True,
) -> None:
    """Write what the layers of `beneath` lack, and the folder `top`. `only` limits each directory to these names.

    The folders in `early` are written before all others. Without `downloads`, a chunk that is only on a remote
    counts as damage.
    """
    root, contents = bytes(folder / TREE), store if downloads else _Local(store)
    first_paths: dict[int, bytes] = {}
    handles: Handles = {}
    folders = []
    for path, entry in _layer_entries(store, tree, beneath, only, early):
        target = join(root, path)
        if entry.links > 1:
            first = first_paths.setdefault(links_of(store, tree.links).group_of[path], path)
            if first != path:
                os.link(join(root, first), target, follow_symlinks=False)
                continue
        create(contents, target, entry)
        if entry.links > 1:
            handles[kernel.file_handle(target)] = path, os.lstat(target).st_ino
        if entry.listing is not None:
            folders.append((target, entry))
        elif entry is not _WHITEOUT:
            set_attributes(target, entry)
    if top and not os.path.exists(join(root, top)) and (unchanged := trees.lookup(store, tree.root, top)):
        create(store, join(root, top), unchanged)
        folders.append((join(root, top), unchanged))
    for target, entry in reversed(folders):
        set_attributes(target, entry)
    (folder / HANDLES_FILE).write_bytes(encode(handles))


def work_trees(store: Store, tree: Tree, beneath: Tree | None) -> Iterator[bytes]:
    """The folders with a `.git` that such a layer has."""
    for path, entry in _layer_entries(store, tree, beneath, None):
        if entry.listing and trees.find(store, entry.listing, DOT_GIT):
            yield path


def overwrite(store: Store, tree: Tree, folder: Path, path: bytes, data: bytes) -> None:
    """Give one of the tree's files other bytes in a layer, which need not have it yet."""
    root, names = bytes(folder / TREE), path.split(b"/")
    os.makedirs(join(root, b"/".join(names[:-1])), exist_ok=True)
    with open(join(root, path), "wb") as file:
        file.write(data)
    for depth in range(len(names) + 1):
        entry = trees.lookup(store, tree.root, reached := b"/".join(names[:depth]))
        assert entry is not None
        # What was made inside a folder with a default ACL has inherited it.
        for name in {*os.listxattr(target := join(root, reached))} & _ACLS:
            os.removexattr(target, name)
        set_attributes(target, entry)


def wait_for_next_second(copied_ns: int) -> None:
    """Git compares the second of a ctime, so it could miss an edit that is made in the second of a file's copy."""
    while (now := kernel.file_clock_ns()) // _SECOND_NS == copied_ns // _SECOND_NS:
        time.sleep(1.005 - now % _SECOND_NS / _SECOND_NS)


def _layer_entries(
    store: Store,
    tree: Tree,
    beneath: Tree | None,
    only: Mapping[bytes, set[bytes]] | None,
    early: Iterable[bytes] = (),
) -> Iterator[tuple[bytes, Entry]]:
    """Parents come first."""
    needed = regrouped(store, tree.links, beneath.links) if beneath else {}
    leading_to_early = with_ancestors(early)
    pending: list[tuple[bytes, Entry, Entry | None]] = [(b"", tree.root, beneath.root if beneath else None)]
    while pending:
        path, entry, under = pending.pop()
        yield path, entry
        if entry.listing is None:
            continue
        listing, earlier = entry.listing, (under and under.listing) or Listing()
        names = needed.get(path, set()) if only is None else only.get(path, set())
        inside = {
            name: (trees.find(store, earlier, name), trees.find(store, listing, name)) for name in names
        }
        if only is None:
            inside |= {name: (old, new) for name, old, new in diff.changed_names(store, earlier, listing)}
        for name in inside.keys() & leading_to_early.get(path, ()):
            inside[name] = inside.pop(name)  # the last is taken first
        pending += [
            (join(path, name), new or _WHITEOUT, old) for name, (old, new) in inside.items() if old or new
        ]


class _Local:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, kind: Kind, digest: bytes) -> bytes:
        if (data := self._store.peek_sound(kind.letter + digest)) is None:
            raise Damaged(f"{shown_key(kind.letter + digest)} is not in the store")
        return data

    def node(self, digest: bytes) -> Leaf | Fork:
        return self._store.node(digest)


def set_attributes(target: bytes, entry: Entry) -> None:
    # In this order, because a new owner clears setuid bits and capabilities.
    os.chown(target, entry.uid, entry.gid, follow_symlinks=False)
    for name, value in entry.xattrs:
        os.setxattr(target, escape_xattr(name), value, follow_symlinks=False)
    if not stat.S_ISLNK(entry.mode):
        os.chmod(target, stat.S_IMODE(entry.mode))
    os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def create(store: Reader, target: bytes, entry: Entry) -> None:
    """Without its attributes, or what a directory holds."""
    if entry.listing is not None:
        os.mkdir(target, 0o700)
    elif entry.blob is not None:
        fd = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            for offset, data in blobs.extents(store, entry.blob):
                # A chunk is stored without its last zeros, which are no hole.
                write_all(fd, data.ljust(min(CHUNK_BYTES, entry.blob.size - offset), b"\0"), offset)
            if entry.blob.holes:
                os.ftruncate(fd, entry.blob.size)
        finally:
            os.close(fd)
    elif stat.S_ISLNK(entry.mode):
        os.symlink(entry.target, target)
    else:
        os.mknod(target, stat.S_IFMT(entry.mode), entry.device)
