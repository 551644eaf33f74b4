"""Tools for running commands in sandboxes and looking at what they leave."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tests.support import CHECKOUT
from trajcache.actions import Limits
from trajcached.sandbox import Command, Finish, Sandbox

ORDINARY_UID = 65534


class Ran(NamedTuple):
    finish: Finish
    out: str
    err: str


def run_in_detail(
    sandbox: Sandbox, script: str | list[str], *, limits=None, written=None, stops=(), **options
) -> Ran:
    argv = ["sh", "-c", script] if isinstance(script, str) else script
    streams = {1: bytearray(), 2: bytearray()}
    command = Command([os.fsencode(word) for word in argv], limits=limits or Limits(), **options)
    finish = sandbox.run(command, lambda number, data: streams[number].extend(data), written, stops)
    return Ran(finish, os.fsdecode(bytes(streams[1])), os.fsdecode(bytes(streams[2])))


def run(sandbox: Sandbox, script: str | list[str], **options) -> Ran:
    """Leaves out the parts of a finish that vary, so that the rest can be compared."""
    ran = run_in_detail(sandbox, script, **options)
    return ran._replace(finish=replace(ran.finish, cpu_ns=0, stalled_ns=0, disturbed="", last_pid=0))


def output(sandbox: Sandbox, script: str | list[str], **options) -> str:
    ran = run(sandbox, script, **options)
    assert (ran.finish.exit_code, ran.finish.ending) == (0, "exited"), ran
    return ran.out


def python(program: str) -> list[str]:
    return ["/usr/bin/python3", "-IS", "-c", program]


def make_workspace(folder: Path) -> Path:
    for name in ("workspace", "tmp", "root"):
        (folder / name).mkdir(parents=True)
    (folder / "tmp").chmod(0o1777)
    return folder


def unique_seconds() -> str:
    """An argument for `sleep` by which the host can find that process."""
    return f"9{int.from_bytes(os.urandom(3))}"


def is_running(seconds: str) -> bool:
    return subprocess.run(["pgrep", "-fx", f"sleep {seconds}"], capture_output=True).returncode == 0


def descendants(pid: int) -> set[int]:
    listing = subprocess.run(["ps", "-eo", "pid=,ppid=,state="], capture_output=True, text=True).stdout
    parents = {int(row[0]): int(row[1]) for row in map(str.split, listing.splitlines()) if row[2] != "Z"}
    found = {pid}
    while fresh := {child for child, parent in parents.items() if parent in found} - found:
        found |= fresh
    return found - {pid}


def as_ordinary_user(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run Python with these arguments as a user without privileges."""
    command = [sys.executable, "-m", "tests.daemon.sandbox.step_down", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
