"""The options that describe a step, for the commands that run, look up or record one."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from trajcache.actions import EXEC_TOOL, Action
from trajcache.cli.frame import duration_option
from trajcache.errors import InvalidInput
from trajcache.text import documents
from trajcache.text.quantities import parse_size
from trajcache.wire import MAX_MESSAGE_BYTES

F = TypeVar("F", bound=Callable[..., Any])

_MOST_STDIN = MAX_MESSAGE_BYTES - (1 << 20)


def size_option(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    return None if text is None else parse_size(text)


def pairs(words: Iterable[str], shape: str, split: Any = str.partition) -> dict[str, str]:
    found = {}
    for word in words:
        name, equals, value = split(word, "=")
        if not name or not equals:
            raise click.UsageError(f"{word[:100]!r} is not {shape}")
        found[name] = value
    return found


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def add(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return add


job_options = together(
    click.option("--job", default="", metavar="NAME", help="The rollouts of this job; see `trajctl jobs`."),
    click.option("--task", default="", metavar="NAME", help="The rollouts of this task."),
)
# Those that also suit an interactive command, which passes them to `read_surroundings`.
surroundings_options = together(
    click.option("--cwd", metavar="DIR", help="The working directory in the sandbox."),
    click.option("-e", "--env", metavar="K=V", multiple=True, help="Set a variable."),
    click.option("-u", "--unset", metavar="K", multiple=True, help="Unset a variable."),
    click.option(
        "--secret", "secrets", metavar="K", multiple=True, help="Pass a variable of yours, unstored."
    ),
    click.option("--user", metavar="USER[:GROUP]", help="Run as this user of the image."),
    click.option("--network", is_flag=True, help="Allow the network."),
    click.option(
        "--timeout", metavar="TIME", callback=duration_option, help="End the step after this long: 90, 10m."
    ),
    click.option(
        "--memory", "memory_bytes", metavar="SIZE", callback=size_option, help="Cap memory, such as 4G."
    ),
    click.option("--processes", type=int, metavar="N", help="Cap the number of processes."),
    click.option("--cpus", type=float, metavar="N", help="Cap CPU time, in cores, such as 1.5."),
)
# The command takes them as `**action`, and passes that to `read_action`.
action_options = together(
    click.argument("argv", nargs=-1, metavar="[-- ARGV...]"),
    click.option("--tool", metavar="NAME", help="Call a declared tool in place of ARGV."),
    click.option("--args", metavar="JSON", help="The tool's arguments, as an object."),
    surroundings_options,
    click.option(
        "--session", "shell_session", metavar="NAME", help="Run ARGV as shell text in this session."
    ),
    click.option(
        "-i", "--stdin", is_flag=True, help="Read standard input to its end, and give it to the step."
    ),
    click.option("--merge-stderr", is_flag=True, help="Send standard error into standard output, in order."),
    click.option(
        "--max-written", "written_bytes", metavar="SIZE", callback=size_option, help="Cap bytes written."
    ),
    click.option("--max-output", "output_bytes", metavar="SIZE", callback=size_option, help="Cap output."),
)


def read_surroundings(options: dict[str, Any]) -> dict[str, Any]:
    env, unset = pairs(options["env"], "K=V"), options["unset"]
    if both := env.keys() & set(unset):
        raise click.UsageError(f"{min(both)[:100]} is both set and unset")
    return {name: value for name, value in options.items() if name != "unset"} | {
        "env": env | dict.fromkeys(unset)
    }


def is_step(action: dict[str, Any], *others: object) -> bool:
    """`others` are the command's own options that mean nothing without a step."""
    if action["argv"] or action["tool"]:
        return True
    if any(action.values()) or any(others):
        raise click.UsageError("give the step after --, or with --tool")
    return False


def read_action(action: dict[str, Any]) -> dict[str, Any]:
    """Keywords for the client: `argv`, `tool`, `args` and the options."""
    if not is_step(action):
        raise click.UsageError("give the command after --, or a tool with --tool")
    if action["argv"] and (action["tool"] or action["args"]):
        raise click.UsageError("give a command, or --tool and --args, not both")
    args = None
    if action["args"] is not None:
        args = documents.parse(os.fsencode(action["args"]), "--args")
        if not isinstance(args, dict):
            raise InvalidInput(f"--args: not a JSON object, such as {json.dumps({'path': 'README.md'})}")
        documents.check_values(args, "--args")
    stdin = sys.stdin.buffer.read(_MOST_STDIN + 1) if action["stdin"] else b""
    if len(stdin) > _MOST_STDIN:
        raise InvalidInput(f"standard input is over {_MOST_STDIN >> 20} MiB; copy it in with `trajctl cp`")
    action = dict(action)
    action["session"] = action.pop("shell_session")
    if action["session"] and action["argv"]:
        action["tool"], args, action["argv"] = "sh", {"command": " ".join(action["argv"])}, ()
    return read_surroundings(action) | {"args": args, "stdin": stdin}


def _quoted(word: str) -> str:
    return f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word)


def action_text(action: Action, *, whole: bool = False) -> str:
    """A step as it was typed, in a few words unless `whole`."""
    if action.tool == EXEC_TOOL:
        text = " ".join(_quoted(os.fsdecode(word)) for word in action.argv)
    elif action.tool == "sh":
        text = str(action.args.get("command"))
    else:
        text = f"{action.tool} {json.dumps(action.args, ensure_ascii=False)}" if action.args else action.tool
    text = f"[{action.session}] {text}" if action.session else text
    text = f"start {text}" if action.background else text
    return text if whole or len(text) <= 120 else text[:117] + "..."
