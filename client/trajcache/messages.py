"""Chat messages in OpenAI's shape, which is how State Views and replies are recorded."""

import json
from typing import Any

from trajcache.errors import InvalidInput

Message = dict[str, Any]


def messages_in(view: Any) -> list[Message] | None:
    """A State View's messages, if it is a list of them or an object that has one."""
    found = view.get("messages") if isinstance(view, dict) else view
    if not isinstance(found, list | tuple):
        return None
    shaped = all(isinstance(item, dict) and isinstance(item.get("role"), str) for item in found)
    return list(found) if shaped else None


def assistant_message(reply: Any) -> Message:
    return {"role": "assistant"} | (reply if isinstance(reply, dict) else {"content": reply})


def check_reply(reply: Any) -> None:
    message = assistant_message(reply)
    has_answer = message.keys() & {"content", "tool_calls", "reasoning_content"}
    if not isinstance(reply, str | dict) or message["role"] != "assistant" or not has_answer:
        raise InvalidInput('a reply is text, or one assistant message such as {"content": "Done."}')
    if not isinstance(message.get("content"), str | list | None):
        raise InvalidInput("a reply's content is text, a list of parts or null")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or len(calls) != len(tool_calls_of(message)):
        raise InvalidInput(
            'each of a reply\'s tool_calls is like {"id": "1", "function": {"name": "bash", "arguments": "{}"}}'
        )


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json_text(arguments)}}


def tool_calls_of(message: Message) -> list[dict[str, Any]]:
    """Those that name a function."""
    calls = message.get("tool_calls")
    return [
        call
        for call in (calls if isinstance(calls, list) else ())
        if isinstance(call, dict)
        and isinstance(call.get("function"), dict)
        and isinstance(call["function"].get("name"), str)
    ]


def json_text(value: Any) -> str:
    """As text, an object keeps the order of its keys, which a model's tokens depend on."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def json_value(text: Any) -> Any:
    """What `json_text` was given, or the text itself if it is not JSON."""
    try:
        value = json.loads(text) if isinstance(text, str) else text
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return text
    return value


def with_text_arguments(message: Message) -> Message:
    if not (calls := tool_calls_of(message)) or len(calls) != len(message["tool_calls"]):
        return message
    spelled = [
        call
        | {"function": call["function"] | {"arguments": json_text(call["function"].get("arguments", {}))}}
        for call in calls
    ]
    return message | {"tool_calls": spelled}


def gist_of(message: Message) -> str:
    """Its text, or else its calls."""
    calls = (call["function"] for call in tool_calls_of(message))
    return json_text(message.get("content") or "") or ", ".join(
        f"{call['name']}({json_text(call.get('arguments', ''))})" for call in calls
    )
