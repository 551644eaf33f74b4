"""Copies a sandbox's processes with CRIU.

`dump` writes them into an `Image`, which lies in memory. `restore` takes a fresh sandbox on the same files, and
starts them among its mounts, in its network and in its control group, so they get the walls that any step gets.
"""

from trajcached.sandbox.criu.dump import dump
from trajcached.sandbox.criu.image import Image
from trajcached.sandbox.criu.keeper_build import keeper_build
from trajcached.sandbox.criu.layout import keeper_files
from trajcached.sandbox.criu.program import Criu, NotExact
from trajcached.sandbox.criu.restore import restore
from trajcached.sandbox.criu.trial import try_checkpoint

__all__ = [
    "Criu",
    "Image",
    "NotExact",
    "dump",
    "keeper_build",
    "keeper_files",
    "restore",
    "try_checkpoint",
]
