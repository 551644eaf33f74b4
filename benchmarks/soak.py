"""Keep many clients busy under a tight disk budget, and check that memory, descriptors and disk stay flat.

    python -m benchmarks.soak --duration 20m [--clients 64] [--driver fuse]

Exits with 1 if a call failed, an answer was wrong, or a figure's last quarter lies well above its second.
"""

import hashlib
import os
import random
import re
import statistics
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click

from tests.daemon.booted_machine import descendants, mounts_under
from tests.daemons import Daemon
from trajcache import Client
from trajcache.text.quantities import parse_duration

_SAMPLES = 40
_DATA = random.Random(0).randbytes(1 << 20)
_DIGEST = hashlib.sha256(_DATA).hexdigest().encode()
# A figure may grow by a tenth and this much, since it also moves with the steps that happen to be running.
_SLACK = {
    "daemon MB": 5,
    "servers MB": 30,
    "descriptors": 40,
    "threads": 15,
    "processes": 15,
    "mounts": 8,
    "budgeted MB": 10,
    "disk MB": 10,
}
_SETTINGS = """
disk_budget_bytes = "{budget}"
retention_days = "1s"
events_kept = 2000
"""


def rollout(client: Client, chance: random.Random) -> None:
    """Shared steps, a step of its own, a fork, and now and then a mount or a process that stays."""
    branches = list(client.branch("base", chance.choice((1, 1, 8)), reuse="confirmed"))
    try:
        branch = branches[0]
        for depth in range(3):
            shared = branch.sh(f"sha256sum data; echo {chance.randrange(3)} > choice{depth}")
            assert shared.stdout[:64] == _DIGEST, shared
        own = branch.sh(f"yes {chance.random()} | cat -n | head -c 100000 | tee own | sha256sum")
        branches += branch.fork(2)
        assert hashlib.sha256(branches[-1].read_file("own")).hexdigest().encode() == own.stdout[:64], own
        assert client.lookup("base")
        if (draw := chance.random()) < 0.1:
            with client.mount(branches[-1], discard=True) as mount:
                (mount / "note").write_text(str(draw))
                if draw < 0.01:
                    client.space.remove(mount.commit().state)  # a commit is never evicted
        elif draw < 0.15:
            assert branch.sh("sleep 600 &").live and branch.sh("true").ok
    finally:
        client.release(*branches)


def measure(daemon: Daemon, used_bytes: int) -> dict[str, float]:
    pid = daemon.process.pid
    children = descendants(pid)
    return {
        "daemon MB": _status(pid, "RssAnon") / 1000,
        "servers MB": sum(
            _status(each, "RssAnon") for each, command in children.items() if "trajfs" in command
        )
        / 1000,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": _status(pid, "Threads"),
        "processes": len(children),
        "mounts": len(mounts_under(daemon.folder)),
        "budgeted MB": used_bytes / 1e6,
        "disk MB": _disk_bytes(daemon.store) / 1e6,
    }


def _status(pid: int, field: str) -> int:
    with suppress(OSError, ValueError):
        [value] = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        return int(value)
    return 0


def _disk_bytes(store: Path) -> int:
    total, device = 0, store.stat().st_dev
    for parent, folders, files in os.walk(store):
        folders[:] = [name for name in folders if not os.path.ismount(f"{parent}/{name}")]
        for name in (*folders, *files):
            with suppress(OSError):
                status = os.lstat(f"{parent}/{name}")
                total += status.st_blocks * 512 * (status.st_dev == device)
    return total


def _keep_busy(address: str, seed: int, stop: threading.Event, errors: Counter[str]) -> None:
    chance = random.Random(seed)
    with Client(address) as client:
        while not stop.is_set():
            try:
                rollout(client, chance)
            except Exception as error:
                errors[re.sub(r"\d[\da-f.]*", "N", f"{type(error).__name__}: {error}")] += 1
                stop.wait(1)


@click.command(help=__doc__)
@click.option("--duration", default="20m", show_default=True)
@click.option("--clients", default=64, show_default=True)
@click.option("--budget", default="50 MB", show_default=True)
@click.option("--driver", default="auto", type=click.Choice(["auto", "overlay", "fuse"]))
def main(duration: str, clients: int, budget: str, driver: str) -> None:
    pause, stop, errors = parse_duration(duration) / _SAMPLES, threading.Event(), Counter[str]()
    with Daemon(driver, _SETTINGS.format(budget=budget), shadow_rate=0.02) as daemon:
        client = daemon.client()
        client.tag("base", client.write_file(client.empty(), "data", _DATA).state)
        workers = [
            threading.Thread(target=_keep_busy, args=(daemon.address, seed, stop, errors))
            for seed in range(clients)
        ]
        samples, began = [], time.monotonic()
        click.echo("".join(f"{name:>12}" for name in ("seconds", *_SLACK, "steps", "errors")))
        try:
            for worker in workers:
                worker.start()
            for number in range(1, _SAMPLES + 1):
                time.sleep(max(0, began + number * pause - time.monotonic()))
                stats = client.admin.stats()
                samples.append(measure(daemon, stats.disk.used_bytes))
                row = (
                    time.monotonic() - began,
                    *samples[-1].values(),
                    stats.hits + stats.misses,
                    errors.total(),
                )
                click.echo("".join(f"{value:12,.0f}" for value in row))
        finally:
            stop.set()
            for worker in workers:
                worker.join()
        faults = [f"{count} times: {error}" for error, count in errors.most_common(20)]
        faults += [line for line in daemon.log.read_text().splitlines() if " ERROR " in line][:20]
        faults += [] if client.space.fsck().is_clean else ["fsck found damage"]
        collections = stats.events.get("collected", 0)
        faults += [] if collections else ["the budget was never reached, so nothing was evicted"]
        faults += [] if stats.hits else ["no step was reused"]
    quarter = _SAMPLES // 4
    for name, slack in _SLACK.items():
        early, late = (
            statistics.median(each[name] for each in samples[at:][:quarter]) for at in (quarter, -quarter)
        )
        if late > early * 1.1 + slack:
            faults.append(f"{name} grew from {early:,.0f} to {late:,.0f}")
    click.echo(f"{stats.hits:,} hits, {stats.misses:,} misses, {collections:,} collections")
    fullest = max(each["budgeted MB"] for each in samples) * 1e6 / stats.disk.budget_bytes
    click.echo(f"the fullest sample was at {fullest:.0%} of the budget")
    click.echo("\n".join(faults) or "flat, and no error")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
