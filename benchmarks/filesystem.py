"""Importing and mounting an image, and real work on a mount of it."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Row, faster, interleaved, run, scratch, timed, within
from tests.daemons import Daemon
from trajcache import Client

Mounting = Callable[[], AbstractContextManager[Path]]

WORK = {
    "Python import": "cd /src && PYTHONPATH=.deps python3 -c 'import django.contrib.admin, django.test'",
    "Test run": "cd /src && PYTHONPATH=.:.deps python3 tests/runtests.py basic lookup --parallel 1",
    "`git status`": "cd /src && git status",
    "`grep -r`": "grep -rc needle /src /usr/include >/dev/null; [ $? -le 1 ]",
    "Untar": "mkdir /out && tar -xf /tests.tar -C /out",
}


def mount_rows() -> Iterator[Row]:
    image, numbers = inputs.image(), itertools.count()
    with scratch() as folder:

        def import_afresh() -> float:
            with Daemon() as daemon:
                client = daemon.client()
                run("sync")
                return timed(lambda: client.import_path(image, rootfs=True))

        def ostree_commit() -> float:
            run("rm", "-rf", folder / "repo")
            run("ostree", "init", f"--repo={folder}/repo", "--mode=bare")
            run("sync")
            return timed(lambda: run("ostree", "commit", f"--repo={folder}/repo", "-b", "image", image))

        def ostree_checkout() -> float:
            out = folder / f"checkout-{next(numbers)}"
            return timed(lambda: run("ostree", "checkout", f"--repo={folder}/repo", "-H", "image", out))

        ours, committed = interleaved(3, import_afresh, ostree_commit)
        yield faster("Import", ours, "`ostree commit`", committed, 2)
        for driver in ("overlay", "fuse"):
            with Daemon(driver) as daemon:
                client = daemon.client()
                base = client.import_path(image, rootfs=True)
                if driver == "overlay":
                    again = timed(partial(client.import_path, image, rootfs=True))
                    yield faster("Import again, unchanged", again, "`ostree commit`", committed)
                    inputs.heat(client, base)
                run("sync")
                ours, theirs = interleaved(5, partial(_mount_time, client, base), ostree_checkout)
                yield faster(f"Mount, {driver} driver", ours, "`ostree checkout -H`", theirs, 100)


def _mount_time(client: Client, state: str) -> float:
    samples = []
    for _ in range(9):
        start = time.perf_counter()
        with client.mount(state) as mount:
            assert (mount.path / "usr").is_dir()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples)


@contextmanager
def _ours(client: Client, state: str) -> Iterator[Path]:
    with client.mount(state, discard=True) as mount:
        yield mount.path


@contextmanager
def _theirs(*command: str) -> Iterator[Path]:
    with scratch() as folder:
        for name in ("upper", "work", "merged"):
            (folder / name).mkdir()
        layers = f"lowerdir={inputs.image()},upperdir={folder}/upper,workdir={folder}/work"
        run(*command, "-o", layers, folder / "merged")
        try:
            yield folder / "merged"
        finally:
            run("umount", folder / "merged")


def _work_time(mounting: Mounting, script: str) -> float:
    run("sync")
    time.sleep(0.5)  # for the clean-up of the last mount
    with mounting() as root:
        sandbox = ["bwrap", "--bind", root, "/", "--dev", "/dev", "--proc", "/proc", "--clearenv"]
        return timed(lambda: run(*sandbox, "--setenv", "PATH", "/usr/bin:/bin", "sh", "-c", script))


def work_rows() -> Iterator[Row]:
    overlayfs = partial(
        _theirs, "mount", "-t", "overlay", "overlay", "-o", "index=on,redirect_dir=on,xino=on"
    )
    peers = {
        "overlay": ("overlayfs", overlayfs, 1.15),
        "fuse": ("fuse-overlayfs", partial(_theirs, "fuse-overlayfs"), 1),
    }
    for driver, (peer, theirs, target) in peers.items():
        with Daemon(driver) as daemon:
            client = daemon.client()
            base = client.import_path(inputs.image(), rootfs=True)
            if driver == "overlay":
                inputs.heat(client, base)
            # The baseline's index is fresh too.
            ours = partial(_ours, client, client.sh(base, WORK["`git status`"]).state)
            for name, script in WORK.items():
                times = interleaved(
                    15, partial(_work_time, ours, script), partial(_work_time, theirs, script)
                )
                where = "hot base, overlay driver" if driver == "overlay" else "fresh mount, fuse driver"
                yield within(f"{name}, {where}", times[0], peer, times[1], target)
    for name, script in WORK.items():
        with Daemon("overlay") as daemon:
            client = daemon.client()
            cold = _work_time(partial(_ours, client, client.import_path(inputs.image(), rootfs=True)), script)
        yield within(f"{name}, first mount of a cold base", cold, "overlayfs", _work_time(overlayfs, script))
