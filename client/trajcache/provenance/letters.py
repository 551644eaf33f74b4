"""Actions as letters of a trace: each knows which others it may pass or cancel, with no pairwise test.

Two letters fail to commute exactly when a slot that one `holds` is a slot that the other `awaits`. A letter
has a few slots however long the sequence is, which is what keeps the canonical form near-linear.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from trajcache.actions import Action
from trajcache.annotations import ArgPairs
from trajcache.hashing import encode
from trajcache.tools import Toolbox
from trajcache.tools.arguments import as_bytes

# What an argument refers to, from the widest scope to the narrowest. One overlaps any that it begins.
Place = tuple[str | bytes, ...]
_ANYWHERE: Place = ()
_MOST_PATH_PARTS = 32


class Letter(Struct, frozen=True):
    """One call. It cancels an earlier letter that `offers` a slot in its `cancels`."""

    step: int
    tool: str
    key: bytes
    idempotent: bool
    partners: frozenset[str]
    holds: list[int]
    awaits: list[int]
    offers: list[int]
    cancels: list[int]


class Alphabet:
    """The letters of one sequence, made when first asked for."""

    def __init__(self, actions: Sequence[Action], keys: Sequence[bytes], toolbox: Toolbox) -> None:
        self._actions = actions
        self._keys = keys
        self._toolbox = toolbox
        self._claims = claims = toolbox.claims
        related = {step: action for step, action in enumerate(actions) if action.tool in claims.related}
        self._present = frozenset(action.tool for action in related.values())
        self._partners = {
            tool: self._present.intersection(claims.commuting.get(tool, ())) for tool in self._present
        }
        settings: dict[bytes, int] = {}
        self._setting = {
            step: settings.setdefault(_setting(action), len(settings)) for step, action in related.items()
        }
        self._setting_bits = max(0, len(settings) - 1).bit_length()
        self._slots: dict[Hashable, int] = {}
        self._letters: dict[int, Letter] = {}

    def letter(self, step: int) -> Letter:
        if step not in self._letters:
            self._letters[step] = self._make(step)
        return self._letters[step]

    def _numbered(self, slots: list[Hashable]) -> list[int]:
        return [self._slots.setdefault(slot, len(self._slots)) for slot in slots]

    def _make(self, step: int) -> Letter:
        action, setting = self._actions[step], self._setting[step]
        tool, values = action.tool, self._toolbox.arguments(action)
        partners = self._partners[tool]
        holds: list[Hashable] = [tool]
        awaits: list[Hashable] = list(self._present - partners)
        # Calls in different settings never commute. Two different numbers differ in some bit.
        for bit in range(self._setting_bits):
            holds.append((bit, setting >> bit & 1))
            awaits.append((bit, ~setting >> bit & 1))
        for other in partners:
            for mine, theirs in dict.fromkeys(self._claims.commuting[tool][other]):
                here, there = (tool, mine, other, theirs), (other, theirs, tool, mine)
                for place in self._places(tool, mine, (other, theirs), values):
                    scopes = [place[:length] for length in range(len(place) + 1)]
                    holds += [(here, "at", place), *((here, "under", scope) for scope in scopes)]
                    awaits += [(there, "under", place), *((there, "at", scope) for scope in scopes)]
                    if place[:1] in (("absolute",), ("relative",)):
                        # The state's own working directory is unknown here, so these may be one file.
                        awaits.append(
                            (there, "under", ("relative" if place[0] == "absolute" else "absolute",))
                        )
        offers, cancels = self._inverses(tool, values, (setting, action.stdin, action.argv))
        return Letter(
            step,
            tool,
            self._keys[step],
            tool in self._claims.idempotent,
            partners,
            *map(self._numbered, (holds, awaits, offers, cancels)),
        )

    def _places(
        self, tool: str, names: tuple[str, ...], against: tuple[str, tuple[str, ...]], values: dict[str, Any]
    ) -> Iterator[Place]:
        """If either side calls an argument a path, all of them are compared as paths."""
        as_paths = any(
            self._toolbox.parameters(owner)[name].type == "path"
            for owner, arguments in ((tool, names), against)
            for name in arguments
        )
        for name in names:
            value = values.get(name)
            for item in value if isinstance(value, list | tuple) and value else (value,):
                yield _place(item, as_paths)
                # A program may read 1.0 as the number 1, or as the text "1.0".
                if isinstance(item, float) and item.is_integer():
                    yield _place(int(item), as_paths)

    def _inverses(
        self, tool: str, values: dict[str, Any], context: Hashable
    ) -> tuple[list[Hashable], list[Hashable]]:
        offers: list[Hashable] = []
        cancels: list[Hashable] = []
        for undoer in self._present.intersection(self._claims.undoing):
            for done, pairs in self._claims.undoing[undoer].items():
                # Where the two always commute, the undoing may as well come first.
                either_order = self._claims.commuting.get(undoer, {}).get(done) == []
                for side, (role, first, second) in enumerate(
                    ((undoer, cancels, offers), (done, offers, cancels))
                ):
                    if tool == role:
                        slot = (undoer, done, context, _matched(values, pairs, side))
                        first.append((*slot, "done first"))
                        if either_order:
                            second.append((*slot, "undone first"))
        return offers, cancels


def _setting(action: Action) -> bytes:
    return encode(
        (action.cwd, sorted(action.env.items()), action.user, action.network, action.secrets, action.session)
    )


def _matched(values: dict[str, Any], pairs: ArgPairs | None, side: int) -> bytes:
    return encode(values if pairs is None else [values.get(pair[side]) for pair in pairs])


def _place(value: Any, as_path: bool) -> Place:
    if value is None or isinstance(value, list | tuple | dict):
        return _ANYWHERE
    if not as_path:
        # As the program sees it, where 1 and "1" are alike.
        return (as_bytes(value),)
    text = as_bytes(value).decode()
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if ".." in parts or text.startswith("~"):
        return _ANYWHERE
    return ("absolute" if text.startswith("/") else "relative", *parts[:_MOST_PATH_PARTS])
