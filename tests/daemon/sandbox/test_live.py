"""Sandboxes whose processes outlive a step."""

import time

import pytest

from tests.daemon.sandbox.support import is_running, output, python, run, unique_seconds
from tests.support import eventually
from trajcache.actions import Limits
from trajcached.base.stop import Stop
from trajcached.sandbox import Command, Finish

SERVER = """
import os, socket
server = socket.create_server(("127.0.0.1", 8000))
if os.fork() == 0:
    for number in range(100):
        server.accept()[0].sendall(b"%d" % number)
"""
CLIENT = "import socket; print(socket.create_connection(('localhost', 8000)).recv(9).decode())"


def test_a_server_answers_in_later_steps(sandbox):
    assert run(sandbox, python(SERVER)).finish == Finish(0, "exited", False, True)
    for number in range(2):
        assert run(sandbox, python(CLIENT)) == (Finish(0, "exited", False, True), f"{number}\n", "")
    assert sandbox.has_processes()


def test_a_process_that_holds_the_output_neither_blocks_nor_dies(sandbox, workspace):
    flood = "until [ -e go ]; do sleep 0.01; done; head -c 3000000 /dev/zero | tee /dev/stderr && touch done"
    assert output(sandbox, f"({flood}) & echo started") == "started\n"
    assert run(sandbox, "touch go; echo mine")[1:] == ("mine\n", "")
    eventually((workspace / "workspace/done").exists, "the flood is written")
    eventually(lambda: not sandbox.has_processes(), "the process is gone")
    assert not run(sandbox, "true").finish.processes_left


def test_a_step_ends_though_its_child_writes_for_ever(sandbox):
    assert sandbox.run(Command([b"sh", b"-c", b"yes &"]), lambda *_: None).processes_left


def test_a_helper_that_is_about_to_exit_is_not_left(sandbox):
    assert not run(sandbox, "true & exit").finish.processes_left


@pytest.mark.parametrize("stop", ["timeout", "cancelled"])
def test_stopping_a_step_spares_the_processes_of_earlier_ones(sandbox, stop):
    old, adopted, new = unique_seconds(), unique_seconds(), unique_seconds()
    spawner = f"until [ -e go ]; do sleep 0.01; done; (sleep {adopted} &); touch ready; exec sleep {old}"
    output(sandbox, f"({spawner}) &")
    script = (
        f"(setsid sleep {new} &); touch go; until [ -e ready ]; do sleep 0.01; done; echo up; sleep {new}"
    )
    limits = Limits(timeout_seconds=0.3 if stop == "timeout" else None)
    cancellation = Stop()
    on_output = (lambda *_: cancellation.request()) if stop == "cancelled" else (lambda *_: None)
    finish = sandbox.run(
        Command([b"sh", b"-c", script.encode()], limits=limits), on_output, stops=[cancellation]
    )
    assert (finish.ending, finish.processes_left) == (stop, True)
    assert not is_running(new)
    output(sandbox, "touch go")
    eventually(lambda: is_running(old) and is_running(adopted), "the earlier processes are seen")


def test_killing_everything_from_inside_leaves_a_working_sandbox(sandbox):
    output(sandbox, "sleep 999 &")
    output(sandbox, "kill -9 -1")
    eventually(lambda: not sandbox.has_processes(), "the process is gone")
    assert run(sandbox, "pgrep -f '[p]ython'").finish.exit_code == 1


def test_nothing_writes_after_close(sandbox, workspace):
    log = workspace / "workspace/log"
    output(sandbox, "touch log; for n in 1 2 3; do (while :; do echo >> log; done) & done")
    eventually(lambda: log.stat().st_size, "the writers run")
    sandbox.close()
    size = log.stat().st_size
    time.sleep(0.05)
    assert log.stat().st_size == size
