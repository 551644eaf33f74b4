"""The handlers that change nothing, and the guard around every handler."""

import errno
import functools
import itertools
import os
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import pyfuse3
from pyfuse3 import EntryAttributes, FileInfo, FUSEError, ReaddirToken, RequestContext

from trajcache.errors import Damaged
from trajfs import blobs
from trajfs.mounts.changes import escape_xattr
from trajfs.mounts.protocol import AddView, Fault, Fetch, Log, encode
from trajfs.mounts.server import loop
from trajfs.mounts.server.view import PRIVATE_FOLDER, Folder, Inode, Table, View
from trajfs.mounts.server.writable import WritableView
from trajfs.objects import CHUNK_BYTES, MAX_NAME_BYTES
from trajfs.store import Store

_BLOCK_BYTES = 4096
_PUSHED_BYTES = 128 * 1024
# Nothing changes behind the kernel's back.
_FOREVER = 10**9


class _Missing(Exception):
    def __init__(self, key: bytes) -> None:
        self.key = key


def handler(method: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Hands the method its node. It is run again once a missing object is fetched, so it reads before it edits."""

    @functools.wraps(method)
    async def guarded(self: "Reading", id: int, *args: object) -> object:
        node = None
        asked: tuple[bytes, ...] = ()
        while True:
            self.asked = asked
            try:
                node = self.table.nodes.get(id) or self.table.find(id)
                if node is None:
                    raise FUSEError(errno.ESTALE)
                node.view.requests += 1
                return method(self, node, *args)
            except FUSEError:
                raise
            except _Missing as missing:
                asked += (missing.key,)
            except Exception as error:
                raise self.failed(node, error) from None
            await self.fetch(asked[-1])

    return guarded


class Reading:
    """A file's handle is its node id."""

    def __init__(self, store: Store, events: Connection, scratch: bytes, only: AddView | None) -> None:
        self.table = Table(store)
        self.views: dict[bytes, View] = {}
        self.asked: tuple[bytes, ...] = ()
        # A name in the root that leads to any node, for the daemon to flush it by.
        self.door = os.urandom(16).hex()
        self._events = events
        self._scratch = scratch
        self._fetching: dict[bytes, loop.Waiters] = {}
        self._listings: dict[int, list[tuple[bytes, Inode | None]]] = {}
        self._open_folders: dict[int, int] = {}
        self._handles = itertools.count(1)
        # pyfuse3 has sent each reply before the next handler runs, so one of each will do.
        self._attributes, self._absent = EntryAttributes(), EntryAttributes()
        for reply in (self._attributes, self._absent):
            reply.entry_timeout = reply.attr_timeout = _FOREVER
        # A lookup can give only the node id as the inode number. With this reply, `stat` has to ask again.
        self._uncached = EntryAttributes()
        self._uncached.entry_timeout, self._uncached.attr_timeout = _FOREVER, 0
        self._attributes.st_blksize = self._uncached.st_blksize = CHUNK_BYTES
        self._absent.st_ino = 0
        store.fetch_missing = self._interrupt
        loop.watch(events.fileno(), lambda: loop.wake(self._fetching.pop(events.recv_bytes())))
        self.add_view(only or AddView("", PRIVATE_FOLDER))
        self.root = self.views[b""].root

    def add_view(self, spec: AddView) -> None:
        self.views[spec.name.encode()] = (WritableView if spec.folder else View)(self.table, spec)

    def _interrupt(self, key: bytes) -> None:
        if key not in self.asked:
            raise _Missing(key)

    async def fetch(self, key: bytes) -> None:
        if key not in self._fetching:
            self._fetching[key] = []
            self._events.send_bytes(encode(Fetch(key)))
        await loop.wait_in(self._fetching[key])

    def failed(self, node: Inode | None, error: Exception) -> FUSEError:
        """Count a fault against the node's view, or against all if the node is unknown."""
        expected = isinstance(error, Damaged | OSError)
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        for view in [node.view] if node else self.views.values():
            view.faults += 1
            view.fault = Fault(str(error) if expected else repr(error), full, time.time_ns())
        text = str(error) if expected else "".join(traceback.format_exception(error))
        self._events.send_bytes(encode(Log(f"a mount returned an error: {text}")))
        return FUSEError(errno.ENOSPC if full else errno.EIO)

    def attributes(self, node: Inode) -> EntryAttributes:
        entry = node.entry
        attributes = self._uncached if node.id in node.view.inodes else self._attributes
        reply: Any = attributes
        reply.st_ino = node.id
        # The index of overlayfs keeps this, which tells a snapshot whose copy it holds.
        reply.generation = 0 if node.group is None else node.group + 1
        reply.st_mode = entry.mode
        reply.st_nlink = node.links
        reply.st_uid = entry.uid or node.view.uid
        reply.st_gid = entry.gid or node.view.gid
        reply.st_rdev = entry.device
        reply.st_mtime_ns = entry.mtime_ns
        reply.st_ctime_ns = entry.ctime_ns
        reply.st_atime_ns = entry.mtime_ns if node.atime_ns is None else node.atime_ns
        if entry.blob is None:
            folder = entry.listing is not None
            reply.st_size = _BLOCK_BYTES if folder else node.size
            reply.st_blocks = _BLOCK_BYTES // 512 if folder else 0
        else:
            held = reply.st_size = node.size
            if entry.blob.holes or node.changed:
                chunks = blobs.chunk_count(entry.blob.size) - entry.blob.holes
                if node.changed:
                    chunks = min(chunks, blobs.chunk_count(node.kept)) + len(node.chunks or ())
                held = min(held, chunks * CHUNK_BYTES)
            reply.st_blocks = -(-held // _BLOCK_BYTES) * (_BLOCK_BYTES // 512)
        return attributes

    def status(self, node: Inode) -> EntryAttributes:
        """The attributes for a reply that the kernel takes no node id from."""
        attributes = self.attributes(node)
        if inode := node.view.inodes.get(node.id):
            attributes.st_ino = inode
        return attributes

    @handler
    def lookup(self, folder: Folder, name: bytes, ctx: RequestContext) -> EntryAttributes:
        if name in (b".", b".."):
            return self.attributes(folder if name == b"." else folder.parent or self.root)
        if len(name) > MAX_NAME_BYTES:
            raise FUSEError(errno.ENAMETOOLONG)
        if folder is self.root:
            if view := self.views.get(name):
                return self.attributes(view.wrapper)
            door, _, id = name.partition(b"-")
            if door == self.door.encode() and (node := self.table.find(int(id))):
                return self.attributes(node)
        node = folder.view.child(folder, name)
        return self.attributes(node) if node else self._absent

    @handler
    def getattr(self, node: Inode, ctx: RequestContext) -> EntryAttributes:
        return self.status(node)

    @handler
    def readlink(self, node: Inode, ctx: RequestContext) -> bytes:
        return node.entry.target

    def opened(self, node: Inode, flags: int) -> FileInfo:
        view = node.view
        if flags & os.O_ACCMODE == os.O_RDWR and isinstance(view, WritableView):
            view.mappable.add(node.id)
        if not node.opens:
            view.hold(node)
            # Sending a small file now saves the request for it. No reader can be holding its pages yet.
            if 0 < node.size <= _PUSHED_BYTES and not flags & os.O_WRONLY and not node.changed:
                self._push(node)
        node.opens += 1
        # A region's file is not cached between opens, so that every reader is noticed.
        return FileInfo(node.id, False, not node.secret)

    def _push(self, node: Inode) -> None:
        if node.entry.blob and self.table.first_open(node.id):
            try:
                data = blobs.read(self.table.store, node.entry.blob)
                pyfuse3.notify_store(node.id, 0, data)
            except (Damaged, _Missing, OSError):
                return

    @handler
    def release(self, node: Inode) -> None:
        node.opens -= 1
        if not node.opens:
            if isinstance(node.view, WritableView):
                node.view.mappable.discard(node.id)
            if not node.changed and node.group is None and node.secret is None:
                node.view.let_go(node)

    @handler
    def read(self, node: Inode, offset: int, length: int) -> bytes:
        if node.secret:
            node.view.entropy_reads += 1
        if node.changed:
            assert isinstance(node.view, WritableView)
            return node.view.read(node, offset, length)
        if node.secret is not None:
            return node.secret[offset : offset + length]
        assert node.entry.blob is not None
        return blobs.read(self.table.store, node.entry.blob, offset, length)

    async def opendir(self, id: int, ctx: RequestContext) -> int:
        handle = next(self._handles)
        self._open_folders[handle] = id
        return handle

    def readdir(self, handle: int, start: int, token: ReaddirToken) -> Awaitable[None]:
        return self._list(self._open_folders[handle], handle, start, token)

    @handler
    def _list(self, folder: Folder, handle: int, start: int, token: ReaddirToken) -> None:
        if start == 0 or handle not in self._listings:
            dots = [(b".", folder), (b"..", folder.parent or folder)]
            self._listings[handle] = [*dots, *folder.view.children(folder)]
        listing = self._listings[handle]
        reply: Any = pyfuse3.readdir_reply
        for place in range(start, len(listing)):
            name, node = listing[place]
            # The kernel believes each reply, so none may be older than a change to this directory.
            if node is None or name in folder.children:
                node = folder.children.get(name)
            if node and not reply(token, name, self.attributes(node), place + 1):
                return

    async def releasedir(self, handle: int) -> None:
        self._open_folders.pop(handle, None)
        self._listings.pop(handle, None)

    @handler
    def getxattr(self, node: Inode, name: bytes, ctx: RequestContext) -> bytes:
        for key, value in node.entry.xattrs:
            if _shown_xattr(node, key) == name:
                return value
        raise FUSEError(errno.ENODATA)

    @handler
    def listxattr(self, node: Inode, ctx: RequestContext) -> Sequence[bytes]:
        names = [_shown_xattr(node, key) for key, _ in node.entry.xattrs]
        return [name for name in names if ctx.uid == 0 or not name.startswith(b"trusted.")]

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        try:
            disk = os.statvfs(self._scratch)
        except OSError as error:
            raise self.failed(self.root, error) from None
        reply = pyfuse3.StatvfsData()
        for field in ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "favail"):
            setattr(reply, f"f_{field}", getattr(disk, f"f_{field}"))
        reply.f_namemax = MAX_NAME_BYTES
        return reply


def _shown_xattr(node: Inode, name: bytes) -> bytes:
    return name if isinstance(node.view, WritableView) else escape_xattr(name)
