"""The few trio calls that pyfuse3 makes, on a loop that adds almost nothing to a request.

pyfuse3 swaps in asyncio at the same seam. One worker answers request after request without yielding;
another takes over only while a handler waits.
"""

import os
import select
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

Worker = Coroutine[Any, None, None]
Waiters = list[Worker]

lowlevel = sys.modules[__name__]

_LOOK_SECONDS = 80e-6
# On a shared CPU, one who yields waits out the other's turn, while a sleeper is woken at once.
_LOST_SECONDS, _CROWDED_SECONDS = 500e-6, 0.1

_poller = select.epoll()
_threads = ThreadPoolExecutor(256)
_callbacks: dict[int, Callable[[], None]] = {}
_ready: deque[Worker] = deque()
_idle: Waiters = []
_fuse_fds: set[int] = set()
_crowded_until = 0.0


def watch(fd: int, callback: Callable[[], None]) -> None:
    _callbacks[fd] = callback
    _poller.register(fd, select.EPOLLIN)


@types.coroutine
def wait_in(waiters: Waiters) -> Generator[Waiters, None, None]:
    yield waiters


def wake(waiters: Waiters) -> None:
    _ready.extend(waiters)


async def in_thread(work: Callable[[], None]) -> None:
    waiters: Waiters = []
    done = os.eventfd(0)

    def finish() -> None:
        _poller.unregister(done)
        del _callbacks[done]
        os.close(done)
        wake(waiters)

    watch(done, finish)
    outcome = _threads.submit(work)
    outcome.add_done_callback(lambda _: os.eventfd_write(done, 1))
    await wait_in(waiters)
    outcome.result()


def run(main: Worker) -> None:
    """Run pyfuse3's main loop until the filesystem is unmounted."""
    try:
        main.send(None)
    except StopIteration:
        return


def _next_events() -> list[tuple[int, int]]:
    """A busy program's next request comes sooner than a sleeping CPU wakes, so look for it briefly first."""
    global _crowded_until
    now = time.monotonic()
    deadline = now + _LOOK_SECONDS
    while _crowded_until < now < deadline:
        if events := _poller.poll(0, 8):
            return events
        os.sched_yield()
        if (now := time.monotonic()) > deadline + _LOST_SECONDS:
            _crowded_until = now + _CROWDED_SECONDS
    return _poller.poll(-1, 8)


@types.coroutine
def wait_readable(fd: int) -> Generator[Waiters, None, None]:
    if fd not in _fuse_fds:
        _fuse_fds.add(fd)
        # The kernel may take a request back between the poll and the read.
        os.set_blocking(fd, False)
        _poller.register(fd, select.EPOLLIN)
    while True:
        if _ready:
            yield _idle
        readable = False
        for ready_fd, _ in _next_events():
            if ready_fd == fd:
                readable = True
            else:
                _callbacks[ready_fd]()
        if readable:
            return


class Lock:
    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        pass


class ClosedResourceError(Exception):
    pass


class _Nursery:
    async def __aenter__(self) -> "_Nursery":
        return self

    def start_soon(self, function: Callable[..., Worker], *args: object, name: str) -> None:
        self._new_worker = partial(function, *args)

    async def __aexit__(self, *error: object) -> None:
        while True:
            worker = _ready.popleft() if _ready else _idle.pop() if _idle else self._new_worker()
            try:
                worker.send(None).append(worker)
            except BlockingIOError:
                continue
            except StopIteration:
                return


open_nursery = _Nursery


def current_task() -> object:
    return types.SimpleNamespace(name="worker")


def current_trio_token() -> None:
    return None
