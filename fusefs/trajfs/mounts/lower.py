"""Choose and make the lower layers of an overlay.

From the top: a view of the mount's entropy regions; a plain layer with its git indexes; a view of its difference
from the anchor, over a plain layer of its sparse files, because a copy from FUSE would fill their holes; the anchor
and those that it lies on. A small difference that is hot lies in the layer of the indexes, and has no view.
"""

import itertools
import uuid
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from trajcache.errors import Damaged
from trajfs import trees
from trajfs.mounts import git_layers, kernel, plain
from trajfs.mounts.anchor_files import Anchor
from trajfs.mounts.changes import links_of, with_ancestors
from trajfs.mounts.git_layers import Repository
from trajfs.mounts.janitor import Janitor
from trajfs.mounts.mount import MountSpec
from trajfs.mounts.plain import Stack
from trajfs.mounts.protocol import AddView
from trajfs.mounts.servers import Server, Servers, Watch
from trajfs.mounts.shared_layers import Layer, SharedLayers
from trajfs.mounts.sparse import sparse_files
from trajfs.objects import Blob, Entry, Listing
from trajfs.store import Store

COPIES = "copies"

_MOST_COVERED = 32


class Lower(Struct):
    """`paths` are all the layers, and `plain` the folders of the plain ones. `indexes` is for `StoredIndexes`."""

    paths: list[Path]
    plain: tuple[Path, ...]
    arrangement: str
    watch: Watch | None
    has_difference_on_fuse: bool
    indexes: dict[bytes, tuple[Blob, bytes]]
    # Whether the difference has too many files of git's for a copy that is used at once.
    needs_anchor: bool
    can_be_copied: bool = True


class Lowers:
    """What the layers of all mounts have in common."""

    def __init__(self, store: Store, folder: Path, servers: Servers, janitor: Janitor) -> None:
        self.shared = SharedLayers()
        self.store = store
        self.servers = servers
        self.times_mounted = lru_cache(256)(lambda key: itertools.count())
        self._folder = folder / COPIES
        self._janitor = janitor

    def plain_layer(self, held: ExitStack, key: Hashable, fill: Callable[[Path], None]) -> Path:
        def make() -> Layer:
            folder = self._folder / uuid.uuid4().hex[:16]
            folder.mkdir(parents=True)
            try:
                fill(folder)
            except BaseException:
                self._janitor.discard(folder)
                raise
            return Layer(folder, lambda: self._janitor.discard(folder), is_on_disk=True)

        return self.shared.share(held, key, make).path

    def view_layer(self, server: Server, view: AddView) -> Layer:
        path = self.servers.add_view(server, view)
        return Layer(path, lambda: self.servers.drop_view(server, view.name))


class Layering:
    """Makes one mount's layers, which last until `held` closes."""

    def __init__(self, lowers: Lowers, held: ExitStack, plan: MountSpec, anchor: Anchor | None) -> None:
        self._lowers, self._held, self._plan, self._anchor = lowers, held, plan, anchor
        self._store, self._tree = lowers.store, plan.state.tree
        self._beneath = anchor.stack if anchor else None
        self._under = self._beneath.tree if self._beneath else None

    def make(self, *, copies: bool) -> Lower | None:
        """None if this mount needs the fuse driver. `copies` asks for the difference in a plain layer.

        Raises NeedsStoredStamps.
        """
        tree, under, top = self._tree, self._under, self._plan.top
        sparse = sparse_files(self._store, tree, under)
        if sparse is None:
            return None
        stack = Stack(tree, self._beneath.folders if self._beneath else ())
        arrangement = f"overlay+anchor:{self._anchor.folder.name}" if self._anchor else "overlay"
        differs = not under or tree.root.listing != under.root.listing or tree.links != under.links
        copy = None
        try:
            if sparse:
                folder = self._sparse_layer(sparse)
                stack = Stack(tree, (folder, *stack.folders))
                arrangement += f"+sparse:{folder.name}"
            copies = copies and differs and not sparse
            repositories = self._repositories(sparse, copies)
            doubtful = self._doubtful(repositories) if copies else set()
            if copies and len(doubtful) <= _MOST_COVERED:
                # An object that is not here yet, or is damaged, is left for the program that reads it.
                with suppress(Damaged):
                    copy = self._difference_layer(stack, repositories)
                    differs, arrangement = False, f"{arrangement}+copy:{copy.name}"
            if differs:
                copy = self._index_layer(stack, repositories, sparse)
        except OSError:
            # A state can hold longer paths and larger xattrs than a plain folder takes.
            return self.make(copies=False) if copies else None
        regions, view, watch = self._views(differs, tuple(sparse), set() if differs else doubtful)
        shown = [plain.shown(folder, top) for folder in stack.folders]
        paths = [*regions, *([plain.shown(copy, top)] if copy else []), *view, *shown]
        everything = Stack(tree, (copy, *stack.folders) if copy else stack.folders)
        indexes = self._served_indexes(everything, copy, repositories)
        return Lower(
            paths, everything.folders, arrangement, watch, differs, indexes, len(doubtful) > _MOST_COVERED
        )

    def _served_indexes(
        self, everything: Stack, copy: Path | None, repositories: list[Repository]
    ) -> dict[bytes, tuple[Blob, bytes]]:
        indexes, own = {}, Stack(self._tree, (copy,) if copy else ())
        for each in repositories:
            earlier = self._under and trees.lookup(self._store, self._under.root, each.index_path)
            file = (everything if earlier == each.index_entry else own).find(each.index_path)
            if file and each.index_entry.blob:
                indexes[each.index_path] = each.index_entry.blob, file
        return indexes

    def _repositories(self, sparse: dict[bytes, Entry], copies: bool) -> list[Repository]:
        """Those that have files in a plain layer."""
        store, tree = self._store, self._tree
        work_trees = git_layers.work_trees_in(store, tree.root, with_ancestors(sparse))
        if copies:
            work_trees.update(plain.work_trees(store, tree, self._under))
        elif self._under:
            ours, theirs = (each.root.listing or Listing() for each in (tree, self._under))
            work_trees.update(git_layers.new_work_trees(store, ours, theirs))
        return git_layers.repositories(store, tree, self._beneath, work_trees)

    def _doubtful(self, repositories: list[Repository]) -> set[bytes]:
        """Git would miss an edit to a copy that is made in the copy's own second, so these stay on FUSE."""
        paths = {path for repository in repositories for path in repository.doubtful_paths()}
        if paths and self._tree.links:
            links = links_of(self._store, self._tree.links)
            paths.update(*(links.groups[links.group_of[path]] for path in paths & links.group_of.keys()))
        return paths

    def _sparse_layer(self, files: dict[bytes, Entry]) -> Path:
        def fill(folder: Path) -> None:
            plain.write_layer(self._store, self._tree, folder, only=with_ancestors([self._plan.top, *files]))

        links = self._tree.links if any(entry.links > 1 for entry in files.values()) else b""
        return self._lowers.plain_layer(self._held, (tuple(files.items()), self._plan.top, links), fill)

    def _difference_layer(self, stack: Stack, repositories: list[Repository]) -> Path:
        store, tree, beneath = self._store, self._tree, self._beneath

        def fill(folder: Path) -> None:
            plain.write_layer(store, tree, folder, beneath=self._under, downloads=False)
            for each in repositories:
                if data := git_layers.served_index(store, tree, each, beneath, stack, lambda path: False):
                    plain.overwrite(store, tree, folder, each.index_path, data)

        return self._lowers.plain_layer(self._held, ("difference", tree, stack.folders), fill)

    def _index_layer(
        self, stack: Stack, repositories: list[Repository], sparse: dict[bytes, Entry]
    ) -> Path | None:
        store, tree, beneath, plan = self._store, self._tree, self._beneath, self._plan
        key = "indexes", tree, plan.top, stack.folders

        def served() -> dict[bytes, bytes]:
            return {
                each.index_path: data
                for each in repositories
                if (data := git_layers.served_index(store, tree, each, beneath, stack, sparse.__contains__))
            }

        def fill(folder: Path) -> None:
            plain.write_layer(store, tree, folder, only=with_ancestors([plan.top]))
            for path, data in (indexes or served()).items():
                plain.overwrite(store, tree, folder, path, data)
            if any(path in sparse for each in repositories for path in each.doubtful_paths()):
                plain.wait_for_next_second(kernel.file_clock_ns())

        indexes = None if key in self._lowers.shared else served()
        return None if indexes == {} else self._lowers.plain_layer(self._held, key, fill)

    def _views(
        self, differs: bool, omitted: tuple[bytes, ...], covered: set[bytes]
    ) -> tuple[list[Path], list[Path], Watch | None]:
        """The view of the regions and of `covered`, and that of the difference. Each may be absent."""
        lowers, held, plan, beneath = self._lowers, self._held, self._plan, self._beneath
        if not (differs or plan.added or covered):
            return [], [], None
        tree, top, servers = plan.state.tree, plan.top_entry(self._store), lowers.servers
        key = tree, plan.top, self._under
        server = servers.acquire(prefer=lambda server: (key, server) in lowers.shared)
        held.callback(servers.release, server)
        view = AddView(servers.new_name(), top, plan.top, tree.links, omitted=omitted)
        if beneath and (under := trees.lookup(self._store, beneath.tree.root, plan.top)):
            view.under, view.under_links = under.listing, beneath.tree.links
        own, shared, is_new = [], [], True
        # Every layer of FUSE costs lookups, so the regions share one with a difference that is mounted only once.
        is_joint = differs and beneath and plan.added and next(lowers.times_mounted(key)) == 0
        if differs and not is_joint:
            shared = [lowers.shared.share(held, (key, server), lambda: lowers.view_layer(server, view)).path]
            is_new = shared[0].parent.name == view.name
        if plan.added or covered:
            if not is_joint:
                view = AddView(servers.new_name(), top, plan.top, tree.links, (), top.listing, tree.links)
            view.added, view.covered = tuple(plan.added.values()), tuple(covered)
            layer = lowers.view_layer(server, view)
            held.callback(layer.drop)
            own = [layer.path]
        watch = Watch(server, [path.parent.name for path in own + shared], shared=not is_new)
        return ([], own, watch) if is_joint else (own, shared, watch)
