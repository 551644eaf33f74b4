"""Processes that read the store for the daemon. They die with it, and ask it for objects that are missing."""

import logging
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from trajcache.errors import TrajCacheError
from trajfs.mounts import kernel
from trajfs.mounts.protocol import Log, decode_event
from trajfs.store import Store

log = logging.getLogger("trajfs.mounts")


class Child:
    def __init__(self, store: Store, module: str, arguments: Sequence[str], fds: Sequence[int] = ()) -> None:
        self._store = store
        self._events, theirs = Pipe()
        self._sending = threading.Lock()
        command = [sys.executable, "-P", "-m", module, str(store.folder.absolute()), str(theirs.fileno())]
        started: Future[subprocess.Popen[bytes]] = Future()
        # The kernel kills the child when the thread that started it ends, so that cannot be the caller's.
        self._thread = threading.Thread(
            target=self._attend,
            args=([*command, *arguments], [theirs.fileno(), *fds], started),
            name=module,
            daemon=True,
        )
        self._thread.start()
        with theirs:
            self.process = started.result()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def wait(self) -> int:
        self._thread.join()
        return self.process.returncode

    def kill(self) -> None:
        self.process.kill()
        self.wait()

    def _attend(self, command: list[str], fds: list[int], started: Future[subprocess.Popen[bytes]]) -> None:
        nothing = subprocess.DEVNULL
        try:
            process = subprocess.Popen(
                command, stdin=nothing, stdout=nothing, pass_fds=fds, cwd="/", start_new_session=True
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with suppress(EOFError, OSError):
            while True:
                event = decode_event(self._events.recv_bytes())
                if isinstance(event, Log):
                    log.error("%s", event.text)
                else:
                    threading.Thread(target=self._fetch, args=(event.key,), daemon=True).start()
        process.wait()
        with self._sending:
            self._events.close()

    def _fetch(self, key: bytes) -> None:
        try:
            if self._store.fetch_missing:
                self._store.fetch_missing(key)
        except TrajCacheError as error:
            log.error("cannot fetch %s for a mount: %s", key.hex(), error)
        finally:
            with self._sending, suppress(OSError):
                self._events.send_bytes(key)


def begin_child() -> tuple[Store, Connection]:
    """The child's side: its store, and its socket for events. Its own arguments start at the third."""
    kernel.die_with_parent()
    kernel.keep_freed_memory()
    return Store(Path(sys.argv[1]), readonly=True), Connection(int(sys.argv[2]))
