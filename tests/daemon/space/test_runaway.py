"""A step that writes without end harms only itself, and kept mounts count against the budget."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.space.support import MB, filler, on_tmpfs
from tests.daemon.support import count
from tests.support import eventually


@pytest.fixture(scope="module")
def _cached(request):
    with on_tmpfs("600m", driver=getattr(request, "param", "overlay")) as rig:
        base = rig.imported()
        yield rig, base, [rig.build(base, filler(f"f{number}", 0.5)).state for number in range(10)]


@pytest.fixture
def cached(_cached):
    """A store with results in it, which checks afterwards that none has gone and that no one was refused."""
    rig, base, states = _cached
    yield rig, base
    eventually(lambda: shutil.disk_usage(rig.daemon.store).free > 500 * MB, "the writes have been deleted")
    assert {rig.fate(state) for state in states} == {"kept"}
    assert not count(rig.client, "collected") and not count(rig.client, "full")


@pytest.mark.parametrize(
    ("_cached", "command"),
    [("overlay", "yes > log"), ("overlay", "yes"), ("fuse", "yes > log")],
    indirect=["_cached"],
)
def test_a_runaway_is_ended_while_others_work(cached, command):
    rig, base = cached
    branch = rig.client.branch(base)[0]
    before = branch.sh("echo kept > a").state
    with ThreadPoolExecutor() as pool:
        runaway = pool.submit(branch.sh, f"echo started; echo lost > a; {command}")
        while not runaway.done():
            assert rig.client.sh(base, "echo other > b", reuse="never").ok
    result = runaway.result()
    assert (result.ending, result.exit_code, result.state) == ("disk", 137, before)
    assert result.stdout.startswith(b"started\n") and "writes were dropped" in result.reason
    assert branch.sh("cat a; ls").stdout == b"kept\na\nunique\n"


def test_a_runaway_in_the_background_costs_its_branch_only_its_processes(cached):
    rig, base = cached
    branch = rig.client.branch(base)[0]
    warnings = rig.daemon.log.read_text().count("is stopped")
    assert branch.sh("echo kept > a; (sleep 0.5; yes > log) > /dev/null 2>&1 &").live
    eventually(lambda: rig.daemon.log.read_text().count("is stopped") > warnings, "the writer is stopped")
    eventually(lambda: shutil.disk_usage(rig.daemon.store).free > 500 * MB, "its writes have been deleted")
    after = branch.sh("cat a; ls")
    assert (after.stdout, after.live) == (b"kept\na\nunique\n", False)
    assert after.lost_processes and "more than the store has room for" in after.reason


def test_a_large_step_that_fits_is_kept_whatever_its_branch_wrote_before(cached):
    rig, base = cached
    branch = rig.client.branch(base)[0]
    for name in "abc":
        assert branch.sh(f"yes | head -c 120M > {name}").ok
    assert branch.sh("cat a b c | wc -c").stdout == b"%d\n" % (360 << 20)
    branch.release()


@pytest.mark.parametrize(("megabytes", "ending"), [(1, "output"), (12, "disk")])
def test_a_step_that_is_cut_short_loses_its_writes_only_if_they_would_crowd_the_store(
    start_rig, megabytes, ending
):
    rig = start_rig("disk_budget_bytes = 10_000_000")
    base = rig.imported()
    cached, branch = rig.build(base, filler("a", 1)).state, rig.client.branch(base)[0]
    result = branch.sh(f"head -c {megabytes}M /dev/urandom > log; yes", output_bytes=1000)
    assert (result.ending, result.state == base) == (ending, ending == "disk")
    rig.space.gc()
    assert (rig.fate(cached), rig.space.usage().refusal) == ("kept", "")


def test_kept_mounts_count_and_go_before_any_result(start_rig):
    rig = start_rig("disk_budget_bytes = 12_000_000")
    base = rig.imported({"data": os.urandom(2 * MB)})
    cached = rig.build(base, filler("a", 1)).state
    first, *others = rig.client.branch(base, 7, reuse="never")
    first.sh("cat data > copy")
    eventually(lambda: rig.space.usage().caches > 2 * MB, "the mount is counted")
    for branch in others:
        branch.sh("cat data > copy")
    rig.space.gc()
    assert rig.space.usage().used <= 12 * MB
    assert rig.fate(cached) == "kept" and not count(rig.client, "full")
    assert first.sh("cmp data copy").ok


def test_a_fork_of_an_evicted_state_rebuilds_it_first(rig):
    state = rig.build(rig.imported(), "echo > a").state
    rig.space.gc(rebuildable=True)
    assert rig.fate(state) == "evicted"
    rig.client.branch(state)
    assert rig.fate(state) == "kept"
