"""What a sandbox is asked to run, and how that ended."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from trajcache.actions import Limits
from trajcache.errors import InvalidInput
from trajcache.history import Ending
from trajcached.sandbox.inside.jobs import KILLED

Cap = Literal["", "memory", "processes"]

_TIMED_OUT = 124


class Command(Struct, frozen=True):
    """An empty `cwd` is /workspace, or / in an image. An empty `user` is root. A limit of None is no cap.

    A variable whose value is None is unset. A `network` of None leaves the network as it is, and `keep_caps` does
    the same for the caps on memory, processes and CPUs, if any were set. `fixed_variables` gives an image the
    variables that a workspace always has.
    """

    argv: Sequence[bytes]
    env: Mapping[bytes, bytes | None] = {}
    cwd: bytes = b""
    user: str = ""
    stdin: bytes = b""
    network: bool | None = False
    merge_stderr: bool = False
    limits: Limits = Limits()
    keep_caps: bool = False
    fixed_variables: bool = False
    # A descriptor of the daemon's, which a command that is `run` gets as `linux.EXTRA_DESCRIPTOR`.
    extra_file: int | None = None

    def check(self) -> None:
        if not self.argv or not self.argv[0]:
            raise InvalidInput("the command is empty")
        if any(b"\0" in text for text in (*self.argv, *filter(None, self.env.values()), self.cwd)):
            raise InvalidInput(
                "a command's arguments, variables and working directory cannot hold a NUL byte"
            )
        for name in self.env:
            if not name or b"=" in name or b"\0" in name:
                raise InvalidInput(f"{name.decode(errors='replace')!r} cannot name an environment variable")


class Caps(Struct, frozen=True):
    """The limits that cover a whole sandbox."""

    memory_bytes: int | None = None
    processes: int | None = None
    cpus: float | None = None

    @classmethod
    def of(cls, limits: Limits) -> "Caps":
        return cls(limits.memory_bytes, limits.processes, limits.cpus)


class Finish(Struct, frozen=True):
    """`networked` means that a packet left the sandbox's loopback, not just that one could have.

    `processes_left` covers the whole sandbox, and System V objects too. `cpu_ns` is what the command and the
    children that ended before it used. `cap_reached` names the cap at which a process was killed or a fork
    refused meanwhile. `disturbed` says what, besides the state, the command found in the sandbox. With either of
    those two, the outcome does not follow from the state and the command.
    """

    exit_code: int
    ending: Ending
    networked: bool
    processes_left: bool
    cpu_ns: int = 0
    cap_reached: Cap = ""
    disturbed: str = ""
    last_pid: int = 0
    # An estimate of how long it stood by for the filesystem or for a processor, which is no wait of its own.
    stalled_ns: int = 0


def exit_code_of(reported: int, imposed: Ending | None) -> int:
    """A command that was cut short must not look like a success."""
    if imposed == "timeout":
        return _TIMED_OUT
    return reported or KILLED if imposed else reported
