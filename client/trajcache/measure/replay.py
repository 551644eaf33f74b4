"""Running recorded rollouts through the daemon, beside a model of a cache that matches exact prefixes."""

import posixpath
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from trajcache.actions import EXEC_TOOL, Action, Reuse
from trajcache.client.options import StepOptions
from trajcache.client.results import Result
from trajcache.errors import InvalidInput
from trajcache.hashing import Domain
from trajcache.measure.density import Histories
from trajcache.tools import Invocation, Toolbox
from trajcache.trajectories import Trajectory

if TYPE_CHECKING:
    from trajcache.client.blocking import Client

_OUTCOME = Domain("replayed outcome")
_EARNED: dict[bool | None, Reuse | None] = {True: "first", False: "never", None: None}


class Replay(Struct):
    """`seconds` is what the steps take with no cache. A `prefix_wrong` hit differs from what really came.

    `not_run` counts, by cause, the calls from a rollout's first unrunnable one to its end.
    """

    steps: int = 0
    seconds: float = 0.0
    hits: int = 0
    seconds_saved: float = 0.0
    prefix_hits: int = 0
    prefix_seconds_saved: float = 0.0
    prefix_wrong: int = 0
    exit_codes_unlike_recorded: int = 0
    not_run: dict[str, int] = {}


class Replayer:
    """Each rollout runs in turn on a branch of its own, without network."""

    def __init__(
        self, client: "Client", target: str, reuse: Reuse | None, timeout: float, cwd: bytes = b""
    ) -> None:
        self._client = client
        self._state = client.describe(target).state
        self._served = client.toolbox().definitions
        self._reuse = reuse
        self._timeout = timeout
        self._cwd = cwd

    def replay(
        self, rollouts: Sequence[Trajectory], toolbox: Toolbox, progress: Callable[[str, int, int], object]
    ) -> Replay:
        report = Replay()
        total = sum(len(rollout.calls) for rollout in rollouts)
        histories = Histories()
        outcomes: dict[Hashable, bytes] = {}
        # Variables are part of a step's key, so this one hides whatever the store has learned before.
        cold = {b"TRAJCACHE_REPLAY": uuid.uuid4().hex.encode()}
        for rollout in rollouts:
            (branch,) = self._client.branch(self._state, reuse=self._reuse)
            history: Hashable = None
            with branch:
                for done, call in enumerate(rollout.calls):
                    try:
                        invocation = toolbox.resolve(call.action)
                        result = self._step(branch.target, call.action, invocation, cold)
                    except InvalidInput as error:
                        left = len(rollout.calls) - done
                        report.not_run[str(error)] = report.not_run.get(str(error), 0) + left
                        break
                    history = histories.after(history, call.action)
                    outcome = _outcome(result, invocation)
                    report.steps += 1
                    report.seconds += result.duration
                    report.exit_codes_unlike_recorded += call.exit_code not in (None, result.exit_code)
                    if result.status == "hit":
                        report.hits += 1
                        report.seconds_saved += result.duration
                    if history in outcomes:
                        report.prefix_hits += 1
                        report.prefix_seconds_saved += result.duration
                        report.prefix_wrong += outcomes[history] != outcome
                    outcomes.setdefault(history, outcome)
                    progress(f"{report.hits:,} hits", report.steps + sum(report.not_run.values()), total)
        return report

    def _step(self, branch: str, action: Action, invocation: Invocation, cold: dict[bytes, bytes]) -> Result:
        cwd = posixpath.join(self._cwd, action.cwd) if action.cwd else self._cwd
        env = action.env | cold
        options = StepOptions(cwd=cwd, timeout=self._timeout, env=env)
        if action.tool != EXEC_TOOL and self._served.get(action.tool) == invocation.definition:
            return self._client.call(branch, action.tool, action.args, **options)
        # The daemon does not know this tool, so it gets the bare program, under the policy that its claims earn.
        options.update({"env": invocation.env | env, "stdin": invocation.stdin})
        options["reuse"] = self._reuse or invocation.reuse or _EARNED[invocation.deterministic]
        return self._client.exec(branch, invocation.argv, **options)


def _outcome(result: Result, invocation: Invocation) -> bytes:
    return _OUTCOME.of(
        str(result.content), result.exit_code, *map(invocation.volatile.mask, (result.stdout, result.stderr))
    )
