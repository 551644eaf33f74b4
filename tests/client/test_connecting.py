import contextlib
import os
import pickle
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trajcache
from tests.client.client_support import Trajctl, environment, long_sleep, processes, running
from tests.daemon.rig import certificate, free_port
from tests.support import eventually
from trajcache import (
    Client,
    Damaged,
    Forbidden,
    InvalidInput,
    Refused,
    TrajCacheError,
    Unavailable,
)
from trajcache.connection import error_of
from trajcache.endpoint import Endpoint, is_served, locations, parse_address
from trajcache.v1 import trajcache_pb2 as pb


def daemons(store):
    return processes("-m", "trajcached", "--store", store)


@pytest.fixture
def own(tmp_path):
    with Client(store=tmp_path / "store") as client:
        yield client
        client.shutdown()


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("unix:/a/b", "unix:/a/b"),
        ("unix:///a/b", "unix:/a/b"),
        ("/a/b:1", "unix:/a/b:1"),
        (" localhost:7000\n", "localhost:7000"),
        ("[::1]:7000", "[::1]:7000"),
        ("b.sock", f"unix:{os.getcwd()}/b.sock"),
    ],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize("text", ["https://localhost:1", "localhost:", "localhost:65536", "localhost:x"])
def test_bad_addresses(text):
    with pytest.raises(InvalidInput, match="the address"):
        parse_address(text)


def test_the_nearest_setting_chooses_the_daemon(tmp_path, monkeypatch):
    def chosen(**arguments):
        endpoint = Endpoint(**arguments)
        return endpoint.address or endpoint.store

    for variable in ("TRAJCACHE_ADDRESS", "TRAJCACHE_STORE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(locations, "SYSTEM_SOCKET", str(tmp_path / "system/socket"))
    assert chosen() == f"{tmp_path}/trajcache"
    (tmp_path / "system").mkdir()
    assert chosen() == f"unix:{tmp_path}/system/socket"
    monkeypatch.setenv("TRAJCACHE_STORE", f"{tmp_path}/variable")
    assert chosen() == f"{tmp_path}/variable"
    monkeypatch.setenv("TRAJCACHE_ADDRESS", f"{tmp_path}/socket")
    assert chosen() == f"unix:{tmp_path}/socket"
    assert chosen(store=tmp_path / "named") == f"{tmp_path}/named"


def test_a_socket_folder_that_others_can_write_is_not_trusted(tmp_path_factory, monkeypatch):
    spare = tmp_path_factory.mktemp("s")
    monkeypatch.setattr(locations, "spare_socket_folder", lambda: str(spare))
    endpoint = Endpoint(store=spare / ("long" * 30))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(locations.socket_path(endpoint.store))
        listener.listen()
        assert endpoint.find()
        spare.chmod(0o777)
        with pytest.raises(Forbidden, match="cannot be trusted"):
            endpoint.find()
        spare.chmod(0o700)
        monkeypatch.setattr(os, "geteuid", lambda: spare.stat().st_uid + 1)
        with pytest.raises(Forbidden, match="cannot be trusted"):
            endpoint.find()


def test_an_address_left_by_a_dead_daemon_is_ignored(tmp_path_factory):
    store = tmp_path_factory.mktemp("s")
    with socket.socket(socket.AF_UNIX) as another:
        another.bind(f"{store}/another")
        another.listen()
        (store / "address").write_text(f"unix:{store}/another\n")
        assert Endpoint(store=store).find() is None


def test_nothing_is_started_for_an_address_or_for_shutdown(tmp_path):
    with pytest.raises(Unavailable, match="no daemon listens at unix:"):
        Client(str(tmp_path / "socket")).tags()
    assert Client(store=tmp_path / "store").shutdown() is False
    assert list(tmp_path.iterdir()) == []


def test_racing_clients_start_one_detached_daemon(own):
    store = Path(own.connection.endpoint.store)
    reader, writer = os.pipe()
    racers = [Trajctl(store).start("tag", pass_fds=[writer], cwd=store.parent) for _ in range(5)]
    os.close(writer)
    assert [(*racer.communicate(), racer.returncode) for racer in racers] == [(b"", b"", 0)] * 5
    with open(reader, "rb") as inherited:
        assert inherited.read() == b""
    (pid,) = daemons(store)
    assert (os.getsid(pid), os.readlink(f"/proc/{pid}/cwd")) == (pid, "/")
    assert stat.S_IMODE(store.stat().st_mode) == 0o700
    assert own.shutdown() is True
    assert not daemons(store) and not is_served(str(store))


def test_a_daemon_that_cannot_start_says_why(tmp_path):
    line = Trajctl(tmp_path).refuses("tag", env=environment(TRAJCACHE_STORE=tmp_path, PATH=tmp_path))
    assert "the daemon cannot start" in line and ("bubblewrap" in line or "fuse" in line.lower())


def test_a_daemon_with_an_address_of_its_own_is_found(own, tmp_path_factory):
    store, address = own.connection.endpoint.store, f"unix:{tmp_path_factory.mktemp('s')}/s"
    command = [sys.executable, "-m", "trajcached", "--store", store, "--listen", address]
    with subprocess.Popen(command, env=environment()) as daemon:
        try:
            eventually(lambda: is_served(store), "the daemon holds its store")
            assert own.tags() == {}
            assert own.connection.endpoint.find() == address
        finally:
            daemon.terminate()


def test_a_client_outlasts_its_daemon_and_never_repeats_a_step(tmp_path):
    with Client(store=tmp_path / ("long name " * 12)) as client:
        try:
            (branch,) = client.branch(client.empty())
            branch.sh("echo one >> log")
            assert client.shutdown()
            assert branch.sh("echo two >> log").index == 2

            seconds = long_sleep()
            with ThreadPoolExecutor() as pool:
                step = pool.submit(branch.exec, ["sleep", seconds])
                eventually(lambda: running(seconds), "the step runs")
                os.kill(*daemons(client.connection.endpoint.store), signal.SIGKILL)
                with pytest.raises(Unavailable, match="did not finish"):
                    step.result()
            with contextlib.suppress(Unavailable):  # gRPC may give the broken connection one more call
                branch.head()
            assert branch.read_file("log") == b"one\ntwo\n"
            assert len(branch.log()) == 2
            assert pickle.loads(pickle.dumps(branch)).head() == branch.head()
        finally:
            client.shutdown()
    with pytest.raises(Refused, match="closed"):
        client.tags()


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("INTERNAL", TrajCacheError),
        ("ABORTED", TrajCacheError),
        ("UNAUTHENTICATED", Forbidden),
        ("DATA_LOSS", Damaged),
    ],
)
def test_every_status_has_an_error(code, kind):
    error = error_of(pb.Failure(code=code, message="the cause"))
    assert (type(error), str(error)) == (kind, "the cause")


def test_tls_faults_are_named(start_daemon, tmp_path, monkeypatch):
    monkeypatch.setattr("trajcache.connection._RECONNECT_SECONDS", 0)
    address, (pem, key) = f"127.0.0.1:{free_port()}", certificate(tmp_path, "server")
    start_daemon(
        config=f"listen = '{address}'\n[tls]\ncertificate = '{pem}'\nkey = '{key}'\nclient_ca = '{pem}'"
    )
    with pytest.raises(Unavailable, match=r"not trusted.*TRAJCACHE_TLS_CA"):
        Client(address, tls_ca=certificate(tmp_path, "other")[0]).tags()
    with pytest.raises(Unavailable, match="certificate is for another name than localhost"):
        Client(address.replace("127.0.0.1", "localhost"), tls_ca=pem, tls_cert=pem, tls_key=key).tags()
    with pytest.raises(InvalidInput, match="not a PEM file with a certificate"):
        Client(address, tls_ca=key).tags()
    with pytest.raises(InvalidInput, match="go together"):
        Client(address, tls_cert=pem).tags()


def test_the_package_is_light_and_its_names_resolve():
    probe = "import sys, trajcache.wire, trajcache.endpoint.locations; assert 'grpc' not in sys.modules"
    subprocess.run([sys.executable, "-c", probe], check=True)
    assert all(getattr(trajcache, name) for name in trajcache.__all__)
