"""Export a large tree of rollouts from a real store and validate it, against `json` on the same document.

    python benchmarks/bundle.py [STEPS]

The history is written straight into the store's tables, since running that many sandboxes would take hours.
Each part is timed in a process of its own, so that its peak memory is its own.
"""

import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from trajcache import bundle
from trajcache.actions import Action
from trajcache.history import Execution, Output, Status, Step
from trajcache.names import StateId
from trajcache.records import Outcome, Reward
from trajcache.tools import Toolbox
from trajcached.base.config import Config
from trajcached.cache.calls import Calls
from trajcached.cache.index import Index
from trajcached.cache.quarantine import Quarantine
from trajcached.execution.branch_rollout import PrivateFolder
from trajcached.records.book import Place, RecordBook
from trajcached.records.history import StoredHistory
from trajcached.tables.branches import Branch, Branches, ForkPoint
from trajcached.tables.events import Events
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Ledger
from trajfs import blobs
from trajfs.editor import Editor
from trajfs.objects import Entry, new_directory
from trajfs.state import RunConfig, State
from trajfs.store import Batch, Store

SIBLINGS, STEPS_EACH, SHARED_STEPS = 8, 50, 15


class Tables:
    def __init__(self, folder: Path) -> None:
        store = self.store = Store(folder / "store")
        ledger = self.ledger = Ledger(store)
        events, self.graph = Events(ledger, 1000), Graph(ledger)
        quarantine = Quarantine(ledger, events, Toolbox.load(None))
        self.index = Index(store, ledger, self.graph, events, quarantine)
        calls = Calls(ledger, quarantine, Config())
        self.branches = Branches(ledger, events, self.index.actions)
        self.book = RecordBook(ledger, events, self.branches)
        private = PrivateFolder(folder / "private")
        self.history = StoredHistory(store, self.graph, self.index, self.branches, private, self.book, calls)

    def edited(self, batch: Batch, state: State | None, files: dict[bytes, bytes]) -> State:
        editor = Editor(batch, state.tree if state else None)
        for folder in () if state else (b"workspace", *(b"workspace/src%d" % at for at in range(20))):
            editor.put(folder, new_directory(folder))
        for path, data in files.items():
            editor.put(b"workspace/" + path, Entry(0o100644, blob=blobs.write(batch, data)))
        made = State(editor.finish(), RunConfig("workspace"))
        with self.ledger.change() as change:
            self.graph.add(change, made, "step")
        return made

    def execute(self, batch: Batch, dice: random.Random, parent: StateId) -> tuple[Action, Execution]:
        """Half of the steps write a file. Each prints about 200 bytes."""
        path, mark = b"src%d/m%d.py" % (dice.randrange(20), dice.randrange(20)), dice.randbytes(16).hex()
        state = (
            self.edited(batch, self.graph.state(parent), {path: mark.encode()}).id if mark < "8" else parent
        )
        text = b"%s:12: status=ok, checked %s in 0.41s\n" % (path, mark[:8].encode()) * 4
        run = (time.time_ns(), 41_000_000, "exited", False, b"seed", "overlay", bytes(32))
        action = Action("sh", {"command": f"python tools/check.py {path.decode()} --run {mark[:8]}"})
        return action, Execution(mark, parent, state, 0, Output(len(text), text), Output(), *run)

    def take(self, branch: Branch, action: Action, run: Execution, status: Status) -> Branch:
        with self.ledger.change() as change:
            self.index.keep_receipt(change, run)
            place = (branch.record.id, branch.record.length + 1, change.next_sequence(), time.time_ns())
            step = Step(*place, "exec", action, status, "two executions agree", run.id, run.state)
            return self.branches.append(change, branch, step, action.digest())


def fill(folder: Path, steps: int) -> StateId:
    """Groups of siblings, each forked from somewhere in an earlier rollout. Their first steps are hits."""
    tables, dice = Tables(folder), random.Random(0)
    with tables.store.batch() as batch:
        base = tables.edited(batch, None, {b"src%d/m%d.py" % divmod(at, 20): b"pass" for at in range(400)})
        points = [ForkPoint(base.id)]
        while steps:
            with tables.ledger.change() as change:
                cohort = tables.branches.add(
                    change, tables.branches.plan(dice.choice(points), SIBLINGS, None)
                )
            shared: list[tuple[Action, Execution]] = []
            for branch in tables.branches.members(cohort):
                for at in range(taken := min(steps, STEPS_EACH)):
                    if at < len(shared):
                        branch = tables.take(branch, *shared[at], "hit")
                        continue
                    ran = tables.execute(batch, dice, branch.record.head)
                    shared += [ran] * (at < SHARED_STEPS)
                    branch = tables.take(branch, *ran, "executed")
                steps -= taken
                batch.commit()
                points.append(tables.branches.point(branch, branch.record.length - taken // 2))
                outcome = tables.book.add(Place(branch.record.id), Outcome("succeeded", "runtime"))
                tables.book.add(Place(branch.record.id), Reward("tests", "1", 1.0, (outcome.id,)))
    tables.ledger.close()
    return base.id


def export(folder: Path, base: str) -> float:
    history, began = Tables(folder).history, time.perf_counter()
    with (folder / "bundle.json").open("wb") as file:
        file.writelines(
            bundle.convert(bundle.build(history, bundle.select_state(history, StateId(base))), "bundle")
        )
    return time.perf_counter() - began


def validate(folder: Path) -> float:
    began = time.perf_counter()
    bundle.load(folder / "bundle.json")
    return time.perf_counter() - began


def baseline(folder: Path) -> float:
    began = time.perf_counter()
    document = json.loads((folder / "bundle.json").read_bytes())
    (folder / "copy.json").write_text(json.dumps(document))
    return time.perf_counter() - began


def _with_peak(work: Callable[..., Any], *arguments: object) -> tuple[Any, int]:
    result = work(*arguments)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return result, int(status["VmHWM"].split()[0]) << 10


def _apart(work: Callable[..., Any], *arguments: object) -> tuple[Any, int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_with_peak, work, *arguments).result()


def measure(steps: int = 100_000) -> dict[str, float]:
    """`seconds` is export and validation together. `peak_bytes` includes the store's mapped pages."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        base, _ = _apart(fill, folder, steps)
        export_seconds, export_peak = _apart(export, folder, str(base))
        validate_seconds, validate_peak = _apart(validate, folder)
        baseline_seconds, baseline_peak = _apart(baseline, folder)
        return {
            "steps": steps,
            "document_bytes": os.path.getsize(folder / "bundle.json"),
            "seconds": export_seconds + validate_seconds,
            "export_seconds": export_seconds,
            "validate_seconds": validate_seconds,
            "baseline_seconds": baseline_seconds,
            "peak_bytes": max(export_peak, validate_peak),
            "export_peak_bytes": export_peak,
            "validate_peak_bytes": validate_peak,
            "baseline_peak_bytes": baseline_peak,
        }


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:])), indent=1))
