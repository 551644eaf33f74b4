"""What the engine asks of a remote. This class is the answer when there is none; `fleet` has the real one."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from trajcache.names import ProvenanceName


class Remote:
    """The `find` methods block, never fail, and say whether they added anything to the local tables."""

    is_set = False

    def find_step(self, key: bytes) -> bool:
        return False

    def find_name(self, name: ProvenanceName) -> bool:
        return False

    def find_target(self, target: str) -> bool:
        return False

    @asynccontextmanager
    async def leasing(self, name: ProvenanceName, reusable: bool = True) -> AsyncIterator[None]:
        """Held while a recipe is realized, so that other machines wait for this one's result."""
        yield
