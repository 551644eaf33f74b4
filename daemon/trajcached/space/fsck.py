"""Checks every object, state and record, and on request makes the damaged ones misses."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trajcache.errors import Damaged
from trajcache.names import StateId
from trajcached.cache.reuse import Variant
from trajcached.space.holdings import Holdings
from trajcached.space.pace import Pace
from trajcached.space.receipts import output_refs
from trajcached.space.removal import pass_on_content_name
from trajcached.space.soundness import Soundness
from trajcached.space.survey import repeatability
from trajcached.tables.branches import Branch
from trajcached.tables.graph import StateRecord
from trajcached.tables.ledger import Change, Table
from trajfs import reach
from trajfs.store import is_sound, shown_key

V = TypeVar("V")
Fix = Callable[[Change], object]

_STATES_PER_REPORT = 1000


class Problem(Struct, frozen=True):
    kind: Literal["object", "state", "output", "record"]
    id: str
    cause: str
    repaired: bool


class Fsck:
    """`report` is called with each problem, and with None now and then as the counts go up."""

    def __init__(self, db: Holdings, report: Callable[[Problem | None], None], *, repair: bool) -> None:
        self._db, self._report, self._repair = db, report, repair
        self._corrupt: set[bytes] = set()
        self._has_fixed = False
        self.objects = self.size = self.states = 0

    def rehash(self, pace: Pace) -> None:
        """The long part. Collections may run beside it."""
        store = self._db.store
        for page in store.key_pages():
            for key in pace(page):
                if (data := store.peek(key)) is not None:
                    self.objects, self.size = self.objects + 1, self.size + len(data)
                    if not is_sound(key, data):
                        self._corrupt.add(key)
            self._report(None)

    def check(self, pace: Pace) -> None:
        """Nothing else may delete meanwhile."""
        db, store = self._db, self._db.store
        corrupt = {key for key in self._corrupt if store.has_all([key]) and store.peek_sound(key) is None}
        contents = Soundness(store, corrupt, pace, contents=True)
        if self._repair and corrupt:
            # Storing an object never overwrites, so only an absent one can heal.
            store.delete(corrupt)
        for key in sorted(corrupt):
            self._report(Problem("object", shown_key(key), "it does not match its digest", self._repair))
        self._check_states(Soundness(store, corrupt, pace, contents=False), contents, pace)
        self._check_outputs(contents, pace)
        self._check_records(pace)
        if self._has_fixed:
            db.mounter.anchors.evict(db.mounter.anchors.disk_bytes())
            with db.ledger.change() as change:
                db.events.emit(change, "repaired")
            db.ledger.flush()

    def _check_states(self, outlines: Soundness, contents: Soundness, pace: Pace) -> None:
        graph, losses = self._db.graph, self._db.notes.losses
        for key, record in self._rows(graph.states, pace):
            self.states += 1
            if self.states % _STATES_PER_REPORT == 0:
                self._report(None)
            state, state_id = record.state, StateId.from_raw(key)
            fault = "" if state.id == state_id else "its record does not match its id"
            if fault := fault or outlines.fault(reach.of_state(state, contents=False)):
                # Without its directories, a state can be neither rebuilt nor adopted.
                self._found(
                    "state", state_id, fault, _deleting(graph.states, key), _putting(losses, key, fault)
                )
            elif not record.evicted:
                if fault := contents.fault(reach.of_state(state)):
                    self._found(
                        "state", state_id, fault, self._evicting(key, record), _putting(losses, key, fault)
                    )
            elif key in losses:
                if fault := contents.fault(reach.of_state(state)):
                    self._report(Problem("state", state_id, fault, repaired=True))
                elif self._repair:
                    self._fix(partial(graph.add, state=state, origin="step"))

    def _evicting(self, key: bytes, record: StateRecord) -> Fix:
        graph, step_key = self._db.graph, record.step_key if repeatability(self._db, record) else b""
        return lambda change: graph.evict(change, replace(graph.states[key], step_key=step_key))

    def _check_outputs(self, contents: Soundness, pace: Pace) -> None:
        losses = self._db.notes.losses
        for key, execution in self._rows(self._db.index.executions, pace):
            if fault := contents.fault(output_refs(execution)):
                self._lost("output", execution.id, key, fault)
            elif key in losses and self._repair:
                self._fix(_deleting(losses, key))

    def _check_records(self, pace: Pace) -> None:
        db, losses = self._db, self._db.notes.losses
        graph, index = db.graph, db.index

        def is_servable(variant: Variant) -> bool:
            receipt = variant.execution_id.encode()
            return receipt in index.executions and receipt not in losses

        for key, evidence in self._rows(index.evidence, pace):
            if not all(map(is_servable, evidence.variants)):

                def fix(change: Change, key: bytes = key) -> None:
                    now = index.evidence[key]
                    change.put(
                        index.evidence, key, replace(now, variants=tuple(filter(is_servable, now.variants)))
                    )

                self._bad_row(index.evidence, key, "a receipt or its output is lost", fix)
            if evidence.action_digest not in index.actions:
                self._bad_row(index.evidence, key, "its action is missing", _deleting(index.evidence, key))
        for key, action in self._rows(index.actions, pace):
            if action.digest() != key:
                self._bad_row(index.actions, key, "it does not match its digest")
        for key, state in self._rows(graph.first_by_content, pace):
            if state.raw not in graph.states:
                passing_on = partial(pass_on_content_name, graph, key, state)
                self._bad_row(graph.first_by_content, key, "its state is gone", passing_on)
        for table in (graph.tags, graph.pins):
            for key, state in self._rows(table, pace):
                self._check_held(state, f"the tag {key.decode()}" if table is graph.tags else "a pin")
        for _, branch in self._rows(db.branches.changed, pace):
            if branch.record.released_ns is None and branch.record.expires_ns is None:
                self._check_held(branch.record.head, f"branch {branch.record.id}")
            if not branch.forgotten:
                self._check_private(branch)
        for key, row in self._rows(db.branches.steps, pace):
            if (
                row.step.execution_id.encode() not in index.executions
                or row.action_digest not in index.actions
            ):
                cause = f"its receipt or action is missing; remove branch {row.step.branch}"
                self._bad_row(db.branches.steps, key, cause)
        others: list[Table[Any]] = [db.derivations.names, db.branches.cohorts, db.adoption.candidates]
        for other in others:
            for _ in self._rows(other, pace):
                pass

    def _check_private(self, branch: Branch) -> None:
        branches, branch_id = self._db.branches, branch.record.id

        def fix(change: Change) -> None:
            branches.save(change, replace(branches.get(branch_id), has_private=False))

        try:
            self._db.rollouts.private_folder.read(branch)
        except Damaged:
            cause = f"what branch {branch_id} wrote into entropy regions is lost"
            self._bad_row(branches.changed, branch_id.raw, cause, fix)

    def _check_held(self, state: StateId, holder: str) -> None:
        if state.raw not in self._db.graph.states:
            self._lost("state", state, state.raw, f"{holder} stands for it, but it is not in the store")

    def _rows(self, table: Table[V], pace: Pace) -> Iterator[tuple[bytes, V]]:
        """The rows that can be read. The others are problems."""
        for key, data in pace(self._db.ledger.scan(table.name, b"", b"")):
            try:
                row = table.decode(data)
            except (msgspec.DecodeError, UnicodeError, TypeError) as error:
                self._bad_row(table, key, f"it cannot be read: {error}", _deleting(table, key))
            else:
                yield key, row

    def _bad_row(self, table: Table[Any], key: bytes, cause: str, *fixes: Fix) -> None:
        self._found("record", f"{table.name} {key.hex()}", cause, *fixes)

    def _lost(self, kind: Any, name: str, key: bytes, cause: str) -> None:
        """Damage whose only repair is to note it."""
        if key in self._db.notes.losses:
            self._report(Problem(kind, name, cause, repaired=True))
        else:
            self._found(kind, name, cause, _putting(self._db.notes.losses, key, cause))

    def _found(self, kind: Any, name: str, cause: str, *fixes: Fix) -> None:
        if repaired := self._repair and bool(fixes):
            self._fix(*fixes)
        self._report(Problem(kind, name, cause, repaired))

    def _fix(self, *fixes: Fix) -> None:
        self._has_fixed = True
        with self._db.ledger.change() as change:
            for fix in fixes:
                fix(change)
            change.afterwards(self._db.index.doubt)


def _putting(table: Table[V], key: bytes, row: V) -> Fix:
    return lambda change: change.put(table, key, row)


def _deleting(table: Table[Any], key: bytes) -> Fix:
    return lambda change: change.delete(table, key)
