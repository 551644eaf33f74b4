"""Run a command as an ordinary user who may use FUSE, whatever the mode of this machine's /dev/fuse."""

import os
import pwd
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from shlex import quote

from tests.support import CHECKOUT, require_programs, require_root

# On every Debian, with a gid unlike its uid. `nobody` would look like an unmapped owner in a user namespace.
USER = pwd.getpwnam("games")


def unprivileged(*command: str | Path) -> list[str]:
    """A command line that runs `command` as USER, with the same pid, in a mount namespace of its own.

    Its mounts are seen only by its children and through `beside`, and go when the last of them ends.
    """
    require_root()
    require_programs("unshare", "setpriv", "fusermount3")
    return ["unshare", "--mount", "sh", "-ec", _setup(), "sh", *as_user(command)]


def beside(pid: int, *command: str | Path) -> list[str]:
    """A command line that runs `command` as USER among the mounts of an `unprivileged` process that is up."""
    return ["nsenter", "--mount", f"--target={pid}", *as_user(command)]


@contextmanager
def user_folder() -> Iterator[Path]:
    """A folder that belongs to USER, who cannot enter pytest's own."""
    require_root()
    folder = tempfile.mkdtemp(prefix="trajcache-user-")
    os.chown(folder, USER.pw_uid, USER.pw_gid)
    try:
        yield Path(folder)
    finally:
        subprocess.run(["rm", "-rf", "--one-file-system", folder], check=True)


def as_user(command: Sequence[str | Path], gid: int = USER.pw_gid) -> list[str]:
    """`subprocess`'s own `user` would fork, which grpcio does not survive while a call is under way."""
    return [
        "setpriv",
        f"--reuid={USER.pw_uid}",
        f"--regid={gid}",
        "--clear-groups",
        *map(str, command),
    ]


def _setup() -> str:
    """A script that gives the namespace a FUSE node, /etc/mtab, and a way to this Python and this checkout.

    Where the last two lie in a closed folder, such as root's home, an empty one stands in for it and holds only them.
    """
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)})
    closed = {
        path: above for path in needed for above in path.parents if not above.stat().st_mode & stat.S_IXOTH
    }
    lines = ["spot=$(mktemp -d)", 'mount -t tmpfs tmpfs "$spot"', 'mknod -m 666 "$spot/fuse" c 10 229']
    lines.append('mount --bind "$spot/fuse" /dev/fuse')
    if not os.path.exists("/etc/mtab"):
        lines += ['mkdir -m 755 "$spot/etc"', 'ln -s /proc/self/mounts "$spot/etc/mtab"']
        lines.append('mount -t overlay -o "lowerdir=$spot/etc:/etc" overlay /etc')
    lines += [f'mount --mkdir --bind {quote(str(path))} "$spot/{at}"' for at, path in enumerate(closed)]
    lines += [f"mount -t tmpfs -o mode=755 tmpfs {quote(str(above))}" for above in set(closed.values())]
    lines += [f'mount --mkdir --bind "$spot/{at}" {quote(str(path))}' for at, path in enumerate(closed)]
    return "\n".join([*lines, 'umount --recursive "$spot"', 'rmdir "$spot"', 'exec "$@"'])
