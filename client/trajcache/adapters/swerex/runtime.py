"""SWE-ReX's runtime, with no server in the sandbox."""

import asyncio
import errno
import io
import logging
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from swerex.exceptions import (
    CommandTimeoutError,
    NonZeroExitCodeError,
    SessionDoesNotExistError,
    SessionExistsError,
)
from swerex.runtime import abstract as rex

from trajcache.adapters.swerex.shell import Shell
from trajcache.adapters.swerex.steps import Steps, as_text
from trajcache.client.options import decoded
from trajcache.client.results import Result
from trajcache.client.threads import in_thread
from trajcache.errors import InvalidInput, NotFound, TrajCacheError
from trajcache.hashing import Domain

_SESSION = Domain("SWE-ReX session")
_CANNOT_START = (
    (errno.ENOENT, "command not found"),
    (errno.ENOENT, "No such file or directory"),
    (errno.EACCES, "Permission denied"),
)
_OF_EVERY_CONTAINER = ("HOME", "HOSTNAME")


class Runtime(rex.AbstractRuntime):
    """`rollout.point` is the target for its latest step."""

    def __init__(self, steps: Steps, logger: logging.Logger) -> None:
        self.logger, self.rollout, self._steps = logger, steps.rollout, steps
        self._shells: dict[str, Shell] = {}
        self._times_closed: Counter[str] = Counter()
        # SWE-agent uploads its tools all at once. In a fixed order, every rollout reaches the same states.
        self._writer = ThreadPoolExecutor(1, "trajcache uploads")
        self._is_closed = False

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        if self._is_closed:
            return rex.IsAliveResponse(is_alive=False, message="The runtime is closed.")
        try:
            async with asyncio.timeout(timeout):
                branch = (await in_thread(lambda: self.rollout.client.describe(self.rollout.branch))).branch
        except (TrajCacheError, TimeoutError) as error:
            return rex.IsAliveResponse(is_alive=False, message=str(error) or "The daemon did not answer.")
        if branch is None or branch.released:
            return rex.IsAliveResponse(is_alive=False, message="The branch has been released.")
        return rex.IsAliveResponse(is_alive=True)

    async def create_session(self, request: rex.CreateBashSessionRequest) -> rex.CreateBashSessionResponse:
        if request.session in self._shells:
            raise SessionExistsError(f"session {request.session} already exists")
        shell = self._shells[request.session] = Shell(self._steps, self._stored_name(request.session))
        try:
            return rex.CreateBashSessionResponse(output=await shell.open(request.startup_source))
        except BaseException:
            del self._shells[request.session]
            raise

    async def run_in_session(self, action: rex.BashAction | rex.BashInterruptAction) -> rex.BashObservation:
        shell = self._shell(action.session)
        if isinstance(action, rex.BashInterruptAction):
            return await shell.interrupt(action)
        seen = await shell.run(action)
        if action.check == "raise" and seen.exit_code:
            raise _failure(action, seen.exit_code, repr(seen.output))
        return seen

    async def close_session(self, request: rex.CloseBashSessionRequest) -> rex.CloseBashSessionResponse:
        self._shell(request.session).close()
        del self._shells[request.session]
        self._times_closed[request.session] += 1
        return rex.CloseBashSessionResponse()

    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        words = [command.command] if isinstance(command.command, str) else command.command
        argv = ["/bin/sh", "-c", *words] if command.shell else words
        env: dict[str, str | None] = {}
        if command.env is not None:
            # As for subprocess.run, these are all the variables. PATH stays, so that programs are found.
            inherited = {*map(decoded, self.rollout.base.env), *_OF_EVERY_CONTAINER} - {"PATH"}
            env = {**dict.fromkeys(inherited), **command.env}
        result = await self._steps.run(
            argv, env=env, cwd=command.cwd, timeout=command.timeout, merge_stderr=command.merge_output_streams
        )
        stdout, stderr = as_text(result.stdout), as_text(result.stderr)
        if result.ending == "timeout":
            raise CommandTimeoutError(f"the command did not end within {command.timeout} seconds")
        for number, cause in _CANNOT_START:
            if not result.ok and stdout + stderr == f"trajcache: {argv[0]}: {cause}\n":
                raise OSError(number, os.strerror(number), argv[0])
        if command.check and not result.ok:
            raise _failure(command, result.exit_code, f"{stdout!r} and {stderr!r}")
        return rex.CommandResponse(stdout=stdout, stderr=stderr, exit_code=result.exit_code)

    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        try:
            data = await in_thread(lambda: self.rollout.branch.read_file(request.path))
        except NotFound:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), request.path) from None
        except InvalidInput as error:
            raise OSError(str(error)) from None
        text = io.TextIOWrapper(io.BytesIO(data), request.encoding or "utf-8", request.errors)
        return rex.ReadFileResponse(content=text.read())

    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        branch, owner = self.rollout.branch, self._steps.owner
        await self._write(lambda: branch.write_file(request.path, request.content, owner=owner))
        return rex.WriteFileResponse()

    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        branch, owner = self.rollout.branch, self._steps.owner
        await self._write(lambda: branch.put(request.source_path, request.target_path, owner=owner))
        return rex.UploadResponse()

    async def close(self) -> rex.CloseResponse:
        """Releases the branch. Its steps stay forkable."""
        if not self._is_closed:
            self._is_closed = True
            while self._shells:
                self._shells.popitem()[1].close()
            self._writer.shutdown(wait=False)
            await in_thread(self.rollout.close)
        return rex.CloseResponse()

    async def _write(self, put: Callable[[], Result]) -> None:
        owner = self._steps.owner
        try:
            self.rollout.reached(await asyncio.wrap_future(self._writer.submit(put)), owner)
        except InvalidInput as error:
            raise OSError(str(error)) from None

    def _shell(self, name: str) -> Shell:
        if name not in self._shells:
            raise SessionDoesNotExistError(f"session {name!r} does not exist")
        return self._shells[name]

    def _stored_name(self, name: str) -> str:
        """SWE-ReX allows any name, and one that was closed starts afresh."""
        if not self._times_closed[name] and name.isascii() and name.isalnum() and len(name) <= 64:
            return name
        return f"rex-{_SESSION.of(name, self._times_closed[name]).hex()[:16]}"


def _failure(request: rex.BashAction | rex.Command, exit_code: int, output: str) -> NonZeroExitCodeError:
    message = f"Command {request.command!r} failed with exit code {exit_code}. It printed {output}"
    return NonZeroExitCodeError(f"{request.error_msg}: {message}" if request.error_msg else message)
