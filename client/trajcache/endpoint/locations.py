"""Where a store and its socket are when nobody says. The daemon and its clients must agree.

`trajctl` comes here on every run, so it does without pathlib, and loads BLAKE3 only when that is needed.
"""

import os

SYSTEM_SOCKET = "/run/trajcache/trajcached.sock"
_MAX_SOCKET_PATH = 107


def store_folder(named: str | os.PathLike[str] | None = None) -> str:
    data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    folder = named or os.environ.get("TRAJCACHE_STORE") or os.path.join(data_home, "trajcache")
    return os.path.realpath(os.path.expanduser(folder))


def spare_socket_folder() -> str:
    return f"/tmp/trajcache-{os.geteuid()}"


def socket_path(store: str | os.PathLike[str]) -> str:
    """The socket of a daemon that has no `--listen`: in its store, unless that path cannot name a socket."""
    inside = os.path.join(os.path.realpath(store), "trajcached.sock")
    if inside.isprintable() and len(inside.encode()) <= _MAX_SOCKET_PATH and not set(inside) & set("%?#"):
        return inside
    from blake3 import blake3

    return f"{spare_socket_folder()}/{blake3(os.fsencode(inside)).hexdigest(12)}.sock"
