"""trajctl show: a state, a branch, or one step."""

import os
import shlex

import click
from msgspec.structs import asdict

from trajcache.cli.actions import action_text
from trajcache.cli.diff import before_step, change_line, patch_options, print_patch, read_patch
from trajcache.cli.frame import Session, command, target_argument
from trajcache.client.results import Description, LogEntry
from trajcache.text.display import seconds_text, size_text, time_text


@command()
@target_argument
@patch_options
def show(session: Session, target: str, patch: bool, folder: str, exclude: tuple[str, ...]) -> None:
    """Say what TARGET is: its state, how steps run in it, and its branch if it is one.

    For BRANCH@N, also print that step's command, its output and the paths that it changed.

    Examples:
      trajctl show base
      trajctl show "$branch@3" -p
    """
    client = session.client
    found, patch = client.describe(target), patch or bool(folder or exclude)
    steps = client.log(target, last=1) if "@" in target else []
    if not steps:
        if patch:
            raise click.UsageError("only a step has a patch; give BRANCH@N, from 1, or use `trajctl diff -p`")
        session.table(found, _state_rows(found))
        return
    step, old, new = steps[0], before_step(steps[0]), steps[0].result.state
    changes = client.diff(old, new)
    if session.json:
        patched = read_patch(session, old, new, folder, exclude) if patch else {}
        session.answer(asdict(found) | {"step": step, "changes": changes} | patched)
        return
    session.table(found, _state_rows(found) + _step_rows(step))
    typed = os.fsencode(action_text(step.action, whole=True))
    for heading, text in ("command", typed), ("stdout", step.result.stdout), ("stderr", step.result.stderr):
        if text:
            session.lines(["", f"{heading}:"])
            session.relay("stdout", text.removesuffix(b"\n") + b"\n")
    session.lines(["", "changes:" if changes else "no file changed", *map(change_line, changes)])
    if patch and changes:
        session.lines([""])
        print_patch(session, old, new, folder, exclude)


def _state_rows(found: Description) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [
        ("state", found.state),
        ("content", found.content),
        ("root", found.root_kind),
        ("size", f"{found.entries:,} entries, {size_text(found.size)}"),
        ("cwd", found.cwd),
        ("user", found.user),
        ("entrypoint", shlex.join(found.entrypoint)),
        ("command", shlex.join(found.command)),
        *(("env", name + b"=" + value) for name, value in found.env.items()),
        *(("entropy", f"{os.fsdecode(path)}={policy}") for path, policy in found.entropy.items()),
        *(("fingerprint", f"{part}: {value}") for part, value in found.fingerprint.items()),
    ]
    if branch := found.branch:
        rows += [
            ("branch", branch.id),
            ("base", branch.base),
            ("steps", str(branch.length)),
            ("forked from", branch.parent and f"{branch.parent}@{branch.forked_at}"),
            ("reuse", branch.reuse),
            ("created", time_text(branch.created_ns)),
            ("live", branch.live and "processes are running"),
            ("released", branch.released and "yes"),
            ("inexact", branch.inexact),
        ]
    return [row for row in rows if row[1]]


def _step_rows(step: LogEntry) -> list[tuple[str, object]]:
    action, result = step.action, step.result
    rows: list[tuple[str, object]] = [
        ("step", f"{result.branch}@{result.index}"),
        ("owner", step.owner),
        ("ended", time_text(step.time_ns)),
        ("status", f"{result.status}: {result.reason}"),
        ("exit", str(result.exit_code) if result.ending == "exited" else result.ending),
        ("time", seconds_text(result.duration)),
        ("step's cwd", action.cwd),
        ("step's user", action.user),
        *(
            ("step's env", b"unset " + name if value is None else name + b"=" + value)
            for name, value in action.env.items()
        ),
        ("secrets", " ".join(action.secrets)),
        ("network", action.network and "allowed"),
    ]
    return [row for row in rows if row[1]]
