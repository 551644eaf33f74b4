import os

from tests.fusefs.mounts.rig import BALLAST, sh, survey
from tests.support import eventually
from trajfs.mounts import anchors


def test_an_anchor_changes_nothing_that_a_step_makes(overlay):
    state = overlay.state(f"{BALLAST}; mkdir d; echo 1 >d/f; ln d/f g; chmod 4755 g")
    script = "echo 2 >>g; mv d e; rm ballast/7"
    cold = overlay.run(state, script)
    assert overlay.arrangement == "overlay"
    arrangement = overlay.anchor(state)
    assert overlay.run(state, script).id.content == cold.id.content
    assert overlay.run(cold, "ls -lR") == cold and overlay.arrangement == arrangement


def test_a_light_state_gets_none(overlay):
    overlay.run(overlay.state("touch f"), *[":"] * 6)
    overlay.restart()
    assert overlay.mounter.anchor_bytes() == 0


def test_none_is_built_that_could_not_be_kept(overlay):
    state = overlay.state(BALLAST)
    overlay.mounter.limit_anchors(1000)
    overlay.run(state, *[":"] * 20)
    assert overlay.mounter.anchor_bytes() == 0
    overlay.mounter.limit_anchors(1 << 30)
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
    assert fetched_after[0] >= anchors.MOUNTS_BEFORE_DOWNLOAD and not caplog.text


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


def test_only_idle_anchors_are_evicted(overlay):
    state = overlay.state(BALLAST)
    overlay.anchor(state)
    size = overlay.mounter.anchor_bytes()
    assert size > 0 and overlay.mounter.held_states() == [state]
    mount = overlay.mount(state)
    before = survey(mount.path, skip=b"")
    assert overlay.mounter.evict_anchors(size) == 0
    overlay.restart()
    assert overlay.mounter.evict_anchors(1) == size
    assert overlay.mounter.anchor_bytes() == 0 and overlay.mounter.held_states() == []
    assert survey(overlay.mount(state).path, skip=b"") == before


def test_recovery_needs_no_anchor(overlay):
    state = overlay.state(f"{BALLAST}; echo 1 >p; ln p q")
    overlay.anchor(state)
    sh(overlay.mount(state, at=overlay.new_folder()).path, "echo 2 >>p; rm p")
    overlay.restart()
    assert overlay.mounter.evict_anchors(1)
    assert overlay.read(overlay.recovered()[1], b"q") == b"1\n2\n"


def test_a_step_costs_the_same_at_any_depth(overlay):
    """TRAJCACHE_CHAIN_STEPS sets the depth."""
    state = overlay.state(f"{BALLAST}; mkdir d")
    arrangement = overlay.anchor(state)
    (server,) = overlay.server_pids()

    def replies():
        with open(f"/proc/{server}/io") as counters:
            return int(next(line for line in counters if line.startswith("syscw")).split()[1])

    costs = []
    for depth in range(int(os.environ.get("TRAJCACHE_CHAIN_STEPS", "100"))):
        before = replies()
        mount = overlay.mount(state)
        (mount.path / "d" / str(depth)).write_text("x")
        state = overlay.commit(mount, quiet=True).state
        mount.close()
        costs.append(replies() - before)
        assert mount.arrangement.startswith(arrangement)
    assert 0 < min(costs[-20:]) <= min(costs[2:22]) + 2
