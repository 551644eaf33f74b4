"""Damage is found, named, made a miss, and healed."""

import json
import os
import random
from contextlib import closing

import msgspec
import pytest

from tests.daemon.space.support import filler
from tests.daemon.support import ROLL, workspace
from trajcache.errors import Damaged, InvalidInput, NotFound
from trajcached.base.stop import Stop
from trajcached.space.pace import Pace
from trajcached.space.soundness import Soundness
from trajfs import blobs, patches, reach, trees
from trajfs.objects import Entry, Listing
from trajfs.reach import Ref
from trajfs.store import Store


def named(checked, kind):
    return {problem.id for problem in checked.problems if problem.kind == kind}


def test_a_damaged_chunk_is_named_and_a_new_import_heals_it(start_rig, tmp_path):
    rig = start_rig()
    client, trajctl = rig.client, rig.daemon.trajctl
    (tmp_path / "data").write_bytes(data := os.urandom(200_000))
    (tmp_path / "other").write_text("other")
    base = client.import_path(tmp_path, tag="base")
    steps = {"steps": [{"tool": "sh", "args": {"command": "echo > a"}}], "reuse": "first"}
    child = client.realize(steps, base=base, tag="child")
    apart = client.sh(base, "rm data").state
    assert trajctl("fsck").stdout == ""
    assert client.lookup_many([child.name]) == [child.state]

    rig.corrupt(data[70_000:70_032])
    found = trajctl("fsck", check=False)
    rows = [line.split("\t") for line in found.stdout.splitlines()]
    assert found.returncode == 1
    assert {row[2] for row in rows if row[:2] == ["damaged", "state"]} == {base, child.state}
    assert len(rows) == 3 and all("does not match its digest" in row[3] for row in rows)
    assert rig.fate(base) == "kept"

    assert json.loads(trajctl("fsck", "--repair", "--json").stdout)["clean"]
    assert client.lookup_many([child.name]) == [None]
    with pytest.raises(Damaged, match="lost its files"):
        client.sh(base, "true")
    assert client.read_file(apart, "other") == b"other"
    rig.space.gc()
    after = rig.space.fsck()
    assert after.is_clean and named(after, "state") == {base, child.state}

    assert client.import_path(tmp_path) == base
    assert client.read_file("base", "data") == data
    assert rig.space.fsck(repair=True).problems == ()
    assert client.lookup_many([child.name]) == [child.state]
    rig.assert_sound_and_tight()


def test_a_damaged_result_is_rebuilt_or_run_again(rig):
    client, base = rig.client, rig.imported()
    built = rig.build(base, filler("a", 0.1)).state
    once = client.sh(base, filler("b", 0.1), reuse="first").state
    rig.corrupt(b"a 777\na 778\n")
    rig.corrupt(b"b 777\nb 778\n")
    assert named(rig.space.fsck(repair=True), "state") == {built, once}
    assert b"a 777\n" in client.read_file(built, "a")
    with pytest.raises(Damaged):
        client.read_file(once, "b")
    again = client.sh(base, filler("b", 0.1), reuse="first")
    assert (again.status, again.state) == ("executed", once)
    rig.assert_sound_and_tight()


def test_a_state_with_a_damaged_directory_is_forgotten_until_it_is_made_again(rig, tmp_path):
    (tmp_path / "a-rare-name").write_text("a")
    base = rig.client.import_path(tmp_path, tag="base")
    rig.space.pin(base)
    rig.corrupt(b"a-rare-name")
    assert named(rig.space.fsck(repair=True), "state") == {base}
    with pytest.raises(NotFound):
        rig.client.ls("base")
    rig.space.gc()
    assert rig.space.fsck().is_clean
    assert rig.space.unpin(base) == rig.client.import_path(tmp_path)
    assert rig.client.read_file("base", "a-rare-name") == b"a"
    rig.assert_sound_and_tight()


def test_a_step_whose_output_is_damaged_runs_again(rig):
    branch = rig.client.branch(base := rig.imported())[0]
    result = rig.build(branch, "seq 3000")
    rig.corrupt(b"\n1500\n1501\n")
    assert named(found := rig.space.fsck(), "output") == {result.execution_id} and not found.is_clean
    assert rig.space.fsck(repair=True).is_clean and rig.space.fsck().is_clean
    again = rig.build(base, "seq 3000")
    assert (again.status, again.stdout) == ("executed", result.stdout)
    assert rig.space.fsck().problems == ()
    assert rig.client.output(result.execution_id)[0] == result.stdout


def test_missing_objects_and_bad_rows_are_found_and_repaired(start_rig):
    rig = start_rig()
    base, other = rig.imported(), rig.imported({"a": b"to be lost"})
    result, misnamed = rig.build(base, "echo 1 > a"), rig.build(base, "echo 2 > a").state
    rig.client.realize({"steps": [{"tool": "build", "args": {"command": "echo 3 > a"}}]}, base=base)
    rig.daemon.stop()
    with closing(Store(rig.daemon.store)) as store:
        with store.batch() as batch:
            store.delete([b"c" + blobs.write(batch, b"to be lost").digest])
        states, names = (store.table(name) for name in ("states", "names"))
        with store.writing() as txn:
            txn.put(misnamed.raw, txn.get(result.state.raw, db=states), db=states)
            txn.put(name := next(txn.cursor(names).iternext(values=False)), b"\xc1", db=names)
    rig.daemon.start()
    found = rig.space.fsck()
    assert (named(found, "state"), named(found, "record")) == ({other, misnamed}, {f"names {name.hex()}"})
    assert rig.space.fsck(repair=True).is_clean and rig.space.fsck().is_clean
    assert rig.build(base, "echo 2 > a").status == "executed"
    rig.space.remove(other)
    rig.assert_sound_and_tight()


def test_every_fault_in_a_tree_is_found_unless_a_remote_has_the_object(store):
    chance = random.Random(3)
    with store.batch() as batch:
        files = {
            b"%d" % n: Entry(0o100644, blob=blobs.write(batch, chance.randbytes(n * 3000))) for n in range(40)
        }
        inner = trees.update(batch, Listing(), files)
        listing = trees.update(batch, Listing(), {b"inner": Entry(0o40755, listing=inner)})
        batch.commit()

    def fault(listing, contents=True):
        soundness = Soundness(store, set(), Pace(Stop()), contents=contents)
        answers = {soundness.fault([Ref(b"t" + listing.node, listing=listing)]) for _ in range(2)}
        [answer] = answers
        return answer

    assert fault(listing) == fault(listing, contents=False) == ""
    assert "not what its listing says" in fault(msgspec.structs.replace(listing, size=1), contents=False)
    keys = [ref.key for ref, _ in reach.walk(store.peek, [Ref(b"t" + listing.node, listing=listing)], bool)]
    for key in [*chance.sample(keys, 20), *(key for key in keys if key[:1] == b"i")][:25]:
        data, store.is_remote = store.peek(key), lambda _: False
        store.delete([key])
        assert f"{key[1:].hex()} is missing" in fault(listing)
        store.is_remote = key.__eq__
        assert fault(listing) == ""
        with store.writing() as txn:
            txn.put(key, data, db=store.objects)


def test_inspect_shows_every_kind_and_no_seed(rig):
    space, base = rig.space, rig.imported({"a": os.urandom(100_000)})
    branch = rig.client.branch(base)[0]
    result = rig.build(branch, "ln a b")
    record = space.inspect("state", branch)
    root = space.inspect("tree", record["state"]["tree"]["root"]["listing"]["node"])
    blob = space.inspect("tree", root["entries"]["workspace"]["listing"]["node"])["entries"]["a"]["blob"]
    chunks = [
        space.read_object("chunk", each).ljust(65536, b"\0")
        for each in space.inspect("index", blob["digest"])
    ]
    assert b"".join(chunks)[: blob["size"]] == rig.client.read_file(base, "a")
    assert space.inspect("links", record["state"]["tree"]["links"]) == [["workspace/a", "workspace/b"]]
    evidence = space.inspect("evidence", record["step_key"])
    assert space.inspect("execution", evidence["variants"][0]["execution_id"])["state"] == result.state
    assert space.inspect("action", evidence["action_digest"])["args"] == {"command": "ln a b"}
    assert "seed" not in json.dumps(space.inspect("branch", branch))
    for kind, key, error in [
        ("meta", "secret key", InvalidInput),
        ("tree", "xyz", InvalidInput),
        ("tree", "0" * 64, NotFound),
        ("evidence", "0" * 64, NotFound),
        ("execution", "x" * 600, NotFound),
    ]:
        with pytest.raises(error):
            space.inspect(kind, key)


def test_a_repair_keeps_a_sound_patch_whose_base_is_damaged(start_rig):
    rig = start_rig()
    dropped = f"dropped-{os.urandom(16).hex()}"
    base = rig.imported({name: name.encode() for name in (dropped, *"abcdefgh")})
    child = rig.space.pin(rig.client.sh(base, f"rm {dropped}").state)
    assert any(patches.base_of(*row) for row in rig.rows("objects").items())
    stored = next(
        data for key, data in rig.rows("objects").items() if key[:1] == b"t" and dropped.encode() in data
    )
    rig.corrupt(stored[stored.index(dropped.encode()) + 20 :][:40])
    assert named(rig.space.fsck(repair=True), "state") == {base}
    assert rig.client.read_file(child, "a") == b"a"
    assert rig.space.fsck().is_clean


def test_a_divergence_is_recorded_although_the_earlier_output_is_damaged(start_rig):
    rig = start_rig()
    base, command = workspace(rig.client, ROLL), "./roll; ./roll; seq 1000"
    rig.corrupt(rig.client.sh(base, command).stdout[:40])
    assert "have differed (stdout differed)" in rig.client.sh(base, command).reason


def test_a_repair_passes_a_content_name_to_the_oldest_state_that_is_left(start_rig):
    rig = start_rig()
    base = rig.imported()
    made = (rig.client.sh(base, f"touch -d @{second} a").state for second in range(1, 100))
    gone, oldest = next(made), next(made)
    # One that is younger, but comes first in the table.
    while (younger := next(made)) > oldest:
        rig.space.remove(oldest)
        oldest = younger
    rig.daemon.stop()
    with rig.ledger() as ledger, ledger.change() as change:
        change.delete(ledger.table("states", str), gone.raw)
    rig.daemon.start()
    assert named(rig.space.fsck(repair=True), "record") == {f"contents {gone.content}"}
    assert rig.client.describe(gone.content).state == oldest
