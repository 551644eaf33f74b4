"""Brings in a state's outline, checked. Its chunks follow when they are read."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from trajcache.errors import Damaged
from trajcache.names import StateId
from trajcached.fleet.contents import Contents, put_sound
from trajcached.fleet.inspection import Inspection, Passed, Place
from trajcached.fleet.packs import PackName
from trajcached.fleet.remote_packs import RemotePacks
from trajcached.tables.graph import Graph
from trajfs import reach, trees
from trajfs.objects import Blob, Kind
from trajfs.state import State
from trajfs.store import Batch, Store, is_sound, shown_key

_MOST_PASSED_NODES = 60_000
_MOST_METADATA_BYTES = 2 << 30


class Downloads:
    """Safe in any thread. Name what is fetched inside the `with`, which keeps sweeps from it."""

    def __init__(self, store: Store, graph: Graph, remote: RemotePacks, contents: Contents) -> None:
        self._store, self._graph, self._remote, self._contents = store, graph, remote, contents
        # Each with a state that it is part of, so that a small change costs a small inspection.
        self._passed: dict[Place, tuple[Passed, StateId]] = {}

    @contextmanager
    def state(self, state_id: StateId) -> Iterator[State | None]:
        """Gives None if the remote lacks the state."""
        found = self._remote.manifest(state_id)
        if found is None:
            yield None
            return
        state, names = found
        with self._store.batch() as batch, ExitStack() as holds:

            @cache
            def will_stay(owner: StateId) -> bool:
                holds.enter_context(self._graph.holding(owner))
                return self._graph.is_present(owner)

            def earlier(place: Place) -> Passed | None:
                known = self._passed.get(place)
                return known[0] if known and will_stay(known[1]) else None

            try:
                inspection = self._inspection(batch, names, earlier)
                inspection.state(state)
            except Damaged as error:
                raise Damaged(f"state {state_id[:12]} on the remote was refused: {error}") from None
            batch.commit()
            yield state
        if len(self._passed) > _MOST_PASSED_NODES:
            self._passed = {}
        # Small nodes are the great majority, and are quick to inspect again.
        large = (pair for pair in inspection.passed.items() if pair[1].listing.entries > trees.LEAF_NAMES)
        self._passed.update({place: (passed, state_id) for place, passed in large})

    def complete(self, state: State, progress: Callable[[int, int], None]) -> None:
        """Fetch all the chunks that a stored state lacks. The caller holds it."""
        try:
            self._contents.complete(reach.of_state(state), progress)
        except Damaged:
            # A repair may have put them into other packs.
            names = found[1] if (found := self._remote.manifest(state.id)) else []
            if all(map(self._remote.locations.knows, names)):
                raise
            self._remote.learn(names)
            self._contents.complete(reach.of_state(state), progress)

    @contextmanager
    def outputs(self, outputs: list[Blob], names: list[PackName]) -> Iterator[None]:
        """Fetches these whole, because a hit must not find out too late that it has no output."""
        with self._store.batch() as batch:
            if outputs:
                inspection = self._inspection(batch, names, lambda _: None)
                for blob in outputs:
                    inspection.blob(blob, count_holes=False)
                batch.commit()
                roots = [ref for blob in outputs for ref in reach.of_blob(blob)]
                batch.keep([ref.key for ref, _ in reach.walk(self._store.peek, roots, bool)])
                self._contents.complete(roots)
            yield

    def _inspection(
        self, batch: Batch, names: list[PackName], earlier: Callable[[Place], Passed | None]
    ) -> Inspection:
        if shunned := next(filter(self._contents.is_shunned, names), None):
            raise Damaged(f"it needs {shunned.path}, which is damaged")
        source = _Source(batch, self._remote, self._contents, names)
        return Inspection(batch, source.read, self._remote.locations.has, earlier)


class _Source:
    """Trees, file indexes and link tables: from the store if it has them, or else from packs."""

    def __init__(self, batch: Batch, remote: RemotePacks, contents: Contents, names: list[PackName]) -> None:
        self._store, self._locations, self._contents = batch.store, remote.locations, contents
        self._names = set(names)
        self._small = remote.learn(names)
        self._opened: set[PackName] = set()
        self._objects: dict[bytes, bytes] = {}
        self._size = 0
        for name, held in self._small.items():
            index = self._locations.index(name)
            for unpack in contents.frames(name, index.metadata_frames, len(index.frames), held):
                if not put_sound(batch, unpack()):
                    raise Damaged(f"{name.path} is damaged")

    def read(self, kind: Kind, digest: bytes) -> bytes:
        key = kind.letter + digest
        if data := self._objects.get(key) or self._store.peek_sound(key):
            return data
        holders = sorted(
            {name for name, _ in self._locations.places(key)}, key=lambda name: name not in self._names
        )
        for name in holders:
            if name not in self._opened:
                with suppress(Damaged):
                    self._open(name)
            if key in self._objects:
                return self._objects[key]
        raise Damaged(f"{shown_key(key)} is missing from its packs, or damaged there")

    def _open(self, name: PackName) -> None:
        self._opened.add(name)
        end = self._locations.index(name).metadata_frames
        for unpack in self._contents.frames(name, 0, end, self._small.get(name)):
            for key, data in unpack():
                self._size += len(data)
                if self._size > _MOST_METADATA_BYTES:
                    raise Damaged("its trees are too large")
                if is_sound(key, data):
                    self._objects[key] = data
