"""From a verifier's execution to its result."""

from trajcache.actions import Action
from trajcache.bundle.credentials import Scrubber
from trajcache.bundle.hashed_secrets import HashedSecrets
from trajcache.bundle.step_nodes import MAX_STREAM_BYTES
from trajcache.bundle.values import shortened
from trajcache.history import BranchRecord, Execution
from trajcache.records import Verdict, VerifierRun
from trajcached.records.history import StoredHistory

_CANNOT_RUN = 126  # From here up, the shell could not run the command, or a signal ended it.


def verdict_of(execution: Execution) -> Verdict:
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
