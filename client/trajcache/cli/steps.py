"""Running and looking up single steps."""

import posixpath
import re
import shlex
import sys
from typing import Any, get_args

import click

from trajcache.actions import Reuse
from trajcache.cli.actions import action_options, is_step, read_action
from trajcache.cli.frame import Session, command, target_argument, with_way_out
from trajcache.client.forking import POLICIES
from trajcache.client.host_files import replacing
from trajcache.history import Owner
from trajcache.text.display import seconds_text

_reuse = click.option("--reuse", type=click.Choice(POLICIES), help="When a recorded result may stand in.")
_INTERPRETER = re.compile(r"(ba|da|z|fi|a)?sh|i?python[\d.]*|node|irb|sqlite3|psql")


def _is_bare_interpreter(argv: tuple[str, ...]) -> bool:
    """Whether the command does nothing but wait for what is typed."""
    return bool(argv and _INTERPRETER.fullmatch(posixpath.basename(argv[0]))) and set(argv[1:]) <= {
        "-i",
        "-l",
    }


@command("exec", failure_status=125)
@target_argument
@_reuse
@click.option("--owner", type=click.Choice(get_args(Owner)), help="Whose step it is. [default: agent]")
@click.option("--call-id", metavar="ID", help="A name by which `interrupt` can end this command alone.")
@click.option("-v", "--verbose", is_flag=True, help="Say on standard error whether it was a hit, and why.")
@action_options
def exec_(
    session: Session,
    target: str,
    reuse: Reuse | None,
    owner: Owner | None,
    call_id: str | None,
    verbose: bool,
    **action: Any,
) -> int:
    """Run or reuse one step. A branch advances; any other TARGET gets a throwaway branch.

    The command's output and exit code pass through. 125 means that trajctl itself failed.

    Examples:
      trajctl exec "$branch" -- make test
      trajctl exec "$branch" --network --reuse first -- pip install requests
      trajctl exec "$branch" -i -- git apply < fix.patch
      trajctl exec "$branch" --tool read_file --args '{"path": "Makefile"}'
    """
    wants_terminal = sys.stdin.isatty() and not session.json
    if wants_terminal and (action["stdin"] or _is_bare_interpreter(action["argv"])):
        again = shlex.join(["trajctl", "shell", target, "--", *action["argv"]])
        session.note(
            f"trajctl: a step has no terminal, and gets its input all at once; to type, use: {again}"
        )
    options = read_action(action)
    argv, tool, args = options.pop("argv"), options.pop("tool"), options.pop("args")
    options |= {
        "reuse": reuse,
        "owner": owner,
        "call_id": call_id,
        "on_output": None if session.json else session.relay,
        "keep_output": session.json,
    }
    client = session.client
    result = client.call(target, tool, args, **options) if tool else client.exec(target, argv, **options)
    session.answer(result)
    if result.ending != "exited" and not session.json:
        session.note(f"trajctl: {result.ending}; {result.reason}")
    elif verbose:
        session.note(f"{result.status} ({seconds_text(result.duration)}): {result.reason}")
        session.note(f"state {result.state}")
    if result.exit_code == 127 and len(argv) == 1 and " " in argv[0] and not session.json:
        session.note(
            "trajctl: the command is run with no shell; give its words apart, or use: -- sh -c 'LINE'"
        )
    if result.ending == "fault" or not 0 <= result.exit_code < 256:
        return 125
    return result.exit_code or (0 if result.ok else 125)


@command()
@click.argument("query", metavar="RECIPE|NAME|TARGET", type=click.Path(readable=False))
@_reuse
@click.option("--runtime", default="", metavar="LABEL", help="Find steps that `commit --runtime` recorded.")
@click.option("--stdout", "stdout_file", type=click.Path(), help="On a hit, write the step's output here.")
@click.option("--stderr", "stderr_file", type=click.Path(), help="On a hit, write its errors here.")
@action_options
def lookup(
    session: Session,
    query: str,
    reuse: Reuse | None,
    runtime: str,
    stdout_file: str | None,
    stderr_file: str | None,
    **action: Any,
) -> int:
    """Print the state id that a recipe, a name or one step would give. Runs nothing; exits with 1 on a miss.

    Examples:
      trajctl lookup setup.json
      trajctl lookup base -- cat Makefile
      trajctl lookup base --runtime podman-4.3 --reuse confirmed --stdout out.txt -- make test
    """
    if is_step(action, reuse, runtime, stdout_file, stderr_file):
        found = session.client.lookup_step(query, runtime=runtime, reuse=reuse, **read_action(action))
    else:
        found = session.client.lookup(query)
    session.answer(found, *([found.state] if found else []))
    if result := found.result:
        for path, data in ((stdout_file, result.stdout), (stderr_file, result.stderr)):
            if path:
                with replacing(path) as file:
                    file.write(data)
        if result.exit_code and not session.json:
            session.note(f"the step exited with {result.exit_code}")
    if not found and not session.json:
        session.note(f"miss: {with_way_out(found.reason, [query])}")
    return 0 if found else 1
