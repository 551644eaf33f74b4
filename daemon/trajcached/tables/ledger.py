"""The daemon's mutable tables, kept in the store's LMDB file.

A change is journalled and visible at once, which takes microseconds and survives the death of the process.
After `sync` it survives a power cut too. `flush` moves all changes so far into one LMDB transaction.
So hits never wait for the disk, and executed steps share one short write.
"""

import heapq
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, Generic, Self, TypeVar

import msgspec

from trajcache.names import Name
from trajcached.base.fair_lock import FairLock
from trajcached.tables.journal import Journal
from trajfs.store import Store

V = TypeVar("V")
Writes = dict[tuple[str, bytes], bytes | None]

_SCAN_PAGE = 1000
_MOST_REMEMBERED_ROWS, _LARGEST_REMEMBERED_ROW = 4096, 2048
_MOST_DECODED_ROWS = 128
_SERIAL, _SEQUENCE = ("meta", b"serial"), ("meta", b"sequence")
_encode = msgspec.msgpack.Encoder(enc_hook=str).encode
_encode_raw = msgspec.msgpack.Encoder(enc_hook=attrgetter("raw")).encode
_decode_record = msgspec.msgpack.Decoder(tuple[int, Writes]).decode


# Names were checked when they were made, so these two skip the check.
def _name_from_text(kind: type[Name], text: str) -> Name:
    return str.__new__(kind, text)


def _name_from_raw(kind: type[Name], raw: bytes) -> Name:
    return str.__new__(kind, kind.spell(raw))


def number_key(number: int) -> bytes:
    """Keys that sort as their numbers do."""
    return number.to_bytes(8)


class Table(Generic[V]):
    """Values by key. Reads need no lock and see every finished change; writes go through a Change.

    `raw_names` halves the size of names. It suits a shape in which no field typed `str` is ever given one.
    """

    def __init__(self, ledger: "Ledger", name: str, shape: Any, raw_names: bool) -> None:
        self.name = name
        self._ledger = ledger
        self.encode: Callable[[V], bytes] = _encode_raw if raw_names else _encode
        hook = _name_from_raw if raw_names else _name_from_text
        self.decode: Callable[[bytes], V] = msgspec.msgpack.Decoder(shape, dec_hook=hook).decode

    def remembering(self) -> Self:
        """For immutable rows that one step reads many times."""
        self.decode = lru_cache(_MOST_DECODED_ROWS)(self.decode)
        return self

    def get(self, key: bytes) -> V | None:
        data = self._ledger.read((self.name, key))
        return None if data is None else self.decode(data)

    def __getitem__(self, key: bytes) -> V:
        data = self._ledger.read((self.name, key))
        if data is None:
            raise KeyError(f"{self.name}: {key.hex()}")
        return self.decode(data)

    def __contains__(self, key: bytes) -> bool:
        return self._ledger.read((self.name, key)) is not None

    def scan(self, prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, V]]:
        """The rows whose keys begin with `prefix`, in order from `start`. Later changes may or may not show."""
        return ((key, self.decode(data)) for key, data in self._ledger.scan(self.name, prefix, start))


class Change:
    """Writes that land together. The ledger's lock is held inside `with`, so never wait for anything there.

    Reads inside see the tables as they were before this change.
    """

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self.writes: Writes = {}
        self.sequence = 0
        self._afterwards: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        self._ledger.lock.__enter__()
        self.sequence = self._ledger.sequence
        return self

    def __exit__(self, error: object, *details: object) -> None:
        try:
            if error is None:
                self._ledger.apply(self)
                for callback in self._afterwards:
                    callback()
        finally:
            self._ledger.lock.__exit__()

    def put(self, table: Table[V], key: bytes, value: V) -> None:
        self.writes[table.name, key] = table.encode(value)

    def delete(self, table: Table[V], key: bytes) -> None:
        self.writes[table.name, key] = None

    def next_sequence(self) -> int:
        self.sequence += 1
        return self.sequence

    def afterwards(self, callback: Callable[[], object]) -> None:
        """Call this once the change has landed, still under the lock."""
        self._afterwards.append(callback)


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.lock = FairLock()
        self._flush_lock = threading.Lock()
        self._sync_lock = threading.Lock()
        self._pending: Writes = {}
        self._flushing: Writes = {}
        # Rows read since the last flush. LMDB gives up the interpreter lock, which is slow to get back in a crowd.
        self._remembered: Writes = {}
        # The serial of each table's last change, so that a scan of a quiet table need not sift the others' writes.
        self._last_writes: dict[str, int] = {}
        self._journal = Journal(store.folder)
        self.meta: Table[Any] = self.table("meta", Any)
        self._serial: int = self.meta.get(_SERIAL[1]) or 0
        self.sequence: int = self.meta.get(_SEQUENCE[1]) or 0
        self._flushed_serial = self._synced_serial = self._serial
        # While set, it is shown each change that lands, under the lock.
        self.observer: Callable[[Writes], None] | None = None
        self._recover()

    def table(self, name: str, shape: Any, *, raw_names: bool = False) -> Table[Any]:
        self._store.table(name)
        return Table(self, name, shape, raw_names)

    def change(self) -> Change:
        return Change(self)

    def read(self, where: tuple[str, bytes]) -> bytes | None:
        # In the order in which a flush moves a write along, so that one on its way is never missed.
        pending = self._pending
        if where in pending:
            return pending[where]
        flushing = self._flushing
        if where in flushing:
            return flushing[where]
        # Taken before the read, so a row that a flush outdates meanwhile goes into the dict that the flush drops.
        remembered = self._remembered
        if where in remembered:
            return remembered[where]
        with self._store.env.begin(db=self._store.table(where[0])) as txn:
            data: bytes | None = txn.get(where[1])
        if len(remembered) >= _MOST_REMEMBERED_ROWS:
            self._remembered = {}
        elif len(data or b"") <= _LARGEST_REMEMBERED_ROW:
            remembered[where] = data
        return data

    def scan(self, name: str, prefix: bytes, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        start = max(start, prefix)
        pending = self._pending
        recent = self._flushing | pending if self._last_writes.get(name, 0) > self._flushed_serial else {}
        unflushed = sorted(
            (key, data)
            for (table, key), data in recent.items()
            if table == name and key >= start and key.startswith(prefix)
        )
        rows = heapq.merge(unflushed, self._scan_stored(name, prefix, start), key=itemgetter(0))
        for key, versions in groupby(rows, itemgetter(0)):
            if (data := next(versions)[1]) is not None:
                yield key, data

    def _scan_stored(self, name: str, prefix: bytes, start: bytes) -> Iterator[tuple[bytes, bytes | None]]:
        # A page at a time, because an open reader keeps LMDB from reusing freed space.
        size = 4
        while True:
            with self._store.env.begin() as txn, txn.cursor(self._store.table(name)) as cursor:
                page = list(islice(cursor, size)) if cursor.set_range(start) else []
            for key, data in page:
                if not key.startswith(prefix):
                    return
                yield key, data
            if len(page) < size:
                return
            start, size = page[-1][0] + b"\0", min(size * 4, _SCAN_PAGE)

    def apply(self, change: Change) -> None:
        if change.writes:
            change.writes[_SERIAL] = _encode(self._serial + 1)
            change.writes[_SEQUENCE] = _encode(change.sequence)
            self._journal.append(_encode((self._serial + 1, change.writes)))
            for name, _ in change.writes:
                self._last_writes[name] = self._serial + 1
            # In one call, so that a reader sees all of the change or none.
            self._pending.update(change.writes)
            self._serial, self.sequence = self._serial + 1, change.sequence
            if observer := self.observer:
                observer(change.writes)

    @property
    def has_unflushed(self) -> bool:
        return bool(self._pending or self._flushing)

    def sync(self) -> None:
        """Make every finished change durable, in the cheapest way. Blocks on the disk."""
        wanted = self._serial
        with self._sync_lock:
            if wanted > max(self._synced_serial, self._flushed_serial):
                with self.lock:
                    serial, files = self._serial, self._journal.files_in_use()
                self._journal.sync(files)
                self._synced_serial = serial

    def flush(self) -> None:
        """Make every finished change durable in LMDB. Blocks on the disk, so never call it on the trio thread."""
        wanted = self._serial
        with self._flush_lock:
            if wanted <= self._flushed_serial:
                return
            with self.lock:
                # What a failed flush left behind goes first.
                self._flushing = self._flushing | self._pending if self._flushing else self._pending
                self._pending = {}
                serial = self._serial
                self._journal.switch_if_long()
            with self._store.writing() as txn:
                for (name, key), data in self._flushing.items():
                    if data is None:
                        txn.delete(key, db=self._store.table(name))
                    else:
                        txn.put(key, data, db=self._store.table(name))
            self._remembered = {}
            self._flushing, self._flushed_serial = {}, serial
            self._journal.empty_spare()

    def close(self) -> None:
        try:
            self.flush()
            self._journal.empty()
        finally:
            self._journal.close()

    def _recover(self) -> None:
        for serial, writes in sorted(map(_decode_record, self._journal.leftovers()), key=itemgetter(0)):
            # After a power cut the journal may have a gap, and what follows one depends on what is lost.
            if serial == self._serial + 1:
                for name, _ in writes:
                    self._store.table(name)
                self._pending.update(writes)
                self._serial = serial
        self.sequence = self.meta.get(_SEQUENCE[1]) or 0
        self.flush()
        self._journal.empty()
