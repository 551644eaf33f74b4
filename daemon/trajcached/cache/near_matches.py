"""Explains a miss when the same command has been recorded with other settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from trajcache.actions import Action, Limits
from trajcache.hashing import Domain

_COMMAND = Domain("command")
_MOST_NAMED = 3


def command_digest(action: Action) -> bytes:
    """Equal for actions that differ only in how their command is run."""
    return _COMMAND.of(action.tool, action.args, action.argv)


def explanation(action: Action, recorded: list[Action]) -> str:
    """How the nearest of the recorded actions differs. The values of variables are left out."""
    nearest = min((list(_differences(action, other)) for other in recorded), key=len)
    more = f" and {len(nearest) - _MOST_NAMED} more differences" if len(nearest) > _MOST_NAMED else ""
    return f"the same command is recorded from this state, but {', '.join(nearest[:_MOST_NAMED])}{more}"


def _differences(action: Action, other: Action) -> Iterator[str]:
    for field in Action.__struct_fields__:
        mine, theirs = getattr(action, field), getattr(other, field)
        if mine == theirs:
            continue
        if isinstance(mine, Limits):
            for limit in Limits.__struct_fields__:
                if (now := getattr(mine, limit)) != (was := getattr(theirs, limit)):
                    yield f"with {limit} {_amount(was)}, not {_amount(now)}"
        elif field in ("env", "secrets"):
            yield from _variables("variable" if field == "env" else "secret", mine, theirs)
        elif isinstance(mine, bool):
            yield f"{'with' if theirs else 'without'} {field}"
        else:
            yield f"with another {field}"


def _variables(noun: str, mine: Mapping[Any, bytes], theirs: Mapping[Any, bytes]) -> Iterator[str]:
    for name in sorted({*mine, *theirs}):
        if mine.get(name) != theirs.get(name):
            how = "without" if name not in theirs else "with" if name not in mine else "with another value of"
            text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
            yield f"{how} the {noun} {text[:60]!r}"


def _amount(limit: float | None) -> str:
    return "unset" if limit is None else f"{limit:.15g}"
