"""What may follow `--sandbox trajcache:`. A file of ours, a Dockerfile, a compose file of one service or a target."""

import os
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile, parse_compose_yaml
from pydantic import BaseModel, Field, ValidationError

from trajcache.adapters.images import Build, Builder
from trajcache.adapters.rollout import Start
from trajcache.client.forking import names_a_recipe
from trajcache.errors import Refused
from trajcache.text.documents import check_keys, parse, read_bytes, refuse

CONFIG_FILES = [
    "trajcache.json",
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    "Dockerfile",
]

_MAPPED = {"image", "build", "working_dir", "user", "environment", "network_mode", "command"}
# These change nothing that a command can see, or only make it slower.
_HARMLESS = {"init", "stop_grace_period", "cpus", "mem_limit", "pull_policy", "restart", "tty", "stdin_open"}
# A task's folder is often both the build context and where Inspect is writing its logs.
_LOGS = rb"(?s)logs|logs/\d{4}-\d\d-\d\dT.*\.json|.*\.eval"
_IDLING = {"", "tail -f /dev/null", "sleep infinity"}


class Config(Start):
    dockerfile: str | None = None
    context: str | None = None
    builder: Builder | None = None
    cwd: str = ""
    env: dict[str, str] = Field(default={})
    user: str = ""
    network: bool = False

    def build(self) -> Build | None:
        if self.dockerfile is None:
            return None
        dockerfile = Path(self.dockerfile)
        return Build(dockerfile, Path(self.context or dockerfile.parent), self.builder, _LOGS)

    def __hash__(self) -> int:
        # Inspect groups samples by their sandbox's configuration.
        return hash(self.model_dump_json())


def config_of(given: BaseModel | str | None) -> Config:
    if given is None or isinstance(given, Config):
        return given or Config()
    if isinstance(given, ComposeConfig):
        return _from_compose(given, Path(), "the compose configuration")
    if not isinstance(given, str):
        raise Refused(f"the trajcache sandbox cannot be configured with a {type(given).__name__}")
    if is_dockerfile(given):
        return Config(dockerfile=given)
    if is_compose_yaml(given):
        return _from_compose(parse_compose_yaml(given), Path(given).parent, given)
    if given.startswith("docker://"):
        return Config(image=given)
    return _from_file(Path(given)) if names_a_recipe(given) else Config(state=given)


def _from_file(path: Path) -> Config:
    written = parse(read_bytes(path), str(path))
    if isinstance(written, dict) and "steps" in written:
        return Config(recipe=str(path))
    check_keys(written, str(path))
    try:
        config = Config.model_validate(written)
    except ValidationError as error:
        fault = error.errors()[0]
        refuse(str(path), ".".join(map(str, fault["loc"])), fault["msg"])
    paths = {key: getattr(config, key) for key in ("recipe", "dockerfile", "context")}
    return config.model_copy(
        update={key: str(path.parent / os.path.expanduser(value)) for key, value in paths.items() if value}
    )


def _from_compose(compose: ComposeConfig, folder: Path, source: str) -> Config:
    if len(compose.services) != 1:
        raise Refused(f"{source} has {len(compose.services)} services, and TrajCache runs one")
    (service,) = compose.services.values()
    fields: dict[str, Any] = service.model_dump(exclude_none=True)
    build = {"context": service.build} if isinstance(service.build, str) else fields.get("build", {})
    command = service.command if isinstance(service.command, str) else " ".join(service.command or [])
    unsupported = [
        *(key for key in fields if key not in _MAPPED | _HARMLESS and not key.startswith("x-")),
        *(f"build.{key}" for key in build if key not in ("context", "dockerfile")),
        *["a command that does more than wait"] * (command not in _IDLING),
        *[f"network_mode {service.network_mode}"] * (service.network_mode not in (None, "none", "bridge")),
        *["${...} substitution"] * any("$" in str(fields.get(key)) for key in _MAPPED),
    ]
    if unsupported:
        raise Refused(f"{source} uses {', '.join(unsupported)}, which TrajCache does not provide")
    env = service.environment or {}
    if isinstance(env, list):
        env = {
            name: value if equals else None for name, equals, value in (each.partition("=") for each in env)
        }
    env = {name: os.environ.get(name) if value is None else value for name, value in env.items()}
    context = folder / build.get("context", "")
    return Config(
        image=None if build else service.image,
        dockerfile=str(context / build.get("dockerfile", "Dockerfile")) if build else None,
        context=str(context) if build else None,
        cwd=service.working_dir or "",
        user=service.user or "",
        env={name: value for name, value in env.items() if value is not None},
        network=service.network_mode != "none",
    )
