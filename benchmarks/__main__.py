"""Run the named groups, or all the usual ones, and print a Markdown table for each."""

import sys
from collections.abc import Callable, Iterator

from benchmarks import calls, checkpoints, filesystem, footprint, processes, sessions, steps, wide
from benchmarks.harness import Row

USUAL: dict[str, Callable[[], Iterator[Row]]] = {
    "steps": steps.rows,
    "sessions": sessions.rows,
    "checkpoints": checkpoints.rows,
    "processes": processes.rows,
    "calls": calls.rows,
    "tails": calls.tail_rows,
    "mounts": filesystem.mount_rows,
    "work": filesystem.work_rows,
    "footprint": footprint.rows,
}
GROUPS = USUAL | {"wide": wide.rows}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"unknown group {unknown.pop()}; choose from {', '.join(GROUPS)}")
    for group in sys.argv[1:] or USUAL:
        print(f"\n## {group}\n\n| Work | TrajCache | Baseline | Ratio | Target |\n|---|---|---|---|---|")
        for row in GROUPS[group]():
            print("| " + " | ".join(row) + " |", flush=True)
