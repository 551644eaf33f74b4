"""The steps of one deployment, each in the phase that is current."""

from collections.abc import Callable, Sequence
from typing import Unpack

from trajcache.adapters.rollout import OWNERS, Phase, Rollout
from trajcache.client.options import ActionOptions
from trajcache.client.results import Result
from trajcache.history import Owner


class Steps:
    def __init__(self, rollout: Rollout, network: bool, phase: Callable[[], Phase]) -> None:
        self.rollout, self.network, self._phase = rollout, network, phase

    @property
    def owner(self) -> Owner:
        return OWNERS[self._phase()]

    async def run(
        self,
        command: str | Sequence[str],
        owner: Owner | None = None,
        call_id: str = "",
        **options: Unpack[ActionOptions],
    ) -> Result:
        options["network"] = self.network
        return await self.rollout.step(self._phase(), command, owner, call_id, **options)


def as_text(output: bytes) -> str:
    """As SWE-ReX decodes it."""
    return output.decode(errors="backslashreplace")
