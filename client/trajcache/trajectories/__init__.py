"""Other programs' records of agent rollouts, read as actions and what they were seen to print.

`formats` picks the reader that finds the calls in each kind of file, and `translate` turns a call into an action.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from trajcache.actions import Action
from trajcache.errors import InvalidInput
from trajcache.text.documents import check_values
from trajcache.tools import Toolbox
from trajcache.trajectories.formats import READERS, recognize
from trajcache.trajectories.recorded import documents_in
from trajcache.trajectories.translate import translate

__all__ = ["NotATrajectory", "ToolCall", "Trajectory", "read_trajectories"]


class NotATrajectory(InvalidInput):
    """The file is JSON of some other kind."""


class ToolCall(Struct, frozen=True):
    """`output` and `exit_code` are None where the file does not record them."""

    action: Action
    output: str | None = None
    exit_code: int | None = None


class Trajectory(Struct, frozen=True):
    """One rollout. Rollouts of one task have the same `task`: its id, or else the opening messages.

    `includes` is the other files that hold parts of it, and so are no rollouts of their own. `missing` is
    those that it refers to, but that are not in or beneath its folder. Their calls are left out.
    """

    source: str
    format: str
    task: str
    calls: list[ToolCall]
    includes: tuple[Path, ...] = ()
    missing: tuple[str, ...] = ()


def read_trajectories(
    path: Path, toolbox: Toolbox | None = None, *, outputs: bool = True
) -> list[Trajectory]:
    """The rollouts in a file: one, a JSON array of them, or one on each line.

    A call of a tool in `toolbox` keeps its name. Well-known shell and editor tools become shipped ones.
    Outputs are most of a file, so a caller that holds many rollouts can leave them out.
    """
    toolbox = toolbox or Toolbox.load(None)
    found = (_trajectory(record, where, path, toolbox, outputs) for record, where in _records(path))
    if trajectories := list(filter(None, found)):
        return trajectories
    raise NotATrajectory(
        f"{path}: holds no calls of its own, and is part of another rollout; give that one's file"
    )


def _records(path: Path) -> Iterator[tuple[Any, str]]:
    records = documents_in(path)
    if recognize(records):
        records = [records]  # One rollout, with a message or an event on each line.
    elif len(records) == 1 and isinstance(records[0], list) and not recognize(records[0]):
        records = records[0]
    if not any(map(recognize, records)):
        raise NotATrajectory(f"{path}: holds no trajectory in a known format ({', '.join(READERS)})")
    for number, record in enumerate(records, 1):
        yield record, f"{path}: trajectory {number}" if len(records) > 1 else str(path)


def _trajectory(record: Any, where: str, path: Path, toolbox: Toolbox, outputs: bool) -> Trajectory | None:
    kind = recognize(record)
    if kind is None:
        raise InvalidInput(f"{where}: not a trajectory in a known format")
    if (rollout := READERS[kind](record, where, path)) is None:
        return None
    calls = []
    for number, call in enumerate(rollout.calls, 1):
        check_values({"tool": call.tool, "arguments": call.arguments}, f"{where}: call {number}")
        if call.was_run and (action := translate(call.tool, call.arguments, toolbox)):
            calls.append(ToolCall(action, call.output if outputs else None, call.exit_code))
    return Trajectory(where, kind, _task_id(record) or rollout.task, calls, rollout.includes, rollout.missing)


def _task_id(record: Any) -> str | None:
    ids = [record.get(key) for key in ("instance_id", "task_id")] if isinstance(record, dict) else []
    return next((str(each) for each in ids if isinstance(each, str | int) and each != ""), None)
