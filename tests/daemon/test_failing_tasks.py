"""What becomes of a daemon when one of its own tasks meets an error."""

import sys

from tests.daemons import Daemon
from tests.support import eventually

WITH_A_FAULT = """
import os, pkgutil, sys, trio
from trajcached.main import main

flag, owner, method = (sys.argv.pop(1) for _ in range(3))

async def fail(*_):
    while not os.path.exists(flag):
        await trio.sleep(0.02)
    os.unlink(flag)
    raise OSError("the fault")

setattr(pkgutil.resolve_name(owner), method, fail)
main()
"""


class Faulty(Daemon):
    def __init__(self, *method):
        super().__init__()
        self._method = method

    def program(self):
        return [sys.executable, "-P", "-c", WITH_A_FAULT, self.folder / "flag", *self._method]

    def fail(self):
        (self.folder / "flag").touch()
        eventually(lambda: "the fault" in self.log.read_text(), "the fault is logged")


def test_it_serves_on_when_tidying_fails():
    with Faulty("trajcached.operations.rollouts:Rollouts", "tidy") as daemon:
        daemon.fail()
        client = daemon.client()
        assert client.sh(client.empty(), "true").ok


def test_it_exits_when_a_task_ends_it_though_a_client_is_connected():
    with Faulty("trajcached.supervisor:Supervisor", "keep_watch") as daemon:
        client = daemon.client()
        branch = client.branch(client.empty())[0]
        assert branch.sh("true").ok and branch.sh("true").ok
        daemon.fail()
        assert eventually(daemon.process.poll, "it exits") == 1
        daemon.log.write_text("")
