"""A step's output: masked as it arrives, readable while the step runs, then stored."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Self

from trajcache.errors import LimitExceeded
from trajcache.history import Output
from trajcache.wire import PIECE_BYTES
from trajfs import blobs
from trajfs.objects import Blob
from trajfs.store import Batch, Reader

_INLINE_BYTES = 1024
_MASK = b"[secret]"


def read_output(reader: Reader, output: Output, offset: int = 0, length: int | None = None) -> bytes:
    if output.blob:
        return blobs.read(reader, Blob(output.blob, output.size), offset, length)
    return output.inline[offset:][:length]


def stream_output(reader: Reader, output: Output, offset: int = 0) -> Iterator[bytes]:
    for at in range(offset, output.size, PIECE_BYTES):
        yield read_output(reader, output, at, PIECE_BYTES)


class Masker:
    """Replaces secrets in a stream, wherever its pieces happen to be cut."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._held = b""
        self.hide(secrets)

    def hide(self, secrets: Iterable[bytes]) -> None:
        """These values, in place of those before."""
        # A value that was read from a file often ends in a newline, and is then printed without it.
        values = {value.strip() for value in secrets} - {b""}
        self._values = sorted(values, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._values))) if values else None

    def feed(self, data: bytes) -> bytes:
        if self._pattern is None:
            return data
        data = self._held + data
        tail = range(max(0, len(data) - len(self._values[0]) + 1), len(data))
        unsure = (at for at in tail if any(value.startswith(data[at:]) for value in self._values))
        cut, done = next(unsure, len(data)), 0
        pieces: list[bytes] = []
        for match in self._pattern.finditer(data):
            while cut < done:
                cut = next(unsure, len(data))
            if match.start() >= cut:
                break
            pieces += (data[done : match.start()], _MASK)
            done = match.end()
        while cut < done:
            cut = next(unsure, len(data))
        self._held = data[cut:]
        return b"".join(pieces) + data[done:cut]

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(_MASK, held) if self._pattern else held


class Transcript:
    """Both streams of one execution. One thread writes, and another may follow at its own pace.

    `notify` is called when there is something for `take`. `taken` is how much of each stream that has handed out.
    """

    def __init__(
        self,
        scratch: Path,
        secrets: Mapping[str, bytes],
        notify: Callable[["Transcript"], None] | None = None,
    ) -> None:
        self._secrets: list[bytes] = []
        self._maskers = (Masker(()), Masker(()))
        self._masking = threading.Lock()
        self.mask(secrets.values())
        self._spools = [SpooledTemporaryFile(PIECE_BYTES, dir=str(scratch)) for _ in range(2)]  # noqa: SIM115
        self._sizes = [0, 0]
        self.taken = [0, 0]
        self.notify = notify
        self._notified = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def mask(self, secrets: Iterable[bytes]) -> None:
        """Hide these values too, from now on. Any thread may call it."""
        if more := list(secrets):
            with self._masking:
                self._secrets += more
                for masker in self._maskers:
                    masker.hide(self._secrets)

    def write(self, descriptor: int, data: bytes) -> None:
        with self._masking:
            data = self._maskers[descriptor - 1].feed(data)
        self._append(descriptor - 1, data)
        if self.notify and not self._notified:
            self._notified = True
            self.notify(self)

    def take(self) -> tuple[bytes, bytes]:
        """The next pieces of stdout and stderr. Both are empty when there is no more for now."""
        with self._lock:
            self._notified = False
            return self._take(0), self._take(1)

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def cut(self, most_bytes: int) -> None:
        """Keep only the start of each stream. Call it after the last write."""
        with self._lock:
            for stream, spool in enumerate(self._spools):
                if self._sizes[stream] > most_bytes:
                    self._sizes[stream] = most_bytes
                    spool.truncate(most_bytes)

    def store(self, batch: Batch) -> tuple[Output, Output]:
        return self._store(batch, 0), self._store(batch, 1)

    def close(self) -> None:
        with self._lock:
            for spool in self._spools:
                spool.close()

    def _append(self, stream: int, data: bytes) -> None:
        with self._lock:
            self._spools[stream].seek(self._sizes[stream])
            try:
                self._spools[stream].write(data)
            except OSError as error:
                raise LimitExceeded(f"cannot keep the step's output: {error.strerror}") from error
            self._sizes[stream] += len(data)

    def _take(self, stream: int) -> bytes:
        spool = self._spools[stream]
        if spool.closed:
            return b""
        spool.seek(self.taken[stream])
        data = spool.read(PIECE_BYTES)
        self.taken[stream] += len(data)
        return data

    def _store(self, batch: Batch, stream: int) -> Output:
        self._append(stream, self._maskers[stream].finish())
        spool, size = self._spools[stream], self._sizes[stream]
        with self._lock:
            spool.seek(0)
            if size <= _INLINE_BYTES:
                return Output(size, inline=spool.read())
            return Output(size, blob=blobs.write_stream(batch, spool, size).digest)
