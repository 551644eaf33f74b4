"""Entropy regions, as a mount shows them and a snapshot leaves them out."""

import os

import msgspec
import pytest

from tests.fusefs.mounts.rig import BALLAST, SEED, sh
from trajcache.errors import LimitExceeded
from trajfs import entropy, store
from trajfs.mounts import PrivateFiles

REGIONS = {b"/etc/machine-id": "machine-id", b"/keys/*.key": "random:8", b"/cache": "remove"}


@pytest.fixture
def state(rig):
    return rig.state("mkdir etc keys; echo old | tee etc/machine-id etc/other keys/a.key", regions=REGIONS)


def stored(rig, text):
    with rig.store.env.begin(db=rig.store.objects) as txn:
        return any(text in value for _, value in txn.cursor())


def test_each_seed_has_its_own_bytes_and_the_same_state(rig, state):
    ids = set()
    for seed in (b"1", b"2", b"1"):
        snapshot = rig.step(state, "cat etc/machine-id", seed=seed)
        assert (snapshot.state, snapshot.private, snapshot.read_entropy) == (state, (), True)
        assert rig.output + "\n" == entropy.seeded(state, seed)[b"etc/machine-id"].decode()
        ids.add(rig.output)
    assert len(ids) == 2


def test_looking_is_not_reading(rig, state):
    snapshot = rig.step(state, "ls etc keys; stat -c %s keys/a.key; cat etc/other")
    assert rig.output.split() == ["etc:", "machine-id", "other", "keys:", "a.key", "8", "old"]
    assert not snapshot.read_entropy


def test_every_read_is_reported_once(rig, state):
    mount = rig.mount(state)
    for _ in range(2):
        sh(mount.path, "cat keys/a.key")
        assert rig.commit(mount).read_entropy
        assert not rig.commit(mount).read_entropy


@pytest.mark.parametrize(
    "script", ["mv etc/machine-id out", "ln etc/machine-id out", "mv etc d; cp d/m* out"]
)
def test_carrying_a_file_out_counts_as_reading_it(rig, state, script):
    snapshot = rig.step(state, script)
    assert snapshot.read_entropy
    assert rig.read(snapshot.state, b"out") == entropy.seeded(state, SEED)[b"etc/machine-id"]


def test_a_moved_directory_takes_its_region_files_along(rig, state):
    snapshot = rig.step(state, "mv keys old")
    assert snapshot.read_entropy and rig.entry(snapshot.state, b"old/a.key").blob.size == 8
    again = rig.step(snapshot.state, "mkdir keys", private=snapshot.private)
    rig.step(again.state, "ls keys", private=again.private)
    assert rig.output == ""
    assert rig.step(snapshot.state, "mkdir keys").private == ()


def test_writes_stay_private(rig, state):
    script = (
        "echo SECRET | tee etc/machine-id keys/b.key; rm keys/a.key; mkdir -p cache/d; echo SECRET >cache/d/f"
    )
    first = rig.step(state, script)
    assert first.state == state and not first.read_entropy
    private = msgspec.msgpack.decode(msgspec.msgpack.encode(first.private), type=PrivateFiles)
    second = rig.step(
        state, "ls keys; cat etc/machine-id; echo more >>cache/d/f; touch cache/g", private=private
    )
    assert rig.output.split() == ["b.key", "SECRET"]
    assert second.state == state and second.read_entropy
    third = rig.step(state, "cat cache/d/f; ls cache keys; rm -r cache", private=second.private)
    assert rig.output.split() == ["SECRET", "more", "cache:", "d", "g", "keys:", "b.key"]
    assert [file.path for file in third.private] == [b"etc/machine-id", b"keys/a.key", b"keys/b.key"]
    assert not stored(rig, b"SECRET")


def test_files_moved_into_a_region_leave_the_tree(rig, state):
    state = rig.run(state, "mkdir -p d/e; echo kept >d/e/f; ln d/e/f g")
    snapshot = rig.step(state, "mv d cache")
    assert b"cache" not in rig.paths(snapshot.state) and not snapshot.state.tree.links
    assert rig.entry(snapshot.state, b"g").links == 1
    rig.step(snapshot.state, "cat cache/e/f", private=snapshot.private)
    assert rig.output == "kept"


def test_regions_work_on_an_anchor(overlay):
    state = overlay.state(f"{BALLAST}; mkdir etc; echo 1 >etc/other", regions=REGIONS)
    overlay.anchor(state)
    for parent in (state, overlay.run(state, "rm etc/other; touch etc/new")):
        for seed in (b"1", b"2", b"3"):
            snapshot = overlay.step(parent, "cat etc/machine-id; ls etc | wc -l", seed=seed)
            assert snapshot.read_entropy and snapshot.state == parent and "anchor" in overlay.arrangement
            assert overlay.output == entropy.seeded(state, seed)[b"etc/machine-id"].decode() + "2"


def test_large_writes_never_reach_the_store(rig, state, monkeypatch):
    monkeypatch.setattr(store, "_SPILL_BYTES", 1000)
    mount, data = rig.mount(state), b"SECRET" * 100_000
    (mount.path / "cache").write_bytes(data)
    assert rig.commit(mount).private[0].data == data
    os.truncate(mount.path / "cache", 33 << 20)
    with pytest.raises(LimitExceeded, match="32 MiB"):
        rig.commit(mount, quiet=True)
    dropped = rig.commit(mount, quiet=True, keeps_private=False)
    assert dropped.state == state and dropped.private
    assert not stored(rig, b"SECRET")


def test_a_file_can_have_names_inside_and_outside_a_region(rig, state):
    pairs = "for n in 1 2 3; do echo $n >a$n; ln a$n cache/a$n; echo $n >cache/z$n; ln cache/z$n z$n; done"
    snapshot = rig.step(state, f"echo 0 >first; mkdir cache; ln first cache/first; {pairs}")
    assert rig.read(snapshot.state, b"z2") == b"2\n" and not snapshot.state.tree.links
    assert {file.path: file.data for file in snapshot.private}[b"cache/first"] == b"0\n"


def test_reading_a_file_that_an_earlier_step_opened_for_writing_is_noticed(rig, state):
    mount = rig.mount(state)
    for script in (": >>etc/machine-id", "cat etc/machine-id"):
        sh(mount.path, script)
        snapshot = rig.commit(mount)
    assert snapshot.read_entropy and not snapshot.private


def test_a_file_moved_into_a_region_shows_what_was_written_through_its_other_name(rig, state):
    state = rig.run(state, "mkdir d; echo 1 >d/f; ln d/f g")
    assert rig.step(state, "echo 2 >>g; mv d cache").private[1].data == b"1\n2\n"
