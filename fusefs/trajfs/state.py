"""A state: a file tree, how to run in it, its entropy declarations, its sessions, and perhaps a memory image."""

import posixpath
from functools import cached_property
from typing import Literal

import msgspec
from msgspec import Struct

from trajcache.hashing import Domain, encode
from trajcache.names import StateId
from trajfs.objects import Blob, Entry, Kind
from trajfs.store import Batch, Reader

RootKind = Literal["image", "workspace"]
LinkGroups = tuple[tuple[bytes, ...], ...]

WORKSPACE = b"workspace"
# A workspace's tree holds these folders and nothing else, so a path in the tree is the path that a step sees.
WORKSPACE_FOLDERS = {WORKSPACE: 0o755, b"tmp": 0o1777, b"root": 0o700}

MOST_SESSIONS = 1024
MOST_SESSION_BYTES = 16 << 20

_CONTENT = Domain("state content")
_STAMP = Domain("state stamp")
_decode_links = msgspec.msgpack.Decoder(LinkGroups).decode


class Tree(Struct, frozen=True, array_like=True):
    """A root directory and the digest of its hard-link table, which is empty if there are no hard links."""

    root: Entry
    links: bytes = b""


class RunConfig(Struct, frozen=True, array_like=True):
    """`env` is sorted by name. `cwd` is absolute.

    No step runs `entrypoint`; the adapters do. `command` is the image's default arguments for it.
    """

    kind: RootKind
    env: tuple[tuple[bytes, bytes], ...] = ()
    cwd: bytes = b"/"
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()


class Region(Struct, frozen=True, array_like=True, order=True):
    """A path or glob in the tree whose bytes are drawn afresh for each mount and branch."""

    pattern: bytes
    policy: str


class Slot(Struct, frozen=True, array_like=True):
    """A file that a region fills. It is no part of the tree or of the content name."""

    path: bytes
    policy: str
    entry: Entry


class Checkpoint(Struct, frozen=True, array_like=True):
    """What a daemon adds to a memory image of its own making. `index` is that of `paged_files`.

    Restoring obeys the image with root's rights, so the store that made it signs it.
    """

    index: Blob
    signer: str = ""
    signature: bytes = b""


class MemoryImage(Struct, frozen=True, array_like=True):
    """A caller's opaque bytes or a checkpoint's pool of pages, and what a host needs to restore them."""

    blob: Blob
    restore_class: tuple[tuple[str, str], ...]
    checkpoint: Checkpoint | None = None

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return (self.blob, self.checkpoint.index) if self.checkpoint else (self.blob,)


class Session(Struct, frozen=True, array_like=True):
    """A named shell, which only the daemon reads. A state's sessions are sorted by name."""

    name: str
    shell: Blob


class State(Struct, frozen=True, array_like=True, dict=True):
    tree: Tree
    config: RunConfig
    regions: tuple[Region, ...] = ()
    slots: tuple[Slot, ...] = ()
    memory: MemoryImage | None = None
    sessions: tuple[Session, ...] = ()

    @cached_property
    def id(self) -> StateId:
        memory: object = self.memory
        if self.memory and not self.memory.checkpoint:
            memory = self.memory.blob, self.memory.restore_class  # an absent checkpoint is in no id
        rest = (memory, self.sessions) if self.sessions else (memory,)
        config = msgspec.structs.astuple(self.config)
        if not any(config[4:]):
            config = config[:4]  # an absent entrypoint is in no id
        content = _CONTENT.of(self.tree.root.content(), self.tree.links, config, self.regions, *rest)
        stamp = _STAMP.of((self.tree, config, self.regions, self.slots, *rest))
        return StateId.from_raw(content + stamp[:16])

    @property
    def is_checkpoint(self) -> bool:
        """Whether a branch that starts here has processes. A caller's own memory image is never restored."""
        return bool(self.memory and self.memory.checkpoint)

    @property
    def without_checkpoint(self) -> "State":
        return msgspec.structs.replace(self, memory=None) if self.is_checkpoint else self

    @property
    def shown(self) -> bytes:
        """The folder that a mount, a listing and an export show."""
        return WORKSPACE if self.config.kind == "workspace" else b""

    def locate(self, path: bytes) -> bytes:
        """A user's path as a path in the tree. A relative one starts at the working directory.

        In a workspace, an absolute path outside the state's own folders starts at the workspace, as in a mount.
        """
        located = posixpath.join(self.config.cwd, path).lstrip(b"/")
        if self.shown and located.partition(b"/")[0] not in WORKSPACE_FOLDERS:
            return WORKSPACE + b"/" + located
        return located


def read_links(reader: Reader, tree: Tree) -> LinkGroups:
    """The sets of paths that share an inode: each of two or more paths, sorted, in sorted order."""
    return _decode_links(reader.get(Kind.LINKS, tree.links)) if tree.links else ()


def write_links(batch: Batch, groups: LinkGroups) -> bytes:
    return batch.put(Kind.LINKS, encode(groups)) if groups else b""
