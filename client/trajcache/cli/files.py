"""The commands that read and write a target's files without a mount."""

import os
import stat
import sys
from contextlib import suppress
from typing import get_args

import click

from trajcache.cli.actions import job_options
from trajcache.cli.frame import Session, command, complete_target, target_argument
from trajcache.client.files import ExportFormat
from trajcache.client.results import FileInfo
from trajcache.errors import NotFound
from trajcache.text.display import size_text, time_text


def _split(session: Session, word: str) -> tuple[str, str] | None:
    """TARGET:PATH as its two parts, or None for a path of this machine. A tag may hold colons too."""
    if word.startswith((".", "/", "~", ":")) or ":" not in word:
        return None
    tags = session.client.tags() if word.count(":") > 1 else {}
    target = max((tag for tag in tags if word.startswith(tag + ":")), key=len, default=word.partition(":")[0])
    return target, word[len(target) + 1 :]


def _long_line(info: FileInfo) -> bytes:
    details = (
        f"{stat.filemode(info.mode)} {info.uid:>5} {info.gid:>5} {info.size:>10} {time_text(info.mtime_ns)} "
    )
    return details.encode() + info.path + (b" -> " + info.symlink_target if info.symlink_target else b"")


@command()
@target_argument
@click.argument("path", required=False)
@click.option("-l", "--long", is_flag=True, help="Show mode, owner, size and time.")
@click.option("-R", "-r", "--recursive", is_flag=True, help="List everything below.")
def ls(session: Session, target: str, path: str | None, long: bool, recursive: bool) -> None:
    """List a folder of TARGET, by default its top. TARGET:PATH works too.

    Examples:
      trajctl ls base
      trajctl ls -l "$branch" src
    """
    if path is None:
        parts = _split(session, target)
        target, path = parts if parts and target not in session.client.tags() else (target, "")
    files = session.client.ls(target, path, recursive=recursive)
    if session.json:
        session.answer({"files": files})
    else:
        session.lines(_long_line(info) if long else info.path for info in files)


@command()
@target_argument
@click.argument("paths", nargs=-1, metavar="PATH...")
def cat(session: Session, target: str, paths: tuple[str, ...]) -> None:
    """Print files of TARGET. TARGET:PATH works too.

    Examples:
      trajctl cat base Makefile
      trajctl cat "$branch@3:src/main.py"
    """
    if not paths:
        if not (parts := _split(session, target)):
            raise click.UsageError("missing PATH")
        target, paths = parts[0], (parts[1],)
    if session.json:
        files = [
            {"path": os.fsencode(path), "data": session.client.read_file(target, path)} for path in paths
        ]
        session.answer({"files": files})
        return
    for path in paths:
        for chunk in session.client.read_chunks(target, path):
            session.relay("stdout", chunk)


def _landing(source: str, destination: str) -> str:
    """As with `cp -r`: into a folder, which ends in a slash, under the source's own name, unless that is `.`."""
    name = os.path.basename(source.rstrip("/"))
    return (
        os.path.join(destination, name)
        if destination.endswith("/") and name not in ("", ".", "..")
        else destination
    )


@command()
@click.argument("source", type=click.Path(readable=False))
@click.argument("destination", type=click.Path(readable=False))
def cp(session: Session, source: str, destination: str) -> None:
    """Copy a file or folder into or out of a target, written TARGET:PATH. It places things as `cp -r` does.

    Copying in is one step, which advances a branch and prints the new state id. Copying out follows no symlink below
    DESTINATION and makes nothing setuid. Start a path of this machine with ./ if it holds a colon.

    Examples:
      trajctl cp fix.patch "$branch:/tmp/"
      trajctl cp "$branch:build" ./out
    """
    client = session.client
    inside, into = _split(session, source), _split(session, destination)
    with session.progress(f"copying {source}"):
        if inside and not into:
            target, path = inside
            if destination.endswith("/"):
                client.stat(target, path)
                os.makedirs(destination, exist_ok=True)
            # With a slash, a link that the user named leads to its folder.
            landing = _landing(
                path, os.path.join(destination, "") if os.path.isdir(destination) else destination
            )
            skipped = client.get(target, path, landing)
            for left_out in skipped:
                session.note(f"left out {os.fsdecode(left_out) or path}: not a file, a folder or a symlink")
            session.answer({"path": os.fsencode(landing), "skipped": skipped})
        elif into and not inside:
            target, path = into
            with suppress(NotFound):
                if client.stat(target, path or ".").is_dir:
                    path = os.path.join(path or ".", "")
            result = client.put(target, source, _landing(source, path))
            session.answer(result, result.state)
        else:
            raise click.UsageError("exactly one of SOURCE and DESTINATION must be TARGET:PATH")


@command()
@click.argument("target", required=False, shell_complete=complete_target)
@job_options
@click.option("--format", type=click.Choice(get_args(ExportFormat)), default="tar", show_default=True)
@click.option(
    "-o", "--output", default="-", type=click.Path(readable=False), help="[default: standard output]"
)
@click.option("--tree", is_flag=True, help="Export the branch's whole family, not only its own steps.")
@click.option(
    "--rights",
    "--allow",
    metavar="RIGHT,...",
    multiple=True,
    help="Grant hosted_evaluation, training, redistribution_original or redistribution_transformed.",
)
@click.option("--reconstruct-views", is_flag=True, help="Train on steps whose State View was not recorded.")
@click.option("--patches", is_flag=True, help="In a bundle, add the lines that each step changed.")
def export(
    session: Session,
    target: str | None,
    job: str,
    task: str,
    format: ExportFormat,
    output: str,
    tree: bool,
    rights: tuple[str, ...],
    reconstruct_views: bool,
    patches: bool,
) -> None:
    """Write TARGET's files as tar or oci, or its history as a bundle, an episode, atif or chat.

    The formats stdout and stderr take an execution id. The file appears whole or not at all.
    In place of TARGET, --job and --task choose rollouts.

    Examples:
      trajctl export "$branch" -o files.tar
      trajctl export "$branch" --format bundle --tree -o rollouts.json
      trajctl export "$branch" --format chat --rights training -o chat.jsonl
      trajctl export --job nightly --format chat --rights training -o chat.jsonl
    """
    if not (subject := target or job or task):
        raise click.UsageError("give TARGET, --job or --task")
    if output == "-" and (session.json or sys.stdout.isatty()):
        raise click.UsageError("name a file with -o" + ("" if session.json else ", or use a pipe"))
    with (
        session.progress(f"exporting {subject[:16]}") as update,
        open(sys.stdout.fileno(), "wb", closefd=False) as stdout,
    ):
        size = session.client.export(
            target,
            stdout if output == "-" else output,
            format=format,
            tree=tree,
            rights=[right.strip() for listed in rights for right in listed.split(",")],
            reconstruct_views=reconstruct_views,
            patches=patches,
            job=job,
            task=task,
            on_note=session.note,
            on_progress=lambda size: update(size_text(size)),
        )
    session.answer({"path": os.fsencode(output), "format": format, "size": size})
