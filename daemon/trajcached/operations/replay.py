"""Processes cannot be copied, so a live branch is forked by taking its live steps again."""

from collections.abc import Mapping
from math import inf

from msgspec.structs import replace

from trajcache.errors import Refused
from trajcache.history import Step
from trajcached.base.waiting import in_thread
from trajcached.cache import comparison, reuse
from trajcached.cache.calls import Calls
from trajcached.cache.database import Database
from trajcached.execution.container import Container
from trajcached.execution.engine import Engine
from trajcached.execution.executor import Executor
from trajcached.execution.rollout import Rollout
from trajcached.execution.uploads import uploads_from
from trajcached.tables.branches import ForkPoint
from trajfs import trees
from trajfs.mounts import PrivateFiles

Secrets = Mapping[bytes, Mapping[str, bytes]]


class Replayer:
    def __init__(self, db: Database, calls: Calls, engine: Engine, executor: Executor) -> None:
        self._store, self._graph, self._index, self._branches = db.store, db.graph, db.index, db.branches
        self._calls, self._engine, self._executor = calls, engine, executor

    async def replay(
        self, point: ForkPoint, seed: bytes, private: PrivateFiles, secrets: Secrets, *, accept_inexact: bool
    ) -> tuple[Container | None, str]:
        """A container with the processes of `point`, which the caller closes, and why it is inexact if it is."""
        assert point.parent is not None and point.live_since is not None
        branch, flaws = point.parent, []

        def differs(flaw: str) -> None:
            if not accept_inexact:
                raise Refused(
                    f"branch {branch.record.id} has running processes that cannot be reproduced: {flaw}; "
                    f"fork it with accept_inexact, or use the state {point.state[:12]} for its files alone"
                )
            flaws.append(flaw)

        steps = list(self._branches.history(branch.record, point.live_since, point.index))
        for step in steps:
            original = self._index.execution(step.execution_id)
            if original.networked:
                differs(f"step {step.index} used the network, and a replay would repeat that")
            if original.ending == "cancelled":
                differs(f"step {step.index} was interrupted, and a replay cannot stop at the same point")
        with self._engine.rollout(
            self._branches.point(branch, point.live_since).state, "replay", seed
        ) as rollout:
            rollout.private = private
            try:
                for step in steps:
                    if flaw := await self._take_again(rollout, step, secrets):
                        differs(f"step {step.index} differed when it was replayed ({flaw})")
            except BaseException:
                if container := rollout.container:
                    await in_thread(lambda _: container.close())
                raise
            return rollout.container, flaws[0] if flaws else ""

    async def _take_again(self, rollout: Rollout, step: Step, secrets: Secrets) -> str:
        """How the step differed this time, if it did."""
        if step.kind != "exec":
            return await in_thread(lambda _: self._put_again(rollout, step))
        original = self._index.execution(step.execution_id)
        values = secrets.get(step.action.digest(), {})
        if step.action.secrets and not values:
            return "its secrets are no longer known"
        call = await in_thread(lambda _: self._calls.prepare(step.action, "never", values))
        if original.ending == "cancelled":
            # No one will interrupt it this time.
            seconds = min(original.duration_ns / 1e9, self._calls.limits(step.action).timeout_seconds or inf)
            limits = replace(step.action.limits, timeout_seconds=seconds)
            call = replace(call, action=replace(step.action, limits=limits))
        outcome = await self._engine.execute(rollout, call, reuse.LIVE)

        def compare(_: object) -> str:
            runs = (original, outcome.execution)
            if len({comparison.outcome_digest(self._store, run, call.invocation) for run in runs}) == 1:
                return "" if outcome.live else "it left no process running"
            states = (self._graph.state(original.state), self._graph.state(outcome.execution.state))
            return comparison.differences(self._store, call.invocation, runs, states)[0]

        return await in_thread(compare)

    def _put_again(self, rollout: Rollout, step: Step) -> str:
        original = self._graph.state(step.state)
        self._executor.put(rollout, uploads_from(self._store, original, step.action.argv))
        if not all(trees.lookup(self._store, original.tree.root, path[1:]) for path in step.action.argv):
            return (
                "a file that it put is not in the state: it lay in an entropy region, or was removed at once"
            )
        if rollout.head.content == step.state.content:
            return ""
        paths = comparison.differing_paths(self._store, original, self._graph.state(rollout.head))
        return f"{next(iter(paths), 'the resulting state')} differed"
