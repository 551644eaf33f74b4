"""What steps are applied to: a head that moves, and an entropy seed."""

import os
import threading
from collections.abc import Hashable
from functools import cached_property
from typing import Literal, Self

from msgspec import Struct

from trajcache.actions import Action, Reuse
from trajcache.history import Execution, Owner, Status
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.cache.index import Learned
from trajcached.cache.reuse import Cause, Judgement, NotRecorded
from trajcached.execution.callers import Callers
from trajcached.tables.branches import NOTHING_CARRIED, Carried
from trajcached.tables.events import Event, Events
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Change
from trajfs.mounts import PrivateFiles

Purpose = Literal["branch", "recipe", "shadow", "replay", "rebuild"]
StepKind = Literal["exec", "put", "commit"]

OVERLAP = Judgement("live", "another command or upload of this branch was under way at the same time")


class StepOutcome(Struct, frozen=True):
    """One step, reused or executed. `cause` is `reason` in a word, for counting.

    `private` is the branch's writes into entropy regions, if the step changed them.
    `lost_processes` says that this is the first step since the rollout's processes were lost.
    `carried` is what its sandbox held after the step, if the step changed that. `index` is its number on a branch.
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
    owner: Owner = "agent"
    lost_processes: bool = False
    carried: Carried | None = None
    index: int = 0


class Rollout:
    """Lives in memory only. Inside `with`, its head is held against eviction.

    `key` names its container. `lock` is held while work on that begins or lands.
    """

    def __init__(
        self,
        graph: Graph,
        events: Events,
        head: StateId,
        purpose: Purpose,
        seed: bytes = b"",
        *,
        is_live: bool = False,
    ) -> None:
        self._graph, self._events = graph, events
        self.head = head
        self.purpose = purpose
        self.seed = seed or os.urandom(32)
        self.since_ns = clock.now_ns()
        self.reuse: Reuse | None = None
        self.carried = NOTHING_CARRIED
        self.key: Hashable = object()
        self.lock = threading.RLock()
        # Without a later step, neither processes nor a warm mount are of use.
        self.keeps_processes = self.keeps_container = purpose in ("branch", "recipe", "replay")
        self.keeps_entropy_writes = purpose in ("branch", "replay")
        # Rollouts of one group share a place in the queue for sandboxes.
        self.group = self.seed
        # Whether each step that leaves processes results in a checkpoint.
        self.takes_checkpoints = False
        self._holding, self._is_live = False, is_live
        self._private: PrivateFiles = ()
        self._tried: set[tuple[StateId, bytes]] = set()

    def __enter__(self) -> Self:
        self._graph.hold(self.head)
        self._holding = True
        return self

    def __exit__(self, *error: object) -> None:
        self._holding = False
        self._graph.let_go(self.head)

    @cached_property
    def callers(self) -> Callers:
        return Callers()

    @property
    def is_live(self) -> bool:
        """Whether processes belong to it beside its files, as far as was last seen."""
        return self._is_live

    @property
    def private(self) -> PrivateFiles:
        """May block."""
        return self._private

    @property
    def has_private(self) -> bool:
        return bool(self.private)

    def has_tried(self, action_digest: bytes) -> bool:
        return (self.head, action_digest) in self._tried

    def note_tried(self, action_digest: bytes) -> None:
        self._tried.add((self.head, action_digest))

    def advance(self, change: Change, outcome: StepOutcome) -> StepOutcome:
        """Take a step, and give it as the caller should hear of it. The head moves only if the change lands."""
        self.note_tried(outcome.action_digest)
        self._announce(change, outcome, "")
        return outcome

    def keep_private(self, files: PrivateFiles) -> None:
        """Make new writes into entropy regions last as long as the rollout does. Blocks."""

    def note_no_processes(self, change: Change, lost: str) -> None:
        """`lost` is the cause, unless they ended by themselves."""
        self._is_live = False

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
        self._is_live = outcome.live
        if outcome.carried and self.keeps_entropy_writes:
            self.carried = outcome.carried
        if outcome.private is not None and self.keeps_entropy_writes:
            self._private = outcome.private
