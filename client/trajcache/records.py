"""What only the caller knows about a rollout: its task and model, why it acted, and how well it did.

Records are only ever added. A correction is a new record that names the old one in `supersedes`.
"""

from typing import Any, Literal

from msgspec import Struct

from trajcache.actions import Action
from trajcache.history import Ending
from trajcache.names import BranchId

Authority = Literal["agent", "runtime", "principal", "external"]
VerifierPlace = Literal["fork", "beside", "files"]
VerifierStatus = Literal["pass", "fail", "indeterminate", "error", "invalidated"]
Timing = Literal["online", "retrospective"]

RECORD_PREFIX = "r-"


class Binding(Struct, frozen=True, omit_defaults=True, tag="binding"):
    """Identities that a rollout ran under, such as `task`, `model`, `harness` and `decoding`.

    A value is any JSON. None says that there was no such thing, which differs from not knowing.
    """

    values: dict[str, Any]


class Decision(Struct, frozen=True, omit_defaults=True, tag="decision"):
    """One call of the model, which caused `steps` steps from its target on.

    `view` is all that the actor saw, and `runtime_view` what only the harness knew. With `continues`, the id
    of an earlier decision, `view` holds only the messages that follow that one's view.
    `reply` is the model's assistant message as it was emitted; `message` is for an answer of text alone.
    `proposal` is for an action that never ran, and `denied` says why it was turned down.
    `caused_by` names earlier records, such as a delegate's outcome, or outside events, such as a callback.
    """

    actor: str = "agent"
    view: Any = None
    reconstructed: bool = False
    runtime_view: Any = None
    read_set: tuple[str, ...] = ()
    message: str = ""
    reasoning_summary: str = ""
    proposal: Any = None
    denied: str = ""
    caused_by: tuple[str, ...] = ()
    reply: Any = None
    steps: int = 1
    continues: str = ""
    prompt_token_ids: tuple[int, ...] = ()
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


class Outcome(Struct, frozen=True, omit_defaults=True, tag="outcome"):
    """One party's claim about how a rollout went. `reason` says why it ended."""

    status: str
    authority: Authority
    producer: str = "caller"
    terminal: bool = True
    reason: str = ""
    budget: Any = None
    value: Any = None
    evidence: tuple[str, ...] = ()


class VerifierRun(Struct, frozen=True):
    """A verifier's command and its receipt. The output is kept here, as its branch was thrown away.

    Its `place` was a full `fork` of the rollout, `beside` the rollout's own processes, or on the `files` of a
    rollout whose processes were not to be had.
    """

    action: Action
    execution_id: str
    exit_code: int
    ending: Ending
    started_ns: int
    duration_ns: int
    networked: bool
    arrangement: str
    fingerprint: bytes
    stdout: bytes
    stderr: bytes
    place: VerifierPlace = "fork"


class VerifierResult(Struct, frozen=True, omit_defaults=True, tag="verifier_result"):
    """One property checked on one state. `run` is None for a check that the caller made and reported."""

    verifier: str
    version: str
    checked_property: str
    status: VerifierStatus
    output: Any = None
    evidence: tuple[str, ...] = ()
    state: str = ""
    run: VerifierRun | None = None


class Reward(Struct, frozen=True, omit_defaults=True, tag="reward"):
    """A policy's reading of outcomes, verifier results or other rewards, whose record ids are `sources`.

    It belongs to the whole rollout, or with `per_step` to one step. It is never spread over steps.
    """

    policy: str
    version: str
    value: Any
    sources: tuple[str, ...]
    producer: str = "caller"
    signal_type: str = "scalar"
    aggregation: str = "none"
    timing: Timing | None = None
    per_step: bool = False


Body = Binding | Decision | Outcome | VerifierResult | Reward


class Record(Struct, frozen=True):
    """A body as it was filed. `step` counts from the start of the rollout; 0 is the base state."""

    id: str
    branch: BranchId
    step: int
    sequence: int
    time_ns: int
    body: Body
    supersedes: str = ""

    @property
    def kind(self) -> str:
        return str(self.body.__struct_config__.tag)


def citations(body: Body) -> tuple[str, ...]:
    """Everything that a body refers to: record ids, and free text for evidence kept elsewhere."""
    match body:
        case Decision():
            return body.caused_by
        case Outcome() | VerifierResult():
            return body.evidence
        case Reward():
            return body.sources
    return ()
