"""What this package remembers: when things were last used, what was removed on purpose, and what was lost."""

from trajcache.names import StateId
from trajcached.base import clock
from trajcached.cache.database import Database
from trajcached.tables.events import Event
from trajcached.tables.ledger import Table

# How long a caller has between getting a result and starting to read its output.
RECEIPT_GRACE_NS = 3 * 10**9
_USES_PER_CHANGE = 200


class Notes:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.last_used: Table[int] = db.ledger.table("last used", int)
        # These go as soon as nothing holds them.
        self.removed_branches: Table[bool] = db.ledger.table("removed branches", bool)
        self.removed_states: Table[bool] = db.ledger.table("removed states", bool)
        # The damage that a repair found, by state or execution id.
        self.losses: Table[str] = db.ledger.table("losses", str)
        self._states: dict[str, int] = {}
        self._receipts: dict[str, int] = {}
        db.events.subscribe(self._hear)

    def is_being_served(self, execution_id: str) -> bool:
        return clock.now_ns() - self._receipts.get(execution_id, 0) < RECEIPT_GRACE_NS

    def save(self) -> None:
        """Uses are gathered in memory, so that a hit writes no row for them."""
        ledger, horizon = self._db.ledger, clock.now_ns() - RECEIPT_GRACE_NS
        with ledger.lock:
            uses, self._states = list(self._states.items()), {}
            self._receipts = {name: at for name, at in self._receipts.items() if at > horizon}
        for at in range(0, len(uses), _USES_PER_CHANGE):
            with ledger.change() as change:
                for state, time_ns in uses[at : at + _USES_PER_CHANGE]:
                    change.put(self.last_used, StateId(state).raw, time_ns)

    def _hear(self, event: Event) -> None:
        if state := event.details.get("state"):
            self._states[state] = event.time_ns
        if receipt := event.details.get("execution"):
            self._receipts[receipt] = event.time_ns
