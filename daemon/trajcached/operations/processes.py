"""What callers do beside a branch's steps: run a process that they talk to, and reach a port."""

import socket

from msgspec.structs import replace

from trajcache.errors import InvalidInput, Refused
from trajcached.base.waiting import in_thread
from trajcached.cache.calls import Call
from trajcached.cache.reuse import Judgement
from trajcached.execution.containers import Containers
from trajcached.execution.engine import Engine
from trajcached.execution.live_processes import LiveProcesses
from trajcached.operations.rollouts import Rollouts, Taken
from trajcached.operations.targets import Target

_STARTED = Judgement("live", "it was started to run beside the steps")
_LAST_PORT = 65535


class Processes:
    def __init__(
        self, rollouts: Rollouts, engine: Engine, live: LiveProcesses, containers: Containers
    ) -> None:
        self._rollouts, self._engine, self._live, self._containers = (
            rollouts,
            engine,
            live,
            containers,
        )

    async def start(self, target: Target, call: Call) -> Taken:
        """Take the step that starts the command. `call.on_start` gets the process, even if the step then fails."""
        _require_branch(target, "start a process")
        limits = call.action.limits
        if replace(limits, output_bytes=None, written_bytes=None) != limits:
            raise InvalidInput("a started process takes no cap on its output or on the bytes that it writes")
        if call.action.session:
            raise InvalidInput("a started process cannot run in a session; give it a cwd and variables")
        async with self._rollouts.sharing(target) as rollout:
            await self._engine.review(rollout)
            return await self._engine.execute(rollout, call, _STARTED), rollout.branch

    async def connect(self, target: Target, port: int) -> socket.socket:
        """The caller closes the connection."""
        _require_branch(target, "reach a port")
        if not 0 < port <= _LAST_PORT:
            raise InvalidInput(f"{port} is not a port")
        async with self._rollouts.sharing(target) as rollout:
            await in_thread(lambda _: self._live.wake(rollout))
            container, branch = self._containers.busy(rollout.key), rollout.branch.record.id
        if container is None:
            raise Refused(f"branch {branch} has no running processes, so nothing listens on its port {port}")
        try:
            return await in_thread(lambda _: container.connect(port))
        except ConnectionRefusedError:
            raise Refused(f"nothing listens on port {port} of branch {branch}") from None


def _require_branch(target: Target, purpose: str) -> None:
    if target.branch is None:
        raise InvalidInput(
            f"it takes a branch that is not released to {purpose}; make one with `trajctl branch`"
        )
