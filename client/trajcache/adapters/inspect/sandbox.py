"""The sandbox provider. One sample in one epoch is one branch."""

import errno
import os
import posixpath
import re
from typing import Any

from inspect_ai._sentinel._scope import current_origin, solving
from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    current_span_id,
    sandboxenv,
)
from pydantic import BaseModel

from trajcache.adapters.entrypoint import start_entrypoint
from trajcache.adapters.inspect.config import CONFIG_FILES, Config, config_of
from trajcache.adapters.inspect.recording import SOURCE, current_sample
from trajcache.adapters.rollout import Phase, Rollout, as_text
from trajcache.client.options import encoded
from trajcache.client.results import Result
from trajcache.client.threads import in_thread
from trajcache.errors import InvalidInput, Unavailable

STATE_KEY = "trajcache_state"

# Files are read and written by a process of the user, so that the kernel checks the permissions.
_SHELL = ["/bin/sh", "-c"]
_TOOLS = "PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C; export LC_ALL; "
_READ = _TOOLS + 'exec head -c "$2" -- "$1"'
_WRITE = _TOOLS + '[ -d "$2" ] || mkdir -p -- "$2" || exit; exec tee $3 -- "$1" >/dev/null'
_PIECE_BYTES = 32 << 20
_DOCKER_POLLING_SECONDS = 0.2
_FILE_ERRORS = (
    errno.ENOENT,
    errno.EACCES,
    errno.EPERM,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.EROFS,
    errno.EEXIST,
)
# Inspect gives a sample's set-up script a random name, with which no two samples would ever share a state.
_SETUP_SCRIPT = re.compile("/tmp/[2-9A-HJ-NP-Za-km-z]{22}")
_STEADY_NAME = "/tmp/inspect-setup"


@sandboxenv(name="trajcache")
class TrajCacheSandbox(SandboxEnvironment):
    def __init__(self, rollout: Rollout, config: Config) -> None:
        super().__init__()
        self.rollout, self.config = rollout, config
        self._init_span = current_span_id()
        self._script: str | None = None
        self._noted_state = ""

    @classmethod
    def config_files(cls) -> list[str]:
        return CONFIG_FILES

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return Config(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        config_of(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, Any]
    ) -> dict[str, SandboxEnvironment]:
        chosen = config_of(config)
        if state := metadata.get(STATE_KEY):
            chosen = chosen.model_copy(update={"state": state})
        sample = current_sample.get()
        # A sample that goes on from a log has an id of its own, and inherits its task.
        continues = bool(state) and "@" in str(state)
        job, task = (sample.job, "" if continues else sample.task) if sample else ("", "")
        rollout = await in_thread(
            lambda: Rollout(
                chosen,
                build=chosen.build(),
                folder=chosen.cwd,
                default_empty=True,
                platform=chosen.platform,
                job=job,
                task=task,
            )
        )
        try:
            options = chosen.confines() | {"cwd": chosen.cwd, "env": chosen.env, "user": chosen.user}
            await start_entrypoint(rollout, chosen.command, chosen.entrypoint, **options)
        except Exception:
            # Inspect cleans up only the sandboxes that it has been given.
            await in_thread(rollout.close)
            raise
        if sample:
            sample.begin(rollout)
        transcript().info({"point": rollout.point}, source=SOURCE)
        return {"default": cls(rollout, chosen)}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: BaseModel | str | None, environments: dict[str, Any], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await in_thread(environment.rollout.close)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        # Only Inspect's own plumbing, such as the polling of a sandbox service, turns `concurrency` off.
        argv = [self._steady(word) for word in cmd]
        result = await self._step(argv, input, cwd, env, user, timeout, is_plumbing=not concurrency)
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout, stderr = as_text(result.stdout[-most:]), as_text(result.stderr[-most:])
        if result.ending == "timeout":
            raise SandboxTimeoutError(
                f"Command timed out after {timeout} seconds", stdout + stderr, reason="command"
            )
        if result.ending == "output" or max(len(result.stdout), len(result.stderr)) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if result.exit_code == 126 and stderr == f"trajcache: {cmd[0]}: Permission denied\n":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.ok, result.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        data = encoded(contents)
        if self._phase() == "setup" and data.lstrip().startswith(b"#!") and _SETUP_SCRIPT.fullmatch(file):
            self._script = file
        path = self._steady(file)
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            argv = [
                *_SHELL,
                _WRITE,
                "write_file",
                path,
                posixpath.dirname(path) or ".",
                "-a" if start else "",
            ]
            _check(file, await self._step(argv, data[start : start + _PIECE_BYTES], user=user))

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        path = "./-" if file == "-" else file
        result = await self._step([*_SHELL, _READ, "read_file", path, str(most + 1)], user=user)
        _check(file, result)
        if len(result.stdout) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return result.stdout.decode() if text else result.stdout

    def default_polling_interval(self) -> float:
        return _DOCKER_POLLING_SECONDS

    def _steady(self, word: str) -> str:
        return _STEADY_NAME if word == self._script else word

    def _phase(self) -> Phase:
        """Scorers, also those that a solver calls with `score()`, run under an origin of their own."""
        if solving():
            return "agent" if current_origin() in ("agent", "tool") else "checking"
        starting = self._init_span is not None and current_span_id() == self._init_span
        return "setup" if starting and current_origin() == "setup" else "checking"

    async def _step(
        self,
        argv: list[str],
        stdin: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        is_plumbing: bool = False,
    ) -> Result:
        config, phase = self.config, self._phase()
        options = config.confines() | {
            "stdin": stdin,
            "cwd": posixpath.join(config.cwd, cwd) if cwd else config.cwd,
            "env": config.env | (env or {}),
            "user": user or config.user,
            "timeout": timeout or None,
        }
        try:
            result = await self.rollout.step(phase, argv, **options)
        except Unavailable as error:
            raise SandboxUnavailableError(str(error)) from None
        except InvalidInput as error:
            if re.search("there is no user|as another user", str(error)):
                raise SandboxUserUnsupportedError(str(error)) from None
            if "NUL" in str(error):
                # In these words, Inspect tells the model that its tool call was malformed.
                raise ValueError("embedded null byte") from None
            raise
        if not (is_plumbing and result.state == self._noted_state):
            self._noted_state = result.state
            transcript().info(self.rollout.note(result) | {"phase": phase}, source=SOURCE)
        return result


def _check(file: str, result: Result) -> None:
    if not result.ok:
        complaint = as_text(result.stderr).strip()
        for number in _FILE_ERRORS:
            if complaint.endswith(os.strerror(number)):
                # Inspect shows the model a refused write only if it is a PermissionError.
                kind = PermissionError if number == errno.EROFS else OSError
                raise kind(number, os.strerror(number), file)
        raise OSError(f"{file}: {complaint}")
