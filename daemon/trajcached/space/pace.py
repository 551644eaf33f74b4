"""Long work in a worker thread, which must give way to callers and stop when it is told to."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from trajcached.base.stop import Stop

T = TypeVar("T")

_BURST_SECONDS = 0.005
_REST_SECONDS = 0.001


class Pace:
    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self._rest_at = 0.0
        self.on_rest: Callable[[], None] = lambda: None

    def __call__(self, items: Iterable[T]) -> Iterator[T]:
        """The items, with short rests between some. Never use it under the ledger's lock."""
        for item in items:
            if time.monotonic() > self._rest_at:
                self._stop.check()
                self.on_rest()
                time.sleep(_REST_SECONDS)
                self._rest_at = time.monotonic() + _BURST_SECONDS
            yield item
