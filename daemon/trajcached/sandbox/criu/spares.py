"""Runs of CRIU that are loaded ahead of need. Loading takes a fifth of a small dump or restore."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from trajcache.errors import TrajCacheError

_MOST_SPARES, _KEPT_SECONDS = 8, 30
# Loading at once would slow the very fork that the last run was for.
_PAUSE_SECONDS = 0.1


class Spare(Protocol):
    def is_fit(self) -> bool:
        """Whether it would do just what one that is loaded now would."""

    def close(self) -> None: ...


S = TypeVar("S", bound=Spare)


class Spares:
    """A key stands for all that a spare was loaded with. Any thread may call any method."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._orders: dict[Hashable, threading.Timer] = {}
        # Each with its deadline.
        self._loaded: dict[Hashable, tuple[Any, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._loaded)

    def order(self, key: Hashable, load: Callable[[], Spare]) -> None:
        """Past the limit nothing is loaded, since spares that push each other out serve no one."""

        def fill() -> None:
            # An error is left for the next one who loads, and needs the result.
            with self._lock, contextlib.suppress(TrajCacheError, OSError):
                if self._orders.pop(key, None):
                    self._loaded[key] = load(), time.monotonic() + _KEPT_SECONDS

        with self._lock:
            keys = self._orders.keys() | self._loaded.keys()
            if key not in keys and len(keys) < _MOST_SPARES:
                self._orders[key] = threading.Timer(_PAUSE_SECONDS, fill)
                self._orders[key].start()

    def take(self, key: Hashable, load: Callable[[], S]) -> S:
        """The spare, or else one that is loaded now. The caller closes it."""
        with self._lock:
            if order := self._orders.pop(key, None):
                order.cancel()
            spare: S | None = self._loaded.pop(key, (None, 0))[0]
        if spare and spare.is_fit():
            return spare
        if spare:
            spare.close()
        return load()

    def tidy(self) -> None:
        """Close those that are old or unfit."""
        with self._lock:
            for key, (spare, deadline) in list(self._loaded.items()):
                if deadline < time.monotonic() or not spare.is_fit():
                    self._loaded.pop(key)[0].close()

    def close(self) -> None:
        with self._lock:
            while self._orders:
                self._orders.popitem()[1].cancel()
            while self._loaded:
                self._loaded.popitem()[1][0].close()
