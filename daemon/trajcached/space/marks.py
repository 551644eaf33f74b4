"""The objects that are to be kept, and about how much disk they take."""

from collections.abc import Iterable

from trajcached.space.pace import Pace
from trajfs import patches, reach
from trajfs.keyset import KeySet
from trajfs.reach import Ref
from trajfs.state import State
from trajfs.store import Store

_PAGE_BYTES = 4096
_LARGEST_INLINE_BYTES = 1990
_ROW_BYTES = 48


def footprint(size: int) -> int:
    """LMDB's pages are about two thirds full, and a larger value gets whole pages of its own."""
    if size <= _LARGEST_INLINE_BYTES:
        return (size + _ROW_BYTES) * 3 // 2
    return -(-(size + 16) // _PAGE_BYTES) * _PAGE_BYTES + _ROW_BYTES * 3 // 2


class Marks:
    """Each method marks, and returns the bytes that this added. `undo` goes back to the last `settle`."""

    def __init__(self, store: Store, pace: Pace) -> None:
        self._store, self._pace = store, pace
        self._whole = KeySet()
        # Kept, but perhaps without all that lies beneath.
        self._partial = KeySet()
        # Paid for as the bases of patches. The store itself keeps them from a sweep.
        self._bases = KeySet()
        self.visits = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._whole or key in self._partial

    def settle(self) -> None:
        for keys in (self._whole, self._partial, self._bases):
            keys.settle()

    def undo(self) -> None:
        for keys in (self._whole, self._partial, self._bases):
            keys.undo()

    def whole(self, refs: Iterable[Ref]) -> int:
        found = reach.walk(self._store.peek_sound, refs, self._whole.add)
        return self._weigh((ref, data) for ref, data in self._pace(found) if ref.key not in self._partial)

    def outline(self, state: State) -> int:
        refs = reach.of_state(state, contents=False)
        found = reach.walk(self._store.peek_sound, refs, self._is_new_part, contents=False)
        return self._weigh(self._pace(found))

    def unfetchable(self, states: Iterable[State]) -> None:
        """Everything but the chunks that a remote has."""
        seen = KeySet()
        for state in states:
            for ref, _ in self._pace(reach.walk(self._store.peek_sound, reach.of_state(state), seen.add)):
                if not (ref.is_chunk and self._store.is_remote(ref.key)):
                    self._partial.add(ref.key)

    def _is_new_part(self, key: bytes) -> bool:
        return key not in self._whole and self._partial.add(key)

    def _weigh(self, found: Iterable[tuple[Ref, bytes | None]]) -> int:
        store, total = self._store, 0
        for ref, data in found:
            self.visits += 1
            if data is not None:
                total += self._stored_bytes(ref.key)
            # Asking LMDB for a chunk's length would read the chunk from disk.
            elif ref.is_chunk and (store.fetch_missing is None or store.has_all([ref.key])):
                total += footprint(ref.span)
        return total

    def _stored_bytes(self, key: bytes) -> int:
        if key in self._bases:
            return 0
        with self._store.env.begin(db=self._store.objects) as txn:
            stored = txn.get(key, b"")
            base = patches.base_of(key, stored)
            is_unpaid = base is not None and base not in self and self._bases.add(base)
            return footprint(len(stored)) + (footprint(len(txn.get(base, b""))) if base and is_unpaid else 0)
