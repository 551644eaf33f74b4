"""Starts the zygote in bubblewrap's namespaces, and stays behind among the host's mounts.

A daemon that is not root cannot copy a mount. This process can, in the user namespace that it has joined.
"""

import contextlib
import os
import select
import socket
import sys
import threading

from . import linux, wire

CODE = "/code"
# The interpreter itself, not a virtual environment's copy of it.
PYTHON = os.path.realpath(sys._base_executable)  # type: ignore[attr-defined]


def python_command(folder: str, module: str, descriptors: list[int]) -> list[str]:
    program = (
        f"import sys; sys.path.append({folder!r}); from inside.{module} import main; main(*{descriptors})"
    )
    return [PYTHON, "-I", "-S", "-B", "-c", program]


def main(zygote_channel: int, own_channel: int, mounts: int, users: int | None = None) -> None:
    command = python_command(CODE, "zygote", [zygote_channel])
    if users is not None:
        linux.join(users)
    # As process 1 of a namespace that holds all sandboxes, the zygote takes them along however it ends.
    zygote = linux.clone(linux.NEW_PIDS)
    if zygote == 0:
        linux.join(mounts)
        os.execv(command[0], command)
    wire.close_all([zygote_channel, mounts])
    channel = socket.socket(fileno=own_channel)
    events = select.poll()
    events.register(own_channel, select.POLLIN)
    events.register(linux.open_process(zygote), select.POLLIN)
    with contextlib.suppress(EOFError, ConnectionError):
        while [descriptor for descriptor, _ in events.poll()] == [own_channel]:
            folders, _ = wire.receive(channel)
            threading.Thread(target=_detach, args=(channel, folders)).start()
    os.waitpid(zygote, 0)


def _detach(channel: socket.socket, folders: list[str]) -> None:
    """Runs in a thread of its own, because there is no way back from the copy of the host's mounts."""
    try:
        linux.unshare(linux.NEW_MOUNTS)
        mounts = linux.clone_mounts(folders)
    except OSError as error:
        wire.send(channel, (error.errno, error.strerror, error.filename))
    else:
        wire.send(channel, None, mounts)
        wire.close_all(mounts)
