"""Starts an image's processes in the place of a fresh sandbox's keeper."""

import contextlib
import os
import socket
from collections.abc import Callable

from msgspec.structs import astuple

from trajcached.sandbox.cgroups import Group
from trajcached.sandbox.criu import connections, procfs
from trajcached.sandbox.criu.image import Image
from trajcached.sandbox.criu.keeper_build import keeper_build
from trajcached.sandbox.criu.layout import Layout, keeper_files
from trajcached.sandbox.criu.program import (
    SCRATCH,
    Criu,
    NotExact,
    join,
    opened,
    refusing_on_failure,
)
from trajcached.sandbox.criu.run import Run
from trajcached.sandbox.inside import linux, wire
from trajcached.sandbox.inside.processes import read
from trajcached.sandbox.sandbox import Sandbox
from trajcached.sandbox.steps import Caps
from trajfs.trees import show

_DONOR, _ROOT, _WORK = (f"{SCRATCH}/{name}" for name in ("donor", "root", "work"))
# CRIU and the fresh keeper are in the control group too, until the restore is done.
_ROOM_BYTES, _ROOM_PROCESSES = 64 << 20, 8
_ANOTHER_BUILD = "TrajCache, its Python or their libraries have changed since it was taken"
# The lines of /proc/PID/status that a restored keeper must share with a fresh one.
_WALLS = (b"Uid", b"CapInh", b"CapPrm", b"CapEff", b"CapBnd", b"CapAmb", b"Seccomp", b"Seccomp_filters")


@refusing_on_failure()
def restore(
    criu: Criu, sandbox: Sandbox, give_root: Callable[[], object], image: Image, ceiling: Caps
) -> None:
    """`give_root` puts the fresh `sandbox` on the files that were taken with the image. CRIU loads meanwhile.

    The processes get the caps that they had, but none above `ceiling`. The caller closes the sandbox if this raises.
    """
    criu.prepare()
    notes, donor = image.notes, sandbox.link.pid
    if not sandbox.group:
        raise NotExact("checkpoints need control groups that the daemon can write to")
    files = keeper_files(donor)
    with Run(criu) as run, contextlib.ExitStack() as stack, contextlib.ExitStack() as failed:
        folder = f"/proc/self/fd/{run.pass_on(image.descriptor)}"
        channel = failed.enter_context(_start(run, criu, donor, sandbox.group, image, files))
        if keeper_build(files) != notes.keeper_build:
            raise NotExact(_ANOTHER_BUILD)
        give_root()
        with opened(f"/proc/{donor}/ns/mnt") as theirs, opened(run.mount_namespace) as own:
            run.in_its_thread(lambda: _show_donor(theirs, own))
        caps = _prepare(sandbox, image, ceiling)
        walls = _walls(donor)
        unlock = stack.enter_context(connections.locked(donor)).close if notes.has_data_in_flight else None
        run.finish([f"images-dir {folder}"], unlock)
        failed.pop_all()
        sandbox.replace_keeper(channel, caps, notes.last_pid)
    if _walls(sandbox.link.pid) != walls:
        raise NotExact("the restored processes are not behind the walls that a step gets")


def _prepare(sandbox: Sandbox, image: Image, ceiling: Caps) -> Caps:
    """Gives the caps that the processes will have."""
    notes, donor = image.notes, sandbox.link.pid
    if (mounts := Layout(donor).external_mounts) != notes.mount_points:
        differing = min(set(mounts) ^ set(notes.mount_points))
        raise NotExact(f"sandboxes here differ from the checkpoint's in the mount at {show(differing)}")
    pairs = zip(astuple(notes.caps), astuple(ceiling), strict=True)
    caps = Caps(*(min(filter(None, pair), default=None) for pair in pairs))
    memory, processes = caps.memory_bytes, caps.processes
    sandbox.set_caps(
        Caps(memory and memory + _ROOM_BYTES, processes and processes + _ROOM_PROCESSES, caps.cpus)
    )
    sandbox.set_network(notes.has_network)
    if image.has_volatile_files:
        sandbox.restore_volatile_files(image.volatile_files())
    _prepare_files(donor, image)
    return caps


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


def _start(
    run: Run, criu: Criu, donor: int, group: Group, image: Image, files: dict[bytes, str]
) -> socket.socket:
    """Gives our end of the restored keeper's channel."""
    notes, zygote = image.notes, int(procfs.field(read(f"/proc/{donor}/status"), b"PPid"))
    if files.keys() != set(notes.keeper_files.values()):
        raise NotExact(_ANOTHER_BUILD)

    def enter() -> tuple[socket.socket, socket.socket]:
        for kind in ("net", "uts", "cgroup", "ipc"):
            join(donor, kind)
        # The zygote then reaps the restored keeper, and takes it and CRIU along when the daemon dies.
        join(zygote, "pid")
        _enter_private_mounts(criu, zygote)
        return socket.socketpair()

    with contextlib.ExitStack() as stack:
        entrances = group.open_member_lists()
        stack.callback(wire.close_all, entrances)
        inherited = {
            key: stack.enter_context(opened(files[path])) for key, path in notes.keeper_files.items()
        }
        ours, theirs = run.in_its_thread(enter)
        inherited[notes.channel] = stack.enter_context(theirs).fileno()
        words: list[str | bytes] = ["restore", "--restore-detached", "--root", _ROOT, "-W", _WORK]
        for point in notes.mount_points:
            words += ["--external", b"mnt[%s]:%s" % (point, _DONOR.encode() + point)]
        for key, descriptor in inherited.items():
            words += ["--inherit-fd", f"fd[{run.pass_on(descriptor)}]:{key}"]
        run.start(words, entrances)
    return ours


def _enter_private_mounts(criu: Criu, zygote: int) -> None:
    """A copy of CRIU's own, with the /proc of the zygote's processes."""
    with opened(f"/proc/{zygote}/ns/mnt") as theirs:
        criu.enter_mounts()
        linux.unshare(linux.NEW_MOUNTS)
        with opened("/proc/thread-self/ns/mnt") as own:
            _copy_mounts(theirs, "/proc", own, "/proc")
    for folder in (_DONOR, _ROOT, _WORK):
        os.makedirs(folder, exist_ok=True)
    linux.mount("work", _WORK, "tmpfs")


def _show_donor(theirs: int, own: int) -> None:
    _copy_mounts(theirs, "/", own, _DONOR)
    linux.mount(_DONOR, _ROOT, flags=linux.BIND)


def _copy_mounts(source_namespace: int, source: str, namespace: int, target: str) -> None:
    """The thread ends up in the target's namespace."""
    linux.join(source_namespace)
    [copy] = linux.clone_mounts([source])
    try:
        linux.join(namespace)
        linux.attach(copy, target)
    finally:
        os.close(copy)
