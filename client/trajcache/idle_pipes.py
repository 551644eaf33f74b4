"""Open streams that wait for a client's next call."""

import threading
import time
from collections import deque
from contextlib import suppress

from trajcache.call import Call

# Each open pipe holds one of the daemon's threads, so those beyond this many are closed once a burst is over.
# Closing them sooner would not do: a busy grpcio server accepts only one new stream for each round of its others.
_LASTING = 16
_SPARE_SECONDS = 10.0


class IdlePipes:
    """Threads may share one. A pipe closes when it is dropped."""

    def __init__(self) -> None:
        self._pipes: deque[tuple[Call, float]] = deque()
        self._trimming = threading.Lock()

    def __len__(self) -> int:
        return len(self._pipes)

    def take(self) -> Call | None:
        try:
            while not (pipe := self._pipes.pop()[0]).is_open():
                pass
        except IndexError:
            return None
        return pipe

    def put(self, pipe: Call) -> None:
        self._pipes.append((pipe, time.monotonic()))
        if len(self._pipes) > _LASTING and self._trimming.acquire(blocking=False):
            threading.Thread(target=self._trim, name="trajcache idle pipes", daemon=True).start()

    def clear(self) -> None:
        self._pipes.clear()

    def _trim(self) -> None:
        while len(self._pipes) > _LASTING:
            time.sleep(_SPARE_SECONDS)
            with suppress(IndexError):
                while len(self._pipes) > _LASTING and self._pipes[0][1] < time.monotonic() - _SPARE_SECONDS:
                    self._pipes.popleft()
        self._trimming.release()
