"""The daemon's side of the FUSE servers."""

import itertools
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from msgspec.structs import replace

from trajcache.errors import Refused, Unavailable
from trajfs.mounts import kernel
from trajfs.mounts.children import Child, log
from trajfs.mounts.protocol import (
    VIEW_ROOT,
    AddView,
    Fault,
    Inspect,
    Reply,
    Request,
    Start,
    decode_reply,
    encode,
)
from trajfs.store import Store

_MOST_SERVERS = max(1, min(4, len(os.sched_getaffinity(0)) // 2))
_VIEWS_BEFORE_ANOTHER_SERVER = 4


class ServerDied(Unavailable):
    def __init__(self) -> None:
        super().__init__("a FUSE server died")


class Server:
    """One process and its one mount. The process starts at once; `start` waits for it and mounts."""

    def __init__(self, store: Store) -> None:
        self._requests, theirs = Pipe()
        self._lock = threading.Lock()
        self.path: Path | None = None
        self.users = 0
        with theirs:
            self.child = Child(store, "trajfs.mounts.server", [str(theirs.fileno())], [theirs.fileno()])

    def start(self, request: Start) -> None:
        try:
            self.call(request)
        except Unavailable as error:
            self.stop()
            raise Refused(
                f"cannot mount FUSE at {os.fsdecode(request.path)} ({error}); "
                "check that this user may write there and that `fusermount3` is setuid root"
            ) from error
        self.path = Path(os.fsdecode(request.path))

    def call(self, request: Request) -> Reply:
        data = encode(request)
        with self._lock:
            try:
                self._requests.send_bytes(data)
                reply = decode_reply(self._requests.recv_bytes())
            except (EOFError, OSError):
                self.child.kill()
                raise ServerDied from None
        if reply.error:
            raise Unavailable(f"the FUSE server failed: {reply.error}")
        return reply

    def stop(self) -> None:
        self.child.kill()
        with self._lock:
            self._requests.close()


class Watch:
    """What has happened to some views of one server since it was last asked."""

    def __init__(self, server: Server, names: list[str], *, shared: bool = False) -> None:
        self._server = server
        self._request = Inspect(names)
        self._last = server.call(self._request) if shared else Reply()
        # How many the views had served since this watch began, when it was last asked.
        self.requests = 0

    @property
    def is_lost(self) -> bool:
        return not self._server.child.alive

    def news(self, since_ns: int, reply: Reply | None = None) -> tuple[bool, Fault | None]:
        """Whether a region's file was read, and the fault, if there was one after that time."""
        try:
            reply = reply or self._server.call(self._request)
        except ServerDied as error:
            return True, Fault(str(error))
        last, self._last = self._last, replace(reply, drafts=None)
        self.requests += reply.requests - last.requests
        fault = reply.fault if reply.faults > last.faults else None
        return (
            reply.entropy_reads > last.entropy_reads,
            fault if fault and fault.time_ns >= since_ns else None,
        )


class Servers:
    """A few servers that show views as subfolders. One that has died is replaced."""

    def __init__(self, store: Store, folder: Path, source: str) -> None:
        self._store = store
        self._folder = folder
        self._source = source
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._servers: list[Server] = []
        self._spare: Server | None = None

    def acquire(self, prefer: Callable[[Server], bool] = lambda server: False) -> Server:
        with self._lock:
            for dead in [server for server in self._servers if not server.child.alive]:
                log.error("a FUSE server died; its mounts are lost, and new ones get a new server")
                self._servers.remove(dead)
                self._stop(dead)
            server = min(self._servers, key=lambda server: server.users, default=None)
            if preferred := next(filter(prefer, self._servers), None):
                server = preferred
            elif (
                server and server.users >= _VIEWS_BEFORE_ANOTHER_SERVER and len(self._servers) < _MOST_SERVERS
            ):
                server = None
            if server is None:
                path = self._folder / str(next(self._numbers))
                path.mkdir(parents=True, exist_ok=True)
                server = Server(self._store)
                # Only the daemon can reach this mount. Users get nosuid binds of its subfolders.
                options = ["allow_other", "suid"] if os.geteuid() == 0 else []
                server.start(self._start(path, options, None))
                self._servers.append(server)
            server.users += 1
            return server

    def release(self, server: Server) -> None:
        with self._lock:
            server.users -= 1

    def dedicated(self, path: Path, view: AddView) -> Server:
        """A server for one view, for a user who may not make bind mounts. The caller stops it."""
        with self._lock:
            server = self._spare if self._spare and self._spare.child.alive else Server(self._store)
            self._spare = None
        server.start(self._start(path, ["allow_other"] if _users_may_share() else [], view))
        return server

    def prepare_spare(self) -> None:
        """Start the process for the next dedicated server ahead of need."""
        with self._lock:
            self._spare = self._spare or Server(self._store)

    def add_view(self, server: Server, view: AddView) -> Path:
        assert server.path is not None
        server.call(view)
        return server.path / view.name / VIEW_ROOT

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def drop_view(self, server: Server, name: str) -> None:
        assert server.path is not None
        with suppress(OSError):
            (server.path / name / VIEW_ROOT).rmdir()
            (server.path / name).rmdir()

    def close(self) -> None:
        with self._lock:
            for server in [*self._servers, *filter(None, [self._spare])]:
                self._stop(server)
            self._servers, self._spare = [], None

    def _start(self, path: Path, options: list[str], view: AddView | None) -> Start:
        usual = ["default_permissions", "noatime", f"fsname={self._source}", "subtype=trajcache"]
        return Start(bytes(path), bytes(self._folder), usual + options, view)

    def _stop(self, server: Server) -> None:
        server.stop()
        if server.path:
            kernel.unmount(server.path)
            with suppress(OSError):
                server.path.rmdir()


def _users_may_share() -> bool:
    try:
        return bool(re.search(rb"(?m)^\s*user_allow_other\b", Path("/etc/fuse.conf").read_bytes()))
    except OSError:
        return False
