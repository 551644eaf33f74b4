"""From a recipe as it was sent to its checked steps and its names."""

import threading
from collections.abc import Hashable
from functools import cached_property

from trajcache.actions import Reuse
from trajcache.hashing import Domain
from trajcache.names import ProvenanceName, StateId
from trajcache.provenance import Named, Naming
from trajcache.tools import Toolbox
from trajcached.cache.calls import Call
from trajcached.cache.derivations import Answer, Link, strictly
from trajcached.cache.reuse import Policy, name_may_stand_in
from trajcached.host.restore_class import RestoreClass

_KEEPS_PROCESSES = Domain("recipe that keeps processes")
_NEAR_THE_END = 16
_MOST_KNOWN_BYTES, _BYTES_PER_STEP = 16 << 20, 2000
_STRICTNESS: dict[Policy, int] = {"first": 0, "deterministic": 1, "confirmed": 2, "safe": 3, "never": 4}


class ResolvedRecipe:
    """A recipe whose base is resolved and whose steps are checked.

    `asked` is each step's own setting, or else the recipe's, which is `reuse`. One that keeps its processes has a
    `restore_class`.
    """

    def __init__(
        self,
        base: StateId,
        fingerprint: bytes,
        calls: list[Call],
        asked: list[Reuse | None],
        reuse: Reuse | None,
        toolbox: Toolbox,
        restore_class: RestoreClass | None = None,
    ) -> None:
        self.keeps_processes = restore_class is not None
        self.base, self.fingerprint, self.calls, self.toolbox = base, fingerprint, calls, toolbox
        self._reuse = reuse
        self._naming = Naming(base, fingerprint, [call.action for call in calls], toolbox)
        # Callers share this recipe, and a naming works things out as it is asked.
        self._naming_lock = threading.Lock()
        self.whole = self._naming.prefix(len(calls))
        must_run = (
            at
            for at, call in enumerate(calls)
            if not name_may_stand_in(call.policy, asked[at], call.invocation)
        )
        if self.keeps_processes:
            # Tools' claims are about files, so no step of it is dropped or moved.
            steps = [call.key(base, fingerprint) for call in calls]
            name = ProvenanceName.from_raw(_KEEPS_PROCESSES.of(base.raw, restore_class, steps))
            self.whole = Named(name, tuple(range(len(calls))), frozenset())
            must_run = (at for at, call in enumerate(calls) if call.policy not in ("first", "deterministic"))
        self.nameable = next(must_run, len(calls))
        # The last hit by its name, which stands for as long as the epoch of the derivations beside it does.
        self.last_hit: tuple[object, Answer] | None = None

    def explain(self) -> list[str]:
        if self.keeps_processes:
            return [
                "it keeps its processes: the steps are named as written, within this host's restore class"
            ]
        with self._naming_lock:
            return self._naming.explain()

    @cached_property
    def prefixes(self) -> dict[int, Named]:
        """The prefixes that are named, longest first: the last few, and the powers of two.

        Naming all of them would take quadratic time. The steps between are found by their own keys.
        """
        lengths = range(self.nameable, 0, -1)
        chosen = (n for n in lengths if n > self.nameable - _NEAR_THE_END or n.bit_count() == 1)
        with self._naming_lock:
            named = {length: self._naming.prefix(length) for length in chosen}
        # A step that a claim drops or moves may be the one that starts a process.
        return {
            length: each for length, each in named.items() if not (self.keeps_processes and each.relied_on)
        }

    @cached_property
    def _policies(self) -> dict[bytes, Policy]:
        ranked = sorted(self.calls, key=lambda call: _STRICTNESS[call.policy])
        return {call.digest: call.policy for call in ranked}

    def policy_of(self, link: Link) -> Policy:
        """This caller's policy for a step of someone's chain."""
        if policy := self._policies.get(link.action_digest):
            return policy
        if self._reuse == "first" or (self._reuse == "safe" and link.policy != "deterministic"):
            return self._reuse
        return strictly(link)


class KnownRecipes:
    """Every rollout of a task asks for the same recipe, and checking and naming it is most of a hit's time."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, ResolvedRecipe] = {}
        self._bytes = 0

    def get(self, key: Hashable) -> ResolvedRecipe | None:
        return self._plans.get(key)

    def add(self, key: Hashable, plan: ResolvedRecipe, sent_bytes: int) -> None:
        size = 4 * sent_bytes + (1 + len(plan.calls)) * _BYTES_PER_STEP
        if size > _MOST_KNOWN_BYTES // 4 or any(call.secrets for call in plan.calls):
            return
        if self._bytes + size > _MOST_KNOWN_BYTES:
            self._plans, self._bytes = {}, 0
        self._plans[key] = plan
        self._bytes += size
