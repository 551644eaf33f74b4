import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.daemon.sandbox.support import run
from tests.support import require, require_root
from trajcache.actions import Limits
from trajcached.sandbox import Sandboxes
from trajcached.sandbox.cgroups import own_groups
from trajcached.sandbox.inside import linux
from trajfs.mounts.kernel import parse_mounts


def test_own_folders_under_version_1():
    memberships = "8:pids:/\n4:cpu,memory:/docker/abc/job\n1:name=systemd:/\n"
    mountinfo = (
        "40 36 0:36 /docker/abc /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,cpu,memory\n"
        "41 36 0:36 /other /mnt/other rw - cgroup cgroup rw,cpu,memory\n"
        "44 36 0:40 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids\n"
    )
    folders = own_groups(memberships, parse_mounts(mountinfo.encode()))
    assert (folders["memory"], folders["pids"]) == (
        Path("/sys/fs/cgroup/memory/job"),
        Path("/sys/fs/cgroup/pids"),
    )


def test_own_folder_under_version_2():
    mountinfo = (
        "1 1 8:1 / / rw - ext4 /dev/a rw\n35 24 0:30 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate\n"
    )
    assert own_groups("0::/system.slice/a.service\n", parse_mounts(mountinfo.encode())) == {
        "": Path("/sys/fs/cgroup/system.slice/a.service")
    }


def test_a_hierarchy_may_be_mounted_at_a_path_with_a_space():
    mounts = parse_mounts(rb"35 24 0:30 / /my\040groups rw - cgroup2 cgroup2 rw")
    assert own_groups("0::/a\n", mounts) == {"": Path("/my groups/a")}


def test_a_passing_mount_is_not_chosen():
    usual = "36 1 0:36 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids\n"
    passing = "90 1 0:36 / /run/passing rw - cgroup cgroup rw,pids\n"
    for mountinfo in (usual + passing, passing + usual):
        assert own_groups("8:pids:/a\n", parse_mounts(mountinfo.encode())) == {
            "pids": Path("/sys/fs/cgroup/pids/a")
        }


def test_a_mount_whose_name_is_not_utf_8_does_no_harm(tmp_path):
    require_root()
    folder = bytes(tmp_path) + b"/caf\xe9"
    os.mkdir(folder)
    program = (
        "from trajcached.sandbox.cgroups import Groups; (found := Groups.if_writable()) and found.close()"
    )
    script = 'mount -t tmpfs none "$0" && exec "$1" -c "$2"'
    subprocess.run(["unshare", "--mount", "sh", "-c", script, folder, sys.executable, program], check=True)


def test_steps_go_on_when_every_cgroup_mount_has_gone(workspace, tmp_path):
    require_root()

    def check():
        linux.unshare(linux.NEW_MOUNTS)
        linux.restrict("/", 0)
        with contextlib.closing(Sandboxes(tmp_path / "scratch")) as sandboxes:
            require(sandboxes.has_cgroups, "control groups that this user may make")
            subprocess.run(["umount", "--lazy", "--no-mtab", "/sys/fs/cgroup"], check=True)
            for _ in range(6):  # more than are ready
                with contextlib.closing(sandboxes.open(workspace, "workspace")) as sandbox:
                    ran = run(sandbox, "true & true & wait", limits=Limits(processes=1))
                    assert ran.finish.cap_reached == "processes"

    with ThreadPoolExecutor(1) as thread:
        thread.submit(check).result()
