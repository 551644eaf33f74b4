"""Process 1 of a sandbox. It starts commands, reaps orphans, and exits when the daemon hangs up.

CRIU can copy it at any moment: it holds one socket, and otherwise only pipes and terminals.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import time

from . import kernel_folders, linux, processes, traffic, users, volatile, walls, wire, without_cgroups
from .jobs import KILLED, Job
from .spawn import NotStarted, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SETTLE_SECONDS = 0.005


def main(descriptor: int, cgroup_entrances: list[int], builder: walls.Walls) -> None:
    os.dup2(1, 2)  # the zygote's log is a host file
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
    try:
        os.setsid()
        linux.unshare(linux.NEW_MOUNTS | linux.NEW_NETWORK | linux.NEW_IPC | linux.NEW_UTS)
        for entrance in cgroup_entrances:
            os.write(entrance, b"0")
        wire.close_all(cgroup_entrances)
        builder.prepare()
        channel = _move_inside(channel)
        (kind,), mounts = wire.receive(channel)
        builder.attach(kind, mounts)
    except OSError as error:
        wire.send(channel, walls.describe(error))
        return
    wire.send(channel, None)
    Keeper(channel, builder.rootless, b"/" if kind == "image" else b"/workspace").serve()


def _move_inside(first: socket.socket) -> socket.socket:
    """Give the daemon our pidfd and a new channel, because CRIU finds only sockets of the sandbox's network."""
    ours, theirs = socket.socketpair()
    pidfd = linux.open_process(1)
    with first, theirs:
        wire.send(first, None, [pidfd, theirs.fileno()])
    os.close(pidfd)
    return ours


class Keeper:
    """The daemon's message `(verb, *arguments)` calls the method `on_<verb>`, with any descriptors first."""

    def __init__(self, channel: socket.socket, rootless: bool, default_cwd: bytes) -> None:
        self._channel, self._rootless, self._default_cwd = channel, rootless, default_cwd
        self._jobs: dict[int, Job] = {}
        self._last_mark = 0
        self._has_children = self._may_be_live = self._has_forwarded = self._is_undisturbed = False
        self._oom_score = processes.read(processes.OOM_SCORE)
        self._polled_caps: without_cgroups.PolledCaps | None = None
        self._paused: list[int] = []
        self._wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._events = select.poll()
        self._events.register(channel, select.POLLIN)
        self._events.register(self._wakeup, select.POLLIN)
        self._held_inputs: list[int] = []
        if not rootless:
            os.setgroups(users.ROOT.groups)
            os.setresgid(0, 0, 0)

    def serve(self) -> None:
        while True:
            ready = [descriptor for descriptor, _ in self._events.poll(self._patience_ms())]
            by_pipe = {job.reports: number for number, job in self._jobs.items()}
            for descriptor in ready:
                if descriptor == self._wakeup:
                    os.read(descriptor, 256)
                    self._reap()
                elif descriptor in by_pipe:
                    self._let_go(self._jobs.pop(by_pipe[descriptor]))
                elif descriptor != self._channel.fileno():
                    self._discard(descriptor)
            if self._channel.fileno() in ready:
                (verb, *arguments), descriptors = wire.receive(self._channel)
                getattr(self, f"on_{verb}")(*([descriptors] if descriptors else []), *arguments)
            if self._has_children and self._polled_caps and time.monotonic() >= self._polled_caps.next_poll:
                self._enforce_caps()
            for job in self._jobs.values():
                if job.is_ending() and job.has_settled(self._has_children):
                    self._enforce_caps()
                    job.report(self._is_live())

    def on_start(self, descriptors: list[int], number: int, request: dict[str, Any]) -> None:
        """`request` names descriptors by their places in the list."""
        streams, outputs, held_input, extra = (
            [descriptors[place] for place in request[part]]
            for part in ("streams", "outputs", "held_input", "extra")
        )
        self._last_mark = self._last_mark % processes.MARKS + 1
        job = Job(self._last_mark, descriptors[0], outputs, held_input, request["has_uplink"])
        job.facts["disturbed"] = "" if self._is_undisturbed else self._disturbance()
        self._is_undisturbed = False
        for other in self._jobs.values():
            other.is_alone = False
        job.is_alone = not self._has_children
        self._jobs[number] = job
        self._events.register(job.reports, 0)
        errors = streams[1] if streams else request["terminal"]
        try:
            job.leader = self._spawn(request, streams, extra, job.mark)
            self._has_children = self._may_be_live = True
        except users.UnknownUser as error:
            job.facts["refusal"] = str(error)[:1000]
            job.end(KILLED)
        except NotStarted as error:
            self._complain(errors, error.line)
            job.end(error.exit_code)
        except OSError as error:  # the mount or the machine failed, which says nothing about the command
            self._complain(errors, os.fsencode(f"trajcache: cannot start the step: {error.strerror}\n"))
            job.facts["fault"] = True
            job.end(KILLED)
        finally:
            wire.close_all({*streams, *extra})

    def on_refusal(self, number: int) -> None:
        wire.send(self._channel, self._jobs[number].facts["refusal"])

    def on_stop(self, number: int) -> None:
        if job := self._jobs.get(number):
            job.stop()

    def on_signal(self, number: int, signal_number: int) -> None:
        if (job := self._jobs.get(number)) and job.exit_code is None:
            processes.kill(job.leader, signal_number)

    def on_end_input(self, number: int) -> None:
        if job := self._jobs.get(number):
            wire.close_all(job.held_input)
            job.held_input = []

    def on_census(self) -> None:
        wire.send(self._channel, (self._is_live(), processes.last_pid()))

    def on_raise_last_pid(self, pid: int) -> None:
        processes.raise_last_pid(pid)

    def on_cap(self, memory_bytes: int | None, most_processes: int | None, cpus: float | None) -> None:
        self._polled_caps = without_cgroups.PolledCaps(memory_bytes, most_processes, cpus)

    def on_pause(self) -> None:
        self._paused = without_cgroups.pause()
        wire.send(self._channel, None)

    def on_resume(self) -> None:
        without_cgroups.resume(self._paused)
        self._paused = []

    def on_open_namespaces(self) -> None:
        self._hand_over(
            None, [os.open(f"/proc/self/task/1/ns/{kind}", os.O_RDONLY) for kind in ("net", "user")]
        )

    def on_open_socket(self, family: int) -> None:
        self._has_forwarded, self._is_undisturbed = True, False
        try:
            descriptors = [socket.socket(family).detach()]
        except OSError:  # a kernel without IPv6
            descriptors = []
        self._hand_over(None, descriptors)

    def on_open_terminal(self) -> None:
        try:
            master = os.open("/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError as error:
            self._hand_over(error.strerror, [])
        else:
            self._hand_over(None, [master])

    def on_open_process(self) -> None:
        self._hand_over(None, [linux.open_process(1)])

    def on_open_volatile(self) -> None:
        places = volatile.open_places()
        self._hand_over(list(places), list(places.values()))

    def on_restore_volatile(self, descriptors: list[int]) -> None:
        failure = None
        with open(descriptors[0], "rb") as source:
            try:
                volatile.restore(source)
            except OSError as error:
                failure = walls.describe(error)
        wire.send(self._channel, failure)

    def _hand_over(self, message: Any, descriptors: list[int]) -> None:
        wire.send(self._channel, message, descriptors)
        wire.close_all(descriptors)

    def _spawn(self, request: dict[str, Any], streams: list[int], extra: list[int], mark: int) -> int:
        user = users.resolve(request["user"])
        if self._rootless and request["user"] and (user.uid or user.gid):
            raise users.UnknownUser("only a daemon that runs as root can run a step as another user")
        env = {
            name: value for name, value in {b"HOME": user.home, **request["env"]}.items() if value is not None
        }
        cwd = os.path.join(self._default_cwd, request["cwd"])
        switch = None if self._rootless or user.has_ids_of(users.ROOT) else user
        try:
            with processes.marking(mark, self._oom_score):
                return spawn(request["argv"], env, cwd, switch, streams or request["terminal"], extra)
        finally:
            os.chdir("/")
            if switch:
                os.setgroups(users.ROOT.groups)

    def _complain(self, errors: int | bytes, line: bytes) -> None:
        with contextlib.suppress(OSError):
            stream = os.dup(errors) if isinstance(errors, int) else os.open(errors, os.O_WRONLY | os.O_NOCTTY)
            with open(stream, "wb") as file:
                file.write(line)

    def _patience_ms(self) -> float | None:
        if any(job.is_ending() for job in self._jobs.values()):
            return _SETTLE_SECONDS * 1000
        if self._has_children and self._polled_caps:
            return max(0, self._polled_caps.next_poll - time.monotonic()) * 1000
        return None

    def _enforce_caps(self) -> None:
        if self._polled_caps and (reached := self._polled_caps.enforce()):
            for job in self._jobs.values():
                if job.facts["cap_reached"] != "memory":
                    job.facts["cap_reached"] = reached

    def _disturbance(self) -> str:
        """What a command would find here, and not in a new sandbox."""
        if self._is_live():
            return "earlier commands had left processes or System V objects"
        if traffic.has_lingering_ports():
            return "an earlier command's connection still held a port"
        if kernel_folders.has_changed_modes():
            return "an earlier command had changed the mode of /dev/pts or /dev/mqueue"
        return ""

    def _is_live(self) -> bool:
        if self._may_be_live:
            self._reap()
            self._may_be_live = self._has_children or processes.has_ipc_objects()
        return self._may_be_live

    def _let_go(self, job: Job) -> None:
        self._events.unregister(job.reports)
        os.close(job.reports)
        if job.exit_code is None:
            self._held_inputs += job.held_input
        else:
            wire.close_all(job.held_input)
        for output in job.outputs:
            os.set_blocking(output, False)
            self._events.register(output, select.POLLIN)
        # No one waits for us now. Only a process or a forwarded connection could change the answer.
        self._is_undisturbed = not (self._may_be_live or self._has_forwarded or self._disturbance())

    def _discard(self, output: int) -> None:
        try:
            if os.read(output, 1 << 16):
                return
        except BlockingIOError:
            return
        except OSError:
            pass  # a terminal that no process has open any more
        self._events.unregister(output)
        os.close(output)

    def _reap(self) -> None:
        try:
            while True:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if pid == 0:
                    return
                if os.WIFSTOPPED(status):
                    continue
                for job in self._jobs.values():
                    leads = pid == job.leader and job.exit_code is None
                    if leads or job.is_alone:
                        job.count(usage)
                    if leads:
                        code = os.waitstatus_to_exitcode(status)
                        job.end(code if code >= 0 else 128 - code)
        except ChildProcessError:
            self._has_children = False
            wire.close_all(self._held_inputs)
            self._held_inputs = []
