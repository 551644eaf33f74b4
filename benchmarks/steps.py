"""An executed step on a branch in use: run, write one file, and commit durably."""

import itertools
from collections.abc import Iterator

from benchmarks import inputs
from benchmarks.harness import Row, faster, interleaved, median, run, scratch, timed, within
from tests.daemons import Daemon
from trajcache import Branch

_NUMBERS = itertools.count()
_INSTALL = (
    "for d in $(seq 500); do mkdir -p lib/$d; for f in $(seq 100); do echo $d $f >lib/$d/$f; done; done"
)


def _argv() -> list[str]:
    return ["sh", "-c", f"echo {next(_NUMBERS)} >note"]


def step(branch: Branch) -> None:
    result = branch.exec(_argv())
    assert result.ok and result.status == "executed", result


def rows() -> Iterator[Row]:
    with scratch() as folder, Daemon("overlay") as daemon, Daemon("fuse") as fuse_daemon:
        buildah = [
            "buildah",
            "--root",
            folder / "root",
            "--runroot",
            folder / "run",
            "--storage-driver=overlay",
        ]
        container = run(*buildah, "from", "scratch")
        run(*buildah, "add", container, inputs.image(), "/")
        run(*buildah, "commit", "--rm", container, "base")

        def buildah_step() -> None:
            container = run(*buildah, "from", "--pull-never", "base")
            run(*buildah, "run", "--isolation=chroot", container, "--", *_argv())
            run(*buildah, "commit", container)

        client, fuse_client = daemon.client(), fuse_daemon.client()
        base = client.import_path(inputs.image(), rootfs=True)
        run("sync")
        first = timed(lambda: step(client.branch(base)[0]))
        inputs.heat(client, base)
        [branch] = client.branch(base)
        [on_fuse] = fuse_client.branch(fuse_client.import_path(inputs.image(), rootfs=True))
        run("sync")
        ours, fuse, theirs = interleaved(
            7,
            lambda: median(lambda: step(branch), 40),
            lambda: median(lambda: step(on_fuse), 20),
            lambda: median(buildah_step, 2),
        )
        name = "buildah from, run and commit"
        yield faster("Executed step, on a branch in use", ours, name, theirs, 50)
        new = median(lambda: step(client.branch(base)[0]), 20)
        yield faster("Executed step, the first on a branch", new, name, theirs)
        yield faster("Executed step, the first on a base", first, name, theirs)
        yield faster("Executed step, fuse driver", fuse, name, theirs)
        shell = median(lambda: daemon.trajctl("exec", branch.id, "--", *_argv()), 9)
        yield faster("Executed step, through trajctl", shell, name, theirs)

        def against(one: Branch, other: Branch) -> list[float]:
            return interleaved(
                7, lambda: median(lambda: step(one), 20), lambda: median(lambda: step(other), 20)
            )

        [installed] = client.branch(base)
        assert installed.sh(_INSTALL).ok
        after, before = against(installed, client.branch(base)[0])
        yield within("Executed step after one that wrote 50,000 files", after, "near the base", before, 1.25)
        client.release(installed)
        for number in range(1000):
            branch.exec(["sh", "-c", f"mkdir -p chain; echo {number} >chain/{number}"])
        deep, shallow = against(branch, client.branch(base)[0])
        yield within(
            "Executed step after 1,000 steps that each add a file", deep, "near the base", shallow, 1.25
        )
        tree = client.import_path(inputs.many_files(100, 1000))
        inputs.heat(client, tree)
        run("sync")
        large, small = against(client.branch(tree)[0], client.branch(client.empty())[0])
        yield within("Executed step in a workspace of 100,000 files", large, "an empty one", small, 1.25)
