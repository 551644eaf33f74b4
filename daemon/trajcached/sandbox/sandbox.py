"""One open sandbox, as the daemon sees it."""

import contextlib
import errno
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator

from trajcache.errors import InvalidInput, Refused
from trajcache.history import Ending
from trajcached.sandbox import network
from trajcached.sandbox.cgroups import Group
from trajcached.sandbox.envelope import ENVIRONMENT, ROOTLESS_ENVIRONMENT
from trajcached.sandbox.factory import is_rootless
from trajcached.sandbox.inside import linux, wire
from trajcached.sandbox.steps import Command, Finish
from trajcached.sandbox.supervision import Supervision

_KILLED = 128 + signal.SIGKILL
_TIMED_OUT = 124


class Sandbox:
    """Runs one step at a time. Processes that a step leaves keep running until `close`."""

    def __init__(
        self, channel: socket.socket, pidfd: int, group: Group | None, release: Callable[[], None]
    ) -> None:
        self._channel, self._pidfd, self._group, self._release = channel, pidfd, group, release
        self._environment = ROOTLESS_ENVIRONMENT if is_rootless() else ENVIRONMENT
        self._turn = threading.RLock()
        self._cancel_lock = threading.Lock()
        self._cancellation: int | None = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._may_have_processes = False

    def run(
        self,
        command: Command,
        on_output: Callable[[int, bytes], None],
        written: Callable[[], int] | None = None,
    ) -> Finish:
        """`on_output` gets 1 or 2 and the bytes. `written` is polled during long steps only.

        If either of them raises, the step is ended first. A user that the sandbox lacks is InvalidInput.
        """
        command.check()
        with self._turn:
            if self._cancellation is None:
                raise Refused("the sandbox is closed")
            supervision = Supervision(command, on_output, written, self._group, self._cancellation)
            try:
                if supervision.take_cancellation():
                    return self._finish(_KILLED, "cancelled", False)
                if ending := self._apply_caps(command):
                    return self._finish(_KILLED, ending, False)
                with self._uplink() if command.network else contextlib.nullcontext():
                    return self._run(command, supervision)
            except (EOFError, ConnectionError):
                if supervision.failure:
                    raise supervision.failure from None
                self._kill_everything()
                ending = supervision.ending or (self._group and self._group.breach()) or "fault"
                return self._finish(_KILLED, ending, command.network)
            finally:
                supervision.close()

    def cancel(self) -> None:
        """End the step that is running or, if none is, the next one."""
        with self._cancel_lock:
            if self._cancellation is not None:
                os.eventfd_write(self._cancellation, 1)

    def has_processes(self) -> bool:
        if not self._turn.acquire(blocking=False):
            return True
        try:
            if self._may_have_processes:
                self._may_have_processes, _ = self._ask("census")
        except (EOFError, ConnectionError):
            self._kill_everything()
        finally:
            self._turn.release()
        return self._may_have_processes

    def close(self) -> None:
        """Once this returns, nothing in the sandbox can write. Its namespaces go a moment later."""
        self.cancel()
        with self._turn:
            with self._cancel_lock:
                cancellation, self._cancellation = self._cancellation, None
            if cancellation is None:
                return
            os.close(cancellation)
            if self._may_have_processes:
                self._kill_everything()
            self._release()

    def _run(self, command: Command, supervision: Supervision) -> Finish:
        limits = command.limits
        request = {
            "argv": list(command.argv),
            "env": {**self._environment, **command.env},
            "cwd": command.cwd,
            "user": os.fsencode(command.user),
            "network": command.network,
            "polled_caps": None if self._group else (limits.memory_bytes, limits.processes),
        }
        self._may_have_processes = True
        with supervision.streams() as streams:
            wire.send(self._channel, ("run", request), streams)
        report = supervision.follow(self._channel)
        self._may_have_processes = report["processes_left"]
        ending = supervision.ending or (self._group and self._group.breach()) or report["ending"] or "exited"
        if self._may_have_processes and ending != "exited":
            # The step may have exited by itself before its ending was known.
            self._may_have_processes, _ = self._ask("sweep")
        if self._may_have_processes:
            # Processes that hold the step's output must neither block on it nor die of SIGPIPE.
            wire.send(self._channel, ("drain",), supervision.open_outputs())
        if supervision.failure:
            raise supervision.failure
        if report["refusal"]:
            raise InvalidInput(report["refusal"])
        return self._finish(report["exit_code"], ending, report["networked"])

    def _ask(self, verb: str) -> tuple[bool, list[int]]:
        wire.send(self._channel, (verb,))
        return wire.receive(self._channel)

    def _finish(self, exit_code: int, ending: Ending, networked: bool) -> Finish:
        if ending == "timeout":
            exit_code = _TIMED_OUT
        elif ending != "exited" and exit_code == 0:
            exit_code = _KILLED  # a step that was cut short must not look like a success
        return Finish(exit_code, ending, networked, self._may_have_processes)

    def _apply_caps(self, command: Command) -> Ending | None:
        """Says why, if the step cannot start."""
        if self._group:
            if self._may_have_processes:
                self._group.breach()  # what happened between steps is not this step's doing
            try:
                self._group.cap(command.limits)
            except OSError as error:
                return "memory" if error.errno == errno.EBUSY else "fault"
        return None

    @contextlib.contextmanager
    def _uplink(self) -> Iterator[None]:
        _, (net, user) = self._ask("namespaces")
        try:
            with network.uplink(net, user if is_rootless() else None):
                yield
        finally:
            wire.close_all([net, user])

    def _kill_everything(self) -> None:
        """Process 1 is the last of its namespace to go, so its exit proves that the others are gone."""
        with contextlib.suppress(ProcessLookupError):
            linux.kill(self._pidfd)
        exited = select.poll()
        exited.register(self._pidfd, select.POLLIN)
        exited.poll()
        self._may_have_processes = False
