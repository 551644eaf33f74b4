"""What the daemon records of a rollout. Bundles and rollout trees are made from these records."""

from typing import Literal

from msgspec import Struct

from trajcache.actions import Action, Reuse
from trajcache.names import BranchId, StateId

Status = Literal["executed", "hit"]
Owner = Literal["agent", "harness", "verifier"]
Ending = Literal["exited", "timeout", "cancelled", "memory", "processes", "disk", "output", "fault"]


class Output(Struct, frozen=True, array_like=True):
    """One output stream, with secrets masked: the bytes themselves if short, else a blob's digest."""

    size: int = 0
    inline: bytes = b""
    blob: bytes = b""


class Execution(Struct, frozen=True, array_like=True):
    """The receipt of one real run. Every hit points to one of these.

    `id` is random, so receipts from different machines never collide. `seed_mark` tells entropy seeds apart
    without revealing them. `origin` is the public key of the store that ran it, or empty for this one.
    `runtime` labels a caller's own sandbox, whose exit code and output the daemon was only told. `note` is what
    every caller who is given this run must hear of it. `volatile` holds what the sandbox then had in /dev/shm and
    the like; a receipt with any is never shared.
    """

    id: str
    parent: StateId
    state: StateId
    exit_code: int
    stdout: Output
    stderr: Output
    started_ns: int
    duration_ns: int
    ending: Ending
    networked: bool
    seed_mark: bytes
    arrangement: str
    fingerprint: bytes
    origin: str = ""
    runtime: str = ""
    note: str = ""
    last_pid: int = 0
    volatile: Output = Output()


def with_note(reason: str, execution: Execution) -> str:
    return f"{reason}; {execution.note}" if execution.note else reason


class Step(Struct, frozen=True, array_like=True):
    """One entry in a branch's history: an action that was run or reused, files put, or a mount committed.

    `sequence` is the step's place in the store's event order. `index` counts from the start of the rollout,
    so a branch forked after step 5 numbers its own first step 6. `live` means that processes outlived the step.
    `lost_processes` marks the first step after the branch lost its processes.
    """

    branch: BranchId
    index: int
    sequence: int
    time_ns: int
    kind: Literal["exec", "put", "commit"]
    action: Action
    status: Status
    reason: str
    execution_id: str
    state: StateId
    live: bool = False
    owner: Owner = "agent"
    lost_processes: bool = False


class BranchRecord(Struct, frozen=True, array_like=True):
    """One rollout. A fork of a branch shares the first `forked_at` steps of `parent`.

    `length` includes those steps. `inexact` says why a fork of a live branch may differ from its parent.
    `job` names the run that it is part of, and `task` the problem that it works on.
    """

    id: BranchId
    base: StateId
    parent: BranchId | None
    forked_at: int
    sequence: int
    created_ns: int
    head: StateId
    length: int
    reuse: Reuse | None = None
    inexact: str = ""
    expires_ns: int | None = None
    released_ns: int | None = None
    job: str = ""
    task: str = ""
