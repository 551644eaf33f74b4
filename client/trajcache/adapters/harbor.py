"""Harbor: `--env trajcache.adapters.harbor:Environment`. A task is set up once, and every trial is a fork."""

import posixpath
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import msgspec
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ResourceMode
from pydantic import Field

from trajcache.adapters.entrypoint import start_entrypoint
from trajcache.adapters.harbor_recording import TrialRecording
from trajcache.adapters.harbor_terminus import continue_conversation, with_recording_fit_for_checkpoints
from trajcache.adapters.rollout import OWNERS, Phase, Rollout, Start, as_text
from trajcache.client.host_files import replacing
from trajcache.client.options import ActionOptions
from trajcache.client.threads import in_thread
from trajcache.errors import InvalidInput, NotFound, Refused
from trajcache.history import Owner
from trajcache.images import Build, Builder
from trajcache.text.documents import convert, load

RECORD_NAME = "trajcache.json"

# Harbor does not tell an environment which phase it is in, but these two of its methods open a scope of
# variables around the agent. Anything outside them, or after a renaming, executes.
_PHASE_OF_CALLER: dict[tuple[str, str], Phase] = {
    ("harbor.trial.trial", "_setup_agent"): "setup",
    ("harbor.trial.trial", "_run_agent_phase"): "agent",
}
_VERIFIER_SESSION = re.compile("__verifier__|__[0-9a-f]{8}$")
_OPEN_TO_ALL = 'mkdir -p -- "$@" && chmod 777 -- "$@"'
_NEW_TERMINAL = re.compile(r"(?s)\btmux new-session .*-d -s ([\w-]+) ")
_CONTAINER_COMMAND = ("sh", "-c", "sleep infinity")


class Options(Start, EnvironmentOptions):
    resume: str | None = Field(
        default=None, min_length=1, description="A trial's folder, to go on from its agent's last step."
    )
    builder: Builder | None = Field(default=None, description="What builds Dockerfiles.")


class TrialRecord(msgspec.Struct):
    """Kept in the trial's folder. `agent_end` is unset while the agent runs, and so after a crash."""

    task: str
    branch: str
    agent_start: str | None = None
    agent_end: str | None = None


class Environment(BaseEnvironment):
    options_model = Options
    options: Options

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._rollout: Rollout | None = None
        self._has_terminal = False
        self._phase: ContextVar[Phase] = ContextVar("trajcache phase", default="checking")
        super().__init__(*arguments, **options)
        self._recording = None if self._is_verifier else TrialRecording.of_caller(self._phase.get)

    @staticmethod
    def type() -> str:
        return "trajcache"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True, dynamic_network_policy=True)

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def rollout(self) -> Rollout:
        if self._rollout is None:
            raise Refused("the environment is not running")
        return self._rollout

    def _validate_definition(self) -> None:
        task, config = f"task {self.environment_name}", self.task_env_config
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise Refused(f"{task} has a {COMPOSE_FILE_NAME}, and TrajCache runs no compose services")
        if self._effective_gpus:
            raise Refused(f"{task} needs a GPU, and TrajCache's sandboxes have none")
        if self._host_mounts:
            raise Refused(f"{task} is given mounts, and TrajCache's sandboxes see nothing of the host")
        self._start = self._choose_start()
        if not (self._start.state or self._start.image or self._start.recipe):
            require_agent_environment_definition(self.environment_dir, docker_image=config.docker_image)

    def _choose_start(self) -> Start:
        options = self.options
        if self._is_verifier:
            # A separate verifier is given the agent's options, but must never start from the agent's files.
            return Start(address=options.address, lifetime=options.lifetime)
        if not options.resume:
            return options
        path = Path(options.resume).expanduser() / RECORD_NAME
        record = convert(load(path), TrialRecord, str(path))
        if record.task != self.environment_name:
            raise InvalidInput(
                f"{options.resume} is a trial of {record.task}, not of {self.environment_name}"
            )
        if not record.agent_start:
            return options
        return options.model_copy(update={"state": record.agent_end or record.branch})

    @property
    def _is_verifier(self) -> bool:
        return not self.session_id.endswith("__env") and bool(_VERIFIER_SESSION.search(self.session_id))

    async def start(self, force_build: bool) -> None:
        start, config, dockerfile = self._start, self.task_env_config, self.environment_dir / DOCKERFILE_NAME
        if not start.image and should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=config.docker_image, force_build=force_build
        ):
            start = start.model_copy(update={"image": config.docker_image})
        build = Build(dockerfile, self.environment_dir, self.options.builder)
        logs = ["/bin/sh", "-c", _OPEN_TO_ALL, "logs", *self._mount_targets(writable_only=True)]
        self._rollout = await in_thread(
            lambda: Rollout(
                start,
                build=build if dockerfile.exists() else None,
                refresh="once" if force_build else "never",
                folder=config.workdir,
                setup=logs if self._mounts else [],
                job=self._recording.job if self._recording else "",
                task=self._recording.task if self._recording else "",
            )
        )
        if self._recording:
            self._recording.begin(self.rollout)
        self._record = TrialRecord(self.environment_name, str(self.rollout.branch))
        self._save_record()
        options = self._confines() | {"env": self._merge_env(None)}
        await start_entrypoint(self.rollout, _CONTAINER_COMMAND, **options)
        if not self.rollout.continued:
            await self._upload_environment_dir_after_start()

    def _confines(self) -> ActionOptions:
        memory_mb = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        return {
            "network": self._network_is_public,
            "memory_bytes": memory_mb << 20 if memory_mb else None,
            "cpus": self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT) or None,
        }

    async def stop(self, delete: bool) -> None:
        """The steps stay forkable either way. Without `delete`, the processes stay too."""
        if rollout := self._rollout:
            self._rollout = None
            await in_thread(rollout.close if delete else rollout.disconnect)

    def scoped_exec_env(self, env: dict[str, str]) -> AbstractContextManager[None]:
        caller = sys._getframe(1)
        phase = _PHASE_OF_CALLER.get((caller.f_globals["__name__"], caller.f_code.co_name))
        scope = super().scoped_exec_env(env)
        return self._in_phase(phase, scope) if phase else scope

    @contextmanager
    def _in_phase(self, phase: Phase, scope: AbstractContextManager[None]) -> Iterator[None]:
        token, record, rollout = self._phase.set(phase), self._record, self.rollout
        if phase == "agent":
            if rollout.continued and self._recording and not record.agent_start:
                continue_conversation(self._recording.agent, rollout, self._has_terminal)
            record.agent_start, record.agent_end = record.agent_start or rollout.point, None
            self._save_record()
        try:
            with scope:
                yield
        finally:
            self._phase.reset(token)
            if phase == "agent":
                record.agent_end = rollout.point
                self._save_record()

    def _owner(self) -> Owner:
        phase = self._phase.get()
        return self._recording.owner(phase) if self._recording else OWNERS[phase]

    def _save_record(self) -> None:
        if not self._is_verifier:
            with replacing(self.trial_paths.trial_dir / RECORD_NAME) as file:
                file.write(msgspec.json.format(msgspec.json.encode(self._record)))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self._phase.get() == "setup":
            if await self._rejoins_terminal(command, user):
                return ExecResult(stdout="", stderr="", return_code=0)
            if self.options.checkpoints:
                command = with_recording_fit_for_checkpoints(command)
        options = self._confines() | {
            "cwd": cwd or self.task_env_config.workdir,
            "env": self._merge_env(env),
            "user": self._resolve_user(user),
            "timeout": timeout_sec or None,
        }
        result = await self.rollout.step(self._phase.get(), ["bash", "-c", command], self._owner(), **options)
        self.logger.debug("{point} {status}: {reason}".format_map(self.rollout.note(result)))
        stdout, stderr = as_text(result.stdout), as_text(result.stderr)
        if callback := self._output_callback():
            for text, stream in ((stdout, "stdout"), (stderr, "stderr")):
                if text:
                    await callback(text, stream)
        if result.ending == "timeout":
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=stdout, stderr=stderr, return_code=result.exit_code)

    async def _rejoins_terminal(self, command: str, user: str | int | None) -> bool:
        """Whether to skip this part of an agent's set-up, because a continued trial still has its tmux session.

        Terminus would fail to start the session again, and would then type its set-up into the agent's shell.
        """
        if self.rollout.continued and not self._has_terminal and (opening := _NEW_TERMINAL.search(command)):
            found = await self.exec(f"tmux has-session -t ={opening[1]}", user=user)
            self._has_terminal = found.return_code == 0
        return self._has_terminal

    async def _apply_network_policy(self, network_policy: object) -> None:
        """Each step asks for the network itself."""

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """As with `docker cp`, a target that is a folder receives the file."""
        if await in_thread(lambda: self._is_folder(target_path)):
            target_path = posixpath.join(target_path, Path(source_path).name)
        await self.upload_dir(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        rollout, owner = self.rollout, self._owner()
        await in_thread(
            lambda: rollout.reached(rollout.branch.put(source_dir, target_dir, owner=owner), owner)
        )

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        if Path(target_path).is_dir():
            target_path = Path(target_path, posixpath.basename(source_path))
        await self.download_dir(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        Path(target_dir).parent.mkdir(parents=True, exist_ok=True)
        await in_thread(lambda: self.rollout.branch.get(source_dir, target_dir))

    def _is_folder(self, path: str) -> bool:
        with suppress(NotFound):
            return self.rollout.client.stat(self.rollout.branch, path).is_dir
        return path.endswith("/")
