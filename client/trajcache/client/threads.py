"""Blocking calls, awaited in worker threads from asyncio or trio."""

import asyncio
import contextvars
import functools
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from trajcache.connection import CancelScope, current_scope

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")

workers = ThreadPoolExecutor(65_536, "trajcache")


async def in_thread(function: Callable[[], T], scope: CancelScope | None = None) -> T:
    """Run blocking code that uses a `Client`. Cancelling the task cancels its calls, and does not wait for it."""
    scope = scope or CancelScope()
    context = contextvars.copy_context()
    context.run(current_scope.set, scope)
    future = workers.submit(context.run, function)
    try:
        await completion(future)
    except BaseException:
        scope.cancel()
        raise
    return future.result()


def _running_trio() -> Any:
    """The module, inside one of its tasks. The client does not depend on it."""
    trio = sys.modules.get("trio")
    return trio if trio and trio.lowlevel.in_trio_task() else None


async def completion(future: "Future[Any]") -> None:
    schedule: Callable[[Callable[[], None]], object]
    if trio := _running_trio():
        done, schedule = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
    else:
        done, schedule = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe

    def wake(_: object) -> None:
        # The loop may have ended since the call was cancelled.
        with suppress(RuntimeError):
            schedule(done.set)

    future.add_done_callback(wake)
    await done.wait()


class Awaited(Generic[T]):
    """The base of a class whose methods are made by `awaitable`."""

    def __init__(self, sync: T) -> None:
        self.sync = sync


def awaitable(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The same method for an object that keeps the blocking one in `sync`."""

    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(lambda: method(self.sync, *args, **kwargs))

    return call


def awaitable_as(
    wrap: Callable[[T], W], method: Callable[Concatenate[Any, P], T]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, W]]:
    """For a method that returns a blocking handle, which `wrap` makes an awaited one."""

    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> W:
        return wrap(await in_thread(lambda: method(self.sync, *args, **kwargs)))

    return call


def iterable(
    method: Callable[Concatenate[Any, P], Iterator[T]],
) -> Callable[Concatenate[Any, P], AsyncIterator[T]]:
    @functools.wraps(method)
    async def iterate(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items, scope = method(self.sync, *args, **kwargs), CancelScope()
        try:
            while (item := await in_thread(lambda: next(items, None), scope)) is not None:
                yield item
        finally:
            scope.cancel()

    return iterate


async def clean_up(function: Callable[[], object]) -> None:
    """Runs to its end even in a task that is cancelled."""
    future = workers.submit(function)
    with trio.CancelScope(shield=True) if (trio := _running_trio()) else nullcontext():
        await completion(future)
    future.result()
