import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CHECKOUT, require_root
from tests.unprivileged import unprivileged, user_folder
from trajcached.doctor import machine_checks
from trajcached.doctor.machine_checks import Machine

USER = 1000


def doctor(*arguments, cwd=None, **env):
    command = [sys.executable, "-P", "-m", "trajcache.cli", "doctor", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True)


@pytest.fixture
def root(tmp_path):
    """Stands for /dev, /proc and /etc. Call it to put a file there."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    return write


def test_this_machine_and_both_drivers_pass_with_no_daemon(tmp_path):
    require_root()
    done = doctor("--json", "--store", tmp_path / "store", TMPDIR=str(tmp_path))
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], done.stderr) == (0, True, "")
    for driver in ("fuse driver", "overlay driver"):
        assert [result["outcome"] for result in report["sections"][driver]] == ["pass"] * 29
    assert not list(tmp_path.iterdir())
    assert str(tmp_path) not in Path("/proc/self/mounts").read_text()


def test_an_ordinary_user_passes_on_the_fuse_driver_within_its_limits():
    with user_folder() as home:
        command = unprivileged(sys.executable, "-m", "trajcached.doctor", "--json", "--store", home / "store")
        report = json.loads(subprocess.check_output(command, cwd=home))
    assert list(report["sections"]) == ["machine", "fuse driver"]
    short = [result["check"] for result in report["sections"]["fuse driver"] if result["outcome"] != "pass"]
    assert short == ["owners survive", "devices survive"]
    [checkpoints] = [each for each in report["sections"]["machine"] if each["check"] == "checkpoints"]
    assert checkpoints["outcome"] == "warn" and "runs as root" in checkpoints["detail"]


def test_it_works_where_the_daemon_cannot_start(tmp_path):
    (tmp_path / "format").write_text("99\n")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/pyfuse3.py").write_text("raise ImportError('libfuse3.so.3: no such file')")
    done = doctor("--store", tmp_path, PATH="", PYTHONPATH=str(tmp_path / "broken"))
    assert (done.returncode, done.stderr) == (1, "")
    for fault, fix in [
        ("fail   pyfuse3: ImportError: libfuse3", "libfuse3-dev"),
        ("fail   bubblewrap: bwrap is not on PATH", "apt install bubblewrap"),
        ("fail   a trial sandbox: bubblewrap is missing", "faults above"),
        ("fusermount3 is not on PATH", "apt install fuse3"),
        ("warn   slirp4netns", "apt install slirp4netns"),
        ("warn   skopeo", "apt install skopeo"),
        ("fail   store folder: it has format 99", "upgrade TrajCache"),
    ]:
        assert re.search(f"{fault}.*\n +to fix: .*{fix}", done.stdout)


def test_a_backend_in_the_working_folder_is_checked_but_shadows_nothing(tmp_path):
    shutil.copy(CHECKOUT / "examples/remote_backend.py", tmp_path)
    (tmp_path / "msgspec.py").write_text("raise SystemExit('shadowed')")
    done = doctor("--backend", "remote_backend:ServiceBackend", cwd=tmp_path)
    assert done.returncode == 0 and "limit  hard links survive" in done.stdout
    (tmp_path / "lying.py").write_text(
        "from remote_backend import *\nclass B(ServiceBackend): limits = set()"
    )
    done = doctor("--backend", "lying:B", cwd=tmp_path)
    assert done.returncode == 1 and "fail   owners survive: 'theirs' has uid 0, not 1234" in done.stdout
    done = doctor("--backend", "absent")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    ("check", "path", "bad", "good", "outcome", "fix"),
    [
        ("kernel", "proc/sys/kernel/osrelease", "5.4.0-1-aws", "5.12.0", "fail", "5.12"),
        ("other_users", "etc/fuse.conf", "#user_allow_other", "user_allow_other", "warn", "/etc/fuse.conf"),
        ("user_namespaces", "proc/sys/user/max_user_namespaces", "0", "9", "fail", "namespaces=15000"),
        ("user_namespaces", "proc/sys/kernel/unprivileged_userns_clone", "0", "1", "fail", "clone=1"),
        (
            "user_namespaces",
            "proc/sys/kernel/apparmor_restrict_unprivileged_userns",
            "1",
            "0",
            "warn",
            "ns=0",
        ),
        ("fusermount", "proc/self/status", "NoNewPrivs:\t1", "NoNewPrivs:\t0", "fail", "NoNewPrivileges"),
    ],
)
def test_a_setting_that_stops_an_ordinary_user(tmp_path, root, check, path, bad, good, outcome, fix):
    look = getattr(Machine(tmp_path, tmp_path, USER), check)
    root(path, bad + "\n")
    assert look().outcome == outcome and fix in look().fix
    root(path, good + "\n")
    assert look().outcome == "pass"


def test_an_overlay_module_that_loads_on_first_use_is_no_fault(tmp_path, root, monkeypatch):
    def load_and_fail(*_):
        root("proc/filesystems", "nodev\toverlay\n")
        raise OSError

    root("proc/filesystems", "\text4\n")
    monkeypatch.setattr(machine_checks, "mount_overlay", load_and_fail)
    assert Machine(tmp_path, tmp_path, 0).overlayfs().outcome == "pass"


def test_missing_devices_and_modules(tmp_path, root):
    machine = Machine(tmp_path, tmp_path, 0)
    assert "modprobe fuse" in machine.fuse_device().fix
    assert "modprobe overlay" in machine.overlayfs().fix
    assert "modprobe tun" in machine.step_network().fix
    assert "as root" in Machine(tmp_path, tmp_path, USER).overlayfs().fix


@pytest.mark.parametrize(
    ("kind", "outcome"), [("nfs4", "fail"), ("fuse.sshfs", "fail"), ("tmpfs", "warn"), ("xfs", "pass")]
)
def test_the_stores_filesystem(tmp_path, root, kind, outcome):
    root("proc/self/mountinfo", re.sub(r" - \S+", f" - {kind}", Path("/proc/self/mountinfo").read_text()))
    assert Machine(tmp_path / "not/yet/made", tmp_path).store_filesystem().outcome == outcome


def test_a_store_with_no_room_or_no_place(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert Machine(tmp_path / "file/store").store_folder().outcome == "fail"
    monkeypatch.setattr(machine_checks, "_LOW_SPACE_BYTES", 1 << 62)
    monkeypatch.setattr(machine_checks, "_NO_SPACE_BYTES", 0)
    assert Machine(tmp_path).free_space().outcome == "warn"
    monkeypatch.setattr(machine_checks, "_NO_SPACE_BYTES", 1 << 61)
    assert Machine(tmp_path).free_space().outcome == "fail"
