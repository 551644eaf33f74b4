"""Checkpoints: against podman's, by the size of the memory, and in the store over a long rollout."""

import os
import subprocess
from collections.abc import Iterator
from unittest.mock import patch

from benchmarks import inputs
from benchmarks.harness import Row, duration, faster, interleaved, median, scratch, timed
from tests import criu_support
from tests.daemon.checkpoints.programs import KERNEL, SHELL, TMUX, cell, in_background, out
from tests.podman_support import RUN_OPTIONS, Podman
from tests.support import eventually
from trajcache import Branch, Client
from trajcache.text.display import size_text

_ROUNDS = int(os.environ.get("ROUNDS", "7"))
_BALLAST_MIB = 256
_CHECKPOINTS = 50


def rows() -> Iterator[Row]:
    with criu_support.daemon() as daemon:
        yield from _against_podman(daemon.client())
        yield from _by_size(daemon.client())
    with criu_support.daemon() as daemon:
        yield from growth_rows(daemon.client())


def _restore_seconds(client: Client, state: str) -> float:
    """A single branch is restored before it is handed out."""
    made: list[Branch] = []
    seconds = timed(lambda: made.extend(client.branch(state)))
    made[0].release()
    return seconds


def _against_podman(client: Client) -> Iterator[Row]:
    base = client.import_path(inputs.image(), rootfs=True)
    inputs.heat(client, base)
    parent = TMUX.on(client, base)

    def ours() -> float:
        TMUX.add(parent, "x")
        return timed(parent.checkpoint) + _restore_seconds(client, parent.head())

    with scratch() as folder:
        (folder / "criu").symlink_to(criu_support.program())
        podman = Podman(folder)
        options = [option for option in RUN_OPTIONS if option != "--rm"]
        with patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}"):
            start = ["sh", "-c", "tmux new -d bash; exec sleep infinity"]
            podman("run", "--detach", "--name=shell", *options, "--rootfs", f"{inputs.image()}:O", *start)

            def theirs() -> float:
                podman("exec", "shell", "sh", "-c", "until tmux send-keys x+=x Enter; do :; done")
                return timed(
                    lambda: [podman("container", verb, "shell") for verb in ("checkpoint", "restore")]
                )

            try:
                times = interleaved(_ROUNDS, ours, theirs)
            finally:
                podman("rm", "--force", "--time=0", "shell")
                # Its clean-up runs in the background, and writes into the folder.
                search = ["pgrep", "--full", str(folder)]
                eventually(lambda: subprocess.run(search, capture_output=True).returncode, "podman has ended")
    yield faster(
        "Checkpoint and restore a shell in tmux", times[0], "podman checkpoint and restore", times[1], 8
    )
    eight = median(lambda: [(TMUX.value(fork), fork.release()) for fork in parent.fork(8)], 3)
    yield Row("Fork it eight ways, and read a variable in each", duration(eight))


def _by_size(client: Client) -> Iterator[Row]:
    """What memory adds to the time for a bare Python. Its bytes are random, so no two pages are alike."""

    def times(mebibytes: int) -> list[float]:
        with SHELL.on(client) as branch:
            in_background(branch, f"import os; ballast = os.urandom({mebibytes} << 20)")
            first, second = timed(branch.checkpoint), timed(branch.checkpoint)
            state = branch.head()
            warm = _restore_seconds(client, state)
            branch.checkpoint()  # it pushes the earlier image out of the daemon's memory
            return [first, second, warm, _restore_seconds(client, state)]

    small, large = (
        [min(column) for column in zip(*map(times, [size] * 3), strict=True)] for size in (0, _BALLAST_MIB)
    )
    works = ("A first checkpoint", "A later one", "A restore soon after it", "A restore from the store")
    for work, bare, loaded in zip(works, small, large, strict=True):
        yield Row(f"{work}, for each MiB of memory", duration((loaded - bare) / _BALLAST_MIB))


def growth_rows(client: Client) -> Iterator[Row]:
    def used() -> int:
        return client.space.usage().objects

    branch = KERNEL.on(client)
    before = used()
    state = branch.checkpoint()
    first, memory = used(), client.fleet.memory(state).size
    for number in range(_CHECKPOINTS - 1):
        out(branch, cell(f"v{number} = [str(n) for n in range(1000)]"))
        branch.checkpoint()
    total, whole = used() - before, f"{_CHECKPOINTS} whole copies, {size_text(_CHECKPOINTS * memory)}"
    yield Row("Store growth: the first checkpoint of an IPython kernel", size_text(first - before))
    yield Row("Each later one, after a small cell", size_text((used() - first) // (_CHECKPOINTS - 1)))
    yield Row(f"All {_CHECKPOINTS}", size_text(total), whole, f"{_CHECKPOINTS * memory / total:.1f}x smaller")
