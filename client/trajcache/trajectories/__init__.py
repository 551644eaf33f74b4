"""Other programs' records of agent rollouts, read as actions and what they were seen to print.

`formats` finds the calls in each kind of file, and `translate` turns a call into an action.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from trajcache.actions import Action
from trajcache.errors import InvalidInput
from trajcache.text.documents import check_values, parse_all, read_bytes
from trajcache.tools import Toolbox
from trajcache.trajectories.formats import FORMATS, read_record, recognize
from trajcache.trajectories.translate import translate

__all__ = ["NotATrajectory", "ToolCall", "Trajectory", "read_trajectories"]

MOST_BYTES = 1 << 30


class NotATrajectory(InvalidInput):
    """The file is JSON of some other kind."""


class ToolCall(Struct, frozen=True):
    """`output` and `exit_code` are None where the file does not record them."""

    action: Action
    output: str | None = None
    exit_code: int | None = None


class Trajectory(Struct, frozen=True):
    """One rollout. Rollouts of one task have the same `task`: its id, or else the opening messages."""

    source: str
    format: str
    task: str
    calls: list[ToolCall]


def read_trajectories(
    path: Path, toolbox: Toolbox | None = None, *, outputs: bool = True
) -> list[Trajectory]:
    """The rollouts in a file: one, a JSON array of them, or one on each line.

    A call of a tool in `toolbox` keeps its name. Well-known shell and editor tools become shipped ones.
    Outputs are most of a file, so a caller that holds many rollouts can leave them out.
    """
    toolbox = toolbox or Toolbox.load(None)
    return [_trajectory(record, where, toolbox, outputs) for record, where in _records(path)]


def _records(path: Path) -> Iterator[tuple[Any, str]]:
    records = list(parse_all(read_bytes(path, MOST_BYTES), str(path)))
    if recognize(records):
        records = [records]  # One rollout, with a message or an event on each line.
    elif len(records) == 1 and isinstance(records[0], list) and not recognize(records[0]):
        records = records[0]
    if not any(map(recognize, records)):
        raise NotATrajectory(f"{path}: holds no trajectory in a known format ({', '.join(FORMATS)})")
    for number, record in enumerate(records, 1):
        yield record, f"{path}: trajectory {number}" if len(records) > 1 else str(path)


def _trajectory(record: Any, where: str, toolbox: Toolbox, outputs: bool) -> Trajectory:
    kind = recognize(record)
    if kind is None:
        raise InvalidInput(f"{where}: not a trajectory in a known format")
    task, recorded = read_record(kind, record, where)
    calls = []
    for number, call in enumerate(recorded, 1):
        check_values({"tool": call.tool, "arguments": call.arguments}, f"{where}: call {number}")
        if action := translate(call.tool, call.arguments, toolbox):
            calls.append(ToolCall(action, call.output if outputs else None, call.exit_code))
    return Trajectory(where, kind, task, calls)
