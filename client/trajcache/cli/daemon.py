"""Starting and stopping a daemon by hand."""

import os
import sys

import click

from trajcache.cli.frame import Session, command
from trajcache.endpoint.launch import require_daemon


@command(context_settings={"ignore_unknown_options": True})
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def serve(session: Session, options: tuple[str, ...]) -> None:
    """Run the daemon in the foreground. OPTIONS are those of trajcached, and --address is its --listen.

    Examples:
      trajctl serve --store ./store --remote s3://bucket/states
    """
    require_daemon()
    shared = {"store": session.store, "listen": session.address}
    words = [f"--{name}={value}" for name, value in shared.items() if value]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "trajcached", *words, *options])


@command()
def shutdown(session: Session) -> None:
    """Stop the daemon once its running steps have finished, and wait until it is gone. Never starts one."""
    with session.progress("waiting for the daemon to stop"):
        stopped = session.client.shutdown()
    if not stopped and not session.json:
        session.note("no daemon was running")
    session.answer({"stopped": stopped})
