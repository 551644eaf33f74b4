"""Memory images that callers make and restore themselves."""

from collections.abc import Mapping
from typing import IO

from msgspec.structs import replace

from trajcache.errors import InvalidInput, NotFound
from trajcache.names import StateId
from trajcached.base.waiting import in_thread
from trajcached.cache.database import Database
from trajcached.execution.checkpoints import Checkpoints
from trajcached.execution.engine import Engine
from trajcached.host.fingerprint import Fingerprints
from trajcached.host.restore_class import describe_host, obstacles
from trajcached.sandbox.criu import NotExact
from trajfs import blobs
from trajfs.state import MemoryImage


class MemoryImages:
    def __init__(
        self, db: Database, engine: Engine, fingerprints: Fingerprints, checkpoints: Checkpoints
    ) -> None:
        self._checkpoints = checkpoints
        self._db, self._engine, self._fingerprints = db, engine, fingerprints

    def host(self, given: Mapping[str, str]) -> dict[str, str]:
        return describe_host(self._fingerprints.parts("image"), given)

    def of(self, state_id: StateId) -> MemoryImage:
        image = self._db.graph.state(state_id).memory
        if image is None:
            raise NotFound(f"state {state_id[:12]} has no memory image")
        return image

    def obstacles(self, state_id: StateId, given: Mapping[str, str]) -> list[str]:
        """Why this host, except for what is given, cannot restore the state's memory."""
        state, image = self._db.graph.state(state_id), self.of(state_id)
        if not state.is_checkpoint:
            return obstacles(image.restore_class, self.host(given))
        try:
            host = self.host(dict(self._checkpoints.host_class(state.config.kind)) | dict(given))
        except NotExact as cause:
            return [str(cause)]
        return obstacles(image.restore_class, host) or list(
            filter(None, [self._checkpoints.objection(state_id)])
        )

    async def attach(self, parent: StateId, file: IO[bytes], restore_class: Mapping[str, str]) -> StateId:
        """The image is `file` up to its position. The caller holds `parent`."""
        db, size = self._db, file.tell()
        if not size:
            raise InvalidInput("the memory image is empty")

        def store(_: object) -> StateId:
            file.flush()
            with db.store.batch() as batch:
                image = MemoryImage(
                    blobs.write_file(batch, file.fileno(), size), tuple(restore_class.items())
                )
                state = replace(db.graph.state(parent), memory=image)
                batch.commit()
                with db.ledger.change() as change:
                    db.graph.add(change, state, "commit", parent)
                    db.events.emit(change, "memory attached", state=state.id, parent=parent)
            db.ledger.flush()
            return state.id

        await self._engine.make_present(parent)
        return await in_thread(store)
