"""Starting the user's own daemon."""

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import BinaryIO

from trajcache.endpoint import settings
from trajcache.endpoint.addresses import is_served
from trajcache.endpoint.variables import asked_settings
from trajcache.errors import Refused, Unavailable

_TAKEN = 3
_MOST_STARTS = 3
_POLL_SECONDS = 0.01
# Recovery after a crash, or the drain of a daemon that is stopping, may come first.
_PATIENCE_SECONDS = 300


def require_daemon() -> None:
    """`trajcache-client` comes without one."""
    if find_spec("trajcached") is None:
        raise Refused(
            "only the client is installed, so there is no daemon to start here; set TRAJCACHE_ADDRESS to "
            "a running one, or on Linux install the whole of TrajCache in place of trajcache-client"
        )


def launch(store: str, find: Callable[[], str | None]) -> str:
    """Start a daemon on the store, unless another client gets there first, and return its address."""
    require_daemon()
    privately = partial(os.open, mode=0o600)
    try:
        os.makedirs(store, mode=0o700, exist_ok=True)
        with open(os.path.join(store, "trajcached.log"), "a+b", buffering=0, opener=privately) as log:
            # Racing clients queue on the folder, so that one daemon is started and not one for each.
            folder = os.open(store, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                return _start(store, find, log)
            finally:
                os.close(folder)
    except OSError as error:
        raise Refused(f"cannot start the daemon on {store}: {error.strerror}") from None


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
