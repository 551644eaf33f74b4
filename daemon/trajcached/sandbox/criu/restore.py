"""Starts an image's processes in the place of a fresh sandbox's keeper."""

import contextlib
import os
import socket
from collections.abc import Callable, Hashable
from functools import partial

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
    criu: Criu,
    open_sandbox: Callable[[], Sandbox],
    give_root: Callable[[Sandbox], object],
    image: Image,
    ceiling: Caps,
    spare_key: Hashable = None,
) -> Sandbox:
    """`give_root` puts a sandbox from `open_sandbox` on the files that were taken with the image.

    The processes get the caps that they had, but none above `ceiling`. With a `spare_key`, which says what
    `open_sandbox` gives, CRIU is loaded for the next such restore.
    """
    criu.prepare()
    points = image.notes.mount_points
    key, load = (spare_key, *points), partial(_LoadedRestore, criu, open_sandbox, points)
    with contextlib.closing(criu.spares.take(key, load)) as loaded:
        sandbox = loaded.restore(give_root, image, ceiling)
    if spare_key:
        criu.spares.order(key, load)
    return sandbox


class _LoadedRestore:
    """A sandbox without a root, and CRIU waiting in its namespaces. It owns the sandbox until `restore` gives it."""

    def __init__(self, criu: Criu, open_sandbox: Callable[[], Sandbox], mount_points: list[bytes]) -> None:
        with contextlib.ExitStack() as failed:
            self._sandbox = sandbox = failed.enter_context(contextlib.closing(open_sandbox()))
            if not sandbox.group:
                raise NotExact("checkpoints need control groups that the daemon can write to")
            self._donor = sandbox.link.pid
            files = keeper_files(self._donor)
            self._run = failed.enter_context(contextlib.closing(Run(criu)))
            self._channel = failed.enter_context(self._start(criu, sandbox.group, mount_points, files))
            self._keeper_build = keeper_build(files)
            self._owned = failed.pop_all()

    def close(self) -> None:
        self._owned.close()

    def is_fit(self) -> bool:
        return self._run.is_waiting and self._sandbox.is_as_new()

    def restore(self, give_root: Callable[[Sandbox], object], image: Image, ceiling: Caps) -> Sandbox:
        notes, sandbox, donor, run = image.notes, self._sandbox, self._donor, self._run
        if self._keeper_build != notes.keeper_build:
            raise NotExact(_ANOTHER_BUILD)
        give_root(sandbox)
        with opened(f"/proc/{donor}/ns/mnt") as theirs, opened(run.mount_namespace) as own:
            run.in_its_thread(lambda: _show_donor(theirs, own))
        caps = _prepare(sandbox, image, ceiling)
        walls = _walls(donor)
        inherited = {key: self._passed_files[path] for key, path in notes.keeper_files.items()}
        inherited[notes.channel] = self._passed_channel
        options = [f"inherit-fd fd[{number}]:{key}" for key, number in inherited.items()]
        options.append(f"images-dir /proc/self/fd/{self._passed_descriptors}/{image.descriptor}")
        with contextlib.ExitStack() as stack:
            unlock = (
                stack.enter_context(connections.locked(donor)).close if notes.has_data_in_flight else None
            )
            run.finish(options, unlock)
            sandbox.replace_keeper(self._channel, caps, notes.last_pid)
        if _walls(sandbox.link.pid) != walls:
            raise NotExact("the restored processes are not behind the walls that a step gets")
        run.close()
        self._owned.pop_all()
        return sandbox

    def _start(
        self, criu: Criu, group: Group, mount_points: list[bytes], files: dict[bytes, str]
    ) -> socket.socket:
        """Gives our end of the restored keeper's channel."""
        run, donor = self._run, self._donor
        zygote = int(procfs.field(read(f"/proc/{donor}/status"), b"PPid"))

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
            self._passed_files = {
                path: run.pass_on(stack.enter_context(opened(link))) for path, link in files.items()
            }
            # The image is not known yet. CRIU will find it among our descriptors.
            self._passed_descriptors = run.pass_on(stack.enter_context(opened("/proc/self/fd", os.O_PATH)))
            ours, theirs = run.in_its_thread(enter)
            self._passed_channel = run.pass_on(stack.enter_context(theirs).fileno())
            words: list[str | bytes] = ["restore", "--restore-detached", "--root", _ROOT, "-W", _WORK]
            for point in mount_points:
                words += ["--external", b"mnt[%s]:%s" % (point, _DONOR.encode() + point)]
            run.start(words, entrances)
        return ours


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
