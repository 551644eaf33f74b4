"""Commands of one branch that are under way at the same time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.support import Gate, workspace
from tests.daemons import Daemon
from tests.support import eventually
from trajcache.errors import NotFound, Refused

WAIT_FOR_REPLY = "echo ping >request; until [ -s reply ]; do sleep 0.02; done; cat reply"


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture(scope="module")
def one_place():
    with Daemon(config="[limits]\nrunning_steps = 1") as daemon:
        yield daemon


def wait_for_file(client, branch, name):
    def read():
        try:
            return client.read_file(branch, name)
        except NotFound:
            return None

    return eventually(read, f"{name} is written")


@pytest.mark.parametrize("way", ["upload", "command"])
def test_a_waiting_command_is_served_by_others_and_never_recorded(each_driver, pool, way):
    client = each_driver.client()
    [branch] = client.branch(base := workspace(client), reuse="first")
    waiting = pool.submit(branch.sh, WAIT_FOR_REPLY)
    assert wait_for_file(client, branch, "request") == b"ping\n"
    if way == "upload":
        client.write_file(branch, "reply", "pong")
    else:
        branch.sh("printf pong >draft; mv draft reply")
    result = waiting.result()
    assert (result.stdout, result.live) == (b"pong", False)
    assert "at the same time" in result.reason or "still running" in result.reason
    assert sorted(entry.result.index for entry in branch.log()) == [1, 2]
    assert client.read_file(branch.head(), "request") == b"ping\n"
    for state in {base, *(entry.result.state for entry in branch.log())}:
        assert not client.lookup_step(state, tool="sh", args={"command": WAIT_FOR_REPLY}, reuse="first")
    assert branch.sh("wc -c reply").status == "executed"
    assert client.sh(branch.head(), "wc -c reply", reuse="first").status == "hit"


def test_a_recorded_result_is_not_served_beside_a_running_command(shared_daemon, pool):
    client, gate = shared_daemon.client(), Gate()
    base = workspace(client, {"note": "old"})
    assert client.sh(base, "cat note", reuse="first").stdout == b"old"
    [branch] = client.branch(base, reuse="first")
    writing = pool.submit(branch.sh, f"printf new >note; {gate.command}")
    gate.reached()
    assert not client.lookup_step(branch, tool="sh", args={"command": "cat note"})
    assert branch.sh("cat note").stdout == b"new"
    gate.open()
    assert writing.result().ok


def test_overlapping_commands_share_one_place_in_the_queue(one_place, pool):
    client = one_place.client()
    [branch] = client.branch(workspace(client))
    waiting = pool.submit(branch.sh, WAIT_FOR_REPLY)
    wait_for_file(client, branch, "request")
    assert branch.sh("echo >reply").ok and waiting.result().ok


def test_a_command_that_awaits_a_siblings_result_runs_once_another_needs_it(shared_daemon, pool):
    client = shared_daemon.client()
    leader, follower = client.branch(workspace(client), 2, reuse="first")
    steps = [pool.submit(leader.sh, WAIT_FOR_REPLY)]
    wait_for_file(client, leader, "request")
    steps.append(pool.submit(follower.sh, WAIT_FOR_REPLY))
    eventually(lambda: client.admin.stats().step_callers == 2, "the follower waits for the leader")
    follower.sh("until [ -e request ]; do sleep 0.02; done; printf second >draft; mv draft reply")
    assert steps[1].result().stdout == b"second"
    client.write_file(leader, "reply", "first")
    assert steps[0].result().stdout == b"first"


def test_overlapping_commands_must_agree_on_their_caps(shared_daemon, pool):
    client, gate = shared_daemon.client(), Gate()
    [branch] = client.branch(workspace(client))
    first = pool.submit(branch.sh, gate.command, processes=50)
    gate.reached()
    with pytest.raises(Refused, match="same caps"):
        branch.sh("true", processes=60)
    assert branch.call("read_file", {"path": "unique"}).ok
    gate.open()
    assert first.result().ok


def test_a_secret_is_masked_in_a_command_that_began_before_it_was_given(shared_daemon, pool):
    client = shared_daemon.client()
    [branch] = client.branch(workspace(client))
    waiting = pool.submit(branch.sh, WAIT_FOR_REPLY)
    wait_for_file(client, branch, "request")
    branch.sh('printf "$TOKEN" >draft; mv draft reply', secrets={"TOKEN": "hunter-2-token"})
    assert waiting.result().stdout == b"[secret]"


def test_many_commands_at_once_all_land(each_driver, pool):
    client = each_driver.client()
    [branch] = client.branch(workspace(client))
    results = list(
        pool.map(lambda number: branch.sh(f"echo {number} >>list; echo {number} >{number}"), range(32))
    )
    assert sorted(result.index for result in results) == list(range(1, 33))
    for number, result in enumerate(results):
        assert client.read_file(result.state, str(number)) == b"%d\n" % number
    assert len(client.read_file(branch.head(), "list").split()) == 32
    assert not client.describe(branch).branch.live


def test_a_step_whose_branch_moved_while_it_queued_is_not_recorded(one_place, pool):
    client, gate = one_place.client(), Gate()
    branch, other = client.branch(workspace(client), 2, reuse="first")
    pool.submit(other.sh, gate.command)
    gate.reached()
    queued = pool.submit(branch.sh, "cat note")
    eventually(lambda: client.admin.stats().queued_steps, "the step is queued")
    moved = client.write_file(branch, "note", "new").state
    gate.open()
    assert queued.result().stdout == b"new"
    assert client.sh(moved, "cat note", reuse="first").status == "executed"


def test_a_replay_does_not_wait_for_an_answer_from_an_overlapping_command(shared_daemon, pool):
    client = shared_daemon.client()
    [branch] = client.branch(workspace(client))
    branch.sh(f"{Gate().sleep} &")
    waiting = pool.submit(branch.sh, WAIT_FOR_REPLY)
    wait_for_file(client, branch, "request")
    branch.sh("until [ -e request ]; do sleep 0.02; done; echo >reply")
    assert waiting.result().ok
    [fork] = branch.fork(accept_inexact=True)
    assert "differed when it was replayed" in client.describe(fork).branch.inexact
    client.release(branch, fork)
