"""Mount points, faults, crashes and who may do what."""

import errno
import mmap
import os
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.daemon.booted_machine import small_disk
from tests.fusefs.mounts.rig import Rig, sh
from tests.fusefs.mounts.test_model import ACLS
from tests.support import CHECKOUT, eventually, require_programs, require_root
from tests.unprivileged import USER, as_user, unprivileged, user_folder
from trajcache.errors import InvalidInput, Refused
from trajfs.mounts import janitor, kernel


def mounts_under(folder):
    return [entry.path for entry in kernel.mount_table() if entry.path.is_relative_to(folder)]


def test_importing_the_package_leaves_pyfuse3_out():
    subprocess.run(
        [sys.executable, "-c", "import sys, trajfs.mounts; assert 'pyfuse3' not in sys.modules"], check=True
    )


def test_programs_that_sync_at_once_in_a_users_mount_all_finish(rig):
    mount = rig.mount(rig.state(), at=rig.new_folder())
    script = "for n in $(seq 16); do echo $n | dd of=$n conv=fsync status=none && echo synced & done; wait"
    assert subprocess.check_output(["sh", "-c", script], cwd=mount.path, timeout=60) == b"synced\n" * 16


def test_bad_mount_points_are_refused(rig):
    state, folder = rig.state(), rig.new_folder()
    (folder / "file").touch()
    rig.mount(state, at=folder / "made" / "for, it")
    for at, why in [
        (folder, "not empty"),
        (folder / "file", "not a folder"),
        (folder / "made/for, it", "already"),
    ]:
        with pytest.raises(Refused, match=why):
            rig.mount(state, at=at)
    with pytest.raises(InvalidInput, match="group's id"):
        rig.mount(state, at=folder / "other", caller=(1, 2**32 - 1))
    rig.restart()
    assert len(rig.mounter.abandoned()) == 1


def test_a_busy_mount_closes_only_by_force(rig):
    mount = rig.mount(rig.state("touch f"), at=rig.new_folder())
    with open(mount.path / "f") as file:
        with pytest.raises(Refused, match="in use"):
            mount.close(force=False)
        assert file.read() == "" and rig.commit(mount).fault is None
    mount.close(force=False)
    assert not mounts_under(mount.path) and rig.mounter.held_states() == []
    rig.restart()
    assert rig.mounter.abandoned() == []


def test_closed_mounts_leave_nothing(rig):
    rig.run(rig.state(), "echo 1 >f", "mkdir -m 0 d")
    eventually(lambda: not any((rig.home / "steps").iterdir()), "the steps' folders are gone")
    assert len(mounts_under(rig.home)) == 1
    rig.mounter.close()
    assert not mounts_under(rig.home) and not rig.server_pids()


def test_many_mounts_from_short_lived_threads(rig):
    state, mounts = rig.state("echo base >f"), []
    for _ in range(8):
        with ThreadPoolExecutor(4) as pool:
            mounts += pool.map(lambda _: rig.mount(state), range(32))
    for number, mount in enumerate(mounts):
        with open(mount.path / "f", "a") as file:
            file.write(str(number))
    assert [(mount.path / "f").read_text() for mount in mounts] == [f"base\n{n}" for n in range(256)]
    assert len(rig.server_pids()) <= 4


@pytest.mark.parametrize("replacement", [None, b"wrong"])
def test_a_bad_chunk_gives_an_error_and_a_log_line(rig, replacement, caplog):
    state = rig.state("echo precious >bad; echo fine >good")
    key, _ = rig.take_out(state, b"bad", replacement)
    mount = rig.mount(state)
    with pytest.raises(OSError) as raised:
        (mount.path / "bad").read_bytes()
    assert raised.value.errno == errno.EIO
    assert key[1:].hex() in rig.commit(mount).fault.reason
    eventually(lambda: key[1:].hex() in caplog.text, "it is logged")
    assert (mount.path / "good").read_text() == "fine\n"
    assert rig.commit(mount).fault is None and rig.step(state, "cat good").fault is None


def test_a_slow_fetch_holds_up_no_other_request(rig):
    state = rig.state("echo far >remote; echo near >local")
    key, data = rig.take_out(state, b"remote")
    asked, arrive = threading.Event(), threading.Event()

    def fetch(wanted):
        asked.set()
        arrive.wait()
        with rig.store.writing() as txn:
            txn.put(wanted, data if wanted == key else b"", db=rig.store.objects)

    rig.store.fetch_missing = fetch
    mount = rig.mount(state)
    with ThreadPoolExecutor() as pool:
        try:
            reading = pool.submit(sh, mount.path, "echo more >>remote; cat remote")
            assert asked.wait(60)
            assert (mount.path / "local").read_text() == "near\n"
            rig.run(state, "touch new")
        finally:
            arrive.set()
        assert reading.result().split() == ["far", "more"]
    assert rig.commit(mount).fault is None


def test_a_killed_server_is_a_fault_and_is_replaced(rig):
    state = rig.state("echo 1 >f")
    step, users = rig.mount(state), rig.mount(state, at=rig.new_folder())
    sh(users.path, "echo 2 >>f")
    for pid in rig.server_pids():
        os.kill(pid, signal.SIGKILL)
    assert "died" in rig.commit(step).fault.reason
    assert rig.read(rig.commit(users).state, b"f") == b"1\n2\n"
    users.close(force=False)
    rig.run(state, "cat f")
    assert rig.output == "1"


def test_a_shutdown_keeps_what_is_only_in_a_mapping(rig):
    mount = rig.mount(rig.state("echo old >f"), at=rig.new_folder())
    with open(mount.path / "f", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:3] = b"new"
        rig.restart()
        assert rig.read(rig.recovered()[1], b"f") == b"new\n"


def test_the_folders_default_acl_reaches_no_file(store, tmp_path, make_rig):
    os.setxattr(tmp_path, "system.posix_acl_default", ACLS[1])
    rig = make_rig("overlay")
    os.removexattr(tmp_path, "system.posix_acl_default")
    state = rig.run(rig.state(), "touch f")
    assert state.tree.root.xattrs == () and rig.entry(state, b"f").content()[:5] == (0o100644, 0, 0, 1, ())


CRASH = """
import os, sys, msgspec
from pathlib import Path
from tests.fusefs.mounts.rig import sh
from trajfs.mounts import Mounter
from trajfs.state import State
from trajfs.store import Store
store = Store(Path(sys.argv[1]))
mounter = Mounter(store, Path(sys.argv[2]), sys.argv[3])
state = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=State)
mounter.mount(state, seed=b"")
mount = mounter.mount(state, seed=b"", at=Path(sys.argv[4]))
sh(mount.path, "echo 2 >>f")
with store.batch() as batch:
    settled = mount.snapshot(batch, None).state
    batch.commit()
mount.settle(settled)
sh(mount.path, "echo 3 >>f; mv d e; echo mine >id")
os.kill(os.getpid(), 9)
"""


def test_a_crash_keeps_a_users_writes(rig):
    state = rig.state("echo 1 >f; mkdir d; touch d/g", "workspace", {b"id": "uuid"})
    at = rig.new_folder()
    rig.mounter.close()
    command = [sys.executable, "-c", CRASH, rig.store.folder, rig.home, rig.driver, at]
    # The output pipes close only when the servers have died too.
    crashed = subprocess.run(command, input=msgspec.msgpack.encode(state), capture_output=True, cwd=CHECKOUT)
    assert crashed.returncode == -signal.SIGKILL and mounts_under(at), crashed.stderr
    rig.restart()
    assert not mounts_under(at) and len(mounts_under(rig.home)) == 1
    abandoned, recovered = rig.recovered()
    assert abandoned.path == at
    assert rig.read(abandoned.state, b"workspace/f") == b"1\n2\n"
    assert rig.read(recovered, b"workspace/f") == b"1\n2\n3\n"
    assert rig.entry(recovered, b"workspace/e/g") and not rig.entry(recovered, b"workspace/id")
    assert {state.id, abandoned.state.id} == {held.id for held in rig.mounter.held_states()}
    rig.mounter.discard(abandoned)
    rig.restart()
    assert rig.mounter.abandoned() == []


@pytest.mark.parametrize("driver", ["fuse", "overlay"])
def test_a_full_disk_is_a_fault(store, make_rig, driver):
    with small_disk("tmpfs", 4) as small:
        rig = Rig(store, small.folder, driver)
        try:
            snapshot = rig.step(rig.state(), "yes 2>&1 >f || true")
            assert "No space left" in rig.output and snapshot.fault.out_of_space
        finally:
            rig.mounter.close()


@pytest.mark.parametrize("writer", ["yes >f", "dd if=/dev/zero of=f bs=1M oflag=direct"])
def test_a_disk_that_fills_between_two_looks_is_noticed(store, make_rig, monkeypatch, writer):
    require_programs("mkfs.ext4")
    monkeypatch.setattr(janitor, "_TICK_SECONDS", 3600)
    with small_disk("ext4", 32) as small:
        rig = Rig(store, small.folder, "overlay")
        try:
            snapshot = rig.step(rig.state(), f"({writer}) 2>&1 || rm f; sync -f {small.folder}")
            assert "No space left" in rig.output and snapshot.fault is None and snapshot.disk_may_have_filled
        finally:
            rig.mounter.close()


def test_a_roomy_disk_is_not_doubted(overlay):
    assert not overlay.step(overlay.state(), "head -c 1M /dev/zero >f").disk_may_have_filled


def test_a_caller_stands_in_for_root_in_a_workspace_alone(rig):
    caller, mine = (USER.pw_uid, USER.pw_gid), f"{USER.pw_uid}:{USER.pw_gid}"
    script = "echo 1 >old; chmod 600 old; touch theirs; chown 77:78 theirs; cp /usr/bin/id .; chmod 4755 id"
    state, at = rig.state(script, "workspace"), rig.new_folder() / "new/folder"
    mount = rig.mount(state, at=at, caller=caller)
    assert rig.commit(mount).state == state and at.parent.stat().st_uid == USER.pw_uid
    work = f"echo 2 >>old; mkdir d; echo 3 >d/new; chown {mine} d; ! echo >theirs; stat -c %u:%g old d theirs"
    assert users_output(mount, work).split() == [mine, mine, "77:78"]
    assert sh(at, "touch roots; ./id -u") == "0"
    rig.restart()
    after = rig.recovered()[1]
    assert rig.read(after, b"workspace/old") == b"1\n2\n"
    names = (b"old", b"d", b"d/new", b"roots", b"theirs")
    assert [rig.entry(after, b"workspace/" + name).content()[1:3] for name in names] == [(0, 0)] * 4 + [
        (77, 78)
    ]
    assert sh(rig.mount(rig.state(script), at=at, caller=caller).path, "stat -c %u:%g old") == "0:0"


def users_output(mount, script):
    return subprocess.run(
        as_user(["sh", "-c", script]), cwd=mount.path, capture_output=True, text=True
    ).stdout


def test_setuid_works_in_a_step_and_not_in_a_users_mount(rig):
    state = rig.state(
        "cp /usr/bin/id .; chmod 4755 id; mknod null c 1 3; mkdir -m 777 open; echo s >s; chmod 600 s"
    )
    assert users_output(rig.mount(state), "./id -u") == "0\n"
    assert stat.S_IMODE(rig.home.stat().st_mode) == 0o700
    users = rig.mount(state, at=rig.new_folder())
    assert users_output(users, "./id -u; cat s; cat null && echo device; touch open/f") == f"{USER.pw_uid}\n"
    assert rig.entry(rig.commit(users).state, b"open/f").uid == USER.pw_uid


ORDINARY_USER = """
import os, subprocess, sys
from pathlib import Path
import pytest
from msgspec.structs import replace
from tests.fusefs.mounts.rig import Rig, sh
from trajcache.errors import Refused
from trajfs.editor import Editor
from trajfs.store import Store
folder = Path(sys.argv[1])
rig = Rig(Store(folder / "store"), folder, "auto")
assert rig.mounter.driver == "fuse"
with pytest.raises(Refused, match="--driver fuse"):
    Rig(rig.store, folder, "overlay")
state = rig.state("echo 1 >mine; echo 1 >theirs", "workspace")
with rig.store.batch() as batch:
    editor = Editor(batch, state.tree)
    editor.update(b"workspace/theirs", replace(editor.get(b"workspace/theirs"), uid=77, gid=78, mode=0o100666))
    state = replace(state, tree=editor.finish())
    batch.commit()
state = rig.run(state, "cd workspace; unshare -r sh -ec 'echo 2 | tee -a theirs >new; chown 0:0 new; stat -c %u mine'")
assert rig.output == "0"
mount = rig.mount(state, at=rig.new_folder())
assert sh(mount.path, "stat -c %u:%g mine new theirs").split() == [f"{os.getuid()}:{os.getgid()}"] * 2 + ["77:78"]
with open(mount.path / "mine"), pytest.raises(Refused, match="in use"):
    mount.close(force=False)
sh(mount.path, "echo 3 >kept")
rig.restart()
assert not os.listdir(mount.path)
state = rig.recovered()[1]
owners = [rig.entry(state, b"workspace/" + name).content()[1:3] for name in (b"new", b"kept", b"theirs")]
assert owners == [(0, 0), (0, 0), (77, 78)]
for _ in range(2):
    mount = rig.mount(state, at=mount.path)
    assert sh(mount.path, "cat kept") == "3"
    mount.close(force=False)
rig.mounter.close()
assert str(folder) not in Path("/proc/self/mountinfo").read_text() and not rig.server_pids()
"""


def test_an_ordinary_user_is_root_in_the_state():
    with user_folder() as folder:
        subprocess.run(unprivileged(sys.executable, "-c", ORDINARY_USER, folder), cwd=CHECKOUT, check=True)


def test_an_ordinary_user_is_told_when_mounts_could_not_be_undone(store, tmp_path, monkeypatch):
    require_root()
    exists = os.path.exists
    monkeypatch.setattr(os, "geteuid", lambda: USER.pw_uid)
    monkeypatch.setattr(os.path, "exists", lambda path: path != "/etc/mtab" and exists(path))
    with pytest.raises(Refused, match="ln -s /proc/self/mounts /etc/mtab"):
        Rig(store, tmp_path, "auto")


@pytest.mark.parametrize("runtime", ["bwrap", "podman"])
def test_a_container_that_does_nothing_changes_nothing(rig, runtime, tmp_path):
    require_programs(runtime, "ldd", "runc")
    state = rig.state("cp --parents -L /bin/true $(ldd /bin/true | grep -o '/[^ ]*') .; touch -d @1 .")
    mount = rig.mount(state, at=rig.new_folder())
    if runtime == "bwrap":
        command = ["bwrap", "--bind", mount.path, "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/sys"]
    else:
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]
        own = ["--root", tmp_path / "podman", "--storage-driver=vfs", "--cgroup-manager=cgroupfs"]
        command = [
            "podman",
            "--runtime=runc",
            *own,
            "run",
            "--rm",
            "--network=none",
            *limits,
            "--rootfs",
            mount.path,
        ]
    subprocess.run([*command, "/bin/true"], check=True)
    assert "proc" in os.listdir(mount.path)
    assert rig.paths(rig.commit(mount).state) == rig.paths(state) and mount.settled == state
