"""What a branch keeps from step to step, and what it carries past a closed sandbox."""

import os
import signal
import time

import pytest

from tests.daemon.booted_machine import fuse_servers
from tests.daemon.support import Gate, workspace
from tests.support import eventually
from trajcache.errors import InvalidInput
from trajcached.execution import file_clock

# These tell one mount, and one sandbox, from another.
WHICH = (
    "grep -m1 ' /workspace ' /proc/self/mountinfo | cut -d' ' -f3-; "
    "cut -d' ' -f22 /proc/1/stat; readlink /proc/self/ns/pid"
)
SURVEY = "find . /tmp -printf '%p %y %m %T@\\n' | sort; find . -type f -exec md5sum {} + | sort"


def which(branch):
    """The mount and the sandbox of a branch."""
    mount, sandbox = branch.sh(WHICH, reuse="never").stdout.split(b"\n", 1)
    return mount, sandbox


def pid(target):
    return int(target.sh("echo $$", reuse="never").stdout)


def test_a_kept_mount_equals_a_fresh_one_after_each_kind_of_step(each_driver):
    client = each_driver.client()
    branch, sibling = client.branch(workspace(client, {"d/old": "old"}), 2, reuse="first")
    kept = which(branch)

    def check():
        assert (
            branch.sh(SURVEY, reuse="never").stdout == client.sh(branch.head(), SURVEY, reuse="never").stdout
        )

    sibling.sh("echo one >d/new; rm d/old")
    assert branch.sh("echo one >d/new; rm d/old").status == "hit"
    check()
    made = sibling.sh("echo two >d/new")
    adopted = branch.sh("sed -i s/one/two/ d/new")
    assert (adopted.status, adopted.state) == ("executed", made.state)
    check()
    assert branch.sh("touch d/passing /tmp/passing; rm d/passing /tmp/passing").state == made.state
    check()
    client.write_file(branch, "d/e/put", "put")
    check()
    client.records.run_verifier(branch, ["touch", "trace"], verifier="v", version="1", checked_property="p")
    assert which(branch) == kept
    with pytest.raises(InvalidInput):
        client.write_files(branch, {"dropped": "x", "unique/below": "a file is in the way"})
    check()


def test_idle_sandboxes_and_mounts_are_bounded_and_the_longest_idle_go_first(start_daemon):
    client = start_daemon(config="[limits]\nidle_mounts = 2\nidle_sandboxes = 1").client()
    live, *branches = client.branch(workspace(client), 4)
    live.sh(f"{Gate().sleep} &")
    first, second, third = map(which, branches)
    assert which(branches[2]) == third
    mount, sandbox = which(branches[1])
    assert mount == second[0] and sandbox != second[1]
    assert which(branches[0])[0] != first[0]
    assert live.sh("pgrep -c sleep").stdout == b"1\n"


def test_process_ids_rise_along_a_branch_its_forks_and_its_hits(daemon, client):
    branch, sibling = client.branch(workspace(client), 2, reuse="first")
    busy = "for i in $(seq 40); do /bin/true; done"
    branch.sh(busy)
    after_step = pid(branch)
    assert after_step > 40
    assert pid(sibling) < 40 and sibling.sh(busy).status == "hit" and pid(sibling) >= after_step
    assert pid(branch.fork()[0]) > after_step
    assert 40 < pid(branch.fork(at=1)[0]) <= after_step
    assert pid(branch.fork(at=0)[0]) < 40
    daemon.restart()
    assert pid(branch) > after_step


def test_shared_memory_stays_with_a_branch_and_its_forks_and_is_in_no_state(daemon, client, tmp_path):
    base, show = workspace(client), "cat /dev/shm/note"
    assert not client.sh(base, show, reuse="first").ok
    branch, sibling = client.branch(base, 2, reuse="first")
    word = os.urandom(8).hex()
    write = f"echo {word} | rev >/dev/shm/note; head -c 300K /dev/urandom >/dev/shm/large"
    assert branch.sh(write).state == base
    digest = branch.sh("cat /dev/shm/* | md5sum").stdout
    assert sibling.sh(write).status == "executed"
    assert branch.sh(show).stdout == word[::-1].encode() + b"\n"
    branch.sh("echo later >/dev/shm/note")
    client.space.gc()
    daemon.restart()
    assert branch.sh(show).stdout == branch.fork()[0].sh(show).stdout == b"later\n"
    assert branch.fork(at=1)[0].sh("cat /dev/shm/* | md5sum").stdout == digest
    assert not client.sh(branch.head(), show, reuse="first").ok
    client.export(branch, tmp_path / "bundle.json", format="bundle")
    assert client.space.fsck().is_clean

    branch.sh("rm /dev/shm/*")
    assert client.sh(base, "cat unique", reuse="first").ok and branch.sh("cat unique").status == "hit"


def test_a_recipe_drops_shared_memory_and_is_reused(shared_daemon):
    client = shared_daemon.client()
    commands = ("touch /dev/shm/note one", "ls /dev/shm >seen")
    steps = [{"tool": "sh", "args": {"command": command}} for command in commands]
    recipe = {"base": (base := workspace(client)), "reuse": "first", "steps": steps}
    assert client.read_file(client.realize(recipe), "seen") == b""
    assert client.realize(recipe).status == "hit"
    [branch] = client.branch(base, reuse="first")
    assert branch.sh(commands[0]).status == "executed"
    assert branch.sh("ls /dev/shm").stdout == b"note\n"


@pytest.mark.parametrize("driver", ["overlay", "fuse"])
def test_branches_go_on_after_their_fuse_server_has_died(start_daemon, driver):
    daemon = start_daemon(driver=driver)
    client, gate = daemon.client(), Gate()
    idle, live = client.branch(workspace(client, {"old": "old"}), 2)
    idle.sh("echo idle >new")
    live.sh(f"echo live >new; {gate.sleep} &")
    for server in fuse_servers(daemon.process.pid):
        os.kill(server, signal.SIGKILL)
    eventually(lambda: not fuse_servers(daemon.process.pid), "the servers are gone")
    results = [each.sh("cat old new") for each in (idle, live)]
    assert [(each.stdout, each.lost_processes) for each in results] == [
        (b"oldidle\n", False),
        (b"oldlive\n", True),
    ]
    assert "a FUSE server died" in results[1].reason and not gate.waiting()


def test_a_file_is_newer_than_those_of_the_step_before(each_driver):
    client = each_driver.client()
    [branch] = client.branch(workspace(client))
    for number in range(30):
        branch.exec(["/bin/sh", "-c", f": >file{number:02}"])
    times = [each.mtime_ns for each in client.ls(branch) if each.path.startswith(b"file")]
    assert times == sorted(set(times)) and len(times) == 30


def test_the_file_clock_moves_on_within_a_tick(tmp_path):
    for number in range(50):
        file_clock.move_past(moment_ns := time.time_ns())
        (tmp_path / str(number)).touch()
        assert (tmp_path / str(number)).stat().st_mtime_ns > moment_ns


def test_a_warm_mount_still_sees_each_read_of_entropy(each_driver):
    client = each_driver.client()
    branch, sibling = client.branch(
        client.declare_entropy(workspace(client), {"id": "uuid"}), 2, reuse="first"
    )
    mapping = "python3 -c 'import mmap; print(mmap.mmap((f := open(\"id\")).fileno(), 0, 2, 1)[:])'"
    for command in ("cat id", "head id", mapping, "cp id /tmp/copy; rm /tmp/copy; tail id"):
        own, other = branch.sh(command), sibling.sh(command)
        assert other.status == "executed" and (not own.ok or own.stdout != other.stdout), command
    assert [each.sh("cat unique").status for each in (branch, sibling)] == ["executed", "hit"]
