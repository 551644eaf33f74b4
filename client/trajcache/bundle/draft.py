"""A Bundle in the making: its graph, and all that must be declared about it."""

from collections import Counter
from typing import Any

from trajcache import __version__
from trajcache.bundle.credentials import Scrubber
from trajcache.bundle.model import (
    CANONICALIZATION,
    EXTENSION,
    SPEC_VERSION,
    UNSEALED,
    Bundle,
    Completeness,
    Disclosure,
    Edge,
    ExternalParent,
    Node,
    Notes,
    OutcomeRow,
    RewardRecord,
    Rights,
    Scope,
    Source,
    State,
    Transform,
    VerifierResultRow,
)
from trajcache.bundle.values import plain
from trajcache.bundle.writing import named

IMPLEMENTATION = "TrajCache"
VERSION = __version__
TOOL = f"trajcache@{VERSION}"

Actor = tuple[str, str]  # a name and its authority class
RUNTIME: Actor = ("trajcached", "runtime")
CALLER: Actor = ("caller", "external_or_unspecified")

TRAJECTORY_ID = f"sha256 over {CANONICALIZATION}, with the id itself set to at:trajcache"


class Draft:
    def __init__(self, context: str, scrubber: Scrubber | None = None) -> None:
        self.context = context
        self.scrubber = scrubber or Scrubber()
        self.states: dict[str, State] = {}
        self.nodes: list[Node] = []
        self.edges: list[Edge] = []
        self.outcomes: list[OutcomeRow] = []
        self.verifier_results: list[VerifierResultRow] = []
        self.rewards: list[RewardRecord] = []
        self.bindings: dict[str, set[str]] = {}
        self.omissions: Counter[str] = Counter()
        self.notes = Notes(identifiers={"trajectory": TRAJECTORY_ID})
        self.redacted: dict[str, None] = {}
        self._masked = 0

    def node(
        self,
        name: str,
        kind: str,
        actor: Actor,
        status: str,
        time: str,
        payload: Any = None,
        *,
        topic: str = "step",
        sequence: int | None = None,
        before: str | None = None,
        after: str | None = None,
    ) -> Node:
        """Add a node. Whatever was masked since the node before it is declared as this one's."""
        node = Node(
            node_id=name,
            kind=kind,
            source_event_id=name,
            sequence=sequence,
            timestamp=time,
            actor=actor[0],
            authority_class=actor[1],
            topic=topic,
            status=status,
            state_before=before,
            state_after=after,
            external_parents=(),
            payload=payload,
        )
        self.nodes.append(node)
        self.declare_masking(name)
        return node

    def declare_masking(self, where: str) -> None:
        if self.scrubber.masked != self._masked:
            self._masked = self.scrubber.masked
            self.redacted[where] = None

    def edge(self, cause: str, effect: str, relation: str) -> None:
        self.edges.append(Edge(f"{relation}:{cause}:{effect}", cause, effect, relation))

    def outside(self, node: Node, cause: str, relation: str, availability: str) -> None:
        node.external_parents += (ExternalParent(relation, cause, availability),)

    def state(self, name: str, revision: int, event: str, delta: Any = None) -> str:
        """Returns the id as it is already held, so that a long history keeps one copy of it."""
        if not (state := self.states.get(name)):
            name = str(name)
            state = self.states[name] = State(name, self.context, revision, "referenced", event, delta)
        return state.state_id

    def bundle(
        self,
        *,
        profiles: list[str],
        source: Source,
        selection: str,
        still_open: str,
        operations: list[str],
        reasoning: str,
        rights: Rights,
    ) -> Bundle:
        """`still_open` says why the boundary has not closed, or is empty."""
        if self.redacted:
            self.omissions["places where credentials or entropy are masked"] = len(self.redacted)
        omitted = [f"{what}: {count}" for what, count in sorted(self.omissions.items()) if count]
        if still_open:
            completeness = Completeness("open", still_open, omitted)
        elif omitted:
            completeness = Completeness("partial", "the boundary is closed, with omissions", omitted)
        else:
            completeness = Completeness("complete", "every rollout has ended, and nothing is left out", [])
        bundle = Bundle(
            SPEC_VERSION,
            profiles,
            "at:trajcache",
            source,
            Scope(context_id=self.context, selection=selection, event_count=len(self.nodes)),
            completeness,
            {name: sorted(values) for name, values in self.bindings.items()},
            list(self.states.values()),
            self.nodes,
            self.edges,
            self.outcomes,
            self.verifier_results,
            self.rewards,
            Transform(TOOL, [*operations, "credential_masking"]),
            Disclosure(reasoning, "included", "included_with_secret_redaction", list(self.redacted)),
            rights,
            UNSEALED,
            {EXTENSION: plain(self.notes)},
        )
        return named(bundle)
