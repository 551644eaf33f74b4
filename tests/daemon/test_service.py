import logging
import os
import re
import signal
import socket
import subprocess
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trio

from tests.daemon.booted_machine import mounts_under
from tests.daemons import BIN
from tests.support import CHECKOUT, eventually, require_programs
from trajcache.errors import Unavailable
from trajcached.supervisor import Supervisor, start_logging


@pytest.fixture
def manager(monkeypatch):
    """Where systemd would listen."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        listener.settimeout(120)
        yield listener


def variables_for(manager):
    return {"NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(), "WATCHDOG_USEC": "2000000"}


def next_with(manager, field):
    while field not in (
        fields := dict(line.split("=", 1) for line in manager.recv(4096).decode().splitlines())
    ):
        pass
    return fields


def service(*words, check=True, **variables):
    command = [BIN / "trajctl", "service", *words]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=check)


def test_notifications_and_the_drain(start_daemon, manager):
    daemon = start_daemon(env=variables_for(manager))
    assert next_with(manager, "READY")["READY"] == "1"
    client = daemon.client()
    base = client.empty()
    assert "0 hits" in next_with(manager, "WATCHDOG")["STATUS"]
    large = client.write_file(base, "large", os.urandom(24 << 20)).state
    download = client.read_chunks(large, "large")
    received = len(next(download))
    [branch] = client.branch(base)
    with ThreadPoolExecutor() as pool:
        step = pool.submit(branch.sh, "sleep 1; echo kept > file; env")
        eventually(lambda: client.admin.stats().running_steps or step.done(), "the step runs")
        daemon.process.terminate()
        assert int(next_with(manager, "STOPPING")["EXTEND_TIMEOUT_USEC"]) > 30 * 10**6
        with pytest.raises(Unavailable, match="stopping"):
            client.sh(base, "true")
        assert step.result().ok and b"NOTIFY" not in step.result().stdout
    time.sleep(0.5)
    assert received + sum(map(len, download)) == 24 << 20
    assert daemon.process.wait(90) == 0
    manager.close()

    daemon.own_env.pop("NOTIFY_SOCKET")
    daemon.start()
    client = daemon.client()
    assert client.read_file(branch.id, "file") == b"kept\n"
    with ThreadPoolExecutor() as pool:
        step = pool.submit(client.sh, base, "sleep 1000")
        eventually(lambda: client.admin.stats().running_steps, "the step runs")
        daemon.process.terminate()
        eventually(lambda: not (daemon.store / "address").exists(), "it drains")
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(25) == 0
        assert isinstance(step.exception(), Unavailable)


def test_the_watchdog_is_silent_while_the_loop_is_stuck(manager, monkeypatch):
    for name, value in (variables_for(manager) | {"WATCHDOG_USEC": "40000"}).items():
        monkeypatch.setenv(name, value)
    supervisor = Supervisor()
    assert "NOTIFY_SOCKET" not in os.environ
    manager.setblocking(False)

    def beats():
        count = 0
        with suppress(BlockingIOError):
            while manager.recv(4096).startswith(b"WATCHDOG=1\n"):
                count += 1
        return count

    async def live_and_hang():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervisor.keep_watch, lambda: "well")
            for _ in range(2):
                while not beats():
                    await trio.sleep(0.01)
                time.sleep(0.2)
                assert not beats()
            nursery.cancel_scope.cancel()

    trio.run(live_and_hang)


def test_journal_lines_have_a_priority_and_no_time(tmp_path, monkeypatch):
    with (tmp_path / "journal").open("w") as journal:
        status = os.fstat(journal.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino}")
        monkeypatch.setattr("sys.stderr", journal)
        monkeypatch.setattr(logging, "root", logging.RootLogger(logging.NOTSET))
        monkeypatch.setattr(logging, "raiseExceptions", True)
        start_logging("warning")
        logging.root.info("unseen")
        logging.root.error("two\n<0>lines")
    assert (tmp_path / "journal").read_text() == "<3>two\n<3><0>lines\n"


def test_clean_up_takes_a_dead_daemons_mounts_and_keeps_their_writes(daemon, client):
    mount = client.mount(client.empty())
    (mount / "note").write_text("unsaved")
    command = [BIN / "trajcached", *daemon.options, "--clean-up"]
    assert subprocess.run(command, env=daemon.own_env, capture_output=True).returncode == 3
    daemon.stop(signal.SIGKILL)
    assert mounts_under(daemon.folder)
    done = subprocess.run(command, env=daemon.own_env, capture_output=True, text=True, check=True)
    assert not mounts_under(daemon.folder)
    [tag] = re.findall(r"`trajctl mount (recovered/\S+)` has them", done.stderr)
    daemon.start()
    assert daemon.client().read_file(tag, "note") == b"unsaved"


@pytest.mark.parametrize("scope", ["--system", "--user"])
def test_shipped_and_installed_units_pass_systemds_check(tmp_path, scope):
    require_programs("systemd-analyze")
    installed = service("install", scope, "--root", tmp_path).stdout.splitlines()[0]
    shipped = CHECKOUT / "systemd" / ("user" if scope == "--user" else "") / "trajcached.service"
    for unit in (installed, shipped):
        env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
        done = subprocess.run(
            ["systemd-analyze", scope, "verify", unit], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0 and "trajcached" not in done.stderr, done.stderr
    # Any of these would hide the daemon's mounts from the host.
    assert not re.search(r"(?m)^(Protect|Private|DynamicUser|\w+Paths=|NoNewPriv)", shipped.read_text())


def test_install_keeps_settings_and_uninstall_leaves_them(tmp_path):
    where = ("--system", "--root", tmp_path)
    chosen = ("--group", "lab", "--store", '/data/a "b"')
    unit, settings = (
        tmp_path / "etc/systemd/system/trajcached.service",
        tmp_path / "etc/trajcache/trajcached.toml",
    )
    assert service("install", *where, *chosen).stdout.splitlines() == [str(unit), str(settings)]
    assert tomllib.loads(settings.read_text()) == {
        "store": '/data/a "b"',
        "socket_group": "lab",
        "limits": {},
        "tls": {},
    }
    assert re.search(r'(?m)^ExecStart=/usr/bin/env "/.*python.*" -P -m trajcached --system', unit.read_text())
    settings.write_text(edited := 'label = "mine"\n' + settings.read_text())
    service("install", *where, *chosen)
    refused = service("install", *where, "--group", "other", check=False)
    assert refused.returncode == 2 and "exists and is kept" in refused.stderr
    service("uninstall", *where)
    assert settings.read_text() == edited and not unit.exists()
