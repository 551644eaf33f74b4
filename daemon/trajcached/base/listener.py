"""What a daemon takes before it changes anything: its store, and the place of its socket."""

import fcntl
import grp
import logging
import os
import stat
import time
from pathlib import Path
from urllib.parse import quote

from msgspec import Struct

from trajcache.endpoint import knock, parse_address
from trajcache.errors import InvalidInput, Refused
from trajcached.base.config import Config
from trajfs.store import check_format

_log = logging.getLogger(__name__)
_MOST_SOCKET_BYTES = 107
# A daemon empties or prunes these as it starts.
_WORKING_FOLDERS = ("scratch", "layers", "sandboxes", "imports", "private")


class AlreadyRunning(Refused):
    pass


def lock_store(store: Path) -> None:
    if store.exists() and not store.is_dir():
        raise InvalidInput(f"the store {store} is not a folder")
    # In this order, because a racing daemon writes the marker before it makes any of the folders.
    used = [name for name in _WORKING_FOLDERS if (store / name).exists()]
    if (store / "format").exists():
        check_format(store, may_create=False)
    elif used:
        raise Refused(f"{store} is not a store, and its {used[0]!r} is in the way; give an empty folder")
    store.mkdir(mode=0o700, parents=True, exist_ok=True)
    _take_lock(store / "lock", f"the store {store}")


def _take_lock(path: Path, what: str) -> None:
    """Hold a kernel lock until the process ends."""
    _refuse_if_foreign(path)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    # Clients take the lock for a moment, to see whether a daemon has it.
    for _ in range(20):
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
    raise AlreadyRunning(f"another trajcached is already using {what}")


def _refuse_if_foreign(path: Path) -> None:
    if os.path.lexists(path) and (path.is_symlink() or path.lstat().st_uid != os.geteuid()):
        raise Refused(f"{path} is a symlink or belongs to another user; remove it, or choose another place")


class Listener(Struct, frozen=True):
    """Where callers come in. There is always a socket; `group` may use it besides its owner."""

    socket: Path
    tcp: tuple[str, ...]
    group: int | None

    @classmethod
    def of(cls, config: Config, usual_socket: Path) -> "Listener":
        if bare := next(filter(str.isdigit, config.listen), None):
            raise InvalidInput(f"listen: a port needs its host, as in 127.0.0.1:{bare} or 0.0.0.0:{bare}")
        addresses = dict.fromkeys(map(parse_address, config.listen))
        sockets = [Path(each.removeprefix("unix:")) for each in addresses if each.startswith("unix:")]
        if len(sockets) > 1:
            raise InvalidInput("listen: give at most one unix:PATH")
        socket = sockets[0] if sockets else usual_socket
        if socket.name.startswith(":"):
            raise InvalidInput(f"listen: a port needs its host, as in 0.0.0.0{socket.name}")
        if len(bytes(socket)) > _MOST_SOCKET_BYTES:
            raise InvalidInput(f"listen: a socket's path has at most {_MOST_SOCKET_BYTES} bytes: {socket}")
        if config.socket_group and socket.is_relative_to(config.store):
            raise InvalidInput(
                "socket_group cannot reach a socket in the store; set listen to a path outside it"
            )
        tcp = tuple(each for each in addresses if not each.startswith("unix:"))
        return cls(socket, tcp, _group_id(config.socket_group) if config.socket_group else None)

    @property
    def address(self) -> str:
        return f"unix:{self.socket}"

    @property
    def uri(self) -> str:
        """gRPC reads the address as a URI, in which some characters of a path would mean other things."""
        return "unix:" + quote(bytes(self.socket))

    def lock(self) -> None:
        """gRPC would silently take the path from whoever listens there."""
        folder = self.socket.parent
        if not folder.exists():
            self._make_folder(folder)
        status = folder.stat()
        if not {status.st_uid, folder.lstat().st_uid} <= {0, os.geteuid()}:
            raise Refused(f"{folder} belongs to another user, so the socket cannot be put there")
        if status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX:
            raise Refused(f"anyone could replace a socket in {folder}; run `chmod o-w` or `chmod +t` on it")
        _take_lock(self._sibling(".lock"), f"the socket {self.socket}")
        _refuse_if_foreign(self.socket)
        if self.socket.exists() and not self.socket.is_socket():
            raise Refused(f"{self.socket} exists and is not a socket")
        try:
            knock(self.address)
        except (FileNotFoundError, ConnectionRefusedError):
            self._warn_if_out_of_reach(folder)
        else:
            raise AlreadyRunning(f"another program is listening on {self.socket}")

    def make_mounts_folder(self, chosen: Path | None) -> Path:
        """The folder for mounts that name no place, open to those who may use the socket and no one else."""
        shared = self.socket.parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX)
        folder = chosen or (self._sibling(".mounts") if shared else self.socket.with_name("mounts"))
        if chosen and chosen.is_dir():
            self._warn_if_out_of_reach(chosen)
        else:
            self._make_folder(folder)
        return folder.resolve()

    def admit(self, path: Path, mode: int) -> None:
        """Give `mode` to the owner and the group, or without a group its owner's part alone."""
        if self.group is not None:
            try:
                os.chown(path, -1, self.group)
            except PermissionError:
                raise Refused(
                    "socket_group must be one of the daemon's own groups, unless it is root"
                ) from None
        path.chmod(mode & 0o700 if self.group is None else mode)

    def _make_folder(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _refuse_if_foreign(folder)
        self.admit(folder, 0o750)

    def _sibling(self, ending: str) -> Path:
        return self.socket.with_name(self.socket.name + ending)

    def _warn_if_out_of_reach(self, folder: Path) -> None:
        for each in (folder, *folder.parents) if self.group is not None else ():
            status = each.stat()
            if not status.st_mode & (stat.S_IXGRP if status.st_gid == self.group else stat.S_IXOTH):
                _log.warning("the members of socket_group may be unable to enter %s", each)


def _group_id(name: str) -> int:
    try:
        return (
            int(name) if name.isascii() and name.isdigit() and len(name) < 10 else grp.getgrnam(name).gr_gid
        )
    except KeyError:
        raise InvalidInput(f"socket_group: there is no group {name!r}; make it with `groupadd`") from None
