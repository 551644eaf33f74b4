"""What running work is using, and eviction must therefore leave alone."""

import threading
from collections import Counter
from collections.abc import Iterator, KeysView
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Holds(Generic[T]):
    def __init__(self) -> None:
        self._counts: Counter[T] = Counter()
        self._lock = threading.Lock()

    def hold(self, thing: T) -> None:
        with self._lock:
            self._counts[thing] += 1

    def let_go(self, thing: T) -> None:
        with self._lock:
            self._counts[thing] -= 1
            if not self._counts[thing]:
                del self._counts[thing]

    @contextmanager
    def holding(self, thing: T) -> Iterator[None]:
        self.hold(thing)
        try:
            yield
        finally:
            self.let_go(thing)

    def held(self) -> set[T]:
        with self._lock:
            return set(self._counts)

    @contextmanager
    def frozen(self) -> Iterator[KeysView[T]]:
        """What is held, while new holds wait. Take the ledger's lock before this, never inside."""
        with self._lock:
            yield self._counts.keys()
