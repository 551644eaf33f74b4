"""Starts a step's command, and fails as a shell would."""

import errno
import os
import stat

from . import linux
from .users import User

DEFAULT_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NOT_FOUND, _CANNOT_RUN = 127, 126


class NotStarted(Exception):
    def __init__(self, exit_code: int, subject: bytes, cause: str) -> None:
        self.exit_code = exit_code
        self.line = b"trajcache: %s: %s\n" % (subject[:1000], cause.encode())


def spawn(
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: bytes,
    user: User | None,
    streams: list[int] | bytes,
    extra: list[int],
) -> int:
    """`streams` and `extra` are as for `linux.spawn`. With no `user`, the keeper's own ids are kept.

    The keeper takes on the user's ids for a moment, because spawning is far cheaper than forking Python.
    """
    try:
        os.chdir(cwd)  # as root, because Docker starts a user even where that user could not go
    except OSError as error:
        linux.raise_if_fault(error)
        raise NotStarted(_CANNOT_RUN, b"cannot change to " + cwd, str(error.strerror)) from None
    try:
        if user:
            for stream in [streams] if isinstance(streams, bytes) else streams:
                os.chown(stream, user.uid, user.gid)  # or the step could not open /dev/stdout
            os.setgroups(user.groups)
            os.setresgid(user.gid, user.gid, 0)
            os.setresuid(user.uid, user.uid, 0)
        return _search_and_start(argv, env, streams, extra)
    finally:
        if user:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
            linux.forbid_inspection()  # a change of user resets it


def _search_and_start(
    argv: list[bytes], env: dict[bytes, bytes], streams: list[int] | bytes, extra: list[int]
) -> int:
    name = argv[0]
    path = name
    if b"/" not in name:
        found = []
        for folder in env.get(b"PATH", DEFAULT_PATH).split(b":"):
            path = (folder or b".") + b"/" + name
            if _is_file(path):
                found.append(path)
                if os.access(path, os.X_OK):
                    break
        if not found:
            raise NotStarted(_NOT_FOUND, name, "command not found")
        path = found[-1]
    try:
        try:
            return linux.spawn(path, argv, env, streams, extra)
        except OSError as error:
            if error.errno != errno.ENOEXEC or _is_binary(path):
                raise
        return linux.spawn(b"/bin/sh", [b"sh", path, *argv[1:]], env, streams, extra)
    except OSError as error:
        linux.raise_if_fault(error)
        exit_code = _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
        raise NotStarted(exit_code, name, str(error.strerror)) from None


def _is_file(path: bytes) -> bool:
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except OSError as error:
        linux.raise_if_fault(error)
        return False


def _is_binary(path: bytes) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(128).partition(b"\n")[0]
