"""What a snapshot keeps, and what it lets go."""

import mmap
import os
import subprocess
import threading
import time

import pytest

from tests.fusefs.mounts.rig import BALLAST, sh, survey
from trajcache.errors import LimitExceeded, Refused
from trajfs.objects import CHUNK_BYTES, MAX_DEPTH

OLD = "touch -d @1500000000"


def stored_bytes(store):
    with store.env.begin(db=store.objects) as txn:
        return sum(len(value) for _, value in txn.cursor())


def test_steps_that_leave_nothing_return_their_state(rig):
    state = rig.state(f"mkdir d; echo 1 >d/f; ln d/f g; echo 2 >h; {OLD} d . h")
    before = stored_bytes(rig.store)
    assert rig.run(state, "cat d/f; ls -lR", "touch d/t; mkdir t; rm -r t d/t") == state
    assert stored_bytes(rig.store) == before
    assert rig.run(state, "chmod 644 h", ": >>d/f", "mv d e; mv e d", "ln h t; rm t") == state


def test_times_count_when_a_step_sets_them(rig):
    state = rig.state(f"mkdir d; echo 1 >d/f; {OLD} d d/f")
    touched = rig.run(state, "touch d/f")
    assert touched.id != state.id and touched.id.content == state.id.content
    assert rig.entry(rig.run(state, "touch -d @5.000000007 d"), b"d").mtime_ns == 5_000_000_007


@pytest.mark.parametrize(
    ("script", "kept"),
    [("echo 2 >d/f", True), ("sed -i s/1/2/ d/f", True), ("mv d/f d/g", False), ("rm d/f; mkdir d/f", False)],
)
def test_a_directory_keeps_its_time_while_its_names_stay(rig, script, kept):
    state = rig.state(f"mkdir d; echo 1 >d/f; {OLD} d")
    assert (rig.entry(rig.run(state, script), b"d").mtime_ns == 1500000000 * 10**9) == kept


def test_a_live_mount_does_not_report_an_earlier_temporary_file(rig):
    state = rig.state(f"mkdir d; {OLD} d")
    mount = rig.mount(state)
    start = time.time_ns()
    sh(mount.path, "touch d/t; rm d/t")
    assert rig.commit(mount, (start, time.time_ns())).state == state
    later = time.time_ns() + 10**9
    assert rig.commit(mount, (later, later + 1)).state == state


def test_writes_are_ordered_with_touch(rig):
    mount = rig.mount(rig.state("touch touched written"))
    for _ in range(50):
        (mount.path / "written").write_bytes(b"1")
        first = (mount.path / "written").stat().st_mtime_ns
        os.utime(mount.path / "touched")
        (mount.path / "written").write_bytes(b"2")
        assert (
            first
            <= (mount.path / "touched").stat().st_mtime_ns
            <= (mount.path / "written").stat().st_mtime_ns
        )


@pytest.mark.parametrize("arrangement", ["fuse", "overlay", "anchor"])
def test_git_sees_each_edit_and_no_other(make_rig, arrangement):
    rig = make_rig("fuse" if arrangement == "fuse" else "overlay")
    state = rig.state(f"{BALLAST}; mkdir -p r/sub; cd r; echo a >sub/a; echo b >b; echo c >c; ln c c2")
    if arrangement == "anchor":
        rig.anchor(state)
    elif arrangement == "overlay":
        state = rig.state("mkdir -p r/sub; cd r; echo a >sub/a; echo b >b; echo c >c; ln c c2")
    clean = "git diff-files --exit-code"
    state = rig.run(
        state,
        "cd r; git init -q --template=; git add .",
        f"cd r; {clean}; echo more | tee -a b >>c; git add .",
        f"cd r; {clean}; git mv sub moved; cd ..; mv r s",
        f"cd s; {clean}; echo v0 >conf; {OLD} conf; git add conf",
    )
    # Same size, same mtime, same second, and the disk would gladly reuse the inode.
    for version in range(1, 6):
        swap = f"cd s; {clean}; echo v{version} >new; {OLD} new; mv new conf; git add -u; git show :conf"
        state = rig.run(state, swap)
        assert rig.output == f"v{version}"


def test_a_mapping_is_seen_in_every_snapshot(rig):
    mount = rig.mount(rig.state("head -c 8192 /dev/zero >db"), at=rig.new_folder())
    with open(mount.path / "db", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    with mapped:
        for word in (b"one", b"two", b"six"):
            mapped[5000:5003] = word
            time.sleep(0.03)  # old enough for its digest to be remembered
            assert rig.read(rig.commit(mount).state, b"db")[5000:5003] == word


def test_a_file_being_rewritten_is_never_torn(rig):
    size = 2 * CHUNK_BYTES - 8192
    mount = rig.mount(rig.state(f"head -c {size} /dev/zero >f"), at=rig.new_folder())
    stop = threading.Event()

    def rewrite():
        with open(mount.path / "f", "r+b") as file:
            for turn in range(10**9):
                os.pwrite(file.fileno(), bytes([turn % 255 + 1]) * size, 0)
                if stop.wait(0.0005):
                    return

    writer = threading.Thread(target=rewrite)
    writer.start()
    try:
        seen = set()
        while len(seen) < 8:
            try:
                data = rig.read(rig.commit(mount).state, b"f")
            except Refused:
                continue
            assert len(data) == size and len(set(data)) == 1
            seen.add(data[0])
    finally:
        stop.set()
        writer.join()


def test_a_growing_log_does_not_stop_a_snapshot(rig):
    mount = rig.mount(rig.state("seq 100000 >log"))
    with open(mount.path / "log", "ab") as log:
        writer = subprocess.Popen(["sh", "-c", "while :; do echo line; done"], stdout=log)
    try:
        for _ in range(3):
            assert rig.read(rig.commit(mount).state, b"log").endswith((b"line\n", b"100000\n"))
    finally:
        writer.kill()
        writer.wait()


def test_sparse_files_cost_what_they_hold(rig):
    state = rig.run(rig.state(), "truncate -s 100G big; printf end >>big; ln big same")
    state = rig.run(state, "printf '!' >>big; stat -c %b same; tail -c4 same")
    blocks, tail = rig.output.split()
    assert int(blocks) < 2048 and tail == "end!"
    assert rig.arrangement.startswith(rig.driver)
    assert stored_bytes(rig.store) < 64 * 1024


def test_a_large_sparse_file_mounts_at_once_on_the_fuse_driver(overlay):
    state = overlay.state("yes | head -c 17M >big; truncate -s 1G big")
    overlay.run(state, "printf '!' >>big; stat -c %b big")
    assert overlay.arrangement == "fuse" and int(overlay.output) < 18 * 2048


def test_one_page_of_a_large_file_costs_one_chunk(fuse):
    mount = fuse.mount(fuse.state("head -c 4M /dev/urandom >db; truncate -s 2G db; echo end >>db"))
    before = stored_bytes(fuse.store)
    sh(mount.path, "head -c 4096 /dev/urandom | dd of=db bs=4096 seek=300 conv=notrunc")
    assert CHUNK_BYTES <= mount.written_bytes() < 2 * CHUNK_BYTES
    fuse.commit(mount)
    assert stored_bytes(fuse.store) - before < CHUNK_BYTES + 16 * 1024


def test_written_bytes_follow_writes_and_deletions(rig):
    mount = rig.mount(rig.state())
    sh(mount.path, "mkdir d; yes | head -c 2M >d/f")
    assert 2 << 20 <= mount.written_bytes() < 3 << 20
    sh(mount.path, ": >d/f")
    assert mount.written_bytes() < 1 << 20


def test_marks_of_overlayfs_are_ordinary_xattrs(rig):
    state = rig.run(rig.state("mkdir d; touch d/f"), "setfattr -n trusted.overlay.opaque -v y d", "touch d/g")
    assert rig.entry(state, b"d").xattrs == ((b"trusted.overlay.opaque", b"y"),)
    assert rig.paths(state) == [b"d", b"d/f", b"d/g"]


def test_capabilities_survive(rig):
    rig.run(rig.state(), "echo x >t; setcap cap_net_raw=p t", "touch t", "getcap t; echo y >t; getcap t")
    assert rig.output == "t cap_net_raw=p"


def test_a_snapshot_does_not_follow_symlinks(rig, tmp_path):
    (tmp_path / "host").write_text("not for the state")
    state = rig.run(rig.state(), f"ln -s {tmp_path} out; ln -s {tmp_path}/host file")
    assert rig.paths(state) == [b"file", b"out"] and state.tree.root.listing.size == 0


def test_too_deep_a_tree_is_refused(rig):
    rig.run(rig.state(), f"mkdir -p {'d/' * MAX_DEPTH}", f"touch {'d/' * (MAX_DEPTH - 1)}f")
    with pytest.raises(LimitExceeded, match="nested"):
        rig.step(rig.state(), f"mkdir -p {'d/' * (MAX_DEPTH + 1)}")


def test_a_user_sees_only_the_workspace(rig):
    state = rig.run(rig.state("mkdir d; echo 1 >d/f", "workspace"), "ln workspace/d/f tmp/f; ls")
    assert rig.output.split() == ["root", "tmp", "workspace"]
    mount = rig.mount(state, at=rig.new_folder())
    assert list(survey(mount.path)) == [b"", b"d", b"d/f"]
    sh(mount.path, "echo 2 >>d/f; mkdir n; mv d n/")
    rig.run(rig.commit(mount).state, "echo 3 >>tmp/f; cat workspace/n/d/f")
    assert rig.output.split() == ["1", "2", "3"]


def test_litter_is_dropped_only_while_new_and_empty(rig):
    litter = "mkdir -p proc dev/pts sys etc; touch .dockerenv etc/hosts"
    state = rig.state()
    assert rig.run(state, f"{litter}; ln -s /proc/mounts etc/mtab") == state
    assert rig.paths(rig.run(state, f"{litter}; echo h >etc/hosts")) == [b"etc", b"etc/hosts"]
    assert rig.paths(rig.run(state, "mkdir run")) == [b"run"]
    had = rig.state("mkdir proc etc; echo h >etc/hosts")
    assert rig.paths(rig.run(had, "chmod 555 proc; : >etc/hosts")) == [b"etc", b"etc/hosts", b"proc"]


def test_other_runtimes_litter_is_dropped_only_from_a_users_mount(rig, tmp_path):
    state = rig.state()
    assert rig.paths(rig.run(state, "mkdir -p run/secrets")) == [b"run", b"run/secrets"]
    mount = rig.mount(state, at=tmp_path / "users")
    (mount.path / "run/secrets").mkdir(parents=True)
    assert rig.commit(mount).state == state


def test_a_sparse_file_beyond_the_longest_path_can_be_mounted(overlay):
    descend = f"for level in $(seq 25); do mkdir -p {'d' * 200}; cd {'d' * 200}; done"
    state = overlay.run(overlay.state(), f"{descend}; truncate -s 10M sparse")
    overlay.run(state, f"{descend}; stat -c %s sparse")
    assert overlay.output == str(10 << 20)
