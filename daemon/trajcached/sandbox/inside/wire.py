"""Messages with file descriptors, between the daemon and the processes that it starts."""

from __future__ import annotations

import marshal
import os
import socket
import struct
from collections.abc import Iterable, Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LENGTH = struct.Struct("I")
_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(16 * 4)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


def pack(message: Any) -> bytes:
    body = marshal.dumps(message)
    return _LENGTH.pack(len(body)) + body


def read(pipe: int) -> Any:
    """A packed message that was small enough to be written at once. Raises EOFError once the writer is gone."""
    if not (header := os.read(pipe, _LENGTH.size)):
        raise EOFError("the other process ended")
    return marshal.loads(os.read(pipe, *_LENGTH.unpack(header)))


def send(channel: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    data = pack(message)
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))
    sent = channel.sendmsg([data], [rights] if descriptors else [], _NO_SIGNAL)
    if sent < len(data):
        channel.sendall(data[sent:], _NO_SIGNAL)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Raises EOFError once the other side is gone."""
    header, rights, _, _ = channel.recvmsg(_LENGTH.size, _ROOM_FOR_DESCRIPTORS, _CLOSE_ON_EXEC)
    if not header:
        raise EOFError("the other process ended")
    (size,) = _LENGTH.unpack(header)
    body = b""
    while len(body) < size:
        if not (part := channel.recv(size - len(body))):
            raise EOFError("the other process ended")
        body += part
    return marshal.loads(body), memoryview(rights[0][2]).cast("i").tolist() if rights else []


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
