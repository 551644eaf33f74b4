"""Whether two executions agree, and how they differ in words."""

import json
import shlex
from itertools import islice, zip_longest

from trajcache.actions import Action
from trajcache.errors import Damaged
from trajcache.hashing import Domain
from trajcache.history import Execution, Output
from trajcache.tools import Invocation
from trajcache.wire import PIECE_BYTES
from trajcached.cache.outputs import read_output
from trajfs import diff
from trajfs.state import State
from trajfs.store import Reader
from trajfs.trees import show

_OUTCOME = Domain("outcome")
_MOST_PATHS = 10
_MOST_CHARACTERS = 100


def outcome_digest(reader: Reader, execution: Execution, invocation: Invocation) -> bytes:
    """Equal for two executions exactly when they agree."""
    outputs: list[object] = [execution.stdout, execution.stderr]
    if invocation.volatile:
        outputs = [
            invocation.mask(read_output(reader, each)) for each in (execution.stdout, execution.stderr)
        ]
    return _OUTCOME.of(execution.state.content.raw, execution.exit_code, outputs)


def shown_path(state: State, path: bytes) -> bytes:
    """A path in the tree as users spell it: relative inside a workspace, and otherwise absolute."""
    if state.shown and (path + b"/").startswith(state.shown + b"/"):
        return path[len(state.shown) + 1 :] or b"."
    return b"/" + path


def differing_paths(reader: Reader, old: State, new: State) -> list[str]:
    """Paths that differ in content or, if none does, in their times."""
    changes = list(islice(diff.changes(reader, old.tree.root, new.tree.root), 10_000))
    retimed = (change for change in changes if change.in_mtime)
    chosen = [change for change in changes if change.in_content] or list(retimed)
    return [show(shown_path(new, change.path)) for change in chosen[:_MOST_PATHS]]


def differences(
    reader: Reader,
    invocation: Invocation,
    runs: tuple[Execution, Execution],
    states: tuple[State | None, State],
) -> tuple[str, ...]:
    (old, new), report = runs, []
    if old.exit_code != new.exit_code:
        report.append(f"the exit code was {old.exit_code}, then {new.exit_code}")
    if old.state.content != new.state.content:
        paths = differing_paths(reader, states[0], states[1]) if states[0] else ["the resulting state"]
        report += [f"{path} differed" for path in paths]
    for name, pair in (("stdout", (old.stdout, new.stdout)), ("stderr", (old.stderr, new.stderr))):
        if pair[0] != pair[1]:
            report += _first_differing_line(reader, invocation, name, pair)
    return tuple(report) or ("the output differed after its first MiB",)


def _first_differing_line(
    reader: Reader, invocation: Invocation, name: str, pair: tuple[Output, Output]
) -> list[str]:
    try:
        old, new = (invocation.mask(read_output(reader, each, 0, PIECE_BYTES)).split(b"\n") for each in pair)
    except Damaged:
        # A divergence must be recorded even if it cannot be shown.
        return [f"{name} differed"]
    for number, (was, now) in enumerate(zip_longest(old, new), 1):
        if was != now:
            was, now = ("absent" if line is None else show(line[:_MOST_CHARACTERS]) for line in (was, now))
            return [f"{name} line {number} was {was}, then {now}"]
    return []


def summary(action: Action) -> str:
    """An action in a few words."""
    words = shlex.join(word[:_MOST_CHARACTERS].decode(errors="backslashreplace") for word in action.argv[:20])
    arguments = {
        name: value[:200] if isinstance(value, str) else value for name, value in action.args.items()
    }
    text = words or f"{action.tool} {json.dumps(arguments, ensure_ascii=False)}"
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
