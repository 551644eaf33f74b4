"""Does once all that sandboxes have in common, then copies itself for each one."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import socket
import sys

from . import keeper, kernel_folders, linux, processes, walls, wire
from .walls import STAGE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main(descriptor: int) -> None:
    linux.close_all_but(descriptor)
    channel = socket.socket(fileno=descriptor)
    settings, _ = wire.receive(channel)
    _finish_stage(settings["etc_files"])
    _reset_process(settings)
    rootless = settings["rootless"]
    folders = kernel_folders.KernelFolders(rootless, settings["cgroup_version"], settings["environment"])
    builder = walls.Walls(rootless, folders, settings["last_filter"])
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
        unified_group = entrances.pop(0) if unified else None
        try:
            child = linux.clone(namespaces, unified_group)
        except OSError as error:
            _refuse(own, error)
        else:
            if child == 0:
                try:
                    channel.close()
                    wire.close_all(descriptors[1:2] if unified else [])
                    keeper.main(own, entrances, builder)
                finally:
                    os._exit(0)
        wire.close_all(descriptors)


def _refuse(descriptor: int, error: OSError) -> None:
    with socket.socket(fileno=os.dup(descriptor)) as channel, contextlib.suppress(ConnectionError):
        wire.send(channel, walls.describe(error))


def _finish_stage(etc_files: dict[str, str]) -> None:
    os.umask(0o022)
    for name, text in etc_files.items():
        kernel_folders.write_file(f"{STAGE}/etc/{name}", text.encode())
    # Bubblewrap's own folders would otherwise show when the daemon started.
    stage_device = os.stat(STAGE).st_dev
    for folder, folders, files in os.walk(STAGE):
        folders[:] = [name for name in folders if os.lstat(f"{folder}/{name}").st_dev == stage_device]
        for path in (f"{folder}/{name}" for name in (".", *folders, *files)):
            if os.lstat(path).st_dev == stage_device:
                os.utime(path, (0, 0), follow_symlinks=False)
    linux.restrict("/", 0)
    for folder in (STAGE, "/dev"):
        linux.restrict(folder, linux.READ_ONLY)
    linux.mount("proc", "/proc", "proc", kernel_folders.INERT)


def _reset_process(settings: dict[str, Any]) -> None:
    linux.rename_process(b"init")
    os.umask(settings["umask"])
    for kind, wanted in settings["resource_limits"].items():
        _, ceiling = resource.getrlimit(kind)
        soft, hard = (min(value, ceiling, key=lambda limit: limit % 2**64) for value in wanted)
        resource.setrlimit(kind, (soft, hard))
    soft, hard = resource.getrlimit(resource.RLIMIT_SIGPENDING)
    if soft == resource.RLIM_INFINITY:  # commands are marked by their distance from it
        resource.setrlimit(resource.RLIMIT_SIGPENDING, (processes.MARKS << 10, hard))
    # Process 1 is deaf to every signal from inside for which it has no handler.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    walls.open_null_streams(0, 1)
