"""What the engine asks of a remote. This class is the answer when there is none; `fleet` has the real one."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from trajcache.names import ProvenanceName
from trajcached.cache.derivations import Answer
from trajcached.cache.reuse import Judgement


class Remote:
    """The `find` methods block, never fail, and say whether they added anything to the local tables."""

    is_set = False

    def find_step(self, key: bytes) -> bool:
        return False

    def find_name(self, name: ProvenanceName) -> bool:
        return False

    def find_target(self, target: str) -> bool:
        return False

    def learned(self, key: bytes) -> None:
        """Hears, under the ledger's lock, that an execution has changed this step's evidence."""

    def judge_step(self, key: bytes, judge: Callable[[], Judgement]) -> Judgement:
        """Judge, and if more runs could make a hit, ask the remote for some and judge again."""
        judgement = judge()
        return judge() if judgement.runs_needed and self.find_step(key) else judgement

    def judge_name(self, name: ProvenanceName, judge: Callable[[], Answer]) -> Answer:
        answer = judge()
        return judge() if not answer.derivation and self.find_name(name) else answer

    @asynccontextmanager
    async def leasing(self, name: ProvenanceName, reusable: bool = True) -> AsyncIterator[None]:
        """Held while a recipe is realized, so that other machines wait for this one's result."""
        yield
