"""The event lists of OpenHands."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from trajcache.text.documents import convert
from trajcache.trajectories.recorded import Recorded, Rollout


class _Metadata(Struct):
    exit_code: int | None = None


class _Extras(Struct):
    metadata: _Metadata | None = None


class _Event(Struct):
    source: str = ""
    id: int | None = None
    cause: int | None = None
    action: str | None = None
    args: dict[str, Any] = {}
    observation: str | None = None
    content: str | None = None
    extras: _Extras | None = None


def is_event_list(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    return "source" in first and ("action" in first or "observation" in first)


def read_openhands(record: Any, where: str) -> Rollout:
    """An evaluation's output has the events under `history`."""
    field = "" if isinstance(record, list) else "history"
    events = convert(record[field] if field else record, list[_Event], where, field)
    said = (event for event in events if event.source == "user" and event.action == "message")
    return Rollout(next((str(event.args.get("content")) for event in said), ""), list(_event_calls(events)))


def _event_calls(events: list[_Event]) -> Iterator[Recorded]:
    answers = {event.cause: event for event in events if event.observation and event.cause is not None}
    for event in events:
        if event.source != "agent" or event.action in (None, "system", "message", "recall", "condensation"):
            continue
        name, arguments = str(event.action), event.args
        if name in ("read", "edit"):
            # An edit with no command was applied by a second model, and is anything but a read.
            name, arguments = (
                "str_replace_editor",
                {"command": "view" if name == "read" else name} | arguments,
            )
        call = Recorded({"run": "execute_bash", "write": "write_file"}.get(name, name), arguments)
        if name == "write":
            call.arguments = {key: arguments.get(key) for key in ("path", "content")}
        if event.id is not None and (answer := answers.get(event.id)):
            call.output, call.was_run = answer.content, answer.observation != "user_rejected"
            call.exit_code = (
                answer.extras.metadata.exit_code if answer.extras and answer.extras.metadata else None
            )
        yield call
