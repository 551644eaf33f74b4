"""What a sandbox is asked to run, and how that ended."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from trajcache.actions import Limits
from trajcache.errors import InvalidInput
from trajcache.history import Ending


class Command(Struct, frozen=True):
    """An empty `cwd` is /workspace, or / in an image. An empty `user` is root. A limit of None is no cap."""

    argv: Sequence[bytes]
    env: Mapping[bytes, bytes] = {}
    cwd: bytes = b""
    user: str = ""
    stdin: bytes = b""
    network: bool = False
    merge_stderr: bool = False
    limits: Limits = Limits()

    def check(self) -> None:
        if not self.argv or not self.argv[0]:
            raise InvalidInput("the command is empty")
        if any(b"\0" in text for text in (*self.argv, *self.env.values(), self.cwd)):
            raise InvalidInput(
                "a command's arguments, variables and working directory cannot hold a NUL byte"
            )
        for name in self.env:
            if not name or b"=" in name or b"\0" in name:
                raise InvalidInput(f"{name.decode(errors='replace')!r} cannot name an environment variable")


class Finish(Struct, frozen=True):
    """`networked` means that a packet left the sandbox's loopback, not just that one could have."""

    exit_code: int
    ending: Ending
    networked: bool
    processes_left: bool
