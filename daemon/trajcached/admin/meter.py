"""How long the calls take, and which are under way."""

from bisect import bisect_left
from collections import defaultdict
from time import perf_counter

import trio

# Upper ends, from 25 microseconds to 5,000 seconds. One more bucket takes the rest.
BUCKET_SECONDS = tuple(float(f"{digits}e{power}") for power in range(-5, 4) for digits in (1, 2.5, 5))[1:]


class Histogram:
    """Written without a lock: under the GIL, threads do not switch inside these additions."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


class Meter:
    """`call` is any object that stands for one call while it lasts."""

    def __init__(self) -> None:
        self.latencies: defaultdict[str, Histogram] = defaultdict(Histogram)
        self._under_way: dict[object, float] = {}

    def begin(self, call: object) -> None:
        self._under_way[call] = perf_counter()

    def end(self, call: object, operation: str) -> None:
        self.latencies[operation].add(perf_counter() - self._under_way.pop(call))

    async def present_calls_ended(self) -> None:
        present = self._under_way.copy().items()
        while not present.isdisjoint(self._under_way.copy().items()):
            await trio.sleep(0.01)
