"""ATIF. A rollout can span files: its continuations, and the subagents that worked in its sandbox."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from trajcache.errors import InvalidInput
from trajcache.text.documents import convert
from trajcache.trajectories.recorded import Content, Recorded, Rollout, documents_in, text_of
from trajcache.trajectories.written_calls import NOT_PARSED, marked_calls

_USUAL_NAME = "trajectory.json"
_MOST_NESTED = 64


class _Call(Struct):
    function_name: str
    arguments: dict[str, Any] | None = None
    tool_call_id: str | None = None


class _Reference(Struct):
    trajectory_id: str | None = None
    trajectory_path: str | None = None


class _Result(Struct):
    source_call_id: str | None = None
    content: Content = None
    subagent_trajectory_ref: list[_Reference] | None = None


class _Observation(Struct):
    results: list[_Result] = []


class _Step(Struct):
    source: str = ""
    message: Content = None
    tool_calls: list[_Call] | None = None
    observation: _Observation | None = None
    is_copied_context: bool | None = None

    @property
    def results(self) -> list[_Result]:
        return self.observation.results if self.observation else []


class _Agent(Struct):
    extra: dict[str, Any] | None = None


class _Document(Struct):
    steps: list[_Step]
    agent: _Agent | None = None
    trajectory_id: str | None = None
    continued_trajectory_ref: str | None = None
    subagent_trajectories: "list[_Document] | None" = None


def read_atif(record: Any, where: str, path: Path) -> Rollout | None:
    """None for a helper that only talked, such as one that summarized another rollout."""
    document, files = convert(record, _Document, where), _Files(path)
    calls = list(_calls(document, files, 0))
    if not calls and document.agent and "parent_session_id" in (document.agent.extra or ()):
        return None
    task = next((text_of(step.message) for step in document.steps if step.source == "user"), "")
    # Terminus adds its first screen, which shows the name of the container.
    return Rollout(
        task.partition("\nCurrent terminal state:")[0], calls, tuple(files.read), tuple(files.missing)
    )


class _Files:
    """The files that one rollout refers to. Each is read once, and only beneath the rollout's own folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read: dict[Path, None] = {}
        self.missing: dict[str, None] = {}

    def follow(self, reference: str | None) -> _Document | None:
        if not reference:
            return None
        folder, name = self.path.parent, self.path.name
        # The files of several trials are often gathered in one folder, each trial's with a prefix.
        prefix = name.removesuffix(_USUAL_NAME) if name.endswith(_USUAL_NAME) else ""
        file = next(filter(os.path.isfile, (folder / (prefix + reference), folder / reference)), None)
        if file is None or not Path(os.path.abspath(file)).is_relative_to(os.path.abspath(folder)):
            self.missing[reference] = None
            return None
        if (real := file.resolve()) in self.read or real == self.path.resolve():
            return None
        self.read[real] = None
        return convert(next(iter(documents_in(file)), None), _Document, str(file))


def _calls(document: _Document | None, files: _Files, depth: int) -> Iterator[Recorded]:
    if depth > _MOST_NESTED:
        raise InvalidInput(f"{files.path}: its subagents are nested more than {_MOST_NESTED} deep")
    while document:
        embedded = {
            each.trajectory_id: each for each in document.subagent_trajectories or () if each.trajectory_id
        }
        has_tool_calls = any(step.tool_calls for step in document.steps)
        # A copied step was taken, and is counted, in the trajectory that it was copied from.
        for step in (step for step in document.steps if not step.is_copied_context):
            yield from _tool_calls(step) if has_tool_calls else _written_calls(step)
            for reference in (
                each for result in step.results for each in result.subagent_trajectory_ref or ()
            ):
                subagent = embedded.pop(reference.trajectory_id or "", None)
                yield from _calls(subagent or files.follow(reference.trajectory_path), files, depth + 1)
        document = files.follow(document.continued_trajectory_ref)


def _tool_calls(step: _Step) -> Iterator[Recorded]:
    calls = step.tool_calls or []
    outputs: dict[str | None, list[str]] = {}
    for result in step.results:
        outputs.setdefault(result.source_call_id, []).append(text_of(result.content))
    for call in calls:
        # A result that names no call belongs to the step, so to its call only if there is just one.
        named = outputs.get(call.tool_call_id) if call.tool_call_id is not None else None
        texts = named or (outputs.get(None) if len(calls) == 1 else None)
        yield Recorded(call.function_name, call.arguments or {}, "\n".join(texts) if texts else None)


def _written_calls(step: _Step) -> list[Recorded]:
    output = text_of(step.results[0].content) if step.results else None
    if step.source != "agent" or (output or "").startswith(NOT_PARSED):
        return []
    calls = marked_calls(text_of(step.message))
    if len(calls) == 1:
        calls[0].output = output
    return calls
