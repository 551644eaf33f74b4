"""One open sandbox, as the daemon sees it."""

import contextlib
import itertools
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.structs import astuple, replace

from trajcache.errors import InvalidInput, Refused, Unavailable
from trajcache.history import Ending
from trajcached.base.stop import Stop
from trajcached.sandbox import envelope, network
from trajcached.sandbox.cgroups import Group
from trajcached.sandbox.factory import is_rootless
from trajcached.sandbox.inside import volatile, wire
from trajcached.sandbox.inside.jobs import KILLED
from trajcached.sandbox.link import KEEPER_GONE, KeeperLink
from trajcached.sandbox.process import Process
from trajcached.sandbox.steps import Cap, Caps, Command, Finish, exit_code_of
from trajcached.sandbox.streams import Streams, TerminalSize
from trajcached.sandbox.supervision import OnOutput, Supervision
from trajfs.mounts.kernel import file_clock_ns
from trajfs.state import RootKind

_CONNECT_SECONDS = 60


class Sandbox:
    """Runs any number of commands, side by side. What they leave keeps running until `close`.

    Every method may be called from any thread. While `lock` is held, no command starts and nothing is frozen,
    thawed or closed.
    """

    def __init__(
        self,
        link: KeeperLink,
        group: Group | None,
        kind: RootKind,
        attach: Callable[[Path], Callable[[], bool] | None],
        release: Callable[[], None],
        is_outdated: Callable[[], bool],
    ) -> None:
        self.link, self.group, self.kind = link, group, kind
        self._attach, self._release, self._is_outdated = attach, release, is_outdated
        self.lock = threading.RLock()
        self._idle = threading.Condition(self.lock)
        self._numbers = itertools.count(1)
        self._running: dict[int, Supervision] = {}
        self._overlapped: set[int] = set()
        self._setters: set[int] = set()  # the running commands that rely on the present network and caps
        self._caps: Caps | None = None
        self._uplink: network.Uplink | None = None
        self._is_closed = self._is_frozen = False
        self._may_have_processes = False
        self._last_pid, self._last_started = 1, 0
        self._times_when_fresh: list[int] = []
        # The last command after which it was seen to have no volatile files and no process that could make one.
        self._fresh_after: int | None = None
        self._volatile: dict[bytes, int] = {}

    def take_root(self, root: Path) -> Self:
        """Once, before any other use. If this raises, the sandbox can only be closed."""
        try:
            self._is_outdated = self._attach(root.absolute()) or self._is_outdated
            self._volatile = dict(zip(*self.link.ask("open_volatile"), strict=True))
        except KEEPER_GONE:
            raise Unavailable("the sandbox died as it was being made") from None
        return self

    def run(
        self,
        command: Command,
        on_output: OnOutput,
        written: Callable[[], int] | None = None,
        stops: Sequence[Stop] = (),
    ) -> Finish:
        """`on_output` gets 1 or 2 and the bytes. `written` is polled during long commands only.

        If either of them raises, the command is ended first. Any of `stops` cancels this command alone. A user
        that the sandbox lacks is InvalidInput. Caps below present use are Refused, as are another network or
        other caps than those of a command that is still running.
        """
        command.check()
        number = next(self._numbers)
        with Streams.building() as streams:
            streams.add_outputs(command.merge_stderr)
            if command.stdin:
                streams.add_input(held=False)
            if command.extra_file is not None:
                streams.add_extra(command.extra_file)
            supervision = Supervision(command, streams)
        with contextlib.closing(supervision), contextlib.ExitStack() as stack:
            for stop in stops:
                stack.enter_context(stop.calling(supervision.cancel))
            stack.callback(self._forget, number)
            finish = self._run(number, command, supervision, on_output, written)
        if supervision.failure:
            raise supervision.failure
        return finish

    def start(self, command: Command, terminal: TerminalSize | None = None) -> Process:
        """Start a command that runs beside later ones, which may change the network and the caps under it.

        The caller follows it or lets go of it. Raises as `run` does, and Unavailable if the sandbox has died.
        """
        command.check()
        number = next(self._numbers)
        try:
            with self.lock, Streams.building() as streams:
                if not self._prepare(command.network, self._caps_for(command)):
                    raise Refused("no process fits in so little memory")
                if terminal:
                    failure, masters = self.link.ask("open_terminal")
                    if failure:
                        raise Refused(f"the sandbox cannot open a terminal: {failure}")
                    streams.add_terminal(masters[0], terminal)
                    command = replace(command, env={b"TERM": b"xterm", **command.env})
                else:
                    streams.add_outputs(command.merge_stderr)
                    streams.add_input(held=True)
                self._overlapped |= set(self._running)
                self._start(number, command, streams)
                if refusal := self.link.ask("refusal", number)[0]:
                    raise InvalidInput(refusal)
                supervision = Supervision(command, streams, is_fed=True)
        except KEEPER_GONE:
            raise Unavailable("the sandbox died before the command could start") from None
        return Process(supervision, lambda verb, *rest: self._tell(verb, number, *rest))

    def connect(self, port: int) -> socket.socket:
        """A TCP connection to the sandbox's loopback. Raises ConnectionRefusedError if nothing there takes it."""
        for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            with contextlib.suppress(EOFError, OSError), contextlib.ExitStack() as failed:
                with self.lock:
                    self._overlapped |= set(self._running)
                    _, descriptors = self.link.ask("open_socket", int(family))
                for descriptor in descriptors:
                    connection = failed.enter_context(socket.socket(fileno=descriptor))
                    connection.settimeout(_CONNECT_SECONDS)
                    connection.connect((host, port))
                    connection.settimeout(None)
                    failed.pop_all()
                    return connection
        raise ConnectionRefusedError

    @property
    def has_network(self) -> bool:
        return self._uplink is not None

    def set_network(self, wanted: bool) -> None:
        """As a command that asks for the network, or for none, would."""
        with self.lock, contextlib.suppress(*KEEPER_GONE):
            self._prepare(wanted, None)

    @property
    def caps(self) -> Caps:
        return self._caps or Caps()

    def set_caps(self, caps: Caps) -> None:
        """As a command that asks for them would, in a sandbox that is not in use."""
        with self.lock:
            self._prepare(None, caps)

    def replace_keeper(self, channel: socket.socket, caps: Caps, last_pid: int) -> None:
        """Processes were restored in this fresh sandbox's network and control group, with a keeper of their own."""
        with self.lock:
            self.link.replace(channel)
            self.raise_last_pid(last_pid)
            if not (self.group and self.group.can_cap):
                self._cap(caps)
            elif not self.group.cap(caps, is_in_use=False):
                raise Refused(f"the processes do not fit in their cap of {caps.memory_bytes} bytes")
            self._caps, self._may_have_processes, self._fresh_after = caps, True, None

    def has_processes(self) -> bool:
        """System V objects and message queues count, since they too end with the sandbox."""
        self._refresh()
        return self._may_have_processes

    def last_pid(self) -> int:
        self._refresh()
        return self._last_pid

    def raise_last_pid(self, pid: int) -> None:
        """The next process gets a higher id than this."""
        if pid > self._last_pid:
            self._last_pid = pid
            with contextlib.suppress(*KEEPER_GONE):
                self.link.send("raise_last_pid", pid)

    def is_alive(self) -> bool:
        """False once process 1 has died, and every other process with it."""
        return self.link.is_alive()

    def is_outdated(self) -> bool:
        """Whether a sandbox that is opened now on the same root would show other files."""
        return self._is_outdated()

    def is_as_new(self) -> bool:
        """For one that has waited without a root."""
        return not self.link.was_killed() and self.is_alive() and not self.is_outdated()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Meanwhile no process of the sandbox runs, and other threads' commands wait to start."""
        with self.lock, contextlib.ExitStack() as stack:
            if not self._is_frozen and self.has_processes():
                if self.group and self.group.can_freeze:
                    stack.enter_context(self.group.frozen())
                else:
                    stack.enter_context(self._paused())
                self._is_frozen = True
                stack.callback(setattr, self, "_is_frozen", False)
            yield

    def has_volatile_files(self) -> bool:
        """Whether /dev, /dev/shm or the generated files in /etc differ from a fresh sandbox's."""
        last, is_still = self._last_started, not self._may_have_processes
        if is_still and self._fresh_after == last:
            return False
        found = self._look_for_volatile_files()
        self._fresh_after = last if is_still and not found else None
        return found

    def _look_for_volatile_files(self) -> bool:
        # Adding to a folder moves its ctime, unless that happens within the tick in which it was last moved.
        tick_ns = file_clock_ns()
        folders = {path: self._volatile[path] for path in volatile.FOLDERS if path in self._volatile}
        times = [os.fstat(folder).st_ctime_ns for folder in folders.values()]
        if times != self._times_when_fresh:
            if any(volatile.save(folders)):
                return True
            if all(time_ns < tick_ns for time_ns in times):
                self._times_when_fresh = times
        return any(
            volatile.save({path: file for path, file in self._volatile.items() if path not in folders})
        )

    def save_volatile_files(self) -> Iterator[bytes]:
        """Works until `close`, in a frozen or dead sandbox too. Equal files give equal bytes."""
        return volatile.save(self._volatile)

    def restore_volatile_files(self, saved: Iterable[bytes]) -> None:
        """Only for a sandbox that has run nothing yet."""
        try:
            with self.lock:
                self._fresh_after = None
                failure = self.link.stream_to("restore_volatile", saved)
        except KEEPER_GONE:
            failure = "the sandbox died"
        if failure:
            raise Unavailable(f"cannot bring back the files of /dev/shm: {failure}")

    def end_processes(self) -> None:
        """Once this returns, nothing in the sandbox can write. If anything ran, the sandbox is now dead."""
        with self.lock:
            for supervision in self._running.values():
                supervision.cancel()
            if self._may_have_processes:
                self._kill_everything()

    def close(self) -> None:
        """Ends its processes and waits for running commands to return. Its namespaces go a moment later."""
        with self.lock:
            if self._is_closed:
                return
            self._is_closed = True
            self.end_processes()
            self._idle.wait_for(lambda: not self._running)
            self._disconnect()
            places, self._volatile = self._volatile, {}
            wire.close_all(places.values())
            self.link.close()
            self._release()

    def _run(
        self,
        number: int,
        command: Command,
        supervision: Supervision,
        on_output: OnOutput,
        written: Callable[[], int] | None,
    ) -> Finish:
        breaches = None
        try:
            with self.lock:
                if supervision.ending:
                    return self._cut_short("cancelled")
                # Under version 2, setting a cap that not even the keeper fits in kills the keeper.
                breaches = self.group.breaches() if self.group else None
                if not self._prepare(command.network, self._caps_for(command)):
                    return self._cut_short("memory", "memory")
                had_volatile_files = self.has_volatile_files()
                if self._running:
                    self._overlapped |= {number, *self._running}
                self._running[number] = supervision
                if command.network is not None:
                    self._setters.add(number)
                self._start(number, command, supervision.streams)
            report = supervision.follow(on_output, lambda: self._tell("stop", number), written)
        except KEEPER_GONE:
            with self.lock:
                self._kill_everything()
            reached = self._reached_since(breaches)
            ending = supervision.ending or ("memory" if reached == "memory" else "fault")
            return self._cut_short(ending, reached, self.has_network)
        if report["refusal"]:
            raise InvalidInput(report["refusal"])
        with self.lock:
            self._last_pid = report["last_pid"]
            if number in self._overlapped:
                report["disturbed"] = "it overlapped another command"
            elif not report["processes_left"] and self._last_started == number:
                self._may_have_processes = False
        if had_volatile_files:
            report["disturbed"] = "earlier commands had left files in /dev/shm or /dev, or edits in /etc"
        return _finish(report, supervision.ending, self._reached_since(breaches) or report["cap_reached"])

    def _start(self, number: int, command: Command, streams: Streams) -> None:
        defaults = envelope.variables(command.fixed_variables or self.kind == "workspace", is_rootless())
        request = {
            "argv": list(command.argv),
            "env": {**defaults, **command.env},
            "cwd": command.cwd,
            "user": os.fsencode(command.user),
            "has_uplink": self.has_network,
        }
        self._may_have_processes, self._last_started = True, number
        self.link.send("start", number, request | streams.layout, descriptors=streams.passed)
        streams.close_theirs()

    def _tell(self, *message: object) -> None:
        with self.lock:  # so that a frozen keeper's delay is not held against it
            self.link.send(*message)

    def _forget(self, number: int) -> None:
        with self.lock:
            self._running.pop(number, None)
            self._setters.discard(number)
            self._overlapped.discard(number)
            self._idle.notify_all()

    def _caps_for(self, command: Command) -> Caps:
        return self._caps if command.keep_caps and self._caps else Caps.of(command.limits)

    def _prepare(self, wants_network: bool | None, caps: Caps | None) -> bool:
        """Set the network and the caps, where given. False if not even an empty sandbox fits in the memory."""
        if self._is_closed:
            raise Refused("the sandbox is closed")
        other_network = wants_network not in (None, self.has_network)
        other_caps = caps not in (None, self._caps)
        if self._setters and (other_network or other_caps):
            what = "network setting" if other_network else "caps on memory, processes and CPUs"
            raise Refused(f"commands that run at the same time on one branch must ask for the same {what}")
        if caps and other_caps and not self._cap(caps):
            return False
        if wants_network is False or (self._uplink and wants_network and not self._uplink.is_alive()):
            self._disconnect()
        if wants_network and not self._uplink:
            _, (net, user) = self.link.ask("open_namespaces")
            try:
                self._uplink = network.Uplink(net, user if is_rootless() else None)
            finally:
                wire.close_all([net, user])
        return True

    def _cap(self, caps: Caps) -> bool:
        if self.group and self.group.can_cap:
            is_in_use = self.has_processes() or self.has_volatile_files()
            if not self.group.cap(caps, is_in_use):
                return False
            if not self.group.can_cap_cpus and (caps.cpus or (self._caps and self._caps.cpus)):
                self.link.send("cap", None, None, caps.cpus)
        else:
            self.link.send("cap", *astuple(caps))
        self._caps = caps
        return True

    def _disconnect(self) -> None:
        uplink, self._uplink = self._uplink, None
        if uplink:
            uplink.close()

    def _refresh(self) -> None:
        """Never waits for `lock`: whoever holds it for long has frozen the sandbox, and refreshed just before."""
        if self._may_have_processes and self.lock.acquire(timeout=0 if self._is_frozen else 1):
            try:
                if not self._is_frozen:
                    (is_live, self._last_pid), _ = self.link.ask("census")
                    self._may_have_processes = is_live
            except KEEPER_GONE:
                self._kill_everything()
            finally:
                self.lock.release()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with contextlib.suppress(*KEEPER_GONE):
            self.link.ask("pause")
        try:
            yield
        finally:
            with contextlib.suppress(*KEEPER_GONE):
                self.link.send("resume")

    def _reached_since(self, before: dict[Cap, int] | None) -> Cap:
        now = self.group.breaches() if self.group and before else {}
        return next((cap for cap, count in now.items() if before and count != before[cap]), "")

    def _cut_short(self, ending: Ending, reached: Cap = "", networked: bool = False) -> Finish:
        exit_code = exit_code_of(KILLED, ending)
        return Finish(exit_code, ending, networked, self._may_have_processes, 0, reached, "", self._last_pid)

    def _kill_everything(self) -> None:
        self.link.kill()
        self._may_have_processes = False


def _finish(report: dict[str, Any], imposed: Ending | None, reached: Cap) -> Finish:
    exit_code, ending = exit_code_of(report["exit_code"], imposed), imposed or "exited"
    if not imposed and report["fault"]:
        ending = reached or "fault"
    elif not imposed and reached == "memory" and exit_code == KILLED:
        ending = "memory"
    facts = (report["networked"], report["processes_left"], report["cpu_ns"])
    return Finish(
        exit_code, ending, *facts, reached, report["disturbed"], report["last_pid"], report["stalled_ns"]
    )
