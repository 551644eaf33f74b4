"""Tags and pins, each of which keeps a state whole."""

from trajcache.errors import NotFound
from trajcache.names import StateId
from trajcached.base.waiting import in_thread
from trajcached.cache.database import Database
from trajcached.execution.engine import Engine


class Labels:
    def __init__(self, db: Database, engine: Engine) -> None:
        self._ledger, self._graph, self._events, self._engine = db.ledger, db.graph, db.events, engine

    def tag_present(self, tag: str, state: StateId) -> None:
        """For a state that has just been made. Safe in any thread."""
        with self._ledger.change() as change:
            self._graph.record(state)
            self._graph.tag(change, tag, state)
            self._events.emit(change, "tagged", tag=tag, state=state)

    async def tag(self, tag: str, state: StateId) -> None:
        with self._graph.holding(state):
            await self._engine.make_present(state)
            self.tag_present(tag, state)

    def untag(self, tag: str) -> None:
        with self._ledger.change() as change:
            if tag.encode() not in self._graph.tags:
                raise NotFound(f"there is no tag {tag!r}")
            change.delete(self._graph.tags, tag.encode())
            self._events.emit(change, "untagged", tag=tag)

    async def pin(self, state: StateId) -> None:
        with self._graph.holding(state):
            await self._engine.make_present(state)
            with self._ledger.change() as change:
                change.put(self._graph.pins, state.raw, state)
                self._events.emit(change, "pinned", state=state)
        await in_thread(lambda _: self._ledger.flush())

    def unpin(self, state: StateId) -> None:
        """Blocks."""
        with self._ledger.change() as change:
            if state.raw not in self._graph.pins:
                raise NotFound(f"state {state[:12]} is not pinned")
            change.delete(self._graph.pins, state.raw)
            self._events.emit(change, "unpinned", state=state)
        self._ledger.flush()
