"""The reference serialization of Agent Trajectory v0.1. Field order matters: the digest depends on it."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from trajcache.bundle.times import normal_time
from trajcache.errors import InvalidInput

SPEC_VERSION = "0.1"
CORE, EVALUATION, TRAINING = PROFILES = ("AT-Core", "AT-Evaluation", "AT-Training")
CANONICALIZATION = "morphz-at-json-struct-order-v1"
EXTENSION = "dev.trajcache/v1"

REDACTED = "[REDACTED]"
UNAVAILABLE = "[UNAVAILABLE]"
OUTSIDE_SCOPE = "referenced_outside_scope"

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Closure = Literal["complete", "partial", "open"]


class Closed(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """An object with no other keys: the digest would not cover them."""


class Source(Closed):
    implementation: Text
    exporter_version: Text
    authority_domain: Text
    first_sequence: Count | None = None
    last_sequence: Count | None = None


class Scope(Closed, kw_only=True):
    context_id: Text
    objective_id: Text | None = None
    activation_id: Text | None = None
    selection: Text
    event_count: Count


class Completeness(Closed):
    status: Closure
    reason: str
    material_omissions: list[str]


class State(Closed):
    state_id: Text
    context_id: Text
    context_revision: Count
    availability: Text
    source_event_id: Text
    delta: Any = None


class ExternalParent(Closed):
    relation: Text
    source_id: Text
    availability: Text


class Node(Closed, kw_only=True):
    node_id: Text
    kind: Text
    source_event_id: Text
    sequence: Count | None = None
    timestamp: str
    actor: str
    authority_class: Text
    topic: Text
    status: Text
    state_before: Text | None = None
    state_after: Text | None = None
    external_parents: tuple[ExternalParent, ...]
    payload: Any = None

    def __post_init__(self) -> None:
        self.timestamp = normal_time(self.timestamp)


class Edge(Closed):
    edge_id: Text
    cause: Text = field(name="from")
    effect: Text = field(name="to")
    relation: Text


class OutcomeRow(Closed):
    outcome_id: Text
    scope: Text
    producer: str
    authority_class: Text
    status: Text
    terminal: bool
    evidence_refs: list[str]
    asserted_at_node: Text
    value: Any = None


class VerifierResultRow(Closed):
    verifier_result_id: Text
    verifier: Text
    verifier_version: Text
    checked_property: Text
    evidence_refs: list[str]
    status: Literal["pass", "fail", "indeterminate", "error", "invalidated"]
    output: Any
    asserted_at_node: Text


class RewardRecord(Closed):
    reward_id: Text
    policy: Text
    policy_version: Text
    sources: Annotated[list[str], Meta(min_length=1)]
    scope: Text
    attribution_target: Text
    signal_type: Text
    value: Any
    aggregation: Text
    producer: str
    created_at: str
    timing: Literal["online", "retrospective"]

    def __post_init__(self) -> None:
        self.created_at = normal_time(self.created_at)


class Transform(Closed):
    exporter: Text
    operations: list[str]


class Disclosure(Closed):
    private_reasoning: Text
    user_content: Text
    raw_event_payloads: Text
    redacted_fields: list[str]


class Rights(Closed):
    retention: bool
    local_evaluation: bool
    hosted_evaluation: bool
    training: bool
    redistribution_original: bool
    redistribution_transformed: bool

    @classmethod
    def only(cls, names: Iterable[str]) -> "Rights":
        wanted = {name.replace("-", "_") for name in names}
        if unknown := sorted(wanted.difference(RIGHTS)):
            raise InvalidInput(f"{unknown[0]!r} is not a right; choose from {', '.join(RIGHTS)}")
        return cls(*(name in wanted for name in RIGHTS))

    @classmethod
    def default_and(cls, names: Iterable[str] = ()) -> "Rights":
        return cls.only(["retention", "local_evaluation", *names])

    @property
    def granted(self) -> list[str]:
        return [name for name in RIGHTS if getattr(self, name)]


RIGHTS = Rights.__struct_fields__


class Integrity(Closed):
    status: Literal["not_provided", "digest_provided"]
    algorithm: Text
    canonicalization: Text
    digest: Text | None = None


UNSEALED = Integrity("not_provided", "sha256", CANONICALIZATION)


class Bundle(Closed):
    spec_version: str
    profiles: list[str]
    trajectory_id: Text
    source: Source
    scope: Scope
    completeness: Completeness
    bindings: dict[str, list[str]]
    states: Sequence[State]
    nodes: Sequence[Node]
    edges: Sequence[Edge]
    outcomes: Sequence[OutcomeRow]
    verifier_results: Sequence[VerifierResultRow]
    reward_records: Sequence[RewardRecord]
    transform: Transform
    disclosure: Disclosure
    rights: Rights
    integrity: Integrity
    extensions: dict[str, Any]


class Field(Closed):
    role: Text
    loss: Literal["included", "excluded"]
    availability: Text
    value: Any


class Transition(Closed):
    transition_id: Text
    source_node_id: Text
    state_view: Field
    action_target: Field
    environment_outputs: list[Field]
    reward_refs: list[str]


class Episode(Closed):
    episode_version: str
    episode_id: Text
    source_trajectory_id: Text
    selection: Text
    termination: Closure
    transitions: Sequence[Transition]
    reward_refs: list[str]
    rights: Rights
    integrity: Integrity


Document = Bundle | Episode

# The collections that grow with a history. They are read and written a few rows at a time.
ROWS: dict[str, type[Closed]] = {
    "states": State,
    "nodes": Node,
    "edges": Edge,
    "outcomes": OutcomeRow,
    "verifier_results": VerifierResultRow,
    "reward_records": RewardRecord,
    "transitions": Transition,
}


class Lineage(Struct):
    """What a derived Bundle says of the one it was made from."""

    trajectory_id: str
    digest: str | None
    completeness: Closure
    rights: Rights


class Notes(Struct, omit_defaults=True):
    """Our extension. A reader that ignores it still reads the Bundle correctly.

    `rollouts` maps each branch that is a rollout of its own to its last node.
    """

    identifiers: dict[str, str] = {}
    rollouts: dict[str, str] = {}
    uncontrolled: list[str] = []
    resources: dict[str, int] = {}
    superseded_by: dict[str, str] = {}
    training_targets: str = ""
    derived_from: Lineage | None = None
