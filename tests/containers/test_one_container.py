"""A branch behaves as one container does. Each expected output is what `podman exec` gave."""

import os

import pytest

from tests.support import eventually

# A long run sets this to 12, at which the race first showed.
CHURN_SECONDS = float(os.environ.get("TRAJCACHE_TEST_CHURN_SECONDS", 0.6))
CHURN = f"""
import os, time
end = time.monotonic() + {CHURN_SECONDS}
while time.monotonic() < end:
    names = [f"/tmp/passing-{{number}}" for number in range(50)]
    for name in names: open(name, "w").close()
    for name in names: os.remove(name)
"""
SCRIBBLE = "dd if=/dev/urandom of=/disk bs=4k count=1 seek=$((RANDOM % 2000)) conv=notrunc"
CAPPED = {"memory_bytes": 128 << 20}

# The steps, each a script or a script with options, and what the last one prints.
CASES = {
    "files come and go during a step": ([f"echo work > /kept; python3 -c '{CHURN}'", "cat /kept"], "work"),
    "a host name is added": (
        ["echo '127.0.0.1 queue.test' >> /etc/hosts", "getent -s files hosts queue.test | wc -w"],
        "2",
    ),
    "a name server is chosen": (
        ["echo nameserver 192.0.2.1 > /etc/resolv.conf", "cat /etc/resolv.conf"],
        "nameserver 192.0.2.1",
    ),
    "the host name file is edited": (["echo box > /etc/hostname", "cat /etc/hostname"], "box"),
    "the image's time zone counts": (
        ["ln -sf /usr/share/zoneinfo/Asia/Tokyo /etc/localtime", "date -d @0 '+%H %Z'"],
        "09 JST",
    ),
    "no variable that the image did not set": (
        ["env | grep -cE '^(TZ|LANG|SOURCE_DATE_EPOCH|PYTHONHASHSEED)='"],
        "0",
    ),
    "programs see the memory cap": (
        [("cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes", CAPPED)],
        "134217728",
    ),
    "programs see the cap on CPUs": (
        [("cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us | cut -d' ' -f1", {"cpus": 1.5})],
        "150000",
    ),
    "only the greedy child dies": (
        [('head -c 400M /dev/zero | tail; echo "child $?"; sleep 0.3; echo went on', CAPPED)],
        "child 137\nwent on",
    ),
    "shared memory lasts": (["echo kept > /dev/shm/note", "cat /dev/shm/note"], "kept"),
    "a link in /dev lasts": (["ln -s /tmp/log /dev/log", "readlink /dev/log"], "/tmp/log"),
    "a stale pid file is stale": (
        ["echo $$ > /job.pid", "kill -0 $(cat /job.pid) && echo running || echo gone"],
        "gone",
    ),
    "the loopback is in /sys": (["cat /sys/class/net/lo/mtu"], "65536"),
    "process 1 has the same root": (["ischroot; echo $?"], "1"),
}


def take(branch, step):
    script, options = (step, {}) if isinstance(step, str) else step
    return branch.exec(["bash", "-c", script], **options)


@pytest.mark.parametrize("case", CASES)
def test_a_branch_and_its_fork_answer_as_a_container_does(client, debian, case):
    (*earlier, last), expected = CASES[case]
    with client.branch(debian)[0] as branch:
        for step in earlier:
            assert take(branch, step).ok
        with branch.fork()[0] as fork:
            for each in (branch, fork):
                assert take(each, last).stdout.decode().strip() == expected


def test_a_busy_file_does_not_fail_other_steps(client, debian):
    with client.branch(debian)[0] as branch:
        assert take(
            branch, f"head -c 8M /dev/urandom > /disk; while :; do {SCRIBBLE}; done &> /dev/null &"
        ).live
        first = take(branch, "cksum < /disk").stdout
        eventually(lambda: take(branch, "cksum < /disk").stdout != first, "the file changes")
        assert [take(branch, f"echo {word}").stdout for word in ("one", "two")] == [b"one\n", b"two\n"]


def test_an_edit_of_a_generated_file_is_never_another_branchs_hit(client, debian):
    for _ in range(3):
        edited, plain = client.branch(debian, 2, reuse="first")
        with edited, plain:
            edited.sh("echo 127.0.0.9 db >> /etc/hosts")
            assert (edited.sh("grep -c db /etc/hosts").stdout, plain.sh("grep -c db /etc/hosts").stdout) == (
                b"1\n",
                b"0\n",
            )
            assert edited.head() == debian


def test_a_step_that_met_a_cap_is_not_reused(client, debian):
    for _ in range(2):
        result = client.sh(debian, "head -c 400M /dev/zero | tail; true", reuse="first", **CAPPED)
        assert (result.status, result.ending, result.exit_code) == ("executed", "exited", 0)


def test_only_a_recipes_steps_get_the_fixed_variables(client, debian):
    argv = ["sh", "-c", 'echo "$SOURCE_DATE_EPOCH,$TZ" > /seen']
    built = client.realize({"base": debian, "reuse": "first", "steps": [{"argv": argv}]}).state
    assert client.read_file(built, "/seen") == b"315532800,UTC\n"
    assert client.read_file(client.exec(debian, argv, reuse="first").state, "/seen") == b",\n"
    without = {"base": debian, "steps": [{"argv": argv, "env": {"TZ": None}, "cpus": 1}]}
    assert client.read_file(client.realize(without).state, "/seen") == b"315532800,\n"


def test_unsetting_a_variable_is_not_emptying_it(client, debian):
    base = client.realize({"base": debian, "steps": [{"set": {"env": {"MODE": "fast"}}}]}).state
    with client.branch(base, reuse="first")[0] as branch:
        for env, expected in (({}, b"fast\n"), ({"MODE": ""}, b"\n"), ({"MODE": None}, b"")):
            assert branch.exec(["printenv", "MODE"], env=env).stdout == expected
        assert branch.log()[-1].action.env == {b"MODE": None}
