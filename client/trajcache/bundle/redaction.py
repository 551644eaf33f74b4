"""A Bundle with content taken out. Every node, edge, state and record stays, under its id."""

import re
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from trajcache.bundle.checks import notes_of
from trajcache.bundle.credentials import Scrubber
from trajcache.bundle.decision_payloads import without_tokens
from trajcache.bundle.differences import without_difference
from trajcache.bundle.draft import IMPLEMENTATION, TOOL, TRAJECTORY_ID
from trajcache.bundle.model import (
    CORE,
    EVALUATION,
    EXTENSION,
    REDACTED,
    TRAINING,
    UNAVAILABLE,
    Bundle,
    Completeness,
    Lineage,
    Node,
    Rights,
    State,
    Transform,
)
from trajcache.bundle.turns import Rollouts
from trajcache.bundle.values import member, pick, plain
from trajcache.bundle.writing import digest, named
from trajcache.errors import InvalidInput, Refused
from trajcache.messages import messages_in

Row = TypeVar("Row", bound=Struct)

# For each class of content, the kinds of node whose payloads go whole.
CONTENT = {
    "outputs": ("observation", "verification"),
    "commands": ("decision", "proposal", "admission"),
    "views": ("decision_context", "input"),
    "bindings": ("binding",),
    "paths": (),
}

# The fields of each row that hold what people and programs wrote. The others are the graph's shape.
_WRITTEN = {
    "states": ("delta",),
    "nodes": ("actor", "topic", "status", "payload"),
    "outcomes": ("producer", "status", "evidence_refs", "value"),
    "verifier_results": ("verifier", "verifier_version", "checked_property", "evidence_refs", "output"),
    "reward_records": ("policy", "policy_version", "signal_type", "value", "aggregation", "producer"),
}
_WRITTEN_IN_SECTIONS = {
    "source": ("implementation", "exporter_version", "authority_domain"),
    "scope": ("selection",),
    "completeness": ("reason", "material_omissions"),
    "transform": ("operations",),
    "disclosure": ("private_reasoning", "user_content", "raw_event_payloads", "redacted_fields"),
}


def redact(
    bundle: Bundle,
    *,
    content: Collection[str] = (),
    nodes: Collection[str] = (),
    texts: Collection[str] = (),
    patterns: Collection[str] = (),
    rights: Rights | None = None,
) -> Bundle:
    """Credentials are always masked. `rights` may be narrower than the Bundle's, and never wider."""
    rights = rights or bundle.rights
    if wider := [right for right in rights.granted if right not in bundle.rights.granted]:
        raise Refused(f"the Bundle does not grant {wider[0]}, and a derived one cannot add it")
    if unknown := sorted(set(content) - set(CONTENT)):
        raise InvalidInput(f"{unknown[0]!r} is not a class of content; choose from {', '.join(CONTENT)}")
    wanted, compiled = [text.encode(errors="surrogateescape") for text in texts if text], _compiled(patterns)
    # Our own ids are hashes, which a pattern can match only by chance.
    _check_ids(bundle, wanted, [] if bundle.source.implementation == IMPLEMENTATION else compiled)
    scrubber = Scrubber(compiled)
    for text in wanted:
        scrubber.add(text)
    redaction = _Redaction(bundle, content, set(nodes), scrubber)
    result = redaction.apply()
    operations = [f"redact:{name}" for name in sorted(set(content))]
    chosen = {"nodes": nodes, "text": texts or patterns, "credentials": True}
    operations += [f"redact:{name}" for name, given in chosen.items() if given]
    operations += ["narrow_rights"] * (rights != bundle.rights)
    result.transform = Transform(TOOL, [*result.transform.operations, *operations])
    result.rights = rights
    _declare(result, bundle, redaction.touched, content)
    return named(result)


def _compiled(patterns: Collection[str]) -> list[re.Pattern[bytes]]:
    try:
        return [re.compile(pattern.encode(errors="surrogateescape")) for pattern in patterns]
    except re.error as error:
        raise InvalidInput(f"{error.pattern!r} is not a regular expression: {error.msg}") from None


def _check_ids(bundle: Bundle, texts: list[bytes], patterns: list[re.Pattern[bytes]]) -> None:
    for name in map(str.encode, _ids(bundle)) if texts or patterns else ():
        if any(text in name for text in texts) or any(any(each.findall(name)) for each in patterns):
            raise Refused(f"that text is part of the id {name.decode()[:80]!r}, and ids must stay")


def _ids(bundle: Bundle) -> Iterator[str]:
    scope = bundle.scope
    yield from filter(None, (bundle.trajectory_id, scope.context_id, scope.objective_id, scope.activation_id))
    yield from (name for node in bundle.nodes for name in (node.node_id, node.source_event_id))
    yield from (state.state_id for state in bundle.states)
    yield from (edge.edge_id for edge in bundle.edges)
    yield from (name for outcome in bundle.outcomes for name in (outcome.outcome_id, outcome.scope))
    yield from (result.verifier_result_id for result in bundle.verifier_results)
    for reward in bundle.reward_records:
        yield from (reward.reward_id, reward.scope, reward.attribution_target)


class _Redaction:
    def __init__(self, bundle: Bundle, content: Collection[str], nodes: set[str], scrubber: Scrubber) -> None:
        self._bundle, self._content, self._scrubber = bundle, content, scrubber
        self._rows = {name: list(getattr(bundle, name)) for name in _WRITTEN}
        kinds = {kind for name in content for kind in CONTENT[name]}
        if missing := sorted(nodes.difference(node.node_id for node in self._rows["nodes"])):
            raise InvalidInput(f"the Bundle has no node {missing[0]!r}")
        gone = [node for node in self._rows["nodes"] if node.node_id in nodes or node.kind in kinds]
        self._gone = {name for node in gone for name in (node.node_id, node.source_event_id)} - {UNAVAILABLE}
        self._bindings_go = "bindings" in content or any(node.kind == "binding" for node in gone)
        self.touched: list[str] = []

    def apply(self) -> Bundle:
        for name, fields in _WRITTEN.items():
            self._scrubber.learn([getattr(row, field) for row in self._rows[name] for field in fields])
        for name, fields in _WRITTEN_IN_SECTIONS.items():
            self._scrubber.learn([getattr(getattr(self._bundle, name), field) for field in fields])
        foreign = {name: value for name, value in self._bundle.extensions.items() if name != EXTENSION}
        self._scrubber.learn([self._bundle.bindings, foreign])
        rows = {
            name: [self._row(row, fields) for row in self._rows[name]] for name, fields in _WRITTEN.items()
        }
        sections = {name: self._section(name, fields) for name, fields in _WRITTEN_IN_SECTIONS.items()}
        bindings = self._masked("bindings", self._bundle.bindings)
        if self._bindings_go:
            self.touched.append("bindings")
            bindings = {
                name: [v if v == UNAVAILABLE else REDACTED for v in vs] for name, vs in bindings.items()
            }
        extensions = self._masked("extensions", foreign)
        if self.touched:
            # Token ids would spell out whatever was taken from the text.
            rows["nodes"] = [
                replace(node, payload=without_tokens(node.payload))
                if node.kind == "decision_context"
                else node
                for node in rows["nodes"]
            ]
        return replace(
            self._bundle,
            bindings={name: sorted(set(values)) for name, values in bindings.items()},
            extensions=extensions,
            **rows,
            **sections,
        )

    def _section(self, name: str, fields: tuple[str, ...]) -> Any:
        section = getattr(self._bundle, name)
        return replace(section, **{field: self._masked(name, getattr(section, field)) for field in fields})

    def _masked(self, where: str, value: Any) -> Any:
        masked = self._scrubber.mask(value)
        if masked != value:
            self.touched.append(where)
        return masked

    def _row(self, row: Row, fields: tuple[str, ...]) -> Row:
        name = getattr(row, row.__struct_fields__[0])
        changes = {field: self._scrubber.mask(getattr(row, field)) for field in fields}
        free = next(field for field in fields if field in ("delta", "payload", "value", "output"))
        holder = row.source_event_id if isinstance(row, State) else getattr(row, "asserted_at_node", name)
        whole = holder in self._gone or (isinstance(row, State) and "paths" in self._content)
        if whole and changes[free] is not None:
            changes[free] = REDACTED
        elif "paths" in self._content and member(changes[free], "write_set") is not None:
            changes[free]["write_set"] = REDACTED
        if isinstance(row, Node):
            changes[free] = self._without_copies(row, changes[free])
        if isinstance(row, Node) and row.external_parents:
            changes["external_parents"] = tuple(
                replace(parent, source_id=self._scrubber.mask_text(parent.source_id))
                for parent in row.external_parents
            )
        result = replace(row, **changes)
        if result != row:
            self.touched.append(name)
        return result

    def _without_copies(self, node: Node, payload: Any) -> Any:
        """A conversation repeats the commands and the outputs of its steps. `payload` is our own copy."""
        if node.kind == "decision" and payload == REDACTED and (owner := member(node.payload, "owner")):
            return {"actions": REDACTED, "owner": owner}
        if member(payload, "patches") and {"outputs", "commands", "paths"} & set(self._content):
            payload["patches"] = REDACTED
        if member(payload, "subagent_trajectories") and {"outputs", "commands", "views"} & set(self._content):
            payload["subagent_trajectories"] = REDACTED
        why = {"admission": "reason", "branch": "inexact"}.get(node.kind)
        if why and pick(payload, why, str, "") and {"outputs", "paths"} & set(self._content):
            payload[why] = without_difference(payload[why])
        if node.kind == "branch" and self._bindings_go and isinstance(payload, dict):
            payload |= dict.fromkeys(payload.keys() & {"job", "task"}, REDACTED)
        if node.kind != "decision_context":
            return payload
        view = member(member(payload, "agent_visible"), "view")
        answered = bool(member(view, "continues"))
        for message in messages_in(view) or ():
            is_reply = message["role"] == "assistant"
            if ("commands" if is_reply else "outputs" if answered else "views") in self._content:
                kept = {key: message[key] for key in ("role", "tool_call_id") if key in message}
                message.clear()
                message |= kept | {"content": REDACTED}
            answered |= is_reply
        if "commands" in self._content and member(said := member(payload, "model_output"), "reply"):
            said["reply"] = REDACTED
        return payload


def _declare(result: Bundle, source: Bundle, touched: list[str], content: Collection[str]) -> None:
    was = result.completeness
    if touched:
        omissions = [*was.material_omissions, f"places redacted after export: {len(touched)}"]
        closed = Completeness("partial", "content was redacted", omissions)
        result.completeness = (
            closed if was.status == "complete" else replace(was, material_omissions=omissions)
        )
    result.disclosure = replace(
        result.disclosure, redacted_fields=list(dict.fromkeys(result.disclosure.redacted_fields + touched))
    )
    if touched and content:
        result.disclosure.user_content = "redacted" if set(content) == set(CONTENT) else "partly_redacted"
    notes = notes_of(source)
    notes.derived_from = Lineage(source.trajectory_id, digest(source), was.status, source.rights)
    notes.identifiers = notes.identifiers | {"trajectory": TRAJECTORY_ID}
    result.extensions[EXTENSION] = plain(notes)
    if TRAINING in result.profiles and not (result.rights.training and _has_target(result)):
        result.profiles = [profile for profile in result.profiles if profile != TRAINING] or [CORE]
    if "bindings" in touched and REDACTED in result.bindings.get("task", ()):
        result.profiles = [profile for profile in result.profiles if profile != EVALUATION] or [CORE]


def _has_target(bundle: Bundle) -> bool:
    turns = Rollouts(bundle).turns.values()
    return any(
        turn.node.kind == "decision" and turn.trainable and turn.view[0] != "redacted" for turn in turns
    )
