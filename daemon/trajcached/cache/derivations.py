"""The learned index of provenance names.

A name is no evidence by itself. It points to the chains of recorded steps that realized it, and counts only
while every step of one chain would be reused. So whatever discredits a step discredits the names that rest on it.
"""

from collections.abc import Callable
from itertools import combinations

from msgspec import Struct

from trajcache.names import ProvenanceName, StateId
from trajcached.base import clock
from trajcached.cache import comparison, reuse
from trajcached.cache.index import Index
from trajcached.cache.quarantine import Quarantine
from trajcached.cache.reuse import Judgement, Policy
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Ledger, Table
from trajfs.store import Store

_MOST_DERIVATIONS = 8
_MOST_REMEMBERED = 100_000


class Link(Struct, frozen=True, array_like=True):
    """One step of a chain, with the policy that it was taken under."""

    key: bytes
    action_digest: bytes
    tool: str
    policy: Policy
    state: StateId


class Derivation(Struct, frozen=True, array_like=True):
    """`relied_on` is the tools whose claims made this chain count for the name, with their definitions.

    `vouchers` is the other stores on whose word it does. It counts only while all of them are trusted.
    """

    state: StateId
    links: tuple[Link, ...]
    relied_on: tuple[tuple[str, bytes], ...]
    vouchers: tuple[str, ...] = ()
    cost_ns: int = 0

    @property
    def spelling(self) -> tuple[bytes, ...]:
        return tuple(link.action_digest for link in self.links)

    def parting(self, other: "Derivation") -> tuple[Link, Link] | None:
        """The first step at which two chains of one spelling got different contents, as each took it."""
        pairs = zip(self.links, other.links, strict=True)
        return next(
            ((ours, theirs) for ours, theirs in pairs if ours.state.content != theirs.state.content), None
        )


class NameRecord(Struct, frozen=True, array_like=True):
    """`conflict` is set for good once two chains have given different contents."""

    derivations: tuple[Derivation, ...] = ()
    conflict: bool = False


class Answer(Struct, frozen=True):
    reason: str
    derivation: Derivation | None = None


REUSABLE = "every step that led to this state can be reused"
_UNKNOWN = Answer("nothing has been realized under this name")


def as_recorded(link: Link) -> Policy:
    return link.policy


def strictly(link: Link) -> Policy:
    return "confirmed" if link.policy in ("first", "safe") else link.policy


def _disagree(one: Derivation, other: Derivation, policy_of: Callable[[Link], Policy]) -> bool:
    """Whether two chains give different contents, unless they part at a step of which any run will do."""
    if one.state.content == other.state.content or not (one.links or other.links):  # as two checkpoints
        return False
    parting = one.parting(other) if one.spelling == other.spelling else None
    return parting is None or policy_of(parting[0]) != "first"


class Derivations:
    def __init__(
        self, store: Store, ledger: Ledger, graph: Graph, index: Index, quarantine: Quarantine
    ) -> None:
        self._store, self._ledger, self._graph = store, ledger, graph
        self._index, self._quarantine = index, quarantine
        self.names: Table[NameRecord] = ledger.table("names", NameRecord)
        # What other stores have signed for a name, by their keys.
        self.heard: Table[dict[str, NameRecord]] = ledger.table("heard names", dict[str, NameRecord])
        self._remembered: tuple[object, dict[str, StateId]] = (None, {})

    def find(
        self,
        name: ProvenanceName,
        policy_of: Callable[[Link], Policy] = as_recorded,
        *,
        rests_on_claims: bool = False,
        evicted_will_do: bool = False,
        objection: Callable[[StateId], str] = lambda _: "",
    ) -> Answer:
        record = self.known(name)
        if record is None:
            return _UNKNOWN
        if any(each.vouchers for each in record.derivations) and any(
            (one.vouchers or other.vouchers) and _disagree(one, other, policy_of)
            for one, other in combinations(record.derivations, 2)
        ):
            return Answer("two trusted stores got different states for this name, so it is ambiguous")
        if record.conflict and (rests_on_claims or any(each.relied_on for each in record.derivations)):
            return Answer("two spellings of this name gave different states, so it is ambiguous")
        reason = _UNKNOWN.reason
        for derivation in record.derivations:
            state = self._graph.states.get(derivation.state.raw)
            if state is None or (state.evicted and not evicted_will_do):
                reason = "the result has been evicted"
            elif not (reason := self._flaw(derivation, policy_of) or objection(derivation.state)):
                return Answer(REUSABLE, derivation)
        return Answer(reason)

    def known(self, name: ProvenanceName) -> NameRecord | None:
        """This store's chains for a name, then those of the stores that it trusts."""
        own, trusted = self.names.get(name.raw), self._index.trusted
        heard = self.heard.get(name.raw) if len(trusted) > 1 else None
        if not heard and not (own and any(each.vouchers for each in own.derivations)):
            return own
        records = [own or NameRecord(), *(said for key, said in (heard or {}).items() if key in trusted)]
        chains = (each for said in records for each in said.derivations if trusted.issuperset(each.vouchers))
        return NameRecord(tuple(chains), any(said.conflict for said in records))

    def epoch(self) -> object:
        """A hit that is found after this was read stands for as long as it is equal."""
        return self._index.generation, self._quarantine.toolbox, clock.now_ns() // clock.DAY_NS

    def states_of(self, names: list[str]) -> list[str]:
        """For each name its state, or the empty string. Hits are remembered until something casts doubt."""
        epoch, (known_epoch, known) = self.epoch(), self._remembered
        if known_epoch != epoch or len(known) > _MOST_REMEMBERED:
            known = {}
            self._remembered = (epoch, known)

        def work_out(name: str) -> str:
            derivation = self.find(ProvenanceName(name)).derivation
            return known.setdefault(name, derivation.state) if derivation else ""

        return [known.get(name) or work_out(name) for name in names]

    def add(self, name: ProvenanceName, derivation: Derivation) -> None:
        """Blocks, since it compares the states of chains that contradict each other."""
        with self._ledger.change() as change:
            record = self.names.get(name.raw) or NameRecord()
            # A conflict that rests on another store's word is not kept: `find` sees it while that store is trusted.
            own = (each for each in record.derivations if not each.vouchers and not derivation.vouchers)
            rivals = [each for each in own if each.state.content != derivation.state.content]
            if derivation not in record.derivations:
                kept = record.derivations
                if len(kept) >= _MOST_DERIVATIONS:
                    kept = (*kept[: _MOST_DERIVATIONS // 2], *kept[_MOST_DERIVATIONS // 2 + 1 :])
                change.put(
                    self.names, name.raw, NameRecord((*kept, derivation), record.conflict or bool(rivals))
                )
                if record.derivations or name.raw in self.heard:
                    change.afterwards(self._index.doubt)
        for rival in rivals:
            self._blame(name, rival, derivation)

    def judge(self, link: Link, policy: Policy) -> Judgement:
        """Whether the step would be reused, were its state at hand."""
        toolbox = self._quarantine.toolbox
        return reuse.judge(
            self._index.known(link.key),
            "confirmed" if policy == "deterministic" and link.tool in toolbox.distrusted else policy,
            self._index.is_trusted,
            clock.now_ns(),
            volatile=toolbox.volatile_digests.get(link.tool, b""),
            drops_entropy_writes=True,
            must_succeed=True,
        )

    def _flaw(self, derivation: Derivation, policy_of: Callable[[Link], Policy]) -> str:
        toolbox = self._quarantine.toolbox
        for tool, definition in derivation.relied_on:
            if tool in toolbox.distrusted or toolbox.definitions.get(tool) != definition:
                return f"it rests on annotations of the tool `{tool}`, which is quarantined or has changed"
        for number, link in enumerate(derivation.links, 1):
            judgement = self.judge(link, policy_of(link))
            if judgement.variant is None:
                return f"step {number}: {judgement.reason}"
            if judgement.variant.state != link.state:
                return f"step {number}: another run of it is the one that is reused"
        return ""

    def _blame(self, name: ProvenanceName, one: Derivation, other: Derivation) -> None:
        """Two sound chains with one name and two contents prove that a claim which joined them is false."""
        if one.spelling == other.spelling or self._flaw(one, strictly) or self._flaw(other, strictly):
            return
        records = [self._graph.states.get(each.state.raw) for each in (one, other)]
        paths = []
        if records[0] and records[1]:
            paths = comparison.differing_paths(self._store, records[0].state, records[1].state)
        claim = f"its annotations give two recipes the name {name[:14]}, but they make different states"
        with self._ledger.change() as change:
            for tool in sorted({tool for tool, _ in one.relied_on + other.relied_on}):
                self._quarantine.add(change, tool, (claim, *(f"{path} differed" for path in paths)))
