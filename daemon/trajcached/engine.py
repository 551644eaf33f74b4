"""One step on one rollout: reuse it, wait for someone who is running it, or execute it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from trajcache.errors import Damaged, Refused
from trajcache.history import Execution
from trajcache.names import StateId
from trajcached import reuse
from trajcached.calls import Call, Calls
from trajcached.events import Events
from trajcached.executor import Executor
from trajcached.fingerprint import Fingerprints
from trajcached.graph import Graph, StateRecord
from trajcached.hurry import WouldWait, about_to_wait, without_waiting
from trajcached.index import Index
from trajcached.ledger import Change, Ledger
from trajcached.outputs import Transcript
from trajcached.remote import Remote
from trajcached.reuse import Verdict
from trajcached.rollout import Outcome, Purpose, Rollout
from trajcached.waiting import Flights, KeyedLocks, Turns, in_thread

AGAIN = Verdict("never", "it was run again on purpose")
_MOST_QUICK_OUTPUT_BYTES = 64 << 10


class Engine:
    def __init__(
        self,
        ledger: Ledger,
        graph: Graph,
        events: Events,
        index: Index,
        calls: Calls,
        executor: Executor,
        fingerprints: Fingerprints,
        scratch: Path,
        running_steps: int,
    ) -> None:
        self._ledger, self._graph, self._events, self._index = ledger, graph, events, index
        self._calls, self._executor, self._fingerprints, self._scratch = (
            calls,
            executor,
            fingerprints,
            scratch,
        )
        self.remote = Remote()
        self.turns = Turns(running_steps)
        self.flights = Flights()
        self._rebuilds = KeyedLocks()
        # Told of every hit, in the caller's thread, so that some can be audited.
        self.on_hit: Callable[[StateId, Call], None] = lambda parent, call: None
        # Asked before any work that stores something. Raises LimitExceeded to refuse it.
        self.admit: Callable[[], None] = lambda: None

    def rollout(self, head: StateId, purpose: Purpose, seed: bytes = b"") -> Rollout:
        return Rollout(self._graph, self._events, head, purpose, seed)

    def transcript(
        self, secrets: Mapping[str, bytes], notify: Callable[[Transcript], None] | None = None
    ) -> Transcript:
        return Transcript(self._scratch, secrets, notify)

    def fingerprint(self, state_id: StateId) -> bytes:
        return self._fingerprints.current(self._graph.state(state_id).config.kind)

    def key(self, parent: StateId, call: Call) -> bytes:
        return call.key(parent, self.fingerprint(parent))

    def judge(self, rollout: Rollout, call: Call, key: bytes) -> Verdict:
        return reuse.obstacle(
            call.policy,
            call.invocation,
            live=rollout.is_live,
            private=rollout.has_private,
            retrying=rollout.has_tried(call.digest),
        ) or self._index.judge(
            key, call.policy, waiting_since_ns=rollout.since_ns, in_recipe=not rollout.keeps_entropy_writes
        )

    def serving(self, execution: Execution, parent: StateId, call: Call) -> None:
        """Call before a hit is taken, or its output read."""
        if execution.stdout.size + execution.stderr.size > _MOST_QUICK_OUTPUT_BYTES:
            about_to_wait()
        self.on_hit(parent, call)

    def take_hit(self, change: Change, rollout: Rollout, call: Call, verdict: Verdict) -> Outcome:
        """Judge inside the same change, so that eviction cannot come between."""
        assert verdict.track is not None
        execution = self._index.execution(verdict.track.execution_id)
        outcome = Outcome("exec", call.action, call.digest, execution, "hit", verdict.cause, verdict.reason)
        self.serving(execution, rollout.head, call)
        rollout.advance(change, outcome)
        return outcome

    async def step(self, rollout: Rollout, call: Call, transcript: Transcript) -> Outcome:
        """If the caller is cancelled, the step is ended and dropped, and a waiting caller takes over."""
        await self.wind_down(rollout, only_if_quiet=True)
        try:
            key = without_waiting(lambda: self.key(rollout.head, call))
        except WouldWait:
            key = await in_thread(lambda _: self.key(rollout.head, call))
        ask_remote = self.remote.is_set
        with self.flights.joining(key) as flight:
            while True:
                with self._ledger.change() as change:
                    verdict = self.judge(rollout, call, key)
                    if verdict.track:
                        return self.take_hit(change, rollout, call, verdict)
                if not flight.has_room(verdict.runs_needed):
                    await flight.wait()
                    continue
                with ExitStack() as lead:
                    if verdict.cause not in reuse.OBSTACLES:
                        lead.enter_context(flight.leading())
                    if ask_remote and verdict.runs_needed:
                        ask_remote = False
                        if await in_thread(lambda _: self.remote.find_step(key)):
                            continue
                    outcome = await self.execute(rollout, call, verdict, transcript)
                    if outcome.bar:
                        flight.failed(for_good=outcome.bar.lasting)
                    return outcome

    async def execute(
        self, rollout: Rollout, call: Call, miss: Verdict, transcript: Transcript | None = None
    ) -> Outcome:
        self.admit()
        await self.make_present(rollout.head)
        with transcript or self.transcript(call.secrets) as output:
            async with self.turns.taking(rollout.group):
                rollout.admit()
                return await in_thread(lambda stop: self._executor.run(rollout, call, miss, output, stop))

    async def wind_down(self, rollout: Rollout, *, only_if_quiet: bool = False) -> None:
        """Turn a live rollout back into a plain one."""
        if box := rollout.box:

            def finish(_: object) -> None:
                if not (only_if_quiet and box.has_processes()):
                    self._executor.wind_down(rollout)

            await in_thread(finish)

    async def make_present(self, state_id: StateId) -> None:
        """Rebuild an evicted state from its steps. The caller holds it."""
        if self.remote.is_set and not self._graph.is_present(state_id):
            await in_thread(lambda _: self.remote.find_target(state_id))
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
        with self.rollout(record.parent, "rebuild") as rollout:
            outcome = await self.execute(rollout, self._calls.prepare(action, "never"), AGAIN)
            if rollout.head.content != wanted.content and outcome.bar:
                raise Damaged(
                    f"state {wanted[:12]} cannot be rebuilt just now: {outcome.bar.reason}; try again"
                )
            if rollout.head.content != wanted.content:
                raise Damaged(
                    f"state {wanted[:12]} was evicted and cannot be rebuilt: "
                    f"its step now gives the content {rollout.head[:12]}"
                )
            # Equal content means equal chunks, and the kept trees still have the old times.
            with self._ledger.change() as change:
                self._graph.add(change, record.state, "step")
