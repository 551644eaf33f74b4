"""The kernel's notices (fanotify) of changes to chosen inodes. An inode is named by its file handle."""

import os
import struct
import subprocess
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec import Struct

from trajfs.mounts import kernel

_MODIFY, _ATTRIB, _CLOSE_WRITE, _OPEN = 0x2, 0x4, 0x8, 0x20
_MOVED, _CREATE, _DELETE, _OVERFLOW, _ON_FOLDER = 0xC0, 0x100, 0x200, 0x4000, 0x40000000
_OF_FILES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _OPEN
_OF_FOLDERS = _MODIFY | _ATTRIB | _MOVED | _CREATE | _DELETE | _ON_FOLDER
_EVENT = struct.Struct("=I2xHQ4xi")
_DETAIL = struct.Struct("=BxH8xI4x")
_INODE_DETAIL = 1
# A user may have 128 queues. Beyond this many mounts, some share one.
_MOST_QUEUES = 48
_MOST_NOTICES = 1 << 16


class News(Struct):
    """`opened` files may since have been written through a mapping, of which the kernel gives no notice."""

    changed: set[bytes] = set()
    opened: set[bytes] = set()
    names: set[tuple[bytes, bytes]] = set()
    incomplete: bool = False

    def add(self, more: "News") -> None:
        self.changed |= more.changed
        self.opened |= more.opened
        self.names |= more.names
        self.incomplete |= more.incomplete


class _Queue:
    def __init__(self) -> None:
        self.fd = kernel.open_notice_queue()
        self.lock = threading.Lock()
        self.unread: dict[Subscription, News] = {}

    def deliver(self) -> None:
        news, own_pid = News(), os.getpid()
        for mask, pid, handle, name in self._events():
            if mask & _OVERFLOW:
                news.incomplete = True
            elif name not in (b"", b"."):
                news.names.add((handle, name))
            elif mask != _OPEN:
                news.changed.add(handle)
            elif pid != own_pid:
                news.opened.add(handle)
        for subscription, unread in self.unread.items() if news != News() else ():
            unread.add(news)
            if len(unread.changed) + len(unread.opened) + len(unread.names) > _MOST_NOTICES:
                self.unread[subscription] = News(incomplete=True)

    def _events(self) -> Iterator[tuple[int, int, bytes, bytes]]:
        """Each event's mask, its process, and the inode or else the folder and name that it is about."""
        with suppress(BlockingIOError):
            # A bound, since a running program may fill the queue as fast as it is read.
            for _ in range(128):
                data, at = os.read(self.fd, 1 << 16), 0
                while at < len(data):
                    length, detail, mask, pid = _EVENT.unpack_from(data, at)
                    detail, at = at + detail, at + length
                    handle = name = b""
                    while detail < at:
                        kind, size, handle_bytes = _DETAIL.unpack_from(data, detail)
                        end = detail + _DETAIL.size + handle_bytes
                        handle = data[end - handle_bytes : end]
                        if kind == _INODE_DETAIL:
                            name = b""
                            break
                        detail += size
                        name = data[end:detail].partition(b"\0")[0]
                    yield mask, pid, handle, name
            yield _OVERFLOW, 0, b"", b""


class Subscription:
    """One mount's notices. It may also get those of others."""

    def __init__(self, queue: _Queue) -> None:
        self._queue = queue
        self._deaf = False
        with queue.lock:
            queue.unread[self] = News()

    def watch(self, path: bytes | int, *, is_folder: bool) -> None:
        """Lasts until the inode is deleted."""
        try:
            kernel.ask_for_notices(self._queue.fd, path, _OF_FOLDERS if is_folder else _OF_FILES)
        except OSError:
            self._deaf = True

    def take(self) -> News:
        with self._queue.lock:
            self._queue.deliver()
            news, self._queue.unread[self] = self._queue.unread[self], News()
        news.incomplete |= self._deaf
        return news

    def put_back(self, news: News) -> None:
        with self._queue.lock:
            self._queue.unread[self].add(news)

    def close(self) -> None:
        with self._queue.lock:
            del self._queue.unread[self]
            if not self._queue.unread:
                kernel.cancel_notices(self._queue.fd)
                self._queue.deliver()


class Notices:
    """Queues are used again, because closing one makes the caller wait for the kernel."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: list[_Queue] = []

    def subscribe(self) -> Subscription | None:
        """None if this daemon may not have notices."""
        with self._lock:
            if len(self._queues) < _MOST_QUEUES and all(queue.unread for queue in self._queues):
                with suppress(OSError):
                    self._queues.append(_Queue())
            queue = min(self._queues, key=lambda queue: len(queue.unread), default=None)
            return Subscription(queue) if queue else None

    def cover_overlay(self, merged: Path, upper: Path) -> bool:
        """Whether what is done through this empty overlay is noticed in its upper folder, as since Linux 6.5.

        Raises OSError if that folder's files have no handles.
        """
        folder = kernel.file_handle(bytes(upper))
        if (subscription := self.subscribe()) is None:
            return False
        with closing(subscription):
            subscription.watch(bytes(upper), is_folder=True)
            (probe := merged / "probe").touch()
            subscription.watch(bytes(upper / probe.name), is_folder=False)
            file = kernel.file_handle(bytes(upper / probe.name))
            noticed = [(folder, b"probe") in subscription.take().names]
            # This process's own opens are left out.
            subprocess.run(["/bin/sh", "-c", ': <"$0"', probe])
            noticed.append(file in subscription.take().opened)
            with open(probe, "wb", buffering=0) as writer:
                subscription.take()
                writer.write(b"1")
                noticed.append(file in subscription.take().changed)
            return all(noticed) and file in subscription.take().changed

    def close(self) -> None:
        while self._queues:
            os.close(self._queues.pop().fd)
