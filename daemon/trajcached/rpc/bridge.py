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
from trajcached.base import eager
from trajcached.base.stop import Stop
from trajcached.base.waiting import drop_frames

T = TypeVar("T")
Emit = Callable[[Any], None]

STOPPING = "the daemon is stopping"


class Job(Generic[T]):
    """Iterate to get what the work emits. At the end that raises the work's error, or sets `result`."""

    result: T

    def __init__(self) -> None:
        self.queue: SimpleQueue[Any] = SimpleQueue()
        self.scope, self.stop = trio.CancelScope(), Stop()

    def __iter__(self) -> Iterator[Any]:
        while not isinstance(item := self.queue.get(), outcome.Outcome):
            yield item
        self.result = item.unwrap()

    def wait(self) -> T:
        """For work that emits nothing."""
        result: T = self.queue.get().unwrap()
        return result

    def cancel(self) -> None:
        """In trio's thread."""
        self.scope.cancel()
        self.stop.request()


class Bridge:
    """Runs callers' work as tasks, which last until they end or `cancel` is called."""

    def __init__(self) -> None:
        self.token = trio.lowlevel.current_trio_token()
        self.is_draining = False
        self._jobs: set[Job[Any]] = set()
        self._idle = trio.Event()
        eager.allow()

    async def drain(self) -> None:
        """Refuse new work, and wait for what is running. Cancelling this leaves that running."""
        self.is_draining = True
        if self._jobs:
            await self._idle.wait()

    async def cancel(self) -> None:
        for job in self._jobs:
            job.cancel()
        await self.drain()

    def start(self, job: Job[T], work: Callable[[Emit], Awaitable[T]]) -> None:
        self._spawn(job, lambda: self._admitted(job, lambda: work(job.queue.put)))

    def start_eagerly(self, job: Job[T], work: Callable[[], Awaitable[T]]) -> None:
        """Blocks until the work has ended or has entered trio."""
        task = self._admitted(job, work)
        if result := eager.run(task, job.stop):
            _answer(job, result)
        else:
            self._spawn(job, lambda: eager.resume(task))

    async def _admitted(self, job: Job[T], work: Callable[[], Awaitable[T]]) -> T:
        if self.is_draining:
            raise Unavailable(STOPPING)
        self._jobs.add(job)
        try:
            await eager.enter_trio_if_any_wait()
            return await work()
        finally:
            self._jobs.discard(job)
            if self.is_draining and not self._jobs:
                self.token.run_sync_soon(self._idle.set)

    def _spawn(self, job: Job[T], work: Callable[[], Awaitable[T]]) -> None:
        async def task() -> None:
            result: outcome.Outcome[T] = outcome.Error(Unavailable(STOPPING))
            try:
                with job.scope:
                    result = outcome.Value(await work())
            except Exception as error:
                result = outcome.Error(error)
            finally:
                _answer(job, result)

        def spawn() -> None:
            if self.is_draining and job not in self._jobs:  # trio may be past starting tasks
                _answer(job, outcome.Error(Unavailable(STOPPING)))
            else:
                trio.lowlevel.spawn_system_task(task)

        try:
            self.token.run_sync_soon(spawn)
        except trio.RunFinishedError:
            raise Unavailable(STOPPING) from None


def _answer(job: Job[T], result: outcome.Outcome[T]) -> None:
    if isinstance(result, outcome.Error):
        drop_frames(result.error)
    job.queue.put(result)


class Caller:
    """One RPC. When its client goes away, the work that it is waiting for is cancelled."""

    def __init__(self, bridge: Bridge, context: grpc.ServicerContext) -> None:
        self._bridge, self._context = bridge, context
        self._job: Job[Any] | None = None
        self._is_watched = self._is_gone = False
        self._lock = threading.Lock()

    def follow(self, work: Callable[[Emit], Awaitable[T]]) -> Job[T]:
        job: Job[T] = self._new_job()
        self._bridge.start(job, work)
        return job

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        return self.follow(lambda _: work()).wait()

    def run_eagerly(self, work: Callable[[], Awaitable[T]]) -> T:
        """Like `wait`, for work that keeps to the rule of `eager`."""
        job: Job[T] = self._new_job()
        self._bridge.start_eagerly(job, work)
        return job.wait()

    def _new_job(self) -> Job[Any]:
        if not self._is_watched:
            self._is_watched = True
            if not self._context.add_callback(self._hang_up):
                self._is_gone = True
        with self._lock:
            if self._is_gone:
                raise Unavailable("the caller has gone")
            self._job = Job()
            return self._job

    def _hang_up(self) -> None:
        with self._lock, contextlib.suppress(trio.RunFinishedError):
            self._is_gone = True
            if self._job:
                self._bridge.token.run_sync_soon(self._job.cancel)
