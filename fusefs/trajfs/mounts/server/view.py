"""One stored tree as the kernel sees it, read only when asked.

A node id is also the inode number: a page, the entry's place in it, and the stored low 32 bits. A page is one
leaf of one directory in one view. So equal files never share an inode, and a file that is neither open nor
changed needs no memory, however long the kernel keeps it.
"""

import errno
import os
import stat
from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct

from trajfs import diff, trees
from trajfs.entropy import PrivateFile
from trajfs.mounts.changes import links_of, regrouped, with_ancestors
from trajfs.mounts.protocol import VIEW_ROOT, AddView, Fault
from trajfs.objects import Entry, Listing
from trajfs.store import Leaf, Store
from trajfs.trees import join

PRIVATE_FOLDER = Entry(stat.S_IFDIR | 0o700, listing=Listing())

_PAGE_SHIFT = 37
# The top four bits are left to overlayfs, which numbers its layers there.
_PAGES = 1 << 23
_LOW = 0xFFFFFFFF
_WHITEOUT = Entry(stat.S_IFCHR, inode=1)


class Inode(Struct, gc=False, eq=False):
    """`parent` and `name` say where a directory is, and where any other node was found."""

    id: int
    view: "View"
    entry: Entry
    parent: "Folder | None"
    name: bytes
    size: int = 0
    links: int = 1
    group: int | None = None
    opens: int = 0
    atime_ns: int | None = None
    # The bytes that a region's file began with, until it is emptied.
    secret: bytes | None = None
    changed: bool = False
    kept: int = 0
    version: int = 0
    chunks: dict[int, int] | None = None


class Folder(Inode, gc=False):
    """`size` counts names. `children` overrides the stored ones, and `fresh` are those that override none."""

    origin: bytes | None = None
    under: Listing | None = None
    children: dict[bytes, Inode | None] = {}
    fresh: set[bytes] | None = None
    pages: dict[bytes, int] = {}


class Page(Struct, gc=False):
    """`warm` has a bit for each file that has been opened."""

    folder: Folder
    leaf: bytes
    warm: int = 0


class Table:
    """Every node id that a server has handed out."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.nodes: dict[int, Inode] = {}
        self.pages: dict[int, Page | None] = {}
        self._last_page = 0

    def new_page(self, page: Page | None) -> int:
        if len(self.pages) >= _PAGES - 1:
            raise OSError(errno.ENOMEM, "too many files are mounted")
        while True:
            self._last_page = self._last_page % (_PAGES - 1) + 1
            if self._last_page not in self.pages:
                self.pages[self._last_page] = page
                return self._last_page

    def find(self, id: int) -> Inode | None:
        if node := self.nodes.get(id):
            return node
        page = self.pages.get(id >> _PAGE_SHIFT)
        if page is None:
            return None
        leaf = self.store.node(page.leaf)
        assert isinstance(leaf, Leaf)
        name = list(leaf.entries)[id >> 32 & 31]
        return page.folder.view.node(id, page.folder, name, leaf.entries[name])

    def first_open(self, id: int) -> bool:
        page, bit = self.pages.get(id >> _PAGE_SHIFT), 1 << (id >> 32 & 31)
        if page is None or page.warm & bit:
            return False
        page.warm |= bit
        return True


class View:
    faults = 0
    fault: Fault | None = None
    entropy_reads = 0
    requests = 0

    def __init__(self, table: Table, spec: AddView) -> None:
        self.table = table
        self.store = table.store
        self.spec = spec
        self.uid, self.gid = spec.owner or (os.geteuid(), os.getegid())
        self._pages: list[int] = []
        self._held: dict[int, Inode] = {}
        self._linked: dict[int, Inode] = {}
        self._omitted = frozenset(spec.omitted)
        self._added: dict[bytes, list[PrivateFile]] = {}
        for file in spec.added:
            self._added.setdefault(file.path.rpartition(b"/")[0], []).append(file)
        root_id = self.new_id(spec.root.inode) if spec.name else 1
        self.root = self._folder(root_id, None, b"", spec.root, spec.top, spec.under)
        self.wrapper = Folder(self.new_id(1), self, PRIVATE_FOLDER, None, b"", 1, 3)
        self.wrapper.children[VIEW_ROOT.encode()] = self.root
        self.hold(self.wrapper)
        # By node id, the inode numbers that differ from it.
        self.inodes = {node.id: inode for path, inode in spec.inodes.items() if (node := self._find(path))}

    def _find(self, path: bytes) -> Inode | None:
        node: Inode | None = self.root
        for name in path.split(b"/"):
            node = self.child(node, name) if isinstance(node, Folder) else None
        return node

    def new_id(self, inode: int, page: Page | None = None) -> int:
        number = self.table.new_page(page)
        self._pages.append(number)
        return number << _PAGE_SHIFT | inode & _LOW

    def stored_owner(self, uid: int, gid: int) -> tuple[int, int]:
        return 0 if uid == self.uid else uid, 0 if gid == self.gid else gid

    def hold(self, node: Inode) -> None:
        self._held[node.id] = self.table.nodes[node.id] = node

    def let_go(self, node: Inode) -> None:
        del self._held[node.id], self.table.nodes[node.id]

    def close(self) -> None:
        # Nodes are hidden from the cycle collector, which would otherwise walk millions of them.
        for id, node in self._held.items():
            del self.table.nodes[id]
            node.parent = None
            if isinstance(node, Folder):
                node.children.clear()
        for number in self._pages:
            del self.table.pages[number]
        self.__dict__.clear()

    def child(self, folder: Folder, name: bytes) -> Inode | None:
        if name in folder.children:
            return folder.children[name]
        listing, depth = folder.entry.listing, 0
        assert listing is not None
        entry = None
        while listing.names:
            stored = self.store.node(listing.node)
            if isinstance(stored, Leaf):
                entry = stored.entries.get(name)
                break
            listing, depth = stored.parts[trees.slot_of(name, depth)], depth + 1
        if folder.under is not None:
            beneath = trees.find(self.store, folder.under, name)
            if entry is None:
                return self._whiteout if beneath else None
            if entry == beneath and name not in self._needed.get(folder.origin or b"", ()):
                return None
        if entry is None or self._omits(folder, name):
            return None
        assert isinstance(stored, Leaf)
        id = self._page(folder, listing.node) | list(stored.entries).index(name) << 32 | entry.inode & _LOW
        return self.table.nodes.get(id) or self.node(id, folder, name, entry)

    def children(self, folder: Folder) -> list[tuple[bytes, Inode | None]]:
        """The directory's names. Those with no node are to be sought in `folder.children`."""
        assert folder.entry.listing is not None
        if folder.under is None:
            found: dict[bytes, Inode | None] = dict(self._stored(folder, folder.entry.listing))
        else:
            names = [
                name for name, _, _ in diff.changed_names(self.store, folder.under, folder.entry.listing)
            ]
            names += self._needed.get(folder.origin or b"", ())
            found = {name: self.child(folder, name) for name in sorted(names)}
        return list((found | dict.fromkeys(folder.children)).items())

    def node(self, id: int, parent: Folder, name: bytes, entry: Entry) -> Inode:
        """The node for a stored entry. Only directories and hard links are remembered."""
        size = entry.blob.size if entry.blob else len(entry.target)
        if entry.listing is None and entry.links == 1:
            return Inode(id, self, entry, parent, name, size)
        path = join(parent.origin or b"", name)
        if entry.listing is not None:
            beneath = parent.under and trees.find(self.store, parent.under, name)
            return self._folder(id, parent, name, entry, path, beneath.listing if beneath else None)
        group = links_of(self.store, self.spec.links).group_of[path]
        if group not in self._linked:
            self._linked[group] = Inode(id, self, entry, parent, name, size, entry.links, group)
            self.hold(self._linked[group])
        return self._linked[group]

    def _stored(self, folder: Folder, listing: Listing) -> Iterator[tuple[bytes, Inode]]:
        if not listing.names:
            return
        stored = self.store.node(listing.node)
        if not isinstance(stored, Leaf):
            for part in stored.parts:
                yield from self._stored(folder, part)
            return
        page, held = self._page(folder, listing.node), self.table.nodes.get
        for place, (name, entry) in enumerate(stored.entries.items()):
            if name not in folder.children and not (self._omitted and self._omits(folder, name)):
                id = page | place << 32 | entry.inode & _LOW
                yield name, held(id) or self.node(id, folder, name, entry)

    def _page(self, folder: Folder, leaf: bytes) -> int:
        page = folder.pages.get(leaf)
        if page is None:
            page = folder.pages[leaf] = self.new_id(0, Page(folder, leaf))
        return page

    def _omits(self, folder: Folder, name: bytes) -> bool:
        return bool(self._omitted) and join(folder.origin or b"", name) in self._omitted

    def _folder(
        self, id: int, parent: Folder | None, name: bytes, entry: Entry, path: bytes, under: Listing | None
    ) -> Folder:
        assert entry.listing is not None
        folder = Folder(id, self, entry, parent, name, entry.listing.names, 2 + entry.listing.subdirs)
        folder.origin, folder.under = path, under
        self.hold(folder)
        for file in self._added.get(path, ()):
            assert file.entry is not None
            id, name = self.new_id(file.entry.inode), file.path.rpartition(b"/")[2]
            if file.entry.listing is not None:
                folder.children[name] = self._folder(id, folder, name, file.entry, file.path, None)
                folder.links += 1
            else:
                node = Inode(id, self, file.entry, folder, name, len(file.data or file.entry.target))
                node.secret = file.data
                folder.children[name] = node
                self.hold(node)
            folder.size += 1
        return folder

    @cached_property
    def _whiteout(self) -> Inode:
        node = Inode(self.new_id(_WHITEOUT.inode), self, _WHITEOUT, None, b"")
        self.hold(node)
        return node

    @cached_property
    def _needed(self) -> dict[bytes, set[bytes]]:
        """The names that this layer must show even where they equal what lies beneath, by directory."""
        linked = regrouped(self.store, self.spec.links, self.spec.under_links)
        added = with_ancestors([*self.spec.covered, *(file.path for file in self.spec.added)])
        return (
            linked | {path: names | linked.get(path, set()) for path, names in added.items()}
            if added
            else linked
        )
