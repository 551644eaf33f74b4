"""Runs a verifier on a step of a rollout, and records its result."""

from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.bundle.credentials import Scrubber
from trajcache.bundle.hashed_secrets import HashedSecrets
from trajcache.bundle.step_nodes import MAX_STREAM_BYTES
from trajcache.bundle.values import shortened
from trajcache.history import BranchRecord, Execution
from trajcache.records import Record, VerifierResult, VerifierRun, VerifierStatus
from trajcached.base.waiting import in_thread
from trajcached.cache.calls import Call
from trajcached.execution.engine import Engine
from trajcached.operations.rollouts import Rollouts
from trajcached.operations.targets import Target
from trajcached.records.book import Place, RecordBook, step_of
from trajcached.records.history import HistoryReader, StoredHistory
from trajcached.tables.branches import Branches

_CANNOT_RUN = 126  # From here up, the shell could not run the command, or a signal ended it.


class Verifiers:
    def __init__(
        self, branches: Branches, book: RecordBook, engine: Engine, rollouts: Rollouts, history: HistoryReader
    ) -> None:
        self._branches, self._book, self._read_history = branches, book, history
        self._engine, self._rollouts = engine, rollouts

    async def run(self, place: Place, call: Call, result: VerifierResult, supersedes: str) -> Record:
        """`result` has all but its status and its run."""
        if supersedes:
            self._book.check_replaceable(place.branch, "verifier_result", supersedes)
        # The step is fixed now: the branch may move on while the verifier runs.
        branch = self._branches.get(place.branch)
        step = step_of(branch, place.step, result)
        fork = Target(self._branches.point(branch, step))
        outcome, throwaway = await self._rollouts.exec(
            fork, replace(call, owner="verifier"), self._engine.transcript(call.secrets)
        )

        def record(_: object) -> Record:
            run = run_of(self._read_history(lambda: True), throwaway.record, call.action, outcome.execution)
            judged = replace(result, status=verdict_of(outcome.execution), run=run)
            return self._book.add(Place(place.branch, str(step)), judged, supersedes)

        return await in_thread(record)


def verdict_of(execution: Execution) -> VerifierStatus:
    if execution.ending != "exited" or not 0 <= execution.exit_code < _CANNOT_RUN:
        return "error"
    return "fail" if execution.exit_code else "pass"


def run_of(
    history: StoredHistory, throwaway: BranchRecord, action: Action, execution: Execution
) -> VerifierRun:
    """Masked now: the record may outlast the steps and the seed that tell what to mask, and it is cut."""
    scrubber = Scrubber(hashed=HashedSecrets(history.hash_secret))
    for each in action, *history.makers(throwaway.base):
        scrubber.learn_action(each)
    for seeded in history.entropy(throwaway):
        scrubber.add_entropy(seeded)
    streams = [history.output(output) or b"" for output in (execution.stdout, execution.stderr)]
    scrubber.seeking = True
    for stream in streams:
        scrubber.learn_text(shortened(stream, 2 * MAX_STREAM_BYTES))  # What is kept, and around the cut.
    stdout, stderr = (shortened(scrubber.mask_bytes(stream), MAX_STREAM_BYTES - 100) for stream in streams)
    return VerifierRun(
        action,
        execution.id,
        execution.exit_code,
        execution.ending,
        execution.started_ns,
        execution.duration_ns,
        execution.networked,
        execution.arrangement,
        execution.fingerprint,
        stdout,
        stderr,
    )
