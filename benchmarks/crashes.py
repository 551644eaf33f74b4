"""Kill the daemon or a FUSE server at random moments under load, and check that nothing acknowledged is lost.

    python -m benchmarks.crashes --kills 200 [--driver fuse] [--full-disk ext4]

After each kill the daemon's answers are compared with what it had acknowledged, fsck must be clean, and no process
or mount may be left. The first fault ends the run with a traceback.
"""

import ctypes
import hashlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import click

from tests.daemon.booted_machine import SmallDisk, descendants, fuse_servers, mounts_under, small_disk
from tests.daemons import Daemon
from tests.support import eventually
from trajcache import Client
from trajcache.errors import Damaged, LimitExceeded, Refused, TrajCacheError, Unavailable

_PR_SET_CHILD_SUBREAPER = 36
_DATA = random.Random(0).randbytes(200_000)
_DIGEST = hashlib.sha256(_DATA).hexdigest()
_EXPECTED = (Unavailable, LimitExceeded, Damaged, Refused, OSError)

Check = Callable[[Client], None]


@dataclass
class Workbench:
    """A user's mount. `files` is every file that was written and closed; `names` may name its last commit."""

    path: Path
    files: dict[str, bytes] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    is_clean: bool = True


class Load:
    """Clients of every kind. Each answer that they get becomes a check."""

    def __init__(self, daemon: Daemon, seed: int) -> None:
        self._daemon = daemon
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self.checks: list[Check] = []
        self.benches: list[Workbench] = []
        self.done: Counter[str] = Counter()
        self.is_disturbed = False
        self._stop = threading.Event()

    def during(self, disturb: Callable[[], None]) -> None:
        self._stop.clear()
        self.is_disturbed = False
        kinds = (self._imports, self._steps, self._steps, self._hits, self._mount, self._mount)
        with ThreadPoolExecutor(len(kinds)) as pool:
            workers = [pool.submit(self._repeat, kind) for kind in kinds]
            try:
                disturb()
            finally:
                self._stop.set()
            for worker in workers:
                worker.result()

    def _repeat(self, work: Callable[[Client], None]) -> None:
        with Client(self._daemon.address) as client:
            while not self._stop.is_set():
                try:
                    work(client)
                except _EXPECTED:
                    if not self.is_disturbed:
                        raise
                    self.done["refusals"] += 1
                    self._stop.wait(0.2)

    def _acknowledged(self, kind: str, check: Check) -> None:
        self.checks.append(check)
        self.done[kind] += 1

    def _holds(self, kind: str, target: str, files: dict[str, bytes]) -> None:
        self._acknowledged(kind, lambda client: _check_files(client, target, files))

    def _imports(self, client: Client) -> None:
        tag = f"import-{next(self._numbers)}"
        folder = self._daemon.folder / "source"
        files = {
            f"file{at}": self._random.randbytes(self._random.choice((10, 5000, 40_000))) for at in range(3)
        }
        folder.mkdir(exist_ok=True)
        for name, data in files.items():
            (folder / name).unlink(missing_ok=True)
            (folder / name).write_bytes(data)
        state = client.import_path(folder, tag=tag)
        self._holds("imports", tag, files)
        client.tag(f"{tag}-again", state)
        self._acknowledged("tags", lambda later: _check_equal(later.describe(f"{tag}-again").state, state))
        self._stop.wait(0.05)

    def _steps(self, client: Client) -> None:
        [branch] = client.branch("base")
        for _ in range(3):
            word = f"word-{next(self._numbers)}"
            result = branch.sh(f"set -e; sha256sum data; printf {word} > {word}")
            if not result.ok:
                assert self.is_disturbed, result
                return
            _check_equal(result.stdout[:64].decode(), _DIGEST)
            self._holds("steps", branch.at(result.index), {word: word.encode()})
            forks = branch.fork(2)
            self._holds("forks", forks[1].id, {word: word.encode()})

    def _hits(self, client: Client) -> None:
        # New commands keep coming, so a run that a kill spoiled would be served later if it were recorded.
        [branch] = client.branch("base", reuse="first")
        word = f"shared-{self.done['hits'] // 20}"
        result = branch.sh(f"set -e; sha256sum data; printf {word} > {word}")
        if not result.ok:
            assert self.is_disturbed and result.status == "executed", result
            return
        _check_equal(result.stdout[:64].decode(), _DIGEST)
        self._holds("hits" if result.status == "hit" else "steps", branch.id, {word: word.encode()})
        self._stop.wait(0.01)

    def _mount(self, client: Client) -> None:
        bench = Workbench(self._daemon.folder / "benches" / f"bench{next(self._numbers)}")
        target = client.branch("base")[0].id if self._random.random() < 0.5 else "base"
        client.mount(target, bench.path)
        bench.names.append(target)
        self.benches.append(bench)
        for number in range(12):
            if self._stop.wait(0.01):
                return
            name, data = f"note{number}", self._random.randbytes(self._random.choice((1, 3000, 20_000)))
            (bench.path / name).write_bytes(data)
            bench.files[name], bench.is_clean = data, False
            if number % 4 == 3:
                bench.names.append(tag := f"{bench.path.name}-{number}")
                client.commit(bench.path, tag=tag)
                bench.is_clean = True
                self._holds("commits", tag, dict(bench.files))
        client.unmount(bench.path)

    def check_benches(self, client: Client) -> None:
        """A commit that was cut short may have landed. Otherwise the writes are under a `recovered/` tag."""
        tags = client.tags()
        for bench in self.benches:
            if not bench.is_clean:
                recovered = [tag for tag in tags if tag.startswith(f"recovered/{bench.path.name}-")]
                landed = [name for name in bench.names if name in tags or name.startswith("b-")]
                assert recovered or landed
                holder = (recovered or [name for name in landed if name.startswith("b-")] or landed)[-1]
                _check_files(client, holder, bench.files)
                self._holds("recovered mounts" if recovered else "commits", holder, bench.files)
        self.benches.clear()


def _check_equal(found: object, wanted: object) -> None:
    assert found == wanted, f"{found!r:.200} should be {wanted!r:.200}"


def _check_files(client: Client, target: str, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        assert client.read_file(target, name) == data, f"{name} in {target} has changed"


class Trial:
    def __init__(self, daemon: Daemon, disk: SmallDisk | None, seed: int) -> None:
        self._daemon, self._disk = daemon, disk
        self._random = random.Random(seed)
        self.load = Load(daemon, seed)
        self.kills: Counter[str] = Counter()
        self._checked = 0
        with Client(daemon.address) as client:
            client.tag("base", client.write_file(client.empty(), "data", _DATA).state)

    def round(self, victim: str) -> None:
        daemon = self._daemon
        self._check_steps_run()
        self.load.during(lambda: self._disturb(victim))
        if victim == "FUSE server":
            if not self._disk:
                self._check_steps_run()
            daemon.stop()
            assert daemon.process.returncode == 0 or self._disk, daemon.log.read_text()
        _wait_until_no_process_is_left()
        if victim == "starting daemon":
            self._kill_while_starting()
        daemon.start()
        left = [path for path in mounts_under(daemon.folder) if "benches" in path.parts]
        assert not left, f"mounts are left: {left}"
        self.check(self._checked)
        if self._disk:
            self._disk.free()
            eventually(self._steps_run, "the daemon takes work again")
        with Client(daemon.address) as client:
            self.load.check_benches(client)
        shutil.rmtree(daemon.folder / "benches", ignore_errors=True)

    def check(self, start: int) -> None:
        with Client(self._daemon.address) as client:
            for check in self.load.checks[start:]:
                check(client)
            self._checked = len(self.load.checks)
            report = client.space.fsck()
            assert report.is_clean, report

    def _steps_run(self) -> bool:
        with Client(self._daemon.address) as client, suppress(LimitExceeded):
            return client.sh("base", "sha256sum data", reuse="never").stdout[:64].decode() == _DIGEST
        return False

    def _check_steps_run(self) -> None:
        assert self._steps_run()

    def _disturb(self, victim: str) -> None:
        time.sleep(self._random.uniform(0.1, 0.8))
        self.load.is_disturbed = True
        if self._disk:
            self._disk.fill()
            time.sleep(self._random.uniform(0, 1))
        if victim == "FUSE server":
            os.kill(self._random.choice(fuse_servers(self._daemon.process.pid)), signal.SIGKILL)
            time.sleep(self._random.uniform(0, 0.3))
        else:
            assert self._daemon.process.poll() is None, self._daemon.log.read_text()
            self._daemon.stop(signal.SIGKILL)
        self.kills["FUSE server" if victim == "FUSE server" else "daemon"] += 1

    def _kill_while_starting(self) -> None:
        daemon = self._daemon
        with daemon.log.open("ab") as log:
            command = [sys.executable, "-m", "trajcached", *daemon.options]
            process = subprocess.Popen(command, env=daemon.own_env, stderr=log)
        # Until then it has only imported modules.
        eventually(lambda: not (daemon.store / "address").exists() or process.poll(), "it has the store")
        time.sleep(self._random.uniform(0, 0.5))
        process.kill()
        process.wait()
        self.kills["starting daemon"] += 1
        _wait_until_no_process_is_left()


def _wait_until_no_process_is_left() -> None:
    try:
        eventually(lambda: not descendants(os.getpid()), "the daemon's processes have ended")
    except AssertionError:
        raise AssertionError(f"processes are left: {descendants(os.getpid())}") from None
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


@click.command(help=__doc__)
@click.option("--kills", default=200, show_default=True)
@click.option("--driver", default="auto", type=click.Choice(["auto", "overlay", "fuse"]))
@click.option("--full-disk", type=click.Choice(["ext4", "tmpfs"]), help="Fill a small disk before each kill.")
@click.option("--seed", default=0)
def main(kills: int, driver: str, full_disk: str | None, seed: int) -> None:
    # Whatever a killed daemon leaves becomes a child of this process, where it can be seen.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_long(1))
    with ExitStack() as cleanup:
        disk = cleanup.enter_context(small_disk(full_disk, 256 + 8 * kills)) if full_disk else None
        daemon = Daemon(driver)
        if disk:
            (disk.folder / "store").mkdir()
            daemon.store.symlink_to(disk.folder / "store")
        with daemon:
            trial = Trial(daemon, disk, seed)
            try:
                for victim in itertools.cycle(("daemon", "FUSE server", "starting daemon", "daemon")):
                    if trial.kills.total() >= kills:
                        break
                    trial.round(victim)
                    click.echo(
                        f"{trial.kills.total()} kills, {len(trial.load.checks)} answers checked", err=True
                    )
                trial.check(0)
            except (AssertionError, TrajCacheError):
                click.echo(daemon.log.read_text()[-4000:], err=True)
                raise
            finally:
                if disk:
                    disk.free()
        _wait_until_no_process_is_left()
        assert not mounts_under(daemon.folder, *([disk.folder] if disk else []))
    for name, count in (*trial.kills.items(), *sorted(trial.load.done.items())):
        click.echo(f"{'kills of a ' * (name in trial.kills)}{name}: {count}")


if __name__ == "__main__":
    main()
