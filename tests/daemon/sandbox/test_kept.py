"""One sandbox that serves a whole branch: commands side by side, freezing, and what lasts outside the state."""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.sandbox.support import is_running, output, python, run, run_in_detail, unique_seconds
from tests.support import eventually
from trajcache.actions import Limits
from trajcache.errors import Refused, Unavailable
from trajcached.base.stop import Stop
from trajcached.sandbox import Command, TerminalSize

DESCRIBE_VOLATILE = """
find /dev/ /dev/shm/ -xdev ! -type c ! -name pts ! -name mqueue -printf '%p %M %n %l\\n' | sort
find /dev/shm/ -mindepth 1 -printf '%p %T@\\n' | sort
find /dev/shm/ /etc/hosts /etc/hostname /etc/resolv.conf -type f -size -9M -exec cksum {} + | sort
find /dev/shm/ -type f -printf '%p %s %b\\n' | sort
"""


def until(name):
    return f"until [ -e {name} ]; do sleep 0.01; done"


@contextlib.contextmanager
def beside(sandbox, workspace, script, **options):
    """A command that has run `script`, and goes on until it is stopped."""
    stop, started = Stop(), workspace / "workspace" / unique_seconds()
    with ThreadPoolExecutor(1) as thread:
        script = f"{script}; touch {started.name}; sleep 999"
        result = thread.submit(run_in_detail, sandbox, script, stops=[stop], **options)
        try:
            eventually(started.exists, "the command runs")
            yield result
        finally:
            stop.request()


def test_commands_run_at_the_same_time(sandbox):
    scripts = [
        f"touch {number}; {until((number + 1) % 6)}; echo {number}; exit {number}" for number in range(6)
    ]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda script: run_in_detail(sandbox, script), scripts))
    assert [(ran.finish.exit_code, ran.out) for ran in results] == [(n, f"{n}\n") for n in range(6)]
    assert all(ran.finish.disturbed for ran in results)
    assert not sandbox.has_processes()
    assert not run_in_detail(sandbox, "true").finish.disturbed


def test_stopping_a_command_ends_its_own_daemons_and_no_others(sandbox, workspace):
    first, second, late = unique_seconds(), unique_seconds(), unique_seconds()
    with beside(
        sandbox, workspace, f"(setsid sleep {first} &); ({until('go')}; setsid sleep {late} &) & true"
    ):
        with beside(sandbox, workspace, f"(setsid sleep {second} &); touch go") as inner:
            eventually(lambda: all(map(is_running, (first, second, late))), "all daemons run")
        assert inner.result().finish.ending == "cancelled"
        assert [is_running(seconds) for seconds in (first, second, late)] == [True, False, True]
        assert run(sandbox, "sleep 999", limits=Limits(timeout_seconds=0.05)).finish.ending == "timeout"
        assert is_running(first)
    assert not sandbox.has_processes()


def test_overlapping_commands_must_agree(sandbox, workspace):
    capped = Limits(memory_bytes=200 << 20)
    with beside(sandbox, workspace, "true", limits=capped):
        with pytest.raises(Refused, match="same network"):
            run(sandbox, "true", network=True, limits=capped)
        with pytest.raises(Refused, match="same caps"):
            run(sandbox, "true")
        assert output(sandbox, "echo read", network=None, keep_caps=True) == "read\n"
    assert output(sandbox, "echo free") == "free\n"


def test_cpu_time_is_the_commands_own(sandbox):
    spin = python("import time\nwhile time.process_time() < 0.1: pass")
    busy = run_in_detail(sandbox, ["sh", "-c", '"$@"; true', "-", *spin]).finish.cpu_ns
    assert busy >= 90e6
    assert run_in_detail(sandbox, ["sleep", "0.1"]).finish.cpu_ns < busy


def test_nothing_runs_while_frozen_and_no_parent_notices(sandbox, workspace):
    program = """
import os
if os.fork() == 0:
    if (child := os.fork()) == 0:
        while not os.path.exists("stop"):
            with open("log", "a") as log:
                log.write("x")
        os._exit(7)
    status = os.waitpid(child, os.WUNTRACED)[1]
    open("exited-%s" % (os.WIFEXITED(status) and os.WEXITSTATUS(status)), "w")
"""
    output(sandbox, python(program))
    log = workspace / "workspace/log"
    for _ in range(3):
        size = log.stat().st_size if log.exists() else 0
        eventually(lambda size=size: log.exists() and log.stat().st_size > size, "the writer runs")
        with sandbox.frozen(), sandbox.frozen():
            size = log.stat().st_size
            assert sandbox.has_processes()
            assert sandbox.last_pid() == 4
            time.sleep(0.02)
            assert log.stat().st_size == size
    output(sandbox, "touch stop")
    eventually((workspace / "workspace/exited-7").exists, "the parent saw only an exit")


def test_a_stopped_process_stays_stopped_after_a_freeze(sandbox):
    output(sandbox, "sleep 999 & kill -STOP $!")
    with sandbox.frozen():
        pass
    assert output(sandbox, "cut -d' ' -f3 /proc/3/stat") == "T\n"


def test_a_command_waits_for_the_thaw(sandbox):
    output(sandbox, "sleep 999 &")
    results = []
    waiting = threading.Thread(target=lambda: results.append(output(sandbox, "echo ran")))
    with sandbox.frozen():
        waiting.start()
        waiting.join(0.05)
        assert not results
    waiting.join()
    assert results == ["ran\n"]


def test_the_process_id_counter_only_rises(sandbox):
    assert run_in_detail(sandbox, "/bin/true; /bin/true; :").finish.last_pid == sandbox.last_pid() == 4
    sandbox.raise_last_pid(500)
    sandbox.raise_last_pid(100)
    assert output(sandbox, "echo $$") == "501\n"
    sandbox.raise_last_pid(2**40)
    assert output(sandbox, "echo $$") == "502\n"


@pytest.mark.parametrize(
    ("make", "remove"),
    [
        ("ipcmk -M 10", "ipcrm -a"),
        ("ipcmk -S 1", "ipcrm -a"),
        ("ipcmk -Q", "ipcrm -a"),
        ("touch /dev/mqueue/q", "rm /dev/mqueue/q"),
    ],
)
def test_ipc_objects_count_as_processes(sandbox, make, remove):
    assert run(sandbox, make).finish.processes_left
    assert sandbox.has_processes()
    finish = run_in_detail(sandbox, remove).finish
    assert finish.disturbed
    assert not finish.processes_left


def test_a_port_that_lingers_disturbs_the_next_command(sandbox):
    program = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
client = socket.create_connection(("127.0.0.1", 8000))
server.accept()[0].close()
client.recv(1)
"""
    assert not run_in_detail(sandbox, python(program)).finish.disturbed
    assert "port" in run_in_detail(sandbox, "true").finish.disturbed


def test_a_port_that_lingers_only_once_its_forwarded_connection_closes_disturbs_too(sandbox):
    serve = "import socket; s = socket.create_server(('127.0.0.1', 8000)); s.accept()"
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(run, sandbox, python(serve))

        def connect():
            with contextlib.suppress(ConnectionRefusedError):
                return sandbox.connect(8000)

        with eventually(connect, "it listens"):
            serving.result()
            sandbox.link.ask("census")  # the keeper has let go of the command
    assert "port" in run_in_detail(sandbox, "true").finish.disturbed


@pytest.mark.parametrize("path", ["/dev/pts", "/dev/pts/ptmx", "/dev/mqueue"])
def test_a_changed_mode_in_the_kernels_folders_disturbs_the_next_command(sandbox, path):
    assert not run_in_detail(sandbox, ["chmod", "700", path]).finish.disturbed
    assert "mode" in run_in_detail(sandbox, "true").finish.disturbed


def test_passing_files_leave_no_volatile_files(sandbox):
    output(sandbox, "touch /dev/shm/a /dev/b /etc/hosts; rm /dev/shm/a /dev/b")
    assert not sandbox.has_volatile_files()


@pytest.mark.parametrize("seed", range(6))
def test_volatile_files_move_to_a_fresh_sandbox(sandboxes, sandbox, workspace, seed):
    edits = [
        "echo 127.0.0.9 db >> /etc/hosts",
        "echo options ndots:1 > /etc/resolv.conf",
        "chmod 600 /etc/hostname",
        "chmod 700 /dev/shm",
        "mkdir -p /dev/shm/a/b; head -c 3000000 /dev/urandom > /dev/shm/a/b/c; chmod 0 /dev/shm/a/b/c /dev/shm/a",
        "echo x > /dev/shm/one; ln /dev/shm/one /dev/shm/two; touch -d @5 /dev/shm/one",
        "truncate -s 50G /dev/shm/sparse; echo end >> /dev/shm/sparse",
        "ln -s /etc/passwd /dev/shm/link; mkfifo /dev/shm/\"$(printf 'f\\377')\"",
        "rm /dev/core; ln -sfn /tmp/log /dev/log",
        "ln -sfn /dev/null /dev/stdin",
    ]
    random.Random(0).shuffle(edits)
    for edit in edits[seed::5] if seed < 5 else edits:
        output(sandbox, edit)
        assert sandbox.has_volatile_files()
    described = run_in_detail(sandbox, DESCRIBE_VOLATILE)
    assert described.finish.disturbed
    saved = b"".join(sandbox.save_volatile_files())
    with contextlib.closing(sandboxes.open(workspace, "workspace")) as fresh:
        assert not fresh.has_volatile_files()
        fresh.restore_volatile_files(saved[start : start + 999] for start in range(0, len(saved), 999))
        assert output(fresh, DESCRIBE_VOLATILE) == described.out
        assert b"".join(fresh.save_volatile_files()) == saved


def test_damaged_volatile_files_are_an_error(sandbox):
    with pytest.raises(Unavailable, match="cut short"):
        sandbox.restore_volatile_files([b"junk"])


def test_a_dead_sandbox_says_so_and_still_gives_its_files(sandbox):
    output(sandbox, "echo kept > /dev/shm/note; sleep 999 &")
    assert sandbox.is_alive()
    os.kill(sandbox.link.pid, signal.SIGKILL)
    eventually(lambda: not sandbox.is_alive(), "it is seen dead")
    with sandbox.frozen():
        assert not sandbox.has_processes()
    assert b"kept" in b"".join(sandbox.save_volatile_files())
    assert run(sandbox, "true").finish.ending == "fault"


def test_commands_leave_no_descriptors_in_the_keeper_of_a_live_sandbox(sandbox):
    if os.geteuid():
        pytest.skip("only root can look into a keeper")

    def held():
        output(sandbox, "true")
        return len(os.listdir(f"/proc/{sandbox.link.pid}/fd"))

    output(sandbox, "sleep 999 > /dev/null 2>&1 &")
    before = held()
    for terminal in [None, TerminalSize(24, 80)] * 10:
        assert sandbox.start(Command([b"true"]), terminal).follow(print) == (0, "exited")
    eventually(lambda: held() <= before, "they are closed")


def test_a_terminal_controls_its_command_and_a_port_can_be_reached(sandbox):
    program = """
import socket
with socket.create_server(("", 80)) as server, open("/dev/tty", "w") as terminal:
    print("up", file=terminal, flush=True)
    server.accept()[0].sendall(input().encode())
"""
    with pytest.raises(ConnectionRefusedError):
        sandbox.connect(80)
    process = sandbox.start(Command([word.encode() for word in python(program)]), TerminalSize(24, 80))
    shown = bytearray()
    with ThreadPoolExecutor(1) as thread:
        ending = thread.submit(process.follow, lambda _, data: shown.extend(data))
        try:
            eventually(lambda: b"up" in shown, "it listens")
            process.write(b"typed\n")
            with sandbox.connect(80) as connection:
                assert connection.recv(9) == b"typed"
            assert ending.result(60) == (0, "exited")
        finally:
            process.cancel()
