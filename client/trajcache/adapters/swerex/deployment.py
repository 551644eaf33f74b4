"""One deployment is one rollout."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from swerex.deployment.abstract import AbstractDeployment
from swerex.deployment.hooks.abstract import CombinedDeploymentHook, DeploymentHook
from swerex.exceptions import DeploymentNotStartedError, DeploymentStartupError
from swerex.runtime.abstract import IsAliveResponse
from swerex.utils.log import get_logger

from trajcache.adapters.rollout import Phase, Rollout, Start
from trajcache.adapters.swerex.runtime import Runtime
from trajcache.adapters.swerex.steps import Steps
from trajcache.client.threads import in_thread
from trajcache.errors import TrajCacheError


class Config(Start):
    type: Literal["trajcache"] = "trajcache"
    network: bool = True
    platform: str | None = None

    def get_deployment(self) -> "Deployment":
        return Deployment.from_config(self)


class Deployment(AbstractDeployment):
    """Takes the fields of `Config`."""

    def __init__(self, *, logger: logging.Logger | None = None, **options: Any) -> None:
        self._runtime: Runtime | None = None
        self.logger = logger or get_logger("rex-deploy")
        self._config = Config(**options)
        self._hooks = CombinedDeploymentHook()
        self._phase: Phase = "agent"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**config.model_dump())

    def add_hook(self, hook: DeploymentHook) -> None:
        self._hooks.add_hook(hook)

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            raise DeploymentNotStartedError
        return self._runtime

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Commands in the block are set-up, which runs once for all rollouts, or checks, which always run."""
        before, self._phase = self._phase, phase
        try:
            yield
        finally:
            self._phase = before

    async def is_alive(self, *, timeout: float | None = None) -> IsAliveResponse:
        if self._runtime is None:
            return IsAliveResponse(is_alive=False, message="The deployment is not running.")
        return await self._runtime.is_alive(timeout=timeout)

    async def start(self) -> None:
        await self.stop()
        self._hooks.on_custom_step("Forking a TrajCache branch")
        config = self._config
        try:
            rollout = await in_thread(lambda: Rollout(config, platform=config.platform))
        except TrajCacheError as error:
            raise DeploymentStartupError(str(error)) from error
        self.logger.info("Running on the TrajCache branch %s", rollout.branch)
        self._runtime = Runtime(Steps(rollout, config.network, lambda: self._phase), self.logger)

    async def stop(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime:
            await runtime.close()
