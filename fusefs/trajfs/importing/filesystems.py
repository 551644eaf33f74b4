"""What kind of filesystem a folder is on, as far as an import cares."""

import fcntl
import re
import struct
from pathlib import Path
from typing import NamedTuple

# Where the kernel itself sets a file's ctime from this machine's clock. FUSE may serve any time, and ours does.
# On tmpfs, a write through a memory map to a page that was read first moves no time.
_HONEST_TIMES = {b"ext2", b"ext3", b"ext4", b"xfs", b"btrfs", b"zfs", b"f2fs", b"bcachefs", b"overlay"}
_FS_IOC_FIEMAP = 0xC020660B
# Writes the file's dirty pages out (FIEMAP_FLAG_SYNC), and asks how many extents hold the first byte.
_FIEMAP = struct.pack("QQIIII", 0, 1, 1, 0, 0, 0)
_KERNEL_VIEWS = {b"proc", b"sysfs", b"devtmpfs", b"devpts", b"cgroup", b"cgroup2", b"debugfs", b"tracefs"}


class Filesystem(NamedTuple):
    """`identity` differs between two overlays that were mounted in the same place."""

    holds_files: bool = True
    has_honest_times: bool = False
    identity: bytes = b""
    is_overlay: bool = False

    def times_show_writes(self, fd: int) -> bool:
        """Whether writes from now on will move the file's times.

        An overlay hides memory maps from a lease, and a write through one moves the times only if its page
        is clean. The file may also lie on tmpfs, which unlike a disk's filesystem has no extents to tell of.
        """
        if self.is_overlay and self.has_honest_times:
            try:
                fcntl.ioctl(fd, _FS_IOC_FIEMAP, _FIEMAP)
            except OSError:
                return False
        return self.has_honest_times


def mount_of(fd: int, root: Path = Path("/")) -> tuple[bytes, bytes, bytes]:
    """The type, source and options of the filesystem that holds an open file; all empty if it is not listed."""
    mount = re.search(rb"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_bytes())
    for line in (root / "proc/self/mountinfo").read_bytes().split(b"\n"):
        if mount and line.startswith(mount[1] + b" "):
            kind, source, options = line.partition(b" - ")[2].split(b" ", 2)
            return kind, source, options
    return b"", b"", b""


def filesystem_of(fd: int) -> Filesystem:
    kind, source, options = mount_of(fd)
    honest = kind in _HONEST_TIMES and not source.startswith(b"traj")
    is_overlay = kind == b"overlay"
    return Filesystem(kind not in _KERNEL_VIEWS, honest, kind + options if is_overlay else b"", is_overlay)
