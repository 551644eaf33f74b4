"""Does once all that sandboxes have in common, then copies itself for each one."""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
from typing import Any

from . import keeper, linux, walls, wire

STAGE = "/stage"


def main(descriptor: int) -> None:
    linux.close_all_but(descriptor)
    channel = socket.socket(fileno=descriptor)
    settings, _ = wire.receive(channel)
    _enter_stage(settings["etc_files"])
    _reset_process(settings)
    builder = walls.Walls(settings["rootless"], settings["host_name"], settings["last_filter"])
    for program in settings["inherited_filters"]:
        linux.load_filter(program)
    # An import inside a sandbox would run the image's code with the keeper's rights.
    sys.path.clear()
    sys.meta_path.clear()
    gc.freeze()
    wire.send(channel, None)

    # Keepers make their other namespaces themselves, side by side.
    namespaces = linux.NEW_PIDS | (linux.NEW_USER if builder.rootless else 0)
    while True:
        try:
            unified, descriptors = wire.receive(channel)
        except (EOFError, ConnectionError):
            os._exit(0)
        own, *entrances = descriptors
        try:
            child = linux.clone(namespaces, entrances[0] if unified else None)
        except OSError as error:
            _refuse(own, error)
        else:
            if child == 0:
                try:
                    channel.close()
                    keeper.main(own, entrances, unified, builder)
                finally:
                    os._exit(0)
        wire.close_all(descriptors)


def _refuse(descriptor: int, error: OSError) -> None:
    with socket.socket(fileno=os.dup(descriptor)) as channel, contextlib.suppress(ConnectionError):
        wire.send(channel, walls.describe(error))


def _enter_stage(etc_files: dict[str, str]) -> None:
    os.umask(0o022)
    for name, text in etc_files.items():
        with open(f"{STAGE}/etc/{name}", "wb") as file:
            file.write(text.encode())
    # Bubblewrap's own folders would otherwise show when the daemon started.
    stage_device = os.stat(STAGE).st_dev
    for folder, folders, files in os.walk(STAGE):
        folders[:] = [name for name in folders if os.lstat(f"{folder}/{name}").st_dev == stage_device]
        for path in (f"{folder}/{name}" for name in (".", *folders, *files)):
            if os.lstat(path).st_dev == stage_device:
                os.utime(path, (0, 0), follow_symlinks=False)
    linux.restrict(STAGE, linux.READ_ONLY)
    linux.mount("proc", f"{STAGE}/proc", "proc", walls.INERT)
    linux.replace_root(STAGE)


def _reset_process(settings: dict[str, Any]) -> None:
    linux.rename_process(b"init")
    os.umask(settings["umask"])
    for kind, wanted in settings["resource_limits"].items():
        _, ceiling = resource.getrlimit(kind)
        soft, hard = (min(value, ceiling, key=lambda limit: limit % 2**64) for value in wanted)
        resource.setrlimit(kind, (soft, hard))
    # Process 1 is deaf to every signal from inside for which it has no handler.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    # The inherited ones are the host's own /dev/null, whose mode a step could change.
    null = os.open("/dev/null", os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.close(null)
