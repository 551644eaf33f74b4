"""Rewritten directories are stored as differences, and nothing but the disk can tell."""

import random
import stat

import pytest

from trajcache.errors import Damaged
from trajfs import trees
from trajfs.objects import Entry, Kind, Listing
from trajfs.store import Fork, is_sound


def changed(store, listing, names, rng):
    edits = {name: Entry(stat.S_IFLNK | 0o777, target=rng.randbytes(40)) for name in names}
    with store.batch() as batch:
        listing = trees.update(batch, listing, edits)
        batch.commit()
    return listing


def node_keys(store, listing):
    if not listing.names:
        return set()
    node = store.node(listing.node)
    inner = [node_keys(store, part) for part in node.parts] if isinstance(node, Fork) else []
    return {Kind.TREE.letter + listing.node}.union(*inner)


def stored(store):
    with store.env.begin(db=store.objects) as txn:
        return {key: len(data) for key, data in txn.cursor()}


def sweep(store, needed):
    with store.sweeping() as delete_unclaimed:
        return delete_unclaimed([key] for key in stored(store) if key not in needed)


def test_one_changed_name_costs_little_however_long_the_history(store):
    rng = random.Random(0)
    listing = changed(store, Listing(), [b"%d" % number for number in range(400)], rng)
    for _ in range(30):
        before = sum(stored(store).values())
        listing = changed(store, listing, [b"7"], rng)
        assert sum(stored(store).values()) - before < 400


@pytest.mark.parametrize("seed", range(3))
def test_sweeps_keep_what_patches_need_and_free_it_with_them(store, seed):
    rng = random.Random(seed)
    names = [b"%d" % number for number in range(rng.choice([20, 200]))]
    kept = [changed(store, Listing(), names, rng)]
    for _ in range(12):
        kept += [changed(store, rng.choice(kept), rng.sample(names, rng.choice([1, 9])), rng) for _ in "ab"]
        kept = rng.sample(kept, min(2, len(kept)))
        needed = set().union(*(node_keys(store, listing) for listing in kept))
        before = len(stored(store))
        assert sweep(store, needed) == before - len(stored(store))
        assert all(is_sound(key, store.peek(key)) for key in needed)
        assert len(stored(store)) <= 2 * len(needed)
    sweep(store, ())
    assert not stored(store)
    assert store.table_bytes()["patch bases"] == 0


@pytest.mark.parametrize("damage", [b"", b"other bytes", None])
def test_a_damaged_base_is_noticed_and_never_built_on(store, damage):
    rng = random.Random(0)
    base = changed(store, Listing(), [b"%d" % number for number in range(20)], rng)
    patched = changed(store, base, [b"1"], rng)
    store.node(base.node)  # still cached when the damage is done
    with store.writing() as txn:
        txn.delete(key := Kind.TREE.letter + base.node, db=store.objects)
        if damage is not None:
            txn.put(key, damage, db=store.objects)
    with pytest.raises(Damaged):
        store.get(Kind.TREE, patched.node)
    later = Kind.TREE.letter + changed(store, base, [b"2"], rng).node
    assert stored(store)[later] == len(store.peek_sound(later))
