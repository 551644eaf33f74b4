"""The clock that the kernel stamps files with, which moves only every few milliseconds.

Steps can follow each other faster than that. `make` would then miss an edit, as it never does between two
`docker exec`s.
"""

import os
import time

from trajcached.sandbox.inside.linux import memory_file
from trajfs.mounts.kernel import file_clock_ns

_NAP_SECONDS = 0.0005
# In case the time of day has been set back.
_MOST_NAPS = 40


def move_past(moment_ns: int) -> None:
    """Return once any file that is written gets a later time than this one."""
    if file_clock_ns() > moment_ns:
        return
    probe = memory_file()
    try:
        for nap in range(_MOST_NAPS):
            # Since Linux 6.13, touching a file whose time has just been read moves the clock up to the present.
            if os.fstat(probe).st_mtime_ns > moment_ns:
                return
            if nap > 1:
                time.sleep(_NAP_SECONDS)
            os.utime(probe)
    finally:
        os.close(probe)
