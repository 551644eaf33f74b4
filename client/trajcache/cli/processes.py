"""`trajctl shell` and `trajctl forward`."""

import contextlib
import logging
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from typing import Any

import click

from trajcache.cli.actions import read_surroundings, surroundings_options
from trajcache.cli.frame import Session, command, complete_target, target_argument
from trajcache.client.branches import Branch
from trajcache.client.processes import Process, start_message
from trajcache.errors import Refused, TrajCacheError

# The copy keeps the history, so it must not pass for one of the job's rollouts.
_JOB = "trajctl-shell"
_BEST_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")


@command(failure_status=125)
@target_argument
@click.argument("argv", nargs=-1, metavar="[-- ARGV...]")
@click.option("--in-place", is_flag=True, help="Work in the branch itself, which keeps what you change.")
@surroundings_options
def shell(session: Session, target: str, argv: tuple[str, ...], in_place: bool, **options: Any) -> int:
    """Open an interactive shell, or run ARGV on a terminal, in a throwaway copy of TARGET.

    The exit code passes through. 125 means that trajctl itself failed.

    Examples:
      trajctl shell "$branch@12"             # look around as things were after step 12
      trajctl shell base --network -- python3
    """
    options = read_surroundings(options)
    size = _terminal_size()
    if size:
        options["env"] = {"TERM": _portable_terminal_type()} | options["env"]
    start = start_message(target, argv or _BEST_SHELL, size or False, **options)
    if not in_place:
        start.branch, start.release_branch = _throwaway_copy(session, target).id, True
    with (
        Process(session.connection, start, _draw if size else session.relay) as process,
        _passing_keys(process, bool(size)),
    ):
        threading.Thread(target=_pass_input, args=(process,), daemon=True).start()
        exit_code = process.wait()
    if process.ending != "exited":
        session.note(f"trajctl: {process.ending}")
    return exit_code


@command()
@click.argument("branch", shell_complete=complete_target)
@click.argument("port", type=int)
@click.option("--local-port", type=int, default=0, metavar="N", help="The port to listen on. [default: any]")
def forward(session: Session, branch: str, port: int, local_port: int) -> None:
    """Print an address on this machine's loopback that leads to PORT in BRANCH, and serve it until interrupted.

    Examples:
      trajctl forward "$branch" 8000 --local-port 8000
    """
    logging.basicConfig(format="trajctl: %(message)s")
    logging.getLogger("trajcache").setLevel(logging.INFO)
    with session.client.forward(branch, port, local_port=local_port) as (host, number):
        session.answer({"host": host, "port": number}, f"{host}:{number}")
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()


def _throwaway_copy(session: Session, target: str) -> Branch:
    try:
        return session.client.branch(target, job=_JOB)[0]
    except Refused as refusal:
        copy = session.client.branch(target, files_only=True, job=_JOB)[0]
        session.note(f"trajctl: this shell has the files alone: {str(refusal).partition('; fork it')[0]}")
        return copy


def _draw(_: object, data: bytes) -> None:
    """Unlike a step's output, this keeps its control sequences, since they are what draws the screen."""
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _terminal_size() -> tuple[int, int] | None:
    if not sys.stdin.isatty():
        return None
    rows, columns = termios.tcgetwinsize(sys.stdin)
    return rows or 24, columns or 80


def _portable_terminal_type() -> str:
    """An image seldom knows the caller's own type, such as tmux-256color or xterm-kitty."""
    own = os.environ.get("TERM", "")
    return "dumb" if own == "dumb" else "xterm-256color" if "256" in own else "xterm"


@contextlib.contextmanager
def _passing_keys(process: Process, has_terminal: bool) -> Iterator[None]:
    """Every key, Ctrl-C too, goes to the process, and so does a change of the window's size."""
    if not has_terminal:
        yield
        return
    settings = termios.tcgetattr(sys.stdin)
    signal.signal(signal.SIGWINCH, lambda *_: process.resize(*(_terminal_size() or (24, 80))))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    tty.setraw(sys.stdin, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, settings)


def _pass_input(process: Process) -> None:
    with contextlib.suppress(OSError, TrajCacheError):
        while data := os.read(sys.stdin.fileno(), 1 << 16):
            process.write(data)
            process.drain()
    process.end_input()
