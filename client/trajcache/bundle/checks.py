"""The rules that a well-shaped Bundle or Episode can still break. All run in linear time."""

from collections.abc import Iterable, Iterator

import msgspec

from trajcache.bundle.model import (
    CORE,
    EVALUATION,
    EXTENSION,
    PROFILES,
    REDACTED,
    SPEC_VERSION,
    TRAINING,
    UNAVAILABLE,
    Bundle,
    Closure,
    Document,
    Episode,
    Field,
    Notes,
    Rights,
)
from trajcache.bundle.problems import Problem, problem, shape_at
from trajcache.bundle.values import member

_NOTES = f'$.extensions["{EXTENSION}"]'


def notes_of(bundle: Bundle) -> Notes:
    with shape_at(_NOTES):
        return msgspec.convert(bundle.extensions.get(EXTENSION, {}), Notes)


def unsupported(version: object, profiles: object) -> Iterator[Problem]:
    """Checked before all else, since nothing may be guessed from the fields of an unknown profile."""
    if version != SPEC_VERSION:
        yield problem("$.spec_version", f"is {version!r}, and only {SPEC_VERSION!r} is supported")
    for at, profile in enumerate(profiles if isinstance(profiles, list) else []):
        if profile not in PROFILES:
            yield problem(f"$.profiles[{at}]", f"{profile!r} is not a supported profile")


def errors(document: Document) -> Iterator[Problem]:
    if isinstance(document, Episode):
        yield from _episode(document)
        return
    if not document.profiles:
        yield problem("$.profiles", "claims no profile", "6.1")
    yield from _repeats(document.profiles, "$.profiles[{}]")
    for name, values in document.bindings.items():
        yield from _repeats(values, "$.bindings." + name.replace("{", "{{").replace("}", "}}") + "[{}]")
    for name, extension in document.extensions.items():
        if member(extension, "required") is True:
            yield problem(f'$.extensions["{name}"]', "is a required extension that is not supported")
    if source := notes_of(document).derived_from:
        yield from _derivation(document, source.rights, source.completeness)
    graph = _Graph(document)
    yield from graph.problems()
    yield from _records(document, graph)
    if EVALUATION in document.profiles and not document.verifier_results:
        yield problem("$.verifier_results", f"is empty, but {EVALUATION} is claimed", "5.2")
    if TRAINING in document.profiles and not graph.has_target:
        yield problem("$.nodes", f"has no decision with a state, but {TRAINING} is claimed", "5.3")


def warnings(document: Document) -> Iterator[Problem]:
    if document.integrity.digest is None:
        yield problem("$.integrity", "has no digest, so changes to the file cannot be noticed")
    if isinstance(document, Episode):
        return
    if CORE not in document.profiles:
        yield problem("$.profiles", f"lacks {CORE}, which the other profiles extend", "5.1")
    if TRAINING in document.profiles and not document.rights.training:
        yield problem("$.rights.training", f"is false, so {TRAINING} data may not be trained on", "5.3")
    if document.rights.training and TRAINING not in document.profiles:
        yield problem("$.rights.training", f"is true, but {TRAINING} is not claimed", "5.3")
    if document.completeness.status == "complete" and document.completeness.material_omissions:
        yield problem("$.completeness.status", "is complete, but material omissions are listed")
    for at, reward in enumerate(document.reward_records):
        is_number = isinstance(reward.value, int | float) and not isinstance(reward.value, bool)
        if reward.signal_type == "scalar" and not is_number and reward.value not in (REDACTED, UNAVAILABLE):
            yield problem(f"$.reward_records[{at}].value", "is not a number, but the signal type is scalar")


def against_source(derived: Document, source: Bundle) -> Iterator[Problem]:
    """What only the source itself can show: a file that lies about its lineage passes every other check."""
    if isinstance(derived, Episode):
        path, claimed = "$.source_trajectory_id", derived.source_trajectory_id
    else:
        lineage = notes_of(derived).derived_from
        path, claimed = _NOTES, lineage.trajectory_id if lineage else derived.trajectory_id
    if claimed != source.trajectory_id:
        yield problem(path, f"does not name the source, {source.trajectory_id!r}", "13.1")
    yield from _derivation(derived, source.rights, source.completeness.status)


def _derivation(derived: Document, rights: Rights, closure: Closure) -> Iterator[Problem]:
    for right in derived.rights.granted:
        if right not in rights.granted:
            yield problem(f"$.rights.{right}", "is granted, but the source does not grant it")
    path, status = (
        ("$.termination", derived.termination)
        if isinstance(derived, Episode)
        else ("$.completeness.status", derived.completeness.status)
    )
    if status == "complete" != closure:
        yield problem(path, f"is complete, but the source is {closure}", "13.1")


def _repeats(ids: Iterable[str], path: str, seen: set[str] | None = None) -> Iterator[Problem]:
    seen = set() if seen is None else seen
    for at, name in enumerate(ids):
        if name in seen:
            yield _repeated(path.format(at), name)
        seen.add(name)


def _repeated(path: str, name: str) -> Problem:
    return problem(path, f"{name!r} is a duplicate", "7.1")


def _dangling(path: str, name: str, what: str, section: str = "") -> Problem:
    return problem(path, f"{name!r} is not {what} in this document", section)


def find_cycle(count: int, causes: list[int], effects: list[int]) -> int | None:
    """The position of an edge that lies on a cycle, if there is one."""
    waiting, first, following = [0] * count, [-1] * count, [-1] * len(causes)
    for edge, (cause, effect) in enumerate(zip(causes, effects, strict=True)):
        waiting[effect] += 1
        following[edge], first[cause] = first[cause], edge
    ready = [node for node in range(count) if not waiting[node]]
    for node in ready:
        edge = first[node]
        while edge >= 0:
            waiting[effects[edge]] -= 1
            if not waiting[effects[edge]]:
                ready.append(effects[edge])
            edge = following[edge]
    if len(ready) == count:
        return None
    # Each node that is left has a cause that is left, so walking backwards must come round.
    into = {effects[edge]: edge for edge, cause in enumerate(causes) if waiting[cause]}
    node, walked = next(iter(into)), set()
    while node not in walked:
        walked.add(node)
        node = causes[into[node]]
    return into[node]


class _Graph:
    """Goes through states, nodes and edges once, keeping only their ids."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self.nodes: dict[str, int] = {}
        self.has_target = False
        self._replays: dict[int, None] = {}

    def problems(self) -> Iterator[Problem]:
        yield from self._states_and_nodes()
        yield from self._edges()
        for at in self._replays:
            yield problem(f"$.nodes[{at}]", "is a replay that points to no original", "7.3")

    def _states_and_nodes(self) -> Iterator[Problem]:
        states: set[str | None] = {None}
        origins = []
        for at, state in enumerate(self._bundle.states):
            if state.state_id in states:
                yield _repeated(f"$.states[{at}].state_id", state.state_id)
            if state.context_id not in (self._bundle.scope.context_id, UNAVAILABLE):
                yield problem(f"$.states[{at}].context_id", "lies outside the declared scope", "6.2")
            states.add(state.state_id)
            origins.append(state.source_event_id)
        events = set()
        for at, node in enumerate(self._bundle.nodes):
            name, event = node.node_id, node.source_event_id
            if self.nodes.setdefault(name, at) != at:
                yield _repeated(f"$.nodes[{at}].node_id", name)
            elif event in events and event != UNAVAILABLE:
                yield _repeated(f"$.nodes[{at}].source_event_id", event)
            events.add(name if name == event else event)  # One string serves both tables.
            if node.state_before not in states:
                yield _dangling(f"$.nodes[{at}].state_before", str(node.state_before), "a state", "8.3")
            if node.state_after not in states:
                yield _dangling(f"$.nodes[{at}].state_after", str(node.state_after), "a state", "8.3")
            if node.kind == "replay" and not node.external_parents:
                self._replays[at] = None
            elif node.state_before and node.kind in ("decision", "effect_receipt"):
                self.has_target = True
        for at, event in enumerate(origins):
            if event not in events and event != UNAVAILABLE:
                yield _dangling(f"$.states[{at}].source_event_id", event, "an event")

    def _edges(self) -> Iterator[Problem]:
        names, causes, effects = set(), [], []
        nodes, whole = self.nodes, True
        for at, edge in enumerate(self._bundle.edges):
            if edge.edge_id in names:
                yield _repeated(f"$.edges[{at}].edge_id", edge.edge_id)
            names.add(edge.edge_id)
            if edge.cause not in nodes or edge.effect not in nodes:
                end, name = ("to", edge.effect) if edge.cause in nodes else ("from", edge.cause)
                whole = False
                yield _dangling(f"$.edges[{at}].{end}", name, "a node", "7.3")
                continue
            causes.append(nodes[edge.cause])
            effects.append(nodes[edge.effect])
            if edge.relation == "replays":
                self._replays.pop(effects[-1], None)
        del names
        if whole and (looped := find_cycle(len(self._bundle.nodes), causes, effects)) is not None:
            yield problem(f"$.edges[{looped}]", "lies on a cycle, and the graph must have none", "3.3")


def _records(bundle: Bundle, graph: _Graph) -> Iterator[Problem]:
    outcomes, results = list(bundle.outcomes), list(bundle.verifier_results)
    rewards = list(bundle.reward_records)
    facts: set[str] = set()
    yield from _repeats((row.outcome_id for row in outcomes), "$.outcomes[{}].outcome_id", facts)
    yield from _repeats(
        (row.verifier_result_id for row in results), "$.verifier_results[{}].verifier_result_id", facts
    )
    yield from _repeats((row.reward_id for row in rewards), "$.reward_records[{}].reward_id", facts)
    for name in "outcomes", "verifier_results":
        for at, node in enumerate(row.asserted_at_node for row in getattr(bundle, name)):
            if node not in graph.nodes and node != UNAVAILABLE:
                yield _dangling(f"$.{name}[{at}].asserted_at_node", node, "a node")
    facts.update(outcome.asserted_at_node.removeprefix("event:") for outcome in outcomes)
    places = {reward.reward_id: at for at, reward in enumerate(rewards)}
    causes, effects = [], []
    for at, reward in enumerate(rewards):
        for index, source in enumerate(reward.sources):
            if source in places:
                causes.append(places[source])
                effects.append(at)
            elif source not in facts:
                path = f"$.reward_records[{at}].sources[{index}]"
                yield _dangling(path, source, "an outcome, verifier result or reward")
    if (looped := find_cycle(len(rewards), causes, effects)) is not None:
        yield problem(f"$.reward_records[{effects[looped]}].sources", "lies on a cycle of rewards")


def _episode(episode: Episode) -> Iterator[Problem]:
    if episode.episode_version != SPEC_VERSION:
        yield problem("$.episode_version", f"is {episode.episode_version!r}, not {SPEC_VERSION!r}")
    if not episode.rights.training:
        yield problem("$.rights.training", "is false, and an Episode needs it", "5.3")
    if episode.integrity.digest is None:
        yield problem("$.integrity", "has no digest, and an Episode needs one")
    if not episode.transitions:
        yield problem("$.transitions", "is empty")
    yield from _repeats((row.transition_id for row in episode.transitions), "$.transitions[{}].transition_id")
    yield from _repeats(
        (row.source_node_id for row in episode.transitions), "$.transitions[{}].source_node_id"
    )
    rewards = set(episode.reward_refs)
    for at, transition in enumerate(episode.transitions):
        path = f"$.transitions[{at}]"
        yield from _mask(f"{path}.state_view", transition.state_view, "model_input", "excluded")
        yield from _mask(f"{path}.action_target", transition.action_target, "supervised_target", "included")
        for index, output in enumerate(transition.environment_outputs):
            yield from _mask(f"{path}.environment_outputs[{index}]", output, "environment_output", "excluded")
        for index, reward in enumerate(transition.reward_refs):
            if reward not in rewards:
                yield _dangling(f"{path}.reward_refs[{index}]", reward, "a reward", "12.3")


def _mask(path: str, field: Field, role: str, loss: str) -> Iterator[Problem]:
    if (field.role, field.loss) != (role, loss):
        yield problem(path, f"must have the role {role} and the loss {loss}")
