"""A state, mounted, with the sandbox that runs on it."""

import posixpath
from collections.abc import Callable, Mapping

from trajcache.actions import Limits
from trajcached.base.waiting import Stop
from trajcached.cache.calls import Call
from trajcached.sandbox import Command, Finish, Sandbox, Sandboxes
from trajfs.mounts import Mount
from trajfs.state import RunConfig

# Without their first letter, which Go and Node write in lower case.
_FULL_DISK_COMPLAINTS = (b"o space left on device", b"isk quota exceeded")
_LONGEST_COMPLAINT = max(map(len, _FULL_DISK_COMPLAINTS))


class Container:
    """Lasts for one step, or for as long as that step's processes do. Every method blocks."""

    def __init__(self, mount: Mount, config: RunConfig, sandboxes: Sandboxes) -> None:
        self.mount = mount
        self._config = config
        self._sandboxes = sandboxes
        self._sandbox: Sandbox | None = None
        # By action digest. They are kept nowhere else, and a fork needs them to replay.
        self.secrets: dict[bytes, Mapping[str, bytes]] = {}

    def run(
        self,
        call: Call,
        limits: Limits,
        on_output: Callable[[int, bytes], None],
        stop: Stop,
        interruption: Stop,
    ) -> Finish:
        """Either `stop` or `interruption` ends the command. After `stop`, no one wants its result."""
        action, config = call.action, self._config
        secrets = {name.encode(): value for name, value in call.secrets.items()}
        command = Command(
            call.invocation.argv,
            {**dict(config.env), **action.env, **secrets, **call.invocation.env},
            posixpath.join(config.cwd, action.cwd) if action.cwd else config.cwd,
            action.user or config.user,
            call.invocation.stdin,
            action.network,
            action.merge_stderr,
            limits,
        )
        if secrets:
            self.secrets[call.digest] = call.secrets
        sandbox = self._sandbox = self._sandbox or self._sandboxes.open(self.mount.path, config.kind)
        while True:
            with stop.interrupting(sandbox.cancel), interruption.calling(sandbox.cancel):
                finish = sandbox.run(command, self._heeding(on_output), self.mount.written_bytes)
            stop.check()
            # A cancellation that came too late for the previous step stops this one before it starts.
            if finish.ending != "cancelled" or interruption.requested:
                return finish

    def _heeding(self, on_output: Callable[[int, bytes], None]) -> Callable[[int, bytes], None]:
        """A refused `fallocate`, a quota and a tmpfs that is full for a moment leave no trace but a complaint."""
        tails = {1: b"", 2: b""}

        def heed(stream: int, data: bytes) -> None:
            text = tails[stream] + data
            if any(complaint in text for complaint in _FULL_DISK_COMPLAINTS):
                self.mount.suspect_full_disk()
            tails[stream] = text[-_LONGEST_COMPLAINT:]
            on_output(stream, data)

        return heed

    def has_processes(self) -> bool:
        return self._sandbox is not None and self._sandbox.has_processes()

    def end_processes(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.close()

    def close(self) -> None:
        try:
            self.end_processes()
        finally:
            self.mount.close()
