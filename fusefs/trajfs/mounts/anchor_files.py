"""An anchor's folder: a plain layer, and what is recorded about it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from trajfs.host_files import sync_path
from trajfs.mounts import kernel
from trajfs.mounts.plain import Stack
from trajfs.mounts.protocol import encode
from trajfs.state import State

# How the builder exits when it may not fetch an object that is absent.
INCOMPLETE = 3

_RECORD, _WORK_TREES, _DURABLE = "record", "work-trees", "durable"


class Record(Struct, frozen=True):
    """`parent` is the name of the anchor that this one lies on, if any."""

    state: State
    parent: str
    disk_bytes: int
    boot_id: str


@dataclass(eq=False)
class Anchor:
    """`users` are mounts, and the anchors that lie on it."""

    folder: Path
    record: Record
    parent: "Anchor | None"
    stack: Stack
    users: int = 0

    @property
    def state(self) -> State:
        return self.record.state

    def chain(self) -> list["Anchor"]:
        """This one and those beneath it."""
        return [self, *(self.parent.chain() if self.parent else ())]


def begin(folder: Path, state: State, parent: Anchor | None, disk_bytes: int) -> None:
    folder.mkdir()
    record = Record(state, parent.folder.name if parent else "", disk_bytes, kernel.boot_id())
    (folder / _RECORD).write_bytes(encode(record))


def finish(folder: Path, work_trees: tuple[bytes, ...]) -> None:
    (folder / _WORK_TREES).write_bytes(encode(work_trees))


def read_record(folder: Path) -> Record:
    return msgspec.msgpack.decode((folder / _RECORD).read_bytes(), type=Record)


def load(folder: Path, loaded: dict[str, Anchor]) -> Anchor:
    """Also loads those beneath it. Raises OSError or DecodeError if one is unfinished or cannot be trusted."""
    if folder.name not in loaded:
        record = read_record(folder)
        if record.boot_id != kernel.boot_id() and not is_durable(folder):
            raise OSError("the machine stopped before this anchor was on its disk")
        work_trees = msgspec.msgpack.decode((folder / _WORK_TREES).read_bytes(), type=tuple[bytes, ...])
        parent = load(folder.with_name(record.parent), loaded) if record.parent else None
        stack = Stack(record.state.tree, (folder, *(parent.stack.folders if parent else ())), work_trees)
        loaded[folder.name] = Anchor(folder, record, parent, stack)
    return loaded[folder.name]


def is_durable(folder: Path) -> bool:
    return (folder / _DURABLE).exists()


def make_durable(folder: Path) -> None:
    # It may have been evicted meanwhile.
    with suppress(OSError):
        sync_path(folder, kernel.sync_filesystem)
        (folder / _DURABLE).touch()
