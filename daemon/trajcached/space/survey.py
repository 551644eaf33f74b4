"""Every state, what holds it, and whether its step could make it again."""

from collections.abc import Collection
from enum import Enum, IntEnum

from msgspec import Struct

from trajcache.errors import TrajCacheError
from trajcache.names import BranchId, StateId
from trajcached.space.holdings import Holdings
from trajcached.space.notes import Notes
from trajcached.space.pace import Pace
from trajcached.space.retention import Retention
from trajcached.tables.graph import StateRecord

_MOST_HOLDERS = 10


class Need(IntEnum):
    NONE = 0
    # It must stay usable, but may be rebuilt for that.
    NAME = 1
    WHOLE = 2


class Fate(Enum):
    KEEP = "keep"
    EVICT = "evict"
    DELETE = "delete"


class Stock(Struct, eq=False):
    """What a collection knows of one state. A `fetchable` one's chunks can be had from a remote."""

    key: bytes
    step_key: bytes
    created_ns: int
    used_ns: int
    cost_ns: int
    evicted: bool
    repeatable: bool
    fetchable: bool
    parent: "Stock | None" = None
    need: Need = Need.NONE
    fate: Fate = Fate.KEEP


def is_repeatable(db: Holdings, record: StateRecord) -> bool:
    """Whether the step that made the state can be trusted to give its content again, here and now."""
    evidence = db.index.known(record.step_key) if record.step_key else None
    if record.origin != "step" or record.parent is None or evidence is None:
        return False
    action = db.index.actions.get(evidence.action_digest)
    if action is None or action.secrets or action.network or evidence.runtime:
        return False
    if evidence.divergence or {variant.state.content for variant in evidence.variants} != {
        record.state.id.content
    }:
        return False
    try:
        call = db.calls.prepare(action, "confirmed")
        is_same_step = db.engine.key(record.parent, call) == record.step_key
    except TrajCacheError:
        return False
    is_confirmed = call.policy == "confirmed" and evidence.variants[-1].confirmed_day is not None
    return is_same_step and (is_confirmed or call.policy == "deterministic")


class Survey:
    """`stocks` has parents before their children. `holders` explains the states that were `asked` about."""

    def __init__(
        self, db: Holdings, notes: Notes, retention: Retention, pace: Pace, asked: Collection[StateId] = ()
    ) -> None:
        self._db, self._pace = db, pace
        self.holders: dict[bytes, list[str]] = {state.raw: [] for state in asked}
        # States that something holds, but that are not in the store.
        self.dangling: set[bytes] = set()
        # States that need their files only for as long as a mount or running work has them.
        self.in_use: set[StateId] = set()
        self.by_key: dict[bytes, Stock] = {}
        self._read_states(notes)
        self.stocks = sorted(self.by_key.values(), key=lambda stock: stock.created_ns)
        for tag, state in pace(db.graph.tags.scan()):
            self._hold(state.raw, Need.WHOLE, f"the tag {tag.decode()}")
        for key, _ in pace(db.graph.pins.scan()):
            self._hold(key, Need.WHOLE, "a pin")
        self._read_branches(retention)
        self._read_holds()
        self._settle_needs()

    def _read_states(self, notes: Notes) -> None:
        db, parents = self._db, []
        for key, record in self._pace(db.graph.states.scan()):
            stock = self.by_key[key] = Stock(
                key,
                record.step_key,
                record.created_ns,
                notes.last_used.get(key) or record.created_ns,
                record.cost_ns,
                record.evicted,
                is_repeatable(db, record),
                fetchable=record.origin == "remote" and db.store.fetch_missing is not None,
            )
            parents.append((stock, record.parent.raw if record.parent else b""))
            if record.origin in ("import", "commit"):
                self._hold(key, Need.WHOLE, f"its {record.origin}")
        for stock, key in self._pace(parents):
            # A parent that came later was deleted and stored again, and might close a cycle.
            if (parent := self.by_key.get(key)) and parent.created_ns < stock.created_ns:
                stock.parent = parent

    def _read_branches(self, retention: Retention) -> None:
        db = self._db
        # For each branch whose history counts, who needs it, and up to which step.
        histories = {branch_id: heir for branch_id, heir in retention.heirs.items() if heir[1] >= 0}
        for branch_id, (heir, _) in histories.items():
            if ancestor := db.branches.find(branch_id):
                self._hold(ancestor.record.base.raw, Need.NAME, _history_of(heir))
        for family in retention.families():
            for record in (each.record for each in family.distinct() if retention.holds_states(each)):
                self._hold(record.head.raw, Need.WHOLE, f"the head of branch {record.id}")
                if record.length > record.forked_at:
                    self._hold(record.base.raw, Need.NAME, _history_of(record.id))
                    histories[record.id] = record.id, record.length
        for _, row in self._pace(db.branches.steps.scan()):
            if (history := histories.get(row.step.branch)) and row.step.index <= history[1]:
                self._hold(row.step.state.raw, Need.NAME, _history_of(history[0]))

    def _read_holds(self) -> None:
        mounts = {each.state: path for path, each in list(self._db.user_mounts.by_path.items())}
        for state in self._db.graph.held():
            if (stock := self.by_key.get(state.raw)) and stock.need is not Need.WHOLE:
                self.in_use.add(state)
            holder = f"the mount {mounts[state]}" if state in mounts else "running work"
            self._hold(state.raw, Need.WHOLE, holder)

    def _settle_needs(self) -> None:
        for stock in self._pace(self.stocks):
            # A step is no way back if the state that it began from is gone for good.
            if stock.parent is None or (stock.parent.evicted and not stock.parent.repeatable):
                stock.repeatable = False
        for stock in self._pace(reversed(self.stocks)):
            if stock.need and stock.evicted:
                self._hold_parent(stock)
        # Rebuilding must start from a state that is held anyway.
        rebuildable: set[Stock] = set()
        for stock in self._pace(self.stocks):
            if stock.repeatable and stock.parent and (stock.parent.need or stock.parent in rebuildable):
                rebuildable.add(stock)
            elif stock.need and not stock.evicted and not stock.fetchable:
                stock.need = Need.WHOLE
        for stock in self._pace(reversed(self.stocks)):
            if stock.need is Need.NAME and stock in rebuildable:
                self._hold_parent(stock)

    def _hold_parent(self, stock: Stock) -> None:
        if stock.parent:
            self._hold(stock.parent.key, Need.NAME, f"state {stock.key[:6].hex()}, which is rebuilt from it")

    def _hold(self, key: bytes, need: Need, holder: str) -> None:
        if stock := self.by_key.get(key):
            stock.need = max(stock.need, need)
        else:
            self.dangling.add(key)
        holders = self.holders.get(key)
        if holders is not None and len(holders) < _MOST_HOLDERS and holder not in holders:
            holders.append(holder)


def _history_of(branch_id: BranchId) -> str:
    return f"the history of branch {branch_id}"
