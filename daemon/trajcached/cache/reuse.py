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
from trajcached.base.clock import DAY_NS, SECOND_NS

Policy = Literal["confirmed", "deterministic", "first", "never"]
# Why a step was or was not reused, in a word. Events and metrics count these.
Cause = Literal[
    "first", "deterministic", "confirmed", "agreed",
    "new", "unconfirmed", "lapsed", "diverged", "evicted", "unreusable", "entropy", "networked",
    "retry", "live", "private", "mixed", "never", "not deterministic",
    "put", "commit", "external",
]  # fmt: skip
Finding = Literal["new", "agreed", "apart", "diverged"]

_MOST_VARIANTS = 4
_MOST_ARRANGEMENTS = 8


class Variant(Struct, frozen=True, array_like=True):
    """Executions of one step that agreed with each other. `execution_id` is the one that is served.

    `witnesses` holds the seed mark and starting second of a few of them. `origin` is the key of the store
    that vouches for the variant, or empty for this one.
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


class Evidence(Struct, frozen=True, array_like=True):
    """All that is known of one step key. Variants are oldest first; runs that were mounted in different ways may
    differ without diverging, and so make several. `divergence` is never cleared.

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


RETRY = Judgement("retry", "this rollout already ran this action from this state, so it is a retry")
LIVE = Judgement(
    "live", "processes from an earlier step are still running; end them and steps are reused again"
)
PRIVATE = Judgement(
    "private", "an earlier step of this branch wrote into an entropy region; a fork of it is cached again"
)
MIXED = Judgement("mixed", "an earlier step could not be committed, so the mount holds its changes too")
# The causes that make a step execute whatever has been recorded.
OBSTACLES: tuple[Cause, ...] = ("retry", "live", "private", "mixed", "never", "not deterministic")
_NEVER = Judgement("never", "the reuse policy is `never`")
_EVICTED = Judgement("evicted", "the recorded result has been evicted", runs_needed=1)
_WROTE_ENTROPY = Judgement(
    "entropy", "the step writes into an entropy region, which is private to each branch"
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
    "the step was confirmed on another UTC date; one more run that agrees renews that",
    runs_needed=1,
)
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
    return "deterministic" if nearest == "confirmed" and invocation.deterministic else nearest


def name_may_stand_in(policy: Policy, asked: Reuse | None, invocation: Invocation) -> bool:
    """Whether a recipe may skip the step when its name is a hit.

    A read that is not deterministic still changes nothing. But one that someone marked `never` is a check.
    """
    if policy != "never":
        return True
    is_unsteady_read = (invocation.mutates, invocation.deterministic) == (False, False)
    return is_unsteady_read and (asked or invocation.reuse) != "never"


def obstacle(
    policy: Policy, invocation: Invocation, *, live: bool, private: bool, retrying: bool
) -> Judgement | None:
    """Why the step must execute whatever has been recorded."""
    if live:
        return LIVE
    if private:
        return PRIVATE
    if policy == "never":
        if why := invocation.why_not_deterministic:
            return Judgement("not deterministic", f"{why}, so it is reused only with reuse `first`")
        return _NEVER
    return RETRY if retrying and not invocation.deterministic else None


def judge(
    evidence: Evidence | None,
    policy: Policy,
    usable: Callable[[Variant], bool],
    now_ns: int,
    *,
    waiting_since_ns: int | None = None,
    drops_entropy_writes: bool = False,
) -> Judgement:
    """Whether the evidence meets the policy. `usable` says if a variant's result can be handed out now."""
    if policy == "never":
        return _NEVER
    if evidence is not None and evidence.divergence and policy != "first":
        return Judgement(
            "diverged",
            f"runs of this step have differed ({evidence.divergence[0]}), so only `first` reuses it",
        )
    if evidence is None or not evidence.variants:
        if evidence is not None and evidence.unreusable:
            return Judgement("unreusable", f"its last run was not recorded: {evidence.unreusable}")
        return Judgement("new", _NEW, runs_needed=2 if policy == "confirmed" else 1)
    if policy == "first":
        variant = next(filter(usable, evidence.variants), None)
    else:
        variant = evidence.variants[-1] if usable(evidence.variants[-1]) else None
    if variant is None:
        return _EVICTED
    if variant.wrote_entropy and not drops_entropy_writes:
        return _WROTE_ENTROPY
    if policy == "first":
        return Judgement("first", "reuse `first` accepts any recorded run", variant)
    if policy == "deterministic" and len(evidence.variants) == 1:
        return Judgement(
            "deterministic", "the tool is declared deterministic, and one run is recorded", variant
        )
    if variant.networked and policy == "confirmed":
        return _NETWORKED
    if variant.confirmed_day == now_ns // DAY_NS:
        return Judgement("confirmed", "two runs of this step from this state agreed", variant)
    if waiting_since_ns is not None and variant.agreed_ns >= waiting_since_ns:
        return Judgement("agreed", "two runs of this step agreed while this call waited for them", variant)
    if variant.confirmed_day is not None:
        return _LAPSED
    return _TOO_ALIKE if variant.agreed_ns else _UNCONFIRMED


def why_not_recorded(
    execution: Execution,
    *,
    read_entropy: bool,
    disk_may_have_filled: bool,
    left_processes: bool,
    host_changed: bool,
) -> NotRecorded | None:
    if execution.ending != "exited":
        return NotRecorded(_CUT_SHORT[execution.ending])
    if not 0 <= execution.exit_code <= 128:
        return NotRecorded(f"exit code {execution.exit_code} means that a signal ended it")
    if disk_may_have_filled:
        return NotRecorded("it may have found the disk full; free some space on the store's filesystem")
    if left_processes:
        return NotRecorded("it left processes running", lasting=True)
    if read_entropy:
        return NotRecorded("it read an entropy region, whose bytes differ for every branch", lasting=True)
    if execution.networked and execution.exit_code:
        return NotRecorded("it used the network and failed")
    if host_changed:
        return NotRecorded("the host's programs changed while it ran")
    return None


def with_run(
    evidence: Evidence, run: Variant, usable: Callable[[Variant], bool], now_ns: int
) -> tuple[Evidence, Finding, Variant | None]:
    """The evidence after one more execution, what that showed, and the variant that it contradicts, if any."""
    [arrangement], [(seed_mark, second)] = run.arrangements, run.witnesses
    own = tuple(variant for variant in evidence.variants if not variant.origin)
    same = next((variant for variant in own if variant.outcome == run.outcome), None)
    others = tuple(variant for variant in own if variant is not same)
    contradicted = next((variant for variant in others if arrangement in variant.arrangements), None)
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
        )
        variants = tuple(agreed if variant is same else variant for variant in own)
        # The last variant is the one that is served, so it follows the way that steps are mounted now.
        if not contradicted and not evidence.divergence:
            variants = (*others, agreed)
    finding: Finding = "diverged" if contradicted else "agreed" if same else "apart" if others else "new"
    earlier = tuple(takewhile(lambda variant: variant.origin, evidence.variants))
    later = (variant for variant in evidence.variants[len(earlier) :] if variant.origin)
    return replace(evidence, variants=(*earlier, *variants, *later), unreusable=""), finding, contradicted


def variant_of(execution: Execution, outcome: bytes, wrote_entropy: bool) -> Variant:
    witness = (execution.seed_mark, execution.started_ns // SECOND_NS)
    return Variant(
        execution.id,
        execution.state,
        outcome,
        (execution.arrangement,),
        (witness,),
        execution.networked,
        wrote_entropy,
        execution.exit_code == 0,
    )
