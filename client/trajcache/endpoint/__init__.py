"""Which daemon a client talks to, and whether it is there."""

import fcntl
import os
import socket
import stat

from trajcache.endpoint import locations
from trajcache.errors import Forbidden, InvalidInput, Unavailable

_TCP_CONNECT_SECONDS = 10
FILE_VARIABLES = ("TRAJCACHE_ANNOTATIONS", "TRAJCACHE_CONFIG")
_SETTING_VARIABLES = (*FILE_VARIABLES, "TRAJCACHE_DRIVER", "TRAJCACHE_REMOTE", "TRAJCACHE_METRICS")


def asked_settings() -> dict[str, str]:
    """The daemon's variables that are set in this process, with absolute paths."""
    return {
        name: os.path.abspath(os.path.expanduser(value)) if name in FILE_VARIABLES else value
        for name in _SETTING_VARIABLES
        if (value := os.environ.get(name))
    }


def parse_address(text: str) -> str:
    """`unix:PATH` with an absolute path, or `HOST:PORT`."""
    text = text.strip()
    host, _, port = text.rpartition(":")
    if not text.startswith("unix:"):
        if "://" in text:
            raise InvalidInput(f"the address {text[:200]!r} is not unix:PATH, a path or HOST:PORT")
        if host and "/" not in host:
            if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
                raise InvalidInput(f"the address {text[:200]!r} has no port between 1 and 65535")
            return text
    path = text.removeprefix("unix://").removeprefix("unix:")
    return "unix:" + os.path.abspath(os.path.expanduser(path))


def knock(address: str) -> int:
    """The listener's pid, or 0 if it has none here. Else raises OSError, which unlike gRPC's names the cause."""
    if not address.startswith("unix:"):
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _TCP_CONNECT_SECONDS).close()
        except UnicodeError:
            raise OSError(f"{host[:100]!r} is not a host name") from None
        return 0
    path = address.removeprefix("unix:")
    if (folder := os.path.dirname(path)) == locations.spare_socket_folder():
        status = os.lstat(folder)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise Forbidden(f"{folder} is not a folder of yours alone, so its sockets cannot be trusted")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.connect(path)
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)


def is_served(store: str) -> bool:
    """Whether a daemon holds the store, though it may still be starting or already be stopping."""
    try:
        with open(os.path.join(store, "lock"), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class Endpoint:
    """Either an `address` that someone else keeps a daemon at, or a `store` for the user's own daemon."""

    def __init__(self, address: str | None = None, store: str | os.PathLike[str] | None = None) -> None:
        if not address and not store:
            address = os.environ.get("TRAJCACHE_ADDRESS")
            # The service's folder outlasts a restart, during which no client may turn to a store of its own.
            has_service = os.path.isdir(os.path.dirname(locations.SYSTEM_SOCKET))
            if has_service and not address and not os.environ.get("TRAJCACHE_STORE"):
                address = locations.SYSTEM_SOCKET
        self.address = parse_address(address) if address else None
        self.store = None if address else locations.store_folder(store)

    def find(self) -> str | None:
        """The address of the daemon, if it is running."""
        address = self.address
        try:
            address = address or self._own_address()
            knock(address)
        except (FileNotFoundError, ConnectionError):
            return None
        except OSError as error:
            kind = Forbidden if isinstance(error, PermissionError) else Unavailable
            where = address or self.store
            raise kind(f"cannot reach the daemon at {where}: {error.strerror or error}") from None
        return address

    def reach(self) -> str:
        """The address of the daemon, which is started first if it is the user's own."""
        if address := self.find():
            return address
        if self.store is None:
            raise Unavailable(
                f"no daemon listens at {self.address}; start it, or use --store for one of your own"
            )
        from trajcache.endpoint.launch import launch

        return launch(self.store, self.find)

    def _own_address(self) -> str:
        assert self.store is not None
        usual = "unix:" + locations.socket_path(self.store)
        try:
            with open(os.path.join(self.store, "address"), "rb") as file:
                written = os.fsdecode(file.read().strip())
        except FileNotFoundError:
            return usual
        # An address that a dead daemon left behind may now belong to another store's.
        return parse_address(written) if written not in ("", usual) and is_served(self.store) else usual
