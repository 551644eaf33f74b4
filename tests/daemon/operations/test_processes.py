"""Processes beside a branch's steps, their terminals, and forwarded ports."""

import asyncio
import contextlib
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import criu_support, pages
from tests.daemon.sandbox.support import is_running, python, unique_seconds
from tests.support import eventually, require_programs
from trajcache import AsyncClient
from trajcache.errors import InvalidInput, Refused, Unavailable
from trajcache.v1 import processes_pb2 as pb

PATIENCE = 60
# It answers with the length of all that it was sent, and then with those bytes.
ECHO = """
import socket, sys, threading
server = socket.create_server((sys.argv[1], 7000), family=socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET)
print("listening", flush=True)
def serve(peer):
    with peer, peer.makefile("rb") as reader:
        data = reader.read()
        peer.sendall(b"%d " % len(data) + data)
while True:
    threading.Thread(target=serve, args=[server.accept()[0]]).start()
"""


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client()


@pytest.fixture
def branch(client):
    with client.branch(client.empty())[0] as made:
        yield made


def read_all(process, stream="stdout"):
    return b"".join(iter(lambda: process.read(timeout=PATIENCE, stream=stream), b""))


def exchange(address, data):
    with socket.create_connection(address, PATIENCE) as peer, peer.makefile("rb") as reader:
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        return reader.read()


def test_a_repl_on_a_terminal_runs_beside_the_steps(branch):
    with branch.start(["/usr/bin/python3", "-iqIS"], tty=(30, 100)) as repl:
        repl.read_until(">>> ", timeout=PATIENCE)
        branch.sh("echo 41 > number")
        repl.write(
            "import os; print(int(open('number').read()) + 1, *os.get_terminal_size(), os.environ['TERM'])\n"
        )
        repl.read_until("\r\n42 100 30 xterm\r\n>>> ", timeout=PATIENCE)
        repl.resize(50, 132)
        repl.write("open('size', 'w').write(str(tuple(os.get_terminal_size())))\n")
        repl.read_until(">>> ", timeout=PATIENCE)
        assert branch.sh("cat size").stdout == b"(132, 50)"
        repl.write("import time; print('asleep'.upper()); time.sleep(999)\n")
        repl.read_until("ASLEEP", timeout=PATIENCE)
        repl.write("\x03")
        repl.read_until("KeyboardInterrupt\r\n>>> ", timeout=PATIENCE)
        repl.write("raise SystemExit(7)\n")
        assert (repl.wait(PATIENCE), repl.ending) == (7, "exited")


def test_it_is_in_the_history_and_its_last_writes_reach_the_head(client, branch):
    process = branch.start("read word; echo $word > out")
    assert (process.step.index, process.step.live) == (1, True)
    process.write("late\n")
    assert process.wait(PATIENCE) == 0
    assert client.read_file(branch.head(), "out") == b"late\n"
    first = branch.log()[0]
    assert (first.action.background, first.action.args) == (True, {"command": "read word; echo $word > out"})
    assert not branch.sh("true").live


def test_starting_is_never_a_hit(client):
    for branch in client.branch(client.empty(), 3, reuse="first"):
        with branch, branch.start(["echo", "ran"]) as process:
            assert (process.step.status, read_all(process)) == ("executed", b"ran\n")


@pytest.mark.parametrize("size", [0, 1, 65537, 20 << 20])
def test_any_bytes_pass_through_pipes(branch, size):
    data = random.Random(size).randbytes(size)
    process = branch.start(["tee", "/dev/stderr"], stdin=data[:1])
    process.write(data[1:])
    process.end_input()
    assert process.wait(PATIENCE) == 0
    assert read_all(process) == read_all(process, "stderr") == data


def test_a_terminal_loses_no_output_at_the_end(branch):
    process = branch.start(["seq", "50000"], tty=True)
    assert read_all(process) == b"".join(b"%d\r\n" % number for number in range(1, 50001))


def test_signals_and_waiting(branch):
    process = branch.start(["sh", "-c", "trap 'echo usr' USR1; echo up; while :; do sleep 0.01; done"])
    process.read_until("up\n", timeout=PATIENCE)
    for wait in (lambda: process.wait(0.01), lambda: process.read(timeout=0.01)):
        with pytest.raises(TimeoutError):
            wait()
    process.signal("usr1")
    process.read_until("usr\n", timeout=PATIENCE)
    process.signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 143
    with pytest.raises(EOFError):
        process.read_until("never")


def test_closing_kills_what_it_started_and_nothing_else(branch):
    other, own = unique_seconds(), unique_seconds()
    branch.sh(f"sleep {other} &")
    with branch.start(f"(setsid sleep {own} &); yes") as process:
        eventually(lambda: is_running(own), "its daemon runs")
    assert (process.wait(PATIENCE), process.ending) == (137, "cancelled")
    eventually(lambda: not is_running(own), "its daemon is gone")
    assert is_running(other)


def test_a_steps_timeout_and_other_caps_leave_it_alone(branch):
    with branch.start(["cat"]) as process:
        assert branch.sh("sleep 999", timeout=0.05, memory_bytes=300 << 20).ending == "timeout"
        process.write("alive")
        assert process.read_until("alive", timeout=PATIENCE)


def test_its_own_timeout_and_a_release_end_it(branch):
    assert branch.start(["sleep", "999"], timeout=0.05).wait(PATIENCE) == 124
    process = branch.start(["sleep", "999"])
    branch.release()
    assert process.wait(PATIENCE) == 137


def test_secrets_are_masked_and_output_can_go_to_a_callback(branch):
    pieces = []
    process = branch.start(
        "echo $KEY", secrets={"KEY": "hunter2"}, on_output=lambda *piece: pieces.append(piece)
    )
    assert (process.wait(PATIENCE), pieces) == (0, [("stdout", b"[secret]\n")])


@pytest.mark.parametrize("tty", [False, True])
def test_a_missing_program_fails_as_in_a_shell(branch, tty):
    process = branch.start(["absent"], tty=tty, merge_stderr=True)
    assert (process.wait(PATIENCE), read_all(process).strip()) == (
        127,
        b"trajcache: absent: command not found",
    )


def test_bad_input_is_named(client, branch):
    with pytest.raises(InvalidInput, match="no user 'stranger'"):
        branch.start(["true"], user="stranger")
    with pytest.raises(InvalidInput, match="takes a branch"):
        client.start(branch.head(), ["true"])
    with pytest.raises(InvalidInput, match="0 rows"):
        branch.start(["true"], tty=(0, 80))
    with pytest.raises(InvalidInput, match="not a port"):
        branch.forward(70000)
    with pytest.raises(InvalidInput, match="no ports"):
        client.forward(branch.head(), 80)
    assert branch.log() == []
    with branch.start(["cat"]) as process:
        for misuse in (lambda: process.resize(1, 1), lambda: process.signal("NOPE")):
            with pytest.raises(InvalidInput):
                misuse()
    start = pb.StartRequest(start=pb.StartProcess(branch=branch.id, action={"argv": [b"cat"]}))
    for requests in ([], [start, pb.StartRequest(signal=99)], [start, start]):
        with pytest.raises(InvalidInput):
            list(client.connection.upload("ProcessService/Start", requests, pb.StartResponse))


def test_a_replay_starts_it_again_and_says_that_input_is_missing(branch):
    seconds = unique_seconds()
    with branch.start(["sleep", seconds]):
        forks = branch.fork(accept_inexact=True)
        with forks[0] as fork:
            assert "input" in forks.inexact
            assert fork.sh(f"pgrep -cfx 'sleep {seconds}'").stdout == b"1\n"


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_port_carries_many_connections_both_ways(branch, host):
    with branch.start([*python(ECHO), host]) as server, branch.forward(7000) as address:
        server.read_until("listening", timeout=PATIENCE)
        assert address[0] == "127.0.0.1"
        messages = [random.Random(size).randbytes(size) for size in (0, 1, 70_000, 5 << 20)]
        with ThreadPoolExecutor(len(messages)) as threads:
            answers = list(threads.map(lambda data: exchange(address, data), messages))
        assert answers == [b"%d " % len(data) + data for data in messages]
        waiting = socket.create_connection(address, PATIENCE)
    with waiting, contextlib.suppress(ConnectionResetError):
        assert waiting.recv(1) in (b"", b"0")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_a_port_leads_to_its_own_branch_and_never_to_the_host(client):
    first, second = client.branch(client.empty(), 2)
    with first, second, socket.create_server(("127.0.0.1", 0)) as on_host:
        port = on_host.getsockname()[1]
        first.sh(f"echo first > page; /usr/bin/python3 -IS -m http.server {port} 2> /dev/null &")
        first.exec(["bash", "-c", f"until (: < /dev/tcp/127.0.0.1/{port}); do sleep 0.05; done"])
        with first.forward(port) as (host, local):
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert direct.open(f"http://{host}:{local}/page").read() == b"first\n"
            with pytest.raises(Refused, match="already in use"):
                second.forward(port, local_port=local)
        for cause in ("no running processes", "nothing listens on port"):
            with (forward := second.forward(port)) as address:
                assert exchange(address, b"") == b""
                assert cause in str(forward.last_error)
            second.sh("sleep 999 &")


def test_the_async_client(shared_daemon, branch):
    async def main():
        async with AsyncClient(shared_daemon.address) as client:
            handle = client.attach(branch)
            async with await handle.start([*python(ECHO), ""]) as server, handle.forward(7000) as address:
                await server.read_until("listening", timeout=PATIENCE)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(server.wait(), 0.01)
                assert await asyncio.to_thread(exchange, address, b"hi") == b"2 hi"
                await server.signal("KILL")
                assert await server.wait() == 137

    asyncio.run(main())


def test_trajctl_forward_and_a_shell_without_a_terminal(shared_daemon, branch):
    with branch.start([*python(ECHO), ""]) as server:
        server.read_until("listening", timeout=PATIENCE)
        command = ["trajctl", "forward", branch.id, "7000"]
        with subprocess.Popen(command, env=shared_daemon.env, stdout=subprocess.PIPE, text=True) as forward:
            try:
                host, port = forward.stdout.readline().split(":")
                assert exchange((host, int(port)), b"hi") == b"2 hi"
            finally:
                forward.terminate()
        command = ["trajctl", "shell", branch.id, "--unset", "TZ", "--cpus", "1"]
        done = subprocess.run(
            command, env=shared_daemon.env, input="echo ${TZ-none}; exit 3", capture_output=True, text=True
        )
        assert (done.returncode, done.stdout) == (3, "none\n")
        assert "files alone" in done.stderr


def test_trajctl_shell_in_tmux(shared_daemon, client, branch, tmp_path):
    require_programs("tmux")
    for word in ("old", "new"):
        branch.sh(f"echo {word} > note")
    head, open_branches = branch.head(), {each.id for each in client.branches() if not each.released}

    def tmux(*words):
        command = ["tmux", "-S", tmp_path / "tmux", "-f", os.devnull, *words]
        return subprocess.run(
            command, env=shared_daemon.env, check=True, capture_output=True, text=True
        ).stdout

    def enter(line, expected):
        tmux("send-keys", line, "Enter")
        eventually(lambda: expected in tmux("capture-pane", "-pJ"), f"{line} shows {expected}")

    tmux("new-session", "-d", "-x", "100", "-y", "60", "env", "PS1=outside> ", "bash", "--norc")
    try:
        enter(f"trajctl exec {branch.at(1)} -- bash; echo exec=$?", "exec=0")
        assert f"use: trajctl shell {shlex.quote(branch.at(1))} -- bash" in tmux("capture-pane", "-pJ")
        enter(f"stty -g > {tmp_path}/before; trajctl shell {branch.at(1)}; echo status=$?", "# ")
        enter("echo $(cat note) $(tty) $(stty size); rm note", "old /dev/pts/0 60 100")
        tmux("resize-window", "-x", "90", "-y", "50")
        enter(
            "until [ \"$(stty size)\" != '60 100' ]; do sleep 0.01; done; echo now $(stty size)", "now 50 90"
        )
        enter("sh -c 'echo $((6 * 7))zz; exec sleep 999'", "42zz")
        tmux("send-keys", "C-z")
        enter("jobs -s | wc -l | sed s/^/jobs=/", "jobs=1")
        enter("kill -9 %1; disown -a; exit 5", "status=5")
        enter(f"stty -g | cmp - {tmp_path}/before; echo restored=$?", "restored=0")
    finally:
        tmux("kill-server")
    assert (branch.head(), len(branch.log())) == (head, 2)
    eventually(
        lambda: {each.id for each in client.branches() if not each.released} == open_branches,
        "the copy is released",
    )


def test_the_manuals_code_runs(shared_daemon):
    program = "\n".join([*pages.blocks("processes.md", "python"), "branch.release()"])
    subprocess.run([sys.executable, "-c", program], env=shared_daemon.env | {"no_proxy": "*"}, check=True)


def test_a_process_dies_with_a_killed_client(shared_daemon, branch):
    seconds = unique_seconds()
    command = ["trajctl", "shell", branch.id, "--in-place", "--", "sleep", seconds]
    with subprocess.Popen(command, env=shared_daemon.env, stdin=subprocess.PIPE) as shell:
        eventually(lambda: is_running(seconds), "the process runs")
        shell.kill()
    eventually(lambda: not is_running(seconds), "the process is gone")
    assert branch.log()[0].action.argv == (b"sleep", seconds.encode())


def test_started_processes_are_in_forks_and_outlast_a_clean_restart():
    census = "pgrep -cx cat; ps -o tty= -C cat | sort | tr -d '\\n'"
    with criu_support.daemon() as daemon:
        client = daemon.client()
        branch = client.branch(client.empty())[0]
        pair = [branch.start(["cat"], tty=tty) for tty in (False, True)]
        with branch.fork()[0] as fork:
            assert fork.sh(census).stdout == b"2\n?pts/0"
            assert read_all(fork.start(["tty"], tty=True)) == b"/dev/pts/1\r\n"
        for process in pair:
            process.write("still attached\n")
            process.read_until("still attached", timeout=PATIENCE)
        daemon.restart()
        for process in pair:
            with contextlib.suppress(Unavailable):
                process.wait(PATIENCE)
        after = daemon.client().sh(branch, census)
        assert (after.stdout, after.lost_processes) == (b"2\n?pts/0", False)


def test_a_port_of_a_checkpoint_is_reached_and_an_open_connection_refuses_a_fork():
    with criu_support.daemon() as daemon:
        client = daemon.client()
        branch = client.branch(client.empty())[0]
        with branch.start([*python(ECHO), ""]) as server:
            server.read_until("listening", timeout=PATIENCE)
            restored = client.branch(branch.checkpoint())[0]
        with restored.forward(7000) as address:
            assert exchange(address, b"hi") == b"2 hi"
            with socket.create_connection(address):
                established = "awk '$4 == \"01\"' /proc/net/tcp | grep -q ."
                eventually(lambda: restored.sh(established).ok, "the connection is made")
                with pytest.raises(Refused, match="connect"):
                    restored.fork()
