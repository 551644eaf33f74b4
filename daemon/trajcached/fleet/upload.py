"""Sends what the remote lacks: chunks first, then the trees that point to them, then the manifest."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cache
from itertools import islice

from msgspec import Struct

from trajcache.errors import Damaged
from trajcache.names import StateId
from trajcached.fleet import packs
from trajcached.fleet.packs import Frame, PackName
from trajcached.fleet.remote_packs import RemotePacks
from trajfs import reach
from trajfs.objects import KEY_BYTES, Kind
from trajfs.pieces import grouped
from trajfs.reach import Ref
from trajfs.state import State
from trajfs.store import Store

_PACKERS = 4
# Chunks are handed to the packers in runs of about this many bytes.
_RUN_BYTES = 3 * packs.PACK_BYTES
_SURVEY_FROM_BYTES = 4 << 20
_MOST_SURVEYED = 128
_MOST_SMALL_PACKS = 32


class Unsent(Struct):
    """The objects that no sound pack holds, and the packs that hold what they point to."""

    metadata: list[bytes]
    chunks: list[Ref]
    needs: set[PackName]

    @property
    def chunk_bytes(self) -> int:
        return sum(ref.span for ref in self.chunks)


class Upload:
    """One push, in one thread. It asks after each pack that it relies on once, so it should not live long.

    With `again`, it relies on no pack but those that it has sent. `progress` is told of bytes as they go,
    and may raise to stop.
    """

    def __init__(
        self,
        store: Store,
        remote: RemotePacks,
        progress: Callable[[int], None] = lambda _: None,
        again: bool = False,
    ) -> None:
        self._store, self._remote, self._locations = store, remote, remote.locations
        self._progress, self._again = progress, again
        self._sound: set[PackName] = set()
        self._unsound: set[PackName] = set()
        self._surveyed = again
        # Each step of a long rollout adds a small pack. Now and then, what is left of them is gathered into one.
        self._gathering = False
        self._needs_small = cache(lambda name: not all(each.is_large for each in self._closure([name])))
        self._states: set[StateId] = set()
        self._sent_bytes = 0

    def state(self, state: State) -> None:
        """The caller holds it."""
        if state.id not in self._states:
            if self._again or not self._is_there(state.id):
                self._remote.put_manifest(state, self.objects(reach.of_state(state)))
            self._states.add(state.id)

    def objects(self, roots: list[Ref]) -> set[PackName]:
        """Send all that lies under `roots`, and say which packs hold it."""
        self._gathering = False
        while True:
            unsent = self._plan(roots)
            if not self._surveyed and unsent.chunk_bytes >= _SURVEY_FROM_BYTES and self._survey():
                continue
            needed = self._closure(unsent.needs)
            if not self._gathering and sum(not name.is_large for name in needed) > _MOST_SMALL_PACKS:
                self._gathering = True
            elif self._are_sound(needed):
                return needed | self._send(unsent)

    def _is_there(self, state_id: StateId) -> bool:
        with suppress(Damaged):
            if found := self._remote.manifest(state_id):
                return self._are_sound(self._closure(found[1]))
        return False

    def _plan(self, roots: list[Ref]) -> Unsent:
        unsent, seen = Unsent([], [], set()), set()

        def is_new(key: bytes) -> bool:
            if key in seen:
                return False
            seen.add(key)
            places = self._locations.places(key) if self._locations.has(key) else ()
            holders = [name for name, _ in places if self._may_rely_on(name)]
            if holders and unsent.needs.isdisjoint(holders):
                unsent.needs.add(holders[0])
            return not holders

        for ref, _ in reach.walk(self._read, roots, is_new):
            if ref.is_chunk:
                unsent.chunks.append(ref)
            else:
                unsent.metadata.append(ref.key)
        # The walk goes backwards through directories and files, and readers go forwards.
        unsent.chunks.reverse()
        return unsent

    def _may_rely_on(self, name: PackName) -> bool:
        is_usable = name in self._sound or not (self._again or name in self._unsound)
        return is_usable and not (self._gathering and self._needs_small(name))

    def _survey(self) -> bool:
        """Learn what other machines, or a push that failed, have sent. Says whether there was anything."""
        self._surveyed = True
        listed = filter(PackName.spelling.fullmatch, self._remote.bucket.names(packs.LARGE_PACKS))
        new = [
            name for name in map(PackName, islice(listed, _MOST_SURVEYED)) if not self._locations.knows(name)
        ]
        self._remote.learn(new, lenient=True)
        return bool(new)

    def _closure(self, names: Iterable[PackName]) -> set[PackName]:
        found: set[PackName] = set()
        while new := set(names) - found:
            self._remote.learn(new - self._unsound, lenient=True)
            found |= new
            names = [need for name in new for need in self._needs(name)]
        return found

    def _needs(self, name: PackName) -> list[PackName]:
        return list(map(PackName, self._locations.index(name).needs)) if self._locations.knows(name) else []

    def _are_sound(self, closure: set[PackName]) -> bool:
        """Whether the packs are all there at their full size. One that is not spoils those that need it."""
        unasked = list(closure - self._sound - self._unsound)
        sizes = self._remote.each(lambda name: self._remote.bucket.size(name.path), unasked)
        answers = zip(unasked, sizes, strict=True)
        self._unsound.update(
            name for name, size in answers if size != name.size or not self._locations.knows(name)
        )
        spoilt = closure & self._unsound
        while spoilt:
            spoilt = {name for name in closure - self._unsound if not spoilt.isdisjoint(self._needs(name))}
            self._unsound |= spoilt
        self._sound |= closure - self._unsound
        return closure.isdisjoint(self._unsound)

    def _send(self, unsent: Unsent) -> set[PackName]:
        is_small = unsent.chunk_bytes < packs.LARGE_PACK_BYTES
        small = [ref.key for ref in unsent.chunks] if is_small else []
        heads: dict[PackName, bytes] = {}
        packers = ThreadPoolExecutor(_PACKERS, "packer")
        try:
            runs = () if is_small else grouped(unsent.chunks, lambda ref: ref.span, _RUN_BYTES)
            sending = [packers.submit(self._send_chunks, run, heads) for run in runs]
            metadata = list(self._frames(unsent.metadata))
            for future in as_completed(sending):
                self._count(future.result())
            if metadata or small:
                needs = map(str, unsent.needs.union(heads) if metadata else ())
                self._count(self._put(needs, metadata, list(self._frames(small)), heads))
        finally:
            packers.shutdown(cancel_futures=True)
            # Once for all packs, because each commit waits for the disk. After a crash, a survey finds them.
            self._locations.add(heads.items(), supersede=self._again or self._gathering)
        self._sound.update(heads)
        self._unsound.difference_update(heads)
        return set(heads)

    def _count(self, size: int) -> None:
        self._sent_bytes += size
        self._progress(self._sent_bytes)

    def _send_chunks(self, chunks: list[Ref], heads: dict[PackName, bytes]) -> int:
        frames = self._frames(ref.key for ref in chunks)
        groups = grouped(frames, lambda frame: len(frame.data), 3 * packs.PACK_BYTES // 2 + 1)
        return sum(self._put((), [], group, heads) for group in groups)

    def _frames(self, keys: Iterable[bytes]) -> Iterator[Frame]:
        objects = ((key, self._read(key)) for key in keys)
        for group in grouped(objects, lambda pair: len(pair[1]) + KEY_BYTES, packs.FRAME_BYTES):
            self._remote.check_open()
            yield packs.make_frame(group)

    def _put(
        self, needs: Iterable[str], metadata: list[Frame], chunks: list[Frame], heads: dict[PackName, bytes]
    ) -> int:
        """Sends one pack, adds its index to `heads`, and gives its size."""
        name, data = packs.make_pack(needs, metadata, chunks)
        self._remote.bucket.put(name.path, data)
        heads[name] = data[: name.index_size]
        return name.size

    def _read(self, key: bytes) -> bytes:
        return self._store.get(Kind(key[:1]), key[1:])
