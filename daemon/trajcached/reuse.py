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

Policy = Literal["confirmed", "deterministic", "first", "never"]
Finding = Literal["new", "agreed", "apart", "diverged"]

_SECOND_NS = 10**9
DAY_NS = 86_400 * _SECOND_NS
_MOST_TRACKS = 4
_MOST_ARRANGEMENTS = 8


class Track(Struct, frozen=True, array_like=True):
    """Executions of one step that agreed with each other. `execution_id` is the one that is served.

    `witnesses` holds the seed mark and starting second of a few of them. `origin` is the key of the store
    that vouches for the track, or empty for this one.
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
    """All that is known of one step key. Tracks are oldest first; runs that were mounted in different ways may
    differ without diverging, and so make several. `divergence` is never cleared.

    Other stores' tracks lie beside this one's, and `disputes` holds the divergences that rest on another store's
    word, with its key. `Index.known` adds up those that are trusted.
    """

    parent: StateId
    action_digest: bytes
    runtime: str = ""
    tracks: tuple[Track, ...] = ()
    divergence: tuple[str, ...] = ()
    unreusable: str = ""
    disputes: tuple[tuple[str, str], ...] = ()


class Verdict(Struct, frozen=True):
    """A hit has a `track`. `runs_needed` is how many executions would give one, or 0 if none would."""

    cause: str
    reason: str
    track: Track | None = None
    runs_needed: int = 0


class Bar(Struct, frozen=True):
    """Why one execution is not recorded. A `lasting` bar will stop the next execution too."""

    reason: str
    lasting: bool = False


RETRY = Verdict("retry", "this rollout already ran this action from this state, so it is a retry")
LIVE = Verdict(
    "live", "processes from an earlier step are still running; end them and steps are reused again"
)
PRIVATE = Verdict(
    "private", "an earlier step of this branch wrote into an entropy region; a fork of it is cached again"
)
MIXED = Verdict("mixed", "an earlier step could not be committed, so the mount holds its changes too")
# The causes that make a step execute whatever has been recorded.
OBSTACLES = ("retry", "live", "private", "mixed", "never", "not deterministic")
_NEVER = Verdict("never", "the reuse policy is `never`")
_EVICTED = Verdict("evicted", "the recorded result has been evicted", runs_needed=1)
_WROTE_ENTROPY = Verdict("entropy", "the step writes into an entropy region, which is private to each branch")
_NETWORKED = Verdict(
    "networked", "the step uses the network, so it is reused only with reuse `first` or a deterministic tool"
)
_NEW = "no earlier run of this step from this state is recorded"
_UNCONFIRMED = Verdict(
    "unconfirmed",
    "one run is recorded, and reuse needs a second that agrees; reuse `first` accepts one",
    runs_needed=1,
)
_TOO_ALIKE = Verdict(
    "unconfirmed",
    "the runs so far agree, but share a clock second or an entropy seed; one more, later, will confirm them",
    runs_needed=1,
)
_LAPSED = Verdict(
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
) -> Verdict | None:
    """Why the step must execute whatever has been recorded."""
    if live:
        return LIVE
    if private:
        return PRIVATE
    if policy == "never":
        if why := invocation.why_not_deterministic:
            return Verdict("not deterministic", f"{why}, so it is reused only with reuse `first`")
        return _NEVER
    return RETRY if retrying and not invocation.deterministic else None


def judge(
    evidence: Evidence | None,
    policy: Policy,
    usable: Callable[[Track], bool],
    now_ns: int,
    *,
    waiting_since_ns: int | None = None,
    drops_entropy_writes: bool = False,
) -> Verdict:
    """Whether the evidence meets the policy. `usable` says if a track's result can be handed out now."""
    if policy == "never":
        return _NEVER
    if evidence is not None and evidence.divergence and policy != "first":
        return Verdict(
            "diverged",
            f"runs of this step have differed ({evidence.divergence[0]}), so only `first` reuses it",
        )
    if evidence is None or not evidence.tracks:
        if evidence is not None and evidence.unreusable:
            return Verdict("unreusable", f"its last run was not recorded: {evidence.unreusable}")
        return Verdict("new", _NEW, runs_needed=2 if policy == "confirmed" else 1)
    if policy == "first":
        track = next(filter(usable, evidence.tracks), None)
    else:
        track = evidence.tracks[-1] if usable(evidence.tracks[-1]) else None
    if track is None:
        return _EVICTED
    if track.wrote_entropy and not drops_entropy_writes:
        return _WROTE_ENTROPY
    if policy == "first":
        return Verdict("first", "reuse `first` accepts any recorded run", track)
    if policy == "deterministic" and len(evidence.tracks) == 1:
        return Verdict("deterministic", "the tool is declared deterministic, and one run is recorded", track)
    if track.networked and policy == "confirmed":
        return _NETWORKED
    if track.confirmed_day == now_ns // DAY_NS:
        return Verdict("confirmed", "two runs of this step from this state agreed", track)
    if waiting_since_ns is not None and track.agreed_ns >= waiting_since_ns:
        return Verdict("agreed", "two runs of this step agreed while this call waited for them", track)
    if track.confirmed_day is not None:
        return _LAPSED
    return _TOO_ALIKE if track.agreed_ns else _UNCONFIRMED


def bar_to_recording(
    execution: Execution,
    *,
    read_entropy: bool,
    disk_may_have_filled: bool,
    left_processes: bool,
    host_changed: bool,
) -> Bar | None:
    if execution.ending != "exited":
        return Bar(_CUT_SHORT[execution.ending])
    if not 0 <= execution.exit_code <= 128:
        return Bar(f"exit code {execution.exit_code} means that a signal ended it")
    if disk_may_have_filled:
        return Bar("it may have found the disk full; free some space on the store's filesystem")
    if left_processes:
        return Bar("it left processes running", lasting=True)
    if read_entropy:
        return Bar("it read an entropy region, whose bytes differ for every branch", lasting=True)
    if execution.networked and execution.exit_code:
        return Bar("it used the network and failed")
    if host_changed:
        return Bar("the host's programs changed while it ran")
    return None


def with_run(
    evidence: Evidence, run: Track, usable: Callable[[Track], bool], now_ns: int
) -> tuple[Evidence, Finding, Track | None]:
    """The evidence after one more execution, what that showed, and the track that it contradicts, if any."""
    [arrangement], [(seed_mark, second)] = run.arrangements, run.witnesses
    own = tuple(track for track in evidence.tracks if not track.origin)
    same = next((track for track in own if track.outcome == run.outcome), None)
    others = tuple(track for track in own if track is not same)
    contradicted = next((track for track in others if arrangement in track.arrangements), None)
    if same is None:
        tracks = (*others, run)
        if len(tracks) > _MOST_TRACKS:
            tracks = (tracks[0], *tracks[2:])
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
            confirmed_day=second * _SECOND_NS // DAY_NS if confirms else None,
        )
        tracks = tuple(agreed if track is same else track for track in own)
        # The last track is the one that is served, so it follows the way that steps are mounted now.
        if not contradicted and not evidence.divergence:
            tracks = (*others, agreed)
    finding: Finding = "diverged" if contradicted else "agreed" if same else "apart" if others else "new"
    earlier = tuple(takewhile(lambda track: track.origin, evidence.tracks))
    later = (track for track in evidence.tracks[len(earlier) :] if track.origin)
    return replace(evidence, tracks=(*earlier, *tracks, *later), unreusable=""), finding, contradicted


def track_of(execution: Execution, outcome: bytes, wrote_entropy: bool) -> Track:
    witness = (execution.seed_mark, execution.started_ns // _SECOND_NS)
    return Track(
        execution.id,
        execution.state,
        outcome,
        (execution.arrangement,),
        (witness,),
        execution.networked,
        wrote_entropy,
        execution.exit_code == 0,
    )
