"""Steps with network. Their whole outside world is a network namespace that each test makes."""

import contextlib
import errno
import os
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.sandbox.support import as_ordinary_user, make_workspace, output, python, run
from tests.support import eventually, require_programs, require_root
from trajcache.errors import Refused
from trajcached.sandbox import Finish
from trajcached.sandbox.inside import linux

SERVER = "198.51.100.7"
FETCH = "import socket; print(socket.create_connection(('%s', 80), 60).recv(9).decode())"
PROBE = "import socket; print(socket.socket().connect_ex(('%s', 80)))"


def greet(server):
    with contextlib.suppress(OSError):
        while True:
            with server.accept()[0] as client:
                client.sendall(b"hello")


def resolve(server):
    """Answers every question for an IPv4 address with SERVER, and every other with nothing."""
    while (received := server.recvfrom(512))[0]:
        query, asker = received
        question = query[12 : query.index(0, 12) + 5]
        wanted = question.endswith(b"\0\1\0\1")
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(SERVER)
        header = query[:2] + b"\x81\x80\0\1\0" + bytes([wanted]) + bytes(4)
        server.sendto(header + question + record * wanted, asker)


@pytest.fixture
def outside(tmp_path):
    """Calls a function in a thread whose network holds only a greeter and a name server."""
    require_root()
    require_programs("slirp4netns", "ip")

    def build():
        linux.unshare(linux.NEW_NETWORK | linux.NEW_MOUNTS)
        linux.restrict("/", 0)
        (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.53\n")
        linux.mount(str(tmp_path / "resolv.conf"), "/etc/resolv.conf", flags=linux.BIND)
        tun = os.stat("/dev/net/tun").st_rdev
        linux.mount("tun", "/dev/net", "tmpfs")
        os.mknod("/dev/net/tun", stat.S_IFCHR, tun)
        os.chmod("/dev/net/tun", 0o666)  # as udev leaves it
        subprocess.run(
            ["ip", "-b", "-"], input=f"link set lo up\naddress add {SERVER} dev lo\n".encode(), check=True
        )
        names = socket.socket(type=socket.SOCK_DGRAM)
        names.bind(("127.0.0.53", 53))
        return socket.create_server(("0.0.0.0", 80)), names

    with ThreadPoolExecutor(1) as thread:
        greeter, names = thread.submit(build).result()
        serving = [
            threading.Thread(target=greet, args=[greeter]),
            threading.Thread(target=resolve, args=[names]),
        ]
        for server in serving:
            server.start()
        yield lambda function, *arguments, **options: thread.submit(function, *arguments, **options).result()
    for listener, server in zip((greeter, names), serving, strict=True):
        with listener, contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
        server.join()


def test_a_step_that_asks_reaches_a_server_by_name(outside, sandbox):
    ran = outside(run, sandbox, python(FETCH % "packages.test"), network=True)
    assert ran == (Finish(0, "exited", True, False), "hello\n", "")


def test_the_network_ends_with_a_step_that_does_not_ask(outside, sandbox):
    for _ in range(2):
        assert outside(output, sandbox, python(PROBE % SERVER), network=True) == "0\n"
        ran = outside(run, sandbox, python(PROBE % SERVER))
        assert ran == (Finish(0, "exited", False, False), f"{errno.ENETUNREACH}\n", "")


def test_a_step_that_stays_on_its_loopback_is_not_networked(outside, sandbox):
    program = (
        "import socket, time; own = socket.create_server(('', 80)); time.sleep(0.3); " + PROBE % "localhost"
    )
    assert outside(run, sandbox, python(program), network=True) == (
        Finish(0, "exited", False, False),
        "0\n",
        "",
    )


def test_one_packet_is_enough_to_be_networked(outside, sandbox):
    assert outside(run, sandbox, ["bash", "-c", f"echo > /dev/udp/{SERVER}/9"], network=True).finish.networked


@pytest.mark.parametrize("address", ["127.0.0.1", "10.0.2.2", "10.0.2.3"])
def test_the_hosts_loopback_is_out_of_reach(outside, sandbox, address):
    assert outside(output, sandbox, python(PROBE % address), network=True) != "0\n"


def test_siblings_listen_on_one_port(outside, sandboxes, tmp_path):
    listen = "import os, socket, time; s = socket.create_server(('', 8000)); os.fork() or time.sleep(999)"
    with contextlib.ExitStack() as stack:
        for name in "ab":
            sibling = sandboxes.open(make_workspace(tmp_path / name), "workspace")
            stack.callback(sibling.close)
            assert outside(run, sibling, python(listen), network=True).finish == Finish(
                0, "exited", False, True
            )


def test_an_ordinary_users_step_has_network_too(outside):
    program = f"""
from pathlib import Path
from tests.daemon.sandbox.support import make_workspace, python, run
from trajcached.sandbox import Sandboxes
sandboxes = Sandboxes(Path("/tmp/scratch"))
sandbox = sandboxes.open(make_workspace(Path("/tmp/state")), "workspace")
ran = run(sandbox, python({FETCH % "packages.test"!r}), network=True)
print(ran.finish.networked, ran.out + ran.err, end="")
sandboxes.close()
"""
    result = outside(as_ordinary_user, "-c", program)
    assert result.stdout == "True hello\n", result.stderr


def test_a_missing_relay_is_named(sandbox, monkeypatch):
    monkeypatch.setenv("PATH", "/absent")
    with pytest.raises(Refused, match="apt install slirp4netns"):
        run(sandbox, "true", network=True)
    assert output(sandbox, "echo fine") == "fine\n"


def test_the_network_lasts_between_steps_and_through_one_that_leaves_it_alone(outside, sandbox, workspace):
    later = f"until [ -e go ]; do sleep 0.01; done; cat < /dev/tcp/{SERVER}/80 > got; touch done"
    outside(output, sandbox, ["bash", "-c", f"({later}) &"], network=True)
    (workspace / "workspace/go").touch()
    eventually((workspace / "workspace/done").exists, "the background job has fetched")
    assert (workspace / "workspace/got").read_text() == "hello"
    assert outside(run, sandbox, python(PROBE % SERVER), network=None)[:2] == (
        Finish(0, "exited", True, False),
        "0\n",
    )
    outside(output, sandbox, "true")
    assert outside(output, sandbox, python(PROBE % SERVER), network=None) == f"{errno.ENETUNREACH}\n"


def test_an_earlier_steps_packets_do_not_make_a_step_networked(outside, sandbox):
    assert outside(run, sandbox, ["getent", "ahostsv4", "packages.test"], network=True).finish.networked
    assert not outside(run, sandbox, "true", network=True).finish.networked
    assert outside(run, sandbox, ["bash", "-c", "echo > /dev/udp/10.0.2.3/9"], network=True).finish.networked
