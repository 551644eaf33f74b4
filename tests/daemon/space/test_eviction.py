"""What goes when room is short, and what comes back."""

import os
import time

import pytest

from tests.daemon.space.support import MB, filler
from tests.daemon.support import ROLL, count, thrice
from tests.daemons import next_second
from tests.support import eventually, require_root
from trajcache.errors import Damaged, NotFound


def recipe(*commands, **settings):
    return {"steps": [{"tool": "sh", "args": {"command": each}} for each in commands], **settings}


@pytest.mark.parametrize("driver", ["overlay", "fuse"])
def test_an_evicted_state_keeps_its_name_and_returns_with_its_times(start_rig, driver):
    if driver == "overlay":
        require_root()
    rig = start_rig(driver=driver)
    base, client = rig.imported(), rig.client
    first = rig.build(base, filler("a", 1)).state
    second = rig.build(first, filler("b", 1)).state
    listing, contents = client.ls(second), client.read_file(second, "a")

    done = rig.space.gc(rebuildable=True)
    assert (done.evicted_states, done.deleted_states) == (2, 0)
    assert done.used_before - done.used_after > 1.9 * MB
    assert client.ls(second) == listing
    assert client.describe(second.content).state == second
    rig.assert_sound_and_tight()

    rig.daemon.restart()
    next_second()
    assert client.read_file(second, "a") == contents
    assert (rig.fate(first), rig.fate(second), count(client, "rebuild")) == ("kept", "kept", 2)
    with client.mount(second) as mount:
        assert (mount / "b").stat().st_mtime_ns == client.stat(second, "b").mtime_ns
    assert client.ls(second) == listing

    rig.space.gc(rebuildable=True)
    again = [rig.build(base, filler("a", 1)) for _ in range(2)]
    assert [(each.status, each.state) for each in again] == [("executed", first), ("hit", first)]
    rig.assert_sound_and_tight()


def test_only_declared_offline_steps_without_secrets_are_evicted_from_a_history(rig):
    client, base = rig.client, rig.imported({"roll": ROLL["roll"].encode()})
    confirmed = thrice(lambda: client.sh(base, "echo confirmed > a", reuse="confirmed"))[-1].state
    branch = client.branch(confirmed)[0]
    with client.mount(base) as mount:
        (mount / "a").write_text("theirs")
        commit = mount.commit().state
    must_stay = [
        base,
        commit,
        confirmed,
        branch.sh("echo once > a").state,
        branch.sh("echo first > a", reuse="first").state,
        branch.write_file("a", "put").state,
        branch.call("build", {"command": "echo secret > a"}, secrets={"KEY": "value"}).state,
        branch.call("build", {"command": "echo online > a"}, network=True).state,
    ]
    rebuildable = rig.build(branch, "echo built > a").state
    must_stay.append(rig.build(branch, "sh roll > a").state)
    client.call(rebuildable, "build", {"command": "sh roll > a"}, reuse="never")
    rig.client.quarantine(lift=["build"])
    must_stay.append(rig.build(branch, "echo head > a").state)

    rig.space.gc(0)
    assert [rig.fate(state) for state in must_stay] == ["kept"] * len(must_stay)
    assert rig.fate(rebuildable) == "evicted"
    assert len(branch.log()) == len(must_stay) - 2
    assert client.branch(branch.at(6))[0].sh("cat a").stdout == b"built\n"
    rig.assert_sound_and_tight()


def test_a_confirmed_step_stays_whole_in_a_history_and_so_does_what_would_be_rebuilt_through_it(rig):
    client, base = rig.client, rig.imported()
    rebuilds = count(client, "rebuild")
    listed, loose = (
        thrice(lambda name=name: client.sh(base, f"find . > {name}", reuse="confirmed"))[-1].state
        for name in "ab"
    )
    branch = client.branch(base, reuse="confirmed")[0]
    assert branch.sh("find . > a").state == listed
    branch.write_file("a", "head")
    built = rig.build(loose, "echo built > c").state
    client.branch(built)[0].write_file("c", "head")

    rig.space.gc(rebuildable=True)
    assert [rig.fate(each) for each in (listed, built, loose)] == ["kept", "kept", "evicted"]
    rig.space.gc(0)
    assert b"./unique" in client.read_file(branch.at(1), "a")
    assert count(client, "rebuild") == rebuilds


def test_a_step_is_not_evicted_once_its_environment_has_changed(start_rig):
    rig = start_rig()
    branch = rig.client.branch(rig.imported())[0]
    state = rig.build(branch, "echo 1 > a").state
    rig.build(branch, "echo 2 > a")
    with (rig.daemon.folder / "config.toml").open("a") as config:
        config.write('label = "another"\n')
    rig.daemon.restart()
    rig.space.gc(0)
    assert rig.fate(state) == "kept"


def test_a_state_is_not_evicted_if_its_evicted_parent_cannot_come_back(start_rig):
    rig = start_rig()
    client, branch = rig.client, rig.client.branch(rig.imported())[0]
    parent = rig.build(branch, "echo 1 > a").state
    thrice(lambda: client.sh(parent, "echo 2 > a"))
    child = branch.sh("echo 2 > a").state
    branch.write_file("a", "3")
    rig.space.pin(child)
    rig.space.gc(0)
    rig.space.unpin(child)
    assert (rig.fate(parent), rig.fate(child)) == ("evicted", "kept")
    (rig.daemon.folder / "tools.json").write_text('{"tools": {}}')
    rig.daemon.restart()
    rig.space.gc(0)
    assert client.read_file(child, "a") == b"2\n"


def test_pins_tags_mounts_and_heads_stay_and_a_throwaway_holds_nothing(rig):
    client, base = rig.client, rig.imported()
    pinned, tagged, mounted, head, loose = (rig.build(base, f"echo {n} > a").state for n in range(5))
    rig.space.gc(rebuildable=True)
    assert rig.space.pin(pinned) == pinned
    client.tag("kept", tagged)
    branch = client.branch(base)[0]
    rig.build(branch, "echo 3 > a")
    with client.mount(mounted) as mount:
        rig.daemon.trajctl("gc", "--to", "0")
        assert [rig.fate(each) for each in (pinned, tagged, mounted, head, loose)] == ["kept"] * 4 + [
            "deleted"
        ]
        assert (mount / "a").read_text() == "2\n"
        assert rig.space.holders(mounted).holders == (f"the mount {mount}",)
    assert rig.space.pins() == [pinned]
    rig.space.unpin(pinned)
    with pytest.raises(NotFound, match="not pinned"):
        rig.space.unpin(pinned)
    client.untag("kept")
    assert rig.space.gc(0).deleted_states == 3
    rig.assert_sound_and_tight()


def test_the_cheapest_per_byte_goes_first_and_takes_its_sharers_along(rig):
    base = rig.imported()
    dear = rig.build(base, f"{filler('a', 2)}; sleep 3").state
    cheap = rig.build(base, filler("b", 2)).state
    # By its own few bytes this one would be worth the most, but keeping it would keep all of its parent's.
    sharer = rig.build(cheap, "echo > c").state
    small = rig.build(base, "echo > d").state
    goal = rig.space.usage().used - MB
    assert rig.space.gc(goal).used_after <= goal
    assert [rig.fate(each) for each in (dear, cheap, sharer, small)] == ["kept", "evicted", "evicted", "kept"]


def test_of_two_alike_the_one_that_was_used_longer_ago_goes(rig):
    base = rig.imported()
    states = {name: rig.build(base, filler(name, 1)).state for name in "ab"}
    rig.space.gc()
    rig.daemon.stop()
    with rig.ledger() as ledger, ledger.change() as change:
        for state in states.values():
            change.put(ledger.table("last used", int), state.raw, time.time_ns() - 10**17)
    rig.daemon.start()
    assert rig.build(base, filler("a", 1)).status == "hit"
    rig.space.gc(rig.space.usage().used - MB // 2)
    assert [rig.fate(state) for state in states.values()] == ["kept", "evicted"]


def test_a_state_from_a_remote_loses_only_chunks_that_it_can_fetch_again(start_rig, tmp_path):
    theirs, ours = (start_rig(env={"TRAJCACHE_REMOTE": f"file://{tmp_path}"}) for _ in range(2))
    state = theirs.imported({"big": (data := os.urandom(2 * MB))})
    theirs.client.fleet.push(state)
    ours.client.fleet.trust(theirs.client.fleet.key())
    ours.client.fleet.pull(state)
    branch = ours.client.branch(state)[0]
    head = branch.sh("rm big; echo ours > a").state
    done = ours.space.gc(0)
    assert done.used_before - done.used_after > 1.9 * MB
    assert ours.fate(state) == "kept" and ours.space.fsck().problems == ()
    assert (ours.client.read_file(state, "big"), ours.client.read_file(head, "a")) == (data, b"ours\n")


def test_a_cached_result_becomes_a_miss_and_leaves_no_row(rig):
    client, base = rig.client, rig.imported()
    steps = recipe("seq 5000; echo 1 > a", "echo 2 > a", reuse="first")
    name = client.realize(steps, base=base).name
    client.sh(base, "seq 9000")
    client.branch(base, 3, lifetime=0.01)
    assert client.lookup_many([name]) != [None]
    rig.space.gc(0)
    assert client.lookup_many([name]) == [None]
    assert not client.lookup(steps, base=base)

    def leftovers():
        rig.space.gc(0)
        tables = ("evidence", "executions", "actions", "names", "adoption", "steps", "tried", "branches")
        return [table for table in tables if rig.rows(table)]

    eventually(lambda: not leftovers(), "the receipts' grace has ended")
    assert list(rig.rows("states")) == [base.raw]
    assert list(rig.rows("contents")) == [base.content.raw]
    rig.assert_sound_and_tight()
    assert client.realize(steps, base=base).executed_steps == 2


def test_a_name_needs_only_its_last_state(rig):
    client, base = rig.client, rig.imported()
    steps = recipe(filler("a", 1), "rm a; echo > b", reuse="first")
    state = client.realize(steps, base=base, tag="result").state
    assert rig.space.gc(0).deleted_states == 1
    again = client.realize(steps, base=base)
    assert (again.status, again.state) == ("hit", state)


def test_a_content_name_passes_to_the_oldest_state_that_stays(rig):
    base = rig.imported()
    states = [rig.client.sh(base, f"touch -d @{time} a").state for time in (1, 2, 3)]
    assert len({state.content for state in states}) == 1 < len(set(states))
    for state in states[1:]:
        rig.space.pin(state)
    rig.space.gc(0)
    assert rig.client.describe(states[0].content).state == states[1]


def test_a_divergence_outlives_the_results_that_showed_it(rig):
    client, base = rig.client, rig.imported({"roll": ROLL["roll"].encode()})
    for _ in range(2):
        client.sh(base, "sh roll > a")
    assert rig.space.gc(0).deleted_states == 2
    assert "have differed" in client.sh(base, "sh roll > a").reason
    rig.space.remove(base)
    rig.space.gc(0)
    assert not rig.rows("evidence")


def test_a_rebuild_that_differs_says_so(rig):
    base = rig.imported({"roll": ROLL["roll"].encode()})
    state = rig.build(base, "sh roll > a").state
    rig.space.gc(rebuildable=True)
    with pytest.raises(Damaged, match="cannot be rebuilt"):
        rig.client.read_file(state, "a")
    assert rig.fate(state) == "evicted"
    rig.assert_sound_and_tight()


def test_anchors_count_and_go_before_states(start_rig):
    require_root()
    rig = start_rig(driver="overlay")
    base = rig.imported({str(number): os.urandom(100) for number in range(400)})
    cached = rig.client.sh(base, "echo > a").state

    def anchor_bytes():
        rig.client.sh(base, "true", reuse="never")
        return rig.space.usage().anchors

    eventually(
        lambda: anchor_bytes() and list(rig.daemon.store.glob("layers/anchors/*[!t]")), "it is anchored"
    )
    usage = rig.space.usage()
    assert usage.used == usage.objects + usage.ledger + usage.anchors + usage.caches
    rig.space.gc(usage.used - 100_000)
    assert (rig.space.usage().anchors, rig.fate(cached)) == (0, "kept")
