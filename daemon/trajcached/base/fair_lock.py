"""A lock that threads get in the order in which they asked."""

import threading
from collections import deque


class FairLock:
    """With `threading.Lock`, a newcomer can pass those who wait, so in a crowd some wait twice as long as most."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        # The holder's turn comes first. Each of the others is released when its thread may go on.
        self._turns: deque[threading.Lock] = deque()

    def __enter__(self) -> None:
        turn = threading.Lock()
        with self._guard:
            if self._turns:
                turn.acquire()
            self._turns.append(turn)
        turn.acquire()

    def __exit__(self, *error: object) -> None:
        with self._guard:
            self._turns.popleft()
            if self._turns:
                self._turns[0].release()
