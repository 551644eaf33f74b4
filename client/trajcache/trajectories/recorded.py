"""What the readers of all formats share. Fields that are not needed are not looked at."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from msgspec import Struct

from trajcache.text.documents import MOST_TRAJECTORY_BYTES, parse_all, read_bytes
from trajcache.tools.shipped import SHELL_TOOL


class Recorded(Struct):
    """A call as its file spells it. One that was refused, by the user or the harness, was not run."""

    tool: str
    arguments: dict[str, Any]
    output: str | None = None
    exit_code: int | None = None
    was_run: bool = True


class Rollout(Struct, frozen=True):
    """`includes` is the other files that hold parts of it, and `missing` those that could not be read."""

    task: str
    calls: list[Recorded]
    includes: tuple[Path, ...] = ()
    missing: tuple[str, ...] = ()


class Part(Struct):
    """A piece of a message. Anthropic's put calls and their results here."""

    type: str | None = None
    text: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    content: "str | list[Part] | dict[str, Any] | None" = None


Content = str | list[Part] | None


def text_of(content: Content | dict[str, Any]) -> str:
    if isinstance(content, dict):  # the result of a tool that ran on the model's server
        return ""
    return "".join(part.text or "" for part in content) if isinstance(content, list) else content or ""


def shell_call(command: str, output: str | None = None) -> Recorded:
    return Recorded(SHELL_TOOL, {"command": command}, output)


class Said(Struct):
    role: str = ""
    content: Content = None
    is_demo: bool | None = None

    def __post_init__(self) -> None:
        self.role = self.role.strip().lower()


def task_of(messages: Sequence[Said]) -> str:
    """What the agent was told before it acted, without the system prompt and demonstrations."""
    said = (
        message for message in messages if not message.is_demo and message.role not in ("system", "developer")
    )
    opening = takewhile(lambda message: message.role not in ("assistant", ""), said)
    return "\n".join(text_of(message.content) for message in opening)


def documents_in(path: Path) -> list[Any]:
    return list(parse_all(read_bytes(path, MOST_TRAJECTORY_BYTES), str(path)))
