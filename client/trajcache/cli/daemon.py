"""Starting and stopping a daemon by hand, and checking that one can run."""

import os
import sys

import click

from trajcache.cli.frame import Session, command
from trajcache.endpoint.launch import require_daemon


def _become(module: str, *words: str, **options: str | None) -> None:
    """These need the daemon's packages, which the client never imports."""
    require_daemon()
    named = [f"--{name}={value}" for name, value in options.items() if value is not None]
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *named, *words])


@command(context_settings={"ignore_unknown_options": True})
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def serve(session: Session, options: tuple[str, ...]) -> None:
    """Run the daemon in the foreground. OPTIONS are those of trajcached, and --address is its --listen.

    Examples:
      trajctl serve --store ./store --remote s3://bucket/states
    """
    _become("trajcached", *options, store=session.store, listen=session.address)


@command()
def shutdown(session: Session) -> None:
    """Stop the daemon once its running steps have finished, and wait until it is gone. Never starts one."""
    with session.progress("waiting for the daemon to stop"):
        stopped = session.client.shutdown()
    if not stopped and not session.json:
        session.note("no daemon was running")
    session.answer({"stopped": stopped})


@command()
@click.option(
    "--backend", metavar="NAME|module:Class", help="Run the conformance checks on this backend instead."
)
def doctor(session: Session, backend: str | None) -> None:
    """Check this machine and both mount drivers, and say how to fix each fault. Exits 1 if a check fails.

    It needs no daemon, and starts none.

    Examples:
      trajctl doctor
      trajctl doctor --backend folder
      trajctl doctor --backend remote_backend:ServiceBackend
    """
    if session.address:
        raise click.UsageError("doctor checks the machine that it runs on, so it takes no --address")
    _become("trajcached.doctor", *["--json"] * session.json, backend=backend, store=session.store)
