import os
import random
import time

import pytest

from tests.fusefs.mounts.rig import BALLAST, sh, survey
from tests.fusefs.mounts.test_model import SEEDS, operate
from tests.support import eventually
from trajfs.mounts import anchors, kernel, overlay_driver


def test_an_anchor_changes_nothing_that_a_step_makes(overlay):
    state = overlay.state(f"{BALLAST}; mkdir d; echo 1 >d/f; ln d/f g; chmod 4755 g")
    script = "echo 2 >>g; mv d e; rm ballast/7"
    cold = overlay.run(state, script)
    assert overlay.arrangement == "overlay"
    arrangement = overlay.anchor(state)
    assert overlay.run(state, script).id.content == cold.id.content
    assert overlay.run(cold, "ls -lR") == cold and overlay.arrangement.startswith(arrangement)


def test_a_light_state_gets_none(overlay):
    overlay.run(overlay.state("touch f"), *[":"] * 6)
    overlay.restart()
    assert overlay.mounter.anchors.disk_bytes() == 0


def test_none_is_built_that_could_not_be_kept(overlay):
    state = overlay.state(BALLAST)
    overlay.mounter.anchors.most_bytes = 1000
    overlay.run(state, *[":"] * 20)
    assert overlay.mounter.anchors.disk_bytes() == 0
    overlay.mounter.anchors.most_bytes = 1 << 30
    assert overlay.anchor(state)


def test_a_remote_state_is_downloaded_only_when_really_hot(overlay, caplog):
    state = overlay.state(f"{BALLAST}; echo far >remote")
    key, data = overlay.take_out(state, b"remote")
    mounts, fetched_after = [], []

    def fetch(wanted):
        fetched_after.append(len(mounts))
        with overlay.store.writing() as txn:
            txn.put(key, data, db=overlay.store.objects)

    def anchored():
        mounts.append(overlay.mount(state))
        mounts[-1].close()
        return "anchor" in mounts[-1].arrangement

    overlay.store.fetch_missing = fetch
    eventually(anchored, "the state has an anchor")
    assert fetched_after[0] >= anchors.USES_BEFORE_DOWNLOAD and not caplog.text


def test_descendants_find_their_anchor_after_a_restart(overlay):
    state = overlay.state(BALLAST)
    arrangement = overlay.anchor(state)
    child = overlay.run(state, "touch new", "rm ballast/1")
    overlay.restart()
    overlay.run(child, "ls . ballast | wc -l")
    assert overlay.arrangement == arrangement
    overlay.run(overlay.state(BALLAST.replace("ballast", "other")), ":")
    assert overlay.arrangement == "overlay"


def test_a_line_that_outgrows_its_anchor_gets_another(overlay):
    state = overlay.state(BALLAST)
    first = overlay.anchor(state)
    grown = overlay.run(state, f"mkdir more; cd more; touch $(seq {anchors.LIGHTEST_GAP + 100})")
    assert overlay.anchor(grown, unlike=first) != first
    overlay.run(state, ":")
    assert overlay.arrangement == first


def test_tasks_share_one_copy_of_their_base(overlay, monkeypatch):
    """TRAJCACHE_TASKS sets how many."""
    monkeypatch.setattr(anchors, "LIGHTEST_GAP", 64)
    base = overlay.state(f"{BALLAST}; head -c 8M /dev/urandom >big")
    beneath = overlay.anchor(base)
    base_bytes, tasks = overlay.mounter.anchors.disk_bytes(), int(os.environ.get("TRAJCACHE_TASKS", 2))
    for number in range(tasks):
        task = overlay.run(
            base, f"rm ballast/1; mkdir repo; cd repo; seq 100 | xargs touch; echo {number} >n"
        )
        own = overlay.anchor(task, unlike=beneath)
        mount = overlay.mount(task)
        assert overlay.requests(mount, "ls -lR >/dev/null; cat repo/n; ls ballast | wc -l") < 20
        assert overlay.output.split() == [str(number), str(2 * anchors.LIGHTEST_ANCHOR - 1)]
    assert len(list(overlay.home.glob("anchors/*/tree/big"))) == 1
    assert overlay.mounter.anchors.disk_bytes() - base_bytes < tasks * base_bytes // 20
    overlay.restart()
    mount = overlay.mount(task)
    assert mount.arrangement == own
    overlay.mounter.anchors.evict(1 << 40)
    assert len(overlay.mounter.held_states()) == 2 and (mount.path / "big").stat().st_size == 8 << 20
    overlay.restart()
    overlay.mounter.anchors.evict(1 << 40)
    assert overlay.mounter.anchors.disk_bytes() == 0


def test_layers_over_layers_show_their_state(overlay, monkeypatch):
    monkeypatch.setattr(anchors, "LIGHTEST_GAP", 0)
    for seed in range(max(1, SEEDS // 3)):
        rng, model = random.Random(seed), overlay.new_folder()
        sh(model, BALLAST.replace("touch", f"touch -d @{seed}"))
        state, arrangement = overlay.imported(model), ""
        for _ in range(4):
            arrangement = overlay.anchor(state, unlike=arrangement)
            for _ in range(3):
                mount = overlay.mount(state)
                assert survey(mount.path) == survey(model)
                operate(rng, 20, model, mount.path)
                state = overlay.commit(mount, quiet=True).state
                assert state.id.content == overlay.imported(model).id.content
    assert len(list(overlay.home.glob("anchors/*/tree/ballast/1"))) == max(1, SEEDS // 3)


def test_a_fork_reads_what_its_parent_wrote_without_fuse(overlay):
    state = overlay.state(BALLAST)
    overlay.anchor(state)
    parent = overlay.mount(state)
    sh(parent.path, "mkdir cache; touch cache/{1..100}.pyc; rm ballast/1")
    head = overlay.commit(parent, quiet=True).state
    for mount in (parent, overlay.mount(head), overlay.mount(head)):
        assert overlay.requests(mount, "cat cache/*.pyc; ls -R >/dev/null; test ! -e ballast/1") < 20
    assert len(list(overlay.home.glob("copies/*"))) == 1


@pytest.mark.parametrize("has_base", [False, True])
def test_a_mount_that_began_on_fuse_is_outdated_once_it_need_not_be(overlay, monkeypatch, has_base):
    monkeypatch.setattr(anchors, "LIGHTEST_GAP", 64)
    monkeypatch.setattr(overlay_driver, "LIGHTEST_GAP", 64)
    state = overlay.state(f"{BALLAST}; cp -r ballast unchanged")
    if has_base:
        overlay.anchor(state)
        state = overlay.run(state, "touch ballast/*")
    mount = overlay.mount(state)
    read = "cat ballast/* >/dev/null; echo x >>log"

    def step():
        assert overlay.requests(mount, read) > 1000
        overlay.commit(mount, quiet=True)
        return mount.outdated

    assert not step()
    eventually(step, "an anchor is ready")
    fresh = overlay.mount(mount.settled)
    assert overlay.requests(fresh, read) == 0
    overlay.commit(fresh, quiet=True)
    assert not fresh.outdated


def test_an_anchor_that_may_not_have_reached_the_disk_is_dropped_after_a_reboot(overlay, monkeypatch):
    monkeypatch.setattr(anchors, "_SECONDS_BEFORE_SYNC", 0)
    overlay.anchor(overlay.state(BALLAST))
    [marker] = eventually(lambda: list(overlay.home.glob("anchors/*/durable")), "it is on the disk")
    monkeypatch.setattr(kernel, "boot_id", lambda: "another")
    overlay.restart()
    assert overlay.mounter.anchors.disk_bytes()
    marker.unlink()
    overlay.restart()
    assert overlay.mounter.anchors.disk_bytes() == 0


def test_tracked_files_are_copied_first_and_not_in_the_second_in_which_the_anchor_is_finished(overlay):
    repository = "mkdir -p m/repo; cd m/repo; git init -q; echo 1 >tracked; git add tracked"
    overlay.anchor(overlay.state(f"{BALLAST}; cp -r ballast z; {repository}"))
    [folder] = overlay.home.glob("anchors/*")

    def copied_ns(pattern):
        return min(path.lstat().st_ctime_ns for path in folder.glob(pattern))

    assert copied_ns("**/tracked") <= min(copied_ns("**/ballast/*"), copied_ns("**/z/*"))
    assert copied_ns("**/tracked") // 10**9 < copied_ns("work-trees") // 10**9


def test_only_idle_anchors_are_evicted(overlay):
    state = overlay.state(BALLAST)
    overlay.anchor(state)
    size = overlay.mounter.anchors.disk_bytes()
    assert size > 0 and overlay.mounter.held_states() == [state]
    mount = overlay.mount(state)
    before = survey(mount.path, skip=b"")
    assert overlay.mounter.anchors.evict(size) == 0
    overlay.restart()
    assert overlay.mounter.anchors.evict(1) == size
    assert overlay.mounter.anchors.disk_bytes() == 0 and overlay.mounter.held_states() == []
    assert survey(overlay.mount(state).path, skip=b"") == before


def test_an_anchor_is_idle_once_its_last_mount_is_closed_however_slow_the_clean_up(overlay):
    state = overlay.state(BALLAST)
    overlay.anchor(state)
    mount = overlay.mount(state)
    overlay.mounter._janitor.later(lambda: time.sleep(0.3))
    mount.close()
    assert overlay.mounter.anchors.evict(1) > 0
    assert overlay.mounter.anchors.disk_bytes() == 0


def test_recovery_needs_no_anchor(overlay):
    state = overlay.state(f"{BALLAST}; echo 1 >p; ln p q")
    overlay.anchor(state)
    sh(overlay.mount(state, at=overlay.new_folder()).path, "echo 2 >>p; rm p")
    overlay.restart()
    assert overlay.mounter.anchors.evict(1)
    assert overlay.read(overlay.recovered()[1], b"q") == b"1\n2\n"


def test_a_step_costs_the_same_at_any_depth(overlay):
    """TRAJCACHE_CHAIN_STEPS sets the depth."""
    state = overlay.state(f"{BALLAST}; mkdir d")
    arrangement = overlay.anchor(state)
    costs = []
    for depth in range(int(os.environ.get("TRAJCACHE_CHAIN_STEPS", "100"))):
        before = overlay.replies()
        mount = overlay.mount(state)
        (mount.path / "d" / str(depth)).write_text("x")
        state = overlay.commit(mount, quiet=True).state
        mount.close()
        costs.append(overlay.replies() - before)
        assert mount.arrangement.startswith(arrangement)
    assert 0 < min(costs[-20:]) <= min(costs[2:22]) + 2
