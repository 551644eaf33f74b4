"""Provenance names: what a state is called before the work that makes it has been done."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import astuple

from trajcache.actions import Action
from trajcache.hashing import Domain, encode
from trajcache.names import ProvenanceName, StateId
from trajcache.provenance.canonical import Canonicalizer, Rewrite
from trajcache.tools import Toolbox

_PROVENANCE = Domain("provenance")
_NO_TOOLS: frozenset[str] = frozenset()
_MOST_INLINE_BYTES = 256


class Named(Struct, frozen=True):
    """`kept` indexes the surviving actions in canonical order. `relied_on` is the tools whose claims moved
    or removed an action: a result stored under `name` is only as good as their word."""

    name: ProvenanceName
    kept: tuple[int, ...]
    relied_on: frozenset[str]


class Naming:
    """The names of one sequence of actions and of its prefixes. Raises InvalidInput for an unknown tool."""

    def __init__(
        self, base: StateId, fingerprint: bytes, actions: Sequence[Action], toolbox: Toolbox
    ) -> None:
        self._base = str(base)
        self._fingerprint = fingerprint
        self._actions = actions
        definitions = toolbox.definitions
        try:
            self._steps = [definitions[action.tool] + _spelling(action) for action in actions]
        except KeyError as error:
            raise toolbox.unknown(error.args[0]) from None
        claimless = toolbox.claims.shaping.isdisjoint([action.tool for action in actions])
        self._canonicalizer = None if claimless else Canonicalizer(actions, self._steps, toolbox)

    def prefix(self, length: int) -> Named:
        """The name of the first `length` actions as written."""
        if not 0 <= length <= len(self._actions):
            raise IndexError(f"no prefix of {length} actions in {len(self._actions)}")
        if self._canonicalizer is None:
            return Named(self._name(self._steps[:length]), tuple(range(length)), _NO_TOOLS)
        form = self._canonicalizer.form(length)
        name = self._name([self._steps[step] for step in form.kept])
        return Named(name, tuple(form.kept), _NO_TOOLS.union(*[rewrite.tools for rewrite in form.rewrites]))

    def explain(self) -> list[str]:
        """One line for each use of a rule, then the outcome. Steps count from 1."""
        count = len(self._actions)
        rewrites = self._canonicalizer.form(count).rewrites if self._canonicalizer else []
        if not rewrites:
            return ["no rule applies: the steps are named as written"]
        kept = self.prefix(count).kept
        outcome = f"canonical form: {len(kept)} of {count} steps" + (f": {_numbers(kept)}" if kept else "")
        return [*map(self._describe, rewrites), outcome]

    def _name(self, steps: list[bytes]) -> ProvenanceName:
        return ProvenanceName.from_raw(_PROVENANCE.of(self._base, self._fingerprint, steps))

    def _describe(self, rewrite: Rewrite) -> str:
        if rewrite.rule == "reorder":
            tools = ", ".join(sorted({self._actions[step].tool for step in rewrite.steps}))
            return f"order commuting calls: steps {_numbers(rewrite.steps)} ({tools}) are named in this order"
        steps = [f"step {step + 1} ({self._actions[step].tool})" for step in rewrite.steps]
        if rewrite.rule == "read":
            return f"drop reads: {steps[0]} changes nothing"
        if rewrite.rule == "repeat":
            return f"collapse repeats: {steps[1]} repeats {steps[0]}"
        return f"cancel inverses: {steps[0]} and {steps[1]} cancel out"


def _spelling(action: Action) -> bytes:
    """A small action stands for itself, which costs less than hashing it apart from the rest."""
    if not (action.env or action.later_fields()):
        fields = encode((*astuple(action)[:9], action.limits.first_fields(), action.secrets))
        if len(fields) <= _MOST_INLINE_BYTES:
            return fields
    return b"\0" + action.digest()  # No encoded array begins with this byte.


def _numbers(steps: Sequence[int]) -> str:
    return ", ".join(str(step + 1) for step in steps)
