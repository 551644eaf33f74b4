"""Ten times the usual size. The baseline is the same work at a tenth, so a ratio near 10 is linear and near 1 flat."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import inputs, steps
from benchmarks.harness import Row, median, run, scratch, timed, within
from tests.daemons import Daemon
from trajcache import Client
from trajcached.cache.reuse import Evidence
from trajcached.tables.ledger import Ledger
from trajfs.store import Store

Times = dict[str, float]


def _export(client: Client, target: str, kind: str = "tar") -> float:
    with open(os.devnull, "wb") as nowhere:
        return timed(lambda: client.export(target, nowhere, format=kind))


def _tree(daemon: Daemon, folder: Path) -> Times:
    client, times = daemon.client(), {}
    times["import"] = timed(lambda: client.import_path(folder, tag="tree"))
    times["import again"] = timed(lambda: client.import_path(folder))
    times["`trajctl ls -R`"] = timed(lambda: daemon.trajctl("ls", "-R", "tree"))
    times["export"] = _export(client, "tree")
    times["fsck"] = timed(lambda: daemon.trajctl("fsck"))
    times["gc"] = timed(lambda: daemon.trajctl("gc"))
    times["`find` in a cold mount"] = timed(lambda: client.sh("tree", "find . | wc -l"))
    [branch] = client.branch("tree")
    times["step"] = median(lambda: branch.sh("echo x >>d0/file-7.txt"), 15)
    times["diff"] = median(lambda: client.diff("tree", branch), 15)
    return times


def _large_file(daemon: Daemon, scale: int) -> Times:
    client, times = daemon.client(), {}
    with scratch() as folder:
        with (folder / "large").open("wb") as file:
            for _ in range(100 * scale):
                file.write(os.urandom(10**7))
        run("sync")
        times["import"] = timed(lambda: client.import_path(folder, tag="file"))
    times["read"] = timed(lambda: sum(map(len, client.read_chunks("file", "large"))))
    [branch] = client.branch("file")
    patch = "head -c 4096 /dev/urandom | dd of=large bs=4096 seek=9999 conv=notrunc"
    times["change one page, fuse driver"] = median(lambda: branch.sh(patch), 15)
    return times


def _output(daemon: Daemon, scale: int) -> Times:
    client = daemon.client()
    base, command = client.empty(), f"seq 100000000 | head -c {scale}0000000"
    return {
        "executed": timed(lambda: client.sh(base, command, reuse="first")),
        "cached": timed(lambda: client.sh(base, command, reuse="first")),
        "cached, through trajctl": timed(
            lambda: daemon.trajctl(
                "exec", base, "--reuse=first", "--tool=sh", f'--args={{"command":"{command}"}}'
            )
        ),
    }


def _chain(daemon: Daemon, scale: int) -> Times:
    client = daemon.client()
    [branch] = client.branch(base := client.empty())
    written = [{"argv": ["sh", "-c", f"echo {number} >f"]} for number in range(1000 * scale)]
    recipe = {"base": base, "reuse": "first", "steps": written}
    return {
        "realize as a recipe": timed(lambda: client.realize(recipe)),
        "realize again": timed(lambda: client.realize(recipe)),
        "take on a branch, cached": timed(
            lambda: [branch.exec(each["argv"], reuse="first") for each in written]
        ),
        "one more step": median(lambda: steps.step(branch), 15),
        "fork from the middle": median(lambda: client.branch(f"{branch.id}@{500 * scale}"), 15),
        "log": timed(branch.log),
        "export as a Bundle": _export(client, branch.id, "bundle"),
    }


def _index(daemon: Daemon, scale: int) -> Times:
    """The index is filled directly, since a million executions would take hours."""
    client = daemon.client()
    client.exec(base := client.empty(), ["true"], reuse="first")
    daemon.stop()
    store = Store(daemon.store)
    ledger = Ledger(store)
    table = ledger.table("evidence", Evidence, raw_names=True)
    [(_, evidence)] = table.scan()
    for _ in range(10 * scale):
        with ledger.change() as change:
            for _ in range(10_000):
                change.put(table, os.urandom(32), evidence)
        ledger.flush()
    ledger.close()
    store.close()
    times = {"start": timed(daemon.start)}
    times["lookup"] = median(lambda: client.lookup_step(base, ["true"], reuse="first").result.state, 999)
    times["stats"] = median(client.admin.stats, 5)
    [branch] = client.branch(base)
    return times | {"step": median(lambda: steps.step(branch), 99)}


CASES: dict[str, tuple[str, Callable[[Daemon, int], Times]]] = {
    "1,000,000 files": ("auto", lambda daemon, scale: _tree(daemon, inputs.many_files(100 * scale, 1000))),
    "100,000 files in one folder": (
        "auto",
        lambda daemon, scale: _tree(daemon, inputs.many_files(1, 10_000 * scale)),
    ),
    "A 10 GB file": ("fuse", _large_file),
    "100 MB of output": ("auto", _output),
    "A chain of 10,000 steps": ("auto", _chain),
    "1,000,000 index entries": ("auto", _index),
}


def rows() -> Iterator[Row]:
    for label, (driver, measure) in CASES.items():
        with Daemon(driver) as daemon:
            tenth = measure(daemon, 1)
        with Daemon(driver) as daemon:
            whole = measure(daemon, 10)
        for work, seconds in whole.items():
            yield within(f"{label}: {work}", seconds, "a tenth", tenth[work])
