"""The calls of `Client` that run commands."""

import io
from collections import deque
from collections.abc import Mapping, MutableSequence, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Unpack

from trajcache import wire
from trajcache.client import results
from trajcache.client.files import FileCalls
from trajcache.client.forking import reuse_number
from trajcache.client.options import (
    OnOutput,
    StartOptions,
    StepOptions,
    Target,
    Word,
    set_command,
    set_options,
    target_text,
)
from trajcache.client.realizing import (
    take_output,
)
from trajcache.client.results import Result
from trajcache.v1 import trajcache_pb2 as pb

if TYPE_CHECKING:
    from trajcache.client.processes import Process


class StepCalls(FileCalls):
    def exec(self, target: Target, argv: Sequence[Word], **options: Unpack[StepOptions]) -> Result:
        """Run or reuse one step. A branch advances. A command that fails is a result, not an error."""
        return self._step(target, argv, None, None, options)

    def sh(self, target: Target, command: str, **options: Unpack[StepOptions]) -> Result:
        return self._step(target, None, "sh", {"command": command}, options)

    def call(
        self, target: Target, tool: str, args: Mapping[str, Any] | None = None, **options: Unpack[StepOptions]
    ) -> Result:
        """A step by one of the daemon's declared tools."""
        return self._step(target, None, tool, args, options)

    def start(
        self,
        branch: Target,
        command: str | Sequence[Word],
        *,
        tty: bool | tuple[int, int] = False,
        on_output: OnOutput | None = None,
        **options: Unpack[StartOptions],
    ) -> "Process":
        """Run an argv or a command line beside the branch's steps. `tty` may give rows and columns."""
        from trajcache.client.processes import Process, start_message

        return Process(
            self.connection, start_message(target_text(branch), command, tty, **options), on_output
        )

    def output(self, execution_id: str) -> tuple[bytes, bytes]:
        """The stdout and stderr of a recorded execution."""
        stdout, stderr = io.BytesIO(), io.BytesIO()
        self.export(execution_id, stdout, format="stdout")
        self.export(execution_id, stderr, format="stderr")
        return stdout.getvalue(), stderr.getvalue()

    def interrupt(self, branch: Target, *, call_id: str = "") -> bool:
        """End the branch's running commands, or the one with `call_id`. Each is "cancelled", and keeps its files."""
        request = pb.InterruptRequest(branch=target_text(branch), call_id=call_id)
        return self.connection.unary("Interrupt", request, pb.InterruptResponse).interrupted

    def _step(
        self,
        target: Target,
        argv: Sequence[Word] | None,
        tool: str | None,
        args: Mapping[str, Any] | None,
        options: StepOptions,
    ) -> Result:
        request = pb.ExecRequest(target=target_text(target))
        set_command(request.action, argv, tool, args)
        if options:
            set_options(request.action, options)
            request.reuse = reuse_number(options.get("reuse"))
            request.owner = wire.owner_number(options.get("owner"))
            request.call_id = options.get("call_id") or ""
        if options.get("on_output") or options.get("keep_output") is False:
            return self._follow_step(request, options)
        if pieces := self.connection.exchange(pb.PipeRequest(exec=request)):
            stdout = b"".join(piece.exec.stdout for piece in pieces)
            stderr = b"".join(piece.exec.stderr for piece in pieces)
            return results.result_of(pieces[-1].exec.result, stdout, stderr)
        response = self.connection.unary("Step", pb.StepRequest(exec=request), pb.StepResponse)
        if response.output_truncated:
            return results.result_of(response.result, *self.output(response.result.execution_id))
        return results.result_of(response.result, response.stdout, response.stderr)

    def _follow_step(self, request: pb.ExecRequest, options: StepOptions) -> Result:
        on_output = options.get("on_output")
        request.live_output = on_output is not None
        stdout: MutableSequence[bytes] = []
        stderr: MutableSequence[bytes] = []
        if options.get("keep_output") is False:
            stdout = stderr = deque(maxlen=0)
        with closing(self.connection.stream("Exec", request, pb.ExecResponse)) as pieces:
            for piece in pieces:
                take_output(piece, stdout, stderr, on_output)
        return results.result_of(piece.result, b"".join(stdout), b"".join(stderr))
