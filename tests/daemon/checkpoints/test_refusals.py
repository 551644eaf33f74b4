"""What cannot be copied exactly is refused with its cause and the choices, and the parent runs on."""

import contextlib
import os
import socket
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests import criu_support
from tests.daemon.checkpoints.programs import HTTP, SHELL, in_background, out, until
from tests.daemon.sandbox.test_network import SERVER, outside  # noqa: F401
from tests.support import eventually, require_programs
from trajcache.errors import Refused
from trajcached.doctor.machine_checks import Machine


def refusal(parent):
    value = SHELL.value(parent)
    with pytest.raises(Refused) as refused:
        parent.fork(2)
    assert "accept_inexact" in str(refused.value) and "files_only" in str(refused.value)
    assert SHELL.value(parent) == value
    return str(refused.value)


OBSTACLES = {
    "holds a lock on '/workspace/db-shm', which it also maps": (
        "import sqlite3; db = sqlite3.connect('db'); db.executescript('pragma journal_mode=wal; create table t(x)')"
    ),
    "SQLite database '/dev/shm/db' open": (
        "import sqlite3; db = sqlite3.connect('/dev/shm/db'); db.executescript('create table t(x)')"
    ),
    "is listing '/tmp'": "import os; listing = os.scandir('/tmp'); next(listing)",
    "datagrams that it has not read": (
        "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('127.0.0.1', 7))\n"
        "s.sendto(b'x', s.getsockname())"
    ),
    "has not been accepted": (
        "import socket; s = socket.create_server(('127.0.0.1', 7)); c = socket.create_connection(s.getsockname())"
    ),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_an_obstacle_is_named_and_the_fork_works_once_it_has_gone(daemon, cause):
    parent = SHELL.on(daemon.client())
    in_background(parent, OBSTACLES[cause])
    assert cause in refusal(parent)
    out(parent, f"pkill python3; {until('! pgrep python3 >/dev/null')}")
    assert SHELL.value(parent.fork()[0]) == SHELL.value(parent)


@pytest.mark.parametrize("failing", ["dump", "restore"])
def test_the_memory_of_a_refused_copy_is_freed(start_daemon, tmp_path, failing):
    def holds_an_image():
        for link in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "/pages-" in os.readlink(link) or (link / "inventory.img").exists():
                    return True
        return False

    criu = tmp_path / "criu"
    criu.write_text(f'#!/bin/sh\n{criu_support.program()} "$@" && [ $1 != {failing} ]')
    criu.chmod(0o755)
    daemon = start_daemon(env={"TRAJCACHE_CRIU": str(criu)})
    if failing == "dump":
        assert "CRIU failed" in refusal(SHELL.on(daemon.client(), checkpoints=True))
    # The copy of a process with a secret is not kept for later forks.
    [secretive] = daemon.client().branch(daemon.client().empty())
    out(secretive, SHELL.start, secrets={"TOKEN": "not to be kept"})
    assert "CRIU failed" in refusal(secretive)
    eventually(lambda: not holds_an_image(), "the daemon holds no memory image")


def test_a_traced_process_is_refused_and_a_step_of_checkpoints_says_so(daemon):
    require_programs("strace")
    parent = SHELL.on(daemon.client(), checkpoints=True)
    result = parent.sh(f"strace -o trace sleep 999 & {until('grep -qs nanosleep trace')}")
    assert result.ok and "no checkpoint was taken: process" in result.reason
    assert "(sleep) is being traced" in refusal(parent)
    with pytest.raises(Refused, match="being traced"):
        parent.checkpoint()
    with pytest.raises(Refused, match="being traced"):
        parent.fork(at=result.index)
    assert parent.fork(files_only=True)[0].sh("pgrep strace").exit_code == 1


def test_a_job_that_holds_its_terminal_open_by_name_is_refused(daemon):
    parent = SHELL.on(daemon.client())
    out(
        parent,
        f"tmux new -d bash; tmux send-keys 'sleep 999 3</dev/tty' Enter; {until('pgrep -f ^sleep.999')}",
    )
    assert "has /dev/tty open" in (cause := refusal(parent)) and "RLIMIT" not in cause


def test_a_database_that_was_just_made_can_be_written_in_a_fork(daemon):
    [parent] = daemon.client().branch(daemon.client().empty())
    in_background(
        parent,
        "import signal, sqlite3; db = sqlite3.connect('db')\n"
        "def write(*_):\n"
        "    db.executescript('create table t(x); insert into t values (1); insert into t values (2)')\n"
        "signal.signal(signal.SIGUSR1, write)",
    )
    [fork] = parent.fork()
    assert (
        out(
            fork,
            f"pkill -USR1 python3; {until('! pgrep python3 >/dev/null')}; sqlite3 db 'select sum(x) from t'",
        )
        == "3"
    )


def test_a_file_that_the_branch_wrote_into_an_entropy_region_is_not_handed_to_a_fork(daemon, tmp_path):
    client = daemon.client()
    (tmp_path / "key").write_text("")
    parent = SHELL.on(client, client.import_path(tmp_path, entropy={"key": "random:4"}))
    out(parent, "echo -n mine >key; sleep 999 <key &")
    assert "'/workspace/key', which its branch wrote into an entropy region" in refusal(parent)


def test_a_missing_or_broken_criu_is_the_cause_and_doctor_finds_it(start_daemon, tmp_path):
    works, criu = f'exec {criu_support.program()} "$@"', tmp_path / "criu"
    client = start_daemon(env={"TRAJCACHE_CRIU": str(criu)}).client()
    parent = SHELL.on(client)
    for cause, script in {
        "install CRIU": "",
        "CRIU failed (no vdso)": f"[ $1 != dump ] && {works}; echo 'Error (x.c:1): no vdso' >&2; exit 1",
        "status 3": f"[ $1 != restore ] && {works}; exit 3",
    }.items():
        if script:
            criu.write_text(f"#!/bin/sh\n{script}")
            criu.chmod(0o755)
        assert cause in refusal(parent)
        finding = Machine(tmp_path, criu=str(criu)).checkpoints()
        assert finding.outcome == "warn" and cause in finding.detail
    assert [each.id for each in client.branches()] == [parent.id]
    assert parent.fork(accept_inexact=True).inexact
    assert Machine(tmp_path, criu=str(criu_support.program())).checkpoints().outcome == "pass"


def test_a_forwarded_connection_is_refused_and_a_fork_can_be_forwarded_to(daemon):
    parent = SHELL.on(daemon.client())
    out(parent, HTTP.start)
    with parent.forward(8000) as address, socket.create_connection(address):
        out(parent, until("ss -Htnp state established | grep -q python3"))
        assert "port 8000 is being forwarded" in refusal(parent)
    with parent.fork(2)[1].forward(8000) as (host, port), urlopen(f"http://{host}:{port}") as answer:
        assert answer.read().decode() == HTTP.value(parent)


def test_a_connection_to_the_outside_is_refused_and_a_fork_keeps_the_network(outside):  # noqa: F811
    with contextlib.ExitStack() as stack:
        client = outside(stack.enter_context, criu_support.daemon()).client()
        [parent] = client.branch(client.empty())
        out(parent, f"{SHELL.start} exec 5</dev/tcp/{SERVER}/80; sleep 999 &", network=True)
        with pytest.raises(Refused, match=f"a connection to port 80 of {SERVER}, outside the sandbox"):
            parent.fork()
        out(parent, f"pkill sleep; {until('! pgrep sleep')}", network=True)
        [fork] = parent.fork()
        assert out(fork, SHELL.adding(f"; x=$(cat </dev/tcp/{SERVER}/80)"), network=True) == "hello"
