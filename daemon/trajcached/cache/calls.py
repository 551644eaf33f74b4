"""A call: an action that has been checked against the tools, with the policy that applies to it."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import Action, Limits, Reuse
from trajcache.edits import EDIT_TOOLS
from trajcache.errors import InvalidInput, LimitExceeded
from trajcache.hashing import Domain
from trajcache.history import Owner
from trajcache.names import StateId
from trajcache.tools import Invocation
from trajcached.base.config import Config
from trajcached.cache import reuse
from trajcached.cache.quarantine import Quarantine
from trajcached.sandbox import Process
from trajcached.tables.ledger import Ledger
from trajfs.state import RunConfig

_STEP_KEY = Domain("step key")
_VARIABLE = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_NO_LIMITS = Limits()
_MOST_LABEL_CHARACTERS = 200
_FOREIGN = reuse.Plainness(why_not="it is run by another runtime, whose surroundings are unknown")


class Call(Struct, frozen=True):
    """`secrets` holds values, so a call is never stored. `runtime` labels someone else's sandbox.

    `plain` is filled in for one state, once the call has missed there. `on_start` is given the process of a
    background action.
    """

    action: Action
    digest: bytes
    invocation: Invocation
    policy: reuse.Policy
    secrets: Mapping[str, bytes]
    runtime: str = ""
    owner: Owner = "agent"
    call_id: str = ""
    plain: reuse.Plainness = reuse.UNJUDGED
    on_start: Callable[[Process], None] = Process.let_go

    @property
    def awaits_plainness(self) -> bool:
        return self.plain is reuse.UNJUDGED and self.policy not in ("never", "deterministic")

    def variables(self, config: RunConfig) -> dict[bytes, bytes | None]:
        """Those that the command gets beside the sandbox's own. None unsets one."""
        secrets = {name.encode(): value for name, value in self.secrets.items()}
        return {**dict(config.env), **self.action.env, **secrets, **self.invocation.env}

    def with_fixed_variables(self) -> "Call":
        """As a recipe runs it on an image. Steps that run no program have no variables.

        A session would carry them into every rollout that starts from the recipe.
        """
        if self.action.tool in EDIT_TOOLS or self.action.session:
            return self
        action = replace(self.action, fixed_variables=True)
        return replace(self, action=action, digest=action.digest())

    def cwd(self, config: RunConfig) -> bytes:
        return posixpath.join(config.cwd, self.action.cwd) if self.action.cwd else config.cwd

    def key(self, parent: StateId, fingerprint: bytes) -> bytes:
        return step_key(parent, self.digest, self.invocation.definition, fingerprint, self.runtime)


def step_key(
    parent: StateId, action_digest: bytes, definition: bytes, fingerprint: bytes, runtime: str = ""
) -> bytes:
    return _STEP_KEY.of(parent.raw, action_digest, definition, fingerprint, runtime)


class Calls:
    def __init__(self, ledger: Ledger, quarantine: Quarantine, config: Config) -> None:
        self._quarantine = quarantine
        self._config = config
        self._caps = config.limits.step_caps()
        self._secret_key: bytes = ledger.meta.get(b"secret key") or os.urandom(32)
        with ledger.change() as change:
            change.put(ledger.meta, b"secret key", self._secret_key)

    def hash_secrets(self, secrets: Mapping[str, bytes]) -> dict[str, bytes]:
        for name, value in secrets.items():
            if not _VARIABLE.fullmatch(name):
                raise InvalidInput(f"{name[:80]!r} cannot name a secret: it is not a variable name")
            if 0 in value:
                raise InvalidInput(f"the secret {name} holds a NUL byte, which no variable can")
        return {name: blake3(value, key=self._secret_key).digest() for name, value in secrets.items()}

    def prepare(
        self,
        action: Action,
        asked: Reuse | None,
        secrets: Mapping[str, bytes] | None = None,
        runtime: str = "",
        *,
        in_recipe: bool = False,
    ) -> Call:
        """`asked` is the nearest of the step's, recipe's and branch's settings."""
        try:
            digest = action.digest()
        except (OverflowError, UnicodeError, RecursionError) as error:
            raise InvalidInput(f"the arguments of tool {action.tool!r} cannot be encoded: {error}") from None
        toolbox = self._quarantine.toolbox
        invocation = toolbox.describe(action) if runtime else toolbox.resolve(action)
        if len(runtime) > _MOST_LABEL_CHARACTERS:
            raise LimitExceeded(f"a runtime's label has at most {_MOST_LABEL_CHARACTERS} characters")
        if action.limits != _NO_LIMITS and not runtime:
            self.limits(action)
        default = "confirmed" if in_recipe and self._config.reuse == "safe" else self._config.reuse
        policy, plain = reuse.policy_for(asked, invocation, default), _FOREIGN if runtime else reuse.UNJUDGED
        return Call(action, digest, invocation, policy, secrets or {}, runtime, plain=plain)

    def limits(self, action: Action) -> Limits:
        """The action's own limits, and the daemon's where it has none."""
        if action.limits == _NO_LIMITS:
            return self._caps
        chosen = {}
        for field in Limits.__struct_fields__:
            asked, cap = getattr(action.limits, field), getattr(self._caps, field)
            if asked is not None and not asked > 0:
                raise InvalidInput(f"the limit {field} must be above zero, not {asked}")
            if asked is not None and cap is not None and asked > cap:
                raise LimitExceeded(
                    f"the step asks for {field} = {asked}, above the daemon's {cap}; "
                    f"raise limits.{field} in its configuration"
                )
            chosen[field] = asked or cap
        return Limits(**chosen)
