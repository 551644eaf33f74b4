"""A rollout's mount, and the sandbox that runs on it."""

import socket
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

from msgspec.structs import replace

from trajcache.actions import Limits
from trajcache.history import Output
from trajcache.names import StateId
from trajcached.base.stop import Stop
from trajcached.cache.calls import Call
from trajcached.cache.outputs import Transcript, stream_output
from trajcached.execution import file_clock
from trajcached.execution.session_step import SessionResult, run_in_session
from trajcached.execution.work import Capture, Start
from trajcached.sandbox import Command, Finish, Sandbox, Sandboxes, TerminalSize
from trajcached.sandbox.bash_session import Shell
from trajcached.sandbox.supervision import OnOutput
from trajcached.tables.branches import Carried
from trajfs import blobs
from trajfs.mounts import Mount, PrivateFiles
from trajfs.state import State
from trajfs.store import Batch, Store

# Without their first letter, which Go and Node write in lower case.
_FULL_DISK_COMPLAINTS = (b"o space left on device", b"isk quota exceeded")
_LONGEST_COMPLAINT = max(map(len, _FULL_DISK_COMPLAINTS))
_BEYOND_A_QUICK_STEP = 8 << 30
OUT_OF_ROOM = "they wrote more than the store has room for, and their writes since the last step were dropped"


class Running:
    """A command, from just before it starts until its step has landed or been dropped.

    `had_company` says that something else used the container meanwhile.
    """

    def __init__(self, call: Call, transcript: Transcript, sandbox: Sandbox, found_processes: bool) -> None:
        self.call, self.transcript, self.sandbox = call, transcript, sandbox
        self.found_processes = found_processes
        self.interruption = Stop()
        self.had_company = False


class Container:
    """Every method blocks. All but `run`, `interrupt` and `drop_writes` are called under the lock of its rollout.

    While it is neither live nor running a command, its mount holds exactly `mount.settled` and `private`.
    """

    def __init__(
        self, mount: Mount, private: PrivateFiles, carried: Carried, sandboxes: Sandboxes, store: Store
    ) -> None:
        self.mount = mount
        self.private = private
        self._carried = carried
        self._sandboxes, self._store = sandboxes, store
        # No file in the mount was written later than this.
        self._written_ns = time.time_ns()
        self._sandbox: Sandbox | None = None
        self.running: set[Running] = set()
        # Whether there were processes when it was last stored.
        self.is_live = False
        # Whether what it has written since its last step will never be stored, and the size of its mount then.
        self.is_dropped = False
        self.dropped_bytes = 0
        # What its processes were given, by action digest. They are kept nowhere else, and a replay needs them.
        self.secrets: dict[bytes, Mapping[str, bytes]] = {}
        # The checkpoint that its processes were last stored in or restored from. The next shares pages with it.
        self.last_checkpoint: StateId | None = None

    @property
    def sandbox(self) -> Sandbox:
        """Opened on first use."""
        return self._sandbox or self.take_sandbox(
            self._sandboxes.open(self.mount.path, self.mount.settled.config.kind)
        )

    def take_sandbox(self, sandbox: Sandbox) -> Sandbox:
        """A new one on this container's mount, in a container that has none."""
        self._sandbox = sandbox
        if self._carried.volatile.size:
            sandbox.restore_volatile_files(stream_output(self._store, self._carried.volatile))
        sandbox.raise_last_pid(self._carried.last_pid)
        return sandbox

    @property
    def has_sandbox(self) -> bool:
        return self._sandbox is not None

    @property
    def is_busy(self) -> bool:
        """Whether its files may be ahead of what is stored."""
        return self.is_live or bool(self.running)

    @property
    def saw_secrets(self) -> bool:
        """Whether it may hold a secret outside its state, which any step could copy into that."""
        return bool(self.secrets) or self._carried.saw_secrets

    @property
    def fault(self) -> str:
        """Why it cannot be used any more, if it cannot."""
        if self.is_dropped:
            return OUT_OF_ROOM
        if self.mount.is_lost:
            return "a FUSE server died"
        if self.is_live and self._sandbox and not self._sandbox.is_alive():
            return "their sandbox died"
        return ""

    def move(self, state: State, private: PrivateFiles, carried: Carried) -> bool:
        """Make an idle container as good as a new one of this state, if that can be done."""
        mount = self.mount
        if mount.is_lost or private != self.private:
            return False
        if mount.settled.id != state.id:
            self._written_ns = time.time_ns()
            if not mount.move_to(state, private):
                return False
        if mount.outdated:
            return False
        if self._sandbox and (not self._sandbox.is_alive() or self._sandbox.is_outdated()):
            self.close_sandbox()
        if self._sandbox:
            self._sandbox.raise_last_pid(carried.last_pid)
        self._carried = carried
        return True

    def start(self) -> Start:
        """Whatever is written from now on is newer than all that earlier steps wrote."""
        file_clock.move_past(self._written_ns)
        return Start.now()

    def begin(self, call: Call, transcript: Transcript) -> Running:
        """The caller removes the command from `running`."""
        command = Running(call, transcript, self.sandbox, self.is_busy)
        # Any process can print what another was given.
        for secrets in self.secrets.values():
            transcript.mask(secrets.values())
        if call.secrets:
            self.secrets[call.digest] = call.secrets
            for other in self.running:
                other.transcript.mask(call.secrets.values())
        command.had_company = self.disturb()
        self.running.add(command)
        return command

    def disturb(self) -> bool:
        """Note that the running commands are not alone, and say whether there are any."""
        for command in self.running:
            command.had_company = True
        return bool(self.running)

    def run(
        self, running: Running, limits: Limits, stop: Stop, shell: Shell | None, *, is_guest: bool
    ) -> SessionResult:
        """Either `stop` or an interruption ends the command. After `stop`, no one wants its result.

        A guest among another rollout's processes, like a tool that only reads, leaves their network and caps alone.
        `shell` is the step's session, if that is open.
        """
        call, config = running.call, self.mount.settled.config
        action = call.action
        is_visit = running.found_processes and (is_guest or call.invocation.mutates is False)
        command = Command(
            call.invocation.argv,
            call.variables(config),
            call.cwd(config),
            action.user or config.user,
            call.invocation.stdin,
            None if is_visit and not action.network else action.network,
            action.merge_stderr,
            limits,
            keep_caps=is_visit,
            fixed_variables=action.fixed_variables,
        )
        if action.background:
            return SessionResult(_start(running, command))
        run, on_output = partial(self._run, running, stop), self._heeding(running.transcript.write)
        if action.session:
            return run_in_session(shell, call, config, command, run, on_output, self._secret_values)
        return SessionResult(run(command, on_output))

    def _run(self, running: Running, stop: Stop, command: Command, on_output: OnOutput) -> Finish:
        written = self.mount.written_bytes
        finish = running.sandbox.run(command, on_output, written, (stop, running.interruption))
        stop.check()
        # The sandbox polls this limit, so a quick step can pass it unseen.
        most = command.limits.written_bytes or 0
        if 0 < most < _BEYOND_A_QUICK_STEP and finish.ending == "exited" and written() > most:
            return replace(finish, ending="disk", exit_code=finish.exit_code or 137)
        return finish

    def _secret_values(self) -> set[bytes]:
        return {value for secrets in list(self.secrets.values()) for value in secrets.values()}

    def connect(self, port: int) -> socket.socket:
        """To its loopback, without the rollout's lock. Raises ConnectionRefusedError if nothing listens."""
        if (sandbox := self._sandbox) is None:
            raise ConnectionRefusedError
        return sandbox.connect(port)

    def interrupt(self, call_id: str = "") -> bool:
        """End the running commands, or only those with this id, and keep their steps."""
        commands = [each for each in list(self.running) if call_id in ("", each.call.call_id)]
        for command in commands:
            command.interruption.request()
        return bool(commands)

    def drop_writes(self) -> None:
        """Stop its processes and free its disk, at once or when its running commands have landed."""
        self.is_dropped = True
        if not self.interrupt():
            self.close()

    def has_processes(self) -> bool:
        return self._sandbox is not None and self._sandbox.has_processes()

    def snapshot(
        self, batch: Batch, window: tuple[int, int] | None, keeps_private: bool, *, is_quiet: bool
    ) -> Capture:
        """The files at one moment. `is_quiet` promises that no process is there.

        Without `keeps_private`, the sandbox's volatile files are only looked for.
        """
        with self._sandbox.frozen() if self._sandbox and not is_quiet else nullcontext():
            files = self.mount.snapshot(
                batch, window, quiet=is_quiet, frozen=True, keeps_private=keeps_private
            )
            if self._sandbox is None:
                return Capture.of(files, self._carried)
            has_files = self._sandbox.has_volatile_files()
            saw_secrets = self.saw_secrets and (has_files or bool(files.private))
            carried = Carried(self._sandbox.last_pid(), saw_secrets=saw_secrets)
            if has_files and keeps_private:
                saved = blobs.write_pieces(batch, self._sandbox.save_volatile_files())
                carried = replace(carried, volatile=Output(saved.size, blob=saved.digest))
            return Capture.of(files, carried, has_files)

    def settle(self, state: State, taken: Capture, *, is_live: bool) -> bool:
        """The last snapshot is stored as `state`. Says whether the mount now equals that."""
        self.private, self._carried, self.is_live = taken.private, taken.carried or self._carried, is_live
        if state.id != self.mount.settled.id:
            self._written_ns = time.time_ns()
        if self.secrets and not is_live:
            self.secrets = {}
            self.close_sandbox()  # they passed through its keeper's memory, which a later checkpoint would hold
        return self.mount.settle(state.without_checkpoint)

    def end_processes(self) -> None:
        if self._sandbox:
            self._sandbox.end_processes()

    def close_sandbox(self) -> None:
        """Ends its processes. The next command gets a new one."""
        if sandbox := self.give_up_sandbox():
            sandbox.close()

    def give_up_sandbox(self) -> Sandbox | None:
        """The caller closes it."""
        sandbox, self._sandbox = self._sandbox, None
        return sandbox

    def close(self) -> None:
        try:
            self.close_sandbox()
            if self.is_dropped:
                self.dropped_bytes = self.dropped_bytes or self.mount.kept_bytes + self.mount.written_bytes()
        finally:
            self.mount.close()

    def _heeding(self, on_output: Callable[[int, bytes], None]) -> Callable[[int, bytes], None]:
        """A refused `fallocate`, a quota and a tmpfs that is full for a moment leave no trace but a complaint."""
        tails = {1: b"", 2: b""}

        def heed(stream: int, data: bytes) -> None:
            text = tails[stream] + data
            if any(complaint in text for complaint in _FULL_DISK_COMPLAINTS):
                self.mount.suspect_full_disk()
            tails[stream] = text[-_LONGEST_COMPLAINT:]
            on_output(stream, data)

        return heed


def _start(running: Running, command: Command) -> Finish:
    """The step ends once its command has started. The daemon's own limits on time and output are for steps."""
    sandbox, action = running.sandbox, running.call.action
    limits = replace(command.limits, timeout_seconds=action.limits.timeout_seconds, output_bytes=None)
    terminal = action.terminal and TerminalSize(*action.terminal)
    running.call.on_start(sandbox.start(replace(command, limits=limits), terminal))
    return Finish(0, "exited", sandbox.has_network, processes_left=True, last_pid=sandbox.last_pid())
