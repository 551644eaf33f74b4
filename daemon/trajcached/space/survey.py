"""Every state, how much of it must stay, and whether its step could make it again."""

from enum import Enum, IntEnum

from msgspec import Struct

from trajcache.edits import COPY_TOOL
from trajcache.errors import TrajCacheError
from trajcache.names import StateId
from trajcached.space.holdings import Holdings
from trajcached.space.pace import Pace
from trajcached.space.retention import Retention
from trajcached.tables.graph import StateRecord


class Need(IntEnum):
    NONE = 0
    # It must stay usable, but may be rebuilt for that.
    NAME = 1
    WHOLE = 2


class Repeatability(IntEnum):
    """How sure it is that a state's step would give its content again."""

    NONE = 0
    # Runs have agreed, which is enough for a cached result. The next run may still differ.
    OBSERVED = 1
    DECLARED = 2


class Fate(Enum):
    KEEP = "keep"
    EVICT = "evict"
    DELETE = "delete"


class StateNode(Struct, eq=False):
    """What a collection knows of one state. A `fetchable` one's chunks can be had from a remote."""

    key: bytes
    step_key: bytes
    created_ns: int
    used_ns: int
    cost_ns: int
    evicted: bool
    repeatable: Repeatability
    fetchable: bool
    parent: "StateNode | None" = None
    need: Need = Need.NONE
    fate: Fate = Fate.KEEP


def repeatability(db: Holdings, record: StateRecord) -> Repeatability:
    """Judged for here and now."""
    evidence = db.index.known(record.step_key) if record.step_key else None
    if record.origin != "step" or record.parent is None or evidence is None:
        return Repeatability.NONE
    action = db.index.actions.get(evidence.action_digest)
    if action is None or action.secrets or action.network or evidence.runtime:
        return Repeatability.NONE
    # The state that a copy was made from is not kept for its sake.
    if action.tool == COPY_TOOL:
        return Repeatability.NONE
    contents = {variant.state.content for variant in evidence.variants}
    if evidence.divergence or contents != {record.state.id.content}:
        return Repeatability.NONE
    try:
        call = db.calls.prepare(action, "confirmed")
        if db.engine.key(record.parent, call) != record.step_key:
            return Repeatability.NONE
    except TrajCacheError:
        return Repeatability.NONE
    if call.policy == "deterministic":
        return Repeatability.DECLARED
    is_confirmed = call.policy == "confirmed" and evidence.variants[-1].confirmed_day is not None
    return Repeatability.OBSERVED if is_confirmed else Repeatability.NONE


class Survey:
    """`nodes` has parents before their children. `holders.py` answers the same for one state."""

    def __init__(self, db: Holdings, retention: Retention, pace: Pace) -> None:
        self._db, self._pace = db, pace
        # States that something holds, but that are not in the store.
        self.dangling: set[bytes] = set()
        # States that need their files only for as long as a mount or running work has them.
        self.in_use: set[StateId] = set()
        self.by_key: dict[bytes, StateNode] = {}
        self._read_states()
        self.nodes = sorted(self.by_key.values(), key=lambda node: node.created_ns)
        for table in (db.graph.tags, db.graph.pins):
            for _, state in pace(table.scan()):
                self._hold(state.raw, Need.WHOLE)
        for hold in retention.holds():
            self._hold(hold.state.raw, Need.WHOLE if hold.is_head else Need.NAME)
        for state in db.graph.held():
            if (node := self.by_key.get(state.raw)) and node.need is not Need.WHOLE:
                self.in_use.add(state)
            self._hold(state.raw, Need.WHOLE)
        self._settle_needs()

    def _read_states(self) -> None:
        db, parents = self._db, []
        for key, record in self._pace(db.graph.states.scan()):
            node = self.by_key[key] = StateNode(
                key,
                record.step_key,
                record.created_ns,
                db.notes.last_used.get(key) or record.created_ns,
                record.cost_ns,
                record.evicted,
                repeatability(db, record),
                fetchable=record.origin == "remote" and db.store.fetch_missing is not None,
            )
            parents.append((node, record.parent.raw if record.parent else b""))
            if record.origin in ("import", "commit"):
                self._hold(key, Need.WHOLE)
        for node, key in self._pace(parents):
            # A parent that came later was deleted and stored again, and might close a cycle.
            if (parent := self.by_key.get(key)) and parent.created_ns < node.created_ns:
                node.parent = parent

    def _settle_needs(self) -> None:
        for node in self._pace(self.nodes):
            if node.parent is None:
                node.repeatable = Repeatability.NONE
            elif node.parent.evicted:
                # A step is no surer a way back than the way back to the state that it began from.
                node.repeatable = min(node.repeatable, node.parent.repeatable)
        for node in self._pace(reversed(self.nodes)):
            if node.need and node.evicted:
                self._hold_parent(node)
        # What is held loses its files only if declared steps lead to it from a state that is held anyway.
        rebuildable: set[StateNode] = set()
        for node in self._pace(self.nodes):
            has_source = node.parent and (node.parent.need or node.parent in rebuildable)
            if node.repeatable is Repeatability.DECLARED and has_source:
                rebuildable.add(node)
            elif node.need and not node.evicted and not node.fetchable:
                node.need = Need.WHOLE
        for node in self._pace(reversed(self.nodes)):
            if node.need is Need.NAME and node in rebuildable:
                self._hold_parent(node)

    def _hold_parent(self, node: StateNode) -> None:
        if node.parent:
            self._hold(node.parent.key, Need.NAME)

    def _hold(self, key: bytes, need: Need) -> None:
        if node := self.by_key.get(key):
            node.need = max(node.need, need)
        else:
            self.dangling.add(key)
