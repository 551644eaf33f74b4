"""Talking to a started process, and through a forwarded port, beside doing the same on the host."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Row, interleaved, timed, within
from tests.daemons import Daemon

_PORT = 7000
_SERVER = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as peer:
        while line := peer.recv(99):
            peer.sendall(bytes(int(line)))
"""
_BULK_BYTES = 64 << 20


def _fetch(peer: socket.socket, size: int) -> None:
    peer.sendall(b"%d" % size)
    while size:
        data = peer.recv(1 << 20)
        assert data, "the connection closed"
        size -= len(data)


def rows(rounds: int = 200) -> Iterator[Row]:
    with Daemon() as daemon:
        client = daemon.client()
        branch = client.branch(client.empty())[0]
        with branch.start(["cat"], tty=True) as process:

            def press_key() -> None:
                process.write("x")
                process.read()

            key, call = interleaved(rounds, partial(timed, press_key), partial(timed, client.tags))
            yield within("A key's echo on a terminal", key, "a call that lists no tags", call)

        command = [sys.executable, "-c", _SERVER, "0"]
        with (
            branch.start(["python3", "-c", _SERVER, str(_PORT)]) as server,
            branch.forward(_PORT) as address,
            subprocess.Popen(command, stdout=subprocess.PIPE) as on_host,
        ):
            try:
                assert on_host.stdout and server.read()
                direct = ("127.0.0.1", int(on_host.stdout.readline()))
                with socket.create_connection(address) as ours, socket.create_connection(direct) as theirs:
                    for work, size, count in (("A round trip", 1, rounds), ("64 MiB", _BULK_BYTES, 3)):
                        fetches = (partial(timed, partial(_fetch, peer, size)) for peer in (ours, theirs))
                        forwarded, plain = interleaved(count, *fetches)
                        yield within(
                            f"{work} through a forwarded port", forwarded, "the host's loopback", plain
                        )
            finally:
                on_host.kill()
