"""Addresses, and whether a daemon is at one."""

import fcntl
import os
import socket
import stat
import sys

from trajcache.endpoint import locations
from trajcache.errors import Forbidden, InvalidInput

_TCP_CONNECT_SECONDS = 10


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
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED) if sys.platform == "linux" else 0


def certificate_fault(address: str, authority: str | os.PathLike[str] | None) -> str:
    """Why the certificate at HOST:PORT is refused, if it is. gRPC reports only the last address that it tried."""
    import ssl

    host, _, port = address.rpartition(":")
    context = ssl.create_default_context(cafile=authority and os.path.expanduser(authority))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((host := host.strip("[]"), int(port)), _TCP_CONNECT_SECONDS) as plain:
            context.wrap_socket(plain, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        if "mismatch" in error.verify_message:
            return f"its certificate is for another name than {host}; connect by a name that it lists"
        return f"its certificate is not trusted: {error.verify_message}; check TRAJCACHE_TLS_CA"
    except OSError:
        pass
    return ""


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
