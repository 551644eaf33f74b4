"""Many callers, one piece of work."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.support import Gate, count, statuses, workspace
from tests.daemons import next_second
from tests.support import eventually
from trajcache.errors import TrajCacheError
from trajcached.tables.events import Events
from trajcached.tables.ledger import Ledger


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client()


@pytest.fixture
def pool(client):
    with ThreadPoolExecutor(1000) as pool:
        yield pool
        client.close()  # after a failure, callers may still be waiting at a gate


def parked(client, callers):
    eventually(lambda: client.admin.stats().step_callers >= callers, f"{callers} callers have arrived")


def executions(futures):
    return statuses(future.result() for future in futures).count("executed")


def test_a_thousand_callers_share_their_runs_and_starve_nobody(client, pool):
    gate, base = Gate(), workspace(client)
    command = f"{gate.command}; echo done | tee f"
    futures = [pool.submit(branch.sh, command, reuse="first") for branch in client.branch(base, 1000)]
    parked(client, 1000)
    gate.reached()
    assert client.sh(base, "echo other").stdout == b"other\n"
    gate.open()
    assert executions(futures) == 1
    assert len({(future.result().state, future.result().stdout) for future in futures}) == 1


def test_callers_share_as_many_runs_as_their_policy_needs(start_daemon, pool):
    client = start_daemon(config="[limits]\nrunning_steps = 1").client()
    gate, base = Gate(), workspace(client)
    pool.submit(client.sh, base, gate.command)
    gate.reached()
    steps = [("cat unique", None), ("touch a", "confirmed"), ("touch b", None)]
    groups = [[pool.submit(client.sh, base, text, reuse=reuse) for _ in range(10)] for text, reuse in steps]
    parked(client, 31)
    gate.open()
    assert list(map(executions, groups)) == [1, 2, 10]


@pytest.mark.parametrize("seed", range(2))
def test_staggered_recipes_run_a_shared_prefix_once(client, pool, seed):
    base, rng = workspace(client), random.Random(seed)

    def realize(delay, ending):
        time.sleep(delay)
        commands = ["sleep 0.05; touch a", "touch b", f"touch c{ending}"]
        steps = [{"tool": "sh", "args": {"command": command}} for command in commands]
        return client.realize({"base": base, "reuse": "first", "steps": steps})

    futures = [pool.submit(realize, rng.random() * 0.25, number % 3) for number in range(90)]
    assert sum(future.result().executed_steps for future in futures) == 2 + 3


def test_a_failed_leader_hands_over(client, pool):
    gate, base = Gate(), workspace(client)
    futures = [pool.submit(client.sh, base, gate.command, reuse="first") for _ in range(20)]
    parked(client, 20)
    gate.fail()
    gate.open()
    assert sorted(future.result().exit_code for future in futures) == [0] * 19 + [137]
    assert executions(futures) == 2


def test_a_leader_whose_client_goes_away_is_stopped_and_hands_over(client, shared_daemon, pool):
    gate, base, leaver = Gate(), workspace(client), shared_daemon.client()
    [branch] = leaver.branch(base)
    command = f"touch f; {gate.command}"
    leader = pool.submit(branch.sh, command, reuse="first")
    gate.reached()
    [doomed] = gate.waiting()
    futures = [pool.submit(client.sh, base, command, reuse="first") for _ in range(20)]
    parked(client, 21)
    leaver.close()
    with pytest.raises(TrajCacheError):
        leader.result()
    eventually(lambda: doomed not in gate.waiting(), "the leader's step has ended")
    gate.open()
    assert executions(futures) == 1
    assert (client.describe(branch).state, client.log(branch)) == (base, [])


def test_an_interrupted_step_keeps_its_files_and_is_not_reused(client, shared_daemon, pool):
    gate, base = Gate(), workspace(client)
    [branch] = client.branch(base, reuse="first")
    assert shared_daemon.trajctl("interrupt", branch.id, check=False).returncode == 1
    running = pool.submit(branch.sh, command := f"echo so far >f; {gate.sleep}")
    gate.reached()
    shared_daemon.trajctl("interrupt", branch.id)
    assert running.result().ending == "cancelled"
    assert client.read_file(branch, "f") == b"so far\n"
    assert not client.lookup_step(base, tool="sh", args={"command": command}, reuse="first")


def test_callers_of_a_step_that_cannot_be_recorded_do_not_queue_behind_each_other(client, pool):
    gate, base = Gate(), client.declare_entropy(workspace(client), {"id": "uuid"})
    futures = [pool.submit(client.sh, base, f"cat id; {gate.command}", reuse="first") for _ in range(6)]
    parked(client, 6)
    gate.open()
    gate.reached(5)
    gate.open()
    assert len({future.result().stdout for future in futures}) == 6


def test_contradictory_runs_at_once_lose_no_divergence(client, pool):
    base = workspace(client, {"roll": "#!/bin/sh\nsleep 0.1; od -An -N8 -tx8 /dev/urandom\n"})
    futures = [pool.submit(client.sh, base, "./roll") for _ in range(12)]
    assert executions(futures) == len({future.result().stdout for future in futures}) == 12
    next_second()
    assert "have differed" in client.lookup_step(base, tool="sh", args={"command": "./roll"}).reason


def test_steps_on_one_branch_take_turns(client, pool):
    [branch] = client.branch(workspace(client), reuse="first")
    futures = [pool.submit(branch.sh, "echo x >>log") for _ in range(12)]
    assert sorted(future.result().index for future in futures) == list(range(1, 13))
    assert client.read_file(branch, "log") == b"x\n" * 12


def test_many_threads_name_a_recipe_alike(client, pool):
    recipe = {"base": workspace(client), "steps": [{"argv": ["touch", str(number)]} for number in range(7)]}
    assert set(pool.map(client.name, [recipe] * 200)) == {client.name(recipe)}


def test_all_readers_see_one_order_of_events_and_a_slow_one_is_told_what_it_missed(start_daemon, pool):
    daemon = start_daemon(config="events_kept = 200")
    client, base = daemon.client(), daemon.client().empty()

    def follow(reader):
        seen = []
        for event in reader.events(after=0, follow=True):
            seen.append(event)
            if event.kind == "tagged":
                break
        return seen

    readers = [pool.submit(follow, daemon.client()) for _ in range(3)]
    list(pool.map(lambda _: client.branch(base), range(100)))
    client.tag("end", base)
    orders = [reader.result() for reader in readers]
    assert orders[0] == orders[1] == orders[2]
    assert [event.sequence for event in orders[0]] == list(range(1, 103))

    stalled = daemon.client().events(after=0, follow=True)
    assert next(stalled).sequence == 1
    for _ in range(3000):
        client.branch(base)
    late = list(client.events(after=102))
    assert (late[0].missed, len(late), count(client, "branched")) == (2800, 200, 200)


def test_events_are_read_across_the_gap_that_a_larger_events_kept_leaves(store):
    ledger = Ledger(store)
    few = Events(ledger, kept=10)
    with ledger.change() as change:
        for _ in range(700):
            few.emit(change, "tagged")
    few.trim()
    missed, events = Events(ledger, kept=1000).read(0, 500)
    ledger.close()
    assert (missed, [event.sequence for event in events]) == (690, list(range(691, 701)))


def test_one_of_two_commands_is_interrupted_by_its_id(client, shared_daemon, pool):
    gates, [branch] = {"one": Gate(), "two": Gate()}, client.branch(workspace(client))
    running = {name: pool.submit(branch.sh, gate.sleep, call_id=name) for name, gate in gates.items()}
    for gate in gates.values():
        gate.reached()
    assert not client.interrupt(branch, call_id="neither")
    shared_daemon.trajctl("interrupt", branch.id, "--call-id=one")
    assert running["one"].result().ending == "cancelled" and not running["two"].done()
    assert client.interrupt(branch, call_id="two") and running["two"].result().ending == "cancelled"
