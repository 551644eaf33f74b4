import re
import subprocess
import uuid

import pytest

from trajcache.errors import InvalidInput
from trajfs import entropy, trees
from trajfs.importing import import_path
from trajfs.state import Region


@pytest.fixture
def declared(store, tmp_path_factory):
    def declared(script, policies, kind="image"):
        folder = tmp_path_factory.mktemp("tree")
        subprocess.run(["sh", "-ec", f"umask 022; {script}"], cwd=folder, check=True)
        with store.batch() as batch:
            state = entropy.declare(
                batch, import_path(batch, folder, rootfs=kind == "image", plain_files=True), policies
            )
            batch.commit()
        return state

    return declared


def paths(store, state):
    return [path for path, _ in trees.walk(store, state.tree.root)][1:]


@pytest.mark.parametrize("pattern", [b"/etc/id", b"etc/id", b"./etc//id", b"/etc/i?"])
def test_the_name_ignores_a_regions_bytes_and_existence(declared, pattern):
    scripts = ["mkdir etc", "mkdir etc; echo 1 >etc/id", "mkdir etc; echo 22 >etc/id; chmod 400 etc/id"]
    assert len({declared(script, {pattern: "uuid"}).id.content for script in scripts}) == 1


def test_the_name_covers_the_declaration(declared):
    choices = [{}, {b"id": "uuid"}, {b"id": "remove"}, {b"id": "random:8"}, {b"other": "uuid"}]
    assert len({declared(":", policies).id.content for policies in choices}) == len(choices)
    assert declared(":", {b"id": "random:008"}).id.content == declared(":", {b"id": "random:8"}).id.content


def test_policies_give_what_their_readers_expect(declared):
    policies = {b"a/m1": "machine-id", b"m2": "machine-id", b"u": "uuid", b"r1": "random:70000"}
    state = declared(":", policies | {b"r2": "random:70000", b"gone": "remove"})
    files = entropy.seeded(state, b"seed")
    assert files.keys() == {b"a/m1", b"m2", b"u", b"r1", b"r2"}
    assert re.fullmatch(rb"[0-9a-f]{32}\n", files[b"m2"]) and files[b"a/m1"] == files[b"m2"]
    assert uuid.UUID(files[b"u"].decode().strip()).version == 4
    assert len(files[b"r1"]) == 70000 and files[b"r1"] != files[b"r2"]
    assert entropy.seeded(state, b"seed") == files
    assert not set(entropy.seeded(state, b"other").values()) & set(files.values())


def test_covered_files_leave_the_tree_and_keep_their_mode(store, declared):
    script = "mkdir -p keys/d.key cache/deep; touch cache/deep/f keys/a.key keys/b.pub; chmod 640 keys/a.key"
    state = declared(f"{script}; ln keys/a.key twin", {b"keys/*.key": "random:4", b"cache/": "remove"})
    assert paths(store, state) == [b"keys", b"keys/b.pub", b"keys/d.key", b"twin"]
    assert [(slot.path, slot.entry.mode) for slot in state.slots] == [(b"keys/a.key", 0o100640)]
    assert not state.tree.links


def test_paths_are_read_as_a_step_would(store, declared):
    state = declared("mkdir 'real[1]'; ln -s 'real[1]' link", {b"link/new/id": "uuid"}, "workspace")
    assert [slot.path for slot in state.slots] == [b"workspace/real[1]/new/id"]
    assert b"workspace/real[1]/new" in paths(store, state)
    assert [slot.path for slot in declared(":", {b"/tmp/id": "uuid"}, "workspace").slots] == [b"tmp/id"]


def test_declaring_again_keeps_earlier_regions(store, declared):
    with store.batch() as batch:
        state = entropy.declare(
            batch, declared("touch a.id b", {b"*.id": "uuid", b"b": "uuid"}), {b"b": "remove"}
        )
    assert [slot.path for slot in state.slots] == [b"a.id"] and len(state.regions) == 2


@pytest.mark.parametrize(
    ("pattern", "covered", "spared"),
    [
        (b"a/*", [b"a/x", b"a/.x", b"a/x/y"], [b"a", b"ab/x"]),
        (b"**/x.pid", [b"x.pid", b"a/b/x.pid"], [b"a", b"a/x.pids"]),
        (b"a/**/c", [b"a/c", b"a/b/b/c"], [b"c", b"a/b"]),
        (b"a/**", [b"a/b", b"a/b/\n\xff"], [b"a", b"b"]),
    ],
)
def test_globs(pattern, covered, spared):
    coverage = entropy.Coverage((Region(pattern, "remove"),))
    assert [path for path in covered + spared if coverage.policy(path, False)] == covered


@pytest.mark.parametrize(
    ("pattern", "policy", "why"),
    [
        (b"id", "random", "use machine-id"),
        (b"id", "random:0", "use machine-id"),
        (b"id", "random:99999999999", "use machine-id"),
        (b"", "uuid", "does not name a file"),
        (b"../..", "remove", "does not name a file"),
        (b"*/../x", "remove", "does not name a file"),
        (b".", "remove", "cannot cover all"),
        (b"d", "uuid", "is a directory"),
        (b"f/id", "uuid", "not a directory"),
    ],
)
def test_bad_declarations(declared, pattern, policy, why):
    with pytest.raises(InvalidInput, match=why):
        declared("mkdir d; touch f", {pattern: policy}, "workspace")


def test_an_image_declares_the_files_that_it_has(store, declared):
    script = "mkdir -p etc var/lib/dbus; touch etc/machine-id; ln -s /etc/machine-id var/lib/dbus/machine-id"
    assert entropy.image_defaults(store, declared(script, {})) == {b"/etc/machine-id": "machine-id"}
    assert entropy.image_defaults(store, declared(script, {}, "workspace")) == {}
    assert entropy.image_defaults(store, declared("touch var", {})) == {}
