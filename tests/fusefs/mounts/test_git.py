"""Git answers alike in every mount of a state, and as it does in a plain folder."""

import random

import pytest

from tests.fusefs.mounts.rig import BALLAST, sh
from tests.fusefs.mounts.test_model import SEEDS
from tests.support import eventually
from trajfs.mounts import git_index

OLD = "touch -d @1500000000"
FILES = f"mkdir d; echo a >a; echo b >d/b; echo c >c; ln c c2; ln -s a l; {OLD} -h a d/b c l"
REPOSITORY = f"git init -q --template= $OPTIONS; {FILES}; git add .; git commit -qm first"
PATCH = r"printf -- '--- a/a\n+++ b/a\n@@ -1 +1 @@\n-a\n+patched\n'"
# Each work tree, and how it is made.
WORK_TREES = {
    "plain": f"mkdir plain; cd plain; {REPOSITORY}",
    "v4": f"mkdir v4; cd v4; {REPOSITORY}; git update-index --index-version 4",
    "sha256": f"mkdir sha256; cd sha256; OPTIONS=--object-format=sha256; {REPOSITORY}",
    "top/sub": "mkdir top; cd top; git init -q --template=; git -c protocol.file.allow=always submodule -q add "
    f"../plain sub; cd sub; {OLD} a; git status -s",
}
ASK = "git diff-files --name-only; echo; git diff-index --name-only HEAD; echo; git ls-files -m"
STEPS = [
    "git status -s",
    "git add -A",
    "git commit -qam next || :",
    "git stash -q; git stash pop -q 2>/dev/null || :",
    "git stash create | wc -c",
    f"{PATCH} | git apply --index 2>&1 || :",
    f"{PATCH} | git apply --3way 2>&1 || git reset -q --hard",
    "git reset -q --hard",
    "git mv d e 2>/dev/null || git mv e d",
    "echo more >>c",
    "echo new >>n",
    f"cp a t; {OLD} t; mv t a",
    "cd ..; mv plain x; mv x plain",
]


@pytest.fixture(scope="module")
def rigs(make_shared_rig):
    """Three ways to mount one state, whose set-up has run git."""
    fuse, cold, anchored = map(make_shared_rig, ("fuse", "overlay", "overlay"))
    cold.mounter.anchors.most_bytes = 0
    state = fuse.run(fuse.state(BALLAST), *WORK_TREES.values())
    anchored.anchor(state)
    return {"fuse": fuse, "cold": cold, "anchored": anchored}, state


@pytest.mark.parametrize("way", ["fuse", "cold", "anchored"])
@pytest.mark.parametrize("work_tree", WORK_TREES)
def test_a_patch_applies_to_the_index(rigs, way, work_tree):
    rig, state = rigs[0][way], rigs[1]
    script = f"cd {work_tree}; git diff-files --quiet a; {PATCH} | git apply --index; git fsck --no-progress"
    patched = rig.run(state, script)
    assert ("anchor" in rig.arrangement) == (way == "anchored")
    for other in rigs[0].values():
        other.run(patched, f"cd {work_tree}; git diff-files --quiet a c; git diff --cached --name-only")
        assert other.output == "a"


def test_an_index_is_stored_alike_from_every_mount(rigs):
    ways, state = rigs
    script = "for each in plain v4 top/sub; do (cd $each; git rm -q --cached d/b); done"
    assert len({rig.run(state, script).id.content for rig in ways.values()}) == 1


@pytest.mark.parametrize("way", ["fuse", "cold", "anchored"])
def test_an_edit_that_keeps_size_and_mtime_is_seen(rigs, way):
    ways, state = rigs
    edited = ways[way].run(state, f"cd plain; echo z >a; {OLD} a; git status -s")
    assert ways[way].output == "M a"
    for rig in ways.values():
        rig.run(edited, "cd plain; git status -s")
        assert rig.output == "M a"


def test_a_tracked_file_is_not_served_from_a_copy_of_this_second(rigs):
    ways, state = rigs
    rig = ways["anchored"]
    parent = rig.mount(state)
    sh(parent.path, "cd plain; echo y >a; echo n >untracked; git add a")
    head = rig.commit(parent, quiet=True).state
    fork = rig.mount(head)
    assert "copy" in fork.arrangement and sh(fork.path, "cd plain; git diff-files") == ""
    assert (fork.path / "plain/a").stat().st_ctime_ns == rig.entry(head, b"plain/a").ctime_ns


def test_a_small_repository_comes_to_be_served_without_fuse(rigs):
    ways, state = rigs
    rig = ways["anchored"]
    task = rig.run(state, "mkdir small; cd small; git init -q --template=; touch {1..100}; git add .")
    mounts = [rig.mount(task)]

    def step():
        if mounts[-1].outdated:
            mounts.append(rig.mount(mounts[-1].settled))
        requests = rig.requests(
            mounts[-1], "cd small; cat * >/dev/null; echo x >>log; git diff-files --quiet"
        )
        rig.commit(mounts[-1], quiet=True)
        return requests < 20

    eventually(step, "its files are in plain layers")
    assert 1 < len(mounts) <= 3


def test_a_new_ctime_in_a_work_tree_is_a_change(rigs):
    ways, state = rigs
    for rig in ways.values():
        assert rig.run(state, "chmod 644 ballast/1") == state
        touched = rig.run(state, "chmod 644 plain/a")
        for other in ways.values():
            other.run(touched, "cd plain; git diff-files --name-only")
            assert other.output == "a"


def test_a_split_index_keeps_its_files_on_fuse(rigs):
    ways, state = rigs
    split = ways["fuse"].run(state, "cd plain; git update-index --split-index")
    ways["anchored"].run(split, "cd plain; git diff-files --quiet")
    assert ways["anchored"].arrangement == "overlay"


def test_a_history_that_moves_between_mounts_answers_as_one_mount(rigs):
    ways, start = rigs
    for seed in range(SEEDS):
        rng, state, mount, rig = random.Random(seed), start, None, None
        reference = ways["fuse"].mount(start)
        for _ in range(10):
            if mount is None or rng.random() < 0.6:
                rig = ways[rng.choice(["fuse", "cold", "anchored", "anchored", "anchored"])]
                earlier, mount = mount, rig.mount(state)
                if earlier:
                    earlier.close()
            script = f"cd plain; ({rng.choice(STEPS)}); {ASK}"
            assert sh(mount.path, script) == sh(reference.path, script), (seed, script, mount.arrangement)
            state = rig.commit(mount, quiet=True).state
        mount.close()
        reference.close()


def test_a_damaged_index_is_left_alone(rigs):
    ways, state = rigs
    data, rng = ways["fuse"].read(state, b"v4/.git/index"), random.Random(0)
    assert list(git_index.Index(data).places) == [b"a", b"c", b"c2", b"d/b", b"l"]
    for _ in range(500):
        at = rng.randrange(len(data))
        index = git_index.Index(data[:at] + rng.randbytes(1) + data[at + rng.choice([0, 1, 2, 500]) :])
        assert index.restamped(lambda name, recorded: None, {}) == index.data
