"""Disk per sibling, and memory at scale."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Row, verdict
from tests.adapters import outside
from tests.daemons import Daemon
from trajcache import Client
from trajcached.base.config import DaemonLimits
from trajfs.store import Store


def used_bytes(daemon: Daemon) -> int:
    """The pages that the store's tables occupy."""
    time.sleep(1.2)  # until the journal has been flushed
    with closing(Store(daemon.store, readonly=True)) as store:
        return sum(store.table_bytes().values())


def memory_bytes(pid: int) -> int:
    """The anonymous memory of a process and its descendants, with shared pages counted once."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    own = int(rollup.partition("Pss_Anon:")[2].split()[0]) * 1024 if rollup else 0
    children = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return own + sum(memory_bytes(int(child)) for each in children for child in each)


def _fill(client: Client) -> None:
    base = client.import_path(inputs.many_files(1000, 1000))
    for _ in range(2):
        for branch in client.branch(base, 50_000):
            assert branch.sh("echo 1 >d7/note", reuse="first").ok
    # Enough branches in use to fill the pool of kept mounts and sandboxes.
    for branch in client.branch(base, DaemonLimits().idle_mounts + 1):
        assert branch.sh("cat d7/file-7.txt >d8/note", reuse="never").ok
    with client.mount(base) as mount:
        assert len(os.listdir(mount.path / "d500")) == 1000
        time.sleep(1)


def rows() -> Iterator[Row]:
    cases = (
        ("a Debian image", inputs.image(), True, "/src/note", 8),
        ("a Debian image, four folders deep", inputs.image(), True, "/src/django/db/models/note", 8),
        ("Django's source", outside.django(), False, "django/db/note", 8),
        ("a folder of 100,000 files", inputs.many_files(1, 100_000), False, "d0/note", 32),
    )
    for label, folder, rootfs, path, target in cases:
        with Daemon() as daemon:
            client = daemon.client()
            base = client.import_path(folder, rootfs=rootfs)
            for width in (2, 8, 32, 64):
                # Pages come 4 KB at a time, so narrow forks are repeated until there are 64 siblings.
                before = used_bytes(daemon)
                for _ in range(64 // width):
                    for sibling in client.branch(base, width):
                        assert sibling.sh(f"printf {os.urandom(50).hex()} >{path}").ok
                each = (used_bytes(daemon) - before) / 64 / 1000
                goal = verdict(f"{target} KB", each <= target)
                yield Row(
                    f"Store growth per sibling in {label}, width {width}", f"{each:.1f} KB", target=goal
                )

    for driver in ("overlay", "fuse"):
        with Daemon(driver) as daemon, ThreadPoolExecutor(1) as pool:
            work, megabytes = pool.submit(_fill, daemon.client()), 0.0
            while not wait([work], 0.2).done:
                with suppress(OSError):  # a sandbox ended while it was being read
                    megabytes = max(megabytes, memory_bytes(daemon.process.pid) / 1e6)
            work.result()
            label = f"Peak memory with 1,000,000 files, 100,000 branches and a full pool, {driver} driver"
            yield Row(label, f"{megabytes:.0f} MB", target=verdict("300 MB", megabytes <= 300))
