"""Process 1 of a sandbox. It starts each step, reaps orphans, and exits when the daemon hangs up."""

import os
import resource
import select
import signal
import socket
import time
from typing import Any

from . import linux, processes, users, walls, wire
from .spawn import NotStarted, spawn

_KILLED = 128 + signal.SIGKILL
_POLL_SECONDS = 0.05
# How long a process may outlive its step and not count as left: when it sleeps, and when it is at work.
_IDLE_GRACE_SECONDS, _BUSY_GRACE_SECONDS = 0.05, 0.3


def main(descriptor: int, cgroup_entrances: list[int], joined: bool, builder: walls.Walls) -> None:
    os.dup2(1, 2)  # the zygote's log is a host file
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
    try:
        linux.unshare(linux.NEW_MOUNTS | linux.NEW_NETWORK | linux.NEW_IPC | linux.NEW_UTS)
        for entrance in () if joined else cgroup_entrances:
            os.write(entrance, b"0")
        wire.close_all(cgroup_entrances)
        builder.prepare()
        keeper = Keeper(channel, builder.rootless)
        pidfd = linux.open_process(1)
        wire.send(channel, None, [pidfd])
        os.close(pidfd)
        kind, mounts = wire.receive(channel)
        builder.attach(kind, mounts)
    except OSError as error:
        wire.send(channel, walls.describe(error))
        return
    wire.send(channel, None)
    keeper.serve(b"/" if kind == "image" else b"/workspace")


class Keeper:
    def __init__(self, channel: socket.socket, rootless: bool) -> None:
        self._channel, self._rootless = channel, rootless
        self._leader = 0
        self._elders: dict[int, processes.Process] = {}  # what earlier steps had left when this one began
        self._exit_code: int | None = None
        self._has_children = False
        self._stop_asked = False
        self._wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        self._own_oom_score = os.read(self._oom_score, 16)
        self._events = select.poll()
        self._events.register(channel, select.POLLIN)
        self._events.register(self._wakeup, select.POLLIN)
        if not rootless:
            os.setgroups(users.ROOT.groups)
            os.setresgid(0, 0, 0)

    def serve(self, default_cwd: bytes) -> None:
        while True:
            if not self._wait(None):
                continue
            (verb, *arguments), descriptors = wire.receive(self._channel)
            if verb == "run":
                request = arguments[0]
                request["cwd"] = os.path.join(default_cwd, request["cwd"])
                wire.send(self._channel, self._run(request, descriptors))
            elif verb == "sweep":
                self._end_step()
                wire.send(self._channel, self._has_children)
            elif verb == "census":
                self._reap()
                wire.send(self._channel, self._has_children)
            elif verb == "drain":
                for output in descriptors:
                    os.set_blocking(output, False)
                    self._events.register(output, select.POLLIN)
            elif verb == "namespaces":
                namespaces = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("net", "user")]
                wire.send(self._channel, None, namespaces)
                wire.close_all(namespaces)
            # What remains is a "stop" that came after its step had ended.

    def _run(self, request: dict[str, Any], streams: list[int]) -> dict[str, Any]:
        self._elders = processes.census() if self._has_children else {}
        caps = request["polled_caps"]
        self._exit_code, self._stop_asked = None, False
        ending = refusal = None
        try:
            self._start(request, streams)
        except users.UnknownUser as error:
            refusal, self._exit_code = str(error), _KILLED
        except NotStarted as error:
            os.write(streams[1], error.line)
            self._exit_code = error.exit_code
        except OSError as error:  # the mount or the machine failed, which says nothing about the command
            os.write(streams[1], os.fsencode(f"trajcache: cannot start the step: {error.strerror}\n"))
            ending = "fault"
        finally:
            wire.close_all(streams)

        next_poll = time.monotonic() + _POLL_SECONDS
        while self._exit_code is None and not self._stop_asked and not ending:
            self._attend(_POLL_SECONDS if caps else None)
            if caps and (now := time.monotonic()) >= next_poll:
                ending = processes.breach(*caps)
                next_poll = now + max(_POLL_SECONDS, 10 * (time.monotonic() - now))
        if self._has_children and not self._stop_asked and not ending:
            self._let_stragglers_finish()
            ending = processes.breach(*caps) if caps else None
        if self._stop_asked or ending:
            self._end_step()
        return {
            "exit_code": _KILLED if self._exit_code is None else self._exit_code,
            "ending": ending,
            "refusal": refusal,
            "networked": request["network"] and _uplink_was_used(),
            "processes_left": self._has_children,
        }

    def _start(self, request: dict[str, Any], streams: list[int]) -> None:
        user = users.resolve(request["user"])
        if self._rootless:
            if user.uid or user.gid:
                raise users.UnknownUser("only a daemon that runs as root can run a step as another user")
            _set_process_backstop(request["polled_caps"])
        # The step inherits this score, so the kernel kills its processes before the keeper or the daemon.
        os.write(self._oom_score, b"1000")
        try:
            env = {b"HOME": user.home, **request["env"]}
            switch = None if self._rootless or user is users.ROOT else user
            self._leader = spawn(request["argv"], env, request["cwd"], switch, streams)
            self._has_children = True
        finally:
            os.write(self._oom_score, self._own_oom_score)
            if request["user"] and not self._rootless:
                os.setgroups(users.ROOT.groups)

    def _let_stragglers_finish(self) -> None:
        started = time.monotonic()
        while self._has_children and not self._stop_asked:
            newcomers = [process for pid, process in processes.census().items() if pid not in self._elders]
            grace = _BUSY_GRACE_SECONDS if any(process.busy for process in newcomers) else _IDLE_GRACE_SECONDS
            if (self._elders and not newcomers) or time.monotonic() - started > grace:
                self._reap()
                return
            self._attend(0.01)

    def _end_step(self) -> None:
        if self._elders:
            while processes.kill_newcomers(self._elders):
                self._attend(0.002)
            self._reap()
            return
        while self._has_children:
            processes.kill(-1)
            self._attend(0.01)

    def _attend(self, seconds: float | None) -> None:
        """Wait during a step, when the daemon can only say stop."""
        if self._wait(seconds):
            wire.receive(self._channel)
            self._stop_asked = True

    def _wait(self, seconds: float | None) -> bool:
        """Reap children and discard old steps' output. True if the daemon has spoken."""
        spoken = False
        for descriptor, _ in self._events.poll(None if seconds is None else seconds * 1000):
            if descriptor == self._wakeup:
                os.read(descriptor, 256)
                self._reap()
            elif descriptor == self._channel.fileno():
                spoken = True
            else:
                self._discard(descriptor)
        return spoken

    def _discard(self, output: int) -> None:
        try:
            if not os.read(output, 1 << 16):
                self._events.unregister(output)
                os.close(output)
        except BlockingIOError:
            return

    def _reap(self) -> None:
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return
                if pid == self._leader and not os.WIFSTOPPED(status):
                    code = os.waitstatus_to_exitcode(status)
                    self._leader, self._exit_code = 0, code if code >= 0 else 128 - code
        except ChildProcessError:
            self._has_children = False


def _set_process_backstop(caps: tuple[int | None, int | None] | None) -> None:
    """Holds a fork bomb between two polls. It lies above the cap so that a poll can see the cap passed."""
    if caps:
        _, ceiling = resource.getrlimit(resource.RLIMIT_NPROC)
        wanted = ceiling if caps[1] is None else min(2 * caps[1] + 64, ceiling % 2**63)
        resource.setrlimit(resource.RLIMIT_NPROC, (wanted, ceiling))


def _uplink_was_used() -> bool:
    """With no uplink to be found, its relay died, and nothing proves that the step stayed offline."""
    if walls.UPLINK.encode() in processes.read("/proc/net/arp"):
        return True  # the counter below moves only once the relay has taken the packet
    for line in processes.read("/proc/net/dev").splitlines():
        name, _, counters = line.partition(b":")
        if name.strip() == walls.UPLINK.encode():
            return int(counters.split()[9]) > 0
    return True
