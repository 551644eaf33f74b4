"""Directories. A large one is a trie on the hash of each name, so its shape depends on its names alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.msgpack import encode

from trajcache.errors import InvalidInput, NotFound
from trajcache.hashing import Domain
from trajfs.objects import MAX_SYMLINKS, Entry, Kind, Listing
from trajfs.store import Batch, Fork, Leaf, Reader

LEAF_NAMES = 32
_EMPTY = Listing()
_NAME = Domain("directory name").of_bytes
_CONTENT = Domain("tree content")


def slot_of(name: bytes, depth: int) -> int:
    return _NAME(name)[depth] & 15


def find(reader: Reader, listing: Listing, name: bytes) -> Entry | None:
    depth = 0
    while listing.names:
        node = reader.node(listing.node)
        if isinstance(node, Leaf):
            return node.entries.get(name)
        listing, depth = node.parts[slot_of(name, depth)], depth + 1
    return None


def entries(reader: Reader, listing: Listing) -> Iterator[tuple[bytes, Entry]]:
    """A directory's entries, in an order that depends on their names alone."""
    if listing.names:
        node = reader.node(listing.node)
        if isinstance(node, Leaf):
            yield from node.entries.items()
        else:
            for part in node.parts:
                yield from entries(reader, part)


def join(folder: bytes, name: bytes) -> bytes:
    """Paths in a tree are relative and have no dots. The root is the empty path."""
    return folder + b"/" + name if folder else name


def show(path: bytes) -> str:
    """A path for a message."""
    return repr(path.decode(errors="backslashreplace"))


def lookup(reader: Reader, root: Entry, path: bytes) -> Entry | None:
    """The entry at exactly this path. Symlinks are not followed."""
    entry: Entry | None = root
    for name in path.split(b"/") if path else ():
        if entry is None or entry.listing is None:
            return None
        entry = find(reader, entry.listing, name)
    return entry


def resolve(reader: Reader, root: Entry, path: bytes, *, follow: bool = True) -> tuple[bytes, Entry | None]:
    """Where `path` leads for a process whose root is this tree, and what is there.

    `follow` decides only for a symlink at the very end.
    """
    trail: list[tuple[bytes, Entry | None]] = [(b"", root)]
    ahead = path.split(b"/")[::-1]
    followed = 0
    while ahead:
        name = ahead.pop()
        here, folder = trail[-1]
        if name in (b"", b"."):
            continue
        if folder is not None and folder.listing is None:
            raise NotFound(f"{show(here)} is not a directory")
        if name == b"..":
            trail = trail[:-1] or trail
            continue
        entry = find(reader, folder.listing, name) if folder and folder.listing else None
        if entry and entry.target and (ahead or follow):
            followed += 1
            if followed > MAX_SYMLINKS:
                raise InvalidInput(f"{show(path)} passes through too many symlinks")
            if entry.target.startswith(b"/"):
                del trail[1:]
            ahead += entry.target.split(b"/")[::-1]
        else:
            trail.append((join(here, name), entry))
    return trail[-1]


def walk(reader: Reader, entry: Entry, path: bytes = b"") -> Iterator[tuple[bytes, Entry]]:
    """This entry and all beneath it, parents first, sorted by name."""
    stack = [(path, entry)]
    while stack:
        path, entry = stack.pop()
        yield path, entry
        if entry.listing is not None:
            inside = sorted(entries(reader, entry.listing), reverse=True)
            stack += [(join(path, name), child) for name, child in inside]


def update(batch: Batch, listing: Listing, changes: Mapping[bytes, Entry | None], depth: int = 0) -> Listing:
    """The directory with these names set or, for None, removed. Costs what changed."""
    if not changes:
        return listing
    node = batch.node(listing.node) if listing.names else Leaf({})
    if isinstance(node, Leaf):
        merged = {name: entry for name, entry in {**node.entries, **changes}.items() if entry is not None}
        if len(merged) <= LEAF_NAMES:
            return _put(batch, Leaf(dict(sorted(merged.items()))), listing)
        node, changes = Fork((_EMPTY,) * 16), merged
    by_slot: dict[int, dict[bytes, Entry | None]] = defaultdict(dict)
    for name, entry in changes.items():
        by_slot[slot_of(name, depth)][name] = entry
    parts = tuple(update(batch, part, by_slot[slot], depth + 1) for slot, part in enumerate(node.parts))
    if sum(part.names for part in parts) > LEAF_NAMES:
        return _put(batch, Fork(parts), listing)
    return _put(batch, Leaf(dict(sorted(pair for part in parts for pair in entries(batch, part)))), listing)


def _put(batch: Batch, node: Leaf | Fork, old: Listing) -> Listing:
    if isinstance(node, Leaf) and not node.entries:
        return _EMPTY
    return describe(node, batch.put(Kind.TREE, encode(node), old.node))


def describe(node: Leaf | Fork, digest: bytes) -> Listing:
    """The listing that must point to this node."""
    if isinstance(node, Fork):
        parts = node.parts
        return Listing(
            digest,
            _CONTENT.of(1, [part.content for part in parts]),
            sum(part.names for part in parts),
            sum(part.subdirs for part in parts),
            sum(part.entries for part in parts),
            sum(part.size for part in parts),
            sum(part.holes for part in parts),
        )
    subdirs = beneath = size = holes = 0
    for entry in node.entries.values():
        if body := entry.blob or entry.listing:
            size += body.size
            holes += body.holes
        if entry.listing:
            subdirs += 1
            beneath += entry.listing.entries
    content = _CONTENT.of(0, [(name, entry.content()) for name, entry in node.entries.items()])
    names = len(node.entries)
    return Listing(digest, content, names, subdirs, names + beneath, size, holes)
