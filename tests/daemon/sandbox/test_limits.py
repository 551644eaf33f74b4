"""Each cap holds and is named. An ordinary user has no control groups, so there they test polling."""

import contextlib
import os

import pytest

from tests.daemon.sandbox.support import is_running, output, python, run, unique_seconds
from trajcache.actions import Limits
from trajcache.errors import Refused
from trajcached.sandbox import Finish

HOG = "import time; held = b'x' * (80 << 20); time.sleep(999)"
SMALL = Limits(memory_bytes=40 << 20, processes=8, timeout_seconds=120)


def test_timeout(sandbox):
    seconds = unique_seconds()
    ran = run(sandbox, f"setsid sleep {seconds} & sleep {seconds}", limits=Limits(timeout_seconds=0.05))
    assert ran.finish == Finish(124, "timeout", False, False)
    assert not is_running(seconds)


def test_timeout_of_a_stopped_step(sandbox):
    assert run(sandbox, "kill -STOP $$", limits=Limits(timeout_seconds=0.05)).finish.ending == "timeout"


def test_output_is_cut_at_the_cap(sandbox):
    assert run(sandbox, ["yes"], limits=Limits(output_bytes=5)) == (
        Finish(137, "output", False, False),
        "y\ny\ny",
        "",
    )
    assert output(sandbox, "printf 12345", limits=Limits(output_bytes=5)) == "12345"
    assert run(sandbox, "printf 123; printf 456 >&2", limits=Limits(output_bytes=5)).finish.ending == "output"


def test_bytes_written(sandbox, workspace):
    file = workspace / "workspace/file"
    file.touch()
    script = "while :; do echo 12345678 >> file; sleep 0.01; done"
    ran = run(sandbox, script, limits=Limits(written_bytes=20), written=lambda: file.stat().st_size)
    assert ran.finish == Finish(137, "disk", False, False)


def test_memory(sandbox):
    assert run(sandbox, python(HOG), limits=SMALL).finish == Finish(
        137, "memory", False, False, cap_reached="memory"
    )
    assert output(sandbox, python("print(len(b'x' * (80 << 20)) >> 20)")) == "80\n"


def test_only_the_greedy_child_dies_at_the_memory_cap(sandbox):
    bystander = unique_seconds()
    ran = run(sandbox, f'sleep {bystander} & /usr/bin/python3 -IS -c "{HOG}"; echo child $?', limits=SMALL)
    assert (ran.finish, ran.out) == (Finish(0, "exited", False, True, cap_reached="memory"), "child 137\n")
    assert is_running(bystander)
    assert run(sandbox, "true", limits=SMALL).finish.cap_reached == ""


def test_shared_memory_counts(sandbox):
    ran = run(sandbox, "exec 3> /dev/shm/hog; rm /dev/shm/hog; exec cat /dev/zero >&3", limits=SMALL)
    assert (ran.finish.ending, ran.finish.cap_reached) == ("memory", "memory")


def test_a_cap_below_present_use_is_refused(sandboxes, sandbox):
    if not sandboxes.has_cgroups:
        pytest.skip("polled caps take hold at the next poll")
    output(sandbox, python("import os, time; held = b'x' * (80 << 20); os.fork() or time.sleep(999)"))
    with pytest.raises(Refused, match="already uses"):
        run(sandbox, "true", limits=SMALL)
    with pytest.raises(Refused, match="already has 1 processes"):
        run(sandbox, "true", limits=Limits(processes=1))
    assert run(sandbox, "true").finish == Finish(0, "exited", False, True)


def test_cached_files_do_not_count(sandbox, workspace):
    with (workspace / "workspace/holes").open("wb") as file:
        file.truncate(80 << 20)
    assert output(sandbox, "cat holes | wc -c", limits=SMALL) == f"{80 << 20}\n"


def test_processes(sandbox):
    assert output(sandbox, "for n in 1 2 3 4 5 6 7; do sleep 0.1 & done; wait", limits=SMALL) == ""
    program = """
import os, time
for count in range(20):
    try:
        os.fork() or time.sleep(999)
    except BlockingIOError:
        break
os.kill(-1, 9)
print(count)
"""
    ran = run(sandbox, python(program), limits=SMALL)
    assert (ran.finish.ending, ran.finish.cap_reached, ran.out) == ("exited", "processes", "7\n")


@pytest.mark.parametrize("limits", [Limits(memory_bytes=1), Limits(processes=0)])
def test_a_cap_that_nothing_fits_in_is_named(sandbox, limits):
    ending = run(sandbox, ["sleep", "999"], limits=limits).finish.ending
    assert ending == ("memory" if limits.memory_bytes else "processes")


def test_huge_caps_are_no_caps(sandbox):
    assert output(sandbox, "echo fine", limits=Limits(1e30, 2**64, 2**64, 2**64, 2**64)) == "fine\n"


def test_a_breach_is_not_held_against_later_sandboxes(sandboxes, workspace):
    for number in range(12):
        with contextlib.closing(sandboxes.open(workspace, "workspace")) as sandbox:
            if number == 0:
                assert run(sandbox, python(HOG), limits=SMALL).finish.ending == "memory"
            else:
                assert run(sandbox, "true", limits=SMALL).finish.ending == "exited"


def test_control_groups_stay_beneath_the_daemons_own(sandboxes, sandbox):
    seconds = unique_seconds()
    output(sandbox, f"sleep {seconds} &")
    with (
        os.popen(f"cat /proc/$(pgrep -fx 'sleep {seconds}')/cgroup") as theirs,
        open("/proc/self/cgroup") as ours,
    ):
        pairs = list(zip(theirs.read().split(), ours.read().split(), strict=True))
    assert all(step.startswith(daemon.removesuffix("/daemon")) for step, daemon in pairs)
    assert any(step != daemon for step, daemon in pairs) == sandboxes.has_cgroups


def test_the_cap_on_cpus_holds(sandboxes, sandbox):
    if not sandboxes.has_cgroups:
        assert output(sandbox, ["nproc"], limits=Limits(cpus=0.5)) == "1\n"
        assert output(sandbox, ["nproc"]) == f"{len(os.sched_getaffinity(0))}\n"
        return
    throttled = (
        "cat /sys/fs/cgroup/cpu.stat /sys/fs/cgroup/cpu/cpu.stat 2>/dev/null | sed -n 's/nr_throttled //p'"
    )
    before = int(output(sandbox, throttled))
    output(sandbox, python("import time\nwhile time.process_time() < 0.04: pass"), limits=Limits(cpus=0.1))
    assert int(output(sandbox, throttled)) > before
