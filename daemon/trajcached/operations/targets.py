"""From whatever a user calls a state to the state."""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Reuse
from trajcache.errors import InvalidInput, NotFound
from trajcache.names import BranchId, ProvenanceName, StateId
from trajcached.cache.database import Database
from trajcached.cache.remote import Remote
from trajcached.tables.branches import Branch, ForkPoint
from trajcached.tables.graph import NAME_LIKE
from trajcached.tables.ledger import Table

N = TypeVar("N", bound=str)
V = TypeVar("V")

_STEP = re.compile("[0-9]{1,18}|last|next")
_LONGEST = 200


class Target(Struct, frozen=True):
    """`branch` is set when the target is a branch's movable head, and not just a point in its history."""

    point: ForkPoint
    branch: Branch | None = None

    @property
    def state(self) -> StateId:
        return self.point.state

    @property
    def reuse(self) -> Reuse | None:
        return self.point.parent.record.reuse if self.point.parent else None


class Targets:
    def __init__(self, db: Database, remote: Remote, catch_up: Callable[[BranchId], Branch]) -> None:
        self._graph, self._branches, self._derivations = db.graph, db.branches, db.derivations
        self._remote, self._catch_up = remote, catch_up

    def resolve(self, text: str) -> Target:
        """A live branch's head is first moved on to all that its processes have written. Blocks."""
        target = self.locate(text)
        branch = target.point.parent
        if branch and branch.live_since is not None and (target.branch or text.endswith("@last")):
            self._catch_up(branch.record.id)
            return self._resolve(text)
        return target

    def locate(self, text: str) -> Target:
        """The target as it is stored. Blocks if it is unknown here and there is a remote."""
        try:
            return self._resolve(text)
        except NotFound:
            if not self._remote.find_target(text):
                raise
        return self._resolve(text)

    def branch(self, text: str) -> Branch:
        if len(text) == 26 and text.startswith("b-"):
            return self._branches.get(BranchId(text))
        if not (text.startswith("b-") and NAME_LIKE.fullmatch(text)):
            raise InvalidInput(f"{text[:_LONGEST]!r} is not a branch id")
        cohorts = (cohort for _, cohort in _starting(self._branches.cohorts, text[2:22]))
        ids = (f"{cohort.prefix}{number:04x}" for cohort in cohorts for number in range(cohort.count))
        return self._branches.get(
            BranchId(_only(text, "branch", (each for each in ids if each.startswith(text))))
        )

    def split(self, text: str) -> tuple[Branch, str]:
        """A branch, and what is written after its @: a number, `last`, `next` or nothing."""
        name, at, step = text.partition("@")
        if at and not _STEP.fullmatch(step):
            raise InvalidInput(f"{step[:40]!r} is not a step; give a number or last")
        return self.branch(name), step

    def step(self, text: str) -> tuple[Branch, int]:
        """BRANCH@N, BRANCH@last or a branch alone, as the branch and a step's number."""
        branch, step = self.split(text)
        if step == "next":
            raise InvalidInput("BRANCH@next has not run yet, so only a decision can be recorded there")
        return branch, int(step) if step.isdigit() else branch.record.length

    def provenance_name(self, text: str) -> ProvenanceName:
        if len(text) == 66:
            return ProvenanceName(text)
        found = (ProvenanceName.from_raw(key) for key, _ in _starting(self._derivations.names, text[2:]))
        return _only(text, "provenance name", found)

    def _resolve(self, text: str) -> Target:
        """A checkpoint has processes, however it was reached."""
        target = self._find(text)
        if target.point.live_since is None and self._graph.is_checkpoint(target.state):
            return replace(target, point=replace(target.point, live_since=target.point.index, lost=""))
        return target

    def _find(self, text: str) -> Target:
        if not text:
            raise InvalidInput("the target is empty; give a state id, provenance name, tag or branch")
        if len(text) > _LONGEST:
            raise InvalidInput(f"{text[:40]!r}... is too long to be a target")
        if not NAME_LIKE.fullmatch(text):
            if text.startswith("b-") and "@" in text:
                return Target(self._branches.point(*self.step(text)))
            if state := self._graph.tags.get(text.encode()):
                return Target(ForkPoint(state))
            raise NotFound(f"no state, tag or branch is called {text!r}")
        if text.startswith("b-"):
            branch = self.branch(text)
            return Target(self._branches.point(branch), branch)
        if text.startswith("p-"):
            answer = self._derivations.find(self.provenance_name(text), evicted_will_do=True)
            if answer.derivation is None:
                raise NotFound(f"{text[:14]} names no state: {answer.reason}")
            return Target(ForkPoint(answer.derivation.state))
        return Target(ForkPoint(self._state(text)))

    def _state(self, text: str) -> StateId:
        if len(text) == 97 and "." in text and (state_id := StateId(text)).raw in self._graph.states:
            return state_id
        if "." in text:
            found = _starting(self._graph.states, text.replace(".", ""))
            return _only(text, "state", (StateId.from_raw(key) for key, _ in found))
        return _only(text, "state", (state for _, state in _starting(self._graph.first_by_content, text)))


def _starting(table: Table[V], digits: str) -> Iterable[tuple[bytes, V]]:
    rows = table.scan(bytes.fromhex(digits[: len(digits) & ~1]))
    return ((key, value) for key, value in rows if key.hex().startswith(digits))


def _only(text: str, noun: str, found: Iterable[N]) -> N:
    matches = list(islice(found, 2))
    if not matches:
        raise NotFound(f"no {noun} starts with {text}")
    if len(matches) > 1:
        raise InvalidInput(f"{text} is ambiguous: it starts the {noun} {matches[0]}, and also {matches[1]}")
    return matches[0]
