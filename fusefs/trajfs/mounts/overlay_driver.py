"""The overlay driver: kernel overlayfs takes the writes.

Its lower layers, from the top: a view of the mount's entropy regions; a view of the state, or of its difference
from the anchor; a plain folder of its sparse files, because a copy from FUSE would fill their holes; the anchor.
"""

import itertools
import os
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from trajcache.errors import Refused
from trajfs import trees
from trajfs.mounts import kernel, plain, upper
from trajfs.mounts.anchors import Anchor, Anchors, Line
from trajfs.mounts.baseline import Note
from trajfs.mounts.changes import Intake, with_ancestors
from trajfs.mounts.disk import DiskWatch
from trajfs.mounts.janitor import Janitor
from trajfs.mounts.mount import MountSpec, Observation
from trajfs.mounts.notices import Notices
from trajfs.mounts.protocol import AddView, Fault
from trajfs.mounts.servers import Server, Servers, Watch
from trajfs.mounts.sparse import sparse_files
from trajfs.mounts.upper_watch import UPPER, WORK, UpperWatch
from trajfs.objects import Entry
from trajfs.state import State, Tree
from trajfs.store import Store

SPARSE = "sparse"

_OPTIONS = ("index=on", "redirect_dir=on", "xino=on", "metacopy=off", "nfs_export=off")
_MERGED = "merged"
_IDLE_LAYERS = 64


@dataclass(eq=False)
class _Layer:
    """A lower layer that mounts share."""

    path: Path
    drop: Callable[[], None]
    users: int = 0


class OverlayBacking:
    def __init__(
        self,
        driver: "OverlayDriver",
        plan: MountSpec,
        line: Line,
        plain_layers: list[Path],
        watch: Watch | None,
        held: ExitStack,
    ) -> None:
        self.path = plan.at or plan.folder / _MERGED
        self.arrangement = "overlay" + "".join(
            f"+{'sparse' if path.parent.name == SPARSE else 'anchor'}:{path.name}" for path in plain_layers
        )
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
        self._line = line
        self._plain_layers = plain_layers
        self._watch = watch
        self._observed_ns = time.time_ns()
        driver.disk.look()

    @property
    def is_lost(self) -> bool:
        return self._watch is not None and self._watch.is_lost

    @property
    def kept_bytes(self) -> int:
        return self._upper.baseline.disk_bytes

    def observe(self, intake: Intake) -> Observation:
        handles = [path / plain.HANDLES_FILE for path in self._plain_layers]
        reader = upper.Reader(self._plan, intake, self.path, handles, None if self._plan.at else self._upper)
        changes = reader.changes()
        self._reading = reader.notes, reader.writable
        read_entropy, fault = self._watch.news() if self._watch else (False, None)
        disk, since_ns = self._driver.disk, self._observed_ns
        disk.look()
        self._observed_ns = time.time_ns()
        if disk.full_ns >= since_ns:
            fault = fault or Fault("the disk under the mount was full", out_of_space=True)
        return Observation(changes, read_entropy, fault, disk.doubt_ns >= since_ns)

    def advance(self) -> None:
        self._upper.advance(*self._reading)
        self._reading = [], set()

    def is_outdated(self, state: State) -> bool:
        return False

    def flush(self) -> None:
        pass

    def produced(self, state: State) -> None:
        self._driver.anchors.inherit(self._plan.state, state, self._line)

    def written_bytes(self) -> int:
        return self._upper.growth()


class OverlayDriver:
    def __init__(
        self, store: Store, folder: Path, source: str, servers: Servers, anchors: Anchors, janitor: Janitor
    ) -> None:
        self.anchors = anchors
        self.disk = DiskWatch(folder)
        self.notices: Notices | None = None
        self._janitor = janitor
        self._store = store
        self._folder = folder
        self._source = source
        self._servers = servers
        self._lock = threading.Lock()
        self._layers: OrderedDict[Hashable, _Layer] = OrderedDict()
        self._times_mounted = lru_cache(4 * _IDLE_LAYERS)(lambda key: itertools.count())
        # Layers are named through this descriptor, so no character of the folder's path needs escaping.
        self._folder_fd = os.open(folder, os.O_PATH)

    def close(self) -> None:
        os.close(self._folder_fd)
        if self.notices:
            self.notices.close()

    def mount(self, plan: MountSpec) -> OverlayBacking | None:
        """None if this mount needs the fuse driver."""
        if plan.owner or plan.inodes:
            return None
        tree, top = plan.state.tree, plan.top_entry(self._store)
        with ExitStack() as held:
            line, anchor = self.anchors.acquire(plan.state)
            if anchor:
                held.callback(self.anchors.release, anchor)
            sparse = sparse_files(self._store, tree, anchor.state.tree if anchor else None)
            if sparse is None:
                return None
            plain_layers = [anchor.folder] if anchor else []
            if sparse:
                linked = any(entry.links > 1 for entry in sparse.values())
                key = tuple(sparse.items()), plan.top, tree.links if linked else b""
                try:
                    layer = self._share(held, key, lambda: self._sparse_layer(tree, plan.top, sparse))
                except OSError:
                    # A state can hold longer paths and larger xattrs than a plain folder takes.
                    return None
                plain_layers.insert(0, layer.path)
            views, watch = self._views(held, plan, top, anchor, tuple(sparse))
            top_name = os.fsdecode(plan.top)
            for path in plain_layers if plan.at else ():
                os.link(path / plain.HANDLES_FILE, plan.folder / (path.name + upper.HANDLES_SUFFIX))
            self._mount(plan, top, views + [path / plain.TREE / top_name for path in plain_layers])
            return OverlayBacking(self, plan, line, plain_layers, watch, held)

    def probe(self, plan: MountSpec) -> None:
        """The kernel drops an option that it cannot honour, and mounts all the same."""
        top = plan.state.tree.root
        with ExitStack() as held:
            views, _ = self._views(held, plan, top, None, ())
            (plan.folder / plain.TREE).mkdir()
            self._mount(plan, top, [*views, plan.folder / plain.TREE])
            held.callback(kernel.unmount, plan.folder / _MERGED)
            options = next(row.options for row in kernel.mount_table() if row.path == plan.folder / _MERGED)
            if {"xino=off", "index=off"} & set(options) or not (plan.folder / WORK / "index").is_dir():
                raise Refused("overlayfs cannot keep hard links there")
            notices = Notices()
            if notices.cover_overlay(plan.folder / _MERGED, plan.folder / UPPER):
                self.notices = notices
            else:
                notices.close()

    def _views(
        self, held: ExitStack, plan: MountSpec, top: Entry, anchor: Anchor | None, omitted: tuple[bytes, ...]
    ) -> tuple[list[Path], Watch | None]:
        tree, servers = plan.state.tree, self._servers
        beneath = anchor.state.tree if anchor else None
        if tree == beneath and not plan.added:
            return [], None
        key = tree, plan.top, beneath
        server = servers.acquire(prefer=lambda server: (key, server) in self._layers)
        held.callback(servers.release, server)
        view = AddView(servers.new_name(), top, plan.top, tree.links, omitted=omitted)
        if beneath and (under := trees.lookup(self._store, beneath.root, plan.top)):
            view.under, view.under_links = under.listing, beneath.links
        paths: list[Path] = []
        is_new = True
        # Every layer of FUSE costs lookups, so the regions share one with a difference that is mounted only once.
        if tree != beneath and not (beneath and plan.added and next(self._times_mounted(key)) == 0):
            paths.append(self._share(held, key, lambda: self._view_layer(server, view), server).path)
            is_new = paths[0].parent.name == view.name
            view = AddView(servers.new_name(), top, plan.top, tree.links, (), top.listing, tree.links)
        if plan.added:
            view.added = tuple(plan.added.values())
            layer = self._view_layer(server, view)
            held.callback(layer.drop)
            paths.insert(0, layer.path)
        return paths, Watch(server, [path.parent.name for path in paths], shared=not is_new)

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

    def _share(
        self, held: ExitStack, key: Hashable, make: Callable[[], _Layer], server: Server | None = None
    ) -> _Layer:
        """The layer under this key, kept for a while after its last mount so that its caches stay warm."""
        key = key, server
        layer = self._join(key, None)
        if layer is None:
            made = make()
            layer = self._join(key, made)
            assert layer is not None
            if layer is not made:
                made.drop()
        held.callback(self._leave, layer)
        return layer

    def _join(self, key: Hashable, made: _Layer | None) -> _Layer | None:
        with self._lock:
            layer = self._layers.setdefault(key, made) if made else self._layers.get(key)
            if layer:
                layer.users += 1
                self._layers.move_to_end(key)
            return layer

    def _leave(self, layer: _Layer) -> None:
        with self._lock:
            layer.users -= 1
            idle = [key for key, each in self._layers.items() if not each.users]
            dropped = [self._layers.pop(key) for key in idle[:-_IDLE_LAYERS]]
        for each in dropped:
            each.drop()

    def _view_layer(self, server: Server, view: AddView) -> _Layer:
        path = self._servers.add_view(server, view)
        return _Layer(path, lambda: self._servers.drop_view(server, view.name))

    def _sparse_layer(self, tree: Tree, top: bytes, files: dict[bytes, Entry]) -> _Layer:
        folder = self._folder / SPARSE / uuid.uuid4().hex[:16]
        folder.mkdir(parents=True)
        try:
            plain.write_layer(self._store, tree, folder, with_ancestors([top, *files]))
        except BaseException:
            self._janitor.discard(folder)
            raise
        return _Layer(folder, lambda: self._janitor.discard(folder))
