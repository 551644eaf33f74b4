"""What a driver saw in a mount, as changes to the tree that was mounted."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache

from msgspec import Struct

from trajcache.errors import LimitExceeded
from trajfs import blobs
from trajfs.entropy import Coverage
from trajfs.objects import Blob, Entry, Kind
from trajfs.state import LinkGroups, Tree, read_links
from trajfs.store import Batch, Reader
from trajfs.trees import join

OVERLAY_XATTR = b"trusted.overlay."

_MAX_PRIVATE_BYTES = 32 << 20
_TOO_MUCH_PRIVATE = f"the files in entropy regions hold more than {_MAX_PRIVATE_BYTES >> 20} MiB"


class Seen(Struct):
    """A file or directory that may have changed.

    A directory continues the one at `origin` in the mounted tree, if any: its entry holds that listing, and
    `children` overrides names in it. Hard links share a `link`: the number of their group in the mounted
    tree, or a negative number for a new group.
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


class Changes(Struct):
    """`top` is the mount's root. `relinked` holds hard-linked files that changed, under whatever name.

    `restat` is set where a mount shows other ctimes and inode numbers than the stored ones.
    """

    top: Seen
    relinked: dict[int, Entry] = {}
    restat: Callable[[bytes, Entry], Entry] | None = None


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


class Intake:
    """Where a driver puts the file contents of one snapshot.

    `quiet` promises that nothing is running in the mount. `known` maps a driver's own key for one version of
    a file to its blob in the last settled state; `learned` is the same for this snapshot.
    """

    def __init__(
        self, batch: Batch, coverage: Coverage, known: dict[Hashable, Blob], quiet: bool, keeps_private: bool
    ) -> None:
        self.batch = batch
        self.private = SideBatch(batch, keeps=keeps_private)
        self.coverage = coverage
        self.quiet = quiet
        self.learned: dict[Hashable, Blob] = {}
        self._known = known
        self._private_bytes = 0

    def batch_for(self, path: bytes) -> Batch:
        return self.private if self.coverage.policy(path, False) else self.batch

    def read_private(self, blob: Blob) -> bytes:
        if not self.private.keeps:
            return blob.digest
        self._private_bytes += blob.size
        if self._private_bytes > _MAX_PRIVATE_BYTES:
            raise LimitExceeded(_TOO_MUCH_PRIVATE)
        return blobs.read(self.private, blob)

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


def escape_xattr(name: bytes) -> bytes:
    """The name that a layer must give an xattr for overlayfs to show it, and not obey it."""
    return OVERLAY_XATTR + name[len(b"trusted.") :] if name.startswith(OVERLAY_XATTR) else name
