"""trajctl diff: the paths that differ, or a patch."""

import os
import sys
from typing import Any

import click

from trajcache.cli.actions import together
from trajcache.cli.frame import Session, command, complete_target
from trajcache.client.results import Change, LogEntry

_MARKS = {"added": "A", "removed": "D", "modified": "M", "touched": "T"}
patch_options = together(
    click.option("-p", "--patch", is_flag=True, help="Print a patch that `git apply` takes."),
    click.option(
        "--folder",
        default="",
        metavar="PATH",
        help="Patch this folder. [default: the repository that holds the working directory]",
    ),
    click.option(
        "--exclude", metavar="GLOB", multiple=True, help="Leave this path or name out of the patch."
    ),
)


def change_line(change: Change) -> str:
    return f"{_MARKS[change.kind]} {os.fsdecode(change.path)}"


def before_step(step: LogEntry) -> str:
    return f"{step.result.branch}@{step.result.index - 1}"


def read_patch(session: Session, old: str, new: str, folder: str, exclude: tuple[str, ...]) -> dict[str, Any]:
    """For `--json`."""
    notes: list[str] = []
    patch = session.client.patch(old, new, folder, exclude=exclude, on_note=notes.append)
    return {"patch": patch, "notes": notes}


def print_patch(session: Session, old: str, new: str, folder: str, exclude: tuple[str, ...]) -> bool:
    """Returns whether there was any. A terminal is only told which binary files differ."""
    printed = False
    for chunk in session.client.patch_chunks(
        old, new, folder, exclude=exclude, text_only=sys.stdout.isatty(), on_note=session.note
    ):
        session.relay("stdout", chunk)
        printed = True
    return printed


@command()
@click.argument("old", shell_complete=complete_target)
@click.argument("new", required=False, shell_complete=complete_target)
@patch_options
@click.option("--times", is_flag=True, help="Also list paths that differ only in their time.")
@click.option("--exit-code", is_flag=True, help="Exit with 1 if anything differs.")
def diff(
    session: Session,
    old: str,
    new: str | None,
    patch: bool,
    folder: str,
    exclude: tuple[str, ...],
    times: bool,
    exit_code: bool,
) -> int:
    """List the paths that were added (A), deleted (D), modified (M) or only touched (T), or print a patch.

    With one branch, compare its start and its head. With BRANCH@N alone, show what that step changed.

    Examples:
      trajctl diff "$branch"
      trajctl diff "$branch@2" "$branch@3"
      trajctl diff -p base "$branch" --folder /testbed --exclude __pycache__ > fix.patch
    """
    patch = patch or bool(folder or exclude)
    if patch and times:
        raise click.UsageError("a patch holds no times; leave out --times")
    if new is None:
        old, new = _ends(session, old)
    if not patch:
        changes = session.client.diff(old, new, times=times)
        session.answer({"changes": changes}, *map(change_line, changes))
        differs = bool(changes)
    elif session.json:
        session.answer(found := read_patch(session, old, new, folder, exclude))
        differs = bool(found["patch"])
    else:
        differs = print_patch(session, old, new, folder, exclude)
    return int(exit_code and differs)


def _ends(session: Session, target: str) -> tuple[str, str]:
    if branch := session.client.describe(target).branch:
        return branch.base, target
    if "@" in target and (steps := session.client.log(target, output=False, last=1)):
        return before_step(steps[0]), steps[0].result.state
    raise click.UsageError("give two targets, or one branch, or one step")
