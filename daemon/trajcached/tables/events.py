"""Everything that happens, in one total order. The newest events are kept, and readers never hold a writer up."""

import threading
from collections.abc import Callable
from itertools import islice

from msgspec import Struct

from trajcached.base import clock
from trajcached.tables.ledger import Change, Ledger, Table, number_key


class Event(Struct, frozen=True, array_like=True):
    sequence: int
    time_ns: int
    kind: str
    details: dict[str, str]


class Events:
    def __init__(self, ledger: Ledger, kept: int) -> None:
        self._ledger = ledger
        self._kept = kept
        self._table: Table[Event] = ledger.table("events", Event)
        self._waiting: set[threading.Event] = set()
        self._listeners: list[Callable[[Event], None]] = []

    def subscribe(self, listener: Callable[[Event], None]) -> None:
        """It is called under the ledger's lock with each event that has landed, so it must be quick."""
        self._listeners.append(listener)

    def emit(self, change: Change, kind: str, /, **details: str) -> Event:
        event = Event(change.next_sequence(), clock.now_ns(), kind, details)
        change.put(self._table, number_key(event.sequence), event)
        if self._waiting or self._listeners:
            change.afterwards(lambda: self._announce(event))
        return event

    def read(self, after: int, most: int) -> tuple[int, list[Event]]:
        """How many events that follow `after` are no longer kept, and the next ones that are."""
        newest = self._ledger.sequence
        first = max(after, newest - self._kept) + 1
        if first <= newest and number_key(first) not in self._table:
            # An earlier run kept fewer.
            first = next((event.sequence for _, event in self._table.scan(start=number_key(first))), first)
        found = (
            self._table.get(number_key(number)) for number in range(first, min(first + most, newest + 1))
        )
        events = [event for event in found if event]
        return (events[0].sequence - after - 1 if events else 0), events

    def wake_after(self, sequence: int, waker: threading.Event) -> None:
        """Set `waker` once, as soon as there is an event after this one."""
        with self._ledger.lock:
            if self._ledger.sequence > sequence:
                waker.set()
            else:
                self._waiting.add(waker)

    def trim(self) -> None:
        horizon = self._ledger.sequence - self._kept
        while old := [key for key, event in islice(self._table.scan(), 1000) if event.sequence <= horizon]:
            with self._ledger.change() as change:
                for key in old:
                    change.delete(self._table, key)

    def _announce(self, event: Event) -> None:
        while self._waiting:
            self._waiting.pop().set()
        for listener in self._listeners:
            listener(event)
