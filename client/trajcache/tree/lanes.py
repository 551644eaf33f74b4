"""What both pictures of a tree show: a lane for each branch, with its own steps."""

import re
from collections import defaultdict
from typing import Any, Literal

from msgspec import Struct

from trajcache.bundle.adapting import Judgements
from trajcache.bundle.model import UNAVAILABLE, Bundle, RewardRecord
from trajcache.bundle.turns import Rollouts, Turn, changes_of, command_of, output_of, text_of
from trajcache.bundle.values import as_text, member, pick
from trajcache.text.display import counted

How = Literal["executed", "hit", "files", "input", "reported"]
Place = tuple[int, int]  # a lane's position in the tree, and a step's position in the lane

_HOW: dict[str, How] = {"effect_receipt": "executed", "replay": "hit", "state_transaction": "files"}


class Mark(Struct, omit_defaults=True):
    """A judgement: a verifier result, an outcome or a reward. `output` is what a verifier printed."""

    kind: Literal["verifier", "outcome", "reward"]
    name: str
    value: str
    output: str = ""


class Cell(Struct, omit_defaults=True):
    """One step. `joins` is the first step that reached the same files by another route."""

    node_id: str
    number: int
    command: str
    how: How
    changes: str
    paths: list[tuple[str, str]] = []
    reason: str = ""
    duration_ns: int | None = None
    failure: str = ""
    state: str = ""
    message: str = ""
    stdout: str = ""
    stderr: str = ""
    omitted_paths: int = 0
    patches: dict[str, str] = {}
    marks: list[Mark] = []
    joins: Place | None = None


class Lane(Struct):
    """`fork` is the step that it starts from; a step of -1 is that lane's start. `start` is a step number."""

    name: str
    state: str
    start: int
    fork: Place | None
    cells: list[Cell]
    marks: list[Mark]


class Tree(Struct):
    """Each lane is followed by its forks, the latest first, so that no two connectors need cross."""

    title: str
    completeness: str
    lanes: list[Lane]

    def summary(self) -> str:
        cells = [cell for lane in self.lanes for cell in lane.cells]
        ran, hits = (
            [cell.duration_ns or 0 for cell in cells if cell.how == how] for how in ("executed", "hit")
        )
        facts = [counted(len(self.lanes), "branch"), counted(len(cells), "step")]
        if ran or hits:
            facts += [f"{len(ran):,} executed in {duration(sum(ran))}"]
            facts += [f"{counted(len(hits), 'hit')} saved {duration(sum(hits))}"]
        return " · ".join([*facts, self.completeness])


def duration(nanoseconds: int) -> str:
    seconds = nanoseconds / 1e9
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def short(name: str) -> str:
    """A long id in a few characters. Branches that were made together differ only at the end."""
    if re.fullmatch("b-[0-9a-f]{24}", name):
        return f"{name[:8]}…{name[-4:].lstrip('0') or 0}"
    return name[:10] if re.fullmatch("[0-9a-f.]{24,}", name) else name


def read_tree(bundle: Bundle) -> Tree:
    rollouts = Rollouts(bundle)
    judgements = Judgements(bundle, rollouts)
    following: dict[Turn | None, list[Turn]] = defaultdict(list)
    for turn in rollouts.turns.values():
        following[turn.parent or turn.origin].append(turn)
    lanes: list[Lane] = []
    steps: list[tuple[Place, Turn]] = []
    waiting: list[tuple[Turn, Place | None, int]] = [(turn, None, 0) for turn in reversed(following[None])]
    while waiting:
        first, fork, number = waiting.pop()
        name, begins = first.node.node_id, first.node.kind == "branch"
        state = first.node.state_after if begins else first.node.state_before
        lane = Lane(name, state or "", number, fork, [], _verdicts(first, judgements) if begins else [])
        lane.marks += [
            Mark("outcome", o.authority_class, o.status) for o in judgements.outcomes.get(name, ())
        ]
        lane.marks += _rewards(rollouts.rewards.get(name, [])) if begins else []
        current: Turn | None = first
        while current:
            if current.node.kind != "branch" and not current.is_reply_alone:
                number += 1
                steps.append(((len(lanes), len(lane.cells)), current))
                marks = _verdicts(current, judgements) + _rewards(
                    rollouts.rewards.get(current.node.node_id, [])
                )
                lane.cells.append(_cell(current, number, marks))
            elif current.is_reply_alone:
                lane.marks += _verdicts(current, judgements)
            others = following[current]
            onward = next((turn for turn in others if turn.node.kind != "branch"), None)
            here = (len(lanes), len(lane.cells) - 1)
            waiting += [(turn, here, number) for turn in reversed(others) if turn is not onward]
            current = onward
        lanes.append(lane)
    _find_joins(lanes, steps)
    return Tree(short(bundle.scope.context_id), bundle.completeness.status, lanes)


def _verdicts(turn: Turn, judgements: Judgements) -> list[Mark]:
    results = (judgements.verdicts.get(node.node_id) for node in turn.attached)
    return [Mark("verifier", each.verifier, each.status, _printed(each.output)) for each in results if each]


def _printed(output: Any) -> str:
    return "".join(as_text(member(output, stream) or "") for stream in ("stdout", "stderr"))


def _rewards(rewards: list[RewardRecord]) -> list[Mark]:
    return [Mark("reward", reward.policy, _amount(reward.value)) for reward in rewards]


def _amount(value: Any) -> str:
    """Never rounded, since 0.99996 must not read as 1."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else as_text(value)


def _cell(turn: Turn, number: int, marks: list[Mark]) -> Cell:
    node, effect = turn.node, turn.effect
    facts = effect.payload if effect else None
    receipt = member(facts, "original") or facts
    said = member(node.payload, "message") if node.kind == "input" else turn.said("message")
    said = said or member(turn.said("reply"), "content")
    message = text_of(said or "")
    command = "\n".join(map(command_of, turn.actions)) or message or as_text(node.payload or node.kind)
    command = command if turn.owner == "agent" else f"[{turn.owner}] {command}"
    how: How = _HOW[effect.kind] if effect else "input" if node.kind == "input" else "reported"
    changes, paths = changes_of(effect)
    cell = Cell(
        node.node_id, pick(node.payload, "step", int, number), command, how, changes, paths, marks=marks
    )
    cell.message = "" if message == command else message
    cell.omitted_paths = pick(member(facts, "write_set"), "omitted_paths", int, 0)
    for patch in pick(facts, "patches", list, []):
        cell.patches[as_text(member(patch, "path"))] = as_text(member(patch, "hunks"))
    cell.state = (effect.state_after or "") if effect else ""
    cell.reason = "".join(pick(part.payload, "reason", str, "") for part in turn.parts)
    if 0 <= (took := pick(receipt, "duration_ns", int, -1)) < 1 << 63:
        cell.duration_ns = took
    if (ending := pick(receipt, "ending", str, "exited")) != "exited":
        cell.failure = ending
    elif code := pick(receipt, "exit_code", int, 0):
        cell.failure = f"exit {code}"
    for seen in turn.observations:
        streams = member(seen.payload, "stdout") is not None
        cell.stdout += as_text(seen.payload["stdout"]) if streams else output_of(seen)
        cell.stderr += as_text(member(seen.payload, "stderr") or "")
    return cell


def _content(state: str | None) -> str:
    return (state or "").partition(".")[0]


def _find_joins(lanes: list[Lane], steps: list[tuple[Place, Turn]]) -> None:
    """The same actions from the same start are only a repeat. Routes that have joined count as one."""
    routes: dict[tuple[object, str], int] = {}
    route_at: dict[Place, object] = {}
    first: dict[str, Place] = {}
    for place, turn in steps:
        lane, earlier = lanes[place[0]], (place[0], place[1] - 1)
        if not place[1]:
            route_at[earlier] = route_at.get(lane.fork, lane.state) if lane.fork else lane.state
        route_at[place] = routes.setdefault((route_at[earlier], as_text(turn.actions)), len(routes))
        effect = turn.effect
        if not effect or effect.state_after in (None, UNAVAILABLE):
            continue
        if _content(effect.state_before) != (files := _content(effect.state_after)):
            other = first.setdefault(files, place)
            if other[0] != place[0] and route_at[other] != route_at[place]:
                lane.cells[place[1]].joins, route_at[place] = other, route_at[other]
