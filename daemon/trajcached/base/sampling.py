"""A random share of the hits, waiting to be audited."""

import random
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Generic, TypeVar

import trio

T = TypeVar("T")

_BACKLOG = 64


class Sample(Generic[T]):
    """Any thread may offer, and one task iterates. What is offered while the backlog is full is dropped."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._token = trio.lowlevel.current_trio_token()
        self._send, self._receive = trio.open_memory_channel[T](_BACKLOG)

    def __aiter__(self) -> AsyncIterator[T]:
        return self._receive

    def offer(self, hit: T, weight: float = 1) -> None:
        """`weight` multiplies the chance that this hit is taken."""
        if random.random() < self._rate * weight:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._keep, hit)

    def _keep(self, hit: T) -> None:
        with suppress(trio.WouldBlock):
            self._send.send_nowait(hit)
