'''trajctl. Only the module of the command that is run gets imported.

To add a command, list it in `COMMANDS` and write it in its module, under its own name or with `_` after it:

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

# Heading -> command -> (module, summary).
COMMANDS = {
    "Make states": {
        "import": ("recipes", "Store a folder, an archive or an image"),
        "realize": ("recipes", "Get a recipe's state, running only what is new"),
        "run": ("recipes", "The same as realize"),
        "name": ("recipes", "Print a recipe's provenance name"),
        "lookup": ("steps", "Say whether a result can be reused"),
    },
    "Roll out": {
        "branch": ("branch", "Start rollouts from a target"),
        "exec": ("steps", "Run or reuse one step"),
        "interrupt": ("history", "End a branch's running command, and keep its step"),
        "log": ("history", "List a branch's steps"),
        "branches": ("history", "List the branches"),
        "release": ("history", "End branches and their processes"),
        "tag": ("history", "Set, delete or list tags"),
        "show": ("history", "Say what a target is"),
    },
    "Files": {
        "ls": ("files", "List a target's files"),
        "cat": ("files", "Print a target's files"),
        "cp": ("files", "Copy files into or out of a target"),
        "diff": ("files", "List the paths that differ between two targets"),
        "export": ("files", "Write a target as an archive, or its history as a record"),
        "mount": ("mounts", "Mount a target as a writable folder"),
        "commit": ("mounts", "Store what a mount holds"),
        "unmount": ("mounts", "Remove a mount"),
        "mounts": ("mounts", "List the mounts"),
    },
    "Trust": {
        "annotations": ("annotations", "Show and check tool annotations"),
        "verify": ("audit", "Run recorded steps again and compare"),
        "quarantine": ("audit", "List or release the tools that broke a claim"),
        "events": ("audit", "Print the daemon's events"),
        "measure": ("measure", "Estimate what caching would save on your trajectories"),
    },
    "Records": {
        "record": ("record", "Record tasks, decisions, outcomes and rewards"),
        "bundle": ("bundle", "Validate, show and redact Bundles"),
        "tree": ("tree", "Draw a tree of rollouts"),
    },
    "Share": {
        "push": ("fleet", "Send a state to the remote"),
        "pull": ("fleet", "Fetch a state from the remote"),
        "key": ("fleet", "Print this store's public key"),
        "trust": ("fleet", "Choose whose results to accept"),
        "memory": ("fleet", "Attach or restore a memory image"),
    },
    "Operate": {
        "stats": ("admin", "Show hits, misses and time saved"),
        "du": ("space", "Show disk use"),
        "gc": ("space", "Evict states to free space"),
        "pin": ("space", "Protect a state from eviction"),
        "unpin": ("space", "Remove a pin"),
        "rm": ("space", "Remove a state, a tag or a branch"),
        "fsck": ("space", "Check the store for damage"),
        "compact": ("space", "Return free space to the filesystem"),
        "inspect": ("space", "Print a stored object or record"),
        "service": ("admin", "Install the systemd units"),
        "doctor": ("doctor", "Check this machine, or a sandbox backend"),
        "serve": ("daemon", "Run the daemon in the foreground"),
        "shutdown": ("daemon", "Stop the daemon"),
        "completion": ("completion", "Print the shell completion script"),
    },
}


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
