"""The one owner of rollouts' mounts and sandboxes."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack

from trajcache.errors import LimitExceeded
from trajcached.base.config import DaemonLimits
from trajcached.execution.checkpoints import Checkpoints, ProcessCopy
from trajcached.execution.container import Container
from trajcached.execution.rollout import Rollout
from trajcached.sandbox import Sandbox, Sandboxes
from trajcached.tables.branches import NOTHING_CARRIED, Carried
from trajfs.mounts import Mounter
from trajfs.state import State
from trajfs.store import Store

_IDLE_SECONDS = 600


class Containers:
    """At most one container for each rollout's key. Any thread may call any method, and most block.

    A container is in use while work is done on it, and for as long as it is live. Otherwise it is idle: it is
    kept only for the kernel's caches, and may be closed at any time.
    """

    def __init__(
        self,
        store: Store,
        mounter: Mounter,
        sandboxes: Sandboxes,
        checkpoints: Checkpoints,
        limits: DaemonLimits,
    ) -> None:
        self._checkpoints = checkpoints
        self._mounter, self._sandboxes, self._limits = mounter, sandboxes, limits
        self._store = store
        self._lock = threading.Lock()
        self._in_use: dict[Hashable, Container] = {}
        # The longest idle come first, each with the time at which it will be closed.
        self._idle: OrderedDict[Hashable, tuple[Container, float]] = OrderedDict()
        self._idle_sandboxes: OrderedDict[Hashable, Container] = OrderedDict()

    def take(self, rollout: Rollout, head: State) -> Container:
        """The rollout's container, with `head` in it unless it is busy. The caller holds the rollout's lock,
        and ends with `put_back` or `close`.
        """
        with self._lock:
            if container := self._in_use.get(rollout.key):
                return container
            container = self._pop_idle(rollout.key)
        with ExitStack() as stale:
            if container:
                stale.callback(container.close)
                if container.move(head, rollout.private, rollout.carried):
                    stale.pop_all()
                else:
                    container = None
        container = container or self._open(rollout, head, rollout.carried)
        with self._lock:
            self._in_use[rollout.key] = container
        return container

    def restore(self, rollout: Rollout, copy: ProcessCopy) -> None:
        """Give the rollout a live container with the copy's processes, on the files of its head. Raises NotExact."""
        self.close(rollout.key)
        opened: list[Container] = []

        def give_root(sandbox: Sandbox) -> None:
            # The copy has the volatile files and the counter of process ids.
            opened.append(self._open(rollout, copy.state, NOTHING_CARRIED, copy.image.notes.files.inodes))
            opened[0].take_sandbox(sandbox.take_root(opened[0].mount.path))

        try:
            self._checkpoints.restore(copy, give_root, rollout.private)
        except BaseException:
            _close(opened)
            raise
        [container] = opened
        container.is_live, container.secrets = True, dict(copy.secrets)
        container.last_checkpoint = copy.state.id
        with self._lock:
            self._in_use[rollout.key] = container

    def put_back(self, key: Hashable) -> None:
        """Unless it is busy, the container becomes idle, and the longest idle may go to make room."""
        with ExitStack() as surplus, self._lock:
            if self._in_use[key].is_busy:
                return
            container = self._in_use.pop(key)
            self._idle[key] = container, time.monotonic() + _IDLE_SECONDS
            if container.has_sandbox:
                self._idle_sandboxes[key] = container
            if len(self._idle) > self._limits.idle_mounts:
                surplus.callback(_close, [self._pop_idle(next(iter(self._idle)))])
            if len(self._idle_sandboxes) > self._limits.idle_sandboxes:
                _, longest_idle = self._idle_sandboxes.popitem(last=False)
                if sandbox := longest_idle.give_up_sandbox():
                    surplus.callback(sandbox.close)

    def close(self, key: Hashable) -> None:
        """Ends its processes, and drops what is not stored."""
        with self._lock:
            container = self._in_use.pop(key, None) or self._pop_idle(key)
        _close([container])

    def rename(self, old: Hashable, new: Hashable) -> None:
        with self._lock:
            self._in_use[new] = self._in_use.pop(old)

    def busy(self, key: Hashable) -> Container | None:
        container = self._in_use.get(key)
        return container if container and container.is_busy else None

    def __contains__(self, key: Hashable) -> bool:
        with self._lock:
            return key in self._in_use or key in self._idle

    def live(self) -> list[Hashable]:
        """The keys of the rollouts that have processes."""
        with self._lock:
            return [key for key, container in self._in_use.items() if container.is_live]

    def secrets(self) -> dict[bytes, Mapping[str, bytes]]:
        """What any running process was given, by the digest of the action that gave it."""
        with self._lock:
            return {
                digest: values
                for container in self._in_use.values()
                for digest, values in container.secrets.copy().items()
            }

    def check_room(self, count: int = 1) -> None:
        """Raises unless that many more rollouts may become live."""
        most = self._limits.live_branches
        if len(self._in_use) + count > most and (live := len(self.live())) + count > most:
            raise LimitExceeded(
                f"{live} branches have running processes, and limits.live_branches is {most}; release some"
            )

    def all(self) -> list[Container]:
        with self._lock:
            return [*self._in_use.values(), *(container for container, _ in self._idle.values())]

    def in_use(self) -> list[Container]:
        with self._lock:
            return list(self._in_use.values())

    def close_idle(self, bytes_wanted: int | None = None) -> int:
        """Close the longest idle until that much is freed, or all of them. Gives the bytes that will be freed."""
        freed = 0
        for _ in range(len(self._idle)):
            if bytes_wanted is not None and freed >= bytes_wanted:
                break
            with self._lock:
                container = self._pop_idle(next(iter(self._idle), None))
            freed += container.mount.kept_bytes if container else 0
            _close([container])
        return freed

    @property
    def has_overdue(self) -> bool:
        """Does not block."""
        with self._lock:
            oldest = next(iter(self._idle.values()), None)
        return oldest is not None and oldest[1] <= time.monotonic()

    def close_overdue(self) -> None:
        with self._lock:
            now = time.monotonic()
            keys = [key for key, (_, deadline) in self._idle.items() if deadline <= now]
            overdue = [self._pop_idle(key) for key in keys]
        _close(overdue)

    def close_all(self) -> None:
        with self._lock:
            containers = [*self._in_use.values(), *map(self._pop_idle, list(self._idle))]
            self._in_use.clear()
        _close(containers)

    def _open(
        self, rollout: Rollout, head: State, carried: Carried, inodes: dict[bytes, int] | None = None
    ) -> Container:
        mount = self._mounter.mount(
            head.without_checkpoint, seed=rollout.seed, private=rollout.private, inodes=inodes
        )
        return Container(mount, rollout.private, carried, self._sandboxes, self._store)

    def _pop_idle(self, key: Hashable) -> Container | None:
        self._idle_sandboxes.pop(key, None)
        return self._idle.pop(key, (None, 0))[0]


def _close(containers: Iterable[Container | None]) -> None:
    with ExitStack() as closing:
        for container in filter(None, containers):
            closing.callback(container.close)
