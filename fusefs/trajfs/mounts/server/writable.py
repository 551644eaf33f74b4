"""A view that takes writes. Names and attributes stay in memory; each chunk that is written gets a slot on disk."""

import os
import random
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from trajfs import blobs
from trajfs.host_files import write_all
from trajfs.mounts import kernel
from trajfs.mounts.journal import Journal
from trajfs.mounts.protocol import CHUNKS_FILE, AddView, Draft, Drafts
from trajfs.mounts.server.view import Folder, Inode, Table, View
from trajfs.objects import CHUNK_BYTES, Entry

# Touching a pipe reads the clock that files are stamped with. Since Linux 6.13, that can be ahead of the coarse one.
_CLOCK, _ = os.pipe()


class WritableView(View):
    def __init__(self, table: Table, spec: AddView) -> None:
        self._directory = Path(os.fsdecode(spec.folder))
        self.journal = Journal(self._directory) if spec.journaled else None
        super().__init__(table, spec)
        self.changed: dict[int, Inode] = {}
        # The nodes that changed before and after the last freeze, with each name that did and whether it existed.
        self.reported: dict[int, dict[bytes, bool]] = {}
        self._recent: dict[int, dict[bytes, bool]] = {}
        # Files open for reading and writing, whose changes may still be in a mapping.
        self.mappable: set[int] = set()
        self._step = Drafts(self.root.id)
        self._slots = 0
        self._frozen_slots = 0
        self.unused_slots: list[int] = []
        self._id_page = self.new_id(0)
        # Git tells a replaced file by its inode number, so new ones must differ from every earlier mount's.
        self._last_inode = random.getrandbits(32)

    @cached_property
    def chunks_fd(self) -> int:
        return os.open(self._directory / CHUNKS_FILE, os.O_RDWR | os.O_CREAT, 0o600)

    def close(self) -> None:
        if "chunks_fd" in self.__dict__:
            os.close(self.chunks_fd)
        if self.journal:
            os.close(self.journal.fd)
        super().close()

    def now(self) -> int:
        """`touch` gets its time from the kernel's own clock, and later writes must not seem older or newer."""
        os.utime(_CLOCK)
        return os.fstat(_CLOCK).st_mtime_ns

    def update(self, node: Inode, **fields: object) -> None:
        self._mark(node)
        node.entry = replace(node.entry, ctime_ns=self.now(), **fields)

    def modify(self, node: Inode) -> None:
        self._mark(node)
        now = self.now()
        node.entry = replace(node.entry, mtime_ns=now, ctime_ns=now)

    def create(self, folder: Folder, name: bytes, entry: Entry) -> Inode:
        self._last_inode += 1
        id, now = self._id_page | self._last_inode, self.now()
        entry = replace(entry, mtime_ns=now, ctime_ns=now, inode=id & 0xFFFFFFFF)
        if entry.listing is None:
            node = Inode(id, self, entry, None, name, len(entry.target))
        else:
            node = Folder(id, self, entry, None, name, 0, 2)
        self._mark(node)
        self.bind(folder, name, None, node)
        return node

    def bind(self, folder: Folder, name: bytes, old: Inode | None, new: Inode | None) -> None:
        """Make `name` lead to `new` where it led to `old`. The caller counts the links of both."""
        for node in (old, new):
            if node:
                self.update(node)
        self.modify(folder)
        folder.size += (new is not None) - (old is not None)
        folder.links += isinstance(new, Folder) - isinstance(old, Folder)
        if folder.fresh is None:
            folder.fresh = set()
        if old is None and name not in folder.children:
            folder.fresh.add(name)
        existed = self._recent[folder.id].setdefault(name, old is not None)
        self._name(folder, name, new)
        if new is None and not existed:
            del self._recent[folder.id][name]
        if new is None and name in folder.fresh:
            folder.fresh.remove(name)
            del folder.children[name]
        if isinstance(new, Folder):
            new.parent, new.name = folder, name

    def forget(self, node: Inode) -> None:
        """The kernel is done with a node that has no name."""
        self._cut(node, 0)
        self.let_go(node)
        del self.changed[node.id]
        self._recent.pop(node.id, None)
        self.reported.pop(node.id, None)
        if isinstance(node, Folder):
            node.children.clear()
        if self.journal:
            self._step.nodes.pop(node.id, None)
            self._step.dropped.append(node.id)

    def read(self, node: Inode, offset: int, length: int) -> bytes:
        end = min(node.size, offset + length)
        pieces = []
        while offset < end:
            number, within = divmod(offset, CHUNK_BYTES)
            wanted = min(end - offset, CHUNK_BYTES - within)
            pieces.append(self._held_bytes(node, number, within, wanted).ljust(wanted, b"\0"))
            offset += wanted
        return b"".join(pieces)

    def write(self, node: Inode, offset: int, data: bytes) -> None:
        self.modify(node)
        self._write(node, offset, data)

    def truncate(self, node: Inode, size: int) -> None:
        self.modify(node)
        number, within = divmod(size, CHUNK_BYTES)
        if size < node.size:
            if within and node.chunks and number in node.chunks:
                self._new_slot(node, number, self._held_bytes(node, number, 0, within))
            self._cut(node, blobs.chunk_count(size))
        if not size:
            node.secret = None
        node.size, node.kept, node.version = size, min(node.kept, size), node.version + 1

    def end_step(self) -> None:
        """Record what one filesystem call changed."""
        if self.journal and (self._step.nodes or self._step.dropped):
            for id, draft in self._step.nodes.items():
                self._step.nodes[id] = _draft(self.changed[id], draft.chunks, draft.children)
            self.journal.append(self._step)
            self._step = Drafts(self.root.id)
            if self.journal.is_long:
                self.journal.restart(self.drafts())
        # Only now does nothing on disk point to these.
        while self.unused_slots and not self._frozen_slots:
            with suppress(OSError):
                kernel.punch_hole(self.chunks_fd, self.unused_slots.pop() * CHUNK_BYTES, CHUNK_BYTES)

    def freeze(self) -> Drafts:
        """The changes since `reported` was cleared. If there are none, no thaw is needed."""
        for id, names in self._recent.items():
            self.reported.setdefault(id, {}).update(names)
        self._recent = {}
        drafts = Drafts(self.root.id)
        for id, names in self.reported.items():
            node = self.changed[id]
            held = node.children if isinstance(node, Folder) else {}
            children = {name: child.id if (child := held.get(name)) else 0 for name in names}
            drafts.nodes[id] = _draft(node, node.chunks or {}, children)
        self._frozen_slots = self._slots if drafts.nodes else 0
        return drafts

    def thaw(self) -> None:
        self._frozen_slots = 0
        self.end_step()

    def drafts(self) -> Drafts:
        everything = Drafts(self.root.id)
        for id, node in self.changed.items():
            names = node.children.items() if isinstance(node, Folder) else ()
            children = {name: child.id if child else 0 for name, child in names if not child or child.changed}
            everything.nodes[id] = _draft(node, node.chunks or {}, children)
        return everything

    def _mark(self, node: Inode) -> None:
        if node.id not in self._recent:
            self._recent[node.id] = {}
        if not node.changed:
            node.changed, node.kept = True, node.entry.blob.size if node.entry.blob else 0
            self.changed[node.id] = node
            self.hold(node)
            # A hard link is found by its group, not by the name that happened to be used.
            if node.parent and node.group is None:
                self._mark(node.parent)
                self._name(node.parent, node.name, node)
            if not isinstance(node, Folder):
                node.parent = None
        if self.journal and node.id not in self._step.nodes:
            self._step.nodes[node.id] = _draft(node, {}, {})
        if node.secret and not node.version:
            self._write(node, 0, node.secret)

    def _name(self, folder: Folder, name: bytes, node: Inode | None) -> None:
        folder.children[name] = node
        self._recent[folder.id].setdefault(name, True)
        if self.journal:
            self._step.nodes[folder.id].children[name] = node.id if node else 0

    def _held_bytes(self, node: Inode, number: int, within: int, length: int) -> bytes:
        """Part of one chunk. It is short where only zeros follow."""
        if node.chunks and number in node.chunks:
            return os.pread(self.chunks_fd, length, node.chunks[number] * CHUNK_BYTES + within)
        offset = number * CHUNK_BYTES + within
        if offset >= node.kept or node.entry.blob is None:
            return b""
        return blobs.read(self.store, node.entry.blob, offset, min(length, node.kept - offset))

    def _write(self, node: Inode, offset: int, data: bytes) -> None:
        node.version += 1
        rest = memoryview(data)
        while rest:
            number, within = divmod(offset, CHUNK_BYTES)
            piece, rest = rest[: CHUNK_BYTES - within], rest[CHUNK_BYTES - within :]
            slot = node.chunks.get(number, -1) if node.chunks else -1
            if slot >= self._frozen_slots:
                write_all(self.chunks_fd, piece, slot * CHUNK_BYTES + within)
            elif len(piece) == CHUNK_BYTES or (not within and offset >= node.size):
                self._new_slot(node, number, piece)
            else:
                old = self._held_bytes(node, number, 0, CHUNK_BYTES)
                whole = b"".join((old[:within].ljust(within, b"\0"), piece, old[within + len(piece) :]))
                self._new_slot(node, number, whole)
            offset += len(piece)
            node.size = max(node.size, offset)

    def _new_slot(self, node: Inode, number: int, data: bytes | memoryview) -> None:
        slot, self._slots = self._slots, self._slots + 1
        write_all(self.chunks_fd, data, slot * CHUNK_BYTES)
        if node.chunks is None:
            node.chunks = {}
        if number in node.chunks:
            self.unused_slots.append(node.chunks[number])
        node.chunks[number] = slot
        if self.journal:
            self._step.nodes[node.id].chunks[number] = slot

    def _cut(self, node: Inode, count: int) -> None:
        chunks = node.chunks or {}
        beyond = range(count, blobs.chunk_count(node.size))
        for number in [n for n in (beyond if len(beyond) < len(chunks) else chunks) if n >= count]:
            if number in chunks:
                self.unused_slots.append(chunks.pop(number))
                if draft := self._step.nodes.get(node.id):
                    draft.chunks[number] = -1


def _draft(node: Inode, chunks: dict[int, int], children: dict[bytes, int]) -> Draft:
    origin = node.origin if isinstance(node, Folder) else None
    return Draft(
        node.entry, origin, node.group, node.links, node.size, node.kept, node.version, chunks, children
    )
