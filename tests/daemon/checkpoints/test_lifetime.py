"""Checkpoints through restarts and crashes, and where they are used without being asked for."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests import criu_support
from tests.daemon.checkpoints.programs import SHELL, out
from tests.daemon.checkpoints.support import descendants, have_ended
from tests.support import eventually
from trajcache.errors import InvalidInput, Refused, TrajCacheError

SECRET = "a secret that must never reach the disk"


def test_a_verifier_runs_on_a_fork_and_leaves_no_trace(daemon):
    client = daemon.client()
    branch = SHELL.on(client)
    value, head = SHELL.value(branch), branch.head()
    check = f'touch trace; [ "$({SHELL.adding("_checked")})" = {value}_checked ]'
    record = client.records.run_verifier(
        branch, ["bash", "-c", check], verifier="v", version="1", checked_property="p"
    )
    assert (record.body.status, record.body.run.place) == ("pass", "fork")
    assert branch.head() == head and SHELL.value(branch) == value and not out(branch, "ls")


def test_a_verifier_beside_the_processes_does_not_take_them_back_to_an_earlier_checkpoint(daemon):
    client = daemon.client()
    [branch] = client.branch(client.empty())
    echo = "import socket as s; k = s.create_server(('', 80)); print(flush=True); k = k.accept()[0]\n"
    with branch.start(["python3", "-c", echo + "while True: k.send(k.recv(1))"]) as process:
        process.read()
        branch.checkpoint()
        # No process can be copied while a forwarded connection is open.
        with branch.forward(80) as address, socket.create_connection(address) as connection:
            connection.send(b"x")
            assert connection.recv(1) == b"x"
            record = client.records.run_verifier(
                branch, ["true"], verifier="v", version="1", checked_property="p"
            )
    assert record.body.run.place == "beside" and branch.sh("true").lost_processes


def test_a_step_on_a_checkpoint_without_a_branch_leaves_no_process_however_it_ends():
    with criu_support.daemon(config="[limits]\nlive_branches = 1") as daemon:
        client = daemon.client()
        with client.branch(client.empty())[0] as branch:
            out(branch, "sleep 1000 >/dev/null 2>&1 &")
            checkpoint = branch.checkpoint()
        with pytest.raises(InvalidInput):
            client.sh(checkpoint, "true", user="missing")
        assert client.read_file(client.write_file(checkpoint, "put", "1").state, "put") == b"1"
        # A process that was left would take the one place.
        assert out(client.branch(checkpoint)[0], "cat /proc/*/comm | grep -c sleep").strip() == "1"


def test_a_shutdown_keeps_live_branches_but_not_the_memory_of_secrets():
    with criu_support.daemon() as daemon:
        client = daemon.client()
        kept, secretive = client.branch(client.empty(), 2)
        out(kept, "true", secrets={"TOKEN": SECRET})
        out(kept, SHELL.start)
        out(secretive, SHELL.start, secrets={"TOKEN": SECRET})
        values = SHELL.value(kept), SHELL.value(secretive)
        with pytest.raises(Refused, match="given a secret"):
            secretive.checkpoint()
        for fork in secretive.fork(2):
            assert SHELL.value(fork) == values[1]
            assert SECRET not in out(fork, SHELL.adding("$TOKEN"))
            SHELL.add(fork, "; x=${#TOKEN}")
            assert SHELL.value(fork) == str(len(SECRET))
            with pytest.raises(Refused, match="given a secret"):
                fork.checkpoint()

        daemon.restart()
        assert not [
            path
            for path in daemon.store.rglob("*")
            if path.is_file() and SECRET.encode() in path.read_bytes()
        ]
        assert SHELL.value(kept) == values[0] and not kept.log()[-1].result.lost_processes
        result = secretive.sh("true")
        assert result.lost_processes and "given a secret" in result.reason

        daemon.stop()
        daemon.own_env["TRAJCACHE_CRIU"] = "gone"
        daemon.start()
        result = kept.sh("pgrep -c bash")
        assert result.lost_processes and "cannot be restored" in result.reason and result.stdout == b"0\n"
        assert not kept.sh("true").lost_processes


def test_killing_the_daemon_in_criu_loses_no_step_and_leaves_nothing(tmp_path):
    """The hook holds CRIU at each moment of a dump or a restore until the daemon is dead."""
    hook, wrapper, reached = tmp_path / "hook", tmp_path / "criu", tmp_path / "reached"
    hook.write_text(
        f"#!/bin/sh\nmv {tmp_path}/$CRTOOLS_SCRIPT_ACTION {reached} 2>/dev/null || exit 0\n"
        f"while [ -e {reached} ]; do sleep 0.02; done"
    )
    wrapper.write_text(f'#!/bin/sh\nexec {criu_support.program()} --action-script {hook} "$@"')
    for script in (hook, wrapper):
        script.chmod(0o755)
    with criu_support.daemon(env={"TRAJCACHE_CRIU": str(wrapper)}) as daemon, ThreadPoolExecutor() as pool:
        client = daemon.client()
        branch = SHELL.on(client, checkpoints=True)
        for moment in ("post-dump", "setup-namespaces", "pre-resume"):
            value = out(branch, f"echo {moment} >file; {SHELL.adding('x')}")
            (tmp_path / moment).touch()
            forking = pool.submit(branch.fork)
            eventually(reached.exists, "CRIU is under way")
            started = descendants(daemon.process.pid)
            daemon.stop(signal.SIGKILL)
            reached.unlink()
            assert isinstance(forking.exception(), TrajCacheError)
            daemon.start()
            eventually(partial(have_ended, started), "all that the daemon started has ended")
            assert [each.id for each in client.branches()] == [branch.id]
            assert out(branch, f"cat file; {SHELL.read}").split() == [moment, value]
        assert client.space.fsck().is_clean
