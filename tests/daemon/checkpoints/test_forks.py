"""A fork of a live branch has its parent's memory."""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest

from tests.daemon.checkpoints.programs import (
    HTTP,
    KERNEL,
    REDIS,
    REPL,
    SHELL,
    TMUX,
    cell,
    in_background,
    out,
    until,
)
from tests.support import CHECKOUT, require
from trajcache import AsyncClient

PROGRAMS = {"tmux": TMUX, "repl": REPL, "ipykernel": KERNEL, "redis": REDIS, "http": HTTP}


@pytest.mark.parametrize("name", PROGRAMS)
def test_eight_forks_have_equal_memory_and_then_go_apart(either_client, name):
    program = PROGRAMS[name]
    require(shutil.which(program.needs) or os.path.exists(program.needs), program.needs)
    parent = program.on(either_client)
    value, forks = program.value(parent), parent.fork(8)
    assert value and not forks.inexact
    assert [
        out(fork, f"{program.adding(f'_{n}')} >/dev/null; {program.read}") for n, fork in enumerate(forks)
    ] == [f"{value}_{n}" for n in range(8)]
    first, second = forks[3].fork(2)
    program.add(first, "_deeper")
    assert [program.value(each) for each in (first, second, forks[3], parent)] == [
        f"{value}_3_deeper",
        f"{value}_3",
        f"{value}_3",
        value,
    ]
    if program is KERNEL:
        # IPython writes its history to SQLite, which refuses a database whose inode number has changed.
        out(first, cell("get_ipython().history_manager.writeout_cache()"))
        rows = out(first, "sqlite3 ~/.ipython/profile_default/history.sqlite 'select source from history'")
        assert "_3" in rows and "_deeper" in rows
        assert "readonly" not in out(first, "cat kernel.log")


def test_processes_in_an_image_are_forked_with_their_shared_memory_and_rising_ids(
    either_client, debian_rootfs
):
    parent = TMUX.on(either_client, either_client.import_path(debian_rootfs, rootfs=True))
    last = int(
        out(
            parent,
            "echo kept >/dev/shm/note; echo '10.1.1.1 db' >>/etc/resolv.conf; ipcmk -M 99 >&2; echo $$",
        )
    )
    [fork] = parent.fork()
    assert int(out(fork, "echo $$")) > last
    assert TMUX.value(fork) == TMUX.value(parent)
    assert out(fork, "cat /dev/shm/note; tail -n1 /etc/resolv.conf; ipcs -m | grep -cw 99").split("\n") == [
        "kept",
        "10.1.1.1 db",
        "1",
    ]
    assert out(fork, "echo own >/dev/shm/note") + out(parent, "cat /dev/shm/note") == "kept"


def test_a_checkpoint_is_a_state_that_every_step_leaves(daemon):
    client = daemon.client()
    parent = SHELL.on(client)
    value, state = SHELL.value(parent), parent.checkpoint()
    SHELL.add(parent, "_later")
    assert parent.log()[-2].result.state == state and client.fleet.memory(state).obstacles == ()
    client.tag("kept", state)
    parent.release()
    for branch in client.branch("kept", 2):
        assert client.describe(branch).branch.live
        results = [branch.sh("cat /dev/null", reuse="first") for _ in range(2)]
        assert [each.status for each in results] == ["executed"] * 2 and state not in [
            each.state for each in results
        ]
        assert SHELL.value(branch) == value
    assert client.branch(state, 2)[1].checkpoint() == state  # it has not been restored yet
    assert client.sh(state, SHELL.read).stdout.decode().strip() == value
    [plain] = client.branch(state, files_only=True)
    assert plain.head() != state and out(plain, "ls /tmp; pgrep -c bash; :").split() == ["in", "out", "1"]
    assert plain.checkpoint() == plain.head()


def test_with_checkpoints_any_step_forks_exactly(daemon):
    client = daemon.client()
    parent = SHELL.on(client, checkpoints=True)
    value = SHELL.value(parent)
    for word in "abc":
        SHELL.add(parent, word)
    parent.write_file("note", "put")
    parent.release()
    assert [SHELL.value(parent.fork(at=at)[0]) for at in range(1, 7)] == [
        value + end for end in ("", "", "a", "ab", "abc", "abc")
    ]
    [heir] = parent.fork(at=3, checkpoints=True)
    SHELL.add(heir, "x")
    SHELL.add(heir, "y")
    assert SHELL.value(heir.fork(at=4)[0]) == value + "ax"


def test_the_command_line_and_the_async_client_take_checkpoints(daemon):
    client = daemon.client()
    branch = daemon.trajctl("branch", client.empty(), "--checkpoints").stdout.strip()
    out(client.attach(branch), SHELL.start)
    value, state = SHELL.value(client.attach(branch)), daemon.trajctl("checkpoint", branch).stdout.strip()

    async def fork_twice():
        async with AsyncClient(daemon.address) as other:
            [child] = await other.branch(f"{branch}@1", checkpoints=True)
            return await child.checkpoint()

    assert [SHELL.value(client.branch(each)[0]) for each in (state, asyncio.run(fork_twice()))] == [value] * 2


def test_restored_processes_are_behind_the_same_walls_and_caps(daemon):
    [parent] = daemon.client().branch(daemon.client().empty())
    caps = {"memory_bytes": 200 << 20, "processes": 20}
    out(parent, SHELL.start, **caps)
    probe = (
        "grep -E '^(Cap|Seccomp|NoNewPrivs|Uid)' /proc/self/status; cat /proc/self/cgroup; hostname; "
        "ls /sys/class/net; cut -d\\  -f5,6 /proc/self/mountinfo | sort; ls /proc/1/fd /proc/acpi; "
        "unshare -m true; touch /usr/x; ulimit -a"
    )
    ask = 'cat >/tmp/probe; echo "x=\\$(bash /tmp/probe 2>&1)" >/tmp/in; head -n1 /tmp/out'
    walls = out(parent, ask, stdin=probe, **caps)
    assert "Seccomp: 2" in walls and "Operation not permitted" in walls and "Read-only" in walls
    [fork] = parent.fork()
    assert out(fork, ask, stdin=probe, **caps) == walls
    hog = 'x=$(python3 -c "bytearray(400 << 20)"; echo $?)'
    assert out(fork, f"echo '{hog}' >/tmp/in; head -n1 /tmp/out", **caps) == "137"


@pytest.mark.parametrize("objects", [0, 1])
def test_a_fork_shares_no_namespace_with_its_parent_or_the_daemon(daemon, objects):
    parent = SHELL.on(daemon.client())
    out(parent, "ipcmk -Q; " * objects + "true")
    [fork] = parent.fork()
    kinds = ("ipc", "uts", "net", "mnt", "pid")
    links = [f"/proc/self/ns/{kind}" for kind in kinds]
    seen = [out(each, f"readlink {' '.join(links)}").split() for each in (parent, fork)]
    assert len({*seen[0], *seen[1], *map(os.readlink, links)}) == 3 * len(kinds)
    count = "ipcs -q | grep -c ^0x || true"
    assert (out(fork, f"ipcmk -Q >&2; {count}"), out(parent, count)) == (str(objects + 1), str(objects))


def test_waits_locks_mappings_and_watches_go_on_in_the_parent_and_its_fork(either_client):
    [parent] = either_client.branch(either_client.empty())
    out(
        parent,
        "echo -n old >mapped; touch log locked; tail -f log >copy & perl -e 'sleep 999; open F, \">woke\"' &",
    )
    in_background(
        parent,
        "import fcntl, mmap, os, signal\n"
        "fcntl.lockf(locked := open('locked', 'w'), fcntl.LOCK_EX)\n"
        "view = mmap.mmap(os.open('mapped', os.O_RDONLY), 3, prot=mmap.PROT_READ)\n"
        "gone = open('gone', 'w+'); gone.write('!'); gone.seek(0); os.unlink('gone')\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print(view[:].decode() + gone.read(), file=open('seen', 'w')))",
    )
    [fork] = parent.fork()
    for branch in (fork, parent):
        locking = "import fcntl; fcntl.lockf(open('locked', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert b"BlockingIOError" in branch.exec(["python3", "-Sc", locking]).stderr
        changes = "echo line >>log; echo -n new 1<>mapped; pkill -USR1 python3"
        assert (
            out(branch, f"{changes}; {until('[ -s copy -a -s seen ]')}; cat copy seen; ls woke; :")
            == "line\nnew!"
        )


def test_a_file_that_lost_a_name_on_its_way_through_a_socket_arrives(either_client):
    [parent] = either_client.branch(either_client.empty())
    out(parent, "echo -n old >lost; ln lost kept")
    in_background(
        parent,
        "import os, signal, socket\n"
        "sender, receiver = socket.socketpair()\n"
        "with open('lost', 'r+') as file: socket.send_fds(sender, [b'x'], [file.fileno()]); os.unlink('lost')\n"
        "def receive(*_): print(os.read(socket.recv_fds(receiver, 1, 1)[1][0], 9), file=open('seen', 'w'))\n"
        "signal.signal(signal.SIGUSR1, receive)",
    )
    for branch in (*parent.fork(), parent):
        script = f"echo -n new >kept; pkill -USR1 python3; {until('[ -s seen ]')}; cat seen; ls"
        assert out(branch, script).split() == ["b'new'", "kept", "seen"]


def test_data_in_flight_on_the_loopback_arrives_whole(daemon):
    [parent] = daemon.client().branch(daemon.client().empty())
    in_background(
        parent,
        "import random, signal, socket, threading\n"
        "data, server = random.randbytes(20 << 20), socket.create_server(('127.0.0.1', 7000))\n"
        "sender = socket.create_connection(('127.0.0.1', 7000)); receiver = server.accept()[0].makefile('rb')\n"
        "threading.Thread(target=sender.sendall, args=(data,), daemon=True).start(); receiver.peek(1)\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print(receiver.read(len(data)) == data, file=open('same', 'w')))",
    )
    for branch in (*parent.fork(), parent):
        assert out(branch, f"pkill -USR1 python3; {until('[ -s same ]')}; cat same") == "True"


def test_siblings_get_fresh_entropy_regions(daemon, tmp_path):
    client = daemon.client()
    (tmp_path / "seed").write_text("")
    parent = SHELL.on(client, client.import_path(tmp_path, entropy={"seed": "uuid"}))
    family = [parent, *parent.fork(3)]
    assert len({out(each, "cat seed") for each in family}) == 4
    assert len({SHELL.value(each) for each in family}) == 1


def test_a_started_process_goes_on_in_a_fork_and_stays_attached_in_the_parent(daemon):
    [parent] = daemon.client().branch(daemon.client().empty())
    with parent.start(["bash", "--norc"], tty=True) as shell:
        shell.write("x=$SRANDOM; trap 'echo $x >/tmp/x' EXIT; echo $x >/tmp/first\n")
        value = out(parent, f"{until('[ -s /tmp/first ]')}; cat /tmp/first")
        [fork] = parent.fork()
        assert out(fork, f"pkill -HUP -f 'norc$'; {until('[ -s /tmp/x ]')}; cat /tmp/x") == value
        shell.write("exit 7\n")
        assert shell.wait() == 7


def test_the_example_sorts_the_cards_in_a_kernel(daemon):
    require(os.path.exists(KERNEL.needs), KERNEL.needs)
    example = [sys.executable, CHECKOUT / "examples/kernel_search.py"]
    dealt, *route = subprocess.check_output(example, env=daemon.env, text=True).splitlines()
    assert dealt.startswith("dealt") and len(route) == 2 and route[-1].endswith("[1, 2, 3]")


def test_a_branch_that_never_stops_forking_and_writing_is_whole_at_every_step(either_client):
    """Its commits are steps too. Each line of the file is the count that the loop had in memory."""
    [parent] = either_client.branch(either_client.empty(), checkpoints=True)
    out(parent, "sh -c 'until [ -e stop ]; do /bin/echo $((n += 1)) >>counts; done; touch stopped' &")
    for _ in range(int(os.environ.get("CHECKPOINT_ROUNDS", "2"))):
        out(parent, until("[ -s counts ]"))
        parent.head()
    steps = range(1, len(parent.log()) + 1)
    for branch in (*(parent.fork(at=at)[0] for at in steps[-3:]), parent):
        counts = out(
            branch, f"{until('[ -s counts ]')}; touch stop; {until('[ -e stopped ]')}; cat counts"
        ).split()
        assert counts == [str(number) for number in range(1, len(counts) + 1)]
    assert [each.result.reason for each in parent.log() if "no checkpoint" in each.result.reason] == []


def test_workers_keep_their_shared_memory_and_semaphores(either_client):
    [parent] = either_client.branch(either_client.empty())
    in_background(
        parent,
        "import _multiprocessing, mmap, os, signal\n"
        "os.ftruncate(file := os.open('data', os.O_RDWR | os.O_CREAT), 2); view = mmap.mmap(file, 2)\n"
        "view[:1] = b'a'; turn = _multiprocessing.SemLock(1, 0, 1, '/turn', False)\n"
        "if not os.fork():\n"
        "    turn.acquire(); view[1:] = b'b'; open('done', 'w'); os._exit(0)\n"
        "signal.signal(signal.SIGUSR1, lambda *_: turn.release())",
    )
    for branch in (*parent.fork(2), parent):
        assert (
            out(branch, f"pkill -o -USR1 python3; {until('[ -e done ]')}; cat data; ls /dev/shm")
            == "absem.turn"
        )
