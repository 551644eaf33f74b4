"""CRIU is loaded ahead of need. What happens while it waits must make no difference."""

import contextlib
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from tests import criu_support
from tests.daemon.checkpoints.programs import SHELL, in_background, out
from tests.daemon.checkpoints.support import descendants, have_ended
from tests.support import eventually


@pytest.fixture
def daemon():
    with criu_support.daemon() as daemon:
        yield daemon


def waiting(daemon):
    """Each run of CRIU that waits for its last options, by its verb."""
    found = {}
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for pid in descendants(daemon.process.pid):
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if "--config" in words and "pipe" in Path(f"/proc/{pid}/wchan").read_text():
                found["dump" if "dump" in words else "restore"] = pid
    return found


def with_spares(daemon, branch):
    for _ in range(2):
        branch.fork()[0].release()
    return eventually(lambda: len(found := waiting(daemon)) == 2 and found, "both spares are loaded")


def test_spares_are_used_and_copy_what_was_made_since_they_were_loaded(daemon):
    branch = SHELL.on(daemon.client())
    for change, check in {
        "echo later >file; echo shared >/dev/shm/note": "cat file /dev/shm/note",
        "ipcmk -M 4096": "ipcs -m | grep -c 4096",
    }.items():
        spares = with_spares(daemon, branch)
        out(branch, f"{change}; {SHELL.adding('_more')}")
        [fork] = branch.fork()
        assert have_ended(spares.values())
        assert out(fork, f"{check}; {SHELL.read}") == out(branch, f"{check}; {SHELL.read}")


def test_a_spare_that_has_died_costs_no_fork(daemon):
    branch = SHELL.on(daemon.client())
    spares = with_spares(daemon, branch)
    for pid in spares.values():
        os.kill(int(pid), signal.SIGKILL)
    eventually(partial(have_ended, spares.values()), "they have died")
    assert SHELL.value(branch.fork()[0]) == SHELL.value(branch)


def test_a_spare_ends_with_its_sandbox_and_with_the_daemon(daemon):
    branch = SHELL.on(client := daemon.client())
    spares = with_spares(daemon, branch)
    branch.release()
    eventually(partial(have_ended, [spares["dump"]]), "the dump has ended")
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        branch = SHELL.on(client)
        with_spares(daemon, branch)
        started = descendants(daemon.process.pid)
        daemon.restart(signal_number)
        eventually(partial(have_ended, started), "all that the daemon started has ended")


def test_a_watch_on_shared_memory_costs_no_second_dump(tmp_path):
    wrapper, log = tmp_path / "criu", tmp_path / "log"
    wrapper.write_text(f'#!/bin/sh\n{criu_support.program()} "$@" && echo "$1" >>{log}\n')
    wrapper.chmod(0o755)
    with criu_support.daemon(env={"TRAJCACHE_CRIU": str(wrapper)}) as daemon:
        [branch] = (client := daemon.client()).branch(client.empty())
        out(branch, "echo note >/dev/shm/note")
        in_background(
            branch,
            "import ctypes, os, threading\n"
            "libc = ctypes.CDLL(None)\n"
            "libc.inotify_add_watch(events := libc.inotify_init(), b'/dev/shm', 0xFFF)\n"
            "threading.Thread(target=lambda: all(iter(lambda: os.read(events, 4096), b''))).start()",
        )
        assert out(branch.fork()[0], "cat /dev/shm/note") == "note"
        assert log.read_text().split().count("dump") == 1
