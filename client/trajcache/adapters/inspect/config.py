"""What may follow `--sandbox trajcache:`. A file of ours, a Dockerfile, a compose file of one service or a target."""

import os
from pathlib import Path

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile
from pydantic import BaseModel, Field, ValidationError

from trajcache.adapters.inspect.compose import compose_options, read_compose
from trajcache.adapters.rollout import Start
from trajcache.client.forking import names_a_recipe
from trajcache.client.options import ActionOptions
from trajcache.errors import Refused
from trajcache.images import Build, Builder
from trajcache.text.documents import check_keys, load, refuse

CONFIG_FILES = [
    "trajcache.json",
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    "Dockerfile",
]

# A task's folder is often both the build context and where Inspect is writing its logs.
_LOGS = rb"(?s)logs|logs/\d{4}-\d\d-\d\dT.*\.json|.*\.eval"


class Config(Start):
    dockerfile: str | None = None
    context: str | None = None
    builder: Builder | None = None
    entrypoint: list[str] | None = None
    command: list[str] | None = Field(default=["tail", "-f", "/dev/null"])
    cwd: str = ""
    env: dict[str, str] = Field(default={})
    user: str = ""
    network: bool = False
    platform: str | None = None
    memory_bytes: int | None = Field(default=None, gt=0)
    cpus: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    processes: int | None = Field(default=None, gt=0)

    def confines(self) -> ActionOptions:
        return {
            "network": self.network,
            "memory_bytes": self.memory_bytes,
            "processes": self.processes,
            "cpus": self.cpus,
        }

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
        return Config(**compose_options(given, Path(), "the compose configuration"))
    if not isinstance(given, str):
        raise Refused(f"the trajcache sandbox cannot be configured with a {type(given).__name__}")
    if is_dockerfile(given):
        return Config(dockerfile=given)
    if is_compose_yaml(given):
        return Config(**compose_options(read_compose(given), Path(given).parent, given))
    if given.startswith("docker://"):
        return Config(image=given)
    return _from_file(Path(given)) if names_a_recipe(given) else Config(state=given)


def _from_file(path: Path) -> Config:
    written = load(path)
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
