"""An action: a tool, its arguments, and all else that shapes the run."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from trajcache.hashing import Domain

Reuse = Literal["safe", "confirmed", "first", "never"]

EXEC_TOOL = "exec"
_ACTION = Domain("action")
_LATER_FIELDS = ("session", "fixed_variables", "background", "terminal")


class Limits(Struct, frozen=True, array_like=True):
    """Caps on one step. None leaves the cap to the daemon."""

    timeout_seconds: float | None = None
    memory_bytes: int | None = None
    processes: int | None = None
    written_bytes: int | None = None
    output_bytes: int | None = None
    cpus: float | None = None

    def first_fields(self) -> tuple[Any, ...]:
        """Those that the first release had."""
        return astuple(self)[:5]


class Action(Struct, frozen=True, array_like=True):
    """The built-in tool `exec` runs `argv`; every other tool takes the JSON values in `args`.

    An empty `cwd` or `user` means the state's own. `secrets` maps a variable to a keyed hash of its value,
    so an action is safe to store and show. A variable whose value is None is unset.

    The daemon sets the last three. `fixed_variables` marks a recipe's step on an image. A `background` action was
    started to run beside the steps, perhaps on a `terminal` of so many rows and columns.
    """

    tool: str = EXEC_TOOL
    args: dict[str, Any] = {}
    argv: tuple[bytes, ...] = ()
    cwd: bytes = b""
    env: dict[bytes, bytes | None] = {}
    stdin: bytes = b""
    user: str = ""
    network: bool = False
    merge_stderr: bool = False
    limits: Limits = Limits()
    secrets: dict[str, bytes] = {}
    session: str = ""
    fixed_variables: bool = False
    background: bool = False
    terminal: tuple[int, int] | None = None

    def digest(self) -> bytes:
        how = (self.cwd, sorted(self.env.items()), self.stdin, self.user, self.network, self.merge_stderr)
        first = (self.tool, self.args, self.argv, how, self.limits.first_fields(), self.secrets)
        return _ACTION.of(*first, later) if (later := self.later_fields()) else _ACTION.of(*first)

    def later_fields(self) -> dict[str, Any]:
        """Those that the first release lacked. They are hashed only where they are used, so that old digests stay."""
        later = {name: value for name in _LATER_FIELDS if (value := getattr(self, name))}
        return later | {"cpus": self.limits.cpus} if self.limits.cpus else later
