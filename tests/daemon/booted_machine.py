"""The machine around a daemon: its processes, its mounts, and small disks to fill."""

import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trajfs.mounts.kernel import mount_table


def descendants(ancestor: int) -> dict[int, str]:
    """The command lines of the living processes below this one."""
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            state, parent = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            children[int(parent)].append((int(name), state))
    found, pending = {}, [ancestor]
    while pending:
        for pid, state in children[pending.pop()]:
            pending.append(pid)
            with suppress(OSError):
                if state != b"Z":
                    found[pid] = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).replace("\0", " ")
    return found


def fuse_servers(daemon: int) -> list[int]:
    return [pid for pid, command in descendants(daemon).items() if "-m trajfs.mounts.server " in command]


def mounts_under(*folders: Path) -> list[Path]:
    paths = (entry.path for entry in mount_table())
    return [path for path in paths if any(folder in path.parents for folder in folders)]


class SmallDisk:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._filler = folder / "filler"

    def fill(self) -> None:
        with open(self._filler, "ab", buffering=0) as file:
            for piece in (1 << 24, 1 << 20, 1 << 12):
                with suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), piece)

    def cut_power(self) -> None:
        """Go back to what has reached an ext4 disk. Nothing may be using it."""
        image, copy = self.folder.with_name("image"), self.folder.with_name("copy")
        subprocess.run(["cp", "--sparse=always", image, copy], check=True)
        subprocess.run(["umount", "--lazy", self.folder], check=True)
        subprocess.run(["mount", "-o", "loop", copy.rename(image), self.folder], check=True)

    def free(self) -> None:
        self._filler.unlink(missing_ok=True)


@contextmanager
def small_disk(kind: str, megabytes: int) -> Iterator[SmallDisk]:
    """`kind` is "ext4" or "tmpfs". Needs root."""
    with tempfile.TemporaryDirectory(prefix="tc-disk-") as scratch:
        folder, image = Path(scratch, "disk"), Path(scratch, "image")
        folder.mkdir()
        source = ["-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs"]
        if kind == "ext4":
            options = ["-q", "-m0", "-b4096", "-i4096"]
            subprocess.run(["mkfs.ext4", *options, image, f"{megabytes}m"], check=True, capture_output=True)
            source = ["-o", "loop", str(image)]
        subprocess.run(["mount", *source, folder], check=True)
        try:
            yield SmallDisk(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
