"""What a driver saw in a mount, as changes to a tree that it held earlier."""

from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from trajcache.errors import LimitExceeded
from trajfs import blobs, trees
from trajfs.entropy import PrivateFile, coverage_of
from trajfs.mounts.baseline import Known
from trajfs.mounts.git_index import is_index_path
from trajfs.objects import Blob, Entry, Kind
from trajfs.state import LinkGroups, State, Tree, read_links
from trajfs.store import Batch, Fork, Leaf, Reader, Store, decode_node
from trajfs.trees import join

OVERLAY_XATTR = b"trusted.overlay."
HOLDS_LITTER = (b"dev", b"etc", b"run")

# What is in a mount while it is read.
Processes = Literal["none", "frozen", "running"]

_MAX_PRIVATE_BYTES = 32 << 20
_TOO_MUCH_PRIVATE = f"the files in entropy regions hold more than {_MAX_PRIVATE_BYTES >> 20} MiB"


class Base(Struct, frozen=True):
    """The state that changes are counted from, and the files that the mount then had in its regions."""

    state: State
    added: dict[bytes, PrivateFile]


class Seen(Struct):
    """A file or directory that may have changed.

    A directory continues the one at `origin` in the base, if any: its entry holds that listing, and `children`
    overrides names in it. Hard links share a `link`: the number of their group in the base, or a negative number.
    """

    entry: Entry
    origin: bytes | None = None
    children: dict[bytes, "Seen | None"] = {}
    link: int | None = None

    def folders(self, path: bytes = b"") -> Iterator[tuple[bytes, "Seen"]]:
        """This directory and those beneath it. The caller may edit each before its children are visited."""
        stack = [(path, self)]
        while stack:
            path, folder = stack.pop()
            yield path, folder
            for name, child in folder.children.items():
                if child and child.entry.listing is not None:
                    stack.append((join(path, name), child))


class Relinked(Struct):
    """A hard-linked file that changed, under whatever name, and its `paths` in the base that were never written."""

    file: Seen
    paths: list[bytes]


class Changes(Struct):
    """`top` is the mount's root, unless nothing has changed in it."""

    top: Seen | None
    relinked: list[Relinked] = []


class SideBatch(Batch):
    """Reads what `batch` has, and puts nothing in the store. It holds chunks only if it `keeps` them."""

    def __init__(self, batch: Batch, *, keeps: bool) -> None:
        super().__init__(batch.store)
        self.keeps = keeps
        self._batch = batch
        self._held: dict[bytes, bytes] = {}
        self._held_bytes = 0

    def put(self, kind: Kind, data: bytes, replaces: bytes = b"") -> bytes:
        digest = kind.digest(data)
        if kind is not Kind.CHUNK:
            self._held[digest] = data
        elif self.keeps:
            self._held[digest] = data
            self._held_bytes += len(data)
            # A file in a mount that is in use may be read more than once.
            if self._held_bytes > 4 * _MAX_PRIVATE_BYTES:
                raise LimitExceeded(_TOO_MUCH_PRIVATE)
        return digest

    def get(self, kind: Kind, digest: bytes) -> bytes:
        return self._held.get(digest) or self._batch.get(kind, digest)


class TreeKeeper(Batch):
    """Puts everything in `batch`, and can still read the new directories if those are discarded."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.store)
        self._batch = batch
        self._nodes: dict[bytes, bytes] = {}

    def put(self, kind: Kind, data: bytes, replaces: bytes = b"") -> bytes:
        digest = self._batch.put(kind, data, replaces)
        if kind is Kind.TREE:
            self._nodes[digest] = data
        return digest

    def get(self, kind: Kind, digest: bytes) -> bytes:
        return self._nodes.get(digest) or self._batch.get(kind, digest)

    def node(self, digest: bytes) -> Leaf | Fork:
        data = self._nodes.get(digest)
        return self.store.node(digest) if data is None else decode_node(data)


class Intake:
    """Where a driver puts the file contents of one snapshot.

    `known` maps a driver's own key for one version of a file to its blob in the last settled state; `learned` is
    the same for this snapshot. One that `skims` is only for the driver's baseline, and needs no contents.
    """

    def __init__(
        self,
        batch: Batch,
        base: Base,
        known: dict[Hashable, Blob],
        processes: Processes,
        *,
        keeps_private: bool = False,
        skims: bool = False,
    ) -> None:
        self.batch = batch
        self.base = base
        self.private = SideBatch(batch, keeps=keeps_private)
        self.coverage = coverage_of(base.state.regions)
        self.processes = processes
        self.skims = skims
        self.learned: dict[Hashable, Blob] = {}
        self._known = known
        self._private_bytes = 0

    def settled_entry(self, path: bytes) -> Entry | None:
        file = self.base.added.get(path)
        return file.entry if file else trees.lookup(self.batch, self.base.state.tree.root, path)

    def settled_folder(self, path: bytes | None) -> Entry | None:
        entry = None if path is None else self.settled_entry(path)
        return entry if entry and entry.listing is not None else None

    def settled_child(self, folder: Seen, name: bytes) -> Entry | None:
        if folder.origin is None:
            return None
        file = self.base.added.get(join(folder.origin, name))
        return file.entry if file else trees.lookup(self.batch, folder.entry, name)

    def unstored_names(self, folder: Seen, path: bytes, known: Known) -> set[bytes]:
        """Litter that the base left out, and that is none now that its folder has been moved."""
        if folder.origin == path or folder.origin not in HOLDS_LITTER:
            return set()
        return {
            name
            for name, file in (known.names or {}).items()
            if file and not self.settled_child(folder, name)
        }

    def batch_for(self, path: bytes) -> Batch:
        return self.private if self.coverage.policy(path, False) else self.batch

    def read_private(self, blob: Blob) -> bytes:
        if not self.private.keeps:
            return blob.digest
        self._private_bytes += blob.size
        if self._private_bytes > _MAX_PRIVATE_BYTES:
            raise LimitExceeded(_TOO_MUCH_PRIVATE)
        return blobs.read(self.private, blob)

    def learn(self, key: Hashable, blob: Blob, path: bytes) -> None:
        # A git index may be stored with other bytes than it has in the mount.
        if self.batch_for(path) is self.batch and not is_index_path(path):
            self.learned[key] = blob

    def recall(self, key: Hashable) -> Blob | None:
        return self.learned.get(key) or self._known.get(key)


class Links:
    """A tree's hard-link table, with the number of each path's group."""

    def __init__(self, groups: LinkGroups) -> None:
        self.groups = groups
        self.group_of = {path: number for number, group in enumerate(groups) for path in group}


@lru_cache(8)
def links_of(reader: Reader, digest: bytes) -> Links:
    return Links(read_links(reader, Tree(Entry(0), digest)))


def with_ancestors(paths: Iterable[bytes]) -> dict[bytes, set[bytes]]:
    """The names that lead to these paths, by directory."""
    names: dict[bytes, set[bytes]] = {}
    for path in paths:
        while path:
            path, _, name = path.rpartition(b"/")
            names.setdefault(path, set()).add(name)
    return names


@lru_cache(8)
def regrouped(reader: Store, links: bytes, under_links: bytes) -> dict[bytes, set[bytes]]:
    """The names that a layer needs because all names of one inode have to come from one layer, by directory."""
    if links == under_links:
        return {}
    groups = set(links_of(reader, links).groups) - set(links_of(reader, under_links).groups)
    return with_ancestors(path for group in groups for path in group)


def escape_xattr(name: bytes) -> bytes:
    """The name that a layer must give an xattr for overlayfs to show it, and not obey it."""
    return OVERLAY_XATTR + name[len(b"trusted.") :] if name.startswith(OVERLAY_XATTR) else name
