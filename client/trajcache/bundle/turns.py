"""A Bundle read as rollouts. Only edges connect things here: order, times and message text never do."""

import shlex
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from trajcache.actions import EXEC_TOOL
from trajcache.bundle.checks import notes_of
from trajcache.bundle.model import REDACTED, UNAVAILABLE, Bundle, Node, RewardRecord
from trajcache.bundle.values import as_text, member, pick
from trajcache.errors import InvalidInput

_TURNS = ("branch", "input", "decision")
_EFFECTS = ("effect_receipt", "replay", "state_transaction")
_PARTS = ("admission", *_EFFECTS, "observation")
_CAUSES = ("caused_by", "triggered_by")
_CONTINUES = ("depends_on", "forked_from", *_CAUSES)


@dataclass(eq=False, slots=True)
class Turn:
    """The start of a branch, an input, or a decision with all that came of it.

    `parent` is the turn whose history it continues. `origin` made its state but passed no history on.
    """

    node: Node
    parent: "Turn | None" = None
    origin: "Turn | None" = None
    context: Node | None = None
    parts: list[Node] = field(default_factory=list)
    attached: list[Node] = field(default_factory=list)

    @property
    def effect(self) -> Node | None:
        return next((part for part in self.parts if part.kind in _EFFECTS), None)

    @property
    def observations(self) -> list[Node]:
        return [part for part in self.parts if part.kind == "observation"]

    @property
    def actions(self) -> list[dict[str, Any]]:
        return [action for action in pick(self.node.payload, "actions", list, []) if isinstance(action, dict)]

    @property
    def view(self) -> tuple[str, Any]:
        """What the agent saw: `exact` or `reconstructed` with the view, else `redacted` or `unavailable`."""
        payload = self.context.payload if self.context else None
        view = member(member(payload, "agent_visible"), "view")
        if REDACTED in (payload, view):
            return "redacted", None
        kind = pick(payload, "view_is", str, "")
        return (kind, view) if kind in ("exact", "reconstructed") else ("unavailable", None)

    def said(self, what: str) -> Any:
        payload = self.context.payload if self.context else None
        return REDACTED if payload == REDACTED else member(member(payload, "model_output"), what)

    @property
    def is_reply_alone(self) -> bool:
        """A call of the model that caused no step."""
        return self.node.kind == "decision" and self.node.topic == "record"

    @property
    def owner(self) -> str:
        return pick(self.node.payload, "owner", str, "agent")

    @property
    def only_stores_files(self) -> bool:
        """Files were put or committed, with no decision recorded. The action does not hold what was written."""
        return bool(self.effect and self.effect.kind == "state_transaction" and not self.context)

    @property
    def trainable(self) -> bool:
        """A masked answer is not what the model wrote, and a copied one was a target somewhere else."""
        if self.only_stores_files:
            return False
        payload = self.node.payload
        if payload is None or self.owner != "agent" or member(payload, "copied_context"):
            return False
        if member(payload, "no_model_call"):
            return False
        return REDACTED not in as_text([payload, self.said("message"), self.said("reasoning")])


class Rollouts:
    """`turns` holds every turn by node id, and `tips` the last turn of each rollout."""

    def __init__(self, bundle: Bundle) -> None:
        self.notes = notes_of(bundle)
        nodes = {node.node_id: node for node in bundle.nodes}
        self.turns = {name: Turn(node) for name, node in nodes.items() if node.kind in _TURNS}
        self.contexts = {name: node for name, node in nodes.items() if node.kind == "decision_context"}
        links = [(edge.cause, edge.effect, edge.relation) for edge in bundle.edges]
        self.superseded = {cause for cause, _, relation in links if relation == "supersedes"}
        self.owners = self._assign_parts(nodes, links)
        for cause, effect, relation in links:
            self._link(nodes[cause], nodes[effect], relation)
        self.rewards: dict[str, list[RewardRecord]] = defaultdict(list)
        for reward in bundle.reward_records:
            if reward.reward_id not in self.superseded:
                self.rewards[reward.attribution_target].append(reward)
        tips = {name: self.owners[tip] for name, tip in self.notes.rollouts.items() if tip in self.owners}
        self.tips = {name: tips[name] for name in self.turns if name in tips} | tips  # Oldest first.
        if not self.tips:
            continued = {turn.parent for turn in self.turns.values()}
            self.tips = {name: turn for name, turn in self.turns.items() if turn not in continued}

    def _assign_parts(self, nodes: dict[str, Node], links: list[tuple[str, str, str]]) -> dict[str, Turn]:
        caused = defaultdict(list)
        for cause, effect, relation in links:
            if relation in _CAUSES and nodes[effect].kind in _PARTS:
                caused[cause].append(effect)
        owners = dict(self.turns)
        for name, turn in self.turns.items():
            reached = [name]
            for cause in reached:
                for effect in caused.get(cause, ()):
                    if effect not in owners:
                        owners[effect] = turn
                        turn.parts.append(nodes[effect])
                        reached.append(effect)
        return owners

    def _link(self, cause: Node, effect: Node, relation: str) -> None:
        earlier, later = self.owners.get(cause.node_id), self.turns.get(effect.node_id)
        if later and relation == "informs" and cause.node_id not in self.superseded:
            later.context = cause
        elif later and earlier and relation == "starts_from":
            later.origin = earlier
        elif later and earlier and relation in _CONTINUES:
            later.parent = later.parent or earlier
        elif earlier and effect.node_id not in self.owners and effect.node_id not in self.superseded:
            earlier.attached.append(effect)

    def path(self, rollout: str) -> list[Turn]:
        """One rollout's turns, from its start."""
        turns = [self.tips[rollout]]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def only(self, rollout: str | None) -> str:
        """The rollout that a name or a prefix means. With no name, there must be just one."""
        names = [name for name in self.tips if name.startswith(rollout or "")]
        if rollout in self.tips or len(names) == 1:
            return rollout if rollout in self.tips else names[0]
        if not names:
            raise InvalidInput(
                f"the Bundle has no rollout {rollout!r}" if rollout else "the Bundle has no steps"
            )
        raise InvalidInput(
            f"ATIF holds one rollout, and here are {len(names)}; name one, such as {names[0][:60]!r}"
        )


def bindings_along(path: list[Turn]) -> dict[str, Any]:
    """The latest value of each binding on a rollout."""
    bound: dict[str, Any] = {}
    for turn in path:
        if turn.node.kind == "branch":
            bound |= {key: label for key in ("job", "task") if (label := member(turn.node.payload, key))}
        for node in turn.attached:
            if node.kind == "binding" and isinstance(node.payload, dict):
                bound |= node.payload
    return bound


def command_of(action: dict[str, Any]) -> str:
    """An action as a person would type it."""
    if argv := [as_text(argument) for argument in pick(action, "argv", list, [])]:
        shell = len(argv) == 3 and argv[0].endswith("sh") and argv[1] in ("-c", "-lc")
        tool = as_text(action.get("tool", EXEC_TOOL))
        return argv[2] if shell else shlex.join(argv if tool == EXEC_TOOL else [tool, *argv])
    args = pick(action, "args", dict, {})
    if isinstance(args.get("command"), str) and len(args) == 1:
        return str(args["command"])
    return f"{as_text(action.get('tool', ''))} {as_text(args) if args else ''}".rstrip()


def text_of(content: Any) -> str:
    """A message as text. Of one in parts, as transcripts have them, any part but text is spelled as JSON."""
    if isinstance(content, list) and all(pick(part, "type", str, "") for part in content):
        return "\n".join(as_text(part.get("text", part)) for part in content)
    return as_text(content)


def output_of(observation: Node) -> str:
    """An observation as the text of a tool's reply."""
    seen = observation.payload
    if not isinstance(seen, dict):
        return UNAVAILABLE if seen is None else as_text(seen)
    if "stdout" not in seen:
        return text_of(seen.get("content", seen))
    text = as_text(seen["stdout"]) + as_text(seen.get("stderr", ""))
    if code := seen.get("exit_code"):
        text += ("\n" if text[-1:] not in ("", "\n") else "") + f"[exit code {as_text(code)}]"
    return text


def changes_of(effect: Node | None) -> tuple[str, list[tuple[str, str]]]:
    """What is known of a step's writes, and the paths with how each changed.

    The first is `listed`, `unchanged`, `empty`, `redacted`, `unavailable` or `referenced`.
    """
    if effect is None or UNAVAILABLE in (effect.state_before, effect.state_after) or not effect.state_after:
        return "unavailable", []
    written = member(effect.payload, "write_set")
    if effect.state_before == effect.state_after:
        return "unchanged", []
    if REDACTED in (effect.payload, written):
        return "redacted", []
    status = pick(written, "status", str, "")
    paths = [
        (how, as_text(p)) for how in ("added", "modified", "removed") for p in pick(written, how, list, [])
    ]
    return status if status in ("listed", "empty", "unavailable") else "referenced", paths
