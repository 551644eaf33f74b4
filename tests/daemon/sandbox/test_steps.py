"""One command in a workspace: its surroundings, its streams and how it ends."""

import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.sandbox.support import is_running, make_workspace, output, run, unique_seconds
from trajcache.errors import InvalidInput, Refused
from trajcached.base.stop import Stop
from trajcached.sandbox import Command, Finish


def test_streams_and_exit_code(sandbox):
    assert run(sandbox, "echo out; echo err >&2; exit 3") == (
        Finish(3, "exited", False, False),
        "out\n",
        "err\n",
    )


def test_merged_streams_keep_their_order(sandbox):
    assert run(sandbox, "echo 1; echo 2 >&2; echo 3 >/dev/stdout", merge_stderr=True)[1:] == ("1\n2\n3\n", "")


def test_any_bytes_pass_through_at_any_size(sandbox):
    generator = random.Random(7)
    for size in (0, 1, 4096, 65535, 65536, 65537, 3 << 20):
        data = generator.randbytes(size)
        ran = run(sandbox, ["tee", "/dev/stderr"], stdin=data)
        assert os.fsencode(ran.out) == os.fsencode(ran.err) == data


def test_input_that_is_never_read_does_not_block(sandbox):
    assert output(sandbox, ["head", "-c", "1"], stdin=b"x" * (1 << 20)) == "x"


def test_output_arrives_while_the_step_runs(sandbox, workspace):
    command = Command([b"sh", b"-c", b"echo waiting; until [ -e answer ]; do sleep 0.01; done"])
    assert sandbox.run(command, lambda *_: (workspace / "workspace/answer").touch()).exit_code == 0


def test_the_environment_is_the_envelope_and_the_command(sandbox):
    assert set(output(sandbox, ["env"], env={b"TZ": b"Asia/Tokyo", b"RAW": b"\xff="}).splitlines()) == {
        "HOME=/root",
        "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LANG=C.UTF-8",
        "TZ=Asia/Tokyo",
        "SOURCE_DATE_EPOCH=315532800",
        "PYTHONHASHSEED=0",
        "RAW=\udcff=",
        *(["TAR_OPTIONS=--no-same-owner"] if os.geteuid() else []),
    }


def test_fixed_surroundings(sandbox):
    script = (
        "echo $$; id; pwd; uname -n; umask; ulimit -c; ulimit -s; date +%Z; ls /proc/$$/fd; yes | head -1"
    )
    expected = (
        "2\nuid=0(root) gid=0(root) groups=0(root)\n/workspace\nlocalhost\n0022\n0\n8192\nUTC\n0\n1\n2\ny\n"
    )
    assert run(sandbox, script)[1:] == (expected, "")


def test_writes_land_in_the_state_or_fail(sandbox, workspace):
    output(sandbox, "echo a > a; echo b > /tmp/b; echo c > ~/c; echo d > /var/tmp/d")
    found = {str(path.relative_to(workspace)): path.read_text() for path in workspace.glob("*/*")}
    assert found == {"workspace/a": "a\n", "tmp/b": "b\n", "root/c": "c\n", "tmp/d": "d\n"}
    for folder in ("/", "/etc", "/usr", "/usr/bin", "/run", "/var", "/sys"):
        assert "Read-only file system" in run(sandbox, ["mkdir", f"{folder}/trajcache-test"]).err


def test_host_programs_find_their_settings(sandbox):
    assert output(sandbox, "echo 1 | awk '{print $1 + 1}'; getent hosts localhost >/dev/null") == "2\n"
    assert output(sandbox, "ls /etc/ssl/certs").split() == sorted(os.listdir("/etc/ssl/certs"))


def test_an_archive_with_foreign_owners_unpacks(sandbox):
    assert output(sandbox, "touch a; tar c --owner=77 --group=77 a | tar xv -C /tmp") == "a\n"


def test_terminals_and_shared_memory_work(sandbox):
    assert output(sandbox, "script -qc tty /dev/null; echo a > /dev/shm/a").strip() == "/dev/pts/0"


@pytest.mark.parametrize(
    ("argv", "cwd", "exit_code", "line"),
    [
        (["absent"], b"", 127, "absent: command not found"),
        (["./absent"], b"", 127, "./absent: No such file or directory"),
        (["/etc/passwd"], b"", 126, "/etc/passwd: Permission denied"),
        (["./foreign"], b"", 126, "./foreign: Exec format error"),
        (["true"], b"/absent", 126, "cannot change to /absent: No such file or directory"),
        (["true", "x" * (1 << 20)], b"", 126, "true: Argument list too long"),
    ],
)
def test_a_command_that_cannot_start_fails_as_in_a_shell(sandbox, argv, cwd, exit_code, line):
    output(sandbox, r"printf '\177ELF\0\0' > foreign; chmod +x foreign")
    assert run(sandbox, argv, cwd=cwd) == (
        Finish(exit_code, "exited", False, False),
        "",
        f"trajcache: {line}\n",
    )


def test_programs_are_found_as_in_a_shell(sandbox):
    output(sandbox, "mkdir a b; touch a/tool; echo 'echo $1; pwd' > b/tool; chmod +x b/tool")
    assert output(sandbox, ["tool", "x"], env={b"PATH": b"../a:../b"}, cwd=b"a") == "x\n/workspace/a\n"


def test_a_signal_is_128_and_its_number(sandbox):
    assert run(sandbox, "kill -TERM $$").finish == Finish(143, "exited", False, False)


@pytest.mark.parametrize(
    "command",
    [
        Command([]),
        Command([b""]),
        Command([b"echo", b"a\0"]),
        Command([b"true"], env={b"A=B": b""}),
        Command([b"true"], env={b"": b""}),
        Command([b"true"], cwd=b"\0"),
        Command([b"true"], user="stranger"),
        Command([b"true"], user="root:strangers"),
        Command([b"true"], user="4294967295"),
    ],
)
def test_a_bad_command_is_refused_and_the_sandbox_goes_on(sandbox, command):
    with pytest.raises(InvalidInput):
        sandbox.run(command, print)
    assert output(sandbox, "echo fine") == "fine\n"


def test_other_users_need_a_root_daemon(sandbox):
    assert output(sandbox, "id -u", user="root") == "0\n"
    if os.geteuid() == 0:
        assert output(sandbox, "id -un", user="nobody") == "nobody\n"
    else:
        with pytest.raises(InvalidInput, match="runs as root"):
            run(sandbox, "true", user="nobody")


def test_cancelling_just_before_a_step_cancels_that_step_only(sandbox, workspace):
    stop = Stop()
    stop.request()
    assert run(sandbox, "touch ran", stops=[stop]).finish == Finish(137, "cancelled", False, False)
    assert output(sandbox, "ls") == ""


@pytest.mark.parametrize("stop", ["cancel", "close"])
def test_another_thread_can_stop_a_step(sandbox, stop):
    seconds = unique_seconds()
    cancellation = Stop()
    stopper = threading.Thread(target=sandbox.close if stop == "close" else cancellation.request)
    command = Command([b"sh", b"-c", f"setsid sleep {seconds} & trap '' TERM; echo up; wait".encode()])
    finish = sandbox.run(command, lambda *_: stopper.start(), stops=[cancellation])
    assert (finish.exit_code, finish.ending, finish.processes_left) == (137, "cancelled", False)
    stopper.join()
    assert not is_running(seconds)


def test_a_callback_that_raises_ends_the_step(sandbox):
    with pytest.raises(ZeroDivisionError):
        sandbox.run(Command([b"yes"]), lambda *_: 1 // 0)
    assert not sandbox.has_processes()


def test_a_closed_sandbox_refuses_steps(sandbox):
    sandbox.close()
    assert not sandbox.has_processes()
    with pytest.raises(Refused, match="closed"):
        run(sandbox, "true")


def test_a_root_that_is_wrong_is_named(sandboxes, workspace):
    with pytest.raises(Refused, match=r"absent.*No such file"):
        sandboxes.open(workspace / "absent", "image")
    shutil.rmtree(workspace / "tmp")
    (workspace / "tmp").symlink_to(workspace / "root")
    with pytest.raises(Refused, match="/tmp is not a folder"):
        sandboxes.open(workspace, "workspace")


def test_many_sandboxes_at_once_stay_apart(sandboxes, tmp_path):
    together = threading.Barrier(24)

    def rollout(number):
        sandbox = sandboxes.open(make_workspace(tmp_path / str(number)), "workspace")
        try:
            output(sandbox, f"touch {number} /dev/shm/{number}")
            together.wait(120)
            return output(sandbox, "set -- /proc/[0-9]*; echo * /dev/shm/* $# processes")
        finally:
            sandbox.close()

    with ThreadPoolExecutor(24) as threads:
        for number, seen in enumerate(threads.map(rollout, range(24))):
            assert seen == f"{number} /dev/shm/{number} 2 processes\n"
