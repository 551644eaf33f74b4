"""Calls that a model wrote into the text of its reply, for agents that do not use function calling."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

from trajcache.trajectories.recorded import Recorded, shell_call

_FENCED = re.compile(r"```(?:bash|mswea_bash_command)[ \t\r]*\n(.*?)\r?\n```", re.DOTALL)
_KEYSTROKES = re.compile(r"<keystrokes(?: [^<>]*)?>(.*?)</keystrokes>", re.DOTALL)
_FUNCTION = re.compile(r"<function=([\w.-]+)>")
_PARAMETER = re.compile(r"<parameter=([\w.-]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_OBJECT_START = re.compile(r'\{\s*"')
_MOST_OBJECTS_TRIED = 8
_decode = json.JSONDecoder(strict=False).raw_decode
# Terminus answers so, and runs nothing, when a reply does not follow its format.
NOT_PARSED = "Previous response had parsing errors"


def fenced_call(text: str) -> list[Recorded]:
    """mini-swe-agent runs nothing when a reply has several blocks."""
    blocks = _FENCED.findall(_up_to_last("\n```", text))
    return [shell_call(blocks[0].strip())] if len(blocks) == 1 else []


def marked_calls(text: str) -> list[Recorded]:
    """The JSON or XML commands of Terminus, or the one function call of OpenHands."""
    if (commands := _json_commands(text)) is not None:
        return [Recorded("bash_command", each) for each in commands if isinstance(each, dict)]
    if typed := _KEYSTROKES.findall(_up_to_last("</keystrokes>", text.partition("<commands>")[2])):
        return [Recorded("bash_command", {"keystrokes": keys}) for keys in typed]
    if function := _FUNCTION.search(text):
        body = text[function.end() :].partition("</function>")[0]
        return [Recorded(function[1], dict(_PARAMETER.findall(_up_to_last("</parameter>", body))))]
    return []


def _json_commands(text: str) -> list[Any] | None:
    for start in islice(_OBJECT_START.finditer(text), _MOST_OBJECTS_TRIED if '"keystrokes"' in text else 0):
        with suppress(ValueError, RecursionError):
            if isinstance(commands := _decode(text, start.start())[0].get("commands"), list):
                return commands
    return None


def _up_to_last(closing: str, text: str) -> str:
    """So that openings which are never closed do not each search to the end."""
    before, found, _ = text.rpartition(closing)
    return before + found
