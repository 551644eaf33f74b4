"""Whatever happens to the remote, a hit is right and the store stays sound."""

import base64
import json
import os
import shutil

import pytest

from tests.daemon.space.support import Rig
from tests.support import eventually
from trajcache.errors import Damaged, NotFound


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def cut_short(path):
    os.truncate(path, 10)


def flip_index(path):
    flip(path, 20)


def pushed(site, command):
    recipe = site.recipe(command, reuse="first")
    made = site.a.api.realize(recipe)
    site.a.fleet.push(recipe)
    return recipe, made


@pytest.mark.parametrize("harm", [flip, cut, os.unlink])
@pytest.mark.parametrize("part", ["names", "steps", "states", "packs"])
def test_damage_to_any_part_gives_the_right_result(site, part, harm):
    recipe, made = pushed(site, "cat unique unique > twice; od unique; seq 2000")
    for path in site.new_files(f"{part}/*/*"):
        harm(path)
    realized = site.b.api.realize(recipe)
    # Without the name, the step is still found by its key.
    assert realized.status == ("hit" if part == "names" else "executed")
    assert realized.content == made.content
    assert site.b.api.read_file(realized.state, "twice") == 2 * site.a.api.read_file(site.base, "unique")


@pytest.mark.parametrize("harm", [cut, cut_short, flip_index, os.unlink])
def test_a_pack_that_is_visibly_damaged_is_a_miss_and_push_mends_it(site, harm):
    recipe, made = pushed(site, "head -c 3000000 /dev/urandom > big")
    [pack] = site.new_files("packs/large/*")
    harm(pack)
    assert not site.b.api.lookup(recipe)
    with pytest.raises(Damaged, match="was refused"):
        site.b.fleet.pull(recipe)
    site.a.fleet.push(recipe, repair=harm is flip_index)
    assert site.b.fleet.pull(recipe).state == made.state
    assert site.b.api.read_file(made.state, "big") == site.a.api.read_file(made.state, "big")


def test_a_flipped_chunk_is_an_error_and_then_its_step_runs_again(site):
    b = site.b
    recipe, made = pushed(site, "head -c 3000000 /dev/urandom > big")
    flip(site.new_files("packs/large/*")[0])
    assert b.api.realize(recipe).status == "hit"
    with pytest.raises(Damaged, match="filesystem failed"):
        b.api.sh(made.state, "cksum big || true")
    eventually(lambda: not b.api.lookup(recipe), "the state is written off")
    again = b.api.realize(recipe)
    assert again.status == "executed"
    assert len(b.api.read_file(again.state, "big")) == 3_000_000
    assert b.api.space.fsck().is_clean

    with pytest.raises(Damaged, match="cannot be fetched"):
        site.c.fleet.pull(made.state)
    site.a.fleet.push(made.state, repair=True)
    site.c.fleet.pull(made.state)
    assert site.c.api.read_file(made.state, "big") == site.a.api.read_file(made.state, "big")
    assert site.c.api.space.fsck().is_clean


def test_a_damaged_directory_here_does_not_keep_a_loss_there_from_being_written_off(site, start_daemon):
    rig = Rig(start_daemon(env={"TRAJCACHE_REMOTE": f"file://{site.folder}"}))
    client, name = rig.client, b"a-rare-name"
    client.fleet.trust(site.a.key)
    recipe, made = pushed(site, "head -c 3000000 /dev/urandom > big")
    flip(site.new_files("packs/large/*")[0])
    assert client.realize(recipe).status == "hit"
    client.sh(client.empty(), "touch a-rare''-name", reuse="first")
    # The byte before a name says that it is one, so the directory can no longer be decoded.
    rig.corrupt(bytes([0xC4, len(name)]) + name)
    with pytest.raises(Damaged, match="cannot be fetched"):
        client.read_file(made.state, "big")
    eventually(lambda: not client.lookup(recipe), "the state is written off")


def test_an_envelope_counts_only_for_its_own_subject_and_signer(site):
    a, b, c = site.machines
    _, good = pushed(site, "echo good > x")
    wanted = site.new_files("steps/*/*") + site.new_files("names/*/*")
    recipe, _ = pushed(site, "echo other > x")
    others = [
        path for path in site.new_files("steps/*/*") + site.new_files("names/*/*") if path not in wanted
    ]
    for source, target in zip(wanted, others, strict=True):
        shutil.copy(source, target)
    assert not b.api.lookup(recipe)
    assert not b.api.lookup_step(site.base, tool="sh", args={"command": "echo other > x"}, reuse="first")
    assert "was signed for something else" in b.log.read_text()

    b.fleet.distrust(a.key)
    for path in wanted:
        shutil.copy(path, path.with_name(c.key))
    assert not b.api.lookup(good.name)
    assert "was not signed by that key" in b.log.read_text()


def test_a_changed_statement_is_refused(site):
    recipe, made = pushed(site, "echo good > x")
    evil = site.a.fleet.push(site.a.api.write_file(site.base, "x", "evil").state).state
    for path in site.new_files("steps/*/*") + site.new_files("names/*/*"):
        envelope = json.loads(path.read_bytes())
        forged = base64.b64decode(envelope["payload"]).replace(made.state.encode(), evil.encode())
        path.write_text(json.dumps(envelope | {"payload": base64.b64encode(forged).decode()}))
    with pytest.raises(Damaged, match="not signed by that key"):
        site.b.fleet.pull(recipe)
    assert site.b.api.read_file(site.b.api.realize(recipe).state, "x") == b"good\n"


def test_a_manifest_under_another_id_is_refused(site):
    one, other = (site.a.fleet.push(site.a.api.write_file(site.base, "x", text).state).state for text in "12")
    shutil.copy(*(site.folder / "states" / state.replace(".", "/") for state in (one, other)))
    with pytest.raises(NotFound):
        site.b.api.describe(other)
    site.a.fleet.push(other)
    assert site.b.api.read_file(other, "x") == b"2"
