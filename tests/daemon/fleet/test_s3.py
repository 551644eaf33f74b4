"""Against a real S3 server, through a relay that counts bytes and can fail."""

import os
import time

import obstore
import pytest

from tests.daemon.fleet.machines import Machine, introduce, recipe_of
from tests.daemon.fleet.servers import BUCKET, Relay, s3_env
from tests.support import eventually
from trajcache.errors import Damaged, Unavailable

SOON_GIVES_UP = "remote_retry_seconds = 4"


@pytest.fixture(scope="module")
def _pair(s3):
    url = f"s3://{BUCKET}/pair"
    with (
        Relay(s3.port) as relay,
        Machine(url, s3_env(relay.port), config=SOON_GIVES_UP) as a,
        Machine(url, s3_env(relay.port), config=SOON_GIVES_UP) as b,
    ):
        introduce(a, b)
        yield a, b, relay


@pytest.fixture
def pair(_pair):
    yield _pair
    fix(*_pair)


def fix(a, b, relay):
    relay.budget, relay.stalled = float("inf"), False
    for machine in (a, b):
        eventually(lambda: is_in_touch(machine), "the daemon sees that the server is back")  # noqa: B023


def is_in_touch(machine):
    log = machine.log.read_text()
    return log.count("until it answers again") == log.count("pair answers again")


def paths(s3, folder):
    return {each["path"] for each in obstore.list(s3.store("pair"), folder).collect()}


def test_another_machine_runs_python_on_a_tenth_of_the_image(pair, debian_rootfs):
    a, b, relay = pair
    a.api.import_path(debian_rootfs, rootfs=True, tag="debian")
    recipe = recipe_of("debian", "echo ready > /etc/ready", reuse="first")
    made = a.api.realize(recipe)
    pushed = a.fleet.push(recipe)
    assert a.api.describe("debian").entries > 10_000 and pushed.requests < 50

    before = relay.downloaded
    found = b.api.realize(recipe)
    assert (found.status, found.state) == ("hit", made.state)
    # More mounts than it takes for a local base to be copied into an anchor.
    for _ in range(5):
        assert b.api.exec(found.state, ["python3", "-c", "pass"], reuse="never").exit_code == 0
    assert relay.downloaded - before < pushed.bytes / 10

    changed = a.api.write_file(made.state, "/usr/share/doc/change", "one file").state
    assert a.fleet.push(changed).bytes < 20_000
    pulled = b.fleet.pull(changed, lazy=True)
    assert (pulled.requests, pulled.bytes < 20_000) == (2, True)


def test_a_push_and_a_pull_resume_after_the_server_dies(pair, s3, tmp_path):
    a, b, relay = pair
    size = 110 << 20
    (tmp_path / "big").write_bytes(os.urandom(size))
    state = a.api.import_path(tmp_path)
    relay.budget = size * 9 // 10
    with pytest.raises(Unavailable, match="the remote s3://"):
        a.fleet.push(state)
    assert not paths(s3, f"states/{state.content}")
    fix(*pair)
    assert 0 < a.fleet.push(state).bytes < size * 0.9

    relay.budget = size * 9 // 10
    with pytest.raises(Unavailable):
        b.fleet.pull(state)
    with pytest.raises(Damaged, match="filesystem failed"):
        b.api.sh(state, "cksum big")
    fix(*pair)
    assert 0 < b.fleet.pull(state).bytes < size * 0.9
    relay.budget = 0
    assert b.api.sh(state, "cksum big").stdout == a.api.sh(state, "cksum big").stdout


def test_a_server_that_hangs_costs_one_wait_and_one_warning(pair):
    a, b, relay = pair
    base = b.api.write_file(b.api.empty(), "unique", os.urandom(8)).state
    warnings = b.log.read_text().count("WARNING")
    relay.stalled = True
    assert b.api.sh(base, "echo first").status == "executed"
    connections, started = relay.connections, time.monotonic()
    for number in range(20):
        assert b.api.sh(base, f"echo {number}").status == "executed"
    # Only the probe, which runs by itself now and then, still calls.
    assert relay.connections - connections <= 1 + time.monotonic() - started
    assert b.log.read_text().count("WARNING") == warnings + 1

    fix(*pair)
    b.fleet.push(base)
    recipe = recipe_of(base, "echo back", reuse="first")
    a.api.realize(recipe)
    a.fleet.push(recipe)
    assert b.api.realize(recipe).status == "hit"
    sent = relay.uploaded
    assert b.api.realize(recipe).status == b.api.sh(base, "echo back", reuse="first").status == "hit"
    assert relay.uploaded == sent
