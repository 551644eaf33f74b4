"""Whether two executions agree, and how they differ in words."""

import json
import re
import shlex
from collections.abc import Callable
from functools import lru_cache
from itertools import islice, zip_longest

from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.errors import Damaged
from trajcache.hashing import Domain
from trajcache.history import Execution, Output
from trajcache.tools import Invocation
from trajcache.tools.volatile import Volatile
from trajcache.wire import PIECE_BYTES
from trajcached.cache.outputs import read_output
from trajfs import diff
from trajfs.state import State, read_links
from trajfs.store import Reader
from trajfs.trees import show

_OUTCOME = Domain("outcome")
_MOST_MASKED_BYTES = 64 << 20
_MOST_PATHS = 10
_MOST_CHARACTERS = 100


def exact_digest(execution: Execution) -> bytes:
    return _OUTCOME.of(execution.state.content.raw, execution.exit_code, [execution.stdout, execution.stderr])


def steady_digest(
    reader: Reader, execution: Execution, volatile: Volatile, states: tuple[State, State] | None
) -> tuple[bytes, bool]:
    """A digest of the outcome without what is volatile, and whether anything was.

    Volatile paths are left out only given `states`, which are those before and after the run.
    """
    outputs: list[object] = []
    masked = False
    for output in (execution.stdout, execution.stderr):
        if output.size > _MOST_MASKED_BYTES:
            outputs.append(output)
        else:
            outputs.append(steady := volatile.mask(read_output(reader, output)))
            masked |= len(steady) != output.size
    content: object = execution.state.content.raw
    if states and volatile.paths:
        parent, state = states
        changes = [
            change for change in diff.changes(reader, parent.tree.root, state.tree.root) if change.in_content
        ]
        kept = [change for change in changes if not _is_volatile(volatile, change.path)]
        masked |= len(kept) != len(changes)
        files = [
            (path, new and (new.content()[:-1] if new.listing else new.content())) for path, _, new in kept
        ]
        links = [
            [path for path in group if not _is_volatile(volatile, path)]
            for group in read_links(reader, state.tree)
        ]
        content = (replace(state, tree=parent.tree).id.content.raw, files, list(filter(None, links)))
    return _OUTCOME.of(content, execution.exit_code, outputs), masked


def _is_volatile(volatile: Volatile, path: bytes) -> bool:
    return bool(volatile.paths and _covering(volatile.paths)(b"/" + path))


@lru_cache(maxsize=256)
def _covering(globs: tuple[bytes, ...]) -> Callable[[bytes], object]:
    """Matches an absolute path that is, or lies beneath, one that a glob names."""

    def translated(name: bytes) -> bytes:
        return b"(?:/[^/]+)*" if name == b"**" else b"/" + b"[^/]*".join(map(re.escape, name.split(b"*")))

    patterns = (b"".join(map(translated, glob.split(b"/"))) for glob in globs)
    return re.compile(b"(?:%b)(?:/|\\Z)" % b"|".join(patterns)).match


def shown_path(state: State, path: bytes) -> bytes:
    """A path in the tree as users spell it: relative inside a workspace, and otherwise absolute."""
    if state.shown and (path + b"/").startswith(state.shown + b"/"):
        return path[len(state.shown) + 1 :] or b"."
    return b"/" + path


def differing_paths(reader: Reader, old: State, new: State, volatile: Volatile | None = None) -> list[str]:
    """Paths that differ in content or, if none does, in their times. Volatile ones come last."""
    changes = list(islice(diff.changes(reader, old.tree.root, new.tree.root), 10_000))
    changes.sort(key=lambda change: volatile is not None and _is_volatile(volatile, change.path))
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
        paths = differing_paths(reader, states[0], states[1], invocation.volatile) if states[0] else []
        report += [f"{path} differed" for path in paths or ["the resulting state"]]
    for name, pair in (("stdout", (old.stdout, new.stdout)), ("stderr", (old.stderr, new.stderr))):
        if pair[0] != pair[1]:
            report += _first_differing_line(reader, invocation, name, pair)
    return tuple(report) or ("the output differed after its first MiB",)


def _first_differing_line(
    reader: Reader, invocation: Invocation, name: str, pair: tuple[Output, Output]
) -> list[str]:
    try:
        old, new = (
            invocation.volatile.mask(read_output(reader, each, 0, PIECE_BYTES)).split(b"\n") for each in pair
        )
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
