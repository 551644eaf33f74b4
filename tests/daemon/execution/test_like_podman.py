"""The same seeded steps in one podman container, and on a branch that is forked, closed and served from the cache.

TRAJCACHE_TEST_SEEDS=20 gives the long run.
"""

import os
import random
import subprocess
from collections import Counter

import pytest

from tests import criu_support
from tests.daemon.execution import container_scripts as scripts
from tests.podman_support import RUN_OPTIONS, make_tiny_rootfs, private_podman
from tests.support import eventually, require_programs
from trajcache.errors import Refused

FIRST_SEED = int(os.environ.get("TRAJCACHE_TEST_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("TRAJCACHE_TEST_SEEDS", "1")))
STEPS = 60
EVENTS = ("none", "fork", "hit", "adoption", "sandbox", "mount")
LIVE_EVENTS = ("live fork", "head", *["live"] * 4)
CAPS = {"memory_bytes": scripts.MEMORY_BYTES, "processes": scripts.PROCESSES}
ENV = {"PATH": "/bin", "LC_ALL": "C"}


@pytest.fixture(scope="module")
def rootfs(tmp_path_factory):
    require_programs("pgrep", *scripts.PROGRAMS)
    root = make_tiny_rootfs(tmp_path_factory.mktemp("rootfs"), scripts.PROGRAMS)
    for folder in ("work", "tmp", "run", "etc"):
        (root / folder).mkdir()
    return root


@pytest.fixture(scope="module")
def daemons():
    config = "[limits]\nidle_mounts = 4\nidle_sandboxes = 2"
    with (
        criu_support.daemon("overlay", config=config) as overlay,
        criu_support.daemon("fuse", config=config) as fuse,
    ):
        yield {"overlay": overlay, "fuse": fuse}


@pytest.fixture(scope="module", params=SEEDS)
def reference(request, rootfs, tmp_path_factory):
    """A seed, and each of its steps with what podman gives for it."""
    copy = tmp_path_factory.mktemp("podman") / "root"
    subprocess.run(["cp", "-a", rootfs, copy], check=True)
    options = [f"--memory={scripts.MEMORY_BYTES}", f"--memory-swap={scripts.MEMORY_BYTES}", "--workdir=/work"]
    options += [
        f"--pids-limit={scripts.PROCESSES}",
        *(f"--env={name}={value}" for name, value in ENV.items()),
    ]
    with private_podman() as podman:
        # Bash collects orphans, as `--init` would.
        name = podman("run", "-d", *RUN_OPTIONS, *options, "--rootfs", copy, "bash", "-c", "sleep inf & wait")

        def outcome(step):
            command = [*podman.command, "exec", name.strip(), "bash", "-c", step.script]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
            return done.returncode, done.stdout, done.stderr

        try:
            return request.param, [(step, outcome(step)) for step in scripts.steps(request.param, STEPS)]
        finally:
            podman("rm", "-f", "-t0", name.strip())
            eventually(lambda: not is_in_a_command_line(name.strip()), "podman has cleared up")


def is_in_a_command_line(word):
    return subprocess.run(["pgrep", "-f", word], capture_output=True).returncode == 0


def run(client, target, script, **options):
    return client.exec(target, ["bash", "-c", script], cwd="/work", env=ENV, **CAPS, **options)


@pytest.mark.parametrize("driver", ["overlay", "fuse"])
def test_a_branch_cannot_be_told_from_a_container(daemons, rootfs, reference, driver):
    client, (seed, expected) = daemons[driver].client(), reference
    rng, tally, is_live = random.Random(seed), Counter(), False
    # A file of its own keeps other seeds' results out.
    base = client.write_file(client.import_path(rootfs, rootfs=True), "/seed", str(seed))
    [branch], others = client.branch(base, reuse="first"), client.branch(base, 4, reuse="never")
    for number, (step, outcome) in enumerate(expected):
        event = rng.choice(LIVE_EVENTS if is_live else EVENTS)
        if event.endswith("fork"):
            try:
                parent, [branch] = branch, branch.fork()
            except Refused as refusal:
                assert is_live and "files_only" in str(refusal)
                print(refusal)
                event = "refusal"
        tally[event] += 1
        if event.endswith("fork"):
            run(client, parent, "echo parent | tee a /dev/shm/s >>/etc/hosts")
            client.release(parent)
        elif event == "head":
            branch.head()
        elif event in ("hit", "adoption"):
            [scout] = branch.fork()
            run(client, scout, step.script + ("" if event == "hit" else " "))
            client.release(scout)
        for other in others[: {"sandbox": 2, "mount": 4}.get(event, 0)]:
            other.exec(["true"])

        result = run(client, branch, step.script)
        where = f"seed {seed}, step {number}, after {event!r}: {step.script}"
        assert (result.exit_code, result.stdout, result.stderr) == outcome, where
        tally["served"] += result.status == "hit"
        is_live = result.live
        if step.is_settled and rng.random() < 0.4:
            kept = run(client, branch, scripts.TIMES, reuse="never")
            fresh = run(client, kept.state, scripts.TIMES, reuse="never")
            assert kept.stdout == fresh.stdout, where
            is_live = kept.live
    client.release(branch, *others)
    print(dict(tally))
    assert seed or min(tally[each] for each in (*EVENTS, *LIVE_EVENTS, "served")) > 0
