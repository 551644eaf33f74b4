"""What the daemon and a FUSE server say to each other, and what a server keeps on disk."""

import msgspec
from msgspec import Struct

from trajfs.entropy import PrivateFiles
from trajfs.objects import Entry, Listing

# In a writable view's folder: the chunks that were written, and for a user's mount a journal of all else.
CHUNKS_FILE = "chunks"
JOURNAL_FILE = "journal"
# A view lies alone in its folder, under this name. The kernel locks the folder above a view while it frees
# the view's caches, which for a large one takes seconds.
VIEW_ROOT = "tree"

# A uid and a gid.
Owner = tuple[int, int]


class Message(Struct, array_like=True, tag=True):
    pass


class AddView(Message):
    """Serve the directory `root`, which lies at `top` in its tree, in the folder `name`.

    Without a name it is the server's own root. With `under`, show only what overlayfs needs on top of that
    listing, and `covered`, and leave out `omitted`.
    With `folder`, the view is writable and keeps its writes there.
    Stored owner 0 shows as `owner`, or else as the server's own user. `inodes` is as in `Mounter.mount`.
    """

    name: str
    root: Entry
    top: bytes = b""
    links: bytes = b""
    added: PrivateFiles = ()
    under: Listing | None = None
    under_links: bytes = b""
    omitted: tuple[bytes, ...] = ()
    covered: tuple[bytes, ...] = ()
    folder: bytes = b""
    journaled: bool = False
    owner: Owner | None = None
    inodes: dict[bytes, int] = {}


class Start(Message):
    """Mount at `path`, and report the free space of `disk`. A server that is given a view shows nothing else."""

    path: bytes
    disk: bytes
    options: list[str]
    view: AddView | None = None


class Inspect(Message):
    names: list[str]


class Freeze(Message):
    """Ask for a view's changes. The chunks that they name stay as they are until Thaw.

    Until `flushed` is set, a view with files open for writing names those instead. `advanced` leaves out, from
    now on, the changes that were in the last answer.
    """

    name: str
    flushed: bool
    advanced: bool = False


class Thaw(Message):
    name: str


class Draft(Struct, array_like=True, gc=False):
    """A changed inode. A file is the first `kept` bytes of its entry's blob, under `chunks`, at `size`.

    `chunks` maps a chunk's number to its slot in the chunks file, and `version` counts changes of content.
    `children` maps names to node ids, or to 0 for a name that was removed.
    """

    entry: Entry
    origin: bytes | None
    group: int | None
    links: int
    size: int
    kept: int
    version: int
    chunks: dict[int, int] = {}
    children: dict[bytes, int] = {}


class Drafts(Struct, array_like=True):
    """A view's changes by node id, or one step of its journal, where slot -1 is a chunk that was cut off."""

    root: int
    nodes: dict[int, Draft] = {}
    dropped: list[int] = []


class Fault(Struct, frozen=True, array_like=True):
    """A failure of the filesystem itself, which its user saw as an error or a lost write."""

    reason: str
    out_of_space: bool = False
    time_ns: int = 0


class Reply(Struct, array_like=True):
    """The counts are totals since the views were added. `unflushed` are names in the server's root."""

    error: str = ""
    faults: int = 0
    fault: Fault | None = None
    entropy_reads: int = 0
    nodes: int = 0
    requests: int = 0
    unflushed: list[str] = []
    drafts: Drafts | None = None


class Fetch(Message):
    """From a child process: try to bring this object into the store, and then send the key back."""

    key: bytes


class Log(Message):
    text: str


Request = Start | AddView | Inspect | Freeze | Thaw

encode = msgspec.msgpack.Encoder().encode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
decode_event = msgspec.msgpack.Decoder(Fetch | Log).decode
decode_drafts = msgspec.msgpack.Decoder(Drafts).decode
