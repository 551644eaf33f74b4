"""The one owner of a daemon's mounts."""

import itertools
import os
import shutil
import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from trajcache.errors import InvalidInput, LimitExceeded, Refused, TrajCacheError
from trajcache.hashing import Domain
from trajfs.entropy import PrivateFiles
from trajfs.mounts import disk, kernel, recovery
from trajfs.mounts.anchors import Anchors
from trajfs.mounts.children import log
from trajfs.mounts.fuse_driver import FuseBacking
from trajfs.mounts.janitor import Janitor
from trajfs.mounts.lower import COPIES
from trajfs.mounts.mount import Backing, Mount, MountSpec
from trajfs.mounts.overlay_driver import OverlayDriver
from trajfs.mounts.protocol import Owner
from trajfs.mounts.recovery import Abandoned, Record
from trajfs.mounts.servers import ServerDied, Servers
from trajfs.objects import new_directory
from trajfs.state import RunConfig, State, Tree
from trajfs.store import Store

_SOURCE = Domain("mount source")
_NO_ID = 2**32 - 1


class Mounter:
    """`folder` is its own. Starting takes away the mounts that a killed daemon left there and elsewhere.

    Raises Refused if FUSE is missing or the driver cannot work. Any thread may call any method.
    """

    def __init__(self, store: Store, folder: Path, driver: Literal["auto", "overlay", "fuse"]) -> None:
        _check_fuse()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        # Every upper folder and anchor would inherit it.
        with suppress(OSError):
            os.removexattr(folder, "system.posix_acl_default")
        self._store = store
        self._folder = folder = folder.resolve()
        self._source = kernel.SOURCE_PREFIX + _SOURCE.of(bytes(folder)).hex()[:12]
        self._lock = threading.Condition()
        self._mounts: set[Mount] = set()
        self._arriving: dict[Path, MountSpec] = {}
        self._abandoned: list[Abandoned] = []
        self._numbers = itertools.count(1)
        self._closed = False
        self._janitor = Janitor(folder)
        self._clear_leftovers()
        self._servers = Servers(store, folder / "servers", self._source)
        self.anchors = Anchors(store, folder / "anchors", self._janitor)
        self._overlay: OverlayDriver | None = None
        try:
            self._servers.release(self._servers.acquire())
            if driver != "fuse":
                self._try_overlay(required=driver == "overlay")
        except BaseException:
            self.close()
            raise
        self.driver = "overlay" if self._overlay else "fuse"

    def mount(
        self,
        state: State,
        *,
        seed: bytes,
        private: PrivateFiles = (),
        at: Path | None = None,
        caller: Owner | None = None,
        inodes: dict[bytes, int] | None = None,
    ) -> Mount:
        """Mount the whole tree in a private place for a step, or `state.shown` at a user's empty folder `at`.

        Only a user's mount keeps its writes through a crash. Whoever asked closes the mount. Under root, an
        ordinary `caller` owns the folders that are made for `at`, and stands in for root in a workspace.
        `inodes` are the numbers that `stat` must give for these files, which only the fuse driver can do.
        """
        if caller and _NO_ID in caller:
            raise InvalidInput(f"{_NO_ID} is not a user's or a group's id")
        if at:
            at = Path(os.path.realpath(at))
            folder = self._folder / "users" / uuid.uuid4().hex
        else:
            folder = self._folder / "steps" / str(next(self._numbers))
        plan = MountSpec.of(self._store, state, folder, at, seed, private)
        plan = replace(plan, inodes=inodes or {})
        owner = caller if caller and caller[0] and os.geteuid() == 0 else None
        if owner and state.config.kind == "workspace":
            plan = replace(plan, owner=owner)
        if at:
            self._prepare_mount_point(at, owner)
        record = Record(bytes(at), state, state, seed, private, time.time_ns()) if at else None
        self._reserve(plan)
        try:
            folder.mkdir()
            if record:
                record.save(folder, durably=False)
                self._janitor.later(partial(recovery.make_durable, folder))
            backing = self._back(plan)

            def settled(new: State) -> None:
                if record:
                    replace(record, settled=new).save(folder, durably=True)

            mount = Mount(self._store, plan, backing, settled, self._closed_mount)
            with self._lock:
                self._mounts.add(mount)
            return mount
        except BaseException as error:
            if folder.exists():
                self._janitor.discard(folder)
            if isinstance(error, OSError):
                kind = LimitExceeded if disk.is_full(os.statvfs(self._folder)) else Refused
                raise kind(f"cannot mount at {at or folder}: {error.strerror}") from error
            raise
        finally:
            with self._lock:
                del self._arriving[folder]
                self._lock.notify_all()

    def abandoned(self) -> list[Abandoned]:
        with self._lock:
            return list(self._abandoned)

    def discard(self, abandoned: Abandoned) -> None:
        with self._lock:
            if abandoned in self._abandoned:
                self._abandoned.remove(abandoned)
                self._janitor.discard(abandoned.folder)

    def check_disk(self) -> None:
        """Call before freeing space, or a step that has just found the disk full would pass for a sound one."""
        if self._overlay:
            self._overlay.disk.look()

    def held_states(self) -> list[State]:
        """The states whose objects must stay in the store."""
        with self._lock:
            held = [plan.state for plan in self._arriving.values()]
            held += [
                state
                for mount in self._mounts
                for state in (mount.plan.state, mount.base.state, mount.settled)
            ]
            held += [state for left in self._abandoned for state in (left.base, left.state)]
        return list({state.id: state for state in held + self.anchors.states()}.values())

    def close(self) -> None:
        """Unmount everything. The writes of users' mounts stay, for the next start's `abandoned`."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._lock.wait_for(lambda: not self._arriving)
            mounts = list(self._mounts)
        for mount in mounts:
            if not mount.plan.at:
                mount.close()
            elif mount.abandon():
                self._janitor.later(mount.backing.release)
        self.anchors.close()
        self._janitor.close()
        self._servers.close()
        if self._overlay:
            self._overlay.close()

    def _reserve(self, plan: MountSpec) -> None:
        with self._lock:
            if self._closed:
                raise Refused("the daemon is shutting down")
            others = itertools.chain(self._arriving.values(), (mount.plan for mount in self._mounts))
            if plan.at and plan.at in (other.at for other in others):
                raise Refused(f"{plan.at} is already a mount point; unmount it or choose another folder")
            self._arriving[plan.folder] = plan

    def _prepare_mount_point(self, at: Path, owner: Owner | None) -> None:
        if at.is_relative_to(self._folder):
            raise InvalidInput(f"{at} is inside the daemon's own folder")
        try:
            missing = [folder for folder in (at, *at.parents) if not os.path.lexists(folder)]
            at.mkdir(parents=True, exist_ok=True)
            for folder in missing:
                if owner:
                    os.lchown(folder, *owner)
            if os.path.ismount(at):
                raise Refused(f"{at} is already a mount point; unmount it or choose another folder")
            with os.scandir(at) as names:
                if next(names, None):
                    raise Refused(f"{at} is not empty; choose an empty folder")
        except FileExistsError:
            raise Refused(f"{at} is not a folder that can be mounted on") from None
        except OSError as error:
            raise Refused(f"cannot mount at {at}: {error.strerror}") from error

    def _back(self, plan: MountSpec) -> Backing:
        with self._lock:
            is_shared = any(mount.settled.tree == plan.state.tree for mount in self._mounts)

        def attempt() -> Backing:
            backing = self._overlay.mount(plan, is_shared=is_shared) if self._overlay else None
            return backing or FuseBacking(self._store, self._servers, plan)

        try:
            backing = attempt()
        except ServerDied:
            backing = attempt()
        if plan.at and os.geteuid() != 0:
            self._janitor.later(self._servers.prepare_spare)
        return backing

    def _closed_mount(self, mount: Mount) -> None:
        folder = mount.plan.folder
        if mount.plan.at:
            recovery.forget(folder)
        with self._lock:
            self._mounts.discard(mount)

        def clean_up() -> None:
            mount.backing.release()
            self._janitor.remove_soon(folder)

        self._janitor.later(clean_up)

    def _clear_leftovers(self) -> None:
        for entry in reversed(kernel.mount_table()):
            if entry.source == self._source:
                kernel.unmount(entry.path)
        for name in ("steps", "servers", COPIES, "sparse"):
            if (self._folder / name).exists():
                self._janitor.discard(self._folder / name)
        for name in ("steps", "users"):
            (self._folder / name).mkdir(exist_ok=True)
        for folder in sorted((self._folder / "users").iterdir(), key=os.path.getmtime):
            if record := recovery.load(folder):
                self._abandoned.append(Abandoned(folder, record))
            else:
                self._janitor.discard(folder)

    def _try_overlay(self, *, required: bool) -> None:
        overlay = None
        try:
            if os.geteuid() != 0:
                raise Refused("it needs a daemon that runs as root")
            overlay = OverlayDriver(
                self._store, self._folder, self._source, self._servers, self.anchors, self._janitor
            )
            folder = self._folder / "steps" / "probe"
            folder.mkdir()
            self._janitor.remove_soon(folder)
            overlay.probe(MountSpec(State(Tree(new_directory(b"")), RunConfig("image")), folder))
        except (OSError, TrajCacheError) as error:
            if overlay:
                overlay.close()
            if required:
                raise Refused(
                    f"the overlay driver cannot work in {self._folder}: {error}; "
                    "run as root with the store on ext4 or XFS, or use --driver fuse"
                ) from error
            log.info("using the fuse driver, as the overlay driver cannot work here: %s", error)
        else:
            self._overlay, self._janitor.on_tick = overlay, overlay.tick


def _check_fuse() -> None:
    if not os.path.exists("/dev/fuse"):
        raise Refused("/dev/fuse is missing; run `modprobe fuse`, or give the container `--device /dev/fuse`")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise Refused("this user may not open /dev/fuse; its usual mode is 0666")
    if os.geteuid() != 0 and not shutil.which("fusermount3"):
        raise Refused("fusermount3 is missing; install the fuse3 package")
    if os.geteuid() != 0 and not os.path.exists("/etc/mtab"):
        raise Refused(
            "fusermount3 cannot unmount without /etc/mtab; as root, `ln -s /proc/self/mounts /etc/mtab`"
        )
