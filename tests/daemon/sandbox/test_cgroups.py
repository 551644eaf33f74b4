from pathlib import Path

from trajcached.sandbox.cgroups import own_groups


def test_own_folders_under_version_1():
    memberships = "8:pids:/\n4:cpu,memory:/docker/abc/job\n1:name=systemd:/\n"
    mountinfo = (
        "40 36 0:36 /docker/abc /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,cpu,memory\n"
        "41 36 0:36 /other /mnt/other rw - cgroup cgroup rw,cpu,memory\n"
        "44 36 0:40 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids\n"
    )
    folders = own_groups(memberships, mountinfo)
    assert (folders["memory"], folders["pids"]) == (
        Path("/sys/fs/cgroup/memory/job"),
        Path("/sys/fs/cgroup/pids"),
    )


def test_own_folder_under_version_2():
    mountinfo = (
        "1 1 8:1 / / rw - ext4 /dev/a rw\n35 24 0:30 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate\n"
    )
    assert own_groups("0::/system.slice/a.service\n", mountinfo) == {
        "": Path("/sys/fs/cgroup/system.slice/a.service")
    }


def test_a_passing_mount_is_not_chosen():
    usual = "36 1 0:36 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids\n"
    passing = "90 1 0:36 / /run/passing rw - cgroup cgroup rw,pids\n"
    for mountinfo in (usual + passing, passing + usual):
        assert own_groups("8:pids:/a\n", mountinfo) == {"pids": Path("/sys/fs/cgroup/pids/a")}
