"""Processes and ports, for `AsyncClient`."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Self

from trajcache.client.ports import Forward
from trajcache.client.processes import Process
from trajcache.client.results import Result
from trajcache.client.threads import Awaited, awaitable, clean_up, in_thread
from trajcache.history import Ending

P = ParamSpec("P")


class AsyncProcess(Awaited[Process]):
    """`Process`, with each method awaited. Cancelling a read or a wait leaves the process running."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.sync.close()

    @property
    def step(self) -> Result:
        return self.sync.step

    @property
    def exit_code(self) -> int | None:
        return self.sync.exit_code

    @property
    def ending(self) -> Ending | None:
        return self.sync.ending

    write = awaitable(Process.write)
    drain = awaitable(Process.drain)
    end_input = awaitable(Process.end_input)
    read = awaitable(Process.read)
    read_until = awaitable(Process.read_until)
    resize = awaitable(Process.resize)
    signal = awaitable(Process.signal)
    wait = awaitable(Process.wait)
    close = awaitable(Process.close)


def forwarding(
    method: Callable[Concatenate[Any, P], Forward],
) -> Callable[Concatenate[Any, P], AbstractAsyncContextManager[tuple[str, int]]]:
    @asynccontextmanager
    @functools.wraps(method)
    async def forward(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[tuple[str, int]]:
        opened = await in_thread(lambda: method(self.sync, *args, **kwargs))
        try:
            yield opened.address
        finally:
            await clean_up(opened.close)

    return forward
