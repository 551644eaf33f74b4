"""The state graph: every stored state, where it came from, and the tags, pins and holds that keep it."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from trajcache.errors import Damaged, InvalidInput, NotFound
from trajcache.history import Execution
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.base.holds import Holds
from trajcached.tables.ledger import Change, Ledger, Table
from trajcached.tables.referrers import Referrer, Referrers
from trajfs.state import State

Origin = Literal["import", "commit", "step", "remote"]

_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/+-]{0,199}")
_LONGEST_ANCESTRY = 100_000
NAME_LIKE = re.compile(r"([pb]-)?[0-9a-f]{4,}|[0-9a-f]{64}\.[0-9a-f]*")


class StateRecord(Struct, frozen=True, array_like=True):
    """`step_key` is the step that first made the state, and `cost_ns` how long that took.

    An `evicted` state keeps its record and its trees, but not all of its file contents.
    `saw_secrets` says that a step which led to it had secrets, and so may have written them into its files.
    """

    state: State
    origin: Origin
    created_ns: int
    parent: StateId | None = None
    step_key: bytes = b""
    cost_ns: int = 0
    evicted: bool = False
    saw_secrets: bool = False


def check_tag(tag: str) -> None:
    if not _TAG.fullmatch(tag):
        raise InvalidInput(
            f"{tag[:80]!r} cannot be a tag: use up to 200 letters, digits and _.:/+-, "
            "starting with a letter or digit"
        )
    if tag.lower().endswith(".json"):
        raise InvalidInput(f"{tag!r} cannot be a tag: it would be taken for a recipe's file")
    if NAME_LIKE.fullmatch(tag):
        raise InvalidInput(f"{tag!r} cannot be a tag: it looks like the start of a state id or another name")


class Graph:
    def __init__(self, ledger: Ledger) -> None:
        self.states: Table[StateRecord] = ledger.table("states", StateRecord, raw_names=True).remembering()
        self.first_by_content: Table[StateId] = ledger.table("contents", StateId, raw_names=True)
        self.tags: Table[StateId] = ledger.table("tags", StateId)
        self.pins: Table[StateId] = ledger.table("pins", StateId)
        self.referrers = Referrers(ledger)
        # A held state is kept from eviction. Check that it is present after `hold`, not before.
        self.holds: Holds[StateId] = Holds()
        self.hold, self.let_go, self.holding = self.holds.hold, self.holds.let_go, self.holds.holding
        self.held = self.holds.held
        # The receipts whose output is being streamed.
        self.reading: Holds[Execution] = Holds()

    def record(self, state_id: StateId) -> StateRecord:
        record = self.states.get(state_id.raw)
        if record is None:
            raise NotFound(f"state {state_id[:12]} is no longer in the store")
        return record

    def state(self, state_id: StateId) -> State:
        return self.record(state_id).state

    def is_present(self, state_id: StateId) -> bool:
        """Whether the state can be mounted without rebuilding it."""
        record = self.states.get(state_id.raw)
        return record is not None and not record.evicted

    def is_checkpoint(self, state_id: StateId) -> bool:
        record = self.states.get(state_id.raw)
        return record is not None and record.state.is_checkpoint

    def files_of(self, change: Change, state_id: StateId) -> StateId:
        """The state without its processes, which is named if it has not been."""
        record = self.record(state_id)
        files = record.state.without_checkpoint
        if files is not record.state and not self.is_present(files.id):
            if record.evicted:
                raise Damaged(f"the checkpoint {state_id[:12]} has been evicted")
            self.add(change, files, record.origin, record.parent, saw_secrets=record.saw_secrets)
        return files.id

    def saw_secrets(self, state_id: StateId) -> bool:
        record = self.states.get(state_id.raw)
        return record is not None and record.saw_secrets

    def step_keys(self, state_id: StateId) -> list[bytes]:
        """The recorded steps that first led to a state, oldest first."""
        keys: list[bytes] = []
        record = self.states.get(state_id.raw)
        while record and record.parent and len(keys) < _LONGEST_ANCESTRY:
            keys.append(record.step_key)
            record = self.states.get(record.parent.raw)
        return [key for key in reversed(keys) if key]

    def add(
        self,
        change: Change,
        state: State,
        origin: Origin,
        parent: StateId | None = None,
        step_key: bytes = b"",
        cost_ns: int = 0,
        saw_secrets: bool = False,
    ) -> None:
        """Name a state whose objects are all durable. Adding a known one again brings it back from eviction."""
        key = state.id.raw
        known = self.states.get(key)
        if known is None:
            saw_secrets = saw_secrets or (parent is not None and self.saw_secrets(parent))
            record = StateRecord(state, origin, clock.now_ns(), parent, step_key, cost_ns, False, saw_secrets)
            change.put(self.states, key, record)
        elif known.evicted or (origin in ("import", "commit") and known.origin != origin):
            kept_origin = known.origin if origin in ("step", "remote") else origin
            change.put(self.states, key, replace(known, evicted=False, origin=kept_origin))
        content = state.id.content.raw
        if content not in self.first_by_content:
            change.put(self.first_by_content, content, state.id)

    def evict(self, change: Change, record: StateRecord) -> None:
        """Mark a state as lacking its file contents."""
        key = record.state.id.raw
        change.put(self.states, key, replace(record, evicted=True))
        if record.parent:
            self.referrers.add(change, record.parent, Referrer.EVICTED_CHILD, key)

    def tag(self, change: Change, tag: str, state_id: StateId) -> None:
        check_tag(tag)
        change.put(self.tags, tag.encode(), state_id)
        self.referrers.add(change, state_id, Referrer.TAG, tag.encode())
