"""Recipes: named before the work, looked up by that name, and otherwise run as they were written."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import trio
from msgspec import Struct

from trajcache.actions import Reuse
from trajcache.errors import InvalidInput, LimitExceeded, Refused
from trajcache.names import StateId
from trajcache.provenance import Named
from trajcached.base import clock
from trajcached.base.sampling import Sample
from trajcached.base.waiting import Flights, in_thread
from trajcached.cache.calls import Call
from trajcached.cache.database import Database
from trajcached.cache.derivations import Answer, Derivation, Link
from trajcached.cache.outputs import Transcript
from trajcached.cache.remote import Remote
from trajcached.cache.reuse import audit_weight
from trajcached.execution.checkpoints import Checkpoints
from trajcached.execution.engine import Engine
from trajcached.execution.landings import NO_CHECKPOINT
from trajcached.execution.rollout import Purpose, Rollout, StepOutcome
from trajcached.operations.resolved_recipes import KnownRecipes, ResolvedRecipe
from trajcached.operations.targets import Targets
from trajcached.sandbox.criu import NotExact
from trajcached.tables.ledger import Change


class Realized(Struct, frozen=True):
    """After a failure, `state` is the one before the failing step."""

    state: StateId
    reason: str
    executed: int = 0
    failed_step: int = 0
    exit_code: int = 0
    named: bool = True
    # Whether nothing but its own processes kept a step from being recorded.
    is_sound_run: bool = True
    cost_ns: int = 0


class Progress:
    """Hears of each step that is taken. Steps count from 1."""

    def starting(self, number: int, call: Call) -> Callable[[Transcript], None] | None:
        return None

    def finished(self, number: int, outcome: StepOutcome, transcript: Transcript) -> None:
        pass


class RecipeHit(Struct, frozen=True):
    """`link` is the step to run again, and `weight` how much likelier that made an audit."""

    plan: ResolvedRecipe
    derivation: Derivation
    link: Link | None
    weight: float


class Recipes:
    def __init__(
        self,
        db: Database,
        targets: Targets,
        engine: Engine,
        remote: Remote,
        hits: Sample[RecipeHit],
        checkpoints: Checkpoints,
    ) -> None:
        self._checkpoints = checkpoints
        self._ledger, self._events, self._index = db.ledger, db.events, db.index
        self._graph, self._derivations, self._quarantine = db.graph, db.derivations, db.quarantine
        self._targets, self._engine, self._remote, self._hits = targets, engine, remote, hits
        self._flights, self._known = Flights(), KnownRecipes()

    def resolve(
        self,
        base: str,
        steps: Iterable[tuple[Call, Reuse | None]],
        reuse: Reuse | None,
        keep_processes: bool,
        as_sent: bytes,
    ) -> ResolvedRecipe:
        """`steps` prepares each call as it is asked for, and gives it with its nearest setting. Blocks."""
        point = self._targets.resolve(base).point
        state = self._graph.state(point.state)
        if point.live_since is not None and not state.is_checkpoint:
            raise Refused(
                f"{base} has running processes; start from a checkpoint of it, "
                f"or from the state {point.state[:12]} for its files alone"
            )
        restore_class = None
        if keep_processes:
            with _needing_a_checkpoint():
                restore_class = self._checkpoints.host_class(state.config.kind)
        toolbox, fingerprint = self._quarantine.toolbox, self._engine.fingerprint(point.state)
        key = as_sent, point.state, fingerprint, toolbox, restore_class
        if plan := self._known.get(key):
            return plan
        calls, asked = [], []
        try:
            for call, setting in steps:
                calls.append(call.with_fixed_variables() if state.config.kind == "image" else call)
                asked.append(setting)
        except (InvalidInput, LimitExceeded) as error:
            raise type(error)(f"step {len(calls) + 1}: {error}") from None
        plan = ResolvedRecipe(point.state, fingerprint, calls, asked, reuse, toolbox, restore_class)
        self._known.add(key, plan, len(as_sent))
        return plan

    def by_name(self, plan: ResolvedRecipe) -> Answer:
        if plan.nameable < len(plan.calls):
            return Answer(f"step {plan.nameable + 1} is never reused")
        if not plan.calls:
            return Answer("the recipe has no steps", Derivation(plan.base, (), ()))
        if plan.keeps_processes:
            return self._derivations.find(plan.whole.name, objection=self._checkpoints.objection)
        epoch, last_hit = self._derivations.epoch(), plan.last_hit
        if last_hit and last_hit[0] == epoch:
            return last_hit[1]
        answer = self._find(plan, plan.whole)
        plan.last_hit = (epoch, answer) if answer.derivation else None
        return answer

    def lookup(self, plan: ResolvedRecipe) -> tuple[StateId | None, str]:
        """What `realize` would give without running anything, and why. Blocks if there is a remote."""
        answer = self._remote.judge_name(plan.whole.name, partial(self.by_name, plan))
        if answer.derivation:
            return answer.derivation.state, answer.reason
        done, start = self._longest_prefix(plan, plan.prefixes)
        rollout = self._engine.rollout(start.state, "recipe")
        for number, call in enumerate(plan.calls[done:], done + 1):
            key = call.key(rollout.head, plan.fingerprint)
            judgement = self._remote.judge_step(key, partial(self._engine.judge, rollout, call, key))
            if judgement.variant is None:
                return None, f"step {number}: {judgement.reason}"
            rollout.note_tried(call.digest)
            rollout.move(judgement.variant.state)
        return rollout.head, "every step can be reused"

    def step_keys(self, plan: ResolvedRecipe) -> list[bytes]:
        """The keys of the steps that the recipe's name rests on, or else of as many of its own as are recorded."""
        if derivation := self.by_name(plan).derivation:
            return [link.key for link in derivation.links]
        keys, state = [], plan.base
        for call in plan.calls:
            keys.append(call.key(state, plan.fingerprint))
            if not (variant := self._index.any_run(keys[-1])):
                break
            state = variant.state
        return keys

    def try_hit(self, plan: ResolvedRecipe) -> Realized | None:
        """Blocks. A long recipe takes time to judge, so that is done under the lock only after a doubt."""
        generation, answer = self._index.generation, self.by_name(plan)
        if answer.derivation is None:
            return None
        with self._ledger.change() as change:
            answer = answer if self._index.generation == generation else self.by_name(plan)
            if answer.derivation is None:
                return None
            self._announce(change, plan, answer.derivation.state, 0, len(plan.calls), answer.derivation)
        self._offer_for_audit(plan, answer.derivation)
        return Realized(answer.derivation.state, answer.reason)

    async def realize(self, plan: ResolvedRecipe, progress: Progress) -> Realized:
        """If the caller is cancelled, the running step is ended, and those before it are kept."""
        remote, name = self._remote, plan.whole.name
        # Where one run settles every step, all spellings of the recipe can wait for that run.
        one_run = all(call.policy in ("first", "deterministic") for call in plan.calls)
        since_ns = clock.now_ns()
        try_hit = partial(in_thread, lambda _: self.try_hit(plan))
        with self._flights.joining(name) as flight:
            while not flight.has_room(int(one_run)):
                await flight.wait()
                if hit := await try_hit():
                    return hit
            with flight.leading():
                if remote.is_set:
                    await in_thread(lambda _: remote.find_name(name))
                if hit := await try_hit():
                    return hit
                async with remote.leasing(name, plan.nameable == len(plan.calls)):
                    realized = await try_hit() or await self._resume(plan, progress, since_ns)
                if not realized.named:
                    flight.failed(for_good=True)
                return realized

    async def run_as_written(self, plan: ResolvedRecipe) -> Realized:
        """Take every step, trusting no claim, so that the result can contradict the name."""
        return await self._run(plan, Progress(), "shadow", 0, Derivation(plan.base, (), ()))

    def _offer_for_audit(self, plan: ResolvedRecipe, derivation: Derivation) -> None:
        audited = [link for link in derivation.links if plan.policy_of(link) != "first"]
        link = random.choice(audited) if audited else None
        weight = audit_weight(self._derivations.judge(link, plan.policy_of(link))) if link else 1
        self._hits.offer(RecipeHit(plan, derivation, link, weight), weight)

    def _find(self, plan: ResolvedRecipe, named: Named) -> Answer:
        return self._derivations.find(named.name, plan.policy_of, rests_on_claims=bool(named.relied_on))

    def _longest_prefix(self, plan: ResolvedRecipe, prefixes: dict[int, Named]) -> tuple[int, Derivation]:
        for length, named in prefixes.items():
            if derivation := self._find(plan, named).derivation:
                return length, derivation
        return 0, Derivation(plan.base, (), ())

    async def _resume(self, plan: ResolvedRecipe, progress: Progress, since_ns: int) -> Realized:
        def hold_prefix(_: object) -> tuple[int, Derivation]:
            while True:
                done, start = self._longest_prefix(plan, plan.prefixes)
                hold.enter_context(self._graph.holding(start.state))
                if not done or self._graph.is_present(start.state):
                    return done, start

        with ExitStack() as hold:
            done, start = await in_thread(hold_prefix)
            return await self._run(plan, progress, "recipe", done, start, since_ns)

    async def _run(
        self,
        plan: ResolvedRecipe,
        progress: Progress,
        purpose: Purpose,
        done: int,
        start: Derivation,
        since_ns: int = 0,
    ) -> Realized:
        with self._engine.rollout(start.state, purpose) as rollout:
            rollout.since_ns = since_ns or rollout.since_ns
            rollout.keeps_processes = rollout.keeps_container = True
            try:
                realized = await self._take_steps(plan, progress, rollout, done, start)
                if plan.keeps_processes and not realized.failed_step:
                    realized = await self._keep_processes(plan, rollout, realized)
                elif rollout.is_live and not realized.failed_step:
                    await self._engine.end(rollout)
                    reason = f"{realized.reason}; the processes were ended, and only their files are kept"
                    realized = Realized(rollout.head, reason, realized.executed, named=False)
            finally:
                await self._engine.discard(rollout.key)
            if not realized.failed_step and purpose == "recipe":
                with self._ledger.change() as change:
                    self._announce(change, plan, realized.state, realized.executed, done, start)
            return realized

    async def _keep_processes(self, plan: ResolvedRecipe, rollout: Rollout, realized: Realized) -> Realized:
        """No step that leaves processes is recorded, so the name rests on this run alone."""
        with _needing_a_checkpoint():
            state = await self._engine.checkpoint(rollout)
        named = realized.is_sound_run and plan.nameable == len(plan.calls)
        if named:
            chain = Derivation(state, (), (), cost_ns=realized.cost_ns)
            await trio.to_thread.run_sync(self._derivations.add, plan.whole.name, chain)
        reason = "a checkpoint of its processes was taken" if rollout.is_live and named else realized.reason
        return Realized(state, reason, realized.executed, named=named)

    async def _take_steps(
        self, plan: ResolvedRecipe, progress: Progress, rollout: Rollout, done: int, start: Derivation
    ) -> Realized:
        links, executed, reason, sound = list(start.links), 0, "every step was reused", True
        cost_ns, is_sound_run = start.cost_ns, True
        for number, call in enumerate(plan.calls[done:], done + 1):
            await trio.lowlevel.checkpoint()
            parent = rollout.head
            transcript = self._engine.transcript(call.secrets, progress.starting(number, call))
            outcome = await self._engine.step(rollout, call, transcript)
            progress.finished(number, outcome, transcript)
            cost_ns += outcome.execution.duration_ns
            is_sound_run &= outcome.not_recorded is None or outcome.not_recorded.is_for_leftovers
            if outcome.status == "executed":
                reason = reason if executed else f"step {number}: {outcome.reason}"
                executed += 1
            if exit_code := outcome.execution.exit_code:
                reason = f"step {number} exited with {exit_code}; {outcome.reason}"
                return Realized(parent, reason, executed, number, exit_code)
            is_read = call.invocation.mutates is False and rollout.head == parent and not outcome.live
            if not is_read:
                sound = sound and (outcome.status == "hit" or outcome.learned is not None)
                key = call.key(parent, plan.fingerprint)
                links.append(Link(key, call.digest, call.action.tool, call.policy, rollout.head))
            if sound and (named := plan.prefixes.get(number)):
                tools = named.relied_on.union(tool for tool, _ in start.relied_on)
                relied_on = tuple((tool, plan.toolbox.definitions[tool]) for tool in sorted(tools))
                chain = Derivation(rollout.head, tuple(links), relied_on, start.vouchers, cost_ns)
                await trio.to_thread.run_sync(self._derivations.add, named.name, chain)
        return Realized(
            rollout.head, reason, executed, named=sound, is_sound_run=is_sound_run, cost_ns=cost_ns
        )

    def _announce(
        self,
        change: Change,
        plan: ResolvedRecipe,
        state: StateId,
        executed: int,
        skipped: int,
        start: Derivation,
    ) -> None:
        self._events.emit(
            change,
            "realized",
            name=plan.whole.name,
            state=state,
            executed_steps=str(executed),
            skipped_steps=str(skipped),
            saved_ns=str(start.cost_ns),
        )


@contextmanager
def _needing_a_checkpoint() -> Iterator[None]:
    try:
        yield
    except NotExact as cause:
        raise Refused(f"the recipe has keep_processes, but {NO_CHECKPOINT}{cause}") from None
