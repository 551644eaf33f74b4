"""What is kept on disk about a user's mount, so that its writes outlive the daemon."""

import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from trajfs.entropy import PrivateFiles
from trajfs.host_files import replace_file, sync_path
from trajfs.mounts import fuse_driver, upper
from trajfs.mounts.changes import Base, Intake
from trajfs.mounts.mount import MountSpec
from trajfs.mounts.snapshots import Assembly
from trajfs.state import State
from trajfs.store import Batch

_RECORD_FILE = "record"


class Record(Struct, frozen=True):
    path: bytes
    base: State
    settled: State
    seed: bytes
    private: PrivateFiles
    mounted_ns: int

    def save(self, folder: Path, *, durably: bool) -> None:
        write = replace_file if durably else Path.write_bytes
        write(folder / _RECORD_FILE, msgspec.msgpack.encode(self))


def load(folder: Path) -> Record | None:
    """None if the daemon or the machine stopped before the mount was made."""
    try:
        return msgspec.msgpack.decode((folder / _RECORD_FILE).read_bytes(), type=Record)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def forget(folder: Path) -> None:
    (folder / _RECORD_FILE).unlink()


def make_durable(folder: Path) -> None:
    for path in (folder / _RECORD_FILE, folder, folder.parent):
        try:
            sync_path(path)
        except FileNotFoundError:
            return


class Abandoned:
    """A user's mount that a crash or a shutdown ended. `state` is the last one that was settled."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.path = Path(os.fsdecode(record.path))
        self.state = record.settled
        self.base = record.base
        self.folder = folder
        self._record = record

    def snapshot(self, batch: Batch) -> State:
        """What the mount held. Writes into entropy regions are left out."""
        record = self._record
        plan = MountSpec.of(batch, self.base, self.folder, self.path, record.seed, record.private)
        intake = Intake(batch, Base(self.base, plan.added), {}, "none")
        changes = (upper.read_offline if upper.exists(plan) else fuse_driver.read_offline)(plan, intake)
        assembly = Assembly(intake, plan.top, changes, is_users=True)
        return assembly.state(self.state, record.mounted_ns, time.time_ns())
