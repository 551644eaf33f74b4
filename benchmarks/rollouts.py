"""Whole rollouts on real repositories, in TrajCache and in one podman container each. Needs root and a quiet machine.

    python -m benchmarks.rollouts [--repositories django] [--at-once 1 8] [--ways overlay podman] [--no-first]

A recipe puts each repository on one Debian base, and podman's images are made by the same commands. Every command
times itself inside its sandbox, which also keeps it out of the cache. CPU time is the whole machine's, so it
includes the daemon, its FUSE servers, podman's helpers and the kernel's threads.
"""

import argparse
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Row, duration, faster, run, scratch, within
from benchmarks.repositories import REPOSITORIES, Repository
from tests.daemons import Daemon
from tests.debian import debian
from tests.podman_support import RUN_OPTIONS, Podman
from trajcache import Client

WAYS = {
    "overlay": "TrajCache",
    "fuse": "TrajCache, fuse driver",
    "podman": "podman",
    "commit": "podman, with a commit after each step",
}
# An image's files get new inodes when podman unpacks it. Without this, its first git command would hash them all.
_SETUP = (
    "git config core.checkStat minimal && git config core.trustCtime false",
    "python3 -m compileall -q .deps >/dev/null; find . -path ./.git -prune -o -type f -exec touch -d @1700000000 {} +",
    "python3 -m compileall -q .deps >/dev/null; git status --short",
)
_TIMED = """cd /testbed; export PYTHONPATH=.:.deps PYTHONHASHSEED=0 PATH=/usr/bin:/bin
began=$EPOCHREALTIME; (eval "$1") 2>&1 || exit; echo; echo $began $EPOCHREALTIME"""
_CHANGES = "git diff | cksum"

# Runs one command and gives its output.
Step = Callable[[list[str]], str]
Way = Callable[[], AbstractContextManager[Step]]


class Figures(NamedTuple):
    """In seconds. `commands` and `rest` are what one rollout spent in its commands and outside them."""

    wall: float
    cpu: float
    commands: float
    rest: float


@contextmanager
def _branch(client: Client, state: str) -> Iterator[Step]:
    [branch] = client.branch(state)

    def step(argv: list[str]) -> str:
        result = branch.exec(argv)
        assert result.ok and result.status == "executed", (argv, result)
        return result.stdout.decode()

    yield step
    client.release(branch)


@contextmanager
def _container(podman: Podman, image: str, *, commits: bool) -> Iterator[Step]:
    name = podman("run", "-d", *RUN_OPTIONS, image, "sleep", "infinity").strip()

    def step(argv: list[str]) -> str:
        output = podman("exec", name, *argv)
        if commits:
            podman("commit", "-q", name)
        return output

    yield step
    podman("rm", "-f", "-t0", name)


def _machine_cpu() -> float:
    user, nice, system, _idle, _waiting, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) / os.sysconf("SC_CLK_TCK")


class Groups:
    """Runs groups of rollouts in one repository, and checks that every way makes the same changes."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._changes: dict[tuple[int, int], str] = {}

    def run(self, way: Way, at_once: int, steps: int) -> Figures:
        run("sync")
        began, cpu = time.perf_counter(), _machine_cpu()
        with ThreadPoolExecutor(at_once) as pool:
            commands, rest = zip(*pool.map(partial(self._rollout, way, steps), range(at_once)), strict=True)
        wall = time.perf_counter() - began
        return Figures(wall, _machine_cpu() - cpu, statistics.mean(commands), statistics.mean(rest))

    def _rollout(self, way: Way, steps: int, number: int) -> tuple[float, float]:
        began, in_commands = time.perf_counter(), 0.0
        with way() as step:
            for command in [*self._repository.commands(number, steps)[:-1], _CHANGES]:
                output, _, times = step(["bash", "-c", _TIMED, "bash", command]).rstrip().rpartition("\n")
                start, end = map(float, times.split())
                in_commands += end - start
        assert self._changes.setdefault((number, steps), output) == output, "the ways made different changes"
        return in_commands, time.perf_counter() - began - in_commands


class Sandboxes:
    """One podman and one daemon for each driver, with the base in each. They start when they are first needed."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._clients: dict[str, Client] = {}
        self._images: dict[Repository, str] = {}
        folder = cleanup.enter_context(scratch())
        self.podman = Podman(folder, kept_store=folder / "root")
        cleanup.callback(subprocess.run, ["umount", folder / "root/overlay"], capture_output=True)
        cleanup.callback(self.podman, "rm", "-af", "-t0")
        run("tar", "-C", debian(), "--exclude=./dev/*", "-cf", folder / "base.tar", ".")
        self.podman("import", "-q", folder / "base.tar", "base")
        (folder / "base.tar").unlink()

    def way(self, name: str, repository: Repository) -> Way:
        if name in ("podman", "commit"):
            return partial(_container, self.podman, self._image(repository), commits=name == "commit")
        if name not in self._clients:
            self._clients[name] = self._cleanup.enter_context(Daemon(name)).client()
            self._clients[name].import_path(debian(), rootfs=True, tag="base")
        steps: list[dict[str, object]] = [{"copy": {"from": str(repository.source()), "to": "/testbed"}}]
        steps += [{"argv": ["bash", "-c", f"cd /testbed; {command}"]} for command in _SETUP]
        task = self._clients[name].realize({"steps": steps, "reuse": "first"}, base="base")
        return partial(_branch, self._clients[name], task.state)

    @contextmanager
    def new_base(self, driver: str, repository: Repository) -> Iterator[Way]:
        """The task as one image, in a daemon that has never mounted it."""
        image = self._image(repository)
        with Daemon(driver) as daemon:
            client = daemon.client()
            state = client.import_path(Path(self.podman("image", "mount", image).strip()), rootfs=True)
            self.podman("image", "unmount", image)
            yield partial(_branch, client, state)

    def _image(self, repository: Repository) -> str:
        if repository not in self._images:
            source = f"--volume={repository.source()}:/mnt:ro"
            name = self.podman("run", "-d", *RUN_OPTIONS, source, "base", "sleep", "infinity").strip()
            self.podman("exec", name, "cp", "-r", "/mnt", "/testbed")
            for command in _SETUP:
                self.podman("exec", name, "bash", "-c", f"cd /testbed; {command}")
            self._images[repository] = self.podman("commit", "-q", name).strip()
            self.podman("rm", "-f", "-t0", name)
        return self._images[repository]


def _medians(samples: list[Figures]) -> Figures:
    return Figures(*map(statistics.median, zip(*samples, strict=True)))


def _print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def _first_rollouts(
    sandboxes: Sandboxes, groups: Groups, repository: Repository, options: argparse.Namespace
) -> tuple[Figures, Figures]:
    """Ours and podman's, which take turns."""
    ours, theirs = [], []
    for _ in range(options.rounds):
        with sandboxes.new_base("overlay", repository) as way:
            ours.append(groups.run(way, 1, options.steps))
        theirs.append(groups.run(sandboxes.way("podman", repository), 1, options.steps))
    return _medians(ours), _medians(theirs)


def _compare(sandboxes: Sandboxes, name: str, options: argparse.Namespace) -> Iterator[Row]:
    """Prints a row for each way and size of group, and gives the rows that have targets."""
    repository, groups = REPOSITORIES[name], Groups(REPOSITORIES[name])
    ways = {way: sandboxes.way(way, repository) for way in options.ways}
    # A task's first rollouts, during which its files are copied to an anchor, are measured apart.
    for way in ways.keys() - {"commit"}:
        groups.run(ways[way], 1, options.steps if way == "overlay" else 14)
    for at_once in options.at_once:
        steps, rounds = options.steps if at_once == 1 else 14, options.rounds if at_once == 1 else 1
        samples: dict[str, list[Figures]] = {way: [] for way in ways}
        for turn in range(rounds):
            for way in ways:
                if not turn or way != "commit":
                    samples[way].append(groups.run(ways[way], at_once, steps))
        figures = {way: _medians(each) for way, each in samples.items()}
        podman = figures.get("podman")
        for way, ours in figures.items():
            ratios = (
                [f"{ours.wall / podman.wall:.2f}x", f"{ours.cpu / podman.cpu:.2f}x"] if podman else ["", ""]
            )
            _print_row(name, f"{at_once} of {steps} steps", WAYS[way], *map(duration, ours), *ratios)
        if at_once > 1 or not podman:
            continue
        for driver in (way for way in ways if way in ("overlay", "fuse")):
            ours, where, is_main = figures[driver], f"{name}, {driver} driver", driver == "overlay"
            yield within(
                f"Commands, {where}", ours.commands, "podman", podman.commands, 1.05 if is_main else None
            )
            yield faster(f"All else, {where}", ours.rest, "podman", podman.rest, 15 if is_main else None)
            if options.first and is_main:
                first, theirs = _first_rollouts(sandboxes, groups, repository, options)
                work = f"Commands of the first rollout on a new base, {where}"
                yield within(work, first.commands, "podman", theirs.commands, 1.5)
                yield within(f"That whole rollout, {where}", first.wall, "podman", theirs.wall, 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repositories", nargs="+", choices=REPOSITORIES, default=list(REPOSITORIES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--at-once", nargs="+", type=int, default=[1, 8], help="the sizes of the groups")
    parser.add_argument("--steps", type=int, default=28, help="of a lone rollout; those in groups have 14")
    parser.add_argument("--rounds", type=int, default=3, help="of a lone rollout")
    parser.add_argument("--first", action=argparse.BooleanOptionalAction, default=True, help="on a new base")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        sandboxes = Sandboxes(cleanup)
        _print_row(
            "Repository", "Rollouts", "Way", "Wall", "CPU", "Commands", "All else", "Wall ratio", "CPU ratio"
        )
        _print_row(*["---"] * 9)
        rows = [row for name in options.repositories for row in _compare(sandboxes, name, options)]
    print("\n| Work | TrajCache | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows:
        _print_row(*row)


if __name__ == "__main__":
    main()
