"""Chunks from the remote: those around one that is being read, or all that a state lacks."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from trajcache.errors import Damaged, Unavailable
from trajcached.fleet import packs
from trajcached.fleet.packs import PackName
from trajcached.fleet.remote_packs import RemotePacks
from trajfs import reach
from trajfs.objects import CHUNK_BYTES, Kind
from trajfs.reach import Ref
from trajfs.store import Batch, Store, shown_key

_FIRST_FRAMES, _MOST_FRAMES = 2, 32
_GAP_FRAMES = 4
_FETCHERS = 3
_STRIPES = 16
_BRISK_SECONDS = 2
_MOST_REMEMBERED = 200_000
_SHUNNED_SECONDS = 600


class Contents:
    """Safe in any thread. `lost` collects the chunks that the remote should have and does not."""

    def __init__(self, store: Store, remote: RemotePacks) -> None:
        self._store, self._remote, self._locations = store, remote, remote.locations
        self.lost: set[bytes] = set()
        self._locks = [threading.Lock() for _ in range(_STRIPES)]
        # For each pack, the frame after the last that was read, and how many were read then.
        self._strides: dict[PackName, tuple[int, int]] = {}
        self._found_damaged: dict[PackName, float] = {}
        # The tree nodes beneath which nothing was lacking, while the store's count of deletions stays the same.
        self._whole: tuple[int, set[bytes]] = (-1, set())

    def is_shunned(self, name: PackName) -> bool:
        """Whether the pack has lately been found damaged."""
        return time.monotonic() < self._found_damaged.get(name, 0)

    def forgive(self) -> None:
        self._found_damaged = {}

    def fetch(self, key: bytes) -> None:
        """Bring one object in, with the chunks that follow it. Gives up within a bounded time."""
        places = sorted(self._locations.places(key), key=lambda place: self.is_shunned(place[0]))
        damage = None
        # Once more, in case the bytes were spoilt on the way.
        for name, frame in places + places[:1]:
            try:
                return self._fetch_from(key, name, frame)
            except Damaged as error:
                damage = error
        if damage:
            self._lose(key, places)
            raise Damaged(f"{shown_key(key)} cannot be fetched: {damage}")
        return None

    def complete(self, roots: list[Ref], progress: Callable[[int, int], None] = lambda *_: None) -> None:
        """Fetch every chunk under `roots` that is absent. `progress` is told of bytes done and due, and may raise."""
        deletions, whole = self._whole
        if deletions != self._store.deletions or len(whole) > _MOST_REMEMBERED:
            deletions, whole = self._store.deletions, set()
        seen: set[bytes] = set()

        def is_new(key: bytes) -> bool:
            new = key not in seen and key not in whole
            seen.add(key)
            return new

        refs = reach.walk(lambda key: self._store.get(Kind(key[:1]), key[1:]), roots, is_new)
        lacking = {ref.key for ref, _ in refs if ref.is_chunk}
        failed: dict[tuple[PackName, int], Damaged] = {}
        while lacking := {key for key in lacking if not self._store.has_all((key,))}:
            self._fetch_all(self._choose(lacking, failed), lacking, failed, progress)
        whole.update(key for key in seen if key.startswith(Kind.TREE.letter))
        self._whole = deletions, whole

    def frames(
        self, name: PackName, first: int, end: int, held: memoryview | None = None
    ) -> Iterator[Callable[[], list[tuple[bytes, bytes]]]]:
        """For each of these frames, a function that unpacks it. `held` is all the frames, if they are at hand."""
        index = self._locations.index(name)
        start, stop = index.offsets[first], index.offsets[end]
        if held is None:
            at = name.index_size
            data = self._remote.bucket.read(name.path, name.size, at + start, at + stop)
        else:
            data = held[start:stop]
        for frame in range(first, end):
            self._remote.check_open()
            part = data[index.offsets[frame] - start : index.offsets[frame + 1] - start]
            yield partial(packs.read_frame, name, index, frame, part)

    def _fetch_from(self, key: bytes, name: PackName, frame: int) -> None:
        self._remote.check_open()
        with self._locks[hash(name) % _STRIPES]:
            if self._store.has_all((key,)):
                return
            # Otherwise each file that a step reads would wait out the outage in turn.
            if self._remote.bucket.is_down:
                raise Unavailable(self._remote.bucket.trouble)
            self._read_ahead(key, name, frame)

    def _read_ahead(self, key: bytes, name: PackName, frame: int) -> None:
        index = self._locations.index(name)
        expected, count = self._strides.get(name, (-1, 0))
        count = min(2 * count, _MOST_FRAMES) if 0 <= frame - expected <= 1 and count else _FIRST_FRAMES
        end, last = frame + 1, min(frame + count, len(index.frames)) if frame >= index.metadata_frames else 0
        while end < last and not self._store.has_all(index.keys(end)):
            end += 1
        if len(self._strides) > _MOST_REMEMBERED:
            self._strides.clear()
        started = time.monotonic()
        with self._store.batch() as batch:
            for unpack in self.frames(name, frame, end):
                with suppress(Damaged):
                    # Trees are stored only by an inspection, or when one that passed asks for them.
                    put_sound(
                        batch, [pair for pair in unpack() if frame >= index.metadata_frames or pair[0] == key]
                    )
            batch.commit()
            # On a slow link, reading ever further ahead would end in a timeout.
            self._strides[name] = end, count if time.monotonic() - started < _BRISK_SECONDS else count // 4
            if not self._store.has_all((key,)):
                raise Damaged(f"{name.path} on the remote is damaged in frame {frame}")

    def _choose(
        self, lacking: set[bytes], failed: dict[tuple[PackName, int], Damaged]
    ) -> list[tuple[PackName, int, int]]:
        """Runs of frames that hold the chunks."""
        wanted: dict[PackName, set[int]] = defaultdict(set)
        for key in lacking:
            places = self._locations.places(key)
            if not (sound := [place for place in places if place not in failed]):
                self._lose(key, places)
                why = failed[places[0]] if places else "it is in no pack of the remote"
                raise Damaged(f"{shown_key(key)} cannot be fetched: {why}")
            name, frame = next((place for place in sound if place[0] in wanted), sound[0])
            wanted[name].add(frame)
        runs: list[tuple[PackName, int, int]] = []
        for name, frames in wanted.items():
            for frame in sorted(frames):
                joins = runs and runs[-1][0] == name and frame - runs[-1][2] <= _GAP_FRAMES
                runs.append((name, runs.pop()[1] if joins else frame, frame + 1))
        return runs

    def _fetch_all(
        self,
        runs: list[tuple[PackName, int, int]],
        lacking: set[bytes],
        failed: dict[tuple[PackName, int], Damaged],
        progress: Callable[[int, int], None],
    ) -> None:
        def size_of(run: tuple[PackName, int, int]) -> int:
            offsets = self._locations.index(run[0]).offsets
            return offsets[run[2]] - offsets[run[1]]

        def fetch_run(run: tuple[PackName, int, int]) -> int:
            name, first, end = run
            with self._store.batch() as batch:
                try:
                    for frame, unpack in enumerate(self.frames(name, first, end), first):
                        try:
                            if not put_sound(batch, [pair for pair in unpack() if pair[0] in lacking]):
                                raise Damaged(f"{name.path} on the remote is damaged in frame {frame}")
                        except Damaged as error:
                            failed[name, frame] = error
                except Damaged as error:
                    failed.update(dict.fromkeys(((name, frame) for frame in range(first, end)), error))
                batch.commit()
            return size_of(run)

        done, due = 0, sum(map(size_of, runs))
        fetchers = ThreadPoolExecutor(_FETCHERS, "fetcher")
        try:
            for size in fetchers.map(fetch_run, runs):
                done += size
                progress(done, due)
        finally:
            fetchers.shutdown(cancel_futures=True)

    def _lose(self, key: bytes, places: list[tuple[PackName, int]]) -> None:
        self._found_damaged.update((name, time.monotonic() + _SHUNNED_SECONDS) for name, _ in places)
        self.lost.add(key)


def put_sound(batch: Batch, objects: list[tuple[bytes, bytes]]) -> bool:
    """Says whether each matched its key. One that does not is stored under its own digest, where it is garbage."""
    sound = True
    for key, data in objects:
        kind = Kind(key[:1])
        fits = kind is not Kind.CHUNK or 0 < len(data) <= CHUNK_BYTES
        sound = fits and batch.put(kind, data) == key[1:] and sound
    return sound
