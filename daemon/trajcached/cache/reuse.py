"""When a result is reused. Every rule is decided here, from plain values, with the words that explain it."""

from collections.abc import Callable
from itertools import takewhile
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Reuse
from trajcache.history import Execution
from trajcache.names import StateId
from trajcache.tools import Invocation
from trajcache.tools.nondeterminism import Signs
from trajcached.base.clock import DAY_NS, SECOND_NS
from trajcached.sandbox import Finish

Policy = Literal["safe", "confirmed", "deterministic", "first", "never"]
# Why a step was or was not reused, in a word. Events and metrics count these.
Cause = Literal[
    "first", "deterministic", "plain", "confirmed", "agreed",
    "new", "unconfirmed", "lapsed", "diverged", "evicted", "unreusable", "entropy", "networked",
    "not plain", "waited", "timer", "failing",
    "retry", "live", "private", "mixed", "never", "not deterministic",
    "put", "commit", "external",
]  # fmt: skip
Finding = Literal["new", "agreed", "apart", "diverged"]
# Why runs that agree may say nothing of the next one. The first release did not look, so its runs are unchecked.
Doubt = Literal["", "waited", "timer", "unchecked"]

# A wait shorter than this may be the disk's, or another step's turn on the processor.
_LONGEST_UNNOTICED_WAIT_NS = SECOND_NS // 2
_TIMED_OUT_EXIT_CODE = 124
# Once this many runs have agreed, a confirmed step is audited no more often than any other.
_THICK_EVIDENCE_RUNS = 50
_MOST_VARIANTS = 4
_MOST_ARRANGEMENTS = 8


class Variant(Struct, frozen=True, array_like=True):
    """Executions of one step that agreed with each other. `execution_id` is the one that is served.

    `witnesses` holds the seed mark and starting second of a few of them. `origin` is the key of the store
    that vouches for the variant, or empty for this one. `plain_runs` is as in `Plainness`. `volatile` is the digest
    of the patterns that the latest agreement rests on, if it rests on any.
    """

    execution_id: str
    state: StateId
    outcome: bytes
    arrangements: tuple[str, ...]
    witnesses: tuple[tuple[bytes, int], ...]
    networked: bool
    wrote_entropy: bool
    succeeded: bool
    agreed_ns: int = 0
    confirmed_day: int | None = None
    origin: str = ""
    doubt: Doubt = "unchecked"
    plain_runs: int = 0
    volatile: bytes = b""
    runs: int = 1


class Evidence(Struct, frozen=True, array_like=True):
    """All that is known of one step key. Variants are oldest first; runs that were mounted in different ways may
    differ without diverging, and so make several. `divergence` stands for good or, if `diverged_under` is the
    digest of the tool's volatile patterns, until those change.

    Other stores' variants lie beside this one's, and `disputes` holds the divergences that rest on another store's
    word, with its key. `Index.known` adds up those that are trusted.
    """

    parent: StateId
    action_digest: bytes
    runtime: str = ""
    variants: tuple[Variant, ...] = ()
    divergence: tuple[str, ...] = ()
    unreusable: str = ""
    disputes: tuple[tuple[str, str], ...] = ()
    diverged_under: bytes = b""


class Plainness(Struct, frozen=True):
    """Of one command in `state`. `runs` must agree before it is reused, or else `why_not` says why it is not plain.

    `piped` names the programs that run side by side.
    """

    runs: int = 0
    why_not: str = ""
    piped: tuple[str, ...] = ()
    state: StateId | None = None


UNJUDGED = Plainness()


class Judgement(Struct, frozen=True):
    """A hit has a `variant`. `runs_needed` is how many executions would give one, or 0 if none would."""

    cause: Cause
    reason: str
    variant: Variant | None = None
    runs_needed: int = 0


class NotRecorded(Struct, frozen=True):
    """Why one execution is not recorded. A `lasting` reason will stop the next execution too."""

    reason: str
    lasting: bool = False
    # Nothing went wrong: it left something outside the state, or began beside such.
    is_for_leftovers: bool = False


RETRY = Judgement("retry", "this rollout already ran this action from this state, so it is a retry")
LIVE = Judgement(
    "live", "processes from an earlier step are still running; end them and steps are reused again"
)
PRIVATE = Judgement(
    "private", "an earlier step of this branch wrote into an entropy region; a fork of it is cached again"
)
VOLATILE = Judgement(
    "private", "this branch has files in /dev/shm or /dev, or edits in /etc, which are no part of its state"
)
MIXED = Judgement("mixed", "an earlier step could not be committed, so the mount holds its changes too")
# The causes that make a step execute whatever has been recorded.
OBSTACLES: tuple[Cause, ...] = ("retry", "live", "private", "mixed", "never", "not deterministic")
# Those that more runs do not cure.
_LASTING: tuple[Cause, ...] = ("diverged", "entropy", "networked", "not plain", "waited", "timer")
_NEVER = Judgement("never", "the reuse policy is `never`")
_EVICTED = Judgement("evicted", "the recorded result has been evicted", runs_needed=1)
_WROTE_ENTROPY = Judgement(
    "entropy", "the step writes into an entropy region or /dev/shm, which is private to each branch"
)
_NETWORKED = Judgement(
    "networked", "the step uses the network, so it is reused only with reuse `first` or a deterministic tool"
)
_NEW = "no earlier run of this step from this state is recorded"
_UNCONFIRMED = Judgement(
    "unconfirmed",
    "one run is recorded, and reuse needs a second that agrees; reuse `first` accepts one",
    runs_needed=1,
)
_TOO_ALIKE = Judgement(
    "unconfirmed",
    "the runs so far agree, but share a clock second or an entropy seed; one more, later, will confirm them",
    runs_needed=1,
)
_LAPSED = Judgement(
    "lapsed",
    "the step last ran on another UTC date; one more run that agrees renews its result",
    runs_needed=1,
)
_UNCHECKED = Judgement(
    "unconfirmed", "its runs were recorded under other rules; one more that agrees will do", runs_needed=1
)
_PATTERNS_CHANGED = Judgement(
    "unconfirmed", "its tool's volatile patterns have changed since its runs were compared", runs_needed=1
)
_FAILING = Judgement("failing", "it is recorded as failing, and a recipe's failing step always runs again")
_DOUBTED = {
    "waited": Judgement("waited", "the step spent most of its time waiting, so only `first` reuses it"),
    "timer": Judgement("timer", "a timer may have ended the step, so only `first` reuses it"),
}
_CUT_SHORT = {
    "timeout": "it ran out of time",
    "cancelled": "it was cancelled",
    "memory": "it ran out of memory",
    "processes": "it reached its limit of processes",
    "disk": "it ran out of disk or reached its limit of bytes written",
    "output": "it reached its limit of output",
    "fault": "its sandbox failed",
}


def policy_for(asked: Reuse | None, invocation: Invocation, default: Reuse) -> Policy:
    """The nearest setting wins. A tool that is not deterministic counts as the tool saying `never`."""
    if invocation.deterministic is False:
        return "first" if asked == "first" else "never"
    nearest = asked or invocation.reuse or default
    return "deterministic" if nearest in ("safe", "confirmed") and invocation.deterministic else nearest


def name_may_stand_in(policy: Policy, asked: Reuse | None, invocation: Invocation) -> bool:
    """Whether a recipe may skip the step when its name is a hit.

    A read that is not deterministic still changes nothing. But one that someone marked `never` is a check.
    """
    if policy != "never":
        return True
    is_unsteady_read = (invocation.mutates, invocation.deterministic) == (False, False)
    return is_unsteady_read and (asked or invocation.reuse) != "never"


def obstacle(policy: Policy, invocation: Invocation, *, live: bool, private: bool) -> Judgement | None:
    """Why the step must execute whatever has been recorded."""
    if live:
        return LIVE
    if private:
        return PRIVATE
    if policy == "never":
        if why := invocation.why_not_deterministic:
            return Judgement("not deterministic", f"{why}, so it is reused only with reuse `first`")
        return _NEVER
    return None


def repeat_is_a_retry(judgement: Judgement, invocation: Invocation, plain: Plainness) -> bool:
    """A rollout that repeats a step hopes for another outcome, unless there can be none."""
    plain_runs = judgement.variant.plain_runs if judgement.variant else plain.runs
    return not (invocation.deterministic or plain_runs == 1 or judgement.cause == "not plain")


def stands_diverged(evidence: Evidence, volatile: bytes) -> bool:
    return bool(evidence.divergence) and evidence.diverged_under in (b"", volatile)


def judge(
    evidence: Evidence | None,
    policy: Policy,
    usable: Callable[[Variant], bool],
    now_ns: int,
    *,
    volatile: bytes = b"",
    plain: Plainness = UNJUDGED,
    waiting_since_ns: int | None = None,
    drops_entropy_writes: bool = False,
    must_succeed: bool = False,
) -> Judgement:
    """Whether the evidence meets the policy. `usable` says if a variant's result can be handed out now.

    `volatile` is the digest of the tool's patterns. `plain` only explains a miss: a hit needs a run that was
    recorded as plain, so that it costs no look at the command or the state.
    """
    if policy == "never":
        return _NEVER
    if policy == "safe" and plain.why_not:
        return _not_plain(plain, judge(evidence, "confirmed", usable, now_ns, volatile=volatile))
    if evidence is not None and evidence.divergence and policy != "first":
        if not stands_diverged(evidence, volatile):
            return _PATTERNS_CHANGED
        reason = f"runs of this step have differed ({evidence.divergence[0]}), so only `first` reuses it"
        return Judgement("diverged", reason)
    if evidence is None or not evidence.variants:
        if evidence is not None and evidence.unreusable:
            return Judgement("unreusable", f"its last run was not recorded: {evidence.unreusable}")
        return Judgement("new", _NEW, runs_needed=(plain.runs or 2) if policy in ("safe", "confirmed") else 1)
    offered = evidence.variants if policy == "first" else evidence.variants[-1:]
    if must_succeed and not (offered := tuple(variant for variant in offered if variant.succeeded)):
        return _FAILING
    if (variant := next(filter(usable, offered), None)) is None:
        return _EVICTED
    if variant.wrote_entropy and not drops_entropy_writes:
        return _WROTE_ENTROPY
    if policy == "first":
        return Judgement("first", "reuse `first` accepts any recorded run", variant)
    if policy == "deterministic" and len(evidence.variants) == 1:
        return Judgement(
            "deterministic", "the tool is declared deterministic, and one run is recorded", variant
        )
    if variant.plain_runs == 1:
        if max(second for _, second in variant.witnesses) * SECOND_NS // DAY_NS != now_ns // DAY_NS:
            return _LAPSED
        return Judgement("plain", "it is a plain command, and one run is recorded", variant)
    if policy == "safe" and not variant.plain_runs:
        return Judgement("not plain", "its recorded run was not that of a plain command, or it wrote files")
    if policy != "deterministic" and (miss := _why_agreement_is_no_proof(variant, volatile)):
        return miss
    if variant.confirmed_day == now_ns // DAY_NS:
        return Judgement("confirmed", "two runs of this step from this state agreed", variant)
    if waiting_since_ns is not None and variant.agreed_ns >= waiting_since_ns:
        return Judgement("agreed", "two runs of this step agreed while this call waited for them", variant)
    if variant.confirmed_day is not None:
        return _LAPSED
    return _TOO_ALIKE if variant.agreed_ns else _UNCONFIRMED


def _not_plain(plain: Plainness, if_confirmed: Judgement) -> Judgement:
    if if_confirmed.cause in ("unreusable", "entropy"):
        advice = if_confirmed.reason
    elif if_confirmed.cause in _LASTING:
        advice = f"also, {if_confirmed.reason}"
    else:
        advice = "reuse `confirmed` reuses it once two runs agree"
    return Judgement("not plain", f"it is not a plain command: {plain.why_not}; {advice}")


def _why_agreement_is_no_proof(variant: Variant, volatile: bytes) -> Judgement | None:
    if variant.networked:
        return _NETWORKED
    if variant.doubt:
        return _DOUBTED.get(variant.doubt, _UNCHECKED)
    return _PATTERNS_CHANGED if variant.volatile not in (b"", volatile) else None


def doubt_about(signs: Signs, exit_code: int, duration_ns: int, busy_ns: int | None) -> Doubt:
    """Whether a run's outcome may owe more to time than to its state. Another runtime gives no `busy_ns`."""
    if exit_code == _TIMED_OUT_EXIT_CODE or duration_ns >= signs.timer_seconds * SECOND_NS:
        return "timer"
    if busy_ns is None:
        return "waited" if signs.sleeps else ""
    unnoticed_ns = 0 if signs.sleeps else _LONGEST_UNNOTICED_WAIT_NS
    return "waited" if duration_ns - busy_ns > max(busy_ns, unnoticed_ns) else ""


def could_be_reused(policy: Policy, plain: Plainness, miss: Judgement, doubt: Doubt, networked: bool) -> bool:
    """Whether a run that is recorded may ever stand in for another under this policy."""
    if policy == "never" or miss.cause in ("retry", "diverged") or (policy == "safe" and not plain.runs):
        return False
    return policy in ("first", "deterministic") or not (doubt or networked)


def audit_weight(judgement: Judgement) -> float:
    """How many times more often than others a hit is run again. Agreement alone is thin evidence at first."""
    if judgement.variant is None or judgement.cause not in ("confirmed", "agreed"):
        return 1
    return max(1, _THICK_EVIDENCE_RUNS / judgement.variant.runs)


def why_not_recorded(
    finish: Finish,
    *,
    read_entropy: bool,
    disk_may_have_filled: bool,
    host_changed: bool,
) -> NotRecorded | None:
    if finish.ending != "exited":
        return NotRecorded(_CUT_SHORT[finish.ending])
    if not 0 <= finish.exit_code <= 128:
        return NotRecorded(f"exit code {finish.exit_code} means that a signal ended it")
    if finish.cap_reached:
        return NotRecorded(
            f"the kernel killed a process or refused a fork at its cap on {finish.cap_reached}"
        )
    if disk_may_have_filled:
        return NotRecorded("it may have found the disk full; free some space on the store's filesystem")
    if read_entropy:
        return NotRecorded("it read an entropy region, whose bytes differ for every branch", lasting=True)
    if finish.networked and finish.exit_code:
        return NotRecorded("it used the network and failed")
    if host_changed:
        return NotRecorded("the host's programs changed while it ran")
    # These come last: a recipe that keeps its processes forgives them, but nothing above.
    if finish.disturbed:
        return NotRecorded(finish.disturbed, is_for_leftovers=True)
    if finish.processes_left:
        return NotRecorded("it left processes running", lasting=True, is_for_leftovers=True)
    return None


def with_run(
    evidence: Evidence, run: Variant, usable: Callable[[Variant], bool], now_ns: int
) -> tuple[Evidence, Finding, Variant | None]:
    """The evidence after one more execution, what that showed, and the variant that it contradicts, if any."""
    [arrangement], [(seed_mark, second)] = run.arrangements, run.witnesses
    own = tuple(variant for variant in evidence.variants if not variant.origin)
    same = next((variant for variant in own if variant.outcome == run.outcome), None)
    others = tuple(variant for variant in own if variant is not same)
    contradicted = next(
        (each for each in others if arrangement in each.arrangements or each.plain_runs), None
    )
    if same is None:
        variants = (*others, run)
        if len(variants) > _MOST_VARIANTS:
            variants = (variants[0], *variants[2:])
    else:
        independent = any(mark != seed_mark and at != second for mark, at in same.witnesses)
        confirms = independent or same.confirmed_day is not None
        served = same if usable(same) else run
        agreed = replace(
            served,
            arrangements=tuple(dict.fromkeys((arrangement, *same.arrangements)))[:_MOST_ARRANGEMENTS],
            witnesses=(*same.witnesses[:3], (seed_mark, second)),
            networked=same.networked or run.networked,
            wrote_entropy=same.wrote_entropy or run.wrote_entropy,
            agreed_ns=now_ns,
            confirmed_day=second * SECOND_NS // DAY_NS if confirms else None,
            # A busy machine can make any step wait, so one run without doubt speaks for those that agree with it.
            doubt=same.doubt and run.doubt,
            plain_runs=run.plain_runs or same.plain_runs,
            volatile=run.volatile,
            runs=same.runs + 1 if same.volatile in (b"", run.volatile) else 2,
        )
        variants = tuple(agreed if variant is same else variant for variant in own)
        # The last variant is the one that is served, so it follows the way that steps are mounted now.
        if not contradicted and not evidence.divergence:
            variants = (*others, agreed)
    finding: Finding = "diverged" if contradicted else "agreed" if same else "apart" if others else "new"
    earlier = tuple(takewhile(lambda variant: variant.origin, evidence.variants))
    later = (variant for variant in evidence.variants[len(earlier) :] if variant.origin)
    return replace(evidence, variants=(*earlier, *variants, *later), unreusable=""), finding, contradicted


def variant_of(
    execution: Execution, outcome: bytes, wrote_entropy: bool, doubt: Doubt, plain_runs: int
) -> Variant:
    witness = (execution.seed_mark, execution.started_ns // SECOND_NS)
    return Variant(
        execution.id,
        execution.state,
        outcome,
        # Each kept mount has a past of its own. If that excused a difference, no flaky step would be caught.
        (execution.arrangement.partition("+kept")[0],),
        (witness,),
        execution.networked,
        wrote_entropy,
        execution.exit_code == 0,
        doubt=doubt,
        plain_runs=plain_runs,
    )
