"""From a mount that has been written to, to a durable state, a receipt and what the index learns."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from msgspec import Struct

from trajcache.errors import Damaged, LimitExceeded
from trajcache.hashing import Domain
from trajcache.history import Execution, Output, with_note
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.cache import comparison, reuse
from trajcached.cache.adoption import Window
from trajcached.cache.assessment import Assessment
from trajcached.cache.database import Database
from trajcached.cache.index import Learned
from trajcached.cache.remote import Remote
from trajcached.cache.reuse import Doubt, Judgement, NotRecorded
from trajcached.execution.rollout import Rollout, StepOutcome
from trajcached.execution.work import Capture, Ran, Saved, Setting, Work
from trajcached.host.fingerprint import Fingerprints
from trajcached.sandbox import Finish
from trajcached.tables.branches import NOTHING_CARRIED, Carried
from trajcached.tables.graph import Origin
from trajcached.tables.ledger import Change
from trajfs.state import State
from trajfs.store import Batch

# Puts a mount's files into a batch. It is given the step's run time, and whether private files are kept.
TakeSnapshot = Callable[[Batch, Window | None, bool], Capture]

_SEED_MARK = Domain("seed mark")
_LEFT_VOLATILE_FILES = NotRecorded(
    "it left files in /dev/shm or /dev, or edits in /etc, which are private to its branch", lasting=True
)
_CLEAN_FINISH = Finish(0, "exited", networked=False, processes_left=False)
_DROPPED = (
    "it wrote more than the store has room for, or reached the daemon's limit of bytes written; "
    "it was stopped, and its writes were dropped"
)


class Recorder:
    """Every method blocks."""

    def __init__(self, db: Database, fingerprints: Fingerprints, remote: Remote) -> None:
        self._store, self._ledger, self._graph, self._index = db.store, db.ledger, db.graph, db.index
        self._quarantine, self._adoption = db.quarantine, db.adoption
        self._fingerprints, self._remote = fingerprints, remote

    def record(
        self, rollout: Rollout, take_snapshot: TakeSnapshot, setting: Setting, work: Work
    ) -> tuple[StepOutcome | None, Capture, State]:
        """Store the work and advance the rollout, durably. Also gives what the mount held, and the new head."""
        window = setting.start.file_clock_ns, time.time_ns()
        with self._store.batch() as batch:
            span = None if setting.was_live or isinstance(work, Saved) else window
            snapshot = take_snapshot(batch, span, rollout.keeps_entropy_writes)
            own, has_new_private = snapshot.state, snapshot.private != setting.private
            if not isinstance(work, Saved):
                _check_sound(snapshot, setting)
            elif own.id == setting.parent.id and not (
                has_new_private or _has_new_volatile(rollout, snapshot)
            ):
                return None, snapshot, own
            flaws = self._flaws(setting, work, snapshot) if isinstance(work, Ran) else _Flaws()
            adopts = _may_converge(setting, work, own) and _could_be_reused(rollout, work, flaws)
            with self._converging(batch, setting, own, window) if adopts else nullcontext(own) as state:
                execution = _receipt(batch, setting, work, state, snapshot.carried or NOTHING_CARRIED)
                batch.commit()
                if has_new_private:
                    rollout.keep_private(snapshot.private)
                outcome = self._land(rollout, setting, work, flaws, snapshot, state, execution, window)
        self._ledger.sync()
        return outcome, snapshot, state

    def store_aside(self, take_snapshot: TakeSnapshot, parent: StateId, saw_secrets: bool) -> StateId:
        """Store what a mount in use holds, leaving it and its rollout as they are."""
        with self._store.batch() as batch:
            state = take_snapshot(batch, None, False).state
            if state.id != parent:
                batch.commit()
                with self._ledger.change() as change:
                    self._graph.add(change, state, "step", parent, saw_secrets=saw_secrets)
        return state.id

    def note_no_processes(self, rollout: Rollout, lost: str) -> None:
        with self._ledger.change() as change:
            rollout.note_no_processes(change, lost)

    def _flaws(self, setting: Setting, ran: Ran, snapshot: Capture) -> "_Flaws":
        call, finish = ran.call, ran.finish
        not_recorded = reuse.why_not_recorded(
            finish,
            read_entropy=snapshot.read_entropy,
            disk_may_have_filled=snapshot.disk_may_have_filled,
            host_changed=self._fingerprints.current(setting.parent.config.kind) != ran.fingerprint,
        )
        if snapshot.carried and snapshot.carried.volatile.size:
            not_recorded = not_recorded or _LEFT_VOLATILE_FILES
        busy_ns = None if call.runtime else finish.cpu_ns + finish.stalled_ns
        doubt = reuse.doubt_about(call.invocation.signs, finish.exit_code, ran.duration_ns, busy_ns)
        return _Flaws(not_recorded, doubt)

    @contextmanager
    def _converging(self, batch: Batch, setting: Setting, own: State, window: Window) -> Iterator[State]:
        """The state that the step results in: a sibling's, held, or else its own."""
        with self._adoption.considering(batch, setting.parent, own, window) as adopted:
            if adopted and not setting.is_users_mount:
                record = self._graph.record(adopted.id)
                # A fetched state may still lack the chunks that this step has just made.
                if not record.evicted and record.origin != "remote":
                    batch.discard()
            yield adopted or own

    def _land(
        self,
        rollout: Rollout,
        setting: Setting,
        work: Work,
        flaws: "_Flaws",
        snapshot: Capture,
        state: State,
        execution: Execution,
        window: Window,
    ) -> StepOutcome:
        """Enter the stored work in the graph, the index and the rollout's history, as one change."""
        own, parent, action = snapshot.state, setting.parent, work.action
        secret = bool(action.secrets) or setting.saw_secrets
        finding = (
            self._examine(setting, work, flaws, snapshot, state, execution) if isinstance(work, Ran) else None
        )
        origin: Origin = "commit" if isinstance(work, Saved) and not setting.was_live else "step"
        with self._ledger.change() as change:
            if state is own and _may_converge(setting, work, own) and work.miss.cause != "never":
                self._adoption.offer(change, parent, own, window)
            if state is not own and setting.is_users_mount:
                self._graph.add(change, own, "step", parent.id, saw_secrets=secret)
            key = finding.key if finding and finding.assessment else b""
            self._graph.add(change, state, origin, parent.id, key, execution.duration_ns, secret)
            self._index.keep_receipt(change, execution)
            self._index.note_secrets(change, action)
            learned = self._learn(change, rollout, finding, execution) if finding else None
            reason = with_note(_reason(work.miss, flaws.not_recorded, learned), execution)
            if isinstance(work, Ran) and work.lost_its_writes:
                reason = _DROPPED
            elif isinstance(work, Ran) and work.miss.cause == "new":
                reason = self._index.with_near_match(reason, work.call, parent.id, work.fingerprint)
            outcome = StepOutcome(
                work.kind,
                action,
                work.call.digest if isinstance(work, Ran) else action.digest(),
                execution,
                "executed",
                work.miss.cause,
                f"{reason}; {setting.remark}" if setting.remark else reason,
                live=setting.stays_live,
                private=snapshot.private if snapshot.private != setting.private else None,
                not_recorded=flaws.not_recorded,
                learned=learned,
                owner=work.owner,
                carried=snapshot.carried,
            )
            if setting.tag:
                # A settled mount gets no `recovered/` tag, so a crash must not leave its commit nameless.
                self._graph.tag(change, setting.tag, state.id)
            return rollout.advance(change, outcome)

    def _examine(
        self,
        setting: Setting,
        ran: Ran,
        flaws: "_Flaws",
        snapshot: Capture,
        state: State,
        execution: Execution,
    ) -> "_Finding":
        """The slow part of learning from a run, which is done before the ledger is locked."""
        call, parent = ran.call, setting.parent
        key, assessment = call.key(parent.id, ran.fingerprint), None
        if ran.began_from_parent_alone and not flaws.not_recorded:
            assessment = self._index.assess(
                self._index.evidence.get(key),
                call,
                execution,
                (parent, state),
                flaws.doubt,
                bool(snapshot.private) or snapshot.has_volatile_files,
            )
        breach: tuple[str, ...] = ()
        # Otherwise the changes may be those of another process, or of an earlier step that was not stored.
        had_mount_to_itself = ran.miss.cause not in ("live", "mixed")
        if (
            call.invocation.mutates is False
            and state.without_checkpoint.id != parent.id
            and had_mount_to_itself
        ):
            paths = comparison.differing_paths(self._store, parent, state)
            claim = f"it is declared not to mutate, but {comparison.summary(call.action)} changed the state"
            breach = (claim, *(f"{path} changed" for path in paths))
        return _Finding(ran, key, flaws.not_recorded, assessment, breach)

    def _learn(
        self, change: Change, rollout: Rollout, finding: "_Finding", execution: Execution
    ) -> Learned | None:
        call, key = finding.ran.call, finding.key
        if finding.breach:
            self._quarantine.add(change, call.action.tool, finding.breach)
        if finding.assessment:
            in_recipe = not rollout.keeps_entropy_writes
            learned = self._index.learn(change, key, call, execution, finding.assessment, in_recipe)
            if learned.changed_evidence:
                change.afterwards(lambda: self._remote.learned(key))
            return learned
        if finding.not_recorded and finding.ran.began_from_parent_alone:
            self._index.note_not_recorded(change, key, call, execution, finding.not_recorded)
        return None


class _Flaws(Struct, frozen=True):
    """What speaks against a run, whatever it printed or wrote."""

    not_recorded: NotRecorded | None = None
    doubt: Doubt = ""


class _Finding(Struct, frozen=True):
    """What one run shows. It has an `assessment` if it is evidence, and a `breach` if it broke its tool's claim."""

    ran: Ran
    key: bytes
    not_recorded: NotRecorded | None
    assessment: Assessment | None
    breach: tuple[str, ...]


def _has_new_volatile(rollout: Rollout, taken: Capture) -> bool:
    return taken.carried is not None and taken.carried.volatile != rollout.carried.volatile


def _may_converge(setting: Setting, work: Work, own: State) -> bool:
    if isinstance(work, Saved) or (isinstance(work, Ran) and work.finish.processes_left):
        return False
    return own.id != setting.parent.id and not (setting.was_live or setting.stays_live)


def _could_be_reused(rollout: Rollout, work: Work, flaws: _Flaws) -> bool:
    """Only such work may take another run's file times. Putting files is as repeatable as a deterministic tool."""
    if not isinstance(work, Ran):
        return rollout.reuse != "never"
    call = work.call
    if flaws.not_recorded or not work.began_from_parent_alone:
        return False
    return reuse.could_be_reused(call.policy, call.plain, work.miss, flaws.doubt, work.finish.networked)


def _check_sound(snapshot: Capture, setting: Setting) -> None:
    if fault := snapshot.fault:
        message = f"the step was discarded, because its filesystem failed: {fault.reason}"
        if setting.is_users_mount:
            message += "; a commit without a step keeps the files"
        raise (LimitExceeded if fault.out_of_space else Damaged)(message)


def _receipt(batch: Batch, setting: Setting, work: Work, state: State, carried: Carried) -> Execution:
    """Puts the output into the batch."""
    ran = work if isinstance(work, Ran) else None
    stdout, stderr = ran.transcript.store(batch) if ran else (Output(), Output())
    finish = ran.finish if ran else _CLEAN_FINISH
    return Execution(
        os.urandom(16).hex(),
        setting.parent.id,
        state.id,
        finish.exit_code,
        stdout,
        stderr,
        setting.start.time_ns,
        (ran and ran.duration_ns) or clock.now_ns() - setting.start.time_ns,
        finish.ending,
        finish.networked,
        _SEED_MARK.of_bytes(setting.seed)[:8],
        setting.arrangement,
        ran.fingerprint if ran else b"",
        runtime=ran.call.runtime if ran else "",
        last_pid=carried.last_pid,
        volatile=carried.volatile,
        note=ran.note if ran else "",
    )


def _reason(miss: Judgement, not_recorded: NotRecorded | None, learned: Learned | None) -> str:
    if miss.cause in reuse.OBSTACLES:
        return miss.reason
    if not_recorded:
        return f"not recorded for reuse: {not_recorded.reason}"
    if learned is None:
        return miss.reason
    if learned.outlook.variant is None:
        return learned.outlook.reason
    why = (
        "this run agreed with an earlier one"
        if learned.finding == "agreed" and miss.cause != "lapsed"
        else miss.reason
    )
    return f"{why}; it is reused from now on"
