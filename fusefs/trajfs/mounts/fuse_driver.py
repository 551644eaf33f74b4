"""The fuse driver: the server itself takes the writes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from trajfs import blobs
from trajfs.editor import check_depth
from trajfs.mounts import journal, kernel
from trajfs.mounts.changes import Changes, Intake, Seen
from trajfs.mounts.mount import MountSpec, Observation
from trajfs.mounts.protocol import CHUNKS_FILE, AddView, Draft, Drafts, Fault, Freeze, Inspect, Thaw
from trajfs.mounts.servers import ServerDied, Servers, Watch
from trajfs.objects import CHUNK_BYTES, Entry
from trajfs.state import State
from trajfs.store import Batch, Store
from trajfs.trees import join

# What a changed name is taken to cost, so that a flood of empty files counts too.
_NODE_BYTES = 1024


class FuseBacking:
    def __init__(self, store: Store, servers: Servers, plan: MountSpec) -> None:
        self.arrangement = f"fuse+owner:{plan.owner[0]}:{plan.owner[1]}" if plan.owner else "fuse"
        self._plan = plan
        dedicated = plan.at is not None and os.geteuid() != 0
        self._name = "" if dedicated else servers.new_name()
        view = AddView(
            self._name,
            plan.top_entry(store),
            plan.top,
            plan.state.tree.links,
            tuple(plan.added.values()),
            folder=bytes(plan.folder),
            journaled=plan.at is not None,
            owner=plan.owner,
            inodes=plan.inodes,
        )
        with ExitStack() as held:
            if plan.at and dedicated:
                self._server = servers.dedicated(plan.at, view)
                held.callback(self._server.stop)
            else:
                self._server = servers.acquire()
                held.callback(servers.release, self._server)
                self.path = servers.add_view(self._server, view)
                held.callback(servers.drop_view, self._server, self._name)
                if plan.at:
                    kernel.bind_without_privileges(self.path, plan.at)
            self.path = plan.at or self.path
            self._watch = Watch(self._server, [self._name])
            self.release = held.pop_all().close

    def observe(self, intake: Intake) -> Observation:
        try:
            reply = self._server.call(Freeze(self._name, flushed=False))
            if reply.drafts is None:
                self._sync(reply.unflushed)
                reply = self._server.call(Freeze(self._name, flushed=True))
        except ServerDied as error:
            changes = read_offline(self._plan, intake) if self._plan.at else None
            return Observation(changes, fault=Fault(str(error)))
        assert reply.drafts is not None
        try:
            changes = _Reader(self._plan, intake, reply.drafts).changes()
        finally:
            with suppress(ServerDied):
                self._server.call(Thaw(self._name))
        return Observation(changes, *self._watch.news(reply))

    def flush(self) -> None:
        with suppress(ServerDied):
            self._sync(self._server.call(Freeze(self._name, flushed=False)).unflushed)
            self._server.call(Thaw(self._name))

    def _sync(self, doors: list[str]) -> None:
        assert self._server.path is not None
        for door in doors:
            for access in (os.O_WRONLY, os.O_RDONLY):
                # A write that fails is counted as a fault by the server.
                with suppress(OSError), open(os.open(self._server.path / door, access), "rb") as file:
                    os.fsync(file.fileno())
                    break

    def produced(self, state: State) -> None:
        pass

    def written_bytes(self) -> int:
        total = 0
        with suppress(ServerDied, FileNotFoundError):
            total += self._server.call(Inspect([self._name])).nodes * _NODE_BYTES
            total += (self._plan.folder / CHUNKS_FILE).stat().st_blocks * 512
        return total


def read_offline(plan: MountSpec, intake: Intake) -> Changes:
    return _Reader(plan, intake, journal.replay(plan.folder)).changes()


class _Reader:
    def __init__(self, plan: MountSpec, intake: Intake, drafts: Drafts) -> None:
        self._plan = plan
        self._intake = intake
        self._drafts = drafts

    def changes(self) -> Changes:
        plan, nodes = self._plan, self._drafts.nodes
        if self._drafts.root in nodes:
            top = self._seen(self._drafts.root, plan.top)
        else:
            top = Seen(plan.top_entry(self._intake.batch), plan.top)
        relinked = {
            draft.group: self._entry(id, self._intake.batch)
            for id, draft in nodes.items()
            if draft.group is not None and draft.links
        }
        return Changes(top, relinked)

    def _seen(self, id: int, path: bytes) -> Seen:
        check_depth(path)
        draft = self._drafts.nodes[id]
        if draft.entry.listing is None:
            link = -id if draft.group is None and draft.links > 1 else draft.group
            return Seen(self._entry(id, self._intake.batch_for(path)), link=link)
        seen = Seen(draft.entry, draft.origin)
        for name, child in draft.children.items():
            seen.children[name] = self._seen(child, join(path, name)) if child else None
        return seen

    def _entry(self, id: int, batch: Batch) -> Entry:
        draft = self._drafts.nodes[id]
        blob = draft.entry.blob
        if blob is None or not draft.version:
            return draft.entry
        key = id, draft.version
        if known := self._intake.recall(key):
            blob = known
        else:
            blob = blobs.truncate(batch, blob, draft.kept) if draft.kept < blob.size else blob
            blob = blobs.patch(batch, blob, _chunks(self._plan.folder, draft), draft.size)
        if batch is self._intake.batch:
            self._intake.learned[key] = blob
        return replace(draft.entry, blob=blob)


def _chunks(folder: Path, draft: Draft) -> Iterator[tuple[int, bytes]]:
    if draft.chunks:
        with open(folder / CHUNKS_FILE, "rb", buffering=0) as file:
            for number, slot in draft.chunks.items():
                length = min(CHUNK_BYTES, draft.size - number * CHUNK_BYTES)
                yield number, os.pread(file.fileno(), length, slot * CHUNK_BYTES)
