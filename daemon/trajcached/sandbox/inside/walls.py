"""Turns a fresh set of namespaces into a sandbox."""

import contextlib
import fcntl
import os
import socket
import stat
import struct

from . import kernel_folders, linux, volatile, wire
from .processes import write_setting

STAGE = "/stage"
WORKSPACE_FOLDERS = ("workspace", "tmp", "root")
# Docker adds these to an image that lacks them. Like mount points, they are left out of states.
MARKERS = {"/.dockerenv": stat.S_IFREG | 0o755, "/etc/mtab": stat.S_IFLNK}

# Docker's default set without NET_RAW, with which a step could forge packets to the host's loopback:
# CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE SYS_CHROOT MKNOD
# AUDIT_WRITE SETFCAP
_CAPABILITIES = frozenset({0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 27, 29, 31})
# CHECKPOINT_RESTORE sets the process id counter. Holding more than any step also keeps steps from renicing it.
_KEEPER_CAPABILITIES = sum(1 << capability for capability in (*_CAPABILITIES, 40))

_LOOPBACK_UP = struct.pack("16sH22x", b"lo", 0x1)
_SET_INTERFACE_FLAGS = 0x8914


def describe(error: OSError) -> str:
    return (
        f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error.strerror or error)
    )


class Walls:
    """Made once, in the zygote. `prepare` runs ahead of need, and `attach` when a root is known."""

    def __init__(self, rootless: bool, folders: kernel_folders.KernelFolders, last_filter: bytes) -> None:
        self.rootless, self._folders, self._last_filter = rootless, folders, last_filter
        settings = {
            # An uplink with IPv6 would announce itself, so every step would seem to have used it.
            "/proc/sys/net/ipv6/conf/default/disable_ipv6": b"1",
            "/proc/sys/net/ipv4/ip_unprivileged_port_start": b"0",
            "/proc/sys/net/ipv4/ping_group_range": b"0 0" if rootless else b"0 65534",
        }
        self._settings = {path: value for path, value in settings.items() if os.path.exists(path)}
        if not rootless:
            linux.bound_capabilities(_CAPABILITIES)

    def prepare(self) -> None:
        if self.rootless:
            write_setting("/proc/self/setgroups", b"deny")
            write_setting("/proc/self/uid_map", b"0 0 1")
            write_setting("/proc/self/gid_map", b"0 0 1")
            linux.bound_capabilities(_CAPABILITIES)  # a new user namespace starts with all of them
        linux.forbid_inspection()
        linux.unshare(linux.NEW_CGROUP)
        socket.sethostname(volatile.HOST_NAME)
        for path, value in self._settings.items():
            write_setting(path, value)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, _LOOPBACK_UP)
        self._folders.build()
        sources = {path.decode(): kernel_folders.VOLATILE for path in volatile.ETC_FILES}
        sources |= dict.fromkeys(kernel_folders.FOLDERS, kernel_folders.BUILT)
        mounts = linux.clone_mounts([folder + path for path, folder in sources.items()])
        self._parts = dict(zip(sources, mounts, strict=True))

    def attach(self, kind: str, mounts: list[int]) -> None:
        """Every path in the state is resolved only once the zygote's root has gone."""
        for mount in mounts:
            # Without NO_DEVICES, a device node in a state would open the host's device.
            linux.restrict(mount, linux.NO_DEVICES, 0 if self.rootless else linux.NO_SETUID | linux.NO_EXEC)
        if kind == "image":
            linux.attach(mounts[0], STAGE)
        else:
            linux.mount(STAGE, STAGE, flags=linux.BIND | linux.RECURSIVE_BIND)
            for name, mount in zip(WORKSPACE_FOLDERS, mounts, strict=True):
                if not stat.S_ISDIR(os.fstat(mount).st_mode):
                    raise OSError(f"/{name} is not a folder")
                linux.attach(mount, f"{STAGE}/{name}")
        linux.replace_root(STAGE)
        self._attach_parts(kind == "image")
        wire.close_all([*mounts, *self._parts.values()])
        open_null_streams(0, 1, 2)
        linux.load_filter(self._last_filter)
        linux.hold_capabilities(_KEEPER_CAPABILITIES)

    def _attach_parts(self, is_image: bool) -> None:
        has_etc = os.path.isdir("/etc")
        for path, mode in MARKERS.items() if is_image else ():
            if has_etc or not path.startswith("/etc/"):
                with contextlib.suppress(OSError):
                    _mount_point(path, mode)
        for path in map(bytes.decode, volatile.ETC_FILES) if has_etc else ():
            found = _mount_point(path, stat.S_IFREG | 0o644)
            own_hosts = path == "/etc/hosts" and stat.S_ISREG(found.st_mode) and found.st_size
            if not own_hosts and not stat.S_ISDIR(found.st_mode):
                linux.attach(self._parts[path], path)
        # /proc comes last, so no symlink can lead through its magic links.
        for path in kernel_folders.FOLDERS:
            if not stat.S_ISDIR(_mount_point(path, stat.S_IFDIR | 0o755).st_mode):
                raise OSError(f"{path} is not a folder")
            linux.attach(self._parts[path], path)


def open_null_streams(*streams: int) -> None:
    null = os.open("/dev/null", os.O_RDWR)
    for stream in streams:
        os.dup2(null, stream)
    os.close(null)


def _mount_point(path: str, mode: int) -> os.stat_result:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        folder = os.path.dirname(path)
        before = os.stat(folder)
        if stat.S_ISDIR(mode):
            os.mkdir(path, stat.S_IMODE(mode))
        elif stat.S_ISLNK(mode):
            os.symlink("/proc/mounts", path)
        else:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode)))
        # No state keeps a mount point, so it must leave no trace.
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
        return os.lstat(path)
