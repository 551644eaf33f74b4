"""Which objects a state or a file needs."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from trajfs.blobs import height
from trajfs.objects import CHUNK_BYTES, DIGEST_BYTES, HOLE, INDEX_FANOUT, Blob, Entry, Kind, Listing
from trajfs.state import State
from trajfs.store import Fork, Leaf, decode_node

_CHUNK, _INDEX, _TREE, _LINKS = (kind.letter for kind in Kind)


class Ref(Struct, frozen=True, gc=False):
    """A pointer to a stored object. `span` is how many bytes of a file lie under a chunk or an index."""

    key: bytes
    level: int = 0
    span: int = 0
    listing: Listing | None = None

    @property
    def is_chunk(self) -> bool:
        return self.key[:1] == _CHUNK

    @property
    def has_children(self) -> bool:
        return self.level > 0 or self.listing is not None


def of_blob(blob: Blob) -> list[Ref]:
    return _of_span(blob.digest, height(blob.size), blob.size)


def of_state(state: State, *, contents: bool = True) -> list[Ref]:
    """Without `contents`, the state's outline: all that stays when it is evicted."""
    refs = _of_entry(state.tree.root, contents)
    if state.tree.links:
        refs.append(Ref(_LINKS + state.tree.links))
    for session in state.sessions:
        refs += of_blob(session.shell)
    for slot in state.slots:
        refs += _of_entry(slot.entry, contents=True)
    for blob in state.memory.blobs if state.memory and contents else ():
        refs += of_blob(blob)
    return refs


def children(ref: Ref, data: bytes, *, contents: bool = True) -> list[Ref]:
    """What the object `data`, which `ref` points to, points to in turn."""
    if ref.listing is not None:
        return of_node(decode_node(data), contents=contents)
    if not ref.level:
        return []
    step, refs = CHUNK_BYTES * INDEX_FANOUT ** (ref.level - 1), []
    for slot, at in enumerate(range(0, len(data), DIGEST_BYTES)):
        refs += _of_span(data[at : at + DIGEST_BYTES], ref.level - 1, min(step, ref.span - slot * step))
    return refs


def of_node(node: Leaf | Fork, *, contents: bool = True) -> list[Ref]:
    if isinstance(node, Fork):
        return [Ref(_TREE + part.node, listing=part) for part in node.parts if part.names]
    return [ref for entry in node.entries.values() for ref in _of_entry(entry, contents)]


def walk(
    read: Callable[[bytes], bytes | None],
    roots: Iterable[Ref],
    is_new: Callable[[bytes], bool],
    *,
    contents: bool = True,
) -> Iterator[tuple[Ref, bytes | None]]:
    """The objects under `roots` whose keys `is_new` accepts, parents first, with their bytes. Chunks are not read.

    Nothing is visited beneath a key that `is_new` refuses, or for which `read` gives None.
    """
    stack = list(roots)
    while stack:
        ref = stack.pop()
        if is_new(ref.key):
            data = None if ref.is_chunk else read(ref.key)
            yield ref, data
            if data is not None:
                stack += children(ref, data, contents=contents)


def _of_entry(entry: Entry, contents: bool) -> list[Ref]:
    if entry.listing is not None and entry.listing.names:
        return [Ref(_TREE + entry.listing.node, listing=entry.listing)]
    return of_blob(entry.blob) if contents and entry.blob is not None else []


def _of_span(digest: bytes, level: int, span: int) -> list[Ref]:
    return [] if digest == HOLE else [Ref((_INDEX if level else _CHUNK) + digest, level, span)]
