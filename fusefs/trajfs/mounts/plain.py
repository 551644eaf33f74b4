"""Write a stored tree into a plain folder, as a lower layer for overlayfs."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path

from trajfs import blobs, trees
from trajfs.mounts import kernel
from trajfs.mounts.changes import escape_xattr, links_of
from trajfs.mounts.protocol import encode
from trajfs.objects import CHUNK_BYTES, Entry
from trajfs.state import Tree
from trajfs.store import Reader, Store
from trajfs.trees import join

# In a layer's folder.
TREE, HANDLES_FILE, STATE_FILE = "tree", "handles", "state"

# How the builder of an anchor exits when it may not fetch an object that is absent.
INCOMPLETE = 3

# For each hard-linked file's handle: one of its paths, and its inode number.
Handles = dict[bytes, tuple[bytes, int]]


def write_layer(
    store: Store, tree: Tree, folder: Path, only: Mapping[bytes, set[bytes]] | None = None
) -> None:
    """`only` limits each directory to these names."""
    root = bytes(folder / TREE)
    first_paths: dict[int, bytes] = {}
    handles: Handles = {}

    def write(path: bytes, entry: Entry) -> None:
        target = join(root, path)
        if entry.listing is not None:
            create(store, target, entry)
            for name, child in trees.entries(store, entry.listing):
                if only is None or name in only.get(path, ()):
                    write(join(path, name), child)
        else:
            if entry.links > 1:
                first = first_paths.setdefault(links_of(store, tree.links).group_of[path], path)
                if first != path:
                    os.link(join(root, first), target, follow_symlinks=False)
                    return
            create(store, target, entry)
            if entry.links > 1:
                handles[kernel.file_handle(target)] = path, os.lstat(target).st_ino
        set_attributes(target, entry)

    write(b"", tree.root)
    (folder / HANDLES_FILE).write_bytes(encode(handles))


def set_attributes(target: bytes, entry: Entry) -> None:
    # In this order, because a new owner clears setuid bits and capabilities.
    os.chown(target, entry.uid, entry.gid, follow_symlinks=False)
    for name, value in entry.xattrs:
        os.setxattr(target, escape_xattr(name), value, follow_symlinks=False)
    if not stat.S_ISLNK(entry.mode):
        os.chmod(target, stat.S_IMODE(entry.mode))
    os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def create(store: Reader, target: bytes, entry: Entry) -> None:
    """Without its attributes, or what a directory holds."""
    if entry.listing is not None:
        os.mkdir(target, 0o700)
    elif entry.blob is not None:
        with open(target, "xb") as file:
            for offset, data in blobs.extents(store, entry.blob):
                file.seek(offset)
                # A chunk is stored without its last zeros, which are no hole.
                file.write(data.ljust(min(CHUNK_BYTES, entry.blob.size - offset), b"\0"))
            if entry.blob.holes:
                file.truncate(entry.blob.size)
    elif stat.S_ISLNK(entry.mode):
        os.symlink(entry.target, target)
    else:
        os.mknod(target, stat.S_IFMT(entry.mode), entry.device)
