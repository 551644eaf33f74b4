"""An action: a tool, its arguments, and all else that shapes the run."""

from typing import Any, Literal

from msgspec import Struct

from trajcache.hashing import Domain

Reuse = Literal["safe", "confirmed", "first", "never"]

EXEC_TOOL = "exec"
_ACTION = Domain("action")


class Limits(Struct, frozen=True, array_like=True):
    """Caps on one step. None leaves the cap to the daemon."""

    timeout_seconds: float | None = None
    memory_bytes: int | None = None
    processes: int | None = None
    written_bytes: int | None = None
    output_bytes: int | None = None


class Action(Struct, frozen=True, array_like=True):
    """The built-in tool `exec` runs `argv`; every other tool takes the JSON values in `args`.

    An empty `cwd` or `user` means the state's own. `secrets` maps a variable to a keyed hash of its value,
    so an action is safe to store and show.
    """

    tool: str = EXEC_TOOL
    args: dict[str, Any] = {}
    argv: tuple[bytes, ...] = ()
    cwd: bytes = b""
    env: dict[bytes, bytes] = {}
    stdin: bytes = b""
    user: str = ""
    network: bool = False
    merge_stderr: bool = False
    limits: Limits = Limits()
    secrets: dict[str, bytes] = {}
    session: str = ""

    def digest(self) -> bytes:
        how = (self.cwd, sorted(self.env.items()), self.stdin, self.user, self.network, self.merge_stderr)
        # A field that the first release lacked is hashed only where it is used, so that old digests stay.
        later = [{"session": self.session}] if self.session else []
        return _ACTION.of(self.tool, self.args, self.argv, how, self.limits, self.secrets, *later)
