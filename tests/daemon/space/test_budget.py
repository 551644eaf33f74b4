"""The daemon keeps to its budget by itself, and says so when it cannot."""

import os
import shutil
from contextlib import closing, suppress

import pytest

from tests.daemon.space.support import MB, filler, on_tmpfs
from tests.daemon.support import count
from tests.support import eventually
from trajcache.errors import LimitExceeded
from trajcached.base.disk import Disk
from trajfs.objects import Kind
from trajfs.store import MAP_BYTES, Store


def test_the_daemon_evicts_by_itself_and_its_file_stops_growing(start_rig):
    rig = start_rig("disk_budget_bytes = 6_000_000")
    base, states = rig.imported(), []
    for number in range(20):
        states.append(rig.build(base, filler(f"f{number}", 1)).state)
        eventually(lambda: rig.space.usage().used <= 6 * MB, "it is under its budget")
    assert {rig.fate(state) for state in states} == {"evicted", "kept"}
    assert rig.fate(states[-1]) == "kept"
    assert (rig.daemon.store / "data.mdb").stat().st_blocks * 512 < 9 * MB
    assert count(rig.client, "collected") and not count(rig.client, "full")
    assert rig.client.read_file(states[0], "f0").startswith(b"f0 1\n")


def test_the_default_budget_is_half_of_the_filesystem(rig):
    disk, usage = os.statvfs(rig.daemon.store), rig.space.usage()
    assert usage.budget == Disk(disk.f_blocks * disk.f_frsize, 0).budget(None)
    assert Disk(10**9, 0).budget(None) == 10**9 // 2
    assert usage.used < usage.limit <= usage.budget


@pytest.mark.parametrize("configured", [None, 1 << 50])
def test_no_budget_reaches_the_end_of_the_map(configured):
    assert MAP_BYTES // 2 < Disk(100 << 40, 0).budget(configured) < MAP_BYTES


def test_a_full_map_is_a_clear_error_and_deleting_makes_room(tmp_path, monkeypatch):
    def put(count):
        with store.batch() as batch:
            keys = [b"c" + batch.put(Kind.CHUNK, os.urandom(60_000)) for _ in range(count)]
            batch.commit()
        return keys

    monkeypatch.setattr("trajfs.store.MAP_BYTES", 4 << 20)
    with closing(Store(tmp_path / "store")) as store:
        first = put(40)
        with pytest.raises(LimitExceeded, match="that one store can hold; free some"):
            put(40)
        store.delete(first)
        put(1)
        assert store.has_all(put(40))


def test_with_only_protected_data_left_new_work_is_refused_until_some_is_removed(start_rig):
    rig = start_rig("disk_budget_bytes = 2_000_000")
    client, base = rig.client, rig.imported()
    hit = rig.space.pin(rig.build(base, "echo hit > a").state)
    big = rig.imported({"big": os.urandom(3 * MB)})
    eventually(lambda: rig.space.usage().refusal, "work is refused")
    for store_something in (
        rig.imported,
        lambda: client.write_file(base, "a", "b"),
        lambda: client.sh(base, ":"),
    ):
        with pytest.raises(LimitExceeded, match=r"only protected data is left .* raise disk_budget_bytes"):
            store_something()
    assert "New work is refused" in rig.daemon.trajctl("du").stderr
    assert rig.build(base, "echo hit > a").status == "hit"
    assert client.read_file(hit, "a") == b"hit\n"
    assert count(client, "full") == rig.daemon.log.read_text().count("only protected data") == 1

    rig.space.remove(big)
    assert client.sh(base, "echo > new").ok


def test_compact_returns_space_while_a_mount_is_read(start_rig):
    rig = start_rig()
    data = os.urandom(MB)
    kept, big = rig.imported({"data": data}), rig.imported({"big": os.urandom(8 * MB)})
    with rig.client.mount(kept) as mount:
        rig.space.remove(big)
        done = rig.space.compact()
        assert (mount / "data").read_bytes() == data
    assert done.before > 9 * MB and done.after < 2 * MB
    assert (rig.daemon.store / "data.mdb").stat().st_blocks * 512 < 2 * MB
    rig.assert_sound_and_tight()


@pytest.fixture
def small_disk():
    with on_tmpfs("64m") as rig:
        yield rig


def fill(rig, leaving):
    with (rig.daemon.store / "someone else's").open("ab", 0) as file, suppress(OSError):
        file.write(bytes(max(0, shutil.disk_usage(rig.daemon.store).free - leaving)))
    return True


def test_on_a_disk_that_others_have_filled_hits_reads_and_rm_go_on(small_disk):
    rig = small_disk
    base, big = rig.imported(), rig.imported({"big": os.urandom(20 * MB)})
    hit = rig.space.pin(rig.build(base, "echo hit > a").state)
    cached = rig.build(base, filler("b", 1)).state

    fill(rig, leaving=0)
    eventually(lambda: rig.space.usage().filesystem_free, "the reserve has been given up")
    assert rig.build(base, "echo hit > a").status == "hit"
    eventually(lambda: fill(rig, leaving=MB // 2) and rig.space.usage().refusal, "work is refused")
    with pytest.raises(LimitExceeded, match="disk is full"):
        rig.client.sh(base, "echo > new")
    assert rig.fate(cached) != "kept"
    assert rig.build(base, "echo hit > a").status == "hit"
    assert rig.client.read_file(hit, "a") == b"hit\n"
    assert rig.space.remove(big)[0].holders == ()
    assert rig.client.sh(base, filler("c", 2)).ok
    rig.assert_sound_and_tight()


@pytest.mark.parametrize("imported", [0, 20 * MB])
def test_a_cache_that_a_short_disk_could_keep_goes_before_a_full_one_refuses_work(small_disk, imported):
    rig = small_disk
    cached = rig.build(rig.imported({"big": os.urandom(imported)}), filler("b", 0.2)).state
    # The first collection gives up the reserve. The second finds less than the headroom, but enough to share.
    for _ in range(2):
        fill(rig, leaving=5 * MB)
        rig.space.gc()
    assert (rig.fate(cached), rig.space.usage().refusal) == ("kept", "")
    eventually(lambda: fill(rig, leaving=MB // 2) and rig.space.usage().refusal, "work is refused")
    assert rig.fate(cached) != "kept"


def test_the_end_of_a_hold_ends_the_refusal_that_it_caused(start_rig):
    rig = start_rig("disk_budget_bytes = 3_000_000")
    base = rig.imported()
    with rig.client.mount(rig.build(base, filler("a", 2)).state):
        rig.imported({"big": os.urandom(2 * MB)})
        eventually(lambda: rig.space.usage().refusal, "work is refused")
    eventually(lambda: not rig.space.usage().refusal, "work is accepted")
    assert rig.client.sh(base, "echo > new").ok


def test_eviction_begins_before_the_budget_is_reached(start_rig):
    rig = start_rig("disk_budget_bytes = 10_000_000")
    cached = rig.build(rig.imported(), filler("a", 8.6)).state
    eventually(lambda: rig.fate(cached) != "kept", "it is evicted")
    assert not count(rig.client, "full")
