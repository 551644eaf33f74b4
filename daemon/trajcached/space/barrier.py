"""Callers go on while a collection decides. Whatever they touch meanwhile is spared."""

import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from itertools import islice
from typing import Self, TypeVar

import msgspec

from trajcache.names import BranchId, StateId
from trajcached.space.holdings import Holdings
from trajcached.space.pace import Pace
from trajcached.tables.events import Event
from trajcached.tables.ledger import Change, Writes

T = TypeVar("T")

_ITEMS_PER_CHANGE = 32
_LOCK_SECONDS = 0.001
_CHANGES_PER_FLUSH = 32
_decode_event = msgspec.msgpack.Decoder(Event).decode


class Barrier:
    """Sees every change to the ledger inside `with`, but those of the thread that made it."""

    def __init__(self, db: Holdings, pace: Pace) -> None:
        self._db, self._pace = db, pace
        self._thread = threading.get_ident()
        self._unseen: deque[Writes] = deque()
        self.states: set[bytes] = set()
        self.evidence: set[bytes] = set()
        self.receipts: set[bytes] = set()
        self.actions: set[bytes] = set()
        self.branches: set[BranchId] = set()
        # Only valid inside `change_each`.
        self.held: Container[StateId] = ()

    def __enter__(self) -> Self:
        with self._db.ledger.lock:
            self._db.ledger.observer = self._observe
        self._pace.on_rest = self.catch_up
        return self

    def __exit__(self, *error: object) -> None:
        self._db.ledger.observer = None
        self._pace.on_rest = lambda: None

    def change_each(self, items: Iterable[T], act: Callable[[Change, T], object]) -> None:
        """Act on a few items at a time, with the barrier up to date and nothing able to change or take a hold."""
        db, ahead, changes = self._db, self._pace(items), 0
        some: deque[T] = deque()
        while some or (some := deque(islice(ahead, _ITEMS_PER_CHANGE))):
            self.catch_up()
            with ExitStack() as until_landed, db.ledger.change() as change:
                self.catch_up()
                self.held = until_landed.enter_context(db.graph.holds.frozen())
                deadline = time.monotonic() + _LOCK_SECONDS
                act(change, some.popleft())
                while some and time.monotonic() < deadline:
                    act(change, some.popleft())
                if change.writes:
                    change.afterwards(db.index.doubt)
            changes += 1
            if changes % _CHANGES_PER_FLUSH == 0:
                db.ledger.flush()

    def spare_state(self, key: bytes) -> None:
        """An evicted state needs the steps and states that rebuild it."""
        while key not in self.states:
            self.states.add(key)
            record = self._db.graph.states.get(key)
            if record and record.evicted and record.parent:
                self.evidence.add(record.step_key)
                key = record.parent.raw

    def spare_branch(self, branch_id: BranchId | None) -> None:
        while branch_id and branch_id not in self.branches:
            self.branches.add(branch_id)
            branch = self._db.branches.find(branch_id)
            branch_id = branch.record.parent if branch else None

    def catch_up(self) -> None:
        for _ in range(len(self._unseen)):
            for (table, key), data in self._unseen.popleft().items():
                if data is not None:
                    self._see(table, key, data)

    def _spare_rollout(self, branch_id: BranchId | None) -> None:
        """A throwaway branch holds its states from the moment that it has a record or a fork."""
        self.spare_branch(branch_id)
        if branch_id and (branch := self._db.branches.find(branch_id)) and branch.throwaway:
            self.spare_state(branch.record.base.raw)
            self.spare_state(branch.record.head.raw)

    def _observe(self, writes: Writes) -> None:
        if threading.get_ident() != self._thread:
            self._unseen.append(writes)

    def _see(self, table: str, key: bytes, data: bytes) -> None:
        db = self._db
        match table:
            case "events":
                event = _decode_event(data)
                if state := event.details.get("state"):
                    self.spare_state(StateId(state).raw)
                if event.kind == "recorded":
                    self._spare_rollout(BranchId(event.details["branch"]))
            case db.graph.states.name:
                self.spare_state(key)
            case db.graph.tags.name:
                self.spare_state(db.graph.tags.decode(data).raw)
            case db.branches.cohorts.name:
                self._spare_rollout(db.branches.cohorts.decode(data).first.record.parent)
            case db.branches.steps.name:
                row = db.branches.steps.decode(data)
                self.receipts.add(row.step.execution_id.encode())
                self.actions.add(row.action_digest)
            case db.index.executions.name:
                self.receipts.add(key)
            case db.index.evidence.name:
                evidence = db.index.evidence.decode(data)
                self.evidence.add(key)
                self.actions.add(evidence.action_digest)
                self.receipts.update(variant.execution_id.encode() for variant in evidence.variants)
            case db.derivations.names.name:
                for derivation in db.derivations.names.decode(data).derivations:
                    self.evidence.update(link.key for link in derivation.links)
