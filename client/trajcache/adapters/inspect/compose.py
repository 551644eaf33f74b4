"""A compose file of one service, as the provider's options. What cannot be provided is refused."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values
from inspect_ai.util import ComposeConfig, parse_compose_yaml
from pydantic import ValidationError

from trajcache.errors import InvalidInput, Refused

_MAPPED = {"image", "build", "working_dir", "user", "environment", "env_file", "network_mode", "platform"}
_CAPS = {"cpus", "mem_limit", "pids_limit", "deploy"}
# These change nothing that a command can see.
_HARMLESS = {"init", "stop_grace_period", "pull_policy", "restart", "tty", "stdin_open", "expose"}
# These are provided only with the values that ask for nothing.
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "runtime": ("runc",),
    "privileged": (False,),
    "read_only": (False,),
}
_IDLING = {"", "tail -f /dev/null", "sleep infinity"}
_SIZE = re.compile(r"(?i)(\d+(?:\.\d+)?) ?([kmgt]?)i?b?")


def read_compose(path: str) -> ComposeConfig:
    try:
        return parse_compose_yaml(path)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the top"
        raise InvalidInput(f"{path}: Inspect cannot read it, at {place}: {fault['msg']}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InvalidInput(f"{path}: {' '.join(str(error).split())}") from None


def compose_options(compose: ComposeConfig, folder: Path, source: str) -> dict[str, Any]:
    if len(compose.services) != 1:
        raise Refused(f"{source} has {len(compose.services)} services, and TrajCache runs one")
    (service,) = compose.services.values()
    fields: dict[str, Any] = service.model_dump(exclude_none=True, by_alias=True)
    if isinstance(service.build, str):
        fields["build"] = {"context": service.build}
    if unsupported := list(_unsupported(fields)):
        raise Refused(f"{source} uses {', '.join(unsupported)}, which TrajCache does not provide")
    build = fields.get("build")
    context = folder / (build or {}).get("context", "")
    limits = fields.get("deploy", {}).get("resources", {}).get("limits", {})
    try:
        caps = {
            "memory_bytes": _bytes(limits.get("memory") or service.mem_limit or "0") or None,
            "cpus": float(limits.get("cpus") or service.cpus or 0) or None,
            "processes": max(0, int(service.pids_limit or 0)) or None,
        }
    except ValueError as error:
        raise InvalidInput(f"{source}: a limit is not a number: {error}") from None
    return caps | {
        "image": service.image if build is None else None,
        "dockerfile": None if build is None else str(context / build.get("dockerfile", "Dockerfile")),
        "context": None if build is None else str(context),
        "platform": service.platform,
        "entrypoint": _words(fields.get("entrypoint"), source),
        "command": _words(fields.get("command"), source),
        "cwd": service.working_dir or "",
        "user": service.user or "",
        "env": _variables(fields, folder, source),
        "network": service.network_mode != "none",
    }


def _unsupported(fields: dict[str, Any]) -> Iterator[str]:
    for key, value in fields.items():
        if key == "entrypoint":
            if "$" in str(value):
                yield "${...} substitution"
        elif key == "command":
            if (value if isinstance(value, str) else " ".join(value)) not in _IDLING:
                yield "a command that does more than wait"
        elif not (
            key in _MAPPED | _CAPS | _HARMLESS or key.startswith("x-") or value in _PLAIN_VALUES.get(key, ())
        ):
            yield key
    yield from (f"build.{key}" for key in fields.get("build", {}) if key not in ("context", "dockerfile"))
    if fields.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices"):
        yield "a GPU or another device"
    if (mode := fields.get("network_mode")) not in (None, "none", "bridge"):
        yield f"network_mode {mode}"
    if any("$" in str(fields.get(key)) for key in _MAPPED | _CAPS):
        yield "${...} substitution"


def _words(given: str | list[str] | None, source: str) -> list[str] | None:
    try:
        words = shlex.split(given) if isinstance(given, str) else given
    except ValueError as error:
        raise InvalidInput(f"{source}: {given!r} cannot be split into words: {error}") from None
    return [] if words == [""] else words


def _bytes(size: str) -> int:
    """To Docker, every unit is a power of 1024."""
    if not (parts := _SIZE.fullmatch(size)):
        raise ValueError(repr(size))
    return int(float(parts[1]) * 1024 ** " kmgt".index(parts[2].lower() or " "))


def _variables(fields: dict[str, Any], folder: Path, source: str) -> dict[str, str]:
    files, given = fields.get("env_file", []), fields.get("environment", {})
    env: dict[str, str | None] = {}
    for name in [files] if isinstance(files, str) else files:
        if not (folder / name).is_file():
            raise InvalidInput(f"{source}: its env_file {folder / name} does not exist")
        env |= dotenv_values(folder / name)
    if isinstance(given, list):
        given = {name: text if equals else None for name, equals, text in (v.partition("=") for v in given)}
    env = {name: os.environ.get(name) if value is None else value for name, value in (env | given).items()}
    return {name: value for name, value in env.items() if value is not None}
