"""`du` and `rm` of one target, which read the reverse indexes. TRAJCACHE_HOLDER_SEEDS tries more stores."""

import os
import random

import pytest

from tests.daemon.space.support import MB
from tests.support import eventually
from trajcache.records import Binding

SEEDS = int(os.environ.get("TRAJCACHE_HOLDER_SEEDS", 2))


def random_store(rig, chance):
    """Makes branches, forks, throwaways, tags and evictions, and returns every state."""
    client = rig.client
    states, branches = [rig.imported()], []
    for number in range(40):
        kind = chance.choice(["branch", "step", "step", "step", "fork", "end", "loose", "tag", "evict"])
        command = chance.choice([f"echo {number} > a", f"echo {number} > b", "true"])
        if kind == "branch" or not branches:
            branches += client.branch(chance.choice(states), chance.randint(1, 2))
        elif kind == "step":
            states.append(rig.build(chance.choice(branches), command).state)
        elif kind == "fork":
            parent = chance.choice(branches)
            branches += client.branch(parent.at(chance.randint(0, len(parent.log()))))
        elif kind == "end":
            branches.pop(chance.randrange(len(branches))).release()
        elif kind == "loose":
            states.append(rig.build(chance.choice(states), command).state)
        elif kind == "tag":
            client.tag(chance.choice("xy"), chance.choice(states))
        else:
            rig.space.gc(rebuildable=True)
    return set(states), branches


@pytest.mark.parametrize("seed", range(SEEDS))
def test_rm_of_every_state_breaks_no_branch_or_tag_and_leaves_only_what_is_held(start_rig, seed):
    rig = start_rig("retention_days = 0")
    client = rig.client
    states, branches = random_store(rig, random.Random(seed))
    kept = set(client.tags().values())
    for branch in branches:
        kept.update(client.lookup(branch.at(index)).state for index in range(len(branch.log()) + 1))
    assert all(rig.space.holders(state).holders for state in kept)

    rig.space.remove(*states)
    left = {state for state in states if rig.fate(state) != "deleted"}
    assert kept <= left < states
    rig.space.gc()
    assert left == {state for state in states if rig.fate(state) != "deleted"}
    for state in kept:
        assert len(client.read_file(state, "unique")) == 8
    rig.assert_sound_and_tight()


def test_a_throwaway_holds_its_states_once_it_has_a_record_or_a_fork(rig):
    client, base = rig.client, rig.imported()
    plain, recorded, forked = (rig.build(base, f"echo {number} > a") for number in range(3))
    client.records.add(recorded.branch, Binding({"model": "small"}))
    fork = client.branch(forked.branch)[0]
    rig.build(fork, "echo on > a")
    assert rig.space.holders(plain.state).holders == ()
    assert f"the head of branch {recorded.branch}" in rig.space.holders(recorded.state).holders
    assert rig.space.holders(forked.state).holders == (f"the history of branch {fork.id}",)


def test_a_state_is_held_by_one_that_is_rebuilt_from_it(rig):
    first = rig.build(rig.imported(), "echo 1 > a").state
    second = rig.build(first, "echo 2 > a").state
    branch = rig.client.branch(second)[0]
    branch.write_file("a", "3")
    rig.space.gc(rebuildable=True)
    assert rig.space.remove(first)[0].holders == (f"state {second[:12]}, which is rebuilt from it",)
    assert not any(each.holders for each in rig.space.remove(branch, first))
    assert (rig.fate(first), rig.fate(second)) == ("deleted", "deleted")


def test_du_and_rm_read_no_row_of_an_unrelated_state_or_branch(start_rig):
    rig = start_rig()
    base = rig.imported(tag="base")
    branch = rig.client.branch(base)[0]
    head = rig.build(branch, "echo > a").state
    rig.daemon.stop()
    with rig.ledger() as ledger, ledger.change() as change:
        # Whatever reads one of these fails.
        for table in ("states", "tags", "pins", "cohorts", "branches", "steps", "evidence", "executions"):
            for key in (b"\0" * 12, b"\xff" * 12):
                change.put(ledger.table(table, str), key, "unreadable")
    rig.daemon.start()
    assert rig.space.holders(base).holders == (
        "its import",
        "the tag base",
        f"the history of branch {branch.id}",
    )
    assert not any(each.holders for each in rig.space.remove(branch, "base", head))
    assert (rig.fate(base), rig.fate(head), bool(rig.client.lookup(branch.id))) == (
        "deleted",
        "deleted",
        False,
    )


def test_a_store_of_the_first_release_is_indexed_when_it_is_first_asked(start_rig):
    rig = start_rig("retention_days = 0")
    states, _ = random_store(rig, random.Random(7))
    held = {state for state in states if rig.space.holders(state).holders}
    rig.daemon.stop()
    with rig.ledger() as ledger, ledger.change() as change:
        change.delete(ledger.meta, b"referrers indexed")
        for table in (ledger.table("referrers", bool), ledger.table("forks", bool)):
            for key, _ in table.scan():
                change.delete(table, key)
    rig.daemon.start()
    assert {state for state in states if rig.space.holders(state).holders} == held != states


def test_what_rm_leaves_is_collected_soon_with_its_index_rows(start_rig):
    rig = start_rig()
    base = rig.imported({"big": os.urandom(MB)}, tag="base")
    branch = rig.client.branch(base)[0]
    head = rig.build(branch, "echo > a").state
    rig.space.remove(branch.fork()[0], branch, head, "base")
    assert rig.rows("objects")
    rig.daemon.skip(3600)
    eventually(lambda: not rig.rows("objects"), "the objects have gone")
    assert not rig.rows("referrers") and not rig.rows("forks")
