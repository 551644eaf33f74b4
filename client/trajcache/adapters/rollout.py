"""What every adapter shares: where a rollout starts, which policy each step gets, and how to come back to one."""

import hashlib
import os
import re
import threading
from bisect import insort
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, Unpack

from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field

from trajcache import images
from trajcache.actions import Reuse
from trajcache.client.blocking import Client
from trajcache.client.forking import MOST_LABEL_BYTES
from trajcache.client.options import ActionOptions
from trajcache.client.realizing import load_recipe
from trajcache.client.results import Description, Result
from trajcache.client.threads import in_thread
from trajcache.connection import CancelScope, current_scope
from trajcache.errors import InvalidInput, NotFound, Refused
from trajcache.history import Owner
from trajcache.recipe import Recipe

# Whatever is not known to be set-up or the agent's own step is "checking", and always executes.
Phase = Literal["setup", "agent", "checking"]

OWNERS: dict[Phase, Owner] = {"setup": "harness", "agent": "agent", "checking": "verifier"}

_CREDENTIAL = re.compile(r"(?ai)(?=[a-z_]\w*$).*(KEY|SECRET|TOKEN|PASSWORD|CREDENTIALS?)(_|$)")
_SHORTEST_CREDENTIAL = 12
_KERNEL_NAMES = {"amd64": "x86_64", "arm64": "aarch64"}


class Start(BaseModel):
    """The options of every adapter. `state` wins over `image`, and either stands in for the recipe's base."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    state: str | None = Field(
        default=None, min_length=1, description="Any target. BRANCH@N continues a rollout after its step N."
    )
    image: str | None = Field(default=None, min_length=1, description="An image in a registry, pulled once.")
    recipe: str | None = Field(default=None, min_length=1, description="A recipe file to run as set-up.")
    reuse: Reuse | None = Field(default=None, description="The policy for the agent's steps.")
    live: Literal["exact", "inexact", "files"] = Field(
        default="exact", description="How to continue from a step that had processes running."
    )
    checkpoints: bool = Field(
        default=False,
        description="Store the running processes after each step, so that any step can be continued.",
    )
    lifetime: float = Field(
        default=86_400,
        gt=0,
        allow_inf_nan=False,
        description="Seconds after which a forgotten branch is released.",
    )
    job: str | None = Field(
        default=None, min_length=1, description="The run's name, for `trajctl export --job`."
    )
    task: str | None = Field(default=None, min_length=1, description="The name of the problem.")
    address: str | None = Field(default=None, description="The daemon's address.")


class _Deaf(CancelScope):
    """Outlasts the cancellation of its task, until `give_up`."""

    def cancel(self) -> None:
        pass

    def give_up(self) -> None:
        super().cancel()


class Rollout:
    """One branch, on a connection of its own. Every method but `step` blocks.

    `point` is the target for its latest step, which the adapter writes into the framework's log.
    """

    def __init__(
        self,
        start: Start,
        *,
        build: images.Build | None = None,
        refresh: images.Refresh = "never",
        folder: str | None = None,
        setup: Sequence[str] = (),
        default_empty: bool = False,
        platform: str | None = None,
        job: str = "",
        task: str = "",
    ) -> None:
        """`folder` is made if it is missing, and root runs the argv `setup`. A continued rollout has had both.

        `job` and `task` are the framework's names, which the options override.
        """
        self._start = start
        self._job, self._task = start.job or _as_label(job), start.task or _as_label(task)
        self.steps = 0
        self.agent_steps: list[int] = []
        self._connection, self._is_connected = threading.Lock(), True
        self._counting = threading.Lock()
        client = self.client = Client(start.address)
        try:
            base = start.state
            if not base and start.image:
                base = images.pulled(client, start.image, refresh)
            elif not base and build:
                base = images.built(client, build, refresh)
            self.continued = bool(base and re.fullmatch(r"b-[0-9a-f]{4,24}(@\d+|@last)?", base))
            if start.recipe and not self.continued:
                recipe = load_recipe(start.recipe)
                base = client.realize(replace(recipe, reuse=recipe.reuse or "first"), base=base).state
            if not base and not default_empty:
                raise InvalidInput("there is nothing to start from; set `state`, `image` or `recipe`")
            base = base or client.empty()
            self.base: Description = client.describe(base)
            if platform:
                _check_platform(platform, self.base.fingerprint["architecture"])
            self._fork(base if self.continued else self._set_up(folder, setup))
        except BaseException:
            client.close()
            raise

    def run(
        self,
        phase: Phase,
        command: str | Sequence[str],
        owner: Owner | None = None,
        call_id: str = "",
        **options: Unpack[ActionOptions],
    ) -> Result:
        """Text is a command line for the tool `sh`."""
        reuse = self._start.reuse
        if phase != "agent" and reuse != "never":
            reuse = "first" if phase == "setup" else "never"
        env: Any = options.get("env") or {}
        secrets = credentials_in(env)
        options |= {"env": {name: env[name] for name in env if name not in secrets}, "secrets": secrets}
        owner = owner or OWNERS[phase]
        take: Callable[..., Result] = self.branch.sh if isinstance(command, str) else self.branch.exec
        return self.reached(take(command, reuse=reuse, owner=owner, call_id=call_id, **options), owner)

    async def step(
        self,
        phase: Phase,
        command: str | Sequence[str],
        owner: Owner | None = None,
        call_id: str = "",
        **options: Unpack[ActionOptions],
    ) -> Result:
        """Cancelling ends the command and keeps what it wrote: an agent that ran out of time is still graded.

        Steps that are awaited at the same time run at the same time.
        """
        scope, ended, call_id = _Deaf(), threading.Event(), call_id or os.urandom(16).hex()

        def take() -> Result:
            try:
                return self.run(phase, command, owner, call_id, **options)
            finally:
                ended.set()

        def settle() -> None:
            if self.client.interrupt(self.branch, call_id=call_id):
                ended.wait()
            else:
                scope.give_up()

        try:
            return await in_thread(take, scope)
        except BaseException:
            if not ended.is_set():
                await in_thread(settle, _Deaf())
            raise

    def reached(self, result: Result, owner: Owner) -> Result:
        # Calls that overlap may return out of order.
        with self._counting:
            if owner == "agent":
                insort(self.agent_steps, result.index)
            self.steps = max(self.steps, result.index)
        return result

    @property
    def point(self) -> str:
        return self.branch.at(self.steps)

    def note(self, result: Result) -> dict[str, str]:
        """For the framework's log."""
        return {"point": self.branch.at(result.index), "status": result.status, "reason": result.reason}

    def close(self) -> None:
        """Ends the processes. Every step stays forkable for the daemon's retention period."""
        try:
            self.branch.release()
        finally:
            self.disconnect()

    def disconnect(self) -> None:
        with self._connection:
            self._is_connected = False
            self.client.close()

    @contextmanager
    def connected(self) -> Iterator[Client]:
        """A client whose calls outlast `close` and a cancelled task: frameworks report on a rollout late."""
        scope = current_scope.set(None)
        try:
            with (
                self._connection,
                nullcontext(self.client) if self._is_connected else Client(self._start.address) as client,
            ):
                yield client
        finally:
            current_scope.reset(scope)

    def _set_up(self, folder: str | None, setup: Sequence[str]) -> str:
        mkdir = ["mkdir", "-p", "--", folder] if folder and not self._has(folder) else []
        if not (steps := [{"argv": argv, "user": 0} for argv in (mkdir, list(setup)) if argv]):
            return self.base.state
        recipe = Recipe.parse({"steps": steps, "reuse": "first"}, Path(), "making the sandbox's folders")
        return self.client.realize(recipe, base=self.base).state

    def _has(self, path: str) -> bool:
        try:
            return bool(self.client.stat(self.base.state, path))
        except NotFound:
            return False

    def _fork(self, target: str) -> None:
        start = self._start
        try:
            (self.branch,) = self.client.branch(
                target,
                lifetime=start.lifetime,
                accept_inexact=start.live == "inexact",
                files_only=start.live == "files",
                checkpoints=start.checkpoints,
                job=self._job,
                task=self._task,
            )
        except Refused as refusal:
            if "accept_inexact" not in str(refusal):
                raise
            cause = str(refusal).rpartition("; ")[0]
            raise Refused(f"{cause}; set `live` to inexact, or to files to go on without them") from None
        if self.continued and (info := self.client.describe(self.branch).branch):
            self.steps = info.length


def _as_label(name: str) -> str:
    """A framework's name may be any text. One that cannot be a label is shortened, and stays unique."""
    if name.isprintable() and len(name.encode()) <= MOST_LABEL_BYTES:
        return name
    return f"{ascii(name)[1:-1][:200]}~{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"


def _check_platform(platform: str, machine: str) -> None:
    """`platform` is Docker's: a system, an architecture or both, and perhaps a variant."""
    architecture = platform.lower().removeprefix("linux").lstrip("/").partition("/")[0] or machine
    if _KERNEL_NAMES.get(architecture, architecture) != machine:
        raise Refused(f"the platform {platform} is asked for, and the daemon runs Linux on {machine}")


def credentials_in(env: Mapping[str, str | None]) -> dict[str, str]:
    """The variables to pass as secrets, which are never stored and are masked in output.

    A task's own `DB_PASSWORD` is for the agent to see, so a telling name is not enough: the value must also
    come from this process's environment, unless it is evidently a model provider's.
    """
    return {
        name: value
        for name, value in env.items()
        if value is not None
        and len(value) >= _SHORTEST_CREDENTIAL
        and _CREDENTIAL.match(name)
        and (name.endswith(("API_KEY", "AUTH_TOKEN")) or value in os.environ.values())
    }


def as_text(output: bytes) -> str:
    return output.decode(errors="replace")
