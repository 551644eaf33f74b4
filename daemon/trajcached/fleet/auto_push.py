"""Pushes results in the background. Names go first, because other machines are waiting for them."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import islice

from trajcache.errors import TrajCacheError, Unavailable
from trajcache.names import ProvenanceName
from trajcached.cache.database import Database
from trajcached.fleet.consulting import Consultation
from trajcached.fleet.leases import Lease
from trajcached.fleet.publishing import Publisher, PushSet
from trajcached.fleet.remote_packs import RemotePacks
from trajcached.fleet.upload import Upload
from trajfs.objects import Entry
from trajfs.trees import show

_log = logging.getLogger(__name__)
_MOST_WAITING = 100_000
_STEPS_AT_ONCE = 64
_UPLOAD_SECONDS = 60
_MOST_LOGGED_PATHS = 20


class AutoPush:
    """`run` takes a thread. What is waiting outlasts an outage of the remote, but not a restart."""

    def __init__(
        self,
        db: Database,
        publisher: Publisher,
        remote: RemotePacks,
        consultation: Callable[[], Consultation],
    ) -> None:
        self._db, self._publisher, self._remote = db, publisher, remote
        self._consultation = consultation
        self._steps: dict[bytes, None] = {}
        self._names: dict[ProvenanceName, list[Lease]] = {}
        self._wake = threading.Condition()
        self._stopping = False
        self._upload, self._upload_ends = Upload(db.store, remote), 0.0
        self._listed: dict[bytes, Entry | None] = {}

    def add_step(self, key: bytes) -> None:
        with self._wake:
            if len(self._steps) < _MOST_WAITING:
                self._steps[key] = None
                self._wake.notify()

    def add_name(self, lease: Lease) -> None:
        """The lease, if it is held, is released once the name has been pushed."""
        with self._wake:
            held = self._names.setdefault(lease.name, [])
            if lease.is_held:
                held.append(lease)
            self._wake.notify()

    def stop(self) -> None:
        """`run` returns when nothing is waiting, or nothing can be sent."""
        with self._wake:
            self._stopping = True
            self._wake.notify()

    def run(self) -> None:
        while not self._remote.closed.is_set():
            with self._wake:
                if self._remote.bucket.trouble or not (self._steps or self._names):
                    if self._stopping:
                        return
                    self._wake.wait(1 if self._remote.bucket.trouble else None)
                    continue
                names, self._names = self._names, {}
                keys = [] if names else list(islice(self._steps, _STEPS_AT_ONCE))
                for key in keys:
                    del self._steps[key]
            try:
                self._push(list(names), keys)
            except Unavailable as error:
                self._remote.bucket.suspend(str(error))
                with self._wake:
                    self._steps.update(dict.fromkeys(keys))
                    self._names = {name: [] for name in names} | self._names
            except TrajCacheError as error:
                _log.warning("an automatic push failed: %s", error)
            except Exception:
                _log.exception("an automatic push failed")
            for lease in (lease for leases in names.values() for lease in leases):
                lease.release()

    def _push(self, names: list[ProvenanceName], keys: list[bytes]) -> None:
        db, push_set = self._db, PushSet()
        with push_set.holds:
            for name in names:
                chains = record.derivations if (record := db.derivations.names.get(name.raw)) else ()
                if all(self._publisher.is_clean(link.key) for chain in chains for link in chain.links):
                    self._publisher.add_name(push_set, name)
            for key in filter(self._publisher.is_clean, keys):
                self._publisher.add_step(push_set, key)
            if paths := self._publisher.private_paths(push_set, self._listed):
                shown = ", ".join(map(show, paths[:_MOST_LOGGED_PATHS]))
                _log.info(
                    "pushing %d files from /tmp and the home folder of a workspace: %s", len(paths), shown
                )
            if time.monotonic() > self._upload_ends:
                self._upload = Upload(db.store, self._remote)
                self._upload_ends = time.monotonic() + _UPLOAD_SECONDS
            self._publisher.send(push_set, self._upload)
        self._consultation().compare(list(push_set.steps), list(push_set.names))
