"""SWE-agent's command line, with `trajcache` among its deployment types."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from swerex.deployment import config

from trajcache.adapters.swerex import Config, Deployment


def _as_set_up(method: Callable[..., None], environment_of: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(method)
    def marked(*arguments: Any, **options: Any) -> None:
        deployment = environment_of(*arguments, **options).deployment
        with deployment.phase("setup") if isinstance(deployment, Deployment) else nullcontext():
            method(*arguments, **options)

    return marked


def main() -> None:
    # SWE-ReX has no registry of deployments, and SWE-agent's models take this union when they are imported.
    config.DeploymentConfig |= Config
    try:
        from sweagent.environment.swe_env import SWEEnv
        from sweagent.run import run
        from sweagent.tools.tools import ToolHandler
    except ModuleNotFoundError as error:
        raise SystemExit(f"this command needs SWE-agent, installed beside TrajCache: {error}") from None
    SWEEnv.start = _as_set_up(SWEEnv.start, lambda env: env)
    ToolHandler.install = _as_set_up(ToolHandler.install, lambda _, env: env)
    run.main()


if __name__ == "__main__":
    main()
