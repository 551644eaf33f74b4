"""An inexact fork of a live branch: its live steps are taken again. Memory may differ even if nothing shows it."""

from collections.abc import Mapping
from math import inf

from msgspec.structs import replace

from trajcache.history import Step
from trajcached.base.waiting import in_thread
from trajcached.cache import comparison, reuse
from trajcached.cache.calls import Calls
from trajcached.cache.database import Database
from trajcached.execution.containers import Containers
from trajcached.execution.engine import Engine
from trajcached.execution.executor import Executor
from trajcached.execution.rollout import OVERLAP, Rollout
from trajcached.execution.uploads import uploads_from
from trajcached.tables.branches import Branch, ForkPoint
from trajfs import trees

Secrets = Mapping[bytes, Mapping[str, bytes]]


class Replayer:
    def __init__(
        self, db: Database, calls: Calls, engine: Engine, executor: Executor, containers: Containers
    ) -> None:
        self._store, self._graph, self._index, self._branches = db.store, db.graph, db.index, db.branches
        self._calls, self._engine, self._executor = calls, engine, executor
        self._containers = containers

    async def replay(self, point: ForkPoint, fork: Branch) -> str:
        """Start the processes of `point` in the container of `fork`, which the caller closes if this fails.

        Gives the first difference that was seen, if any was.
        """
        assert point.parent is not None and point.live_since is not None
        branch, secrets, flaws = point.parent, self._containers.secrets(), []
        before = self._branches.point(branch, point.live_since)
        with self._engine.rollout(before.state, "replay", fork.seed) as rollout:
            rollout.key, rollout.carried = fork.record.id, before.carried
            for step in self._branches.history(branch.record, point.live_since, point.index):
                original = self._index.execution(step.execution_id)
                if original.networked:
                    flaws.append(f"step {step.index} used the network, and the replay repeated that")
                if step.action.background:
                    flaws.append(
                        f"step {step.index} started a process, whose input the replay did not repeat"
                    )
                if original.ending == "cancelled":
                    flaws.append(f"step {step.index} was interrupted, and the replay stopped it elsewhere")
                if step.kind != "commit" and (flaw := await self._take_again(rollout, step, secrets)):
                    flaws.append(f"step {step.index} differed when it was replayed ({flaw})")
        return flaws[0] if flaws else ""

    async def _take_again(self, rollout: Rollout, step: Step, secrets: Secrets) -> str:
        """How the step differed this time, if it did."""
        if step.kind != "exec":
            return await in_thread(lambda _: self._put_again(rollout, step))
        original = self._index.execution(step.execution_id)
        values = secrets.get(step.action.digest(), {})
        if step.action.secrets and not values:
            return "its secrets are no longer known"
        call = await in_thread(lambda _: self._calls.prepare(step.action, "never", values))
        has_overlapped = OVERLAP.reason in step.reason
        if original.ending == "cancelled" or has_overlapped:
            # No one will interrupt it this time, or answer it from another command.
            seconds = original.duration_ns / 1e9
            seconds = min(
                2 * seconds + 1 if has_overlapped else seconds,
                self._calls.limits(step.action).timeout_seconds or inf,
            )
            limits = replace(step.action.limits, timeout_seconds=seconds)
            call = replace(call, action=replace(step.action, limits=limits))
        outcome = await self._engine.execute(rollout, call, reuse.LIVE)

        def compare(_: object) -> str:
            runs = (original, outcome.execution)
            digests = {
                comparison.steady_digest(self._store, run, call.invocation.volatile, None)[0] for run in runs
            }
            if len(digests) == 1:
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
