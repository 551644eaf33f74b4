"""The kinds of thing that can happen on a mount, as the recorder is told of them."""

from typing import ClassVar

from msgspec import Struct
from msgspec.structs import asdict

from trajcache.actions import Action
from trajcache.history import Owner
from trajcached.base import clock
from trajcached.cache.calls import Call
from trajcached.cache.outputs import Transcript
from trajcached.cache.reuse import Judgement
from trajcached.execution.rollout import StepKind
from trajcached.sandbox import Finish
from trajcached.sandbox.bash_session import Shell
from trajcached.tables.branches import Carried
from trajfs.mounts import PrivateFiles, Snapshot
from trajfs.mounts.kernel import file_clock_ns
from trajfs.state import State


class Start(Struct, frozen=True):
    """When work on a mount began. `file_clock_ns` is by the coarser clock that the kernel stamps files with."""

    time_ns: int
    file_clock_ns: int

    @classmethod
    def now(cls) -> "Start":
        return cls(clock.now_ns(), file_clock_ns())


class Setting(Struct, frozen=True):
    """What a piece of work began from, and what ran beside it.

    `was_live` says that other processes ran during the work, and `stays_live` that the rollout keeps some.
    `saw_secrets` is about its container. A user's mount keeps its own file times, so its own state is
    stored even if the step adopts another. `tag` is given to the result in the change that names it.
    `remark` is added to the step's reason.
    """

    parent: State
    start: Start
    seed: bytes
    private: PrivateFiles
    arrangement: str
    was_live: bool = False
    stays_live: bool = False
    saw_secrets: bool = False
    is_users_mount: bool = False
    tag: str = ""
    remark: str = ""


class Capture(Snapshot, frozen=True):
    """A mount's files at one moment, and what the sandbox on it held then, if it is one of the daemon's."""

    carried: Carried | None = None
    has_volatile_files: bool = False

    @classmethod
    def of(
        cls, files: Snapshot, carried: Carried | None = None, has_volatile_files: bool = False
    ) -> "Capture":
        return cls(**asdict(files), carried=carried, has_volatile_files=has_volatile_files)


class Ran(Struct, frozen=True):
    """A command. `miss` is why it was run and not reused."""

    kind: ClassVar[StepKind] = "exec"
    call: Call
    miss: Judgement
    finish: Finish
    fingerprint: bytes
    transcript: Transcript
    duration_ns: int
    lost_its_writes: bool = False
    # What its session has become, if that has changed, and what did not carry over.
    shell: Shell | None = None
    note: str = ""

    @property
    def action(self) -> Action:
        return self.call.action

    @property
    def owner(self) -> Owner:
        return self.call.owner

    @property
    def began_from_parent_alone(self) -> bool:
        """With no other processes or unstored files, and so says something about the state before it."""
        return self.miss.cause not in ("live", "private", "mixed")


class Put(Struct, frozen=True):
    """A caller's files were written."""

    kind: ClassVar[StepKind] = "put"
    miss: ClassVar[Judgement] = Judgement("put", "files were put")
    paths: tuple[bytes, ...]
    owner: Owner

    @property
    def action(self) -> Action:
        return Action("put", argv=self.paths)


class Saved(Struct, frozen=True):
    """Whatever the mount holds, for the reason in `miss`. If that is nothing new, it makes no step."""

    kind: ClassVar[StepKind] = "commit"
    action: ClassVar[Action] = Action("commit")
    owner: ClassVar[Owner] = "agent"
    miss: Judgement


Work = Ran | Put | Saved
