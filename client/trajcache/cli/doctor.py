import os
import sys

import click

from trajcache.cli.frame import Session, command
from trajcache.endpoint.launch import require_daemon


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
    require_daemon()
    options = {"backend": backend, "store": session.store}
    words = [f"--{name}={value}" for name, value in options.items() if value is not None]
    # The checks need the daemon's packages, which the client never imports.
    os.execv(
        sys.executable, [sys.executable, "-P", "-m", "trajcached.doctor", *words, *["--json"] * session.json]
    )
