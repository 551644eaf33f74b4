"""Rollouts spread over a running Ray cluster: one daemon on each node, and one bucket for all.

    python examples/ray_rollouts.py REMOTE [ROOTFS]

The project is set up once, on whichever node gets there first. With ROOTFS, an image that has make and python3,
that holds across machines; without it the steps use each host's programs, and only equal hosts share them.
"""

import sys
from pathlib import Path

import ray

from trajcache import Branch, Client
from trajcache.adapters.ray import RayFleet

PROJECT = Path(__file__).resolve().parent / "project"
ROLLOUTS = 8
# The first fixes the solver, and the second does not.
EDITS = ("s/list(board)/filter(str.isdigit, board)/", "s/list(board)/sorted(board)/")


def attempt(branch: Branch, number: int) -> tuple[str, int]:
    """Stands in for an agent: an edit, and then the tests."""
    branch.exec(["sed", "-i", EDITS[number % len(EDITS)], "project/solver.py"])
    return branch.head(), branch.exec(["make", "-C", "project", "test"], reuse="never").exit_code


def main(remote: str, rootfs: str | None = None) -> None:
    ray.init(address="auto", ignore_reinit_error=True)
    files = {f"project/{path.name}": path.read_bytes() for path in PROJECT.iterdir() if path.is_file()}
    with RayFleet(remote) as fleet:
        image = fleet.share(rootfs, rootfs=True) if rootfs else None

        def prepare(client: Client) -> str:
            return client.fleet.push(client.write_files(image or client.empty(), files).state).state

        recipe = {
            "base": fleet.on_first(prepare),
            "reuse": "first",
            "steps": [{"argv": ["make", "-C", "project", "setup"]}],
        }
        statuses = [realized.status for realized in fleet.realize(recipe)]
        print(f"set-up: {statuses.count('executed')} executed, {statuses.count('hit')} hit")
        for number, (state, exit_code) in enumerate(fleet.rollouts(recipe, attempt, ROLLOUTS)):
            print(f"rollout {number}: state {state[:12]}, tests exited with {exit_code}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
