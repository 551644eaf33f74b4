"""The session logs of Claude Code, and what it prints with `--output-format stream-json`."""

import heapq
from pathlib import Path
from typing import Any

from msgspec import Struct

from trajcache.text.documents import convert
from trajcache.trajectories.chat import Message, calls_in
from trajcache.trajectories.recorded import Rollout, documents_in, task_of


class _Line(Struct, rename="camel"):
    message: Message
    uuid: str | None = None
    timestamp: str | None = None
    is_meta: bool | None = None


def is_claude_line(line: Any) -> bool:
    return (
        isinstance(line, dict)
        and line.get("type") in ("user", "assistant")
        and type(line.get("message")) is dict
    )


def read_claude_code(record: list[Any], where: str, path: Path) -> Rollout:
    """Subagents work on the same files, so their calls join the session's in order of time."""
    own = _lines(record, where)
    files = sorted((path.parent / path.stem / "subagents").glob("*.jsonl"))
    theirs = [_lines(documents_in(file), str(file)) for file in files]
    # A resumed session may repeat lines.
    lines = {
        line.uuid or number: line
        for number, line in enumerate(heapq.merge(own, *theirs, key=lambda line: line.timestamp or ""))
    }
    calls = calls_in([line.message for line in lines.values()])
    return Rollout(task_of([line.message for line in own]), calls, tuple(file.resolve() for file in files))


def _lines(record: list[Any], where: str) -> list[_Line]:
    numbered = ((number, line) for number, line in enumerate(record, 1) if is_claude_line(line))
    lines = (convert(line, _Line, f"{where}: record {number}") for number, line in numbered)
    return [line for line in lines if not line.is_meta]
