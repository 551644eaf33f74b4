"""Mount states, and snapshot what is written to them.

A `Mounter` hands out `Mount`s. Each driver (`fuse_driver`, `overlay_driver`) reports `changes`, from which
`snapshots` makes a tree. Both rest on the processes of `server`, which alone import pyfuse3.
"""

from trajfs.entropy import PrivateFile, PrivateFiles
from trajfs.mounts.mount import Mount, Snapshot
from trajfs.mounts.mounter import Mounter
from trajfs.mounts.protocol import Owner
from trajfs.mounts.recovery import Abandoned

__all__ = ["Abandoned", "Mount", "Mounter", "Owner", "PrivateFile", "PrivateFiles", "Snapshot"]
