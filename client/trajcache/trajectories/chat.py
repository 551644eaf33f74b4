"""Chat messages, in the shapes of OpenAI's and Anthropic's APIs and of mini-swe-agent."""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from trajcache.text.documents import convert, refuse
from trajcache.trajectories.recorded import Part, Recorded, Rollout, Said, shell_call, task_of, text_of
from trajcache.trajectories.written_calls import NOT_PARSED, fenced_call, marked_calls

Requests = list[tuple[str | None, Recorded]]

_OBSERVED = re.compile(r"<returncode>(-?\d{1,9})</returncode>\s*(?:<output>\r?\n(.*)</output>)?", re.DOTALL)
# How mini-swe-agent and Terminus say that nothing of a reply was run.
_REPLY_REFUSED = re.compile(rf"Commands? not executed\. |{NOT_PARSED}")
# How Claude Code says it of one call, in a result that is marked as an error.
_CALL_REFUSED = re.compile(
    r"The user doesn't want to|<tool_use_error>|Claude requested permissions|Permission to use .{1,2000}? denied"
    r"|\[Request interrupted by user",
    re.DOTALL,
)
_CUT_SHORT = "action was not executed"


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
    exception_info: str | None = None


class Message(Said):
    """A chat message, or an item of the Responses API, which has a `type` in place of a role."""

    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None
    tool_call_id: str | None = None
    extra: _Extra | None = None
    type: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: Any = None
    action: Any = None
    output: Any = None


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def read_chat(record: Any, where: str, *, is_mini: bool = False) -> Rollout:
    record = {"messages": record} if isinstance(record, list) else record
    messages = []
    for key in _message_keys(record, where):
        for index, message in enumerate(convert(record[key], list[Message], where, key)):
            if not (message.role or message.type or message.extra):
                refuse(where, f"{key}[{index}].role", "missing")
            messages.append(message)
    return Rollout(task_of(messages), calls_in(messages, is_mini=is_mini))


def _message_keys(record: dict[str, Any], where: str) -> list[str]:
    if isinstance(record.get("messages"), list):
        return ["messages"]
    keys = [key for key, value in record.items() if is_chat(value)]
    if set(keys) == {"prompt", "completion"}:
        return ["prompt", "completion"]
    replied = [key for key in keys if any(map(_is_reply, record[key]))]
    if len(replied) > 1:
        refuse(
            where, "", f"holds chats under {replied[0]!r} and {replied[1]!r}; call the one to read 'messages'"
        )
    return replied or keys[:1]


def _is_reply(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"


def calls_in(messages: list[Message], *, is_mini: bool = False) -> list[Recorded]:
    requests = [list(_requests(message)) for message in messages]
    # Text is a command only in the chat of an agent that has no other way to act.
    if not any(requests):
        answered = any(_OBSERVED.match(text_of(message.content)) for message in messages)
        written = fenced_call if is_mini or answered else marked_calls
        replies = (text_of(message.content) if message.role == "assistant" else "" for message in messages)
        requests = [[(None, call) for call in written(reply)] for reply in replies]
    _match_answers(messages, requests)
    return [call for requested in requests for _, call in requested]


def _match_answers(messages: list[Message], requests: list[Requests]) -> None:
    by_id: dict[str, Recorded] = {}
    reply: Requests = []
    # A call without an id, such as a fenced block, is answered by whatever comes next.
    without_id: Iterator[Recorded] = iter(())
    was_cut_short = False
    for message, requested in zip(messages, requests, strict=True):
        if requested or message.role == "assistant":
            reply, was_cut_short = requested, False
            without_id = (call for key, call in requested if not key)
            by_id.update((key, call) for key, call in reversed(requested) if key)
        elif message.role == "user" and _is_refusal(message):
            for _, call in reply:
                call.was_run = False
        else:
            for key, output, is_error in _answers(message):
                if not (answered := by_id.pop(key, None) if key else next(without_id, None)):
                    continue
                if message.extra and message.extra.exception_info == _CUT_SHORT:
                    # The first such call did start: it submitted the work, or was interrupted.
                    answered.was_run, was_cut_short = not was_cut_short, True
                elif is_error and _CALL_REFUSED.match(output):
                    answered.was_run = False
                else:
                    _observe(answered, output, message.extra)


def _is_refusal(message: Message) -> bool:
    is_output = message.extra is not None and message.extra.raw_output is not None
    return not is_output and bool(_REPLY_REFUSED.match(text_of(message.content)))


def _parts(message: Message, kind: str) -> list[Part]:
    return (
        [part for part in message.content if part.type == kind] if isinstance(message.content, list) else []
    )


def _requests(message: Message) -> Iterator[tuple[str | None, Recorded]]:
    if message.extra and message.extra.actions is not None:
        yield from ((action.tool_call_id, shell_call(action.command)) for action in message.extra.actions)
    elif message.tool_calls:
        yield from ((call.id, _function_call(call.function)) for call in message.tool_calls)
    elif message.function_call:
        yield None, _function_call(message.function_call)
    elif message.type == "function_call":
        yield message.call_id, _function_call(_Function(message.name or "", message.arguments))
    elif message.type == "custom_tool_call":
        yield message.call_id, Recorded(message.name or "", {"input": message.input})
    elif message.type == "local_shell_call" and isinstance(action := message.action, dict):
        arguments = {"command": action.get("command"), "workdir": action.get("working_directory")}
        yield message.call_id, Recorded("local_shell", arguments)
    else:
        yield from (
            (part.id, Recorded(part.name or "", part.input or {})) for part in _parts(message, "tool_use")
        )


def _answers(message: Message) -> list[tuple[str | None, str, bool]]:
    """Each result's call id and text, and whether it is marked as an error."""
    if message.type and message.type.endswith("_call_output"):
        parts = message.output if isinstance(message.output, list) else [message.output]
        texts = (each.get("text", each.get("content")) if isinstance(each, dict) else each for each in parts)
        return [(message.call_id, "".join(str(text) for text in texts if text is not None), False)]
    if results := _parts(message, "tool_result"):
        return [(part.tool_use_id, text_of(part.content), bool(part.is_error)) for part in results]
    is_answer = message.role in ("tool", "function", "user")
    return [(message.tool_call_id, text_of(message.content), False)] if is_answer else []


def _function_call(function: _Function) -> Recorded:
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
