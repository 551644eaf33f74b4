"""From another agent's tool call to the action that does the same here."""

import json
from typing import Any

from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.tools import Toolbox
from trajcache.tools.shipped import SHELL_TOOL

_SHELLS = frozenset(
    {"sh", "bash", "shell", "terminal", "execute_bash", "exec_command", "shell_command", "run_command"}
    | {"run_shell_command", "run_terminal_cmd", "bash_command", "local_shell", "exec"}
)
_EDITORS = frozenset({"str_replace_editor", "str_replace_based_edit_tool", "file_editor"})
# Calls that never reach the sandbox, and arguments that only narrate.
_TALK = frozenset(
    {"finish", "think", "mark_task_complete", "task_tracker", "task_tracking", "todowrite", "update_plan"}
)
# Spelled exactly, as another agent's `task` may well do something. A subagent's own calls are recorded apart.
_CLAUDE_CODE_TALK = frozenset(
    {"Task", "Agent", "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "Skill", "ToolSearch", "WebSearch"}
    | {"WebFetch", "TodoRead", "TaskCreate", "TaskUpdate", "TaskGet", "TaskList"}
)
_NARRATION = frozenset({"thought", "security_risk", "confirmation_state", "explanation"})
# Arguments by which a read shows only a part of what the action here prints.
_NARROWING = ("view_range", "offset", "limit", "pages", "head_limit", "type", "multiline")

_EDIT = """\
import sys
path, old, new, line = sys.argv[1:5]
text = open(path, newline="").read()
if line:
    lines = text.split("\\n")
    lines.insert(int(line), new)
    text = "\\n".join(lines)
elif text.count(old) == 1 or (old in text and sys.argv[5:] == ["all"]):
    text = text.replace(old, new)
else:
    sys.exit(f"{path}: the old text occurs {text.count(old)} times")
open(path, "w", newline="").write(text)
"""
_GLOB = """\
import glob, os, sys
print(*sorted(glob.glob(os.path.join(*sys.argv[1:]), recursive=True)), sep="\\n")
"""


def translate(tool: str, arguments: dict[str, Any], toolbox: Toolbox) -> Action | None:
    """None for a call that does not reach the sandbox. An unknown tool keeps its name and earns nothing."""
    defined = toolbox.parameters(tool) if tool in toolbox.tools else None
    arguments = {
        name: value for name, value in arguments.items() if name not in _NARRATION or name in (defined or ())
    }
    action = None
    if defined is None or tool in ("exec", SHELL_TOOL):
        if tool.lower() in _TALK or tool in _CLAUDE_CODE_TALK:
            return None
        if tool.lower() in _SHELLS:
            action = _shell(arguments)
        elif tool in _EDITORS:
            action = _told_apart(_editor(arguments), arguments)
        elif tool == "apply_patch" and isinstance(patch := arguments.get("input"), str):
            action = _program(tool, patch)
        else:
            action = _told_apart(_claude_code(tool, arguments), arguments)
    return action or Action(tool=tool, args=arguments)


def _told_apart(action: Action | None, arguments: dict[str, Any]) -> Action | None:
    """Reads of different parts of a file are different calls, and one must not count as a hit for another."""
    part = {name: arguments[name] for name in _NARROWING if arguments.get(name)}
    return replace(action, env={b"TRAJCACHE_PART": json.dumps(part).encode()}) if action and part else action


def _shell(arguments: dict[str, Any]) -> Action | None:
    command = next((arguments[name] for name in ("command", "cmd", "argv") if name in arguments), None)
    keys = arguments.get("keystrokes")
    if isinstance(keys, str) and keys.endswith("\n") and keys.strip():
        command = keys.removesuffix("\n")
    if arguments.get("is_input") in (True, "true"):
        return None
    cwd = str(arguments.get("workdir") or arguments.get("cwd") or "").encode()
    if isinstance(command, str):
        return Action(tool=SHELL_TOOL, args={"command": command}, cwd=cwd)
    if command and isinstance(command, list):
        return replace(_program(*command), cwd=cwd)
    return None


def _editor(arguments: dict[str, Any]) -> Action | None:
    command, path = arguments.get("command"), arguments.get("path")
    if command == "view":
        return Action(tool="read_file", args={"path": path})
    if command == "create":
        return Action(tool="write_file", args={"path": path, "content": arguments.get("file_text")})
    if command in ("str_replace", "insert"):
        line = arguments.get("insert_line") if command == "insert" else ""
        new = arguments.get("new_str") or arguments.get("insert_text") or ""
        return _program("python3", "-c", _EDIT, path, arguments.get("old_str") or "", new, line)
    return None


def _claude_code(tool: str, arguments: dict[str, Any]) -> Action | None:
    path, pattern, folder = arguments.get("file_path"), arguments.get("pattern"), arguments.get("path") or "."
    if tool == "Read" and path:
        return Action(tool="read_file", args={"path": path})
    if tool == "Write" and path:
        return Action(tool="write_file", args={"path": path, "content": arguments.get("content")})
    if tool == "Edit" and path:
        old, new = (arguments.get(name) or "" for name in ("old_string", "new_string"))
        return _program(
            "python3", "-c", _EDIT, path, old, new, "", *["all"] * bool(arguments.get("replace_all"))
        )
    if tool == "Glob" and pattern:
        return _program("python3", "-c", _GLOB, folder, pattern)
    if tool == "Grep" and pattern:
        options = [{"content": "-H", "count": "-c"}.get(str(arguments.get("output_mode")), "-l")]
        options += [flag for flag in ("-i", "-n") if arguments.get(flag)]
        options += [f"{flag}{arguments[flag]}" for flag in ("-A", "-B", "-C") if arguments.get(flag)]
        options += [f"--include={glob}" for glob in [arguments.get("glob")] if glob]
        return _program("grep", "-rE", *options, "--", pattern, folder)
    return None


def _program(*words: object) -> Action:
    return Action(argv=tuple(str(word).encode() for word in words))
