"""What programs expect of a container: its files in /etc and /dev, /sys, process 1, and caps that they can read."""

import contextlib

import pytest

from tests.daemon.sandbox.support import is_running, output, run, run_in_detail, unique_seconds
from tests.podman_support import private_podman
from tests.support import require
from trajcache.actions import Limits
from trajcached.sandbox import Command, TerminalSize

# Each line must print the same here as in podman.
PROBES = """
stat -c '%a %U' /etc/hosts /etc/hostname
echo '127.0.0.9 db.test' >> /etc/hosts; getent hosts db.test
echo other > /etc/hostname; cat /etc/hostname
sed -i s/db/bd/ /etc/hosts 2>&1 | grep -o 'resource busy'
readlink /etc/mtab
ln -s /tmp/syslog /dev/log && readlink /dev/log
python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("/dev/socket")'; stat -c %F /dev/socket
stat -c %a /dev /dev/shm /dev/mqueue
ls /sys /sys/class/net; cat /sys/class/net/lo/mtu; ls /sys/firmware
mkdir /sys/fs/cgroup/memory/own /sys/own 2>/dev/null || echo read-only
cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes cpu.max cpu/cpu.cfs_{quota,period}_us 2>/dev/null
ischroot; echo $?
[ "$(stat -Lc %d:%i /proc/1/root/)" = "$(stat -c %d:%i /)" ] && echo same root
[ "$(stat -Lc %i /proc/1/ns/pid)" = "$(stat -Lc %i /proc/self/ns/pid)" ] && echo same namespace
tr '\\0' '\\n' < /proc/1/environ | grep ^PATH=
echo -n > /proc/1/fd/1 && echo can log
ps -o pid=,ppid=,user= -p 1; grep -c . /proc/1/{comm,stat}; grep -q ' / ' /proc/1/mountinfo && echo mounts
[ "$HOSTNAME" = "$(uname -n)" ] && env | grep -c ^HOSTNAME=
env | grep -cE '^(TZ|LANG|SOURCE_DATE_EPOCH|PYTHONHASHSEED)='
"""
CAPS = Limits(memory_bytes=128 << 20, cpus=1.5)


@pytest.fixture
def with_cgroups(sandboxes):
    require(sandboxes.has_cgroups, "control groups that this user may make")


@pytest.mark.usefixtures("with_cgroups")
def test_programs_find_what_they_find_in_podman(sandboxes, image_root):
    with contextlib.closing(sandboxes.open(image_root, "image")) as image:
        ours = run(image, ["bash", "-c", PROBES], limits=CAPS, fixed_variables=False)
    with private_podman() as podman:
        options = ("--memory=128m", "--cpus=1.5", "--rootfs", image_root)
        theirs = podman.run(*options, "bash", "-c", PROBES + "true")
    assert (ours.out, ours.err) == (theirs, "")
    assert "134217728" in theirs and "150000" in theirs


@pytest.mark.usefixtures("with_cgroups")
def test_programs_can_read_their_caps_as_they_change(sandbox):
    script = """cd /sys/fs/cgroup
        if [ -e cgroup.controllers ]; then cat memory.max cpu.max
        else cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us; fi"""
    for megabytes, cpus in ((128, 1.5), (512, 0.25)):
        seen = output(sandbox, script, limits=Limits(memory_bytes=megabytes << 20, cpus=cpus))
        assert seen.split() == [str(megabytes << 20), str(int(cpus * 100_000)), "100000"]
    assert output(sandbox, script).split()[1] in ("max", "-1")


def test_an_image_has_the_fixed_variables_only_if_asked(image):
    names = lambda **options: {line.split("=")[0] for line in output(image, ["env"], **options).split()}  # noqa: E731
    assert names(fixed_variables=False) == {"PATH", "HOME", "HOSTNAME"}
    assert names(fixed_variables=True) == {
        "PATH",
        "HOME",
        "LANG",
        "TZ",
        "SOURCE_DATE_EPOCH",
        "PYTHONHASHSEED",
    }


def test_any_variable_can_be_unset(sandbox):
    names = [line.split("=")[0].encode() for line in output(sandbox, ["env"]).split()]
    assert output(sandbox, ["env"], env=dict.fromkeys(names)) == ""


def test_edits_of_the_generated_files_stay_out_of_the_state(image, image_root):
    stored = (image_root / "etc/resolv.conf").read_bytes()
    output(image, "echo 'nameserver 192.0.2.1' > /etc/resolv.conf; echo '127.0.0.9 db' >> /etc/hosts")
    assert output(image, "cat /etc/resolv.conf; tail -1 /etc/hosts") == "nameserver 192.0.2.1\n127.0.0.9 db\n"
    assert [(image_root / "etc" / name).read_bytes() for name in ("resolv.conf", "hosts")] == [stored, b""]
    assert not image.is_outdated()


def test_mount_points_leave_their_folders_times_alone(sandboxes, image_root):
    def times():
        return [folder.stat().st_mtime_ns for folder in (image_root, image_root / "etc")]

    before = times()
    sandboxes.open(image_root, "image").close()
    assert times() == before


@pytest.mark.parametrize("change", ["put", "rm /etc/mtab", "rm /.dockerenv"])
def test_a_sandbox_knows_when_a_fresh_one_would_differ(image, image_root, change):
    if change == "put":
        (image_root / "etc/hosts").write_text("127.0.0.9 db\n")
    else:
        output(image, change)
    assert image.is_outdated()


def test_a_step_cannot_change_what_later_ones_inherit(sandbox):
    script = "ulimit -n; nice; grep Cpus_allowed: /proc/self/status"
    before = output(sandbox, script)
    run(sandbox, "prlimit --pid 1 --nofile=50:50; renice -n 5 -p 1; taskset -p 1 1")
    assert output(sandbox, script) == before


def test_a_timeout_ends_what_su_started_and_spares_the_rest(image):
    old, new = unique_seconds(), unique_seconds()
    output(image, f"su nobody -s /bin/sh -c 'setsid sleep {old} &'")
    script = f"su nobody -s /bin/sh -c 'for n in $(seq 60); do setsid sleep {new} & echo; done; wait'"
    assert run_in_detail(image, script, limits=Limits(output_bytes=1)).finish.ending == "output"
    assert (is_running(old), is_running(new)) == (True, False)


def test_a_users_terminal_is_their_own(image):
    shown = bytearray()
    command = Command([b"sh", b"-c", b"stat -c '%U %a' $(tty) > /dev/tty"], user="nobody")
    assert image.start(command, TerminalSize(24, 80)).follow(lambda _, data: shown.extend(data)) == (
        0,
        "exited",
    )
    assert shown == b"nobody 620\r\n"
