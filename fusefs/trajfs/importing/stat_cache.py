"""What each file of a folder held when it was last read, so that the next import reads only what changed."""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from trajcache.hashing import Domain
from trajfs import reach
from trajfs.importing.xattrs import Xattrs
from trajfs.objects import FORMAT_VERSION, Blob
from trajfs.store import Batch

_KEPT_FOLDERS = 64
_FOLDER = Domain("imported folder")
_RECORD = Domain("stat cache record 2").of_bytes

Signature = tuple[int, int, int, int, int]


def signature(status: os.stat_result) -> Signature:
    """No program can change a file and put its ctime back."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Known(Struct, array_like=True, gc=False):
    signature: Signature
    blob: Blob
    xattrs: Xattrs


_decode = msgspec.msgpack.Decoder(dict[bytes, Known]).decode


class StatCache:
    """One SQLite file per imported folder. Any trouble with it only means that files are read again."""

    def __init__(self, batch: Batch, cache: Path | None, folder: Path) -> None:
        self._batch = batch
        self._db: sqlite3.Connection | None = None
        self._visited: set[bytes] = set()
        if cache is None:
            return
        self._file = cache / f"{_FOLDER.of(FORMAT_VERSION, bytes(folder.resolve())).hex()[:32]}.sqlite"
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._db = sqlite3.connect(self._file, timeout=0)
            self._db.execute("PRAGMA synchronous = OFF")
            self._db.execute(
                "CREATE TABLE IF NOT EXISTS records (key BLOB PRIMARY KEY, digest BLOB, files BLOB)"
            )
            os.utime(self._file)
            for unused in sorted(cache.glob("*.sqlite"), key=os.path.getmtime)[:-_KEPT_FOLDERS]:
                unused.unlink()
        except (OSError, sqlite3.Error) as error:
            self._abandon(error)

    def load(self, key: bytes) -> dict[bytes, Known]:
        """The files saved under this key whose bytes are still in the store."""
        self._visited.add(key)
        rows = self._run("SELECT digest, files FROM records WHERE key = ?", key)
        if not rows or not isinstance(rows[0][1], bytes) or rows[0][0] != _RECORD(key + rows[0][1]):
            return {}
        known = _decode(rows[0][1])
        if self._stored([file.blob for file in known.values()]):
            return known
        return {name: file for name, file in known.items() if self._stored([file.blob])}

    def save(self, key: bytes, known: dict[bytes, Known]) -> None:
        if self._db:
            files = msgspec.msgpack.encode(known)
            self._run("REPLACE INTO records VALUES (?, ?, ?)", key, _RECORD(key + files), files)

    def drop_unvisited(self) -> None:
        for (key,) in self._run("SELECT key FROM records"):
            if key not in self._visited:
                self._run("DELETE FROM records WHERE key = ?", key)

    def close(self) -> None:
        self._run("COMMIT")
        if self._db:
            self._db.close()

    def _stored(self, files: list[Blob]) -> bool:
        roots = [ref for blob in files for ref in reach.of_blob(blob)]
        found = reach.walk(self._batch.store.peek_sound, roots, lambda _: True)
        keys = []
        for ref, data in found:
            if data is None and not ref.is_chunk:
                return False
            keys.append(ref.key)
        return self._batch.keep(keys)

    def _run(self, statement: str, *values: bytes) -> list[tuple[bytes, ...]]:
        if self._db:
            try:
                return self._db.execute(statement, values).fetchall()
            except sqlite3.Error as error:
                self._abandon(error)
        return []

    def _abandon(self, error: Exception) -> None:
        if self._db:
            self._db.close()
            self._db = None
        # Its subclasses mean a full disk or another import at work; the class itself means damage.
        if type(error) is sqlite3.DatabaseError:
            with suppress(OSError):
                self._file.unlink()
