"""Runs a verifier on a step of a rollout, and records its result."""

from contextlib import suppress

from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.bundle.credentials import Scrubber
from trajcache.bundle.hashed_secrets import HashedSecrets
from trajcache.bundle.step_nodes import MAX_STREAM_BYTES
from trajcache.bundle.values import shortened
from trajcache.history import BranchRecord, Execution
from trajcache.records import Record, VerifierPlace, VerifierResult, VerifierRun, VerifierStatus
from trajcached.base.waiting import in_thread
from trajcached.cache.calls import Call
from trajcached.cache.outputs import Transcript
from trajcached.execution.engine import Engine
from trajcached.operations.rollouts import Rollouts, Taken
from trajcached.operations.targets import Target
from trajcached.records.book import Place, RecordBook, step_of
from trajcached.records.history import HistoryReader, StoredHistory
from trajcached.sandbox.criu import NotExact
from trajcached.tables.branches import Branch, Branches

_RAN_BESIDE = "a verifier ran beside them"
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
        call, transcript = replace(call, owner="verifier"), self._engine.transcript(call.secrets)
        (outcome, throwaway), where = await self._run_at(branch, step, call, transcript)
        step = throwaway.record.forked_at  # the processes' last writes may have made one more

        def record(_: object) -> Record:
            seeded = branch if where == "beside" else throwaway
            run = run_of(self._read_history(lambda: True), seeded.record, call.action, outcome.execution)
            judged = replace(result, status=verdict_of(outcome.execution), run=replace(run, place=where))
            return self._book.add(Place(place.branch, str(step)), judged, supersedes)

        return await in_thread(record)

    async def _run_at(
        self, branch: Branch, step: int, call: Call, transcript: Transcript
    ) -> tuple[Taken, VerifierPlace]:
        """As close to the rollout's processes as can be."""
        with suppress(NotExact):
            point, copy = self._branches.point(branch, step), None
            if step == branch.record.length and branch.live_since is not None:
                point, copy = await self._rollouts.copy_processes(
                    branch, may_store=False, must_be_unmoved=True
                ) or (point, None)
            if point.live_since is not None and not copy:
                self._rollouts.check_has_memory(point)
            if point.live_since is not None:
                return await self._rollouts.exec_on_copy(point, copy, call, transcript), "fork"
        if step == branch.record.length and branch.live_since is not None:
            if taken := await self._rollouts.exec_beside(branch, call, transcript, _RAN_BESIDE):
                return taken, "beside"
            branch = self._branches.get(branch.record.id)
            step = step if self._branches.has_acted(branch, step) else branch.record.length
        point = self._branches.point(branch, None if step == branch.record.length else step)
        is_whole = point.live_since is None and not point.lost
        files = Target(self._rollouts.without_processes(point))
        return await self._rollouts.exec(files, call, transcript), "fork" if is_whole else "files"


def verdict_of(execution: Execution) -> VerifierStatus:
    if execution.ending != "exited" or not 0 <= execution.exit_code < _CANNOT_RUN:
        return "error"
    return "fail" if execution.exit_code else "pass"


def run_of(
    history: StoredHistory, seeded_by: BranchRecord, action: Action, execution: Execution
) -> VerifierRun:
    """Masked now: the record may outlast the steps and the seed that tell what to mask, and it is cut."""
    scrubber = Scrubber(hashed=HashedSecrets(history.hash_secret))
    for each in action, *history.makers(execution.parent):
        scrubber.learn_action(each)
    for seeded in history.entropy(seeded_by):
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
