"""A mounted state, whichever driver serves it."""

import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from trajcache.errors import Refused
from trajfs import entropy, trees
from trajfs.entropy import PrivateFile, PrivateFiles
from trajfs.mounts import kernel
from trajfs.mounts.changes import Changes, Intake
from trajfs.mounts.protocol import Fault, Owner
from trajfs.mounts.snapshots import Assembly
from trajfs.objects import Blob, Entry
from trajfs.state import State
from trajfs.store import Batch, Reader


class Snapshot(Struct, frozen=True):
    """`private` is every write to and deletion of a region so far; it must never be put in the store.

    The rest covers the time since the mount was last settled, so a snapshot that is only looked at hides
    nothing from the next. A step with a fault must not be reused, nor one that may have found the disk full.
    """

    state: State
    private: PrivateFiles = ()
    read_entropy: bool = False
    fault: Fault | None = None
    disk_may_have_filled: bool = False


class MountSpec(Struct, frozen=True):
    """What a driver is to mount. `folder` is the mount's own, and `at` is set for a user's mount.

    Stored uid and gid 0 show as `owner`, and what that user writes is stored under them.
    """

    state: State
    folder: Path
    at: Path | None = None
    # What the regions hold in this mount, what they would hold without the branch's writes, and those writes.
    added: dict[bytes, PrivateFile] = {}
    seeded: dict[bytes, PrivateFile] = {}
    private: PrivateFiles = ()
    owner: Owner | None = None
    inodes: dict[bytes, int] = {}

    @classmethod
    def of(
        cls, reader: Reader, state: State, folder: Path, at: Path | None, seed: bytes, private: PrivateFiles
    ) -> "MountSpec":
        seeded = entropy.region_files(reader, state, seed)
        added = entropy.region_files(reader, state, seed, private) if private else seeded
        return cls(state, folder, at, added, seeded, private)

    @property
    def top(self) -> bytes:
        return self.state.shown if self.at else b""

    def top_entry(self, reader: Reader) -> Entry:
        entry = trees.lookup(reader, self.state.tree.root, self.top)
        assert entry is not None
        return entry


class Observation(Struct):
    """`changes` is None if they were lost with a server."""

    changes: Changes | None
    read_entropy: bool = False
    fault: Fault | None = None
    disk_may_have_filled: bool = False


class Backing(Protocol):
    """A driver's side of one mount."""

    path: Path
    arrangement: str
    # Unmounts a step's mount, and gives up what it holds. The mount's folder stays.
    release: Callable[[], None]

    def observe(self, intake: Intake) -> Observation: ...

    def flush(self) -> None:
        """Make the kernel hand over what was written through mappings."""

    def produced(self, state: State) -> None:
        """This state descends from the mounted one."""

    def written_bytes(self) -> int: ...


class Mount:
    """Made by `Mounter.mount`. Its methods block, and any thread may call them."""

    def __init__(
        self,
        plan: MountSpec,
        backing: Backing,
        on_settle: Callable[[State], None],
        on_close: Callable[["Mount"], None],
    ) -> None:
        self.path = backing.path
        # Equal only where listing order, inode numbers and block counts behave alike.
        self.arrangement = backing.arrangement
        self.plan = plan
        self.backing = backing
        self.settled = plan.state
        self._on_settle = on_settle
        self._on_close = on_close
        self._mounted_ns = time.time_ns()
        self._first_run_ns: int | None = None
        self._known: dict[Hashable, Blob] = {}
        self._learned: tuple[State, dict[Hashable, Blob]] | None = None
        self._read_entropy = False
        self._fault: Fault | None = None
        self._disk_may_have_filled = False
        self._lock = threading.Lock()
        self._closed = False

    def snapshot(
        self, batch: Batch, window: tuple[int, int] | None, *, quiet: bool = False, keeps_private: bool = True
    ) -> Snapshot:
        """Put what the mount holds now into `batch`, which the caller commits.

        `window` is the step's run time in ns; None means all the time since mounting. `quiet` promises that
        no process is left in the mount, which saves reading each changed file twice. Without `keeps_private`,
        `private` only says which files were written, and they may have any size.
        """
        with self._lock:
            if self._closed:
                raise Refused(f"{self.path} is no longer mounted")
            plan = self.plan
            intake = Intake(batch, entropy.coverage_of(plan.state.regions), self._known, quiet, keeps_private)
            seen = self.backing.observe(intake)
            self._read_entropy |= seen.read_entropy
            self._fault = self._fault or seen.fault
            self._disk_may_have_filled |= seen.disk_may_have_filled
            if seen.changes is None:
                return Snapshot(self.settled, self._private(plan.added), self._read_entropy, self._fault)
            # The mount goes on showing directory times that earlier snapshots set aside.
            start, end = window or (self._mounted_ns, time.time_ns())
            self._first_run_ns = min(start, self._first_run_ns or start)
            assembly = Assembly(intake, plan.state, plan.added, plan.top, seen.changes)
            state = assembly.state(self.settled, self._first_run_ns, end)
            self._learned = state, intake.learned
            self.backing.produced(state)
            read_entropy = self._read_entropy or assembly.exposed_entropy
            private = self._private(assembly.region_files)
            return Snapshot(state, private, read_entropy, self._fault, self._disk_may_have_filled)

    def suspect_full_disk(self) -> None:
        self._disk_may_have_filled = True

    def settle(self, state: State) -> None:
        """The last snapshot is durable as `state`. Later snapshots, and recovery, start from it."""
        with self._lock:
            if self._closed:
                return
            self._on_settle(state)
            self.settled, self._read_entropy, self._fault = state, False, None
            self._disk_may_have_filled = False
            taken, self._learned = self._learned, None
            same = taken and taken[0].tree.root.content() == state.tree.root.content()
            self._known = taken[1] if taken and same else {}

    def written_bytes(self) -> int:
        """The disk space that the mount's writes take now."""
        return 0 if self._closed else self.backing.written_bytes()

    def close(self, force: bool = True) -> None:
        """Unmount, and drop all writes. Without `force`, raises Refused if a user's mount is in use."""
        with self._lock:
            if self._closed:
                return
            self._unmount(force)
        self._on_close(self)

    def abandon(self) -> bool:
        """Unmount a user's mount but keep its writes. Returns False if it was closed already."""
        with self._lock:
            if self._closed:
                return False
            self.backing.flush()
            self._unmount(force=True)
            return True

    def _unmount(self, force: bool) -> None:
        # The user may have unmounted it, and mounted something else there.
        if self.plan.at and kernel.is_ours(self.plan.at):
            kernel.unmount(self.plan.at, force=force)
        self._closed = True

    def _private(self, files: dict[bytes, PrivateFile]) -> PrivateFiles:
        def essence(file: PrivateFile | None) -> object:
            return file and file.entry and (file.entry.content(), file.data)

        seeded = self.plan.seeded
        deleted = {file.path for file in self.plan.private if file.entry is None} - files.keys()
        return tuple(
            files.get(path) or PrivateFile(path, None)
            for path in sorted({*files, *seeded, *deleted})
            if path in deleted or essence(files.get(path)) != essence(seeded.get(path))
        )
