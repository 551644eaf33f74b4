"""How the tasks that want one rollout take turns, or do not."""

from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import trio

from trajcached.base.waiting import FairLimiter


class Callers:
    """Steps share a rollout, as `docker exec`s share a container. Only trio's thread may use this."""

    def __init__(self) -> None:
        self._sharing = 0
        self._is_taken = False
        self._waiting = trio.lowlevel.ParkingLot()
        self._lone_wait: trio.CancelScope | None = None
        self._place = AsyncExitStack()
        self._place_users = 0
        self._is_queued = False

    @property
    def overlap(self) -> bool:
        return self._sharing > 1

    @asynccontextmanager
    async def sharing(self) -> AsyncIterator[None]:
        """Does not queue behind one who waits to be `alone`: a running step may be waiting for this one."""
        while self._is_taken:
            await self._waiting.park()
        self._sharing += 1
        if self._lone_wait:
            self._lone_wait.cancel()
        try:
            yield
        finally:
            self._sharing -= 1
            self._waiting.unpark_all()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        while self._is_taken or self._sharing:
            await self._waiting.park()
        self._is_taken = True
        try:
            yield
        finally:
            self._is_taken = False
            self._waiting.unpark_all()

    @contextmanager
    def until_overlap(self) -> Iterator[None]:
        """Ends a wait for someone else's result when another step arrives, which may need this one to run."""
        try:
            with trio.CancelScope() as self._lone_wait:
                yield
        finally:
            self._lone_wait = None

    @asynccontextmanager
    async def running(self, limiter: FairLimiter, group: Hashable) -> AsyncIterator[None]:
        """Overlapping steps take one place between them, so that none waits for one that waits for it."""
        while self._is_queued:
            await self._waiting.park()
        if not self._place_users:
            self._is_queued = True
            try:
                await self._place.enter_async_context(limiter.taking(group))
            finally:
                self._is_queued = False
                self._waiting.unpark_all()
        self._place_users += 1
        try:
            yield
        finally:
            self._place_users -= 1
            if not self._place_users:
                await self._place.aclose()
