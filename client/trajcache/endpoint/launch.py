"""Starting the user's own daemon, and stopping one."""

import ctypes
import fcntl
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, BinaryIO

from trajcache.endpoint import asked_settings, is_served, knock, settings
from trajcache.errors import Refused, Unavailable
from trajcache.v1 import trajcache_pb2 as pb

if TYPE_CHECKING:
    from trajcache.connection import Connection

_TAKEN = 3
_MOST_STARTS = 3
_PIDFD_OPEN = 434  # conda's Python has no `os.pidfd_open`
_POLL_SECONDS = 0.01
# Recovery after a crash, or the drain of a daemon that is stopping, may come first.
_PATIENCE_SECONDS = 300


def launch(store: str, find: Callable[[], str | None]) -> str:
    """Start a daemon on the store, unless another client gets there first, and return its address."""
    try:
        os.makedirs(store, mode=0o700, exist_ok=True)
        with open(os.path.join(store, "trajcached.log"), "a+b", buffering=0, opener=_privately) as log:
            # Racing clients queue on the folder, so that one daemon is started and not one for each.
            folder = os.open(store, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                return _start(store, find, log)
            finally:
                os.close(folder)
    except OSError as error:
        raise Refused(f"cannot start the daemon on {store}: {error.strerror}") from None


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _start(store: str, find: Callable[[], str | None], log: BinaryIO) -> str:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    daemon, log_start, starts = None, 0, 0
    while not (address := find()):
        status = daemon.returncode if daemon else _TAKEN
        # A daemon that lost a race for the store is tried again, but its socket may be taken for good.
        vacant = status == _TAKEN and not is_served(store)
        if status not in (None, _TAKEN) or (vacant and starts == _MOST_STARTS):
            log.seek(log_start)
            lines = log.read().decode(errors="replace").strip().splitlines()
            reason = lines[-1].removeprefix("trajcached: ") if lines else f"exit status {status}"
            raise Refused(f"the daemon cannot start: {reason} (log: {log.name})")
        if time.monotonic() > deadline:
            raise Unavailable(f"the daemon on {store} does not answer (log: {log.name})")
        if vacant:
            log_start, starts = log.seek(0, os.SEEK_END), starts + 1
            daemon = _spawn(store, log)
        time.sleep(_POLL_SECONDS)
    return address


def _spawn(store: str, log: BinaryIO) -> "subprocess.Popen[bytes]":
    environment = {name: value for name, value in os.environ.items() if name != "TRAJCACHE_ADDRESS"}
    started_with = settings.digests()
    daemon = subprocess.Popen(
        [sys.executable, "-m", "trajcached", "--store", store],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        cwd="/",
        env=environment | asked_settings(),
        start_new_session=True,
    )
    threading.Thread(target=daemon.wait, name="trajcached reaper", daemon=True).start()
    settings.remember(store, daemon.pid, started_with)
    return daemon


def shut_down(connection: "Connection") -> bool:
    """Whether there was a daemon. One that is starting, or already stopping, is waited for."""
    endpoint, found = connection.endpoint, False
    while not (address := endpoint.find()):
        if not (endpoint.store and is_served(endpoint.store)):
            return found
        found = True
        time.sleep(_POLL_SECONDS)
    with ExitStack() as cleanup:
        pinned = cleanup.enter_context(closing(connection.to(address)))
        process = None
        with suppress(OSError):
            # The daemon's own idea of its pid is no use from another container; then the kernel's is 0.
            opened = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_PIDFD_OPEN, knock(address), 0)))
            if opened >= 0:
                cleanup.callback(os.close, process := opened)
        try:
            pinned.unary("Shutdown", pb.ShutdownRequest(), pb.ShutdownResponse)
        except Unavailable:
            # On a Unix socket this means that it is stopping already. Over TCP it may be a failed handshake.
            if not address.startswith("unix:"):
                raise
        if process is None:
            while pinned.endpoint.find():
                time.sleep(10 * _POLL_SECONDS)
        else:
            waiter = select.poll()
            waiter.register(process, select.POLLIN)
            waiter.poll()
    return True
