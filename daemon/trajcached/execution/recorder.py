"""From a mount that has been written to, to a durable state, a receipt and what the index learns."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from trajcache.actions import Action
from trajcache.errors import Damaged, LimitExceeded
from trajcache.hashing import Domain
from trajcache.history import Execution, Output
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.cache import comparison, reuse
from trajcached.cache.adoption import Window
from trajcached.cache.calls import Call
from trajcached.cache.database import Database
from trajcached.cache.index import Learned
from trajcached.cache.outputs import Transcript
from trajcached.cache.remote import Remote
from trajcached.cache.reuse import Judgement, NotRecorded
from trajcached.execution.rollout import Rollout, StepKind, StepOutcome
from trajcached.host.fingerprint import Fingerprints
from trajcached.sandbox import Finish
from trajcached.tables.graph import Origin
from trajfs.mounts import Mount, Snapshot
from trajfs.mounts.kernel import file_clock_ns
from trajfs.state import State
from trajfs.store import Batch

_SEED_MARK = Domain("seed mark")
CLEAN_FINISH = Finish(0, "exited", networked=False, processes_left=False)


class Start(Struct, frozen=True):
    """When work on a mount began. `file_clock_ns` is by the coarser clock that the kernel stamps files with."""

    time_ns: int
    file_clock_ns: int

    @classmethod
    def now(cls) -> "Start":
        return cls(clock.now_ns(), file_clock_ns())


class Work(Struct, frozen=True):
    """What happened on a mount since `start`. `miss` is why it was done and not reused.

    `was_live` says that processes from earlier steps were running. `keeps_mount` that the mount will be used again.
    """

    kind: StepKind
    action: Action
    miss: Judgement
    parent: State
    start: Start
    finish: Finish = CLEAN_FINISH
    call: Call | None = None
    fingerprint: bytes = b""
    transcript: Transcript | None = None
    duration_ns: int = 0
    was_live: bool = False
    keeps_mount: bool = False
    tag: str = ""

    @property
    def began_from_parent_alone(self) -> bool:
        """With no earlier step's processes or unstored files, and so says something about `parent`."""
        return self.miss not in (reuse.LIVE, reuse.PRIVATE, reuse.MIXED)

    def may_converge_on(self, own: State) -> bool:
        is_live = self.was_live or self.finish.processes_left
        return own.id != self.parent.id and self.kind != "commit" and not is_live


class Recorder:
    def __init__(self, db: Database, fingerprints: Fingerprints, remote: Remote) -> None:
        self._store, self._ledger, self._graph, self._index = db.store, db.ledger, db.graph, db.index
        self._quarantine, self._adoption = db.quarantine, db.adoption
        self._fingerprints, self._remote = fingerprints, remote

    def record(self, rollout: Rollout, mount: Mount, work: Work) -> tuple[StepOutcome | None, State]:
        """Store the work and advance the rollout, durably. Blocks. Also gives the state that the mount holds.

        A plain commit that changed nothing is no step, and has no outcome.
        """
        window, outcome = (work.start.file_clock_ns, time.time_ns()), None
        with self._store.batch() as batch:
            snapshot = _sound_snapshot(mount, batch, rollout, work, window)
            own = snapshot.state
            if work.kind != "commit" or own.id != work.parent.id or snapshot.private != rollout.private:
                with self._converging(batch, work, own, window) as state:
                    execution = _receipt(batch, rollout, work, state, mount.arrangement)
                    batch.commit()
                    outcome = self._land(rollout, work, snapshot, state, execution, window)
        if outcome:
            self._ledger.flush()
        if work.keeps_mount:
            mount.settle(own)
        return outcome, own

    def store_aside(self, mount: Mount, parent: StateId) -> StateId:
        """Store what a mount in use holds, leaving it and its rollout as they are. Blocks."""
        with self._store.batch() as batch:
            state = mount.snapshot(batch, None, keeps_private=False).state
            batch.commit()
            with self._ledger.change() as change:
                # A process that is still running may hold secrets.
                self._graph.add(change, state, "step", parent, saw_secrets=True)
        return state.id

    @contextmanager
    def _converging(self, batch: Batch, work: Work, own: State, window: Window) -> Iterator[State]:
        """The state that the step results in: a sibling's, held, or else its own."""
        if not work.may_converge_on(own):
            yield own
            return
        with self._adoption.considering(batch, work.parent, own, window) as adopted:
            if adopted and not work.keeps_mount:
                record = self._graph.record(adopted.id)
                # A fetched state may still lack the chunks that this step has just made.
                if not record.evicted and record.origin != "remote":
                    batch.discard()
            yield adopted or own

    def _land(
        self,
        rollout: Rollout,
        work: Work,
        snapshot: Snapshot,
        state: State,
        execution: Execution,
        window: Window,
    ) -> StepOutcome:
        """Enter the stored work in the graph, the index and the rollout's history, as one change."""
        own, parent, secret = snapshot.state, work.parent, _has_secrets(rollout, work)
        key = work.call.key(parent.id, work.fingerprint) if work.call else b""
        not_recorded = self._why_not_recorded(work, execution, snapshot)
        run = None if not_recorded else self._variant(work, execution, snapshot)
        reports = self._index.compare(key, work.call, execution, state, run) if work.call and run else {}
        breach = self._breach_of_claim_not_to_mutate(work, state)
        origin: Origin = "commit" if work.kind == "commit" and not work.was_live else "step"
        with self._ledger.change() as change:
            if state is own and work.may_converge_on(own):
                self._adoption.offer(change, parent, own, window)
            if state is not own and work.keeps_mount:
                self._graph.add(change, own, "step", parent.id, saw_secrets=secret)
            self._graph.add(
                change, state, origin, parent.id, key if run else b"", execution.duration_ns, secret
            )
            self._index.keep_receipt(change, execution)
            self._index.note_secrets(change, work.action)
            learned = None
            if call := work.call:
                if breach:
                    self._quarantine.add(change, call.action.tool, breach)
                if run:
                    in_recipe = not rollout.keeps_entropy_writes
                    learned = self._index.learn(change, key, call, execution, run, reports, in_recipe)
                    if learned.changed_evidence:
                        change.afterwards(lambda: self._remote.learned(key))
                elif not_recorded and work.began_from_parent_alone:
                    self._index.note_not_recorded(change, key, call, execution, not_recorded)
            outcome = StepOutcome(
                work.kind,
                work.action,
                work.call.digest if work.call else work.action.digest(),
                execution,
                "executed",
                work.miss.cause,
                _reason(work.miss, not_recorded, learned),
                live=work.finish.processes_left and rollout.container is not None,
                private=snapshot.private,
                not_recorded=not_recorded,
                learned=learned,
            )
            rollout.advance(change, outcome)
            if work.tag:
                # A settled mount gets no `recovered/` tag, so a crash must not leave its commit nameless.
                self._graph.tag(change, work.tag, state.id)
        return outcome

    def _why_not_recorded(self, work: Work, execution: Execution, snapshot: Snapshot) -> NotRecorded | None:
        if work.call is None:
            return None
        return reuse.why_not_recorded(
            execution,
            read_entropy=snapshot.read_entropy,
            disk_may_have_filled=snapshot.disk_may_have_filled,
            left_processes=work.finish.processes_left,
            host_changed=self._fingerprints.current(work.parent.config.kind) != work.fingerprint,
        )

    def _variant(self, work: Work, execution: Execution, snapshot: Snapshot) -> reuse.Variant | None:
        if work.call is None or not work.began_from_parent_alone:
            return None
        digest = comparison.outcome_digest(self._store, execution, work.call.invocation)
        return reuse.variant_of(execution, digest, bool(snapshot.private))

    def _breach_of_claim_not_to_mutate(self, work: Work, state: State) -> tuple[str, ...]:
        call = work.call
        if not call or call.invocation.mutates is not False or state.id == work.parent.id or work.was_live:
            return ()
        paths = comparison.differing_paths(self._store, work.parent, state)
        claim = f"it is declared not to mutate, but {comparison.summary(call.action)} changed the state"
        return (claim, *(f"{path} changed" for path in paths))


def _sound_snapshot(mount: Mount, batch: Batch, rollout: Rollout, work: Work, window: Window) -> Snapshot:
    """Raises if the filesystem failed under a step. A plain commit saves whatever is there."""
    span = None if work.was_live or work.kind == "commit" else window
    snapshot = mount.snapshot(
        batch, span, quiet=not work.keeps_mount, keeps_private=rollout.keeps_entropy_writes
    )
    if snapshot.fault is None or work.kind == "commit":
        return snapshot
    message = f"the step was discarded, because its filesystem failed: {snapshot.fault.reason}"
    if work.call and work.call.runtime:
        message += "; a commit without a step keeps the files"
    elif work.was_live:
        # A live branch goes on with this mount, and the fault is not its next step's.
        mount.settle(mount.settled)
    raise (LimitExceeded if snapshot.fault.out_of_space else Damaged)(message)


def _receipt(batch: Batch, rollout: Rollout, work: Work, state: State, arrangement: str) -> Execution:
    """Puts the output into the batch."""
    stdout, stderr = work.transcript.store(batch) if work.transcript else (Output(), Output())
    return Execution(
        os.urandom(16).hex(),
        work.parent.id,
        state.id,
        work.finish.exit_code,
        stdout,
        stderr,
        work.start.time_ns,
        work.duration_ns or clock.now_ns() - work.start.time_ns,
        work.finish.ending,
        work.finish.networked,
        _SEED_MARK.of_bytes(rollout.seed)[:8],
        arrangement,
        work.fingerprint,
        runtime=work.call.runtime if work.call else "",
    )


def _has_secrets(rollout: Rollout, work: Work) -> bool:
    return bool(work.action.secrets or (rollout.container and rollout.container.secrets))


def _reason(miss: Judgement, not_recorded: NotRecorded | None, learned: Learned | None) -> str:
    if miss.cause in reuse.OBSTACLES:
        return miss.reason
    if not_recorded:
        return f"not recorded for reuse: {not_recorded.reason}"
    if learned is None:
        return miss.reason
    if learned.outlook.variant is None:
        return learned.outlook.reason
    why = "this run agreed with an earlier one" if miss.cause == "unconfirmed" else miss.reason
    return f"{why}; it is reused from now on"
