"""One of SWE-ReX's shells. Its commands are steps of a session, and an interactive one is a process beside it."""

import re
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from swerex.exceptions import BashIncorrectSyntaxError, CommandTimeoutError
from swerex.runtime.abstract import BashAction, BashInterruptAction, BashObservation

from trajcache.adapters.swerex.steps import Steps, as_text
from trajcache.client.options import decoded, encoded
from trajcache.client.processes import Process
from trajcache.client.threads import in_thread

_CONTROL_SEQUENCE = re.compile(r"\x1b[@-_][0-?]*[ -/]*[@-~]")
_SURROUNDINGS = "printf '%s\\0' \"$PWD\"; command -p env -0"
_WITHOUT_ECHO = 'stty -echo 2>/dev/null; eval "$1"'
_CHECK_SYNTAX = ["bash", "-n"]
_CTRL_C = "\x03"


class Shell:
    def __init__(self, steps: Steps, session: str) -> None:
        self._steps, self._rollout, self._session = steps, steps.rollout, session
        self._program: Process | None = None
        self._unread = b""

    async def open(self, startup_files: Sequence[str]) -> str:
        """A session that the starting state already has goes on as it was."""
        if self._session in self._rollout.base.sessions:
            return ""
        text = "; ".join(f"source {path}" for path in startup_files) or ":"
        result = await self._steps.run(text, "harness", session=self._session, merge_stderr=True)
        return _plain(result.stdout)

    async def run(self, action: BashAction) -> BashObservation:
        if self._program is None:
            self._unread = b""
        elif self._program.exit_code is not None:
            # It ended after its last match, so the action is the shell's, and follows what it went on to print.
            self._unread += self._program.read()
            self.close()
        if self._program is None:
            if not (action.is_interactive_command or action.expect):
                return await self._run_to_its_end(action)
            self._program = await self._start(action.command)
        else:
            self._program.write(action.command + "\n")
        try:
            seen = await in_thread(lambda: self._expect(action.expect, action.timeout))
        except TimeoutError:
            raise _timed_out(action) from None
        if action.is_interactive_command:
            seen.output = seen.output.lstrip().removeprefix(action.command).strip()
        if action.is_interactive_command or action.is_interactive_quit:
            seen.exit_code = 0
        return seen

    async def interrupt(self, action: BashInterruptAction) -> BashObservation:
        """Gives what the command had printed. One that timed out has ended already."""
        rollout = self._rollout
        await in_thread(lambda: rollout.client.interrupt(rollout.branch, call_id=self._session))
        for _ in range(action.n_retry if self._program else 0):
            assert self._program is not None
            self._program.write(_CTRL_C)
            with suppress(TimeoutError):
                seen = await in_thread(lambda: self._expect(action.expect, action.timeout))
                return BashObservation(
                    output=seen.output.strip(), exit_code=0, expect_string=seen.expect_string
                )
        self.close()
        unread, self._unread = self._unread, b""
        return BashObservation(output=_plain(unread).strip(), exit_code=0)

    def close(self) -> None:
        program, self._program = self._program, None
        if program:
            program.close()

    async def _run_to_its_end(self, action: BashAction) -> BashObservation:
        await in_thread(lambda: self._check_syntax(action.command))
        result = await self._steps.run(
            action.command,
            None,
            self._session,
            session=self._session,
            merge_stderr=True,
            timeout=action.timeout,
        )
        output, self._unread = self._unread + result.stdout, b""
        if result.ending == "timeout":
            self._unread = output
            raise _timed_out(action)
        exit_code = None if action.check == "ignore" else result.exit_code
        return BashObservation(output=_plain(output), exit_code=exit_code)

    def _check_syntax(self, command: str) -> None:
        """No line of a faulty command may run. This machine's bash is quick to ask, but only the image's can refuse."""
        text = encoded(command)
        with suppress(OSError):
            if subprocess.run(_CHECK_SYNTAX, input=text, capture_output=True).returncode == 0:
                return
        result = self._rollout.client.exec(self._rollout.base.state, _CHECK_SYNTAX, stdin=text, reuse="first")
        if not result.ok:
            printed = {"bash_stdout": as_text(result.stdout), "bash_stderr": as_text(result.stderr)}
            message = f"bash cannot parse {command!r}: {printed['bash_stderr']}"
            raise BashIncorrectSyntaxError(message, extra_info=printed)

    async def _start(self, command: str) -> Process:
        """On a terminal, with the session's directory and exported variables."""
        steps, rollout, owner = self._steps, self._rollout, self._steps.owner
        cwd, *pairs, _ = (await steps.run(_SURROUNDINGS, "harness", session=self._session)).stdout.split(
            b"\0"
        )
        env = {name: value for name, _, value in (decoded(pair).partition("=") for pair in pairs)}
        argv = ["bash", "-c", _WITHOUT_ECHO, "bash", command]
        program = await in_thread(
            lambda: rollout.branch.start(argv, tty=True, cwd=cwd, env=env, network=steps.network, owner=owner)
        )
        rollout.reached(program.step, owner)
        return program

    def _expect(self, patterns: Sequence[str], timeout: float | None) -> BashObservation:
        """Reads up to the first match of any pattern, or to the program's end. Raises TimeoutError."""
        program, deadline = self._program, None if timeout is None else time.monotonic() + timeout
        assert program is not None
        while True:
            text = self._unread.decode(errors="surrogateescape")
            matches = [(found, each) for each in patterns if (found := re.search(each, text, re.DOTALL))]
            if matches:
                found, pattern = min(matches, key=lambda match: match[0].start())
                self._unread = encoded(text[found.end() :])
                return BashObservation(output=_plain(encoded(text[: found.start()])), expect_string=pattern)
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError
            data = program.read(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
            if not data:
                output, self._unread, self._program = self._unread, b"", None
                return BashObservation(output=_plain(output), exit_code=program.wait())
            self._unread += data


def _plain(output: bytes) -> str:
    """SWE-ReX takes out a terminal's colours and line ends."""
    return _CONTROL_SEQUENCE.sub("", as_text(output)).replace("\r\n", "\n")


def _timed_out(action: BashAction) -> CommandTimeoutError:
    return CommandTimeoutError(f"{action.command!r} did not end within {action.timeout} seconds")
