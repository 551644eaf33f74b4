"""Short runs of benchmarks/crashes.py, and the cases that chance would seldom reach."""

import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from msgspec import msgpack

from tests.daemon.booted_machine import fuse_servers, mounts_under, small_disk
from tests.daemons import Daemon
from tests.support import CHECKOUT, eventually, require_programs, require_root
from trajcache.errors import LimitExceeded
from trajcached.tables.journal import Journal
from trajcached.tables.ledger import Writes


@pytest.mark.parametrize("options", ["--driver=overlay --full-disk=ext4", "--driver=fuse"])
def test_kills_under_load_lose_nothing(options):
    require_root()
    require_programs("mkfs.ext4")
    command = [sys.executable, "-m", "benchmarks.crashes", "--kills=2", *options.split()]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "kills of a daemon: 1\nkills of a FUSE server: 1\n" in done.stdout


def test_a_full_disk_refuses_work_and_loses_none(tmp_path):
    require_root()
    large = os.urandom(20 << 20)  # more than the reserve, which lets small work through for a while
    (tmp_path / "large").write_bytes(large)
    daemon = Daemon()
    with small_disk("tmpfs", 256) as disk:
        (disk.folder / "store").mkdir()
        daemon.store.symlink_to(disk.folder / "store")
        with daemon:
            client = daemon.client()
            base = client.write_file(client.empty(), "file", "kept").state
            (client.mount(base, daemon.folder / "bench") / "note").write_text("unsaved")
            (client.mount(base, daemon.folder / "wide") / "large").write_bytes(large)
            disk.fill()
            for work in (
                lambda: client.import_path(tmp_path),
                lambda: client.write_file(base, "large", large),
                lambda: client.commit(daemon.folder / "wide"),
            ):
                with pytest.raises(LimitExceeded, match=r"full|No space|free"):
                    work()
            # The filesystem fails a step, unless the disk guard has stopped it first.
            try:
                result = client.sh(base, "head -c 30M /dev/urandom > large")
            except LimitExceeded as error:
                assert re.search(r"full|No space|free", str(error))
            else:
                assert (result.ending, result.state, result.ok) == ("disk", base, False)
            for signal_number in (signal.SIGKILL, signal.SIGTERM):
                daemon.stop(signal_number)
                disk.fill()
                daemon.start()
                client = daemon.client()
                [recovered] = client.tags()
                assert [client.read_file(recovered, name) for name in ("file", "note")] == [
                    b"kept",
                    b"unsaved",
                ]
                disk.fill()
            disk.free()
            eventually(lambda: not client.space.usage().refusal, "the daemon has seen the room")
            assert client.ls(client.import_path(tmp_path))[0].size == len(large)
            daemon.restart()
            [wide] = set(client.tags()) - {recovered}
            assert client.read_file(wide, "large") == large
            assert client.space.fsck().is_clean
            eventually(lambda: (daemon.store / "reserve").stat().st_size == 16 << 20, "the reserve is back")


@pytest.mark.parametrize("driver", ["overlay", "fuse"])
def test_a_mount_whose_server_died_can_still_be_committed(start_daemon, driver):
    require_root()
    daemon = start_daemon(driver=driver)
    client = daemon.client()
    mount = client.mount(client.write_file(client.empty(), "file", "kept").state)
    (mount / "note").write_text("unsaved")
    for pid in fuse_servers(daemon.process.pid):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not fuse_servers(daemon.process.pid), "the servers are gone")
    state = mount.commit().state
    mount.unmount()
    with client.mount(state) as again:
        assert [(again / name).read_text() for name in ("file", "note")] == ["kept", "unsaved"]


def test_a_power_cut_loses_no_executed_step_and_no_private_write():
    require_root()
    require_programs("mkfs.ext4")
    daemon = Daemon()
    with small_disk("ext4", 128) as disk:
        (disk.folder / "store").mkdir()
        daemon.store.symlink_to(disk.folder / "store")
        with daemon:
            client = daemon.client()
            [branch] = client.branch(client.declare_entropy(client.empty(), {"id": "uuid"}))
            for command in ("echo one >file", "echo mine >id", "echo two >>file", "cat file"):
                head = branch.sh(command).state
            daemon.stop(signal.SIGKILL)
            disk.cut_power()
            daemon.start()
            assert (branch.head(), len(branch.log())) == (head, 4)
            assert branch.sh("cat file id").stdout == b"one\ntwo\nmine\n"
            assert client.space.fsck().is_clean


def test_a_commit_lands_with_its_tag(daemon):
    """Its mount then counts as saved, so a kill between the two would leave the writes with no name."""
    client = daemon.client()
    with client.mount(client.empty()) as mount:
        (mount / "note").write_text("saved")
        state = mount.commit(tag="with-its-commit").state
    with closing(Journal(daemon.store)) as journal:
        changes = [msgpack.decode(record, type=tuple[int, Writes])[1] for record in journal.leftovers()]
    landed = next(writes for writes in changes if ("states", state.raw) in writes)
    assert ("tags", b"with-its-commit") in landed


def test_256_mounts_at_once(each_driver):
    client = each_driver.client()
    base = client.write_file(client.empty(), "file", "shared").state
    mounts = [client.mount(base, each_driver.folder / "many" / str(number)) for number in range(256)]
    assert len(mounts_under(each_driver.folder / "many")) == 256
    for mount in mounts:
        with open(mount / "file", "a") as file:
            file.write(mount.path.name)
    assert [(mount / "file").read_text() for mount in mounts] == [f"shared{number}" for number in range(256)]
    assert client.read_file(mounts[200].commit().state, "file") == b"shared200"
    for mount in mounts:
        mount.unmount(discard=True)
    assert not mounts_under(each_driver.folder / "many")
