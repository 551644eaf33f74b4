"""Starts an image's processes in the place of a fresh sandbox's keeper."""

import contextlib
import os
import socket
from collections.abc import Callable

from msgspec.structs import astuple

from trajcached.sandbox.criu import connections, procfs
from trajcached.sandbox.criu.image import Image
from trajcached.sandbox.criu.keeper_build import keeper_build
from trajcached.sandbox.criu.layout import Layout
from trajcached.sandbox.criu.program import (
    SCRATCH,
    Criu,
    NotExact,
    Pause,
    in_own_thread,
    join,
    opened,
    refusing_on_failure,
)
from trajcached.sandbox.inside import linux, wire
from trajcached.sandbox.inside.processes import read
from trajcached.sandbox.sandbox import Sandbox
from trajcached.sandbox.steps import Caps
from trajfs.trees import show

_DONOR, _ROOT, _WORK = (f"{SCRATCH}/{name}" for name in ("donor", "root", "work"))
# CRIU and the fresh keeper are in the control group too, until the restore is done.
_ROOM_BYTES, _ROOM_PROCESSES = 64 << 20, 8
# The lines of /proc/PID/status that a restored keeper must share with a fresh one.
_WALLS = (b"Uid", b"CapInh", b"CapPrm", b"CapEff", b"CapBnd", b"CapAmb", b"Seccomp", b"Seccomp_filters")


@refusing_on_failure()
def restore(criu: Criu, sandbox: Sandbox, image: Image, ceiling: Caps) -> None:
    """`sandbox` is fresh, on the files that were taken with the image. The caller closes it if this raises.

    The processes get the caps that they had, but none above `ceiling`.
    """
    criu.prepare()
    notes, donor = image.notes, sandbox.link.pid
    if not sandbox.group:
        raise NotExact("checkpoints need control groups that the daemon can write to")
    if keeper_build(sandbox) != notes.keeper_build:
        raise NotExact("TrajCache, its Python or their libraries have changed since it was taken")
    if (mounts := Layout(donor).external_mounts) != notes.mount_points:
        differing = min(set(mounts) ^ set(notes.mount_points))
        raise NotExact(f"sandboxes here differ from the checkpoint's in the mount at {show(differing)}")
    caps = Caps(
        *(
            min(filter(None, pair), default=None)
            for pair in zip(astuple(notes.caps), astuple(ceiling), strict=True)
        )
    )
    memory, processes = caps.memory_bytes, caps.processes
    sandbox.set_caps(
        Caps(memory and memory + _ROOM_BYTES, processes and processes + _ROOM_PROCESSES, caps.cpus)
    )
    sandbox.set_network(notes.has_network)
    if image.has_volatile_files:
        sandbox.restore_volatile_files(image.volatile_files())
    _prepare_files(donor, image)
    walls = _walls(donor)
    with contextlib.ExitStack() as stack:
        pause = None
        if notes.has_data_in_flight:
            pause = Pause("post-restore", stack.enter_context(connections.locked(donor)).close)
        entrances = sandbox.group.open_member_lists()
        stack.callback(wire.close_all, entrances)
        channel = in_own_thread(lambda: _run(criu, donor, image, pause, entrances))
    sandbox.replace_keeper(channel, caps, notes.last_pid)
    if _walls(sandbox.link.pid) != walls:
        raise NotExact("the restored processes are not behind the walls that a step gets")


def _prepare_files(donor: int, image: Image) -> None:
    root, files = f"/proc/{donor}/root/".encode(), image.notes.files
    for path in files.shared:
        # Overlayfs now copies the file up. A mapping of the lower one would miss what is written later.
        with contextlib.suppress(FileNotFoundError), opened(root + path, os.O_WRONLY | os.O_NOFOLLOW):
            pass
    for path, inode in files.inodes.items():
        if os.lstat(root + path).st_ino != inode:
            raise NotExact(
                f"a process has the SQLite database {show(b'/' + path)} open, whose inode would change"
            )


def _walls(pid: int) -> list[bytes]:
    status = read(f"/proc/{pid}/status")
    return [*(procfs.field(status, name) for name in _WALLS), read(f"/proc/{pid}/cgroup")]


def _run(criu: Criu, donor: int, image: Image, pause: Pause | None, entrances: list[int]) -> socket.socket:
    """Gives our end of the restored keeper's channel."""
    notes = image.notes
    zygote = int(procfs.field(read(f"/proc/{donor}/status"), b"PPid"))
    with contextlib.ExitStack() as stack:
        links = Layout(donor).keeper_files()
        inherited = {
            key: stack.enter_context(opened(links[path])) for key, path in notes.keeper_files.items()
        }
        join(donor, "net")
        join(donor, "cgroup")
        # The zygote then reaps the restored keeper, and takes it and CRIU along when the daemon dies.
        join(zygote, "pid")
        ours, theirs = socket.socketpair()
        inherited[notes.channel] = stack.enter_context(theirs).fileno()

        def arguments(pass_on: Callable[[int], int]) -> list[str | bytes]:
            words: list[str | bytes] = ["restore", "--restore-detached", "--root", _ROOT, "-W", _WORK]
            words += ["-D", f"/proc/self/fd/{pass_on(image.descriptor)}"]
            for point in notes.mount_points:
                words += ["--external", b"mnt[%s]:%s" % (point, _DONOR.encode() + point)]
            for key, descriptor in inherited.items():
                words += ["--inherit-fd", f"fd[{pass_on(descriptor)}]:{key}"]
            return words

        try:
            _gather_mounts(criu, donor, zygote)
            criu.run(arguments, pause, entrances)
        except BaseException:
            ours.close()
            raise
        return ours


def _gather_mounts(criu: Criu, donor: int, zygote: int) -> None:
    """Enter a private copy of CRIU's mounts, with the donor's in it, and the /proc of the zygote's processes."""
    with contextlib.ExitStack() as stack:
        sources = {
            target: (stack.enter_context(opened(f"/proc/{pid}/ns/mnt")), path)
            for target, pid, path in ((_DONOR, donor, "/"), ("/proc", zygote, "/proc"))
        }
        criu.enter_mounts()
        own = stack.enter_context(opened("/proc/thread-self/ns/mnt"))
        copies = {}
        for target, (namespace, path) in sources.items():
            linux.join(namespace)
            [copies[target]] = linux.clone_mounts([path])
            stack.callback(os.close, copies[target])
        linux.join(own)
        linux.unshare(linux.NEW_MOUNTS)
        for folder in (_DONOR, _ROOT, _WORK):
            os.makedirs(folder, exist_ok=True)
        for target, copy in copies.items():
            linux.attach(copy, target)
        linux.mount(_DONOR, _ROOT, flags=linux.BIND)
        linux.mount("work", _WORK, "tmpfs")
