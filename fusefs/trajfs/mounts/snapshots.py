"""Turn what a driver saw into a tree. The rules for times, links, regions and litter live here alone."""

import stat
from collections import defaultdict

from msgspec.structs import replace

from trajfs import blobs, diff, trees
from trajfs.entropy import PrivateFile
from trajfs.mounts import git_index
from trajfs.mounts.changes import HOLDS_LITTER, Changes, Intake, Seen, TreeKeeper, links_of
from trajfs.mounts.git_layers import StoredIndexes
from trajfs.objects import Blob, Entry, Listing
from trajfs.state import State, Tree, write_links
from trajfs.trees import join

# Mount points and markers that a step's sandbox adds to a root filesystem, and those that any container runtime may.
SANDBOX_LITTER = frozenset(
    b"proc dev sys .dockerenv etc/resolv.conf etc/hosts etc/hostname etc/mtab "
    b"dev/pts dev/shm dev/console dev/mqueue".split()
)
LITTER = SANDBOX_LITTER | {b".dockerinit", b"run/.containerenv", b"run/secrets", b"run/podman-init"}
# The kernel stamps files with a clock that lags by up to one tick.
_CLOCK_SLACK_NS = 20_000_000
_MTAB_TARGETS = (b"/proc/mounts", b"/proc/self/mounts", b"../proc/self/mounts")


class Assembly:
    """One snapshot in the making, of a mount that shows the folder `top`. It edits `changes`."""

    def __init__(self, intake: Intake, top: bytes, changes: Changes, *, is_users: bool) -> None:
        # In a step's mount, only the step can have made /run/secrets, and the next step must find it.
        self._litter = LITTER if is_users else SANDBOX_LITTER
        self._intake = intake
        self.batch = TreeKeeper(intake.batch)
        self._base = base = intake.base.state
        self._root = Seen(base.tree.root, b"")
        if changes.top and top:
            self._root.children[top] = changes.top
        elif changes.top:
            self._root = changes.top
        # The folders that keep their old mtime: the one that the mount shows, and that one.
        self.set_aside: dict[bytes, tuple[int, int]] = {}
        # Whether a file has a ctime or inode number in the mount that the state does not keep.
        self.drops_stamps = False
        self._index_paths: list[bytes] = []
        self._continued = self._continued_folders()
        for relinked in changes.relinked:
            for path in filter(None, map(self._locate, relinked.paths)):
                self._place(path, replace(relinked.file))
        if base.regions:
            self._spell_out_moves()
            self._continued = self._continued_folders()
        self.region_files: dict[bytes, PrivateFile] = {}
        # Whether a region's bytes lie where a driver may not see them read.
        self.exposed_entropy = False
        if base.regions:
            self._take_out_regions(intake.base.added)

    def state(
        self, settled: State, start_ns: int, end_ns: int, indexes: StoredIndexes | None = None
    ) -> State:
        """The state that follows `settled`, given the time during which the mount was in use."""
        previous, window = settled.tree, (start_ns - _CLOCK_SLACK_NS, end_ns + _CLOCK_SLACK_NS)
        if self._base.config.kind == "image":
            self._drop_litter(self._root, b"", previous.root)
        links = self._regroup() if self._touches_links() else self._base.tree.links
        tree = Tree(self._write(self._root, b"", previous.root, window), links)
        if indexes and self._index_paths:
            tree = indexes.restamp(self.batch, tree, self._index_paths)
        if links == previous.links and not self._matters(previous.root, tree.root):
            return settled
        return replace(settled, tree=tree, memory=None)

    def _continued_folders(self) -> dict[bytes, tuple[bytes, Seen]]:
        return {
            folder.origin: (path, folder)
            for path, folder in self._root.folders()
            if folder.origin is not None
        }

    def _spell_out_moves(self) -> None:
        """List what a moved directory brought along, where a region may cover it."""
        for path, folder in self._root.folders():
            if folder.origin in (None, path) or not self._intake.coverage.reaches_into(path):
                continue
            assert folder.origin is not None and folder.entry.listing is not None
            for name, entry in trees.entries(self.batch, folder.entry.listing):
                if name not in folder.children:
                    origin = join(folder.origin, name)
                    child = Seen(entry, origin)
                    if entry.links > 1:
                        child.link = links_of(self.batch.store, self._base.tree.links).group_of[origin]
                    folder.children[name] = child

    def _locate(self, origin: bytes) -> bytes | None:
        """Where a path of the base is now, unless it is gone or the driver has named it."""
        above, _, name = origin.rpartition(b"/")
        while above not in self._continued:
            above, _, name = above.rpartition(b"/")
        path, folder = self._continued[above]
        return None if name in folder.children else join(path, origin[len(above) :].lstrip(b"/"))

    def _place(self, path: bytes, seen: Seen) -> None:
        *above, last = path.split(b"/")
        folder, reached = self._root, b""
        for name in above:
            child, reached = folder.children.get(name), join(reached, name)
            if child is None:
                entry = self._intake.settled_child(folder, name)
                assert entry is not None and folder.origin is not None
                child = folder.children[name] = Seen(entry, join(folder.origin, name))
                self._continued[join(folder.origin, name)] = reached, child
            folder = child
        folder.children[last] = seen

    def _take_out_regions(self, added: dict[bytes, PrivateFile]) -> None:
        for file, path in [(file, self._locate(origin)) for origin, file in added.items()]:
            assert file.entry is not None
            if path == file.path:
                self.region_files[path] = file
            elif path is not None:
                self.exposed_entropy = True
                blob = file.entry.blob and blobs.write(self._intake.batch_for(path), file.data)
                self._place(path, Seen(replace(file.entry, blob=blob)))
        leaving = []
        for path, folder in self._root.folders():
            for name, child in folder.children.items():
                if child and self._intake.coverage.policy(join(path, name), child.entry.listing is not None):
                    self._keep_private(join(path, name), child.entry, added)
                    leaving.append((folder, name))
        for folder, name in leaving:
            folder.children[name] = None

    def _keep_private(self, path: bytes, entry: Entry, added: dict[bytes, PrivateFile]) -> None:
        data = self._intake.read_private(entry.blob) if entry.blob else b""
        if data and path in added and data == added[path].data:
            self.exposed_entropy = True
        bare = replace(entry, links=1, blob=entry.blob and Blob(), listing=entry.listing and Listing())
        self.region_files[path] = PrivateFile(path, bare, data)

    def _drop_litter(self, folder: Seen, path: bytes, previous: Entry | None) -> bool:
        """Returns whether there was any."""
        dropped = False
        for name, child in folder.children.items():
            here = join(path, name)
            holds_litter = here in HOLDS_LITTER
            if child is None or not (holds_litter or here in self._litter):
                continue
            old = trees.lookup(self.batch, previous, name) if previous else None
            held_litter = holds_litter and self._drop_litter(child, here, old)
            if old is None and (held_litter or here in self._litter) and _is_empty(here, child):
                folder.children[name] = None
                dropped = True
        return dropped

    def _touches_links(self) -> bool:
        for _, folder in self._root.folders():
            for name, child in folder.children.items():
                if child and child.link is not None:
                    return True
                if not self._base.tree.links or folder.origin is None:
                    continue
                if child is None or child.origin != join(folder.origin, name):
                    old = trees.lookup(self.batch, folder.entry, name)
                    if old and (old.links > 1 or old.listing is not None):
                        return True
        return False

    def _regroup(self) -> bytes:
        """Give all names of each inode one entry, and return the new table's digest."""
        members: dict[int, list[bytes]] = defaultdict(list)
        entries: dict[int, Entry] = {}
        for path, folder in self._root.folders():
            for name, child in folder.children.items():
                if child and child.link is not None:
                    members[child.link].append(join(path, name))
                    entries.setdefault(child.link, child.entry)
        for number, group in enumerate(links_of(self.batch.store, self._base.tree.links).groups):
            kept = list(filter(None, map(self._locate, group)))
            members[number] += kept
            if kept and len(kept) < len(group) and number not in entries:
                entry = trees.lookup(self.batch, self._base.tree.root, group[0])
                assert entry is not None
                entries[number] = entry
        for number, entry in entries.items():
            for path in members[number]:
                self._place(path, Seen(replace(entry, links=len(members[number]))))
        groups = sorted(tuple(sorted(paths)) for paths in members.values() if len(paths) > 1)
        return write_links(self.batch, tuple(groups))

    def _write(self, seen: Seen, path: bytes, previous: Entry | None, window: tuple[int, int]) -> Entry:
        entry = seen.entry
        assert entry.listing is not None
        before = previous.listing if previous else None
        updates: dict[bytes, Entry | None] = {}
        for name, child in seen.children.items():
            if child and child.entry.listing is not None:
                old = trees.find(self.batch, before or Listing(), name)
                updates[name] = self._write(child, join(path, name), old, window)
            else:
                updates[name] = child.entry if child else None
                if child and child.entry.blob and git_index.is_index_path(join(path, name)):
                    self._index_paths.append(join(path, name))
        listing = trees.update(self.batch, entry.listing, updates)
        if previous and before and self._keeps_times(previous, entry.mtime_ns, before, listing, window):
            old = previous
            if entry.mtime_ns != old.mtime_ns:
                self.set_aside[path] = entry.mtime_ns, old.mtime_ns
            return replace(
                entry, listing=listing, mtime_ns=old.mtime_ns, ctime_ns=old.ctime_ns, inode=old.inode
            )
        return replace(entry, listing=listing)

    def _keeps_times(
        self, previous: Entry, mtime_ns: int, before: Listing, after: Listing, window: tuple[int, int]
    ) -> bool:
        if mtime_ns == previous.mtime_ns:
            return True
        return (
            window[0] <= mtime_ns <= window[1]
            and before.names == after.names
            and all(
                old and new and stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode)
                for _, old, new in diff.changed_names(self.batch, before, after)
            )
        )

    def _matters(self, old: Entry, new: Entry) -> bool:
        """Whether two trees differ in more than the ctimes and inode numbers that git does not look at."""
        if old.content() != new.content():
            return True
        changes = list(diff.changes(self.batch, old, new))
        self.drops_stamps = any(change.new and not change.new.listing for change in changes)
        return any(change.in_mtime for change in changes) or any(git_index.in_work_trees(self.batch, changes))


def _is_empty(path: bytes, seen: Seen) -> bool:
    entry = seen.entry
    if entry.listing is not None:
        return not entry.listing.names and not any(seen.children.values())
    if entry.blob is not None:
        return entry.blob.size == 0 and seen.link is None
    return path == b"etc/mtab" and entry.target in _MTAB_TARGETS
