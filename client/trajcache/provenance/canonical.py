"""The canonical form of a sequence of actions. Undeclared earns nothing.

Four rules apply until none does: drop reads, collapse idempotent repeats, cancel inverses, and order
commuting calls. The order is the Foata normal form: each call goes in the first round after every earlier
call that it does not commute with, and a round is sorted. Sorting runs of commuting calls instead would give
equal sequences different forms whenever commutation is not transitive.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Literal

from msgspec import Struct

from trajcache.actions import Action
from trajcache.provenance.letters import Alphabet, Letter
from trajcache.tools import Toolbox

Rule = Literal["read", "repeat", "inverse", "reorder"]


class Rewrite(Struct, frozen=True):
    """One use of a rule, on the word of `tools`.

    `steps` is the read; the call that stays and its repeat; the call and its undoing; or the calls that
    moved, in their new order.
    """

    rule: Rule
    steps: tuple[int, ...]
    tools: frozenset[str]


class Form(Struct, frozen=True):
    """`kept` indexes the surviving actions in canonical order."""

    kept: list[int]
    rewrites: list[Rewrite]


class Canonicalizer:
    """Canonical forms of the prefixes of one sequence, which share their work.

    Nothing moves across a call that neither commutes nor cancels, so each run between two such calls is
    worked out once. `keys` tell the actions apart, and give the order within a round.
    """

    def __init__(self, actions: Sequence[Action], keys: Sequence[bytes], toolbox: Toolbox) -> None:
        self._actions = actions
        self._keys = keys
        self._toolbox = toolbox
        self._alphabet: Alphabet | None = None
        self._runs: dict[tuple[int, int], Form] = {}

    def form(self, length: int) -> Form:
        claims, actions = self._toolbox.claims, self._actions
        form = Form([], [])
        kept = form.kept
        run: list[int] = []
        for step in range(length):
            action = actions[step]
            tool = action.tool
            # Variables such as PATH can turn a tool into another program, which promised nothing.
            if tool in claims.reads and not (action.env or action.secrets or action.session):
                self._toolbox.arguments(action)
                form.rewrites.append(Rewrite("read", (step,), frozenset((tool,))))
            elif tool in claims.related:
                run.append(step)
            else:
                if run:
                    self._extend(form, run)
                    run = []
                if tool in claims.idempotent and kept and self._keys[kept[-1]] == self._keys[step]:
                    form.rewrites.append(Rewrite("repeat", (kept[-1], step), frozenset((tool,))))
                else:
                    kept.append(step)
        if run:
            self._extend(form, run)
        return form

    def rounds(self, steps: Iterable[int]) -> list[list[int]]:
        """The Foata normal form of these steps: the calls of one round all commute."""
        rounds: list[list[int]] = []
        run: list[int] = []
        for step in (*steps, None):
            if step is not None and self._actions[step].tool in self._toolbox.claims.related:
                run.append(step)
                continue
            rounds += ([letter.step for letter in each] for each in _rounds(self._letters(run)))
            run = []
            if step is not None:
                rounds.append([step])
        return rounds

    def _letters(self, run: list[int]) -> list[Letter]:
        if self._alphabet is None:
            self._alphabet = Alphabet(self._actions, self._keys, self._toolbox)
        return [self._alphabet.letter(step) for step in run]

    def _extend(self, form: Form, run: list[int]) -> None:
        span = (run[0], run[-1])
        if span not in self._runs:
            self._runs[span] = _normalize(self._letters(run)) if len(run) > 1 else Form(run, [])
        form.kept.extend(self._runs[span].kept)
        form.rewrites.extend(self._runs[span].rewrites)


def _rounds(letters: list[Letter]) -> list[list[Letter]]:
    rounds: list[list[Letter]] = []
    filled: dict[int, int] = {}
    for letter in letters:
        level = max([filled.get(slot, 0) for slot in letter.awaits], default=0)
        if level == len(rounds):
            rounds.append([])
        rounds[level].append(letter)
        for slot in letter.holds:
            if filled.get(slot, 0) <= level:
                filled[slot] = level + 1
    for each in rounds:
        each.sort(key=lambda letter: letter.key)
    return rounds


def _normalize(letters: list[Letter]) -> Form:
    """Ordering comes before each pass of removals, so all orders of one sequence meet the same pass."""
    rewrites: list[Rewrite] = []
    passed: frozenset[str] = frozenset()
    while True:
        ordered = [letter for each in _rounds(letters) for letter in each]
        passed |= {letter.tool for letter in _moved(ordered, letters)}
        letters = _remove(ordered, rewrites)
        if len(letters) == len(ordered):
            break
    # A removal may owe its chance to a reordering that left no trace.
    rewrites = [Rewrite(each.rule, each.steps, each.tools | passed) for each in rewrites]
    if moved := _moved(letters, sorted(letters, key=lambda letter: letter.step)):
        rewrites.append(Rewrite("reorder", tuple(letter.step for letter in moved), passed))
    return Form([letter.step for letter in letters], rewrites)


def _moved(after: list[Letter], before: list[Letter]) -> list[Letter]:
    """The letters that passed, or were passed by, another."""
    place = {letter.step: at for at, letter in enumerate(before)}
    places = [place[letter.step] for letter in after]
    highest = accumulate(places, max)
    return [
        letter
        for at, (letter, top) in enumerate(zip(after, highest, strict=True))
        if top > at or places[at] != at
    ]


class _Survivors:
    """The letters that remain so far, filed so that the last one under any heading is found at once."""

    def __init__(self) -> None:
        self.letters: dict[int, Letter] = {}
        self._places: defaultdict[Hashable, list[int]] = defaultdict(list)

    def add(self, place: int, letter: Letter) -> None:
        self.letters[place] = letter
        for heading in (letter.key, *letter.holds, *letter.offers):
            self._places[heading].append(place)

    def last(self, headings: Iterable[Hashable]) -> int:
        last = -1
        for heading in headings:
            places = self._places.get(heading)
            while places and places[-1] not in self.letters:
                places.pop()
            if places and places[-1] > last:
                last = places[-1]
        return last


def _remove(letters: list[Letter], rewrites: list[Rewrite]) -> list[Letter]:
    """Drop each letter that can be brought next to its twin or its inverse. Nested pairs go in one pass."""
    if not any(letter.idempotent or letter.cancels for letter in letters):
        return letters
    survivors = _Survivors()
    present = frozenset(letter.tool for letter in letters)
    stack: list[int] = []
    for place, letter in enumerate(letters):
        found = survivors.last((letter.key,) if letter.idempotent else letter.cancels)
        earlier = survivors.letters.get(found)
        if earlier is None or (
            survivors.last(letter.awaits) > found and survivors.last(earlier.awaits) > found
        ):
            survivors.add(place, letter)
            stack.append(place)
            continue
        while stack[-1] not in survivors.letters:
            stack.pop()
        tools = frozenset((earlier.tool, letter.tool))
        if stack[-1] != found:
            tools |= present & (earlier.partners | letter.partners)
        if not letter.idempotent:
            del survivors.letters[found]
        rewrites.append(
            Rewrite("repeat" if letter.idempotent else "inverse", (earlier.step, letter.step), tools)
        )
    return list(survivors.letters.values())
