"""What a Bundle is built from, and which part of it one export covers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from trajcache.actions import Action
from trajcache.errors import NotFound
from trajcache.history import BranchRecord, Execution, Output, Step
from trajcache.names import BranchId, StateId
from trajcache.records import Record

Change = tuple[Literal["added", "modified", "removed"], bytes]


class Edit(NamedTuple):
    """A text file before and after a step. One that is missing is empty."""

    path: bytes
    old: bytes
    new: bytes


class History(Protocol):
    """A store, read only. None means that the thing is no longer there, or never was."""

    @property
    def domain(self) -> str:
        """Names the store, within which ids and sequence numbers are stable."""

    def branches(self) -> Iterable[BranchRecord]: ...

    def branch(self, branch: BranchId) -> BranchRecord | None: ...

    def steps(self, branch: BranchRecord) -> Iterable[Step]:
        """The branch's own steps in order, without those that it inherited."""

    def receipt(self, execution_id: str) -> Execution | None: ...

    def output(self, output: Output) -> bytes | None: ...

    def changes(self, before: StateId, after: StateId) -> list[Change] | None: ...

    def edits(self, before: StateId, after: StateId) -> list[Edit]:
        """As many of the changed text files as are worth reading."""

    def records(self, branch: BranchId) -> Iterable[Record]: ...

    def record(self, record_id: str) -> Record | None: ...

    def makers(self, state: StateId) -> Iterable[Action]:
        """The actions that made a state, whose credentials its files may hold, and one for its own variables."""

    def hash_secret(self, value: bytes) -> bytes:
        """What `Action.secrets` holds for this value."""

    def entropy(self, branch: BranchRecord) -> Iterable[bytes]:
        """The bytes that the branch's steps found or wrote in their entropy regions."""


class Part(Struct, frozen=True):
    """A branch up to step `until`. An `inherited` part is there only as the past of a fork."""

    branch: BranchRecord
    until: int
    inherited: bool = False

    def steps(self, history: History) -> Iterator[Step]:
        # The branch may have moved on since it was selected.
        return takewhile(lambda step: step.index <= self.until, history.steps(self.branch))


class Selection(Struct, frozen=True):
    """`parts` holds parents before their forks."""

    context: str
    rule: str
    parts: list[Part]


def select_branch(history: History, branch: BranchId, until: int | None = None) -> Selection:
    """One rollout from its start, with the steps that it inherited."""
    record = _existing(history, branch)
    if until is not None and until > record.length:
        raise NotFound(f"{branch} has only {record.length} steps")
    until = record.length if until is None else until
    rule = f"steps 0 to {until} of {branch}, with those it inherited, and the records about them"
    while until < record.forked_at and record.parent:
        record = _existing(history, record.parent)
    return Selection(branch, rule, _with_ancestors(history, [Part(record, until)]))


def select_family(history: History, branch: BranchId) -> Selection:
    """The branch's first ancestor, the branches made by the same call as that one, and all that follows."""
    named = _existing(history, branch)
    first = first_ancestor(history, named)
    everyone = list(history.branches())
    if all(other.id != named.id for other in everyone):  # A throwaway branch is not listed.
        everyone.append(named)
    roots = [other for other in everyone if (other.sequence, other.base) == (first.sequence, first.base)]
    context = min(root.id for root in roots)
    return _with_descendants(history, everyone, roots, context, f"{context} and the branches made with it")


def select_state(history: History, state: StateId) -> Selection:
    everyone = list(history.branches())
    roots = [branch for branch in everyone if branch.base == state]
    if not roots:
        raise NotFound(f"no branch has started from {state[:12]}, so there is no history; name a branch")
    return _with_descendants(history, everyone, roots, state[:12], f"every branch started from {state}")


def select_branches(history: History, chosen: list[BranchRecord], rule: str) -> Selection:
    """Each of these as a rollout, with the steps that it inherited."""
    parts = _with_ancestors(history, [Part(branch, branch.length) for branch in chosen])
    return Selection(
        parts[0].branch.id, f"{rule}, with what they inherited, and the records about them", parts
    )


def first_ancestor(history: History, branch: BranchRecord) -> BranchRecord:
    while branch.parent and (parent := history.branch(branch.parent)):
        branch = parent
    return branch


def _existing(history: History, branch: BranchId) -> BranchRecord:
    if record := history.branch(branch):
        return record
    raise NotFound(f"there is no branch {branch}")


def _with_descendants(
    history: History, everyone: list[BranchRecord], roots: list[BranchRecord], context: str, rule: str
) -> Selection:
    forks, starts = defaultdict(list), defaultdict(list)
    chosen = {root.id: root for root in roots}
    for branch in sorted(everyone, key=lambda branch: branch.sequence):
        if branch.parent:
            forks[branch.parent].append(branch)
        elif branch.id not in chosen:
            starts[branch.base].append(branch)
    waiting = list(roots)
    for branch in waiting:
        found = forks.pop(branch.id, [])
        for step in history.steps(branch) if starts else ():
            later = starts.get(step.state) if step.state != branch.base else None
            while later and later[-1].sequence > step.sequence:
                found.append(later.pop())
        waiting += [other for other in found if other.id not in chosen]
        chosen.update((other.id, other) for other in found)
    rule += ", their forks, the branches started from states that they made, and the records about them"
    parts = [Part(branch, branch.length) for branch in chosen.values()]
    return Selection(context, rule, _with_ancestors(history, parts))


def _with_ancestors(history: History, selected: list[Part]) -> list[Part]:
    parts = {part.branch.id: part for part in selected}
    waiting = [part.branch for part in selected]
    for branch in waiting:
        known = parts.get(branch.parent) if branch.parent else None
        if not branch.parent or (known and known.until >= branch.forked_at):
            continue
        # Read afresh: the parent may have taken the step that was forked after it was listed.
        if parent := history.branch(branch.parent):
            parts[parent.id] = Part(parent, branch.forked_at, inherited=known.inherited if known else True)
            waiting += [] if known else [parent]
    return sorted(parts.values(), key=lambda part: (part.branch.sequence, part.branch.id))
