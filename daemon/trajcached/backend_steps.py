"""A backend's boxes joined to the cache. This runs in the caller's process, through the public client.

Restoring and stepping need a daemon on this machine.
"""

import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from trajcache.actions import Reuse
from trajcache.errors import Refused
from trajcache.history import Status
from trajcache.names import StateId
from trajfs.backends.folder import FolderBox
from trajfs.backends.inventory import asking
from trajfs.backends.protocol import Backend, Box, Limit
from trajfs.backends.transfer import as_tar, copy_back, destroy, fill_new_box

if TYPE_CHECKING:
    from trajcache import Client, Target
    from trajcache.client.options import ActionOptions


class Step(Struct, frozen=True):
    """What came of `run_step`. It passes as a target."""

    state: StateId
    status: Status
    reason: str
    exit_code: int
    stdout: bytes
    stderr: bytes

    @property
    def target(self) -> str:
        return self.state


def capture(
    client: "Client", backend: Backend, box: Box, *, rootfs: bool = False, tag: str | None = None
) -> StateId:
    """Store the box's files as a workspace, or with `rootfs` as an image. The same files give the same state."""
    with tempfile.NamedTemporaryFile(prefix="trajcache-capture-", suffix=".tar") as archive:
        archive.writelines(as_tar(box, with_times=Limit.TIMES not in backend.limits))
        archive.flush()
        return client.import_path(archive.name, rootfs=rootfs, tag=tag)


def restore(client: "Client", backend: Backend, target: "Target") -> Box:
    """A new box with the target's files and fresh entropy. The caller destroys it."""
    with client.mount(target, discard=True) as mount:
        return fill_new_box(backend, FolderBox(mount.path))


def run_step(
    client: "Client",
    backend: Backend,
    target: "Target",
    argv: Sequence[str | bytes],
    *,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    timeout: float | None = None,
    reuse: Reuse | None = None,
) -> Step:
    """Reuse this step, or else run it in a new box and record it. A branch does not advance."""
    start = client.describe(target)
    if start.root_kind != "workspace":
        raise Refused("a box runs its own programs, so a step in one needs a workspace, and this is an image")
    action: ActionOptions = {"env": env, "stdin": stdin, "timeout": timeout, "network": not backend.offline}
    found = client.lookup_step(start.state, argv, runtime=backend.runtime, reuse=reuse, **action)
    if hit := found.result:
        return Step(hit.state, "hit", found.reason, hit.exit_code, hit.stdout, hit.stderr)
    words = [os.fsencode(word) for word in argv]
    variables = {os.fsencode(name): os.fsencode(value) for name, value in (env or {}).items()}
    with client.mount(start.state, discard=True) as mount:
        files = FolderBox(mount.path)
        box = fill_new_box(backend, files)
        try:
            began = time.monotonic()
            with asking("run the command"):
                ran = box.run(words, variables, stdin, timeout)
            duration = time.monotonic() - began
            copy_back(box, files, with_times=Limit.TIMES not in backend.limits)
        finally:
            destroy(box)
        committed = client.commit_step(
            mount.path,
            argv,
            runtime=backend.runtime,
            exit_code=ran.exit_code,
            stdout=ran.stdout,
            stderr=ran.stderr,
            ending="timeout" if ran.timed_out else "exited",
            processes_left=ran.processes_left,
            duration=duration,
            reuse=reuse,
            **action,
        )
    return Step(committed.state, "executed", committed.reason, ran.exit_code, ran.stdout, ran.stderr)
