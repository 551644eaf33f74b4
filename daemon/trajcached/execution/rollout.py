"""What steps are applied to: a head that moves, an entropy seed, and perhaps a sandbox that is still running."""

import os
from collections.abc import Callable
from typing import Literal, Self

from msgspec import Struct

from trajcache.actions import Action
from trajcache.history import Execution, Status
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.base.waiting import Stop
from trajcached.cache.index import Learned
from trajcached.cache.reuse import Cause, NotRecorded
from trajcached.execution.container import Container
from trajcached.tables.events import Event, Events
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Change
from trajfs.mounts import PrivateFiles

Purpose = Literal["branch", "recipe", "shadow", "replay", "rebuild"]
StepKind = Literal["exec", "put", "commit"]


class StepOutcome(Struct, frozen=True):
    """One step, reused or executed. `cause` is `reason` in a word, for counting.

    `private` is the branch's writes into entropy regions, if the step may have changed them.
    """

    kind: StepKind
    action: Action
    action_digest: bytes
    execution: Execution
    status: Status
    cause: Cause
    reason: str
    live: bool = False
    private: PrivateFiles | None = None
    not_recorded: NotRecorded | None = None
    learned: Learned | None = None


class Rollout:
    """Lives in memory only. Inside `with`, its head is held against eviction."""

    def __init__(
        self, graph: Graph, events: Events, head: StateId, purpose: Purpose, seed: bytes = b""
    ) -> None:
        self._graph, self._events = graph, events
        self.head = head
        self.purpose = purpose
        self.seed = seed or os.urandom(32)
        self.since_ns = clock.now_ns()
        self.private: PrivateFiles = ()
        self.container: Container | None = None
        # Set while a command runs.
        self.interruption: Stop | None = None
        # Asked when a command's turn has come. Raises to refuse it.
        self.admit: Callable[[], None] = lambda: None
        self.keeps_processes = purpose in ("branch", "recipe", "replay")
        self.keeps_entropy_writes = purpose in ("branch", "replay")
        # Rollouts of one group share a place in the queue for sandboxes.
        self.group = self.seed
        self._holding = False
        self._tried: set[tuple[StateId, bytes]] = set()

    def __enter__(self) -> Self:
        self._graph.hold(self.head)
        self._holding = True
        return self

    def __exit__(self, *error: object) -> None:
        self._holding = False
        self._graph.let_go(self.head)

    @property
    def is_live(self) -> bool:
        return self.container is not None

    @property
    def has_private(self) -> bool:
        return bool(self.private)

    def has_tried(self, action_digest: bytes) -> bool:
        return (self.head, action_digest) in self._tried

    def note_tried(self, action_digest: bytes) -> None:
        self._tried.add((self.head, action_digest))

    def advance(self, change: Change, outcome: StepOutcome) -> None:
        """Take a step. The head moves only if the change lands."""
        self.note_tried(outcome.action_digest)
        self._announce(change, outcome, "")

    def move(self, head: StateId) -> None:
        if self._holding:
            self._graph.hold(head)
            self._graph.let_go(self.head)
        self.head = head

    def _announce(self, change: Change, outcome: StepOutcome, branch: str) -> Event:
        execution = outcome.execution
        kind: str = {"exec": outcome.status, "put": "put", "commit": "committed"}[outcome.kind]
        change.afterwards(lambda: self._arrive(outcome))
        return self._events.emit(
            change,
            kind if self.purpose in ("branch", "recipe") else self.purpose,
            branch=branch,
            tool=outcome.action.tool,
            state=execution.state,
            execution=execution.id,
            exit_code=str(execution.exit_code),
            duration_ns=str(execution.duration_ns),
            cause=outcome.cause,
            status=outcome.status,
        )

    def _arrive(self, outcome: StepOutcome) -> None:
        self.move(outcome.execution.state)
        if outcome.private is not None and self.keeps_entropy_writes:
            self.private = outcome.private
