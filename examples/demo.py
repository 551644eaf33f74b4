"""The main job, end to end, in a temporary store: import, set up, reuse, fork, mount."""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from trajcache import Branch, Client, Result, TrajCacheError

T = TypeVar("T")

EXAMPLES = Path(__file__).parent
# What eight rollouts might put in place of `list(board)` to fix the project's bug.
FIXES = [
    "board.replace('_', '')",
    "board.strip('_')",
    "sorted(board)",
    "filter(str.isdigit, board)",
    "board[:-1]",
    "[tile for tile in board if tile != '_']",
    "board.replace('_', '0')",
    "set(board) - {'_'}",
]


def timed(label: str, work: Callable[[], T]) -> T:
    started = time.perf_counter()
    outcome = work()
    print(f"{label:<34}{(time.perf_counter() - started) * 1000:>9,.1f} ms", flush=True)
    return outcome


def expect(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"the demo failed, as this is not so: {claim}")
    print(f"    {claim}")


def executions(client: Client) -> int:
    """How many steps the daemon has run, by its own event log."""
    return Counter(event.kind for event in client.events())["executed"]


def attempt(branch: Branch, fix: str) -> Result:
    source = branch.read_file("solver.py").decode()
    branch.write_file("solver.py", source.replace("list(board)", fix))
    return branch.exec(["make", "test"])


def demo(client: Client) -> None:
    timed("Start a daemon", client.tags)
    base = timed("Import examples/project", lambda: client.import_path(EXAMPLES / "project", times="ignore"))
    print(f"    state {base[:16]}")

    first = timed("Set up (make setup)", lambda: client.realize(EXAMPLES / "setup.json"))
    runs = executions(client)
    expect(
        first.status == "executed" and runs == 1,
        f"{first.status}; the daemon's events show {runs} process run",
    )
    ready = timed("Set up again", lambda: client.realize(EXAMPLES / "setup.json"))
    expect(
        ready.status == "hit" and ready.state == first.state, f"a hit, with the same state {ready.state[:16]}"
    )
    expect(executions(client) == runs, "the daemon's events show that no process started")

    branches = timed(f"Fork {len(FIXES)} branches", lambda: client.branch(ready, n=len(FIXES)))
    reads = timed(
        "Search the source in each", lambda: [branch.sh("grep -n board *.py") for branch in branches]
    )
    hits = [read.status for read in reads].count("hit")
    expect(hits == len(FIXES) - 1, f"a plain read ran once, and was a hit {hits} times")
    with ThreadPoolExecutor(len(FIXES)) as pool:
        results = timed("Edit and test each, side by side", lambda: list(pool.map(attempt, branches, FIXES)))
    for branch, fix, result in zip(branches, FIXES, results, strict=True):
        print(f"    {'pass' if result.ok else 'fail'}  {branch.id}  tiles = {fix}")
    passed = [branch for branch, result in zip(branches, results, strict=True) if result.ok]
    expect(len({result.content for result in results}) == len(FIXES), "each branch has a state of its own")
    expect(all(result.status == "executed" for result in results), "tests are not plain, so all of them ran")
    expect(0 < len(passed) < len(FIXES), f"{len(passed)} of the {len(FIXES)} fixes pass")

    with timed("Mount the first that passed", lambda: client.mount(passed[0])) as mount:
        (line,) = [line for line in (mount / "solver.py").read_text().splitlines() if "tiles =" in line]
        table = (mount / "build/distances.txt").stat().st_size
        expect(FIXES[branches.index(passed[0])] in line, f"solver.py there says: {line.strip()}")
        print(f"    the set-up's table of {table:,} bytes is there too ({mount.driver} driver)")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="trajcache-demo-") as store, Client(store=store) as client:
        try:
            demo(client)
        except TrajCacheError as error:
            sys.exit(f"the demo failed: {error}")
        finally:
            client.shutdown()


if __name__ == "__main__":
    main()
