"""A sandbox's TCP connections, and a lock that holds them still."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from trajcached.sandbox.criu.program import NotExact, NotExactNow, in_own_thread, join
from trajcached.sandbox.inside.processes import read

Address = tuple[IPv4Address | IPv6Address, int]

_ESTABLISHED, _TIME_WAIT, _CLOSED, _LISTENING = 1, 6, 7, 10

# Netfilter's netlink protocol.
_NETFILTER, _NFTABLES, _ANY_IP = 12, 10, 1
_BEGIN, _END, _NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 16, 17, 0, 3, 6
_REQUEST, _ACKNOWLEDGE, _CREATE, _NESTED = 1, 4, 0x400, 0x8000
_GOES_WITH_SOCKET, _INPUT, _DROP, _ACCEPT, _MARK = 2, 1, 0, 1, 3
# CRIU marks the packets with which it puts a half-closed connection back.
_CRIU_MARK = 0xC114


class Connection(NamedTuple):
    """One end. `inode` is 0 if it has been closed, or not accepted yet."""

    local: Address
    remote: Address
    inode: int
    unsent_bytes: int
    is_established: bool


def connections(pid: int) -> list[Connection]:
    found = []
    for version in ("", "6"):
        # The table is slow to read even when it is empty.
        if b"TCP%s: inuse 0" % version.encode() in read(f"/proc/{pid}/net/sockstat{version}"):
            continue
        for row in map(bytes.split, read(f"/proc/{pid}/net/tcp{version}").splitlines()[1:]):
            if (state := int(row[3], 16)) not in (_TIME_WAIT, _CLOSED, _LISTENING):
                unsent = int(row[4].partition(b":")[0], 16)
                found.append(
                    Connection(_address(row[1]), _address(row[2]), int(row[9]), unsent, state == _ESTABLISHED)
                )
    return found


def check(ends: list[Connection], own_sockets: set[int]) -> None:
    """Raises unless every connection lies wholly among the sandbox's processes."""
    inside = {(end.local, end.remote) for end in ends}
    for end in ends:
        host, port = end.remote
        if end.inode in own_sockets:
            if (end.remote, end.local) not in inside and not host.is_loopback:
                raise NotExact(f"a process has a connection to port {port} of {host}, outside the sandbox")
        elif end.inode:
            raise NotExact(f"a connection to port {port} is being forwarded from outside the sandbox")
        elif end.unsent_bytes and (end.remote, end.local) in inside:
            raise NotExactNow(f"a connection was closed, and port {port} has yet to read what it sent")


@contextlib.contextmanager
def locked(pid: int) -> Iterator[socket.socket]:
    """Drops the packets of the process's network until the socket is closed. TCP sends them again later.

    Without it, the kernel would move data between two ends while CRIU copies one after the other.
    """

    def connect() -> socket.socket:
        join(pid, "net")
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER)

    with contextlib.ExitStack() as stack:
        try:
            owner = stack.enter_context(in_own_thread(connect))
            owner.send(_lock_request())
            if error := -struct.unpack_from("i", owner.recv(4096), 16)[0]:
                raise OSError(error, os.strerror(error))
        except OSError as error:
            raise NotExact(f"TCP connections need nftables in the kernel: {error.strerror}") from None
        yield owner


def _address(text: bytes) -> Address:
    host, _, port = text.partition(b":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    address = ip_address(struct.pack(f"{len(words)}I", *words))
    return getattr(address, "ipv4_mapped", None) or address, int(port, 16)


def _lock_request() -> bytes:
    """table inet lock { flags owner; chain lock { hook input; policy drop; meta mark 0xC114 accept } }"""
    name = "lock"
    accept_marked = (
        _attributes((1, "meta"), (2, [(1, 1), (2, _MARK)])),
        _attributes((1, "cmp"), (2, [(1, 1), (2, 0), (3, [(1, struct.pack("I", _CRIU_MARK))])])),
        _attributes((1, "immediate"), (2, [(1, 0), (2, [(2, [(1, _ACCEPT)])])])),
    )
    changes = (
        (_NEW_TABLE, 0, _attributes((1, name), (2, _GOES_WITH_SOCKET))),
        (
            _NEW_CHAIN,
            0,
            _attributes((1, name), (3, name), (4, [(1, _INPUT), (2, 0)]), (5, _DROP), (7, "filter")),
        ),
        (
            _NEW_RULE,
            _ACKNOWLEDGE,
            _attributes((1, name), (2, name), (4, [(1 | _NESTED, each) for each in accept_marked])),
        ),
    )

    def message(kind: int, flags: int, family: int, subsystem: int, body: bytes = b"") -> bytes:
        header = struct.pack("IHHII", 20 + len(body), kind, _REQUEST | flags, 0, 0)
        return header + struct.pack("!BBH", family, 0, subsystem) + body

    body = (
        message(_NFTABLES << 8 | kind, _CREATE | flags, _ANY_IP, 0, data) for kind, flags, data in changes
    )
    return message(_BEGIN, 0, 0, _NFTABLES) + b"".join(body) + message(_END, 0, 0, _NFTABLES)


def _attributes(*pairs: tuple[int, object]) -> bytes:
    packed = b""
    for number, value in pairs:
        if isinstance(value, list):
            number, data = number | _NESTED, _attributes(*value)
        elif isinstance(value, int):
            data = struct.pack("!I", value)
        else:
            data = value if isinstance(value, bytes) else f"{value}\0".encode()
        packed += struct.pack("HH", 4 + len(data), number) + data + bytes(-len(data) % 4)
    return packed
