"""The session logs of Codex, and what `codex exec --json` prints."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from trajcache.text.documents import convert
from trajcache.trajectories.chat import Message, calls_in
from trajcache.trajectories.recorded import Recorded, Rollout, shell_call, task_of, text_of

_LINE_TYPES = ("session_meta", "response_item")
_CALL_TYPES = ("function_call", "custom_tool_call", "local_shell_call")
_ITEM_TYPES = ("message", *_CALL_TYPES, *(f"{kind}_output" for kind in _CALL_TYPES))
# Codex writes these in the user's name. They differ between runs of one task.
_PREAMBLES = ("<environment_context>", "<user_instructions>", "# AGENTS.md instructions")
_REJECTED = re.compile(r"(exec command |patch )rejected\b")
_HEADED = re.compile(
    r"(?:(?:Chunk ID|Wall time): .*\n)*(?:Exit code:|Process exited with code) (-?\d{1,9})\n(?:.*\n){0,3}?Output:\n"
)


class _Metadata(Struct):
    exit_code: int


class _Output(Struct):
    output: str
    metadata: _Metadata


class _StreamedItem(Struct):
    type: str = ""
    command: str = ""
    aggregated_output: str | None = None
    exit_code: int | None = None
    status: str | None = None
    changes: Any = None


def is_codex_line(line: Any) -> bool:
    if not isinstance(line, dict):
        return False
    has_payload = line.get("type") in _LINE_TYPES and "payload" in line
    # The oldest logs have bare items, and these lines between them.
    return has_payload or line.get("type") == "thread.started" or line.get("record_type") == "state"


def read_codex(record: list[Any], where: str) -> Rollout:
    messages, streamed = [], []
    for number, line in enumerate(record, 1):
        kind, place = line.get("type") if isinstance(line, dict) else None, f"{where}: record {number}"
        item = line.get("payload") if kind == "response_item" else line
        if kind == "item.completed":
            streamed += _streamed_calls(convert(line.get("item"), _StreamedItem, place, "item"))
        elif isinstance(item, dict) and item.get("type") in _ITEM_TYPES:
            messages.append(convert(item, Message, place))
    messages = [each for each in messages if not text_of(each.content).startswith(_PREAMBLES)]
    calls = calls_in(messages)
    for call in calls:
        _unwrap_output(call)
    return Rollout(task_of(messages), calls + streamed)


def _streamed_calls(item: _StreamedItem) -> list[Recorded]:
    if item.type == "command_execution":
        call = shell_call(item.command, item.aggregated_output)
        call.exit_code, call.was_run = item.exit_code, item.status != "declined"
        return [call]
    # Only its paths are printed, so it cannot be run again.
    return [Recorded(item.type, {"changes": item.changes})] if item.type == "file_change" else []


def _unwrap_output(call: Recorded) -> None:
    text = call.output or ""
    if _REJECTED.match(text):
        call.was_run = False
    elif headed := _HEADED.match(text):
        call.output, call.exit_code = text[headed.end() :], int(headed[1])
    else:
        with suppress(ValueError, RecursionError):
            wrapped = msgspec.json.decode(text, type=_Output)
            call.output, call.exit_code = wrapped.output, wrapped.metadata.exit_code
