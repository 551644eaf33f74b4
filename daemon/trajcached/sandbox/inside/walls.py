"""FairLimiter a fresh set of namespaces into a sandbox."""

import fcntl
import os
import socket
import stat
import struct

from . import linux, wire

WORKSPACE_FOLDERS = ("workspace", "tmp", "root")
UPLINK = "tap0"
INERT = linux.NO_SETUID | linux.NO_DEVICES | linux.NO_EXEC

# Docker's default set without NET_RAW, with which a step could forge packets to the host's loopback:
# CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE SYS_CHROOT MKNOD
# AUDIT_WRITE SETFCAP
_CAPABILITIES = frozenset({0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 27, 29, 31})
_CAPABILITY_MASK = sum(1 << capability for capability in _CAPABILITIES)

_MASKED = "acpi asound interrupts kcore keys latency_stats sched_debug scsi timer_list timer_stats"
_READ_ONLY = "bus fs irq sys sysrq-trigger"
_EMPTY_FOLDER = "/run"
_KERNEL_FOLDERS = ("/dev", "/sys", "/proc")
_LOOPBACK_UP = struct.pack("16sH22x", b"lo", 0x1)
_SET_INTERFACE_FLAGS = 0x8914


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)


def write_setting(path: str, value: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, value)
    finally:
        os.close(descriptor)


def _present_in_proc(names: str) -> list[str]:
    return [path for name in names.split() if os.path.exists(path := f"/proc/{name}")]


class Walls:
    """Made once, in the zygote. `prepare` runs ahead of need, and `attach` when a root is known."""

    def __init__(self, rootless: bool, host_name: str, last_filter: bytes) -> None:
        self.rootless, self._host_name, self._last_filter = rootless, host_name, last_filter
        self._read_only = _present_in_proc(_READ_ONLY)
        self._masks = {
            path: _EMPTY_FOLDER if os.path.isdir(path) else "/dev/null" for path in _present_in_proc(_MASKED)
        }
        settings = {
            # An uplink with IPv6 would announce itself, so every step would seem to have used it.
            "/proc/sys/net/ipv6/conf/default/disable_ipv6": b"1",
            "/proc/sys/net/ipv4/ip_unprivileged_port_start": b"0",
            "/proc/sys/net/ipv4/ping_group_range": b"0 0" if rootless else b"0 65534",
        }
        self._settings = {path: value for path, value in settings.items() if os.path.exists(path)}
        self._terminals = "newinstance,ptmxmode=0666,mode=0620" + ("" if rootless else ",gid=5")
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
        socket.sethostname(self._host_name)
        linux.mount("proc", "/proc", "proc", INERT)
        for path, value in self._settings.items():
            write_setting(path, value)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, _LOOPBACK_UP)
        for path in self._read_only:
            linux.mount(path, path, flags=linux.BIND)
            linux.restrict(path, linux.READ_ONLY)
        for path, cover in self._masks.items():
            linux.mount(cover, path, flags=linux.BIND)
        linux.mount("devpts", "/dev/pts", "devpts", linux.NO_SETUID | linux.NO_EXEC, self._terminals)
        linux.mount("shm", "/dev/shm", "tmpfs", INERT, "mode=1777,size=1g")
        linux.mount("mqueue", "/dev/mqueue", "mqueue", INERT)

    def attach(self, kind: str, mounts: list[int]) -> None:
        for mount in mounts:
            # Without NO_DEVICES, a device node in a state would open the host's device.
            linux.restrict(mount, linux.NO_DEVICES, 0 if self.rootless else linux.NO_SETUID | linux.NO_EXEC)
        if kind == "image":
            _enter_image(mounts[0])
        else:
            for name, mount in zip(WORKSPACE_FOLDERS, mounts, strict=True):
                if not stat.S_ISDIR(os.fstat(mount).st_mode):
                    raise OSError(f"/{name} is not a folder")
                linux.attach(mount, f"/{name}")
        wire.close_all(mounts)
        linux.load_filter(self._last_filter)
        linux.hold_capabilities(_CAPABILITY_MASK)


def _enter_image(root: int) -> None:
    """The image covers the stage, and every path in it is resolved only once it is the root."""
    files = ["/etc/hostname", "/etc/resolv.conf", "/etc/hosts"]
    sources = dict(
        zip([*files, *_KERNEL_FOLDERS], linux.clone_mounts([*files, *_KERNEL_FOLDERS]), strict=True)
    )
    linux.attach(root, "/")
    os.fchdir(root)
    os.chroot(".")
    for path in files if os.path.isdir("/etc") else ():
        found = _mount_point(path, stat.S_IFREG | 0o644)
        own_hosts = path == "/etc/hosts" and stat.S_ISREG(found.st_mode) and found.st_size
        if not own_hosts and not stat.S_ISDIR(found.st_mode):
            linux.attach(sources[path], path)
    for path in _KERNEL_FOLDERS:  # /proc comes last, so that no symlink can lead through its magic links
        if not stat.S_ISDIR(_mount_point(path, stat.S_IFDIR | 0o755).st_mode):
            raise OSError(f"{path} is not a folder")
        linux.attach(sources[path], path)
    wire.close_all(sources.values())


def _mount_point(path: str, mode: int) -> os.stat_result:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        if stat.S_ISDIR(mode):
            os.mkdir(path, stat.S_IMODE(mode))
        else:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode)))
        return os.lstat(path)
