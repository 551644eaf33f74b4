"""Counts of all the events there have been. Each is counted once, whenever the daemon dies."""

from copy import deepcopy

import msgspec
from msgspec import Struct

from trajcached.tables.events import Event, Events
from trajcached.tables.ledger import Ledger

_KEY = b"tally"
_OWN_RUNS = ("shadow", "replay", "rebuild")


class Counts(Struct):
    """Up to and including the event `sequence`."""

    sequence: int = 0
    events: dict[str, int] = {}
    hits: int = 0
    miss_reasons: dict[str, int] = {}
    recipe_hits: int = 0
    saved_seconds: float = 0
    executed_seconds: float = 0
    overhead_seconds: float = 0

    def add(self, event: Event) -> None:
        kind, details = event.kind, event.details
        self.sequence = event.sequence
        self.events[kind] = self.events.get(kind, 0) + 1
        if kind == "hit":
            self.hits += 1
            self.saved_seconds += int(details["duration_ns"]) / 1e9
        elif kind == "executed":
            self.miss_reasons[details["cause"]] = self.miss_reasons.get(details["cause"], 0) + 1
            self.executed_seconds += int(details["duration_ns"]) / 1e9
        elif kind == "realized":
            # Steps that a name covered have no events of their own.
            self.recipe_hits += details["executed_steps"] == "0"
            self.hits += int(details.get("skipped_steps", 0))
            self.saved_seconds += int(details.get("saved_ns", 0)) / 1e9
        elif kind in _OWN_RUNS and details.get("status") != "hit":
            self.overhead_seconds += int(details["duration_ns"]) / 1e9


class Tally:
    """Saved now and then. What followed the last save is counted again from the event log."""

    def __init__(self, ledger: Ledger, events: Events) -> None:
        self._ledger = ledger
        with ledger.lock:
            counts = self._counts = msgspec.convert(ledger.meta.get(_KEY) or {}, Counts)
            self._saved = counts.sequence
            for event in events.read(counts.sequence, ledger.sequence)[1]:
                counts.add(event)
            events.subscribe(counts.add)

    def counts(self) -> Counts:
        with self._ledger.lock:
            return deepcopy(self._counts)

    def save(self) -> None:
        if self._counts.sequence != self._saved:
            with self._ledger.change() as change:
                sequence = self._counts.sequence
                change.put(self._ledger.meta, _KEY, self._counts)
            self._saved = sequence
