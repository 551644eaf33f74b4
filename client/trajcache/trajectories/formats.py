"""Where each format keeps a call and its result. Fields that are not needed are not looked at."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec import Struct

from trajcache.text.documents import convert, refuse
from trajcache.tools.shipped import SHELL_TOOL

FORMATS = ATIF, OPENAI, MINI_SWE_AGENT, SWE_AGENT, OPENHANDS = (
    "ATIF",
    "OpenAI messages",
    "mini-swe-agent",
    "SWE-agent",
    "OpenHands events",
)
_FENCED = re.compile(r"```(?:bash|mswea_bash_command)[ \t\r]*\n(.*?)\r?\n```", re.DOTALL)
_OBSERVED = re.compile(r"<returncode>(-?\d{1,9})</returncode>\s*(?:<output>\r?\n(.*)</output>)?", re.DOTALL)


class Recorded(Struct):
    """A call as its file spells it."""

    tool: str
    arguments: dict[str, Any]
    output: str | None = None
    exit_code: int | None = None


def recognize(record: Any) -> str | None:
    if isinstance(record, list):
        first = record[0] if record and isinstance(record[0], dict) else {}
        if "role" in first:
            return OPENAI
        return OPENHANDS if "source" in first and ("action" in first or "observation" in first) else None
    if not isinstance(record, dict):
        return None
    if str(record.get("schema_version")).startswith("ATIF"):
        return ATIF
    if isinstance(record.get("messages"), list):
        return MINI_SWE_AGENT if "mini-swe-agent" in str(record.get("trajectory_format")) else OPENAI
    return SWE_AGENT if isinstance(record.get("trajectory"), list) else None


def read_record(kind: str, record: Any, where: str) -> tuple[str, list[Recorded]]:
    """The task and the calls of one rollout."""
    if kind == ATIF:
        steps = convert(record, _Atif, where).steps
        task = next((_text(step.message) for step in steps if step.source == "user"), "")
        return task, [call for step in steps for call in _atif_calls(step)]
    if kind == SWE_AGENT:
        run = convert(record, _SweAgent, where)
        calls = [_shell(step.action.rstrip(), step.observation) for step in run.trajectory if step.action]
        return _task(run.history), calls
    if kind == OPENHANDS:
        events = convert(record, list[_Event], where)
        said = (event for event in events if event.source == "user" and event.action == "message")
        return next((str(event.args.get("content")) for event in said), ""), list(_event_calls(events))
    chat = convert({"messages": record} if isinstance(record, list) else record, _Chat, where)
    for index, message in enumerate(chat.messages):
        if not (message.role or message.type or message.extra):
            refuse(where, f"messages[{index}].role", "missing")
    return str(chat.instance_id or _task(chat.messages)), _chat_calls(chat.messages, kind == MINI_SWE_AGENT)


class _Part(Struct):
    """A piece of a message. Anthropic's put calls and their results here."""

    type: str | None = None
    text: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "_Content" = None


_Content = str | list[_Part] | None


def _text(content: _Content) -> str:
    return "".join(part.text or "" for part in content) if isinstance(content, list) else content or ""


def _shell(command: str, output: str | None = None) -> Recorded:
    return Recorded(SHELL_TOOL, {"command": command}, output)


class _AtifCall(Struct):
    function_name: str
    arguments: dict[str, Any] | None = None
    tool_call_id: str | None = None


class _AtifResult(Struct):
    source_call_id: str | None = None
    content: _Content = None


class _AtifObservation(Struct):
    results: list[_AtifResult] = []


class _AtifStep(Struct):
    source: str = ""
    message: _Content = None
    tool_calls: list[_AtifCall] | None = None
    observation: _AtifObservation | None = None


class _Atif(Struct):
    steps: list[_AtifStep]


def _atif_calls(step: _AtifStep) -> Iterator[Recorded]:
    calls = step.tool_calls or []
    results = step.observation.results if step.observation else []
    outputs = {result.source_call_id: _text(result.content) for result in results}
    for call in calls:
        # A result that names no call belongs to the step, so to its call only if there is just one.
        unnamed = outputs.get(None) if len(calls) == 1 else None
        yield Recorded(call.function_name, call.arguments or {}, outputs.get(call.tool_call_id, unnamed))


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Command(Struct):
    command: str
    tool_call_id: str | None = None


class _Extra(Struct):
    actions: list[_Command] | None = None
    raw_output: str | None = None
    returncode: int | None = None


class _Said(Struct):
    role: str = ""
    content: _Content = None
    is_demo: bool | None = None

    def __post_init__(self) -> None:
        self.role = self.role.strip().lower()


class _Message(_Said):
    """A chat message, or an item of the Responses API, which has a `type` in place of a role."""

    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None
    tool_call_id: str | None = None
    extra: _Extra | None = None
    type: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Any = None


class _Chat(Struct):
    messages: list[_Message]
    instance_id: str | int | None = None


def _task(messages: Sequence[_Said]) -> str:
    """What the agent was told before it acted, without the system prompt and demonstrations."""
    said = (
        message for message in messages if not message.is_demo and message.role not in ("system", "developer")
    )
    opening = takewhile(lambda message: message.role not in ("assistant", ""), said)
    return "\n".join(_text(message.content) for message in opening)


def _chat_calls(messages: list[_Message], is_mini: bool) -> list[Recorded]:
    requests = [list(_requests(message)) for message in messages]
    # A fenced block is a command only in the chat of an agent that has no other way to act.
    answered = any(_OBSERVED.match(_text(message.content)) for message in messages)
    if not any(requests) and (is_mini or answered):
        requests = [_fenced(message) for message in messages]
    waiting: dict[object, Recorded] = {}
    for message, requested in zip(messages, requests, strict=True):
        if message.role == "assistant":
            waiting = {}
        for key, call in requested:
            waiting[key if key and key not in waiting else object()] = call
        if requested or not waiting:
            continue
        for key, output in _answers(message):
            # Only a call without an id, such as a fenced block, is answered by whatever comes next.
            first = next(iter(waiting), None)
            if answer := waiting.pop(key or (None if isinstance(first, str) else first), None):
                _observe(answer, output, message.extra)
    return [call for requested in requests for _, call in requested]


def _parts(message: _Message, kind: str) -> list[_Part]:
    return (
        [part for part in message.content if part.type == kind] if isinstance(message.content, list) else []
    )


def _requests(message: _Message) -> Iterator[tuple[str | None, Recorded]]:
    if message.extra and message.extra.actions is not None:
        yield from ((action.tool_call_id, _shell(action.command)) for action in message.extra.actions)
    elif message.tool_calls:
        yield from ((call.id, _function(call.function)) for call in message.tool_calls)
    elif message.function_call:
        yield None, _function(message.function_call)
    elif message.type == "function_call":
        yield message.call_id, _function(_Function(message.name or "", message.arguments))
    else:
        yield from (
            (part.id, Recorded(part.name or "", part.input or {})) for part in _parts(message, "tool_use")
        )


def _fenced(message: _Message) -> list[tuple[str | None, Recorded]]:
    text = _text(message.content) if message.role == "assistant" else ""
    # Cut at the last closing fence, so that unclosed ones do not each search to the end.
    blocks = _FENCED.findall(text[: text.rfind("\n```") + 4])
    # mini-swe-agent runs nothing when a reply has several blocks.
    return [(None, _shell(blocks[0].strip()))] if len(blocks) == 1 else []


def _answers(message: _Message) -> list[tuple[str | None, str]]:
    if message.type == "function_call_output":
        return [(message.call_id, str(message.output))]
    if results := _parts(message, "tool_result"):
        return [(part.tool_use_id, _text(part.content)) for part in results]
    is_answer = message.role in ("tool", "function", "user")
    return [(message.tool_call_id, _text(message.content))] if is_answer else []


def _function(function: _Function) -> Recorded:
    arguments = function.arguments or {}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError):
            parsed = None
        # Models do write broken arguments. The call still counts, as one that cannot be run.
        arguments = parsed if isinstance(parsed, dict) else {"unparsed": arguments}
    return Recorded(function.name, arguments)


def _observe(call: Recorded, output: str, extra: _Extra | None) -> None:
    if extra and extra.raw_output is not None:
        call.output, call.exit_code = extra.raw_output, extra.returncode
    elif observed := _OBSERVED.match(output):
        call.output, call.exit_code = observed[2], int(observed[1])
    else:
        call.output = output


class _SweStep(Struct):
    action: str
    observation: str | None = None


class _SweAgent(Struct):
    trajectory: list[_SweStep]
    history: list[_Said] = []


class _Metadata(Struct):
    exit_code: int | None = None


class _Extras(Struct):
    metadata: _Metadata | None = None


class _Event(Struct):
    source: str = ""
    id: int | None = None
    cause: int | None = None
    action: str | None = None
    args: dict[str, Any] = {}
    observation: str | None = None
    content: str | None = None
    extras: _Extras | None = None


def _event_calls(events: list[_Event]) -> Iterator[Recorded]:
    answers = {event.cause: event for event in events if event.observation and event.cause is not None}
    for event in events:
        if event.source != "agent" or event.action in (None, "system", "message", "recall", "condensation"):
            continue
        name, arguments = str(event.action), event.args
        if name in ("read", "edit"):
            # An edit with no command was applied by a second model, and is anything but a read.
            name, arguments = (
                "str_replace_editor",
                {"command": "view" if name == "read" else name} | arguments,
            )
        call = Recorded({"run": "execute_bash", "write": "write_file"}.get(name, name), arguments)
        if name == "write":
            call.arguments = {key: arguments.get(key) for key in ("path", "content")}
        if event.id is not None and (answer := answers.get(event.id)):
            call.output = answer.content
            call.exit_code = (
                answer.extras.metadata.exit_code if answer.extras and answer.extras.metadata else None
            )
        yield call
