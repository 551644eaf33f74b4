"""Brings folders, archives and images into the state graph."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct

from trajcache.errors import InvalidInput
from trajcache.names import StateId
from trajcached.base.stop import Stop
from trajcached.base.waiting import Admission, KeyedLocks, in_thread
from trajcached.cache.database import Database
from trajcached.execution.engine import Engine
from trajcached.host.fingerprint import Fingerprints
from trajcached.tables.graph import check_tag
from trajcached.tables.ledger import Table
from trajfs import entropy, importing
from trajfs.state import State
from trajfs.store import Batch

_IMPORT_VERSION = 2


class ImportOrder(Struct, frozen=True):
    """`source` is a host path, a docker:// reference or a stored state. `label` names an upload in errors."""

    source: Path | StateId | str
    rootfs: bool = False
    ignore_times: bool = False
    regions: Mapping[bytes, str] = {}
    tag: str = ""
    label: str | None = None
    plain_files: bool = False


class Imports:
    def __init__(
        self,
        db: Database,
        engine: Engine,
        admission: Admission,
        fingerprints: Fingerprints,
        scratch: Path,
        limits: importing.ImportLimits,
    ) -> None:
        self._store, self._ledger, self._graph, self._events = db.store, db.ledger, db.graph, db.events
        self._engine, self._admission, self._scratch, self._limits = engine, admission, scratch, limits
        self._by_reference: Table[StateId] = db.ledger.table("references", StateId)
        self._locks = KeyedLocks()
        self._host_scan = threading.Thread(target=fingerprints.current, args=["workspace"], daemon=True)

    async def run(self, order: ImportOrder, progress: Callable[[int, int], None]) -> tuple[StateId, str]:
        """The state, and for a reference its pinned form. If the caller is cancelled, nothing is named."""
        if order.tag:
            check_tag(order.tag)
        self._admission.check()
        if isinstance(order.source, StateId):
            if order.ignore_times:
                raise InvalidInput("a stored state keeps its times; ignore them when importing its files")
            with self._graph.holding(order.source):
                await self._engine.make_present(order.source)
                return await in_thread(lambda stop: self._run(order, progress, stop))
        if isinstance(order.source, Path) and not order.rootfs and self._host_scan.ident is None:
            self._host_scan.start()  # the first step in a workspace would wait for it
        # The second of two imports of one source finds its work done.
        async with self._locks.holding(order.source):
            return await in_thread(lambda stop: self._run(order, progress, stop))

    def _run(self, order: ImportOrder, report: Callable[[int, int], None], stop: Stop) -> tuple[StateId, str]:
        def progress(entries: int, size: int) -> None:
            stop.check()
            report(entries, size)

        with self._store.batch() as batch, ExitStack() as holds:
            source, pinned = order.source, ""
            if isinstance(source, StateId):
                state = self._graph.state(source)
            elif isinstance(source, str):
                pinned = importing.resolve_reference(source)
                state = self._pull(batch, holds, pinned, order.ignore_times, progress)
            else:
                state = importing.import_path(
                    batch,
                    source,
                    rootfs=order.rootfs,
                    ignore_times=order.ignore_times,
                    cache=self._store.folder / "imports",
                    limits=self._limits,
                    progress=progress,
                    label=order.label,
                    plain_files=order.plain_files,
                )
                state = _with_default_regions(batch, state)
            with self._graph.holding(state.id):
                plain, state = state, entropy.declare(batch, state, order.regions)
                batch.commit()
                with self._ledger.change() as change:
                    secret = isinstance(source, StateId) and self._graph.saw_secrets(source)
                    self._graph.add(change, state, "import", saw_secrets=secret)
                    if pinned and plain is state:
                        change.put(self._by_reference, _key(pinned, order.ignore_times), state.id)
                    if order.tag:
                        self._graph.tag(change, order.tag, state.id)
                    self._events.emit(change, "imported", state=state.id, tag=order.tag)
            self._ledger.flush()
        return state.id, pinned

    def _pull(
        self, batch: Batch, holds: ExitStack, pinned: str, ignore_times: bool, progress: importing.Progress
    ) -> State:
        known = self._by_reference.get(_key(pinned, ignore_times))
        if known:
            holds.enter_context(self._graph.holding(known))
            if self._graph.is_present(known):
                return self._graph.state(known)
        state, _ = importing.import_reference(
            batch, pinned, self._scratch, ignore_times=ignore_times, limits=self._limits, progress=progress
        )
        return _with_default_regions(batch, state)


def _with_default_regions(batch: Batch, state: State) -> State:
    return entropy.declare(batch, state, entropy.image_defaults(batch, state))


def _key(pinned: str, ignore_times: bool) -> bytes:
    """The first release's rows have no version. Their states lack the image's entrypoint."""
    return pinned.rpartition("@")[2].encode() + bytes([ignore_times, _IMPORT_VERSION])
