"""Sibling rollouts converge: a step that gives the content of a recorded one takes that one's state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from weakref import WeakValueDictionary

from msgspec import Struct

from trajcache.names import StateId
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Change, Ledger, Table
from trajfs import diff
from trajfs.state import State
from trajfs.store import Reader

Window = tuple[int, int]

_MOST_CANDIDATES = 4


class Candidate(Struct, frozen=True, array_like=True):
    """A state that a step made, and when that step ran."""

    state: StateId
    window: Window


def may_adopt(
    reader: Reader, parent: State, own: State, own_window: Window, recorded: State, recorded_window: Window
) -> bool:
    """Whether two states with one content name differ only as two runs of one edit would."""
    own_times, recorded_times = _touched(reader, parent, own), _touched(reader, parent, recorded)
    if own_times.keys() != recorded_times.keys() or own.slots != recorded.slots:
        return False
    pairs = sorted({(own_times[path], recorded_times[path]) for path in own_times})
    each_in_its_own_run = all(
        ours == theirs
        or (own_window[0] <= ours <= own_window[1] and recorded_window[0] <= theirs <= recorded_window[1])
        for ours, theirs in pairs
    )
    return each_in_its_own_run and all(earlier[1] <= later[1] for earlier, later in pairwise(pairs))


def _touched(reader: Reader, parent: State, state: State) -> dict[bytes, int]:
    return {
        change.path: change.new.mtime_ns
        for change in diff.changes(reader, parent.tree.root, state.tree.root)
        if change.new and change.in_mtime
    }


class Adoption:
    def __init__(self, ledger: Ledger, graph: Graph) -> None:
        self._graph = graph
        self.candidates: Table[tuple[Candidate, ...]] = ledger.table(
            "adoption", tuple[Candidate, ...], raw_names=True
        )
        self._locks: WeakValueDictionary[bytes, threading.Lock] = WeakValueDictionary()
        self._locks_lock = threading.Lock()

    def offered(self, parent: StateId, state: StateId) -> tuple[Candidate, ...]:
        """The recorded states that have this state's content, and came from this parent."""
        return self.candidates.get(_key(parent, state)) or ()

    @contextmanager
    def considering(
        self, reader: Reader, parent: State, own: State, window: Window
    ) -> Iterator[State | None]:
        """The recorded state to take in place of `own`, held. If there is none, `offer` `own` before leaving.

        Steps that made the same content take turns here, so that siblings converge even when they run at once.
        """
        with self._locks_lock:
            lock = self._locks.setdefault(_key(parent.id, own.id), threading.Lock())
        with lock:
            for candidate in self.offered(parent.id, own.id):
                with self._graph.holding(candidate.state):
                    record = self._graph.states.get(candidate.state.raw)
                    if record and may_adopt(reader, parent, own, window, record.state, candidate.window):
                        yield record.state
                        return
            yield None

    def offer(self, change: Change, parent: State, own: State, window: Window) -> None:
        kept = [each for each in self.offered(parent.id, own.id) if each.state.raw in self._graph.states]
        if len(kept) < _MOST_CANDIDATES:
            change.put(self.candidates, _key(parent.id, own.id), (*kept, Candidate(own.id, window)))


def _key(parent: StateId, state: StateId) -> bytes:
    return parent.stamp + state.content.raw
