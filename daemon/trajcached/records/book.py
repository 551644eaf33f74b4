"""Records by branch. Nothing here changes one; they go only when their branch is forgotten."""

import math
import os
import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from trajcache.errors import InvalidInput, NotFound, Refused
from trajcache.messages import check_reply, messages_in
from trajcache.names import BranchId
from trajcache.records import (
    RECORD_PREFIX,
    Binding,
    Body,
    Decision,
    Outcome,
    Record,
    Reward,
    VerifierResult,
    citations,
)
from trajcached.base import clock
from trajcached.tables.branches import Branch, Branches
from trajcached.tables.events import Events
from trajcached.tables.ledger import Change, Ledger, Table, number_key

_ID = re.compile(f"{RECORD_PREFIX}[0-9a-f]{{24}}")
_DOMAIN = b"authority domain"
_CITED_BY, _FORGOTTEN = b"cited by", b"forgotten"
_MOST_STEPS = 100_000
_SOURCES = ("outcome", "verifier_result", "reward")


class Place(Struct, frozen=True):
    """A branch, and what was written after its @: a number, `last`, `next` or nothing."""

    branch: BranchId
    step: str = ""


def _mark(branch: BranchId, what: bytes, which: int | str = "") -> bytes:
    return branch.raw + what + str(which).encode()


class RecordBook:
    def __init__(self, ledger: Ledger, events: Events, branches: Branches) -> None:
        self._ledger, self._events, self._branches = ledger, events, branches
        self._rows: Table[Record] = ledger.table("records", Record)
        # Leads to a row's key from its id, and from marks: what it explains, ends, corrects or cites.
        self._keys: Table[bytes] = ledger.table("record keys", bytes)
        self.domain: str = ledger.meta.get(_DOMAIN) or f"store:{os.urandom(12).hex()}"
        with ledger.change() as change:
            change.put(ledger.meta, _DOMAIN, self.domain)

    def find(self, record_id: str) -> Record | None:
        return self._at(record_id.encode()) if _ID.fullmatch(record_id) else None

    def of(self, branch: BranchId) -> Iterator[Record]:
        return (record for _, record in self._rows.scan(branch.raw))

    def add(self, place: Place, body: Body, supersedes: str = "") -> Record:
        """Blocks until the record is durable."""
        _check(body, supersedes)
        with self._ledger.change() as change:
            branch = self._branches.get(place.branch)
            step = step_of(branch, place.step, body)
            marks = self._check_correction(place.branch, step, body, supersedes)
            marks += self._check_citations(branch, step, body)
            if isinstance(body, Decision) and body.continues:
                self._check_continued(place.branch, step, body.continues)
            name = RECORD_PREFIX + os.urandom(12).hex()
            event = self._events.emit(change, "recorded", branch=place.branch, record=name)
            body = self._completed(branch, step, body, names_step=bool(place.step))
            record = Record(name, place.branch, step, event.sequence, event.time_ns, body, supersedes)
            if isinstance(body, Outcome) and body.terminal:
                marks.append(_mark(place.branch, b"ends", step))
            key = place.branch.raw + number_key(record.sequence)
            change.put(self._rows, key, record)
            self._branches.keep_throwaway(change, branch)
            for mark in name.encode(), *marks:
                change.put(self._keys, mark, key)
        self._ledger.flush()
        return record

    def check_replaceable(self, branch: BranchId, kind: str, supersedes: str) -> Record:
        old = self._cited(supersedes)
        if (old.branch, old.kind) != (branch, kind):
            raise InvalidInput(
                f"{supersedes} is the {old.kind} of {old.branch}; only a like record corrects it"
            )
        if newer := self._at(_mark(branch, b"corrects", supersedes)):
            raise Refused(f"{supersedes} has been superseded by {newer.id}; supersede that one")
        return old

    def forget(self, change: Change, branch: BranchId) -> None:
        """Drop a branch's records once no remaining branch rests on them, directly or through others."""
        change.put(self._keys, _mark(branch, _FORGOTTEN), b"")
        waiting, dropped = [branch], set[BranchId]()
        for candidate in waiting:
            for unneeded in self._unneeded(change, candidate, dropped):
                dropped.add(unneeded)
                waiting += self._drop(change, unneeded)

    def _unneeded(self, change: Change, branch: BranchId, dropped: set[BranchId]) -> list[BranchId]:
        """The branch and all that rest on it, if every one of them is forgotten. Siblings often cite each other."""

        def is_forgotten(each: BranchId) -> bool:
            mark = _mark(each, _FORGOTTEN)
            return (self._keys.name, mark) in change.writes or mark in self._keys

        if branch in dropped or not is_forgotten(branch):
            return []
        found, seen = [branch], {branch}
        for each in found:
            prefix = _mark(each, _CITED_BY)
            for mark, _ in self._keys.scan(prefix):
                citer = BranchId(mark.removeprefix(prefix).decode())
                if not is_forgotten(citer):
                    return []
                if citer not in seen and citer not in dropped:
                    seen.add(citer)
                    found.append(citer)
        return found

    def _drop(self, change: Change, branch: BranchId) -> set[BranchId]:
        """Returns the branches that it cited."""
        cited: set[BranchId] = set()
        for key, record in self._rows.scan(branch.raw):
            cited.update(each.branch for each in map(self.find, citations(record.body)) if each)
            change.delete(self._rows, key)
            change.delete(self._keys, record.id.encode())
        for other in cited:
            change.delete(self._keys, _mark(other, _CITED_BY, branch))
        for key, _ in self._keys.scan(branch.raw):
            change.delete(self._keys, key)
        change.delete(self._keys, _mark(branch, _FORGOTTEN))
        return cited

    def _at(self, mark: bytes) -> Record | None:
        key = self._keys.get(mark)
        return self._rows.get(key) if key else None

    def _cited(self, record_id: str) -> Record:
        if record := self.find(record_id):
            return record
        raise NotFound(f"no record is called {record_id[:80]!r}")

    def _check_correction(self, branch: BranchId, step: int, body: Body, supersedes: str) -> list[bytes]:
        marks = []
        if supersedes:
            old = self.check_replaceable(branch, str(body.__struct_config__.tag), supersedes)
            is_like = old.step == step and _is_proposal(old.body) == _is_proposal(body)
            if isinstance(body, Decision) and not is_like:
                raise InvalidInput(f"{supersedes} is about step {old.step}, or is another sort of decision")
            marks.append(_mark(branch, b"corrects", supersedes))
        for caused in range(step, step + _steps_caused(body)):
            marks.append(_mark(branch, b"explains", caused))
            present = self._at(marks[-1])
            # A correction may cover fewer steps than the record that it corrects.
            if (
                present
                and present.id != supersedes
                and _mark(branch, b"corrects", present.id) not in self._keys
            ):
                raise Refused(
                    f"step {caused} has the decision {present.id} already; supersede it to correct it"
                )
        return marks

    def _check_continued(self, branch: BranchId, step: int, record_id: str) -> None:
        earlier = self._cited(record_id)
        if not isinstance(earlier.body, Decision) or messages_in(earlier.body.view) is None:
            raise InvalidInput(f"{record_id} has no view of messages to continue")
        if earlier.branch != branch or earlier.step > step:
            raise InvalidInput(f"{record_id} is not an earlier decision of {branch}; give the whole view")

    def _check_citations(self, branch: Branch, step: int, body: Body) -> list[bytes]:
        marks = []
        for name in citations(body):
            if not (_ID.fullmatch(name) or isinstance(body, Reward)):
                continue
            cited = self._cited(name)
            if isinstance(body, Reward) and cited.kind not in _SOURCES:
                raise InvalidInput(
                    f"{name} is a {cited.kind}; a reward rests on an outcome, a result or a reward"
                )
            if isinstance(body, Decision) and step <= branch.record.length:
                (taken,) = self._branches.own_steps(branch.record, step - 1, step)
                if cited.sequence > taken.sequence:
                    raise InvalidInput(f"{name} was recorded after step {step}, so it cannot have caused it")
            if cited.branch != branch.record.id:
                marks.append(_mark(cited.branch, _CITED_BY, branch.record.id))
        return marks

    def _completed(self, branch: Branch, step: int, body: Body, *, names_step: bool) -> Body:
        if isinstance(body, VerifierResult):
            return replace(body, state=str(self._branches.point(branch, step).state))
        if isinstance(body, Reward):
            record = branch.record
            ended = (
                branch.released_ns(clock.now_ns()) or _mark(record.id, b"ends", record.length) in self._keys
            )
            return replace(
                body, per_step=names_step, timing=body.timing or ("retrospective" if ended else "online")
            )
        return body


def _is_proposal(body: Body) -> bool:
    return isinstance(body, Decision) and body.proposal is not None


def _steps_caused(body: Body) -> int:
    return body.steps if isinstance(body, Decision) and body.proposal is None else 0


def _check_decision(body: Decision) -> None:
    if body.denied and body.proposal is None:
        raise InvalidInput("only a proposal can be denied; say what was proposed")
    if not all(body.caused_by):
        raise InvalidInput("a cause has an empty name")
    if body.steps > _MOST_STEPS:
        raise InvalidInput(f"one decision causes at most {_MOST_STEPS:,} steps")
    if body.reply is not None:
        check_reply(body.reply)
        if body.message or body.proposal is not None:
            raise InvalidInput("a reply is the whole answer, so it takes no message or proposal beside it")
    if body.continues and messages_in(body.view) is None:
        raise InvalidInput("a view that continues another is a list of messages")
    if body.token_ids and body.logprobs and len(body.token_ids) != len(body.logprobs):
        raise InvalidInput(f"there are {len(body.token_ids)} token ids, and {len(body.logprobs)} logprobs")
    if not all(map(math.isfinite, body.logprobs)):
        raise InvalidInput("a log probability must be finite")


def _check(body: Body, supersedes: str) -> None:
    match body:
        case Binding() if not (isinstance(body.values, dict) and body.values and all(body.values)):
            raise InvalidInput('a binding is an object of names and values, such as {"model": "small-1"}')
        case Decision():
            _check_decision(body)
        case VerifierResult() if body.status == "invalidated" and not supersedes:
            raise InvalidInput("an invalidation must name the result that it supersedes")
        case Reward() if body.signal_type == "scalar" and type(body.value) not in (int, float):
            raise InvalidInput("a scalar reward is a number; give any other value its own signal type")


def step_of(branch: Branch, written: str, body: Body) -> int:
    record, is_decision = branch.record, isinstance(body, Decision)
    if not written and _steps_caused(body):
        raise InvalidInput("say which step the decision is behind: BRANCH@N, BRANCH@last or BRANCH@next")
    if not written:
        return record.forked_at if isinstance(body, Binding) else record.length + is_decision
    step = {"last": record.length, "next": record.length + 1}.get(written)
    step = int(written) if step is None else step
    if is_decision and not (_steps_caused(body) or _is_proposal(body)) and step <= record.length:
        step += 1  # It came after the step that is named, and is filed before the next.
    if step <= record.length < step + _steps_caused(body) - 1:
        raise InvalidInput(f"{record.id} has {record.length} steps; name the first that the decision caused")
    if step > record.length + is_decision:
        raise NotFound(f"branch {record.id} has {record.length} steps, so it has no step {step}")
    if step == 0 and isinstance(body, Decision | Reward):
        raise InvalidInput("steps count from 1, and 0 is only the state that the rollout started from")
    if is_decision and step <= record.forked_at:
        raise InvalidInput(
            f"{record.id} inherited step {step}; record its decision on the branch that took it"
        )
    if isinstance(body, Binding) and step < record.forked_at:
        raise InvalidInput(f"{record.id} shares step {step} with its siblings; bind it without a step")
    return step
