"""When the remote has lost a chunk, the results that need it stop being hits, so that their steps run again."""

import logging

from trajcached.cache.database import Database
from trajfs import reach
from trajfs.reach import Ref

_log = logging.getLogger(__name__)


def write_off(db: Database, lost: set[bytes]) -> None:
    """Blocks. A state that no step can make again stays as it is, and only the lost bytes cannot be read."""
    store, needs_lost = db.store, dict[bytes, bool]()
    lost = {key for key in lost if not store.has_all((key,))}

    def is_harmed(roots: list[Ref]) -> bool:
        stack = list(roots)
        while stack:
            ref = stack[-1]
            data = store.peek_sound(ref.key) if ref.has_children and ref.key not in needs_lost else None
            inside = reach.children(ref, data) if data else []
            if waiting := [child for child in inside if child.has_children and child.key not in needs_lost]:
                stack += waiting
                continue
            harmed = any(child.key in lost or needs_lost.get(child.key) for child in inside)
            needs_lost.setdefault(stack.pop().key, harmed or ref.key in lost)
        return any(needs_lost[ref.key] for ref in roots)

    for key, record in db.graph.states.scan() if lost else ():
        can_be_made = record.step_key and record.origin in ("step", "remote")
        if can_be_made and not record.evicted and is_harmed(reach.of_state(record.state)):
            _log.warning(
                "state %s needs bytes that the remote has lost, and is no longer reused", key.hex()[:12]
            )
            with db.ledger.change() as change:
                if now := db.graph.states.get(key):
                    db.graph.evict(change, now)
                    change.afterwards(db.index.doubt)
