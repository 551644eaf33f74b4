"""Stopping a daemon."""

import time
from contextlib import closing, suppress

from trajcache.connection import Connection
from trajcache.endpoint import is_served, knock
from trajcache.errors import Unavailable
from trajcache.v1 import trajcache_pb2 as pb

_POLL_SECONDS = 0.01


def shut_down(connection: Connection) -> bool:
    """Whether there was a daemon. One that is starting, or already stopping, is waited for."""
    endpoint, found = connection.endpoint, False
    while not (address := endpoint.find()):
        if not (endpoint.store and is_served(endpoint.store)):
            return found
        found = True
        time.sleep(_POLL_SECONDS)
    with closing(connection.to(address)) as pinned:
        pid = 0
        with suppress(OSError):
            # The daemon's own idea of its pid is no use from another container; then the kernel's is 0.
            pid = knock(address)
        try:
            pinned.unary("Shutdown", pb.ShutdownRequest(), pb.ShutdownResponse)
        except Unavailable:
            # On a Unix socket this means that it is stopping already. Over TCP it may be a failed handshake.
            if not address.startswith("unix:"):
                raise
        is_visible = pid and _is_running(pid)
        while _is_running(pid) if is_visible else pinned.endpoint.find():
            time.sleep(_POLL_SECONDS)
    return True


def _is_running(pid: int) -> bool:
    """A daemon that has ended stays listed until its parent has waited for it, with its one thread."""
    try:
        with open(f"/proc/{pid}/status") as status:
            fields = dict(line.split(":\t", 1) for line in status if ":\t" in line)
    except (FileNotFoundError, ProcessLookupError):
        return False
    return not (fields["State"].startswith("Z") and int(fields["Threads"]) == 1)
