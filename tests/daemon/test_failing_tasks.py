"""What becomes of a daemon when one of its own tasks meets an error."""

import sys

from tests.daemon.support import Gate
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


ONE_END_FAILS = """
import trio
from trajcached.execution.engine import Engine
from trajcached.main import main

end, failed = Engine.end, trio.Event()

async def end_later_or_fail(*arguments):
    if not failed.is_set():
        failed.set()
        raise RuntimeError("the fault")
    await trio.sleep(0.1)
    await end(*arguments)

Engine.end = end_later_or_fail
main()
"""


def test_one_branchs_fault_at_a_stop_costs_no_other_what_its_processes_wrote():
    daemon = Daemon()
    daemon.program = lambda: [sys.executable, "-P", "-c", ONE_END_FAILS]
    with daemon:
        client, gates = daemon.client(), [Gate(), Gate()]
        branches = client.branch(client.empty(), 2)
        for branch in branches:
            branch.sh(f"({gates[0].sleep}; echo late >file; {gates[1].sleep}) &")
        gates[0].reached(2)
        gates[0].open()
        gates[1].reached(2)
        daemon.restart()
        assert sorted(branch.sh("cat file").stdout for branch in branches) == [b"", b"late\n"]
        assert "the fault" in daemon.log.read_text()
        daemon.log.unlink()
