"""One step on one rollout: reuse it, wait for someone who is running it, or execute it."""

from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trajcache.edits import EDIT_TOOLS, Copy, Settings, edit_of
from trajcache.errors import Damaged, Refused
from trajcache.history import Owner, with_note
from trajcache.names import StateId
from trajcached.base.sampling import Sample
from trajcached.base.waiting import Admission, FairLimiter, Flights, KeyedLocks, in_thread
from trajcached.cache import plain, reuse
from trajcached.cache.calls import Call, Calls
from trajcached.cache.database import Database
from trajcached.cache.outputs import Transcript
from trajcached.cache.remote import Remote
from trajcached.cache.reuse import Judgement
from trajcached.execution.checkpoints import ProcessCopy
from trajcached.execution.containers import Containers
from trajcached.execution.edits import Edit, apply_settings, copy_files
from trajcached.execution.executor import Executor
from trajcached.execution.live_processes import LiveProcesses
from trajcached.execution.rollout import OVERLAP, Purpose, Rollout, StepOutcome
from trajcached.execution.uploads import Upload
from trajcached.host.fingerprint import Fingerprints
from trajcached.tables.branches import Carried
from trajcached.tables.graph import StateRecord
from trajcached.tables.ledger import Change

AGAIN = Judgement("never", "it was run again on purpose")


class StepHit(Struct, frozen=True):
    parent: StateId
    call: Call


class Engine:
    def __init__(
        self,
        db: Database,
        calls: Calls,
        executor: Executor,
        live: LiveProcesses,
        containers: Containers,
        fingerprints: Fingerprints,
        remote: Remote,
        limiter: FairLimiter,
        admission: Admission,
        hits: Sample[StepHit],
        scratch: Path,
    ) -> None:
        self._ledger, self._graph, self._events, self._index = db.ledger, db.graph, db.events, db.index
        self._calls, self._executor, self._fingerprints = calls, executor, fingerprints
        self._remote, self._limiter, self._admission = remote, limiter, admission
        self._containers, self._hits, self._scratch = containers, hits, scratch
        self._store, self._live = db.store, live
        self.flights = Flights()
        self._rebuilds = KeyedLocks()

    def rollout(self, head: StateId, purpose: Purpose, seed: bytes = b"") -> Rollout:
        is_live = self._graph.is_checkpoint(head)
        return Rollout(self._graph, self._events, head, purpose, seed, is_live=is_live)

    def transcript(
        self, secrets: Mapping[str, bytes], notify: Callable[[Transcript], None] | None = None
    ) -> Transcript:
        return Transcript(self._scratch, secrets, notify)

    def fingerprint(self, state_id: StateId) -> bytes:
        return self._fingerprints.current(self._graph.state(state_id).config.kind)

    def key(self, parent: StateId, call: Call) -> bytes:
        """May block, to scan the host."""
        return call.key(parent, self.fingerprint(parent))

    async def key_in_task(self, parent: StateId, call: Call) -> bytes:
        if fingerprint := self._fingerprints.settled(self._graph.state(parent).config.kind):
            return call.key(parent, fingerprint)
        return await in_thread(lambda _: self.key(parent, call))

    def judge(self, rollout: Rollout, call: Call, key: bytes) -> Judgement:
        if obstacle := reuse.obstacle(
            call.policy, call.invocation, live=rollout.is_live, private=rollout.has_private
        ):
            return obstacle
        if rollout.carried.volatile.size:
            return reuse.VOLATILE
        in_recipe = not rollout.keeps_entropy_writes
        judgement = self._index.judge(
            key,
            call,
            waiting_since_ns=rollout.since_ns,
            drops_entropy_writes=in_recipe,
            must_succeed=in_recipe,
        )
        if reuse.repeat_is_a_retry(judgement, call.invocation, call.plain) and rollout.has_tried(call.digest):
            return reuse.RETRY
        return judgement

    def with_plainness(self, parent: StateId, call: Call) -> Call:
        """The call, knowing whether it is plain in this state. Blocks."""
        if not call.awaits_plainness:
            return call
        return replace(call, plain=plain.plainness(self._store, self._graph.state(parent), call))

    async def with_plainness_in_task(self, parent: StateId, call: Call) -> Call:
        if verdict := plain.at_a_glance(call.invocation):
            return replace(call, plain=verdict)
        return await in_thread(lambda _: self.with_plainness(parent, call))

    def offer_for_audit(self, parent: StateId, call: Call, judgement: Judgement) -> None:
        if call.policy != "first" and not call.runtime:
            self._hits.offer(StepHit(parent, call), reuse.audit_weight(judgement))

    def take_hit(self, change: Change, rollout: Rollout, call: Call, judgement: Judgement) -> StepOutcome:
        """Judge inside the same change, so that eviction cannot come between."""
        assert judgement.variant is not None
        execution = self._index.execution(judgement.variant.execution_id)
        outcome = StepOutcome(
            "exec",
            call.action,
            call.digest,
            execution,
            "hit",
            judgement.cause,
            with_note(judgement.reason, execution),
            owner=call.owner,
            carried=Carried(max(rollout.carried.last_pid, execution.last_pid)),
        )
        self.offer_for_audit(rollout.head, call, judgement)
        return rollout.advance(change, outcome)

    async def step(self, rollout: Rollout, call: Call, transcript: Transcript) -> StepOutcome:
        """If the caller is cancelled, the step is ended and dropped, and a waiting caller takes over."""
        await self.review(rollout)
        while not (outcome := await self._step_from(rollout.head, rollout, call, transcript)):
            pass
        return outcome

    async def _step_from(
        self, parent: StateId, rollout: Rollout, call: Call, transcript: Transcript
    ) -> StepOutcome | None:
        """None if other work has moved the rollout on before the step was judged."""
        key = await self.key_in_task(parent, call)
        ask_remote = self._remote.is_set

        def judge() -> Judgement:
            return self.judge(rollout, call, key)

        with self.flights.joining(key) as flight:
            while True:
                with self._ledger.change() as change:
                    if rollout.head != parent:
                        return None
                    judgement = OVERLAP if rollout.callers.overlap else judge()
                    if judgement.variant:
                        return self.take_hit(change, rollout, call, judgement)
                if call.awaits_plainness and judgement.cause not in ("live", "private", "mixed"):
                    call = await self.with_plainness_in_task(parent, call)
                    continue
                if not flight.has_room(judgement.runs_needed):
                    await rollout.callers.wait_unless_overlap(flight)
                    continue
                with ExitStack() as lead:
                    if judgement.cause not in reuse.OBSTACLES:
                        lead.enter_context(flight.leading())
                    if ask_remote and judgement.runs_needed:
                        ask_remote = False
                        if await in_thread(lambda _: self._remote.judge_step(key, judge)) != judgement:
                            continue
                    outcome = await self.execute(rollout, call, judgement, transcript, parent)
                    if outcome.not_recorded:
                        flight.failed(for_good=outcome.not_recorded.lasting)
                    return outcome

    async def execute(
        self,
        rollout: Rollout,
        call: Call,
        miss: Judgement,
        transcript: Transcript | None = None,
        judged_at: StateId | None = None,
    ) -> StepOutcome:
        parent = judged_at or rollout.head
        self._admission.check()
        await self.make_present(rollout.head)
        with transcript or self.transcript(call.secrets) as output:
            if call.action.tool in EDIT_TOOLS:
                async with self._preparing(edit_of(call.action)) as edit:
                    return await in_thread(lambda _: self._executor.edit(rollout, call, miss, output, edit))
            async with rollout.callers.running(self._limiter, rollout.group):
                return await in_thread(
                    lambda stop: self._executor.run(rollout, call, miss, output, parent, stop)
                )

    @asynccontextmanager
    async def _preparing(self, wanted: Copy | Settings) -> AsyncIterator[Edit]:
        if isinstance(wanted, Settings):
            yield partial(apply_settings, wanted)
            return
        source = StateId(wanted.source)
        with self._graph.holding(source):
            await self.make_present(source)
            if self._graph.saw_secrets(source):
                raise Refused(f"state {source[:12]} may hold secrets, so its files are not copied")
            yield partial(copy_files, self._store, self._graph.state(source), wanted)

    async def put(self, rollout: Rollout, uploads: Iterable[Upload], owner: Owner) -> StepOutcome:
        self._admission.check()
        await self.review(rollout)
        await self.make_present(rollout.head)
        return await in_thread(lambda _: self._executor.put(rollout, uploads, owner))

    def check_admission(self) -> None:
        self._admission.check()

    async def review(self, rollout: Rollout) -> None:
        if rollout.is_live:
            await in_thread(lambda _: self._live.review(rollout))

    async def checkpoint(self, rollout: Rollout) -> StateId:
        """Its head, with its processes in it if it has any. Raises NotExact."""
        self._admission.check()
        return await in_thread(lambda _: self._live.checkpoint(rollout))

    async def restore(self, rollout: Rollout, copy: ProcessCopy | None) -> None:
        """Start the copy's processes, or else those of its head. The caller discards it if this raises NotExact."""
        await self.make_present(rollout.head)
        await in_thread(lambda _: self._live.restore(rollout, copy))

    async def end(self, rollout: Rollout, lost: str = "") -> None:
        """End its processes, keep what they wrote, and close its container, even if the caller is cancelled."""
        if rollout.is_live or rollout.key in self._containers:
            await in_thread(lambda _: self._live.end(rollout, lost))

    async def discard(self, key: Hashable) -> None:
        """Close a rollout's container and keep nothing, even if the caller is cancelled."""
        if key in self._containers:
            await in_thread(lambda _: self._containers.close(key))

    async def make_present(self, state_id: StateId) -> None:
        """Rebuild an evicted state from its steps. The caller holds it."""
        if self._remote.is_set and not self._graph.is_present(state_id):
            await in_thread(lambda _: self._remote.find_target(state_id))
        with ExitStack() as holds:
            missing: list[StateId] = []
            while (record := self._graph.record(state_id)).evicted:
                if not (record.parent and record.step_key and record.step_key in self._index.evidence):
                    raise Damaged(
                        f"state {state_id[:12]} has lost its files, and no recorded step can rebuild it; "
                        "import it or run its step again"
                    )
                missing.append(state_id)
                state_id = record.parent
                holds.enter_context(self._graph.holding(state_id))
            for state_id in reversed(missing):
                async with self._rebuilds.holding(state_id):
                    if (record := self._graph.record(state_id)).evicted:
                        await self._rebuild(record)

    async def _rebuild(self, record: StateRecord) -> None:
        assert record.parent is not None
        wanted = record.state.id
        action = self._index.actions[self._index.evidence[record.step_key].action_digest]
        if action.secrets:
            raise Refused(f"state {wanted[:12]} was evicted, and its step needs secrets; run that step again")
        call = await in_thread(lambda _: self._calls.prepare(action, "never"))
        calls = [call]
        may_lack_them = record.state.config.kind == "image" and not action.fixed_variables
        # The first release gave every step the fixed variables, under another fingerprint.
        if may_lack_them and record.step_key != await self.key_in_task(record.parent, call):
            calls.insert(0, call.with_fixed_variables())
        for call in calls:
            with self.rollout(record.parent, "rebuild") as rollout:
                outcome = await self.execute(rollout, call, AGAIN)
                if rollout.head.content == wanted.content:
                    # Equal content means equal chunks, and the kept trees still have the old times.
                    with self._ledger.change() as change:
                        self._graph.add(change, record.state, "step")
                    return
        if outcome.not_recorded:
            raise Damaged(
                f"state {wanted[:12]} cannot be rebuilt just now: {outcome.not_recorded.reason}; try again"
            )
        raise Damaged(
            f"state {wanted[:12]} was evicted and cannot be rebuilt: its step now gives the content {rollout.head[:12]}"
        )
