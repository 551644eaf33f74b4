"""A mounted state, whichever driver serves it."""

import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from trajcache.errors import Refused, TrajCacheError
from trajcache.hashing import Domain
from trajfs import entropy, trees
from trajfs.entropy import PrivateFile, PrivateFiles
from trajfs.mounts import kernel, moving
from trajfs.mounts.changes import Base, Changes, Intake, Processes
from trajfs.mounts.git_layers import StoredIndexes
from trajfs.mounts.protocol import Fault, Owner
from trajfs.mounts.snapshots import Assembly
from trajfs.objects import Blob, Entry
from trajfs.state import State
from trajfs.store import Batch, Reader, Store

_HISTORY = Domain("mount history")
_NEVER = 1 << 80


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
    """`changes` is None if they were lost with a server. Unless they are of one moment, they make no base."""

    changes: Changes | None
    read_entropy: bool = False
    fault: Fault | None = None
    disk_may_have_filled: bool = False
    is_of_one_moment: bool = True


class Backing(Protocol):
    """A driver's side of one mount."""

    path: Path
    arrangement: str
    # As `StoredIndexes` takes them, or None if every file shows its stored ctime and inode number.
    served_indexes: dict[bytes, tuple[Blob, bytes]] | None
    # Unmounts a step's mount, and gives up what it holds. The mount's folder stays.
    release: Callable[[], None]

    @property
    def is_lost(self) -> bool: ...

    @property
    def kept_bytes(self) -> int: ...

    def observe(self, intake: Intake, since_ns: int) -> Observation:
        """The changes since the intake's base. Before `since_ns` the mount was idle, so no fault then was its own."""

    def advance(self) -> None:
        """What was last observed is the base from now on. Only for a step's mount."""

    def flush(self) -> None:
        """Make the kernel hand over what was written through mappings."""

    def produced(self, state: State) -> None:
        """This state descends from the mounted one."""

    def is_outdated(self, state: State) -> bool:
        """Whether a fresh mount of this state, which it holds, would be clearly faster."""

    def written_bytes(self) -> int: ...


class _Taken(Struct, frozen=True):
    """The last snapshot. `reader` has its directories. `base` is None if later ones cannot count from it."""

    snapshot: Snapshot
    base: Base | None
    reader: Reader
    set_aside: dict[bytes, tuple[int, int]]
    learned: dict[Hashable, Blob]
    processes: Processes
    time_ns: int


class Mount:
    """Made by `Mounter.mount`. Its methods block, and any thread may call them."""

    def __init__(
        self,
        store: Store,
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
        # Always the mounted state for a user's mount, since recovery counts from there.
        self.base = Base(plan.state, plan.added)
        self._store = store
        self._indexes = StoredIndexes(store, self.path, plan.top, backing.served_indexes or {})
        self._has_own_stamps = backing.served_indexes is not None
        self._on_settle = on_settle
        self._on_close = on_close
        # Folder times from before this are none that a snapshot has set aside.
        self._exact_ns = time.time_ns()
        self._first_run_ns: int | None = None
        self._known: dict[Hashable, Blob] = {}
        self._taken: _Taken | None = None
        self._read_entropy = self._exposed_entropy = False
        self._fault: Fault | None = None
        self._disk_may_have_filled = False
        self._lock = threading.Lock()
        self._closed = False

    @property
    def is_lost(self) -> bool:
        """Whether a FUSE server that it needs has died."""
        return self.backing.is_lost

    @property
    def outdated(self) -> bool:
        """Whether a fresh mount of the settled state would be clearly faster."""
        return not self._closed and self.backing.is_outdated(self.settled)

    @property
    def kept_bytes(self) -> int:
        """The disk space that its writes took when it was last settled."""
        return 0 if self._closed else self.backing.kept_bytes

    def snapshot(
        self,
        batch: Batch,
        window: tuple[int, int] | None,
        *,
        quiet: bool = False,
        frozen: bool = False,
        keeps_private: bool = True,
    ) -> Snapshot:
        """Put what the mount holds now into `batch`, which the caller commits.

        `window` is the step's run time in ns; None means all the time since the last settled snapshot. `quiet`
        promises that no process is left in the mount, and `frozen` that none can run meanwhile. Either saves
        reading each changed file twice, and on the overlay driver only then do later snapshots count from this one.
        Without `keeps_private`, `private` only says which files were written, and they may have any size.
        """
        with self._lock:
            if self._closed:
                raise Refused(f"{self.path} is no longer mounted")
            processes: Processes = "none" if quiet else "frozen" if frozen else "running"
            return self._snapshot(batch, window, processes, keeps_private)

    def suspect_full_disk(self) -> None:
        self._disk_may_have_filled = True

    def forget_fault(self) -> None:
        """The step that met it has been dropped. Its writes are still for the next snapshot."""
        with self._lock:
            self._fault, self._disk_may_have_filled = None, False

    def settle(self, state: State) -> bool:
        """The last snapshot is durable as `state`. Later snapshots, and recovery, start from it.

        After a quiet snapshot, `state` may be another with the same content. Says whether a step's mount now has
        exactly its files and mtimes.
        """
        with self._lock:
            if self._closed:
                return False
            self._on_settle(state)
            return self._settle(state)

    def move_to(self, state: State, private: PrivateFiles = ()) -> bool:
        """Give a step's mount exactly these files and mtimes, whatever it holds now. No process may be in it.

        After False it must be closed.
        """
        with self._lock, self._store.batch() as unstored:
            if self._closed or self.plan.at or self.is_lost or _frame(state) != _frame(self.settled):
                return False
            try:
                # No folder time is set aside, so that each is brought back with the other differences.
                self._first_run_ns = None
                snapshot = self._snapshot(unstored, (_NEVER, _NEVER), "none", keeps_private=True)
            except (OSError, TrajCacheError):
                return False
            is_sound = not snapshot.fault and _essences(snapshot.private) == _essences(private)
            return is_sound and self._settle(state)

    def written_bytes(self) -> int:
        """The disk space that the mount's writes have taken since its base."""
        return 0 if self._closed else self.backing.written_bytes()

    def _snapshot(
        self, batch: Batch, window: tuple[int, int] | None, processes: Processes, keeps_private: bool
    ) -> Snapshot:
        self._taken, taken_ns = None, time.time_ns()
        intake = Intake(batch, self.base, self._known, processes, keeps_private=keeps_private)
        seen = self.backing.observe(intake, window[0] if window else 0)
        self._read_entropy |= seen.read_entropy
        self._fault = self._fault or seen.fault
        self._disk_may_have_filled |= seen.disk_may_have_filled
        state, files = self.settled, self.base.added
        reader: Reader = self._store
        set_aside: dict[bytes, tuple[int, int]] = {}
        # The mount may still show directory times that earlier snapshots set aside.
        start, end = window or (self._exact_ns, time.time_ns())
        self._first_run_ns = min(start, self._first_run_ns or start)
        if seen.changes and (seen.changes != Changes(None) or state.tree != self.base.state.tree):
            assembly = Assembly(intake, self.plan.top, seen.changes, is_users=bool(self.plan.at))
            indexes = self._indexes if self._has_own_stamps else None
            state = assembly.state(self.settled, self._first_run_ns, end, indexes)
            self._has_own_stamps |= assembly.drops_stamps
            files, reader, set_aside = assembly.region_files, assembly.batch, assembly.set_aside
            # A copy of a region's bytes stays in the mount, where no driver sees it read.
            self._exposed_entropy |= assembly.exposed_entropy
            self.backing.produced(state)
        read_entropy, private = self._read_entropy or self._exposed_entropy, self._private(files)
        snapshot = Snapshot(state, private, read_entropy, self._fault, self._disk_may_have_filled)
        if seen.changes:
            is_whole = seen.is_of_one_moment and (keeps_private or files == self.base.added)
            base = Base(state, files) if is_whole else None
            self._taken = _Taken(snapshot, base, reader, set_aside, intake.learned, processes, taken_ns)
        return snapshot

    def _settle(self, state: State) -> bool:
        self.settled, self._read_entropy, self._fault = state, False, None
        self._disk_may_have_filled = False
        taken, self._taken, self._known = self._taken, None, {}
        if taken is None:
            return False
        own = taken.snapshot.state
        if self.plan.at or taken.base is None:
            if own.tree.root.content() == state.tree.root.content():
                self._known = taken.learned
            return False
        changes = []
        try:
            if own.tree != state.tree:
                found = (
                    moving.difference(taken.reader, own.tree, state.tree)
                    if taken.processes == "none"
                    else None
                )
                if found is None:
                    return False
                changes = found
            self.backing.advance()
            earlier, self.base = self.base.state, Base(state, taken.base.added)
            if earlier.tree != state.tree or taken.set_aside:
                history = _HISTORY.of(
                    self.arrangement, own.id.content.raw, state.id.raw, sorted(taken.set_aside)
                )
                self.arrangement = f"{self.backing.arrangement}+kept:{history.hex()[:16]}"
            moving.put_times_back(self.path, taken.set_aside)
            if changes:
                self._has_own_stamps = True
                moving.write(self._store, self.path, changes)
                if self._skim().fault:
                    return False
                self.backing.produced(state)
        except (OSError, TrajCacheError):
            return False
        self._exact_ns, self._first_run_ns = taken.time_ns, None
        return self._has_every_slot(state, taken)

    def _skim(self) -> Observation:
        """Make what has just been written part of the base."""
        with self._store.batch() as unstored:
            seen = self.backing.observe(Intake(unstored, self.base, {}, "none", skims=True), 0)
        self.backing.advance()
        return seen

    def _has_every_slot(self, state: State, taken: _Taken) -> bool:
        """A fresh mount gets a region's file again once its folder is back."""
        if len(self.plan.seeded) == len(state.slots):
            return True
        fresh = entropy.region_files(self._store, state, b"", taken.snapshot.private)
        return fresh.keys() == self.base.added.keys()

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
        seeded = self.plan.seeded
        deleted = {file.path for file in self.plan.private if file.entry is None} - files.keys()
        return tuple(
            files.get(path) or PrivateFile(path, None)
            for path in sorted({*files, *seeded, *deleted})
            if path in deleted or _essence(files.get(path)) != _essence(seeded.get(path))
        )


def _essence(file: PrivateFile | None) -> object:
    return file and file.entry and (file.entry.content(), file.data)


def _essences(files: PrivateFiles) -> dict[bytes, object]:
    return {file.path: _essence(file) for file in files}


def _frame(state: State) -> object:
    """What a mount takes from a state, besides its tree."""
    return state.config.kind, state.regions, state.slots
