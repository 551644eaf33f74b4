"""A state from elsewhere is stored only if this store could have written every object of it.

Digests prove that the bytes are the ones that were named. They do not prove that the name means what it says:
a listing can claim any content, and a name can hold a slash.
"""

import stat
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import msgspec
from msgspec.msgpack import encode

from trajcache.errors import Damaged, InvalidInput
from trajfs import blobs, entropy, trees
from trajfs.importing import ImportLimits
from trajfs.objects import (
    DIGEST_BYTES,
    HOLE,
    INDEX_FANOUT,
    MAX_DEPTH,
    MAX_NAME_BYTES,
    MAX_TARGET_BYTES,
    MAX_XATTR_BYTES,
    Blob,
    Entry,
    Kind,
    Listing,
    is_name,
)
from trajfs.pieces import split
from trajfs.state import MOST_SESSION_BYTES, MOST_SESSIONS, WORKSPACE_FOLDERS, LinkGroups, State, read_links
from trajfs.store import Batch, Fork, Leaf, decode_node

_EMPTY = Listing()
_MOST_ENTRIES = ImportLimits().entries
_MOST_TRIE_LEVELS = 16
_WORD, _LONG = 1 << 32, 1 << 63
_DEVICES = (stat.S_IFCHR, stat.S_IFBLK)
_TYPES = {stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK, *_DEVICES}


class Passed(NamedTuple):
    """A sound tree node: its listing, how deep it goes, and how many hard-linked entries lie beneath it."""

    listing: Listing
    depth: int
    linked: int


# A node's digest, and the way to it from the top of its directory's trie.
Place = tuple[bytes, bytes]


def _require(sound: object, fault: str, name: bytes | None = None) -> None:
    if not sound:
        raise Damaged(fault if name is None else f"{trees.show(name[:100])} {fault}")


def _is_path(path: bytes) -> bool:
    return path.count(b"/") < MAX_DEPTH and all(map(is_name, path.split(b"/")))


def _ascends(keys: list[bytes]) -> bool:
    return all(one < other for one, other in pairwise(keys))


class Inspection:
    """Puts what passes into the batch, children first, and raises Damaged at the first fault.

    `read` gives an object that matches its digest. `is_offered` says whether a chunk can be fetched.
    `earlier` recalls a node that another inspection passed, if all beneath it will stay in the store.
    """

    def __init__(
        self,
        batch: Batch,
        read: Callable[[Kind, bytes], bytes],
        is_offered: Callable[[bytes], bool],
        earlier: Callable[[Place], Passed | None],
    ) -> None:
        self._batch, self._read, self._is_offered, self._earlier = batch, read, is_offered, earlier
        self.passed: dict[Place, Passed] = {}
        self._indexes: dict[tuple[bytes, int], tuple[int, int]] = {}

    def state(self, state: State) -> None:
        root = state.tree.root
        self._entry(b"/", root)
        _require(root.listing, "its root is not a directory")
        assert root.listing is not None
        _require(root.listing.entries <= _MOST_ENTRIES, f"it has more than {_MOST_ENTRIES:,} entries")
        try:
            passed = self._node(root.listing, b"", MAX_DEPTH)
            self._links(state, passed.linked)
        except (msgspec.DecodeError, RecursionError, OverflowError):
            raise Damaged("it holds a malformed tree or link table") from None
        if state.shown:
            folders = {name for name, entry in trees.entries(self._batch, root.listing) if entry.listing}
            sound = folders == set(WORKSPACE_FOLDERS) and root.listing.names == len(folders)
            _require(sound, "it is a workspace, but has other folders than a workspace has")
        self._config(state)
        self._entropy(state)
        names = [session.name.encode() for session in state.sessions]
        _require(len(names) <= MOST_SESSIONS and _ascends(names), "its sessions are too many or out of order")
        for session in state.sessions:
            _require(session.shell.size <= 2 * MOST_SESSION_BYTES, "a session is too large")
            self.blob(session.shell)
        for blob in state.memory.blobs if state.memory else ():
            self.blob(blob)

    def blob(self, blob: Blob, *, count_holes: bool = True) -> None:
        _require(0 <= blob.size < _LONG, "a file has an impossible size")
        chunks = blobs.chunk_count(blob.size)
        held, end = self._index(blob.digest, blobs.height(blob.size))
        _require(end <= chunks, "a file has chunks beyond its end")
        _require(blob.holes == chunks - held or not count_holes, "a file's holes are miscounted")

    def _index(self, digest: bytes, level: int) -> tuple[int, int]:
        """How many chunks lie beneath, and where the last of them ends."""
        if digest == HOLE:
            return 0, 0
        _require(len(digest) == DIGEST_BYTES, "a digest has the wrong length")
        if level == 0:
            _require(self._is_offered(Kind.CHUNK.letter + digest), "a chunk is in none of its packs")
            return 1, 1
        if (digest, level) not in self._indexes:
            data = self._read(Kind.INDEX, digest)
            sound = 0 < len(data) <= INDEX_FANOUT * DIGEST_BYTES and not data.endswith(HOLE)
            _require(sound, "a file's index is malformed")
            inner = [self._index(child, level - 1) for child in split(data, DIGEST_BYTES)]
            end = (len(inner) - 1) * INDEX_FANOUT ** (level - 1) + inner[-1][1]
            self._indexes[digest, level] = sum(held for held, _ in inner), end
            self._batch.put(Kind.INDEX, data)
        return self._indexes[digest, level]

    def _node(self, listing: Listing, slots: bytes, room: int) -> Passed:
        """`room` is how many levels of folders may still follow."""
        if listing == _EMPTY:
            return Passed(_EMPTY, 0, 0)
        _require(room > 0, f"it is nested more than {MAX_DEPTH} folders deep")
        _require(len(listing.node) == DIGEST_BYTES, "a digest has the wrong length")
        place = listing.node, slots
        passed = self.passed.get(place) or self._earlier(place)
        if passed is None:
            data = self._read(Kind.TREE, listing.node)
            node: Leaf | Fork = decode_node(data)
            _require(encode(node) == data, "a tree is not encoded in the one way that trees are")
            inner = self._leaf(node, slots, room) if isinstance(node, Leaf) else self._fork(node, slots, room)
            passed = self.passed[place] = Passed(trees.describe(node, listing.node), *inner)
            self._batch.put(Kind.TREE, data)
        _require(passed.listing == listing, "a directory is not what its listing says")
        _require(passed.depth <= room, f"it is nested more than {MAX_DEPTH} folders deep")
        return passed

    def _fork(self, fork: Fork, slots: bytes, room: int) -> tuple[int, int]:
        names = sum(part.names for part in fork.parts)
        sound = len(fork.parts) == 16 and names > trees.LEAF_NAMES and len(slots) < _MOST_TRIE_LEVELS
        _require(sound, "a directory is split in the wrong way")
        parts = [self._node(part, slots + bytes([slot]), room) for slot, part in enumerate(fork.parts)]
        return max(part.depth for part in parts), sum(part.linked for part in parts)

    def _leaf(self, leaf: Leaf, slots: bytes, room: int) -> tuple[int, int]:
        _require(0 < len(leaf.entries) <= trees.LEAF_NAMES, "a directory is split in the wrong way")
        _require(_ascends(list(leaf.entries)), "a directory's names are out of order")
        depth = linked = 0
        for name, entry in leaf.entries.items():
            _require(is_name(name), "is not a name that a file can have", name)
            for level, slot in enumerate(slots):
                _require(trees.slot_of(name, level) == slot, "is in the wrong part of its directory", name)
            self._entry(name, entry)
            linked += entry.links > 1
            if entry.listing is not None:
                inside = self._node(entry.listing, b"", room - 1)
                depth, linked = max(depth, inside.depth), linked + inside.linked
        return depth + 1, linked

    def _entry(self, name: bytes, entry: Entry) -> None:
        kind = entry.mode & ~0o7777
        _require(
            kind in _TYPES
            and (entry.blob is not None) == (kind == stat.S_IFREG)
            and (entry.listing is not None) == (kind == stat.S_IFDIR)
            and bool(entry.target) == (kind == stat.S_IFLNK)
            and (entry.device == 0 or kind in _DEVICES)
            and (entry.links == 1 or kind != stat.S_IFDIR),
            "is not of the kind that its mode says",
            name,
        )
        _require(
            0 <= entry.uid < _WORD
            and 0 <= entry.gid < _WORD
            and 0 <= entry.inode < _WORD
            and 0 < entry.links < _WORD
            and 0 <= entry.device < 2 * _LONG
            and -_LONG <= entry.mtime_ns < _LONG
            and -_LONG <= entry.ctime_ns < _LONG
            and len(entry.target) <= MAX_TARGET_BYTES
            and 0 not in entry.target,
            "has a field out of range",
            name,
        )
        if entry.xattrs:
            # Overlayfs would take its own attributes as orders.
            sound = _ascends([key for key, _ in entry.xattrs]) and all(
                0 < len(key) <= MAX_NAME_BYTES
                and 0 not in key
                and len(value) <= MAX_XATTR_BYTES
                and not key.startswith(b"trusted.overlay.")
                for key, value in entry.xattrs
            )
            _require(sound, "has an extended attribute that no state can have", name)
        if entry.blob is not None:
            self.blob(entry.blob)

    def _links(self, state: State, linked: int) -> None:
        groups: LinkGroups = ()
        if digest := state.tree.links:
            _require(len(digest) == DIGEST_BYTES, "a digest has the wrong length")
            data = self._read(Kind.LINKS, digest)
            self._batch.put(Kind.LINKS, data)
            groups = read_links(self._batch, state.tree)
            _require(groups and encode(groups) == data, "its link table is malformed")
        paths = [path for group in groups for path in group]
        _require(len(paths) == len(set(paths)) == linked, "its link table does not match its hard links")
        for group in groups:
            _require(len(group) > 1 and _ascends(list(group)), "its link table is malformed")
            members = {trees.lookup(self._batch, state.tree.root, path) for path in group}
            entry = members.pop()
            _require(entry and not members and entry.links == len(group), "differs from its links", group[0])
        _require(_ascends([group[0] for group in groups]), "its link table is malformed")

    def _config(self, state: State) -> None:
        config = state.config
        words = [config.cwd, config.user.encode(), *(word for pair in config.env for word in pair)]
        words += [word.encode() for word in config.entrypoint + config.command]
        sound = config.cwd.startswith(b"/") and not any(0 in word for word in words)
        _require(
            sound and all(name and b"=" not in name for name, _ in config.env), "its settings are malformed"
        )

    def _entropy(self, state: State) -> None:
        _require(len(state.regions) <= entropy.MAX_REGIONS, "it has too many entropy regions")
        for region in state.regions:
            try:
                entropy.checked_policy(region.pattern, region.policy)
            except InvalidInput as error:
                raise Damaged(str(error)) from None
        _require(_ascends([slot.path for slot in state.slots]), "its entropy files are out of order")
        coverage = entropy.coverage_of(state.regions)
        for slot in state.slots:
            self._entry(slot.path, slot.entry)
            sound = _is_path(slot.path) and slot.entry.blob == Blob() and slot.entry.links == 1
            covered = slot.policy not in ("", "remove") and slot.policy == coverage.policy(slot.path, False)
            _require(sound and covered, "is not a file that an entropy region can fill", slot.path)
