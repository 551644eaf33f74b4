"""The commands that mount a target, and store what a mount holds."""

from pathlib import Path
from typing import Any, get_args

import click

from trajcache.actions import Reuse
from trajcache.cli.actions import action_options, is_step, read_action
from trajcache.cli.frame import Session, command, target_argument
from trajcache.client.forking import POLICIES
from trajcache.client.mounts import Mount
from trajcache.history import Ending
from trajcache.text.documents import read_bytes

_MOST_OUTPUT = 30 << 20
_folder = click.argument("folder", metavar="DIR", type=click.Path(readable=False))


def _fields(mount: Mount) -> dict[str, Any]:
    return {"path": bytes(mount.path), "state": mount.state, "branch": mount.branch, "driver": mount.driver}


@command()
@target_argument
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(readable=False))
def mount(session: Session, target: str, folder: str | None) -> None:
    """Mount TARGET as a writable copy-on-write folder, and print its path. DIR must be empty or new.

    Examples:
      trajctl mount base ./work
      cd "$(trajctl mount "$branch")"
    """
    mounted = session.client.mount(target, folder)
    session.answer(_fields(mounted), mounted.path)


@command()
def mounts(session: Session) -> None:
    """List the mounts: path, driver, state and branch."""
    found = session.client.mounts()
    rows = [(mount.path, mount.driver, mount.state, mount.branch or "-") for mount in found]
    session.table(
        {"mounts": [_fields(mount) for mount in found]}, rows, ("PATH", "DRIVER", "STATE", "BRANCH")
    )


@command()
@_folder
@click.option("--tag", metavar="NAME", help="Tag the state.")
@click.option(
    "--runtime", metavar="LABEL", help="Record the step that you ran on the mount, in this runtime."
)
@click.option("--exit-code", type=click.IntRange(0, 255), metavar="N", help="The step's exit code.")
@click.option("--stdout", type=click.Path(path_type=Path), help="A file with the step's output.")
@click.option("--stderr", type=click.Path(path_type=Path), help="A file with the step's errors.")
@click.option(
    "--ending", type=click.Choice(get_args(Ending)), metavar="WHY", help="If it did not exit: timeout..."
)
@click.option("--processes-left", is_flag=True, help="The step left processes running.")
@click.option("--reuse", type=click.Choice(POLICIES), help="The policy that the step is looked up with.")
@action_options
def commit(
    session: Session,
    folder: str,
    tag: str | None,
    runtime: str | None,
    exit_code: int | None,
    stdout: Path | None,
    stderr: Path | None,
    ending: Ending | None,
    processes_left: bool,
    reuse: Reuse | None,
    **action: Any,
) -> None:
    """Store what a mount holds, and print the state id. The mount stays, and a mounted branch advances.

    With a step, also record it for `trajctl lookup --runtime`. It must be all that happened on the mount.

    Examples:
      trajctl commit ./work --tag edited
      trajctl commit ./work --runtime podman-4.3 --reuse confirmed --exit-code 0 --stdout out.txt -- make test
    """
    if is_step(action, runtime, exit_code is not None, stdout, stderr, ending, processes_left, reuse):
        if not runtime or exit_code is None:
            raise click.UsageError("recording a step needs --runtime and --exit-code")
        committed = session.client.commit_step(
            folder,
            runtime=runtime,
            exit_code=exit_code,
            stdout=read_bytes(stdout, _MOST_OUTPUT) if stdout else b"",
            stderr=read_bytes(stderr, _MOST_OUTPUT) if stderr else b"",
            ending=ending or "exited",
            processes_left=processes_left,
            reuse=reuse,
            tag=tag,
            **read_action(action),
        )
    else:
        committed = session.client.commit(folder, tag=tag)
    if committed.reason and not session.json:
        session.note(committed.reason)
    session.answer(committed, committed.state)


@command()
@_folder
@click.option("--discard", is_flag=True, help="Drop uncommitted changes.")
def unmount(session: Session, folder: str, discard: bool) -> None:
    """Remove a mount. Refuses if it is in use, or has uncommitted changes.

    Examples:
      trajctl unmount ./work --discard
    """
    session.client.unmount(folder, discard=discard)
    session.answer({"unmounted": folder})
