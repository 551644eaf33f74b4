"""What callers pass to the client, checked and turned into messages."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

from trajcache.actions import Reuse
from trajcache.errors import InvalidInput
from trajcache.history import Owner
from trajcache.v1 import trajcache_pb2 as pb

Word = str | bytes | os.PathLike[str]
Stream = Literal["stdout", "stderr"]
OnOutput = Callable[[Stream, bytes], object]
# Values by name, or the names of variables in this process's environment.
Secrets = Mapping[str, str] | Mapping[str, bytes] | Iterable[str]


class HasTarget(Protocol):
    @property
    def target(self) -> str: ...


# A name, a tag or a branch id; or a branch or a result, which stands for its own.
Target = str | HasTarget


class _CommandOptions(TypedDict, total=False):
    cwd: Word | None
    env: Mapping[str, str | None] | Mapping[bytes, bytes | None] | None
    stdin: str | bytes | None
    user: str | int | None
    network: bool
    merge_stderr: bool
    timeout: float | None
    memory_bytes: int | None
    processes: int | None
    cpus: float | None
    secrets: Secrets | None


class StartOptions(_CommandOptions, total=False):
    owner: Owner | None


class ActionOptions(_CommandOptions, total=False):
    """All that shapes a step, and so is part of its key. None is the same as leaving one out.

    In `env`, a value of None unsets the variable.
    """

    session: str | None
    written_bytes: int | None
    output_bytes: int | None


class StepOptions(ActionOptions, total=False):
    reuse: Reuse | None
    owner: Owner | None
    call_id: str | None
    on_output: OnOutput | None
    keep_output: bool | None


def target_text(target: Target) -> str:
    if isinstance(target, os.PathLike):
        raise InvalidInput(f"{target} is a path, not a target; import or commit it first")
    text = target if isinstance(target, str) else target.target
    if not text.isascii():
        raise InvalidInput(f"{text[:140]!r} is not a name, a tag or a branch")
    return text


def encoded(word: Word) -> bytes:
    """For the sandbox, whose locale is UTF-8 whatever ours is."""
    return word.encode("utf-8", "surrogateescape") if isinstance(word, str) else os.fsencode(word)


def decoded(word: Word) -> str:
    """Text that `encoded` turns into the same bytes."""
    return encoded(word).decode("utf-8", "surrogateescape")


def named_path(path: Word) -> bytes:
    """An empty one, as from a variable that is not set, must not stand for the working directory."""
    if not (raw := os.fsencode(path)):
        raise InvalidInput("the path is empty; the working directory is .")
    return raw


def host_path(path: Word) -> bytes:
    raw = named_path(path)
    return raw if raw.startswith(b"/") else os.path.join(os.getcwdb(), raw)


def secret_values(secrets: Secrets) -> dict[str, bytes]:
    if isinstance(secrets, Mapping):
        return {name: encoded(value) for name, value in secrets.items()}
    values = {}
    for name in [secrets] if isinstance(secrets, str) else secrets:
        if "=" in name:
            raise InvalidInput(f"give the secret {name.partition('=')[0]} by name, and export its value")
        if name not in os.environ:
            raise InvalidInput(f"the secret {name[:100]} is not set in the environment; export it")
        values[name] = os.fsencode(os.environ[name])
    return values


def set_command(
    action: pb.Action, argv: Sequence[Word] | None, tool: str | None, args: Mapping[str, Any] | None
) -> None:
    if tool is not None:
        if argv:
            raise InvalidInput("a step has a tool and its args, or an argv, not both")
        action.tool = tool
        try:
            action.args_json = json.dumps(args if type(args) is dict else dict(args or {}), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"the args of {tool} are not JSON: {error}") from None
    elif isinstance(argv, str | bytes):
        raise InvalidInput("argv is a list of words; run a command line with sh()")
    elif not argv or args:
        raise InvalidInput("args need a tool" if args else "there is no command to run")
    else:
        action.argv.extend(map(encoded, argv))


def set_options(action: pb.Action, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in StepOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is None or name in ("reuse", "owner", "call_id", "on_output", "keep_output"):
            continue
        if name in ("cwd", "stdin"):
            setattr(action, name, encoded(value))
        elif name in ("network", "merge_stderr", "session"):
            setattr(action, name, value)
        elif name == "user":
            action.user = str(value)
        elif name == "env":
            for variable, text in value.items():
                raw = None if text is None else encoded(text)
                action.env.add(name=encoded(variable), value=raw, unset=raw is None)
        elif name == "secrets":
            for variable, text in secret_values(value).items():
                action.secrets.add(name=encoded(variable), value=text)
        elif not 0 < value < 2**63:
            raise InvalidInput(f"{name}: {value} is out of range; give a positive number, or none")
        else:
            setattr(action.limits, "timeout_seconds" if name == "timeout" else name, value)
