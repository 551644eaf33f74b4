"""An environment that answers as mini-swe-agent's Docker one does."""

import os
import platform
import subprocess
import weakref
from contextlib import suppress
from typing import Any, Literal

from minisweagent.exceptions import Submitted
from pydantic import Field

from trajcache.adapters.minisweagent.recording import AgentRecording
from trajcache.adapters.rollout import Phase, Rollout, Start, as_text
from trajcache.errors import InvalidInput, Refused, TrajCacheError

ENVIRONMENT_CLASS = "trajcache.adapters.minisweagent.Environment"
_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class EnvironmentConfig(Start):
    cwd: str = ""
    env: dict[str, str] = Field(default={})
    forward_env: list[str] = Field(default=[])
    timeout: int | float = Field(default=30, gt=0)
    interpreter: list[str] = Field(default=["bash", "-lc"])
    network: bool = False
    user: str = ""
    setup: list[str] = Field(default=[])
    # So that a file written for Docker loads. Any other run argument would change what the agent sees.
    run_args: list[Literal["--rm"]] = Field(default=[], exclude=True)
    executable: str = Field(default="", exclude=True)
    container_timeout: str = Field(default="", exclude=True)
    pull_timeout: float = Field(default=0, exclude=True)


class Environment:
    """One rollout. Its branch is released by `cleanup()`, or when the object or the process goes."""

    def __init__(self, *, config_class: type[EnvironmentConfig] = EnvironmentConfig, **options: Any) -> None:
        config = self.config = config_class(**options)
        self.rollout = Rollout(config, folder=config.cwd)
        self.branch = self.rollout.branch
        self.recording = AgentRecording(self.rollout)
        self.cleanup = weakref.finalize(self, _close, self.rollout)
        # On the branch and not in a recipe, so that a server which one of them starts is kept.
        for command in () if self.rollout.continued else config.setup:
            if (output := self._run("setup", command, "", None))["returncode"]:
                complaint = output["exception_info"] or output["output"].strip().rpartition("\n")[2]
                raise Refused(f"the set-up command {command[:200]!r} failed: {complaint}")
        # Where the conversation began, which for a continued one lies in an earlier branch.
        self.origin = self.rollout.point

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        self.recording.catch_up(self)
        output = self._run("agent", action.get("command", ""), cwd, timeout)
        first_line, *rest = output["output"].lstrip().splitlines(keepends=True) or [""]
        if output["returncode"] == 0 and first_line.strip() == _SUBMIT:
            submission = "".join(rest)
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return output

    def verify(self, command: str, cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        """Like `execute`, for a command that scores the rollout. It is never answered from the cache.

        Exit code 0 is recorded as a reward of 1, and any other as 0, under the command's name.
        """
        output = self._run("checking", command, cwd, timeout)
        rewards = {} if output["exception_info"] else {command: int(output["returncode"] == 0)}
        self.recording.recorder.scored(command, "1", rewards)
        return output

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return self.config.model_dump() | platform.uname()._asdict() | more

    def serialize(self) -> dict[str, Any]:
        self.recording.catch_up(self)
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": ENVIRONMENT_CLASS}
        where = {"branch": self.branch.id, "origin": self.origin, "point": self.rollout.point}
        return {"info": {"config": config, "trajcache": where}}

    def _variables(self) -> dict[str, str]:
        return {
            name: os.environ[name] for name in self.config.forward_env if name in os.environ
        } | self.config.env

    def _run(self, phase: Phase, command: str, cwd: str, timeout: float | None) -> dict[str, Any]:
        config = self.config
        timeout = timeout or config.timeout
        try:
            result = self.rollout.run(
                phase,
                [*config.interpreter, command],
                cwd=cwd or config.cwd,
                env=self._variables(),
                user=config.user,
                network=config.network,
                merge_stderr=True,
                timeout=timeout,
            )
        except (InvalidInput, UnicodeEncodeError) as error:
            # The model wrote something that cannot be run, such as a NUL byte, and should be told so.
            return _failed(
                "", error, {"point": self.rollout.point, "status": "refused", "reason": str(error)}
            )
        # The built-in environments read in text mode.
        text, note = (
            as_text(result.stdout).replace("\r\n", "\n").replace("\r", "\n"),
            self.rollout.note(result),
        )
        if result.ending == "timeout":
            return _failed(text, subprocess.TimeoutExpired(command, timeout), note)
        limit = "" if result.ending == "exited" else f"The sandbox stopped the command ({result.ending})."
        return {
            "output": text,
            "returncode": result.exit_code,
            "exception_info": limit,
            "extra": {"trajcache": note},
        }


def _failed(output: str, error: Exception, note: dict[str, str]) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"An error occurred while executing the command: {error}",
        "extra": {"exception_type": type(error).__name__, "exception": str(error), "trajcache": note},
    }


def _close(rollout: Rollout) -> None:
    # If the daemon has gone, the branch's lifetime releases it.
    with suppress(TrajCacheError):
        rollout.close()
