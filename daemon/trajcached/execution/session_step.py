"""Runs a step in a session: a new bash takes up the session's shell, runs the command, and reports back."""

import os
from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec.structs import replace

from trajcached.cache.calls import Call
from trajcached.sandbox import Command, Finish, bash_session
from trajcached.sandbox.bash_session import Shell
from trajcached.sandbox.envelope import variables as default_variables
from trajcached.sandbox.inside.linux import memory_file
from trajcached.sandbox.supervision import OnOutput
from trajfs.state import MOST_SESSION_BYTES, RunConfig

Run = Callable[[Command, OnOutput], Finish]

_DEFAULT_NAMES = (*default_variables(True, True), *default_variables(False, True))
_MOST_START_UP_OUTPUT_BYTES = 64 << 10


class SessionResult(NamedTuple):
    """`shell` is None if the session is as it was. `note` says what did not carry over."""

    finish: Finish
    shell: Shell | None = None
    note: str = ""


def run_in_session(
    shell: Shell | None,
    call: Call,
    config: RunConfig,
    command: Command,
    run: Run,
    on_output: OnOutput,
    secrets: Callable[[], Collection[bytes]],
) -> SessionResult:
    """`command` is the step as it would run alone, and `secrets` gives all that its sandbox has seen. Blocks."""
    assert call.invocation.script is not None
    own = call.variables(replace(config, env=()))
    given = {name.encode(): value for name, value in call.secrets.items()}
    # Bash passes on the variables that it cannot name.
    unnamed = {name: value for name, value in own.items() if not bash_session.is_shell_name(name)}
    exported = {name: value for name, value in own.items() if name not in unnamed}
    stored, opening, notes = shell, None, []
    if shell is None:
        public = {name: value for name, value in command.env.items() if name not in given}
        opening = _open(replace(command, env=public, stdin=b""), run, on_output)
        if (shell := opening.shell) is None:
            return opening
        notes.append(opening.note)
        exported = {name: value for name, value in exported.items() if name in given}
    inherited = dict(config.env) | shell.must_inherit()
    script = shell.restoring((*_DEFAULT_NAMES, *inherited), command.cwd if call.action.cwd else b"", exported)
    argv = bash_session.step_argv(call.invocation.script)
    step = replace(command, argv=argv, env={**inherited, **unnamed, b"BASH_ENV": None}, cwd=b"/")
    finish, report = _reporting(step, script, run, on_output)
    after, exit_code = bash_session.read_report(report)
    if exit_code is not None and finish.ending == "exited":
        finish = replace(finish, exit_code=exit_code)
    if after is None:
        why = (
            f"it holds over {MOST_SESSION_BYTES >> 20} MiB"
            if len(report) > MOST_SESSION_BYTES
            else "its shell was ended"
        )
        notes.append(f"the session is as it was before this step, because {why}")
    after, losses = (after or shell).without(secrets(), shell)
    if losses:
        notes.append(f"the session dropped {', '.join(losses)}, which held a secret")
    if opening:
        finish = _after(opening.finish, finish)
    return SessionResult(finish, None if after == stored else after, "; ".join(filter(None, notes)))


def _open(command: Command, run: Run, on_output: OnOutput) -> SessionResult:
    """What start-up files print is shown only if no bash starts."""
    printed = bytearray()

    def keep(_: int, data: bytes) -> None:
        printed.extend(data[: _MOST_START_UP_OUTPUT_BYTES - len(printed)])

    for reads_start_up_files in (True, False):
        printed.clear()
        argv = bash_session.opening_argv(reads_start_up_files=reads_start_up_files)
        finish, report = _reporting(replace(command, argv=argv), b"", run, keep)
        if shell := bash_session.read_report(report)[0]:
            note = (
                ""
                if reads_start_up_files
                else "the start-up files ended the shell, so the session skipped them"
            )
            return SessionResult(finish, shell, note)
        if finish.ending != "exited":
            break
    on_output(1 if command.merge_stderr else 2, bytes(printed))
    return SessionResult(
        replace(finish, exit_code=finish.exit_code or 126), None, "the session's bash did not start"
    )


def _reporting(command: Command, script: bytes, run: Run, on_output: OnOutput) -> tuple[Finish, bytes]:
    """The file is in memory alone, since the script may hold secrets."""
    with open(memory_file(), "r+b") as file:
        file.write(script)
        file.flush()
        finish = run(replace(command, extra_file=file.fileno()), on_output)
        size = min(os.fstat(file.fileno()).st_size - len(script), MOST_SESSION_BYTES + 1)
        return finish, os.pread(file.fileno(), max(size, 0), len(script))


def _after(opening: Finish, finish: Finish) -> Finish:
    return replace(
        finish,
        networked=opening.networked or finish.networked,
        cpu_ns=opening.cpu_ns + finish.cpu_ns,
        stalled_ns=opening.stalled_ns + finish.stalled_ns,
        cap_reached=opening.cap_reached or finish.cap_reached,
        disturbed=opening.disturbed or finish.disturbed,
    )
