"""The ways in which the engine's tasks wait: for a thread, a key, a turn, or each other."""

import logging
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

import outcome
import trio

from trajcache.errors import LimitExceeded, TrajCacheError
from trajcached.base import eager
from trajcached.base.stop import Stop

T = TypeVar("T")

_log = logging.getLogger(__name__)
_HANDOVERS = 3
_RETRY_SECONDS = 5


def drop_frames(error: BaseException | None) -> None:
    """An error that changes threads ends up in a cycle, and would keep its frames' data until a full collection.

    That may be a whole memory image. Only an unexpected error needs its frames, for the log.
    """
    if isinstance(error, TrajCacheError):
        while error:
            error.__traceback__, error.__context__, error = None, None, error.__context__


async def in_thread(work: Callable[[Stop], T]) -> T:
    """Run blocking work. If the caller is cancelled, the work is told to stop and is waited for."""
    if eager.is_eager():
        return await eager.block(work)
    stop, done, token = Stop(), trio.Event(), trio.lowlevel.current_trio_token()
    results: list[outcome.Outcome[T]] = []

    def deliver(result: outcome.Outcome[T]) -> None:
        if isinstance(result, outcome.Error):
            drop_frames(result.error)
        results.append(result)
        token.run_sync_soon(done.set)

    trio.lowlevel.start_thread_soon(lambda: work(stop), deliver)
    try:
        await done.wait()
    except trio.Cancelled:
        stop.request()
        with trio.CancelScope(shield=True):
            await done.wait()
        raise
    return results.pop().unwrap()


async def repeat(what: str, pause_seconds: float, work: Callable[[], Awaitable[object]]) -> None:
    """Do a chore until cancelled. An error would end the daemon, so it is logged, and the pause is longer."""
    while True:
        try:
            await work()
        except Exception as error:
            is_expected = isinstance(error, TrajCacheError | OSError)
            _log.error("%s failed: %s", what, error, exc_info=not is_expected)
            await trio.sleep(_RETRY_SECONDS)
        await trio.sleep(pause_seconds)


class KeyedLocks:
    """One first-come lock per key. `busy` may be read from any thread."""

    def __init__(self) -> None:
        self.busy: dict[Hashable, trio.Lock] = {}

    @asynccontextmanager
    async def holding(self, key: Hashable) -> AsyncIterator[None]:
        await eager.enter_trio()
        lock = self.busy.setdefault(key, trio.Lock())
        try:
            lock.acquire_nowait()
        except trio.WouldBlock:
            await lock.acquire()
        try:
            yield
        finally:
            lock.release()
            if not lock.locked():
                del self.busy[key]


class FairLimiter:
    """Caps how many run at once. Waiting groups are served in rotation, so a wide fork cannot starve the rest."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.running = 0
        self._queues: OrderedDict[Hashable, deque[trio.Event]] = OrderedDict()

    @property
    def queued(self) -> int:
        return sum(map(len, list(self._queues.values())))

    @asynccontextmanager
    async def taking(self, group: Hashable) -> AsyncIterator[None]:
        if self.running >= self.capacity:
            await eager.enter_trio()
        if self.running < self.capacity:
            self.running += 1
        else:
            await self._wait(group)
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, group: Hashable) -> None:
        turn = trio.Event()
        self._queues.setdefault(group, deque()).append(turn)
        try:
            with eager.waiting():
                await turn.wait()
        except trio.Cancelled:
            if turn.is_set():
                self._pass_on()
            else:
                self._queues[group].remove(turn)
                if not self._queues[group]:
                    del self._queues[group]
            raise

    def resize(self, capacity: int) -> None:
        """Those that are running go on."""
        self.capacity = capacity
        while self._queues and self.running < capacity:
            self.running += 1
            group, queue = self._queues.popitem(last=False)
            queue.popleft().set()
            if queue:
                self._queues[group] = queue

    def _pass_on(self) -> None:
        self.running -= 1
        self.resize(self.capacity)


class Admission:
    """Whether work that stores something may start. While `refusal` is set, it says why not."""

    def __init__(self) -> None:
        self.refusal = ""

    def check(self) -> None:
        if refusal := self.refusal:
            raise LimitExceeded(refusal)


class Flight:
    """The callers who want one piece of work. As many lead as runs are needed, and the rest wait."""

    def __init__(self) -> None:
        self.callers = 0
        self._leaders = 0
        self._failures = 0
        self._landed = trio.Event()

    def has_room(self, runs_needed: int) -> bool:
        # Work that keeps failing would otherwise be done by every caller, one after another.
        return not runs_needed or self._leaders < runs_needed or self._failures >= _HANDOVERS

    async def wait(self) -> None:
        with eager.waiting():
            await self._landed.wait()

    def failed(self, *, for_good: bool = False) -> None:
        self._failures += _HANDOVERS if for_good else 1

    @contextmanager
    def leading(self) -> Iterator[None]:
        """However the leader leaves, the waiters look again, and one of them takes over if need be."""
        self._leaders += 1
        try:
            yield
        except Exception:
            self.failed()
            raise
        finally:
            self._leaders -= 1
            self._landed.set()
            self._landed = trio.Event()


class Flights:
    def __init__(self) -> None:
        self._flights: dict[Hashable, Flight] = {}

    @property
    def callers(self) -> int:
        return sum(flight.callers for flight in list(self._flights.values()))

    @contextmanager
    def joining(self, key: Hashable) -> Iterator[Flight]:
        flight = self._flights.get(key) or self._flights.setdefault(key, Flight())
        flight.callers += 1
        try:
            yield flight
        finally:
            flight.callers -= 1
            if not flight.callers:
                del self._flights[key]
