"""Ways to steer and count real executions."""

import os
import random
import signal
from pathlib import Path

from tests.daemons import next_second
from tests.support import eventually

# A random reader that no annotation can see, because it hides in a file.
ROLL = {"roll": "#!/bin/sh\nod -An -N8 -tx8 /dev/urandom\n"}


def workspace(client, files=()):
    """A state that no other test has, so that tests can share a daemon."""
    return client.write_files(
        client.empty(), {"unique": os.urandom(8).hex(), **dict(files)}, mode=0o755
    ).state


def thrice(run):
    """Three results, of which the first two could confirm the third."""
    first = run()
    next_second()
    return first, run(), run()


def statuses(results):
    return [result.status for result in results]


def count(client, kind):
    return sum(event.kind == kind for event in client.events())


class Gate:
    """A shell command that blocks until the test lets it through, or makes it die of a signal."""

    def __init__(self):
        self._seconds = f"600.{random.SystemRandom().randrange(10**12)}"
        self.sleep = f"sleep {self._seconds}"
        self.command = f"{{ {self.sleep}; [ $? = 143 ] || kill -9 $$; }} 2>/dev/null"

    def waiting(self):
        pids = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if path.read_bytes() == f"sleep\0{self._seconds}\0".encode():
                    pids.append(int(path.parent.name))
            except OSError:
                continue
        return pids

    def reached(self, steps=1):
        eventually(lambda: len(self.waiting()) >= steps, f"{steps} steps are at the gate")

    def open(self, signal_number=signal.SIGTERM):
        self.reached()
        pids = self.waiting()
        for pid in pids:
            os.kill(pid, signal_number)
        eventually(lambda: not set(pids) & set(self.waiting()), "they have left the gate")

    def fail(self):
        self.open(signal.SIGKILL)
