"""The handlers that change a view. The kernel has checked permissions, and that names exist or are free."""

import errno
import functools
import os
import stat
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import pyfuse3
from pyfuse3 import EntryAttributes, FileInfo, FUSEError, RequestContext, SetattrFields

from trajfs.mounts.server import acl, loop
from trajfs.mounts.server.reading import Reading, handler
from trajfs.mounts.server.view import Folder, Inode
from trajfs.mounts.server.writable import WritableView
from trajfs.objects import Blob, Entry, Listing

# The limits of ext4.
_MAX_FILE_BYTES = (1 << 44) - 4096
_MAX_LINKS = 65000
_EARLIEST_NS, _LATEST_NS = -(1 << 31) * 10**9, ((1 << 34) - (1 << 31) - 1) * 10**9
_MAX_XATTR_BYTES = 1 << 17
_XATTR_FAMILIES = (b"user.", b"trusted.", b"security.", acl.ACCESS, acl.DEFAULT)
_NO_BYTES, _NO_NAMES = Blob(), Listing()


def editor(method: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """A handler that is given the node's view too, and whose changes are one step of its journal."""

    @handler
    @functools.wraps(method)
    def edit(self: "Filesystem", node: Inode, *args: object) -> object:
        view = node.view
        if not isinstance(view, WritableView):
            raise FUSEError(errno.EROFS)
        try:
            return method(self, view, node, *args)
        finally:
            if view.journal or view.unused_slots:
                view.end_step()

    return edit


class Filesystem(Reading):
    supports_dot_lookup = True
    enable_acl = True
    # Each write arrives at once, so it is in the journal, and in a snapshot, without a flush.
    enable_writeback_cache = False

    def init(self) -> None:
        pass

    async def _leave_to_kernel(self, *args: object) -> None:
        raise FUSEError(errno.ENOSYS)

    flush = access = poll = _leave_to_kernel

    async def forget(self, forgotten: Sequence[tuple[int, int]]) -> None:
        for id, _ in forgotten:
            node = self.table.nodes.get(id)
            if node and not node.links and not node.opens and isinstance(node.view, WritableView):
                try:
                    node.view.forget(node)
                    node.view.end_step()
                except Exception as error:
                    self.failed(node, error)

    @handler
    def open(self, node: Inode, flags: int, ctx: RequestContext) -> FileInfo:
        if flags & (os.O_ACCMODE | os.O_TRUNC):
            if not isinstance(node.view, WritableView):
                raise FUSEError(errno.EROFS)
            if flags & os.O_TRUNC:
                node.view.truncate(node, 0)
                if ctx.uid:
                    lost = stat.S_ISUID | (stat.S_ISGID if node.entry.mode & stat.S_IXGRP else 0)
                    node.view.update(node, mode=node.entry.mode & ~lost)
                node.view.update(node, xattrs=_with_xattr(node, b"security.capability", None))
                node.view.end_step()
        return self.opened(node, flags)

    @editor
    def write(self, view: WritableView, node: Inode, offset: int, data: bytes) -> int:
        if offset + len(data) > _MAX_FILE_BYTES:
            raise FUSEError(errno.EFBIG)
        view.write(node, offset, data)
        return len(data)

    async def fsync(self, id: int, datasync: bool) -> None:
        node = self.table.nodes.get(id)
        if node and isinstance(node.view, WritableView) and node.view.journal:
            try:
                for fd in (node.view.chunks_fd, node.view.journal.fd):
                    await loop.in_thread(functools.partial(os.fdatasync, fd))
            except OSError as error:
                raise self.failed(node, error) from None

    def fsyncdir(self, handle: int, datasync: bool) -> Awaitable[None]:
        return self.fsync(self._open_folders[handle], datasync)

    @editor
    def setattr(
        self,
        view: WritableView,
        node: Inode,
        wanted: EntryAttributes,
        fields: SetattrFields,
        handle: int | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        entry = node.entry
        if fields.update_size:
            if wanted.st_size > _MAX_FILE_BYTES:
                raise FUSEError(errno.EFBIG)
            view.truncate(node, wanted.st_size)
        changes: dict[str, object] = {}
        if fields.update_mode:
            changes["mode"] = stat.S_IFMT(entry.mode) | stat.S_IMODE(wanted.st_mode)
            if entry.xattrs and (access := dict(entry.xattrs).get(acl.ACCESS)):
                changes["xattrs"] = _with_xattr(node, acl.ACCESS, acl.with_mode(access, wanted.st_mode))
        if fields.update_uid:
            changes["uid"] = view.stored_owner(wanted.st_uid, 0)[0]
        if fields.update_gid:
            changes["gid"] = view.stored_owner(0, wanted.st_gid)[1]
        if fields.update_atime:
            node.atime_ns = _in_range(wanted.st_atime_ns)
        elif fields.update_mtime and node.atime_ns is None:
            node.atime_ns = entry.mtime_ns
        if fields.update_mtime:
            changes["mtime_ns"] = _in_range(wanted.st_mtime_ns)
        view.update(node, **changes)
        return self.status(node)

    def _make(
        self,
        folder: Folder,
        name: bytes,
        mode: int,
        ctx: RequestContext,
        target: bytes = b"",
        device: int = 0,
    ) -> Inode:
        assert isinstance(folder.view, WritableView)
        uid, gid = folder.view.stored_owner(ctx.uid, ctx.gid)
        is_folder = stat.S_ISDIR(mode)
        if folder.entry.mode & stat.S_ISGID:
            gid = folder.entry.gid
            mode |= stat.S_ISGID if is_folder else 0
        xattrs: tuple[tuple[bytes, bytes], ...] = ()
        if folder.entry.xattrs and not target and (default := dict(folder.entry.xattrs).get(acl.DEFAULT)):
            mode, xattrs = acl.inherit(default, mode, ctx.umask)
        blob, listing = _NO_BYTES if stat.S_ISREG(mode) else None, _NO_NAMES if is_folder else None
        entry = Entry(mode, uid, gid, xattrs=xattrs, blob=blob, listing=listing, target=target, device=device)
        return folder.view.create(folder, name, entry)

    @editor
    def create(
        self, view: WritableView, folder: Folder, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        node = self._make(folder, name, mode, ctx)
        return self.opened(node, flags), self.attributes(node)

    @editor
    def mkdir(
        self, view: WritableView, folder: Folder, name: bytes, mode: int, ctx: RequestContext
    ) -> EntryAttributes:
        return self.attributes(self._make(folder, name, mode, ctx))

    @editor
    def mknod(
        self, view: WritableView, folder: Folder, name: bytes, mode: int, device: int, ctx: RequestContext
    ) -> EntryAttributes:
        return self.attributes(self._make(folder, name, mode, ctx, device=device))

    @editor
    def symlink(
        self, view: WritableView, folder: Folder, name: bytes, target: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        return self.attributes(self._make(folder, name, stat.S_IFLNK | 0o777, ctx, target=target))

    @editor
    def link(
        self, view: WritableView, node: Inode, folder_id: int, name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        if node.links >= _MAX_LINKS:
            raise FUSEError(errno.EMLINK)
        view.bind(self._folder_beside(node, folder_id), name, None, node)
        node.links += 1
        view.entropy_reads += bool(node.secret)
        return self.attributes(node)

    @editor
    def unlink(self, view: WritableView, folder: Folder, name: bytes, ctx: RequestContext) -> None:
        node = view.child(folder, name)
        if node is None:
            raise FUSEError(errno.ENOENT)
        _replace(view, folder, name, node, None)

    async def rmdir(self, id: int, name: bytes, ctx: RequestContext) -> None:
        """Removing a view's folder is how the daemon drops it: the kernel then frees its caches too."""
        if id == self.root.id and name in self.views:
            self.views.pop(name).close()
        elif not ((node := self.table.nodes.get(id)) and node is node.view.wrapper):
            await self.unlink(id, name, ctx)

    @editor
    def rename(
        self,
        view: WritableView,
        folder: Folder,
        name: bytes,
        new_folder_id: int,
        new_name: bytes,
        flags: int,
        ctx: RequestContext,
    ) -> None:
        if flags & ~(pyfuse3.RENAME_EXCHANGE | pyfuse3.RENAME_NOREPLACE):
            raise FUSEError(errno.EINVAL)
        new_folder = self._folder_beside(folder, new_folder_id)
        node, other = view.child(folder, name), view.child(new_folder, new_name)
        if node is None:
            raise FUSEError(errno.ENOENT)
        exchange = flags & pyfuse3.RENAME_EXCHANGE
        if exchange:
            view.bind(new_folder, new_name, other, node)
        else:
            _replace(view, new_folder, new_name, other, node)
        view.bind(folder, name, node, other if exchange else None)
        # A region's bytes under another name can reach the store.
        view.entropy_reads += bool(node.secret or (exchange and other and other.secret))

    @editor
    def setxattr(
        self, view: WritableView, node: Inode, name: bytes, value: bytes, ctx: RequestContext
    ) -> None:
        if not name.startswith(_XATTR_FAMILIES):
            raise FUSEError(errno.EOPNOTSUPP)
        mode = node.entry.mode
        if name == acl.ACCESS:
            mode = mode & ~0o777 | acl.permissions(value)
        xattrs = _with_xattr(
            node, name, value if name != acl.ACCESS or acl.says_more_than_mode(value) else None
        )
        if sum(len(key) + len(data) for key, data in xattrs) > _MAX_XATTR_BYTES:
            raise FUSEError(errno.ENOSPC)
        view.update(node, mode=mode, xattrs=xattrs)

    @editor
    def removexattr(self, view: WritableView, node: Inode, name: bytes, ctx: RequestContext) -> None:
        if name in dict(node.entry.xattrs):
            view.update(node, xattrs=_with_xattr(node, name, None))
        elif name not in (acl.ACCESS, acl.DEFAULT):
            raise FUSEError(errno.ENODATA)

    def _folder_beside(self, node: Inode, id: int) -> Folder:
        folder = self.table.nodes.get(id)
        if not isinstance(folder, Folder) or folder.view is not node.view:
            raise FUSEError(errno.EXDEV)
        return folder


def _replace(view: WritableView, folder: Folder, name: bytes, old: Inode | None, new: Inode | None) -> None:
    if isinstance(old, Folder) and old.size:
        raise FUSEError(errno.ENOTEMPTY)
    view.bind(folder, name, old, new)
    if old:
        old.links = 0 if isinstance(old, Folder) else old.links - 1


def _with_xattr(node: Inode, name: bytes, value: bytes | None) -> tuple[tuple[bytes, bytes], ...]:
    others = [pair for pair in node.entry.xattrs if pair[0] != name]
    return tuple(others if value is None else sorted([*others, (name, value)]))


def _in_range(time_ns: int) -> int:
    return min(max(time_ns, _EARLIEST_NS), _LATEST_NS)
