"""Bring a step's mount to another tree by writing the difference through it, which keeps its caches warm."""

import os
import stat
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from trajfs import diff
from trajfs.diff import Change
from trajfs.mounts import git_index, plain
from trajfs.mounts.snapshots import SANDBOX_LITTER
from trajfs.mounts.upper_watch import Inode
from trajfs.objects import Entry
from trajfs.state import Tree
from trajfs.store import Reader

# Beyond these, a fresh mount is quicker.
_MOST_CHANGES, _MOST_BYTES = 4096, 16 << 20
_MOST_NEW_FILES = 512


def put_times_back(root: Path, set_aside: Mapping[bytes, tuple[int, int]]) -> None:
    """Give each folder its second mtime if it still has the first. Programs may be running in the mount."""
    for path, (shown_ns, kept_ns) in set_aside.items():
        with ExitStack() as descriptors:
            inode = descriptors.enter_context(Inode(bytes(root)))
            for name in path.split(b"/") if path else ():
                inode = descriptors.enter_context(Inode(name, inode))
            if os.fstat(inode.fd).st_mtime_ns == shown_ns:
                os.utime(inode.place, ns=(kept_ns, kept_ns))


def difference(reader: Reader, shown: Tree, wanted: Tree) -> list[Change] | None:
    """None if it is large, or if writing it would not give exactly what a fresh mount has."""
    changes = list(islice(diff.changes(reader, shown.root, wanted.root), _MOST_CHANGES + 1))
    rewritten = [change for change in changes if change.in_content]
    if (
        shown.links != wanted.links
        or len(changes) > _MOST_CHANGES
        or len(rewritten) > _MOST_NEW_FILES
        or sum(new.blob.size for _, _, new in rewritten if new and new.blob) > _MOST_BYTES
        # A sandbox may have mounted something there.
        or any(change.path in SANDBOX_LITTER for change in rewritten)
        or not all(_is_simple(entry) for _, *pair in rewritten for entry in pair if entry)
        # New files would inherit a folder's ACL.
        or (rewritten and any(new.xattrs for _, _, new in changes if new and new.listing))
        or git_index.would_notice(reader, wanted.root, changes)
    ):
        return None
    return changes


def write(reader: Reader, root: Path, changes: list[Change]) -> None:
    """No program may be running in the mount."""
    prefix = bytes(root) + b"/"
    for change in reversed(changes):
        if change.old and _is_replaced(change):
            (os.rmdir if change.old.listing else os.unlink)(prefix + change.path)
    for change in changes:
        if change.new and _is_replaced(change):
            plain.create(reader, prefix + change.path, change.new)
    for change in reversed(changes):
        target, new = prefix + change.path, change.new
        if new and change.in_content:
            # An ordinary user's daemon stands in for root.
            plain.set_attributes(
                target, replace(new, uid=new.uid or os.geteuid(), gid=new.gid or os.getegid())
            )
        elif new and (new.listing or change.in_mtime) and os.lstat(target).st_mtime_ns != new.mtime_ns:
            os.utime(target, ns=(new.mtime_ns, new.mtime_ns), follow_symlinks=False)


def _is_simple(entry: Entry) -> bool:
    return entry.links == 1 and not entry.xattrs and not stat.S_ISCHR(entry.mode)


def _is_replaced(change: Change) -> bool:
    return change.in_content and not (change.old and change.old.listing and change.new and change.new.listing)
