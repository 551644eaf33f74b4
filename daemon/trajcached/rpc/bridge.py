"""From gRPC's threads to trio and back, with cancellation."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import grpc
import outcome
import trio

from trajcache.errors import Unavailable
from trajcached.base.waiting import drop_frames

T = TypeVar("T")
Emit = Callable[[Any], None]

STOPPING = "the daemon is stopping"


class Job(Generic[T]):
    """Iterate to get what the work emits. At the end that raises the work's error, or sets `result`."""

    result: T

    def __init__(self) -> None:
        self.queue: SimpleQueue[Any] = SimpleQueue()

    def __iter__(self) -> Iterator[Any]:
        while not isinstance(item := self.queue.get(), outcome.Outcome):
            yield item
        self.result = item.unwrap()


class Bridge:
    """Runs callers' work as trio tasks."""

    def __init__(self) -> None:
        self.token = trio.lowlevel.current_trio_token()
        self.is_draining = False
        self._scopes: set[trio.CancelScope] = set()
        self._idle = trio.Event()
        self._nursery: trio.Nursery

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    async def drain(self) -> None:
        """Refuse new work, and wait for what is running. Cancelling this leaves that running."""
        self.is_draining = True
        if self._scopes:
            await self._idle.wait()

    async def cancel(self) -> None:
        for scope in self._scopes:
            scope.cancel()
        await self.drain()

    def start(self, work: Callable[[Emit], Awaitable[T]], queue: SimpleQueue[Any]) -> trio.CancelScope:
        scope = trio.CancelScope()

        async def job() -> None:
            result: outcome.Outcome[T] = outcome.Error(Unavailable(STOPPING))
            try:
                with scope:
                    result = outcome.Value(await work(queue.put))
            except Exception as error:
                drop_frames(error)
                result = outcome.Error(error)
            finally:
                queue.put(result)
                self._scopes.discard(scope)
                if self.is_draining and not self._scopes:
                    self._idle.set()

        def spawn() -> None:
            if self.is_draining:
                queue.put(outcome.Error(Unavailable(STOPPING)))
            else:
                self._scopes.add(scope)
                self._nursery.start_soon(job)

        try:
            self.token.run_sync_soon(spawn)
        except trio.RunFinishedError:
            raise Unavailable(STOPPING) from None
        return scope


class Caller:
    """One RPC. When its client goes away, the work that it is waiting for is cancelled."""

    def __init__(self, bridge: Bridge, context: grpc.ServicerContext) -> None:
        self._bridge, self._context = bridge, context
        self._scope: trio.CancelScope | None = None
        self._is_watched = self._is_gone = False
        self._lock = threading.Lock()

    def follow(self, work: Callable[[Emit], Awaitable[T]]) -> Job[T]:
        job: Job[T] = Job()
        if not self._is_watched:
            self._is_watched = True
            if not self._context.add_callback(self._hang_up):
                self._is_gone = True
        with self._lock:
            if self._is_gone:
                raise Unavailable("the caller has gone")
            self._scope = self._bridge.start(work, job.queue)
        return job

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        job = self.follow(lambda _: work())
        next(iter(job), None)
        return job.result

    def _hang_up(self) -> None:
        with self._lock, contextlib.suppress(trio.RunFinishedError):
            self._is_gone = True
            if self._scope:
                self._bridge.token.run_sync_soon(self._scope.cancel)
