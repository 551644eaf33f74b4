"""Keeps sandboxes ready, and clears away used ones without making the caller wait."""

import contextlib
import os
import select
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trajcache.errors import Refused, Unavailable
from trajcached.sandbox import host
from trajcached.sandbox.cgroups import Group, Groups
from trajcached.sandbox.factory import Factory
from trajcached.sandbox.inside import volatile, wire
from trajcached.sandbox.inside.walls import MARKERS, WORKSPACE_FOLDERS
from trajcached.sandbox.link import KEEPER_GONE, KeeperLink
from trajcached.sandbox.sandbox import Sandbox
from trajfs.state import RootKind

_SPARES = 3


class _Keeper(NamedTuple):
    factory: Factory
    channel: socket.socket
    group: Group | None


class Sandboxes:
    """One per daemon. Every method may be called from any thread.

    `hidden` names folders that no workspace may see even if they lie among the host's programs: the store,
    and the folder of the daemon's socket.
    """

    def __init__(self, scratch: Path, hidden: Iterable[Path] = ()) -> None:
        scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._log = scratch / "zygote.log"
        self._hidden = (scratch, *hidden)
        self._lock = threading.Lock()
        self._closed = False
        self._spares: deque[_Keeper] = deque()
        self._users: Counter[Factory] = Counter()
        self._exiting: deque[tuple[int, Group]] = deque()
        self._vacant: list[Group] = []
        self._folder_times: dict[str, int] = {}
        self._groups = Groups.if_writable()  # first: it may have to move the daemon, which must be alone
        try:
            self._surveyed = host.survey(self._hidden)
            self._factory = self._new_factory(self._surveyed)
        except BaseException:
            if self._groups:
                self._groups.close()
            raise
        self._spares.append(self._order())

    @property
    def has_cgroups(self) -> bool:
        """Whether the kernel enforces memory and process caps. If not, they are polled."""
        return bool(self._groups and self._groups.version)

    def open(self, root: Path, kind: RootKind) -> Sandbox:
        """The caller closes the sandbox, before it commits or unmounts `root` for good."""
        sandbox = self.without_root(kind)
        try:
            return sandbox.take_root(root)
        except BaseException:
            sandbox.close()
            raise

    def without_root(self, kind: RootKind) -> Sandbox:
        """It has its namespaces and its control group, and is of no other use until `take_root`."""
        for _ in range(_SPARES + 2):  # any spare may have been killed while it waited
            with contextlib.suppress(*KEEPER_GONE):
                sandbox = self._greet(self._take(kind), kind)
                if not sandbox.link.was_killed() and sandbox.is_alive():
                    return sandbox
                sandbox.close()
        raise Unavailable(f"sandboxes die as soon as they are made; see {self._log}")

    def close(self) -> None:
        """Ends every sandbox, open ones too."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._drop_spares()
            for factory in {self._factory, *self._users}:
                factory.close()
            wire.close_all([pidfd for pidfd, _ in self._exiting])
            if self._groups:
                self._groups.close()

    def _greet(self, keeper: _Keeper, kind: RootKind) -> Sandbox:
        try:
            with keeper.channel:
                failure, descriptors = wire.receive(keeper.channel)
            if failure:
                raise Refused(f"cannot make a sandbox: {failure}")
        except BaseException:
            self._release(keeper, None)
            raise
        pidfd, channel = descriptors
        link = KeeperLink(socket.socket(fileno=channel), pidfd)
        attach = partial(self._attach, keeper.factory, link, kind)
        is_outdated = partial(self._is_outdated, keeper.factory, kind)
        return Sandbox(link, keeper.group, kind, attach, partial(self._release, keeper, pidfd), is_outdated)

    def _attach(
        self, factory: Factory, link: KeeperLink, kind: RootKind, root: Path
    ) -> Callable[[], bool] | None:
        folders = [f"{root}/."] if kind == "image" else [f"{root}/{name}" for name in WORKSPACE_FOLDERS]
        try:
            mounts = factory.detach(folders)
        except ConnectionError:
            raise
        except OSError as error:
            raise Refused(f"cannot run in {error.filename or folders[0]}: {error.strerror}") from None
        try:
            failure, _ = link.ask(kind, descriptors=mounts)
        finally:
            wire.close_all(mounts)
        if failure:
            raise Refused(f"cannot run in this {kind}: {failure}")
        return _watch_additions(root) if kind == "image" else None

    def _new_factory(self, view: host.HostView) -> Factory:
        return Factory(view, self._log, self._groups.version if self._groups else None)

    def _is_outdated(self, factory: Factory, kind: RootKind) -> bool:
        """Once an image's sandbox has its root, it no longer asks."""
        with self._lock:
            return self._view_for(kind) != factory.view

    def _view_for(self, kind: RootKind) -> host.HostView:
        return self._current_view() if kind == "workspace" else self._factory.view

    def _take(self, kind: RootKind) -> _Keeper:
        with self._lock:
            if self._closed:
                raise Unavailable("the daemon is shutting down")
            view = self._view_for(kind)
            if view != self._factory.view or not self._factory.is_alive():
                old, self._factory = self._factory, self._new_factory(view)
                self._drop_spares()
                self._close_if_unused(old)
            keeper = self._spares.popleft() if self._spares else self._order()
            if not self._spares:
                self._spares.append(self._order())
            self._users[keeper.factory] += 1
            return keeper

    def _release(self, keeper: _Keeper, pidfd: int | None) -> None:
        with self._lock:
            if pidfd is not None:
                if keeper.group and not self._closed:
                    self._exiting.append((pidfd, keeper.group))
                else:
                    os.close(pidfd)
            if not self._closed:
                self._users[keeper.factory] -= 1
                self._close_if_unused(keeper.factory)
                if len(self._spares) < _SPARES:
                    self._spares.append(self._order())

    def _order(self) -> _Keeper:
        group = self._vacant_group() or (self._groups.new() if self._groups else None)
        return _Keeper(self._factory, self._factory.order_keeper(group), group)

    def _vacant_group(self) -> Group | None:
        exits = select.poll()
        for pidfd, _ in self._exiting:
            exits.register(pidfd, select.POLLIN)
        exited = [entry for pidfd, _ in exits.poll(0) for entry in self._exiting if entry[0] == pidfd]
        for entry in exited:
            self._exiting.remove(entry)
            os.close(entry[0])
        self._vacant += [group for _, group in exited]
        if not self._vacant:
            return None
        group = self._vacant.pop()
        group.reset()
        return group

    def _drop_spares(self) -> None:
        while self._spares:
            self._spares.pop().channel.close()

    def _close_if_unused(self, factory: Factory) -> None:
        if factory is not self._factory and not self._users[factory]:
            del self._users[factory]
            factory.close()

    def _current_view(self) -> host.HostView:
        """A bind mount keeps showing a file that was replaced, as ldconfig replaces its cache."""
        with contextlib.suppress(FileNotFoundError):
            times = self._folder_times
            if times and all(os.stat(folder).st_ctime_ns == ns for folder, ns in times.items()):
                return self._surveyed
        settled = (time.time() - host.CLOCK_TICK_SECONDS) * 1e9
        view = self._surveyed = host.survey(self._hidden)
        times = {folder: os.stat(folder).st_ctime_ns for folder in host.deciding_folders(view)}
        self._folder_times = times if max(times.values()) < settled else {}
        return view


def _watch_additions(root: Path) -> Callable[[], bool]:
    """Tells whether the files that a sandbox adds to an image have since been replaced or filled."""

    def identify(path: bytes) -> tuple[int, bool] | None:
        try:
            status = os.lstat(path)
        except OSError:
            return None
        return status.st_ino, status.st_size > 0

    def survey() -> list[tuple[int, bool] | None]:
        return list(map(identify, paths))

    paths = [bytes(root) + path for path in (*volatile.ETC_FILES, *map(os.fsencode, MARKERS))]
    at_first = survey()
    return lambda: survey() != at_first
