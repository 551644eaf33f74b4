"""How blocking work hears that its caller has been cancelled."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Abandoned(Exception):
    """Raised in a worker thread whose caller has gone."""


class Stop:
    """Carries a cancellation into a worker thread."""

    def __init__(self) -> None:
        self.requested = False
        self._interrupt: Callable[[], None] | None = None
        self._lock = threading.Lock()

    def request(self) -> None:
        with self._lock:
            self.requested = True
            if self._interrupt:
                self._interrupt()

    def check(self) -> None:
        if self.requested:
            raise Abandoned

    @contextmanager
    def calling(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """A request calls `interrupt`, at once if it has already been made."""
        with self._lock:
            self._interrupt = interrupt
            if self.requested:
                interrupt()
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None
