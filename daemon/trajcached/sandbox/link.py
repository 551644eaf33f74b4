"""The daemon's end of one keeper."""

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trajcached.sandbox.inside import linux, wire
from trajcached.sandbox.inside.processes import read

KEEPER_GONE = (EOFError, ConnectionError)


class KeeperLink:
    """Owns `channel`, and only uses `pidfd`. `send` and `ask` raise one of KEEPER_GONE if the keeper has died."""

    def __init__(self, channel: socket.socket, pidfd: int) -> None:
        self._channel, self.pidfd = channel, pidfd
        self._sending, self._asking = threading.Lock(), threading.Lock()

    @property
    def pid(self) -> int:
        """Process 1, as the host numbers it."""
        words = Path(f"/proc/self/fdinfo/{self.pidfd}").read_text().split()
        return int(words[words.index("Pid:") + 1])

    def send(self, *message: Any, descriptors: Sequence[int] = ()) -> None:
        with self._sending:
            if self._channel.fileno() < 0:
                raise EOFError
            wire.send(self._channel, message, descriptors)

    def ask(self, *message: Any, descriptors: Sequence[int] = ()) -> tuple[Any, list[int]]:
        with self._asking:
            self.send(*message, descriptors=descriptors)
            return wire.receive(self._channel)

    def stream_to(self, verb: str, pieces: Iterable[bytes]) -> Any:
        """Ask, with a pipe from which the keeper reads `pieces`."""
        with self._asking:
            source, sink = os.pipe()
            try:
                with contextlib.suppress(BrokenPipeError), open(sink, "wb") as pipe:
                    with open(source, "rb"):
                        self.send(verb, descriptors=[source])
                    pipe.writelines(pieces)
            finally:
                answer, _ = wire.receive(self._channel)
            return answer

    def is_alive(self) -> bool:
        return self._channel.fileno() >= 0 and not self._has_exited(0)

    def was_killed(self) -> bool:
        """Its namespaces take a while to go, and until then it seems alive."""
        pending = read(f"/proc/{self.pid}/status").partition(b"\nShdPnd:")[2].partition(b"\n")[0]
        return bool(int(pending or b"0", 16) & (1 << (signal.SIGKILL - 1)))

    def kill(self) -> None:
        """Process 1 is the last of its namespace to go, so its exit proves that the others are gone."""
        if self._channel.fileno() >= 0:
            with contextlib.suppress(ProcessLookupError):
                linux.kill(self.pidfd)
            self._has_exited(None)

    def replace(self, channel: socket.socket) -> None:
        """Hang up on the keeper, and speak to the one on `channel`. `pidfd` keeps its number."""
        with self._sending:
            self._channel.close()
            self._channel = channel
        _, [pidfd] = self.ask("open_process")
        os.dup2(pidfd, self.pidfd, inheritable=False)
        os.close(pidfd)

    def close(self) -> None:
        with self._sending:
            self._channel.close()

    def _has_exited(self, wait_ms: int | None) -> bool:
        exited = select.poll()
        exited.register(self.pidfd, select.POLLIN)
        return bool(exited.poll(wait_ms))
