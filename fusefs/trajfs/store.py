"""Immutable objects in LMDB. One process writes; any number read."""

import ctypes
import errno
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, count, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol, Self
from weakref import WeakSet

import lmdb
import msgspec
from msgspec import Struct

from trajcache.errors import Damaged, LimitExceeded, Refused
from trajcache.text.display import size_text
from trajfs import patches
from trajfs.host_files import replace_file
from trajfs.keyset import KeySet
from trajfs.objects import FORMAT_VERSION, KEY_BYTES, Entry, Kind, Listing, kind_of

MAP_BYTES = 4 << 40  # address space only; growing a map would end every open reader
_SPILL_BYTES = 16 << 20
_OVERHEAD_BYTES = 64  # so that a batch of tiny objects spills before their keys fill the memory
# Each may dirty a page of its own, and LMDB never gives back the memory of its largest transaction.
_OBJECTS_PER_WRITE = 8192
_CACHED_NODES = 4096
_KEYS_PER_PAGE = 2000
_WRITEBACK_SECONDS, _SYNC_FILE_RANGE_WRITE = 0.002, 2
_libc = ctypes.CDLL(None)


class Leaf(Struct, frozen=True, array_like=True, tag=0):
    """Entries by name. The names are unique and sorted."""

    entries: dict[bytes, Entry]


class Fork(Struct, frozen=True, array_like=True, tag=1):
    """A large directory, split sixteen ways by the hash of each name."""

    parts: tuple[Listing, ...]


decode_node = msgspec.msgpack.Decoder(Leaf | Fork).decode


def is_sound(key: bytes, data: bytes) -> bool:
    return (kind := kind_of(key)) is not None and kind.digest(data) == key[1:]


def shown_key(key: bytes) -> str:
    return f"{kind.name.lower() if (kind := kind_of(key)) else 'object'} {key[1:].hex()}"


class Reader(Protocol):
    """A store, or a batch that shows its own unwritten objects too."""

    def get(self, kind: Kind, digest: bytes) -> bytes: ...

    def node(self, digest: bytes) -> Leaf | Fork: ...


class Store:
    """`fetch_missing` is given the key of an absent object, and tries to bring it into the store.

    `is_remote` says whether a remote is known to have an object, so that its absence here is no damage.
    """

    def __init__(
        self,
        folder: Path,
        *,
        readonly: bool = False,
        fetch_missing: Callable[[bytes], None] | None = None,
        is_remote: Callable[[bytes], bool] = lambda key: False,
    ) -> None:
        self.folder = folder
        if not readonly:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        check_format(folder, may_create=not readonly)
        self.env = lmdb.open(
            str(folder),
            map_size=MAP_BYTES,
            max_dbs=64,
            max_readers=4096,
            mode=0o700,
            readonly=readonly,
            lib_version=0,
        )
        self._tables: dict[str, Any] = {}
        self._readonly = readonly
        self.objects = self.table("objects")
        if not readonly:
            self._patches = patches.Patches(self.objects, self.table("patch bases"))
        self.fetch_missing, self.is_remote = fetch_missing, is_remote
        # Goes up before and after objects are deleted.
        self.deletions = 0
        self.node: Callable[[bytes], Leaf | Fork] = lru_cache(_CACHED_NODES)(self._read_node)
        # Large batches are written here while their callers go on reading and hashing.
        self._spills = ThreadPoolExecutor(1, "spills")
        self._reservations_lock = threading.Lock()
        self._reserving: WeakSet[Batch] = WeakSet()
        # While a sweep runs, the reservations that it has yet to look at.
        self._unseen_reservations: list[bytes] | None = None

    def table(self, name: str, **flags: Any) -> Any:
        """LMDB's handle of a table, which is made if need be. Safe in any thread."""
        if name not in self._tables and self._readonly:
            self._tables[name] = self.env.open_db(name.encode(), create=False, **flags)
        elif name not in self._tables:
            # Given no transaction, `open_db` waits for a writer while it holds the interpreter's lock: a deadlock.
            with self.writing() as txn:
                handle = self.env.open_db(name.encode(), txn=txn, **flags)
            self._tables[name] = handle
        return self._tables[name]

    def get(self, kind: Kind, digest: bytes) -> bytes:
        """The object's bytes, checked against its digest. Raises Damaged if they are absent or wrong."""
        key = kind.letter + digest
        data = self.peek(key)
        if data is None and self.fetch_missing:
            self.fetch_missing(key)
            data = self.peek(key)
        if data is None:
            raise Damaged(f"{shown_key(key)} is missing from the store")
        if kind.digest(data) != digest:
            raise Damaged(f"{shown_key(key)} does not match its digest")
        return data

    def peek(self, key: bytes) -> bytes | None:
        """What lies under a key now, unchecked and never fetched."""
        with self.env.begin(db=self.objects) as txn:
            stored = txn.get(key)
            if stored and (base := patches.base_of(key, stored)):
                return patches.apply(stored, txn.get(base))
            return stored

    def peek_sound(self, key: bytes) -> bytes | None:
        """Like `peek`, but a damaged object counts as absent."""
        data = self.peek(key)
        return data if data is not None and is_sound(key, data) else None

    def has_all(self, keys: Collection[bytes]) -> bool:
        # Unlike `get`, a cursor does not read the values from disk.
        with self.env.begin() as txn, txn.cursor(self.objects) as cursor:
            return all(map(cursor.set_key, keys))

    def key_pages(self) -> Iterator[list[bytes]]:
        """Every object's key. No reader stays open between pages, as that would keep freed space from reuse."""
        start = b"\0"
        while True:
            with self.env.begin() as txn, txn.cursor(self.objects) as cursor:
                if not cursor.set_range(start):
                    return
                page: list[Any] = list(islice(cursor.iternext(values=False), _KEYS_PER_PAGE))
            yield page
            start = page[-1] + b"\0"

    def table_bytes(self) -> dict[str, int]:
        """The size of the pages that each LMDB table has in use."""
        with self.env.begin() as txn:
            names = [name.decode() for name, _ in txn.cursor()]
        tables = {name: self.table(name) for name in names}
        with self.env.begin() as txn:
            stats = {name: txn.stat(table) for name, table in tables.items()}
        return {
            name: each["psize"] * (each["branch_pages"] + each["leaf_pages"] + each["overflow_pages"])
            for name, each in stats.items()
        }

    def _read_node(self, digest: bytes) -> Leaf | Fork:
        node: Leaf | Fork = decode_node(self.get(Kind.TREE, digest))
        return node

    def batch(self) -> "Batch":
        return Batch(self)

    @contextmanager
    def writing(self) -> Iterator["lmdb.Transaction[bytes]"]:
        """One durable transaction. It belongs to the calling thread, and other writers wait for it."""
        try:
            with self.env.begin(write=True) as txn:
                yield txn
        except lmdb.MapFullError as error:
            raise LimitExceeded(
                f"the store in {self.folder} has reached the {size_text(MAP_BYTES)} that one store can hold; "
                "free some with `trajctl rm` or `trajctl gc --to`, or use another store"
            ) from error
        except lmdb.Error as error:
            # LMDB reports a short write as EIO.
            if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EIO)):
                self._drop_unused_tail()
                raise LimitExceeded(
                    f"cannot write to {self.folder}; its disk may be full: {error}"
                ) from error
            raise

    def _drop_unused_tail(self) -> None:
        """What a failed transaction appended would keep the disk full."""
        path = self.folder / "data.mdb"
        with suppress(OSError, lmdb.Error), self.env.begin(write=True):
            used = (self.env.info()["last_pgno"] + 1) * self.env.stat()["psize"]
            if path.stat().st_size > used:
                os.truncate(path, used)

    def delete(self, keys: Collection[bytes], *, spare_bases: bool = False) -> list[bytes]:
        """Gives the keys that were spared because a patch needs them."""
        spared = []
        self.deletions += 1
        with self.writing() as txn:
            for key in keys:
                if spare_bases and self._patches.is_base(txn, key):
                    spared.append(key)
                else:
                    self._patches.detach(txn, key)
                    txn.delete(key, db=self.objects)
        self.deletions += 1
        return spared

    @contextmanager
    def sweeping(self) -> Iterator[Callable[[Iterable[list[bytes]]], int]]:
        """Gives a function that deletes pages of objects and counts them. One sweep runs at a time.

        It spares whatever a batch has reserved, if that batch was open at any moment since the sweep began.
        So all that the caller must spare is what was named when the sweep began.
        """
        reserved = KeySet()

        def see_reservations() -> None:
            while unseen:
                keys = unseen.pop()
                for at in range(0, len(keys), KEY_BYTES):
                    reserved.add(keys[at : at + KEY_BYTES])

        def delete_unreserved(pages: Iterable[list[bytes]]) -> int:
            deleted = 0
            # They get a second turn, after the patches that needed them may have gone.
            bases: list[bytes] = []
            for keys in filter(None, chain(pages, [bases])):
                see_reservations()
                with self._reservations_lock:
                    see_reservations()
                    if unreserved := [key for key in keys if key not in reserved]:
                        bases += (spared := self.delete(unreserved, spare_bases=True))
                        deleted += len(unreserved) - len(spared)
            return deleted

        with self._reservations_lock:
            unseen = self._unseen_reservations = [
                keys for batch in self._reserving for keys in batch.reservations
            ]
        try:
            yield delete_unreserved
        finally:
            with self._reservations_lock:
                self._unseen_reservations = None

    def close(self) -> None:
        self._spills.shutdown()
        self.env.close()

    def _reserve(self, batch: "Batch", keys: Collection[bytes]) -> None:
        joined = b"".join(keys)
        with self._reservations_lock:
            batch.reservations.append(joined)
            self._reserving.add(batch)
            if self._unseen_reservations is not None:
                self._unseen_reservations.append(joined)


class Batch:
    """Objects on their way into the store, for use by one thread at a time, inside `with`.

    A large batch spills early. Objects that no state comes to name are garbage, not damage, and a tree among
    them may lack its children.
    The batch reserves what it stores, and sweeps spare that until it closes: name the state before then.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._pending: dict[bytes, bytes] = {}
        self._pending_bytes = 0
        self._replaced: dict[bytes, bytes] = {}
        self._spilling: dict[bytes, bytes] = {}
        self._spill: Future[None] | None = None
        self.reservations: list[bytes] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.discard()
        if self._spill:
            wait([self._spill])
        self.reservations = []

    def put(self, kind: Kind, data: bytes, replaces: bytes = b"") -> bytes:
        """`replaces` is the digest of the tree object that this is a new version of."""
        digest = kind.digest(data)
        if replaces:
            self._replaced[kind.letter + digest] = kind.letter + replaces
        self._pending[kind.letter + digest] = data
        self._pending_bytes += len(data) + _OVERHEAD_BYTES
        if self._pending_bytes > _SPILL_BYTES:
            self._finish_spill()
            self._spilling = self._pending
            committing = threading.Event()
            self._spill = self.store._spills.submit(
                self._write, self._spilling, self._replaced, committing.set
            )
            self._spill.add_done_callback(lambda _: committing.set())
            self.discard()
            # Each put needs the interpreter's lock, and a commit does not. So only the commit is worth overlapping.
            committing.wait()
        return digest

    def keep(self, keys: Collection[bytes]) -> bool:
        """Reserve objects in place of putting them again. Says whether all of them are stored."""
        self.store._reserve(self, keys)
        return self.store.has_all(keys)

    def get(self, kind: Kind, digest: bytes) -> bytes:
        return self._unwritten(kind.letter + digest) or self.store.get(kind, digest)

    def node(self, digest: bytes) -> Leaf | Fork:
        data = self._unwritten(Kind.TREE.letter + digest)
        return self.store.node(digest) if data is None else decode_node(data)

    def commit(self) -> None:
        """Store the objects durably."""
        self._finish_spill()
        if self._pending:
            self._write(self._pending, self._replaced)
            self.discard()

    def discard(self) -> None:
        """Drop the objects that have not been stored yet."""
        self._pending, self._replaced = {}, {}
        self._pending_bytes = 0

    def _unwritten(self, key: bytes) -> bytes | None:
        return self._pending.get(key) or self._spilling.get(key)

    def _write(
        self,
        objects: dict[bytes, bytes],
        replaced: dict[bytes, bytes],
        on_commit: Callable[[], None] = lambda: None,
    ) -> None:
        self.store._reserve(self, objects)
        # Split by key, chunks come before trees, and each page of the table is written about once.
        ordered = sorted(zip(objects, count()))
        for at in range(0, len(ordered), _OBJECTS_PER_WRITE):
            # In the order of their puts, a file's chunks lie together on disk.
            keys = [key for key, _ in sorted(ordered[at : at + _OBJECTS_PER_WRITE], key=itemgetter(1))]
            with self.store.writing() as txn, txn.cursor(self.store.objects) as cursor:
                for key in replaced.keys() & keys:
                    self.store._patches.put(txn, key, objects[key], replaced[key])
                cursor.putmulti([(key, objects[key]) for key in keys], overwrite=False)
                on_commit()

    def _finish_spill(self) -> None:
        """A spill that failed stays, so that nothing which needs its objects can be committed."""
        if self._spill:
            while not wait([self._spill], _WRITEBACK_SECONDS).done:
                _start_writeback(self.store.folder / "data.mdb")
            self._spill.result()
            self._spill, self._spilling = None, {}


def _start_writeback(path: Path) -> None:
    """LMDB writes all of a commit's pages before it syncs any. This has the disk at work meanwhile."""
    with open(path, "rb", 0) as file:
        _libc.sync_file_range(file.fileno(), ctypes.c_long(0), ctypes.c_long(0), _SYNC_FILE_RANGE_WRITE)


def check_format(folder: Path, *, may_create: bool) -> None:
    # A plain file, so that a newer store is refused before LMDB touches it.
    marker = folder / "format"
    if may_create and not marker.exists():
        replace_file(marker, b"%d\n" % FORMAT_VERSION)
    found = marker.read_text().strip()
    if found != str(FORMAT_VERSION):
        raise Refused(
            f"the store in {folder} has format {found[:20]}, and this release reads format {FORMAT_VERSION}; "
            "upgrade TrajCache or use another store"
        )
