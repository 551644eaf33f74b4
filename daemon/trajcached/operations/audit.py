"""Shadow runs. A cache that works hides nondeterminism, so some hits are run again to see if they still hold."""

import contextlib
import logging
import random
from functools import partial
from typing import Literal

import trio
from msgspec import Struct
from msgspec.structs import replace

from trajcache.errors import NotFound, TrajCacheError
from trajcache.names import StateId
from trajcached.base import clock
from trajcached.base.sampling import Sample
from trajcached.base.waiting import in_thread
from trajcached.cache import comparison
from trajcached.cache.calls import Call, Calls
from trajcached.cache.database import Database
from trajcached.execution.engine import AGAIN, Engine, StepHit
from trajcached.operations.recipes import RecipeHit, Recipes
from trajcached.operations.resolved_recipes import ResolvedRecipe
from trajcached.operations.targets import Targets
from trajcached.tables.graph import NAME_LIKE

_log = logging.getLogger(__name__)


class Check(Struct, frozen=True):
    verdict: Literal["agreed", "diverged", "skipped"]
    step: str
    parent: StateId
    report: tuple[str, ...] = ()


class Auditor:
    def __init__(
        self, db: Database, calls: Calls, targets: Targets, engine: Engine, recipes: Recipes
    ) -> None:
        self._db, self._index, self._calls = db, db.index, calls
        self._targets, self._engine, self._recipes = targets, engine, recipes
        self._one_at_a_time = trio.Lock()

    async def run(self, hits: Sample[StepHit] | Sample[RecipeHit]) -> None:
        """Sampled checks take turns, so that they never crowd out callers."""
        async for hit in hits:
            try:
                async with self._one_at_a_time:
                    await self._check_hit(hit)
            except TrajCacheError as error:
                _log.info("a shadow run was skipped: %s", error)
            except Exception:
                _log.exception("a shadow run failed")

    def keys_of(self, target: str) -> list[bytes]:
        """Of the steps that led to a target. Blocks."""
        if target.startswith("p-") and NAME_LIKE.fullmatch(target):
            record = self._db.derivations.names.get(self._targets.provenance_name(target).raw)
            if record is None:
                raise NotFound(f"nothing has been realized under {target}")
            return [link.key for derivation in record.derivations for link in derivation.links]
        point = self._targets.resolve(target).point
        if point.parent is None:
            return self._db.graph.step_keys(point.state)
        steps = self._db.branches.history(point.parent.record, last=point.index)
        return list(filter(None, map(self._index.key_of, steps)))

    def sample_keys(self, count: int) -> list[bytes]:
        """Keys of steps that are being reused. Keys are hashes, so a run of them is a fair sample."""
        keys: list[bytes] = []
        for rows in (self._index.evidence.scan(start=random.randbytes(4)), self._index.evidence.scan()):
            for key, evidence in rows:
                if len(keys) == count or key in keys[:1]:
                    return keys
                with contextlib.suppress(TrajCacheError):
                    call = self._calls.prepare(self._index.actions[evidence.action_digest], "confirmed")
                    if (
                        not evidence.runtime
                        and self._index.judge(key, call, drops_entropy_writes=True).variant
                    ):
                        keys.append(key)
        return keys

    async def check_key(self, key: bytes) -> Check | None:
        evidence = self._index.evidence.get(key)
        if evidence is None:
            return None
        action = self._index.actions[evidence.action_digest]
        skipped = partial(Check, "skipped", comparison.summary(action), evidence.parent)
        if evidence.runtime:
            return skipped((f"it was run by the runtime {evidence.runtime!r}",))
        if action.secrets:
            return skipped(("its secrets are not kept",))
        try:
            call = await in_thread(lambda _: self._calls.prepare(action, None))
            if await self._engine.key_in_task(evidence.parent, call) != key:
                return skipped(("its tool or the environment has changed since it was recorded",))
            return await self.check_step(evidence.parent, call)
        except TrajCacheError as error:
            return skipped((str(error),))

    async def check_step(self, parent: StateId, call: Call) -> Check:
        check = partial(Check, step=comparison.summary(call.action), parent=parent)
        evidence = self._index.known(await self._engine.key_in_task(parent, call))
        if evidence is None or not evidence.variants:
            return check("skipped", report=("no run of it is recorded",))
        if evidence.variants[-1].networked and not call.invocation.deterministic:
            return check("skipped", report=("it used the network",))
        latest_second = max(second for variant in evidence.variants for _, second in variant.witnesses)
        # Under `never` a run could contradict the others, but not confirm them.
        call = replace(call, policy="first") if call.policy == "never" else call
        call = await in_thread(lambda _: self._engine.with_plainness(parent, call))
        for _ in range(2):
            await _leave_second(latest_second)
            with self._engine.rollout(parent, "shadow") as rollout:
                outcome = await self._engine.execute(rollout, call, AGAIN)
            if outcome.learned is None:
                return check("skipped", report=(outcome.not_recorded.reason,) if outcome.not_recorded else ())
            if outcome.learned.finding == "diverged":
                return check("diverged", report=outcome.learned.report)
            if outcome.learned.finding != "apart":
                return check("agreed")
            # It differed from a run that was mounted another way, so it needs one like itself to compare with.
            latest_second = outcome.execution.started_ns // 10**9
        return check("skipped", report=("its runs were mounted in different ways",))

    async def check_spelling(self, plan: ResolvedRecipe) -> Check:
        """Whether the steps, as they are written, give the state that their name stands for."""
        check = partial(Check, step="the recipe as written", parent=plan.base)
        if plan.keeps_processes:
            return check("skipped", report=("no two checkpoints are equal",))
        answer = await in_thread(lambda _: self._recipes.by_name(plan))
        derivation = answer.derivation
        if derivation is None:
            return check("skipped", report=(answer.reason,))
        realized = await self._recipes.run_as_written(plan)
        if realized.failed_step:
            return check("skipped", report=(realized.reason,))
        if realized.state.content == derivation.state.content:
            return check("agreed")
        # A second run confirms the steps, which puts the blame on the claims.
        await _leave_second(clock.now_ns() // clock.SECOND_NS)
        await self._recipes.run_as_written(plan)
        report = f"it gives {realized.state[:12]}, but its name stood for {derivation.state[:12]}"
        return check("diverged", report=(report,))

    async def _check_hit(self, hit: StepHit | RecipeHit) -> None:
        if isinstance(hit, StepHit):
            await self.check_step(hit.parent, hit.call)
            return
        plan, derivation = hit.plan, hit.derivation
        if hit.link:
            await self.check_key(hit.link.key)
        # Thin evidence for one step is no reason to take all of them more often.
        if random.random() * hit.weight > 1:
            return
        is_respelled = derivation.spelling != tuple(call.digest for call in plan.calls)
        if is_respelled and not any(call.policy == "first" and call.action.network for call in plan.calls):
            await self.check_spelling(plan)


async def _leave_second(second: int) -> None:
    """A run in the same second would agree with a step that reads the clock."""
    await trio.sleep(min(1.0, max(0.0, second + 1 - clock.now_ns() / clock.SECOND_NS)))
