'''trajctl. Only the module of the command that is run gets imported.

To add a command, list it in `commands.py` and write it in its module, under its own name or with `_` after it:

    from trajcache.cli.frame import Session, command, group

    @command()
    @click.argument("target")
    def du(session: Session, target: str) -> int | None:
        """Show what a target takes on disk.

        Examples:
          trajctl du base
        """
        reply = session.connection.unary("AdminService/Usage", pb.UsageRequest(target=target), pb.UsageResponse)
        session.answer({"bytes": reply.size}, reply.size)

`@group()` makes a command with subcommands, each written with `@the_group.command()`. Every command gets `--json`,
`--store`, `--address` and `--annotations`, and a `Session`, which has the client and writes the output. It returns
its exit status: None, or 1 for an answer of "no". To fail, it raises one of `trajcache.errors`, which gives one line
and status 2.
'''

import gc
import os
import sys

from trajcache.cli.deferring import defer_unused_modules


def main() -> None:
    # Importing makes many objects and no garbage.
    gc.set_threshold(200_000)
    defer_unused_modules()
    # gRPC's own log would repeat our one-line errors.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for stream in ("stdin", "stdout", "stderr"):
        if getattr(sys, stream) is None:
            setattr(sys, stream, open(os.devnull, "r+"))  # noqa: SIM115
    try:
        from trajcache.cli.frame import run

        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    # Tearing the interpreter down would take longer than most commands do.
    os._exit(status)
