"""The object store, with deadlines, retries and our own errors.

The retries are made here and not by obstore, whose own cannot be interrupted when the daemon stops.
"""

import logging
import math
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import obstore
from msgspec import Struct
from obstore import exceptions
from obstore.store import ObjectStore, from_url

from trajcache.errors import Damaged, Forbidden, InvalidInput, Unavailable

T = TypeVar("T")

STOPPING = "the daemon is stopping"

_log = logging.getLogger(__name__)
_URL = re.compile(r"(s3|gs|az)://[^/@?#\s]+(/[^?#]*)?|file:///[^?#]*")
# A client's errors, but for throttling, a conflict of two writes, and a timeout, which S3 reports as 400.
_LASTING = re.compile(r"status code: 4(?!08|09|29)\d\d(?!.*RequestTimeout)", re.DOTALL)
_QUICK_REQUEST_SECONDS, _QUICK_RETRY_SECONDS = 3, 2
_STALL_SECONDS, _LONGEST_REQUEST_SECONDS = 10, 120
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 4
_SMALL_PUT_BYTES = 256 << 10
_SLOW_SECONDS = 1.0
_SLOW_LOOKUPS = 3
_MULTIPART_BYTES = 64 << 20
_MOST_LISTED = 20_000


class Traffic(Struct):
    requests: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0


class Bucket:
    """Safe in any thread. A request is tried again for `retry_seconds`, or only briefly if it is `quick`.

    `trouble` says why lookups are suspended, until a `probe` goes well. Once `closed` is set, nothing is sent.
    """

    def __init__(self, url: str, retry_seconds: float) -> None:
        if not _URL.fullmatch(url):
            raise InvalidInput(
                "the remote must be s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or "
                "file:///FOLDER, with any credentials in the daemon's environment"
            )
        self.url = url
        self.traffic = Traffic()
        self.trouble = ""
        self.closed = threading.Event()
        self._retry_seconds = retry_seconds
        self._is_local = url.startswith("file:")
        self._slow_lookups = 0
        self._down_from = math.inf
        self._lock = threading.Lock()
        self._store = cache(self._connect)

    @property
    def is_down(self) -> bool:
        """Whether nothing has been answered for as long as a request would be tried, so that waiting is no use."""
        return bool(self.trouble) and time.monotonic() >= self._down_from

    def get(self, path: str, most_bytes: int, *, quick: bool = False) -> bytes | None:
        def get(store: ObjectStore) -> bytes:
            result = obstore.get(store, path)
            if result.meta["size"] > most_bytes:
                raise Damaged(f"{path} on the remote is larger than {most_bytes:,} bytes")
            return self._received(result.bytes()).tobytes()

        return self._request(_unless_absent(get), quick)

    def read(self, path: str, size: int, start: int, end: int) -> memoryview:
        """Part of an object that must be `size` bytes long."""

        def read(store: ObjectStore) -> memoryview | None:
            result = obstore.get(store, path, options={"range": (start, end)})
            return self._received(result.bytes()) if result.meta["size"] == size else None

        try:
            if (data := self._request(_unless_absent(read))) is not None:
                return data
        except Unavailable as error:
            # A range that starts past the end of a short object fails as an outage would.
            if "range" not in str(error).lower() or self.is_down or self.size(path) == size:
                raise
        raise Damaged(f"{path} on the remote is missing or cut short")

    def size(self, path: str) -> int | None:
        return self._request(_unless_absent(lambda store: obstore.head(store, path)["size"]))

    def names(self, folder: str, *, quick: bool = False) -> list[str]:
        """What lies in a folder, newest first."""

        def listing(store: ObjectStore) -> list[Any]:
            started, pages = time.monotonic(), obstore.list(store, folder, chunk_size=1000)
            found = list(islice(chain.from_iterable(pages), _MOST_LISTED))
            if quick:
                self._slow_lookups = (
                    self._slow_lookups + 1 if time.monotonic() - started > _SLOW_SECONDS else 0
                )
            return found

        found = self._request(listing, quick)
        if quick and self._slow_lookups >= _SLOW_LOOKUPS:
            self.suspend(f"the remote {self.url} takes more than a second over each lookup")
        found.sort(key=lambda each: each["last_modified"], reverse=True)
        return [each["path"].removeprefix(folder + "/") for each in found]

    def put(self, path: str, data: bytes, *, quick: bool = False) -> None:
        in_parts = len(data) > _MULTIPART_BYTES
        self._request(lambda store: obstore.put(store, path, data, use_multipart=in_parts), quick, len(data))

    def create(self, path: str, data: bytes) -> bool:
        """Write only if nothing is there, and say whether it was written. It is quick."""

        def create(store: ObjectStore) -> bool:
            with suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
                obstore.put(store, path, data, mode="create")
                return True
            return False

        return self._request(create, True, len(data))

    def delete(self, path: str) -> None:
        """It is quick."""
        self._request(_unless_absent(lambda store: obstore.delete(store, path)), True)

    def suspend(self, why: str) -> None:
        with self._lock:
            if not self.trouble:
                _log.warning("%s; until it answers again, what is not in this store is a miss", why)
            self.trouble = why
            self._down_from = min(self._down_from, time.monotonic() + self._retry_seconds)

    def probe(self) -> None:
        with suppress(Unavailable, Forbidden):
            self.names("probe", quick=True)
            if not self._slow_lookups:
                self.trouble = ""
                _log.info("the remote %s answers again", self.url)

    def _connect(self, quick: bool, sends_much: bool) -> ObjectStore:
        if self._is_local:
            return from_url(self.url, mkdir=True, automatic_cleanup=False)
        # Plain HTTP is spoken only to an endpoint that the operator has spelled with http://.
        options: Any = {
            "timeout": timedelta(seconds=_QUICK_REQUEST_SECONDS if quick else _LONGEST_REQUEST_SECONDS),
            "connect_timeout": timedelta(seconds=_QUICK_REQUEST_SECONDS),
            "allow_http": True,
        }
        if not (quick or sends_much):  # nothing is read while a pack goes up
            options["read_timeout"] = timedelta(seconds=min(_STALL_SECONDS, max(1, self._retry_seconds / 2)))
        return from_url(self.url, client_options=options, retry_config={"max_retries": 0})

    def _received(self, data: obstore.Bytes) -> memoryview:
        with self._lock:
            self.traffic.received_bytes += len(data)
        return memoryview(data)

    def _request(self, attempt: Callable[[ObjectStore], T], quick: bool = False, sent_bytes: int = 0) -> T:
        # A patient request counts from its first failure, which may come late in a long upload.
        deadline = time.monotonic() + _QUICK_RETRY_SECONDS if quick else math.inf
        pause = _FIRST_PAUSE_SECONDS
        while not self.closed.is_set():
            with self._lock:
                self.traffic.requests += 1
                self.traffic.sent_bytes += sent_bytes
            store = None
            try:
                store = self._store(quick, sent_bytes > _SMALL_PUT_BYTES)
                answer = attempt(store)
            except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
                raise Forbidden(f"the remote {self.url} refused a request: {_first_line(error)}") from None
            except (exceptions.BaseError, OSError, ValueError) as error:
                cause = f"the remote {self.url} failed: {_first_line(error)}"
                # Without a store, the settings are wrong.
                if store is None or self._is_local or _LASTING.search(str(error)):
                    raise Unavailable(cause) from None
            else:
                self._down_from = math.inf
                return answer
            now = time.monotonic()
            deadline = min(deadline, now + self._retry_seconds)
            if now >= deadline:
                if not quick:
                    self._down_from = now
                    self.suspend(cause)
                raise Unavailable(cause)
            # Jitter keeps the machines of a fleet from coming back together.
            self.closed.wait(min(pause * random.uniform(0.5, 1), deadline - now))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise Unavailable(STOPPING)


def _unless_absent(attempt: Callable[[ObjectStore], T]) -> Callable[[ObjectStore], T | None]:
    def guarded(store: ObjectStore) -> T | None:
        with suppress(FileNotFoundError):
            return attempt(store)
        return None

    return guarded


def _first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:400]
