"""How the tasks that want one rollout take turns, or do not."""

from collections.abc import AsyncIterator, Hashable
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from trajcached.base import eager
from trajcached.base.waiting import FairLimiter, Flight


class Callers:
    """Steps share a rollout, as `docker exec`s share a container. Only tasks may use this."""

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
            await self._wait()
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
            await self._wait()
        self._is_taken = True
        try:
            yield
        finally:
            self._is_taken = False
            self._waiting.unpark_all()

    async def wait_unless_overlap(self, flight: Flight) -> None:
        """Until something may have changed, such as that another step arrives, which may need this one to run."""
        if eager.is_eager():
            return await eager.enter_trio()
        try:
            with trio.CancelScope() as self._lone_wait:
                await flight.wait()
        finally:
            self._lone_wait = None

    @asynccontextmanager
    async def running(self, limiter: FairLimiter, group: Hashable) -> AsyncIterator[None]:
        """Overlapping steps take one place between them, so that none waits for one that waits for it."""
        while self._is_queued:
            await self._wait()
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

    async def _wait(self) -> None:
        """Until something may have changed."""
        if eager.is_eager():
            await eager.enter_trio()
        else:
            with eager.waiting():
                await self._waiting.park()
