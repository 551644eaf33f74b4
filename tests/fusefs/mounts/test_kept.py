"""A mount that is kept from step to step."""

import mmap
import os
import random
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fusefs.mounts.rig import BALLAST, sh, survey
from tests.fusefs.mounts.test_model import SEEDS, operate
from tests.support import eventually
from trajfs import trees
from trajfs.mounts import fuse_driver, notices, upper

OLD = "touch -d @1500000000"


@pytest.fixture(scope="module")
def rigs(make_shared_rig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(notices.Notices, "cover_overlay", lambda *paths: False)
        without_notices = make_shared_rig("overlay")
    return {"overlay without notices": without_notices} | {
        name: make_shared_rig(name) for name in ("fuse", "overlay")
    }


@pytest.fixture(params=["fuse", "overlay", "overlay without notices"])
def rig(request, rigs):
    return rigs[request.param]


def step(rig, mount, script, **options):
    start = time.time_ns()
    rig.output = sh(mount.path, script)
    return rig.commit(mount, (start, time.time_ns()), **(options or {"quiet": True}))


def peek(rig, mount, **options):
    with rig.store.batch() as batch:
        return mount.snapshot(batch, None, **options)


def assert_holds(rig, mount, state):
    fresh = rig.mount(state)
    assert survey(mount.path, mtimes=True) == survey(fresh.path, mtimes=True)
    fresh.close()


@pytest.mark.parametrize(
    ("rig", "anchored"),
    [("fuse", False), ("overlay", False), ("overlay", True), ("overlay without notices", False)],
    indirect=["rig"],
)
def test_it_always_equals_a_fresh_mount_of_its_state(rig, anchored):
    for seed in range(SEEDS):
        print("seed", seed)
        rng, model = random.Random(seed), rig.new_folder()
        operate(rng, 60, model)
        sh(model, BALLAST if anchored else ":")
        state = rig.imported(model)
        if anchored:
            rig.anchor(state)
        mount = rig.mount(state)
        for _ in range(12):
            processes = rng.choice([{"quiet": True}, {"quiet": True}, {"frozen": True}, {}])
            for _ in range(rng.choice([0, 0, 1])):
                operate(rng, 3, model, mount.path)
                peek(rig, mount, **processes)
            operate(rng, rng.choice([0, 1, 1, 3, 10]), model, mount.path)
            state = rig.commit(mount, **processes).state
            assert rig.is_exact == bool(processes or rig.driver == "fuse")
            assert state.id.content == rig.imported(model).id.content
            if rig.is_exact and rng.random() < 0.3:
                assert_holds(rig, mount, state)
        mount.close()


def test_a_move_is_exact_or_refused(rig):
    moves = 0
    for seed in range(SEEDS * 2):
        rng, model = random.Random(seed), rig.new_folder()
        operate(rng, 30, model)
        states = [rig.imported(model)]
        mount = rig.mount(states[0])
        for _ in range(8):
            operate(rng, 1, mount.path)
            if rng.random() < 0.6:
                states.append(rig.commit(mount, quiet=True).state)
            wanted = rng.choice(states)
            if mount.move_to(wanted):
                moves += 1
                assert_holds(rig, mount, wanted)
                assert rig.commit(mount, quiet=True).state == wanted
            else:
                mount.close()
                mount = rig.mount(wanted)
        mount.close()
    assert moves > SEEDS * 4


def test_a_temporary_file_leaves_no_folder_time(rig):
    state = rig.state(f"mkdir d; {OLD} d")
    mount = rig.mount(state)
    assert step(rig, mount, "touch d/t; rm d/t").state == state
    assert step(rig, mount, "stat -c %Y d").state == state and rig.output == "1500000000"


def test_it_takes_the_times_of_an_adopted_state(rig):
    state, script = rig.state("mkdir d; echo 1 >d/f"), "echo 2 >d/f; mkdir n; echo 3 >n/g; ln n/g h"
    sibling, mount = rig.run(state, script), rig.mount(state)
    fresh_arrangement = mount.arrangement
    sh(mount.path, script)
    assert peek(rig, mount, quiet=True).state != sibling
    assert mount.settle(sibling) and mount.arrangement != fresh_arrangement
    assert_holds(rig, mount, sibling)
    assert step(rig, mount, ":").state == sibling
    assert rig.read(step(rig, mount, "echo 4 >>h").state, b"n/g") == b"3\n4\n"


def test_a_move_keeps_to_the_private_files(rig):
    state = rig.state("echo 1 >f", regions={b"id": "uuid"})
    mount = rig.mount(state)
    private = step(rig, mount, "echo mine >id").private
    assert step(rig, mount, "echo 2 >f").private == private
    assert mount.move_to(state, private) and sh(mount.path, "cat f id") == "1\nmine"
    assert not mount.move_to(state)


def test_regions_and_litter_follow_their_folders_in_later_steps(rig):
    mount = rig.mount(rig.state("mkdir etc", regions={b"cache": "remove"}))
    made = step(rig, mount, "mkdir -p cache/d dev; echo 1 >cache/d/f; touch etc/hosts dev/console")
    assert rig.paths(made.state) == [b"etc"]
    assert rig.paths(step(rig, mount, "touch dev/t; rm dev/t").state) == [b"etc"]
    moved = step(rig, mount, "mv cache out; mv etc e")
    assert rig.paths(moved.state) == [b"e", b"e/hosts", b"out", b"out/d", b"out/d/f"] and not moved.private
    assert rig.read(moved.state, b"out/d/f") == b"1\n"


def test_no_change_is_missed(rig):
    mount = rig.mount(rig.state())
    step(rig, mount, f"mkdir -p a/b; echo 0 >a/b/f; {OLD} a/b/f")
    scripts = [
        "echo {} >a/b/f",
        "ln a/b/f t; echo {} >t; rm t",
        "mkdir t; ln a/b/f t/l; echo {} >t/l; rm -r t",
        "mv a z; echo {} >z/b/f; mv z a",
        f"rm -r a; mkdir -p a/b; echo {{}} >a/b/f; {OLD} a/b/f",
        f"echo {{}} >a/b/f; {OLD} a/b/f",
    ]
    for number, script in enumerate(scripts, 1):
        assert rig.read(step(rig, mount, script.format(number)).state, b"a/b/f") == b"%d\n" % number
    for number in range(100):
        (mount.path / "a/b/f").write_bytes(b"%02d" % number)
        os.utime(mount.path / "a/b/f", (1, 1))
        assert rig.read(rig.commit(mount, quiet=True).state, b"a/b/f") == b"%02d" % number


@pytest.mark.parametrize("processes", [{"frozen": True}, {}])
def test_a_mapping_made_after_a_commit_is_seen(rig, processes):
    mount = rig.mount(rig.state())
    step(rig, mount, "head -c 8192 /dev/zero >db; sleep 0.02")
    script = (
        "import mmap, sys\nm = mmap.mmap(3, 0)\nfor w in sys.stdin.buffer: m[:3] = w[:3]; print(flush=True)"
    )
    command = ["sh", "-c", 'exec python3 -Sc "$0" 3<>db', script]
    with subprocess.Popen(command, cwd=mount.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        for word in (b"one", b"two", b"six"):
            os.write(writer.stdin.fileno(), word + b"\n")
            writer.stdout.readline()
            time.sleep(0.02)  # old enough for its times to be trusted
            assert rig.read(rig.commit(mount, **processes).state, b"db")[:3] == word
    with open(mount.path / "db", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:3] = b"end"
    assert rig.read(rig.commit(mount, quiet=True).state, b"db")[:3] == b"end"


@pytest.mark.parametrize("rig", ["fuse", "overlay"], indirect=True)
def test_a_commit_looks_only_at_what_its_step_changed(rig, monkeypatch):
    """TRAJCACHE_KEPT_FILES and TRAJCACHE_CHAIN_STEPS set the size."""
    if rig.driver == "overlay" and tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 5):
        pytest.skip("on this kernel, a commit checks the times of all that was written")
    files, steps = (
        int(os.environ.get("TRAJCACHE_KEPT_FILES", 1000)),
        int(os.environ.get("TRAJCACHE_CHAIN_STEPS", 40)),
    )
    looked, updated = [], []

    def count(owner, name, calls):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **more: calls.append(1) or real(*args, **more))

    mount = rig.mount(rig.state())
    step(rig, mount, f"mkdir lib; cd lib; seq {files} | xargs touch")
    count(upper.Reader, "_identify", looked)
    count(fuse_driver._Reader, "_seen", looked)
    count(trees, "_put", updated)
    for number in range(steps):
        step(rig, mount, f"cat lib/1; echo x >lib/new{number}", **{("quiet", "frozen")[number % 2]: True})
        assert 3 <= len(looked) <= 5 and len(updated) <= 6
        del looked[:], updated[:]
        step(rig, mount, "cat lib/1")
        assert not looked and not updated


def test_changes_beyond_the_kernels_queue_are_found(rigs):
    overlay = rigs["overlay"]
    mount = overlay.mount(overlay.state())
    step(overlay, mount, "mkdir d; echo 1 >d/f")
    with open("/proc/sys/fs/fanotify/max_queued_events") as setting:
        for number in range(int(setting.read()) + 1):
            os.link(mount.path / "d/f", mount.path / str(number))
            os.unlink(mount.path / str(number))
    assert overlay.paths(step(overlay, mount, "touch d/g").state) == [b"d", b"d/f", b"d/g"]


def test_mounts_that_share_a_queue_each_get_their_notices(make_rig, monkeypatch):
    monkeypatch.setattr(notices, "_MOST_QUEUES", 1)
    rig = make_rig("overlay")
    mounts = [rig.mount(rig.state()) for _ in range(3)]
    for turn in range(3):
        for number, mount in enumerate(mounts):
            sh(mount.path, f"echo {turn} {number} >f")
        for number, mount in enumerate(mounts):
            assert rig.read(rig.commit(mount, quiet=True).state, b"f") == b"%d %d\n" % (turn, number)
        mounts.pop().close()


def test_written_bytes_count_from_the_last_commit(rig):
    mount = rig.mount(rig.state())
    step(rig, mount, "mkdir d; yes | head -c 2M >d/f")
    assert 2 << 20 <= mount.kept_bytes < 3 << 20 and mount.written_bytes() < 1 << 20
    sh(mount.path, "mv d e; mkdir e/n; yes | head -c 1M >e/n/g")
    assert 1 << 20 <= mount.written_bytes() < 2 << 20
    assert len(rig.paths(step(rig, mount, "rm e/f").state)) == 3 and mount.kept_bytes < 2 << 20


def test_busy_files_fail_nothing(rig):
    mount = rig.mount(rig.state())
    churn = "while :; do mkdir -p d/e; touch d/e/{1..20} t; mv d x; rm -r x t; done"
    rewrite = "while :; do yes | head -c 300K >big; truncate -s 1M big; : >big; done"
    writers = [
        subprocess.Popen(["bash", "-c", each], cwd=mount.path, process_group=0) for each in (churn, rewrite)
    ]
    try:
        for _ in range(40):
            mount.written_bytes()
            assert not rig.commit(mount).fault
    finally:
        for writer in writers:
            os.killpg(writer.pid, signal.SIGKILL)
            writer.wait()
    eventually(
        lambda: survey(mount.path) == survey(rig.mount(rig.commit(mount).state).path), "all has been seen"
    )


def test_commits_beside_random_changes_lose_none(rig):
    for seed in range(SEEDS):
        print("seed", seed)
        rng, model = random.Random(seed), rig.new_folder()
        operate(rng, 60, model)
        mount = rig.mount(rig.imported(model))
        operate(rng, 20, model, mount.path)
        rig.commit(mount, quiet=True)
        with ThreadPoolExecutor(1) as pool:
            changing = pool.submit(operate, rng, 60, model, mount.path)
            while not changing.done():
                assert not rig.commit(mount).fault
            changing.result()
        assert rig.commit(mount).state.id.content == rig.imported(model).id.content
        mount.close()


def test_a_fault_from_while_it_was_idle_is_not_its_own(rigs):
    rig = rigs["overlay"]
    state = rig.state("echo lost for the neighbour >f")
    rig.take_out(state, b"f")
    idle, neighbour = rig.mount(state), rig.mount(state)
    assert step(rig, neighbour, "! cat f").fault
    assert not step(rig, idle, ":").fault


@pytest.mark.parametrize("driver", ["fuse", "overlay"])
def test_it_tells_that_its_server_died(make_rig, driver):
    rig = make_rig(driver)
    state = rig.state("touch f")
    mount = rig.mount(state)
    assert not mount.is_lost
    os.kill(*rig.server_pids(), signal.SIGKILL)
    eventually(lambda: mount.is_lost, "the mount is lost")
    assert not mount.move_to(state)
