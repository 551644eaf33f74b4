"""This daemon as one of a fleet: the engine's `Remote`, and the tasks that go with it."""

import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import trio

from trajcache.errors import Forbidden, TrajCacheError, Unavailable
from trajcache.names import ProvenanceName
from trajcached.base.config import Config
from trajcached.base.waiting import in_thread, repeat
from trajcached.cache.database import Database
from trajcached.cache.remote import Remote
from trajcached.fleet.auto_push import AutoPush
from trajcached.fleet.bucket import Bucket
from trajcached.fleet.consulting import AmbiguousTag, Consultation
from trajcached.fleet.contents import Contents
from trajcached.fleet.download import Downloads
from trajcached.fleet.keys import Keys
from trajcached.fleet.leases import Lease
from trajcached.fleet.locations import Locations
from trajcached.fleet.losses import write_off
from trajcached.fleet.publishing import Publisher
from trajcached.fleet.remote_packs import RemotePacks
from trajcached.space.budget import Budget

_log = logging.getLogger(__name__)
_FINDERS = 32
_FIND_SECONDS = 30
_TEND_SECONDS = 1
_FAREWELL_SECONDS = 10
# A recipe that keeps failing would otherwise be tried by every machine, one after another.
_HANDOVERS = 3


class Member(Remote):
    is_set = True

    def __init__(self, db: Database, config: Config, keys: Keys, locations: Locations) -> None:
        self._db, self._config, self._keys = db, config, keys
        self.bucket = Bucket(config.remote, config.remote_retry_seconds)
        self.remote = RemotePacks(self.bucket, locations)
        self.contents = Contents(db.store, self.remote)
        self.publisher = Publisher(db, keys, self.remote)
        self.downloads = Downloads(db.store, db.graph, self.remote, self.contents)
        self._auto_push = (
            AutoPush(db, self.publisher, self.remote, self.consultation) if config.auto_push else None
        )
        self._finders = ThreadPoolExecutor(_FINDERS, "finder")
        self._finding: dict[object, Future[bool]] = {}
        self._lock = threading.Lock()
        self._leases: set[Lease] = set()

    def consultation(self, quick: bool = False) -> Consultation:
        return Consultation(self._db, self._keys, self.remote, self.downloads, quick)

    def find_step(self, key: bytes) -> bool:
        return self._find(key, lambda asking: asking.step(key))

    def find_name(self, name: ProvenanceName) -> bool:
        return self._find(name, lambda asking: asking.name(name))

    def find_target(self, target: str) -> bool:
        """Patient, since a target that is not found is an error, where a result that is not found is only a miss."""
        return self._find(target, lambda asking: asking.target(target), quick=False)

    def learned(self, key: bytes) -> None:
        if self._auto_push:
            self._auto_push.add_step(key)

    @asynccontextmanager
    async def leasing(self, name: ProvenanceName, reusable: bool = True) -> AsyncIterator[None]:
        """Only a daemon that will push its result takes a lease. It is released however the caller leaves."""
        lease = Lease(self.bucket, name, self._keys.public, self._config.lease_seconds)
        try:
            if reusable:
                await self._wait_for_turn(lease)
            yield
        finally:
            if self._auto_push:
                self._auto_push.add_name(lease)

    async def run(self, budget: Budget) -> None:
        """When cancelled, gives automatic pushes a last chance, and waits for every thread that uses the store."""
        pusher = threading.Thread(target=self._auto_push.run if self._auto_push else None, name="pusher")
        pusher.start()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(
                    repeat, "renewing leases", self._config.lease_seconds / 5, self._renew_leases
                )
                nursery.start_soon(
                    repeat, "looking after the remote", _TEND_SECONDS, partial(self._tend, budget)
                )
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(lambda _: self._close(pusher))

    def _find(self, subject: object, ask: Callable[[Consultation], None], quick: bool = True) -> bool:
        if (self.bucket.trouble if quick else self.bucket.is_down) or self.remote.closed.is_set():
            return False
        question = subject, quick
        with self._lock:
            future = self._finding.get(question) or self._finders.submit(self._consult, subject, ask, quick)
            self._finding[question] = future
        try:
            return future.result(_FIND_SECONDS + (0 if quick else self._config.remote_retry_seconds))
        except TimeoutError:
            self.bucket.suspend(f"the remote {self.bucket.url} is too slow")
            return False

    def _consult(self, subject: object, ask: Callable[[Consultation], None], quick: bool) -> bool:
        asking = self.consultation(quick)
        try:
            ask(asking)
        except (Unavailable, Forbidden) as error:
            self.bucket.suspend(str(error))
        except AmbiguousTag:
            raise  # says why a tag names no state
        except TrajCacheError as error:
            _log.warning("%s", error)
        except Exception:
            _log.exception("a lookup on the remote failed")
        finally:
            with self._lock:
                del self._finding[subject, quick]
        return asking.changed

    async def _wait_for_turn(self, lease: Lease) -> None:
        db, name, handovers, pause = self._db, lease.name, 0, 0.05
        deadline = time.monotonic() + self._config.limits.timeout_seconds
        while handovers < _HANDOVERS and not self.bucket.trouble and time.monotonic() < deadline:
            if any(each.name == name and each.is_held for each in self._leases):
                return
            try:
                standing = await in_thread(lambda _: lease.look(db.index.trusted, bool(self._auto_push)))
            except (Unavailable, Forbidden) as error:
                _log.warning("realizing %s without a lease: %s", name[:14], error)
                return
            if standing == "taken":
                self._leases.add(lease)
            elif standing == "held elsewhere":
                await trio.sleep(pause)
                pause = min(1.5 * pause, 1, self._config.lease_seconds / 4)
                continue
            # The last holder may have finished since this daemon asked.
            await in_thread(lambda _: self.find_name(name))
            if standing != "handed on" or db.derivations.find(name).derivation:
                return
            handovers += 1

    async def _renew_leases(self) -> None:
        self._leases = {lease for lease in self._leases if lease.is_held}
        # A thread each, so that no renewal queues behind other requests.
        async with trio.open_nursery() as nursery:
            # While nothing can be pushed, nobody should wait for this daemon.
            for lease in () if self.bucket.trouble else self._leases:
                nursery.start_soon(trio.to_thread.run_sync, lease.renew)

    async def _tend(self, budget: Budget) -> None:
        if self.bucket.trouble:
            await in_thread(lambda _: self.bucket.probe())
        if lost := set(self.contents.lost):
            self.contents.lost -= lost
            # A state that is evicted during a sweep would cost its new descendants their contents.
            await budget.alone(lambda _: write_off(self._db, lost))

    def _close(self, pusher: threading.Thread) -> None:
        if self._auto_push:
            self._auto_push.stop()
        pusher.join(_FAREWELL_SECONDS)
        self.remote.closed.set()
        pusher.join()
        self._finders.shutdown()
        self.remote.close()
