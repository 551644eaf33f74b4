"""The overlay driver: kernel overlayfs takes the writes, over the layers that `lower` makes."""

import os
import threading
import time
from collections import OrderedDict
from contextlib import ExitStack, suppress
from pathlib import Path

from trajcache.errors import Damaged, Refused
from trajfs.mounts import gaps, kernel, plain, upper
from trajfs.mounts.anchor_files import Anchor
from trajfs.mounts.anchors import LIGHTEST_GAP, Anchors, Line
from trajfs.mounts.baseline import Note
from trajfs.mounts.changes import Intake
from trajfs.mounts.disk import DiskWatch
from trajfs.mounts.git_layers import NeedsStoredStamps
from trajfs.mounts.janitor import Janitor
from trajfs.mounts.lower import Layering, Lower, Lowers
from trajfs.mounts.mount import MountSpec, Observation
from trajfs.mounts.notices import Notices
from trajfs.mounts.protocol import Fault
from trajfs.mounts.servers import Servers
from trajfs.mounts.upper_watch import UPPER, WORK, UpperWatch
from trajfs.objects import Entry
from trajfs.state import State, Tree
from trajfs.store import Store

_OPTIONS = ("index=on", "redirect_dir=on", "xino=on", "metacopy=off", "nfs_export=off")
_MERGED = "merged"
_REMEMBERED_TREES = 1024
# In FUSE requests, about what it costs to start over on a new mount, and to copy one entry or chunk.
_REQUESTS_PER_MOUNT, _REQUESTS_PER_COPY = 400, 3
# A step that makes fewer did not need the files that are on FUSE.
_REQUESTS_PER_USE = 32
# A step that makes this many, or any step on a new image of this weight, starts an anchor at once.
_HEAVY_REQUESTS = _HEAVY_IMAGE = 8192


class OverlayBacking:
    def __init__(
        self,
        driver: "OverlayDriver",
        plan: MountSpec,
        line: Line,
        anchor: Anchor | None,
        lower: Lower,
        held: ExitStack,
    ) -> None:
        self.path = plan.at or plan.folder / _MERGED
        self.arrangement = lower.arrangement
        self.served_indexes = lower.indexes if lower.plain else None
        subscription = driver.notices.subscribe() if driver.notices and not plan.at else None
        if not plan.at:
            held.callback(kernel.unmount, self.path)
        if subscription:
            held.callback(subscription.close)
        self._upper = UpperWatch(plan.folder, subscription)
        self._reading: tuple[list[Note], set[bytes]] = [], set()
        self.release = held.pop_all().close
        self._driver = driver
        self._plan = plan
        self._mounted_line = self._line = line
        self._lower = lower
        self._handles = [path / plain.HANDLES_FILE for path in lower.plain]
        self._watch = lower.watch
        # The number of requests when the mount last counted as a use, and when it is next worth replacing.
        self._counted_requests, self._due_requests = 0, _REQUESTS_PER_MOUNT
        self._judged_anchor = anchor
        self._observed_ns = time.time_ns()
        driver.disk.look()

    @property
    def is_lost(self) -> bool:
        return self._watch is not None and self._watch.is_lost

    @property
    def kept_bytes(self) -> int:
        return self._upper.baseline.disk_bytes

    def observe(self, intake: Intake, since_ns: int) -> Observation:
        watch = None if self._plan.at else self._upper
        reader = upper.Reader(self._plan, intake, self.path, self._handles, watch)
        changes = reader.changes()
        self._reading = reader.notes, reader.writable
        read_entropy, fault = self._watch.news(since_ns) if self._watch else (False, None)
        if self._watch and self._lower.has_difference_on_fuse:
            self._count_use(self._watch.requests)
        disk, since_ns = self._driver.disk, max(since_ns, self._observed_ns)
        disk.look()
        self._observed_ns = time.time_ns()
        if disk.full_ns >= since_ns:
            fault = fault or Fault("the disk under the mount was full", out_of_space=True)
        return Observation(
            changes, read_entropy, fault, disk.doubt_ns >= since_ns, intake.processes != "running"
        )

    def _count_use(self, requests: int) -> None:
        if (recent := requests - self._counted_requests) >= _REQUESTS_PER_USE:
            self._counted_requests = requests
            self._driver.anchors.count_use(
                self._plan.state, self._mounted_line, is_heavy=recent >= _HEAVY_REQUESTS
            )

    def advance(self) -> None:
        self._upper.advance(*self._reading)
        self._reading = [], set()

    def is_outdated(self, state: State) -> bool:
        """It is, once FUSE has cost it as much as a copy of what the best anchor lacks would."""
        if self._plan.at or not (self._watch and self._lower.has_difference_on_fuse):
            return False
        anchors, mounted, requests = self._driver.anchors, self._plan.state, self._watch.requests
        if (line := anchors.line_of(mounted)) is not self._mounted_line:
            # The mounted state is to have an anchor that its relatives do not share.
            self._mounted_line, self._line = line, anchors.inherit(state, line, replaces=True)
        anchor = anchors.best(state, self._line)
        if anchor is self._judged_anchor and (requests < self._due_requests or not self._lower.can_be_copied):
            return False
        affordable = (requests - _REQUESTS_PER_MOUNT) // _REQUESTS_PER_COPY
        if anchors.lacks_at_most(state, anchor, min(affordable, LIGHTEST_GAP)):
            self._driver.ask_for_copy(state.tree)
            return True
        self._judged_anchor, self._due_requests = anchor, max(requests * 3 // 2, _REQUESTS_PER_MOUNT)
        self._lower.can_be_copied = True
        if anchor and anchors.lacks_at_most(state, anchor, affordable):
            # It is too much to copy while a step waits. The mounted state comes first, as others may share it.
            if anchors.lacks_at_most(mounted, anchor, LIGHTEST_GAP // 8):
                self._line = anchors.demand(state, self._line)
            else:
                anchors.demand(mounted, self._mounted_line)
        return False

    def flush(self) -> None:
        pass

    def produced(self, state: State) -> None:
        self._line = self._driver.anchors.inherit(state, self._line)

    def written_bytes(self) -> int:
        return self._upper.growth()


class OverlayDriver:
    def __init__(
        self, store: Store, folder: Path, source: str, servers: Servers, anchors: Anchors, janitor: Janitor
    ) -> None:
        self.anchors = anchors
        self.disk = DiskWatch(folder)
        self.notices: Notices | None = None
        self._store = store
        self._folder = folder
        self._source = source
        self._lowers = Lowers(store, folder, servers, janitor)
        self._lock = threading.Lock()
        # Trees that have been mounted before, or are about to replace a mount.
        self._hot: OrderedDict[Tree, None] = OrderedDict()
        # Layers are named through this descriptor, so no character of the folder's path needs escaping.
        self._folder_fd = os.open(folder, os.O_PATH)

    def close(self) -> None:
        os.close(self._folder_fd)
        self.disk.close()
        if self.notices:
            self.notices.close()

    def tick(self) -> None:
        self.disk.look()
        self._lowers.shared.drop_stale()

    def ask_for_copy(self, tree: Tree) -> None:
        """Have the next mount of this tree get a small difference as a plain layer."""
        with self._lock:
            if len(self._hot) > _REMEMBERED_TREES:
                self._hot.popitem(last=False)
            self._hot[tree] = None

    def mount(self, plan: MountSpec, *, is_shared: bool) -> OverlayBacking | None:
        """None if this mount needs the fuse driver. A state that another mount holds too is likely to be hot."""
        if plan.owner or plan.inodes:
            return None
        state, line = plan.state, self.anchors.line_of(plan.state)
        with ExitStack() as held:
            if anchor := self.anchors.acquire(state, line):
                held.callback(self.anchors.release, anchor)
            is_new_base = (
                not (anchor or plan.at or state.shown) and gaps.weight(state.tree.root) >= _HEAVY_IMAGE
            )
            self.anchors.count_use(state, line, is_heavy=is_new_base)
            lower = self._lower(held, plan, anchor, is_shared)
            if lower is None:
                return None
            if lower.needs_anchor:
                line = self.anchors.demand(state, line)
            for path in lower.plain if plan.at else ():
                os.link(path / plain.HANDLES_FILE, plan.folder / (path.name + upper.HANDLES_SUFFIX))
            self._mount(plan, plan.top_entry(self._store), lower.paths)
            return OverlayBacking(self, plan, line, anchor, lower, held)

    def _lower(
        self, held: ExitStack, plan: MountSpec, anchor: Anchor | None, is_shared: bool
    ) -> Lower | None:
        state = plan.state
        is_hot = ((is_shared and anchor is not None) or state.tree in self._hot) and not plan.at
        copies = is_hot and self.anchors.lacks_at_most(state, anchor, LIGHTEST_GAP)
        if anchor:
            self.ask_for_copy(state.tree)
        for beneath, wanted in ((anchor, copies), (None, False)):
            with suppress(NeedsStoredStamps, Damaged):
                lower = Layering(self._lowers, held, plan, beneath).make(copies=wanted)
                if lower and (copies or beneath is not anchor) and lower.has_difference_on_fuse:
                    lower.can_be_copied = False
                return lower
        return None

    def probe(self, plan: MountSpec) -> None:
        """The kernel drops an option that it cannot honour, and mounts all the same."""
        with ExitStack() as held:
            lower = Layering(self._lowers, held, plan, None).make(copies=False)
            assert lower is not None
            (plan.folder / plain.TREE).mkdir()
            self._mount(plan, plan.state.tree.root, [*lower.paths, plan.folder / plain.TREE])
            held.callback(kernel.unmount, plan.folder / _MERGED)
            options = next(row.options for row in kernel.mount_table() if row.path == plan.folder / _MERGED)
            if {"xino=off", "index=off"} & set(options) or not (plan.folder / WORK / "index").is_dir():
                raise Refused("overlayfs cannot keep hard links there")
            notices = Notices()
            if notices.cover_overlay(plan.folder / _MERGED, plan.folder / UPPER):
                self.notices = notices
            else:
                notices.close()

    def _mount(self, plan: MountSpec, top: Entry, layers: list[Path]) -> None:
        skip = len(str(self._folder))
        *lower, own = (
            f"/proc/self/fd/{self._folder_fd}{str(path)[skip:]}" for path in (*layers, plan.folder)
        )
        for name in (UPPER, WORK, *([] if plan.at else [_MERGED])):
            os.mkdir(f"{own}/{name}", 0o700)
        plain.set_attributes(f"{own}/{UPPER}".encode(), top)
        options = [
            f"lowerdir={':'.join(lower)}",
            f"upperdir={own}/{UPPER}",
            f"workdir={own}/{WORK}",
        ]
        options += [*_OPTIONS, *([] if plan.at else ["volatile"])]
        flags = kernel.NODEV | kernel.NOATIME | (kernel.NOSUID if plan.at else 0)
        kernel.mount_overlay(self._source, plan.at or plan.folder / _MERGED, flags, ",".join(options))
