"""The fuse driver: the server itself takes the writes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from trajfs import blobs, trees
from trajfs.editor import check_depth
from trajfs.mounts import journal, kernel
from trajfs.mounts.baseline import Baseline, Known, Note
from trajfs.mounts.changes import Changes, Intake, Relinked, Seen, links_of
from trajfs.mounts.mount import MountSpec, Observation
from trajfs.mounts.protocol import CHUNKS_FILE, AddView, Draft, Drafts, Fault, Freeze, Inspect, Thaw
from trajfs.mounts.servers import ServerDied, Servers, Watch
from trajfs.mounts.snapshots import LITTER
from trajfs.objects import CHUNK_BYTES, Blob, Entry, Listing
from trajfs.state import State
from trajfs.store import Store
from trajfs.trees import join

# What a changed name is taken to cost, so that a flood of empty files counts too.
_NODE_BYTES = 1024


class FuseBacking:
    def __init__(self, store: Store, servers: Servers, plan: MountSpec) -> None:
        self.arrangement = f"fuse+owner:{plan.owner[0]}:{plan.owner[1]}" if plan.owner else "fuse"
        self.kept_bytes = 0
        self.served_indexes: dict[bytes, tuple[Blob, bytes]] | None = None
        self._plan = plan
        self._baseline = Baseline()
        self._notes: list[Note] = []
        self._advanced = False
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

    @property
    def is_lost(self) -> bool:
        return self._watch.is_lost

    def observe(self, intake: Intake, since_ns: int) -> Observation:
        try:
            advanced, self._advanced = self._advanced, False
            reply = self._server.call(Freeze(self._name, flushed=False, advanced=advanced))
            if reply.drafts is None:
                self._sync(reply.unflushed)
                reply = self._server.call(Freeze(self._name, flushed=True))
        except ServerDied as error:
            changes = read_offline(self._plan, intake) if self._plan.at else None
            return Observation(changes, fault=Fault(str(error)))
        assert reply.drafts is not None
        try:
            reader = _Reader(self._plan, intake, reply.drafts, self._baseline)
            changes, self._notes = reader.changes(), reader.notes
        finally:
            if reply.drafts.nodes:
                with suppress(ServerDied):
                    self._server.call(Thaw(self._name))
        return Observation(changes, *self._watch.news(since_ns, reply))

    def advance(self) -> None:
        if self._notes:
            self._baseline.advance(self._notes)
            self.kept_bytes = self._held_bytes()
        self._notes, self._advanced = [], True

    def is_outdated(self, state: State) -> bool:
        return False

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
        return max(0, self._held_bytes() - self.kept_bytes)

    def _held_bytes(self) -> int:
        total = 0
        with suppress(ServerDied, FileNotFoundError):
            total += self._server.call(Inspect([self._name])).nodes * _NODE_BYTES
            total += (self._plan.folder / CHUNKS_FILE).stat().st_blocks * 512
        return total


def read_offline(plan: MountSpec, intake: Intake) -> Changes:
    return _Reader(plan, intake, journal.replay(plan.folder), Baseline()).changes()


class _Reader:
    """`drafts` are the nodes that have changed since the baseline. Its keys are node ids."""

    def __init__(self, plan: MountSpec, intake: Intake, drafts: Drafts, baseline: Baseline) -> None:
        self.notes: list[Note] = []
        self._plan = plan
        self._intake = intake
        self._drafts = drafts
        self._baseline = baseline
        self._suspects = baseline.suspects(drafts.nodes, ())

    def changes(self) -> Changes:
        plan, root, changes = self._plan, self._drafts.root, Changes(None)
        for id, draft in self._drafts.nodes.items():
            if draft.group is not None and draft.links:
                group = links_of(self._intake.batch.store, plan.state.tree.links).groups[draft.group]
                file = self._file(id, draft, group[0])
                changes.relinked.append(Relinked(file, list(filter(None, map(self._baseline.follow, group)))))
        if root in self._drafts.nodes or self._suspects:
            changes.top = self._seen(root, Note(None, b"root"), plan.top)
        return changes

    def _seen(self, id: int, note: Note, path: bytes) -> Seen:
        check_depth(path)
        known = self._baseline.get(id)
        # An unchanged node is a folder on the way to a change, or litter that the base leaves out.
        draft = self._drafts.nodes.get(id) or (known and known.version)
        assert isinstance(draft, Draft)
        self.notes.append(note)
        if draft.entry.listing is None:
            note.found = Known(id, draft if path in LITTER else draft.version)
            return self._file(id, draft, path)
        origin = draft.origin
        note.found = Known(id, replace(draft, children={}), origin=origin, names={})
        source = self._baseline.path(known) if known else origin and self._baseline.follow(origin)
        old = self._intake.settled_folder(source)
        seen = Seen(replace(draft.entry, listing=old.listing if old else Listing()), source if old else None)
        for name, child in (self._earlier_children(known, seen, path) | draft.children).items():
            if child:
                seen.children[name] = self._seen(child, Note(id, name), join(path, name))
            else:
                self.notes.append(Note(id, name, hides=origin is not None))
                seen.children[name] = None
        return seen

    def _earlier_children(self, known: Known | None, seen: Seen, path: bytes) -> dict[bytes, int]:
        """Those in the baseline that must be looked at again."""
        if known is None or not known.names:
            return {}
        unstored = (
            known.names.keys() if seen.origin is None else self._intake.unstored_names(seen, path, known)
        )
        names = self._suspects.get(known, set()) | unstored
        return {name: cast(int, child.key) for name in names if (child := known.names[name])}

    def _file(self, id: int, draft: Draft, path: bytes) -> Seen:
        link = None if draft.links == 1 and draft.group is None else -id
        return Seen(self._entry(id, draft, path), link=link)

    def _entry(self, id: int, draft: Draft, path: bytes) -> Entry:
        blob, batch = draft.entry.blob, self._intake.batch_for(path)
        if blob is None or not draft.version or self._intake.skims:
            return draft.entry
        key = id, draft.version
        if known := self._intake.recall(key) or self._settled_blob(id, draft):
            blob = known
        else:
            blob = blobs.truncate(batch, blob, draft.kept) if draft.kept < blob.size else blob
            blob = blobs.patch(batch, blob, _chunks(self._plan.folder, draft), draft.size)
        self._intake.learn(key, blob, path)
        return replace(draft.entry, blob=blob)

    def _settled_blob(self, id: int, draft: Draft) -> Blob | None:
        known = self._baseline.get(id)
        if known is None or known.version != draft.version:
            return None
        entry = trees.lookup(
            self._intake.batch, self._intake.base.state.tree.root, self._baseline.path(known)
        )
        return entry.blob if entry else None


def _chunks(folder: Path, draft: Draft) -> Iterator[tuple[int, bytes]]:
    if draft.chunks:
        with open(folder / CHUNKS_FILE, "rb", buffering=0) as file:
            for number, slot in draft.chunks.items():
                length = min(CHUNK_BYTES, draft.size - number * CHUNK_BYTES)
                yield number, os.pread(file.fileno(), length, slot * CHUNK_BYTES)
