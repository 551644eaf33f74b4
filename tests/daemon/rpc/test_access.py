import os
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from msgspec.structs import replace

from tests.daemon.rig import certificate, free_port, refusal
from tests.daemons import Daemon
from tests.pages import blocks
from tests.support import CHECKOUT, require_programs, require_root
from tests.unprivileged import USER, as_user
from trajcache import Client
from trajcache.errors import Forbidden, InvalidInput, Refused, TrajCacheError, Unavailable
from trajcache.v1 import trajcache_pb2 as pb
from trajcached.base.config import Config, Tls
from trajcached.base.listener import AlreadyRunning, Listener, lock_store
from trajcached.rpc.credentials import Credentials, check_private
from trajcached.rpc.gate import OPEN_CALLS

TOKEN = "0123456789abcdef-first"


@pytest.fixture
def shared_folder():
    """Like /tmp."""
    with tempfile.TemporaryDirectory(prefix="tc-") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


@pytest.fixture(scope="module")
def tcp(tmp_path_factory):
    keys, address = tmp_path_factory.mktemp("keys"), f"127.0.0.1:{free_port()}"
    pem, key = certificate(keys, "server")
    (keys / "tokens").write_bytes(f"\ufeff# the trainers\r\n {TOKEN} \r\n\r\n".encode())
    tls = f"[tls]\ncertificate = '{pem}'\nkey = '{key}'\ntoken_file = '{keys}/tokens'"
    with Daemon(config=f"listen = '{address}'\nlog_level = 'debug'\n{tls}") as daemon:
        daemon.keys, daemon.tcp = keys, address
        daemon.remote = lambda token=TOKEN: Client(address, token=token, tls_ca=pem)
        yield daemon


def succeeds_as(gid, *command):
    done = subprocess.run(as_user(command, gid), cwd="/")
    return done.returncode == 0


def connects_as(gid, path):
    return succeeds_as(gid, "perl", "-MIO::Socket::UNIX", "-e", "IO::Socket::UNIX->new(shift) or die", path)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_socket_in_a_shared_folder_is_for_its_owner_and_group(shared_folder, grouped):
    require_root()
    require_programs("perl")
    path, member, outsider = shared_folder / "a%41#.sock", USER.pw_gid, USER.pw_gid + 1
    config = f"listen = '{path}'\n" + f"socket_group = {member}" * grouped
    with Daemon(config=config), Client(str(path)) as client, client.mount(client.empty()) as mount:
        assert mount.path.parent == shared_folder / "a%41#.sock.mounts"
        assert connects_as(member, path) == succeeds_as(member, "ls", mount) == grouped
        assert not connects_as(outsider, path) and not succeeds_as(outsider, "ls", mount)
        assert stat.S_IMODE(os.stat(f"{path}.lock").st_mode) == 0o600


@pytest.mark.parametrize("name", ["s.lock", "s.mounts", "s"])
@pytest.mark.parametrize("kind", ["symlink", "foreign"])
def test_what_another_user_left_in_a_shared_folder_is_not_used(shared_folder, tmp_path, name, kind):
    if kind == "symlink":
        (shared_folder / name).symlink_to(tmp_path)
    else:
        require_root()
        (shared_folder / name).mkdir()
        os.chown(shared_folder / name, USER.pw_uid, USER.pw_gid)
    listener, before = Listener(shared_folder / "s", (), None), tmp_path.stat()
    with pytest.raises(Refused, match="is a symlink or belongs to another user"):
        listener.lock()
        listener.make_mounts_folder(None)
    assert tmp_path.stat() == before


def test_a_socket_takes_nobodys_place(shared_folder):
    (shared_folder / "file").write_text("mine")
    with pytest.raises(Refused, match="is not a socket"):
        Listener(shared_folder / "file", (), None).lock()
    with socket.socket(socket.AF_UNIX) as other, pytest.raises(AlreadyRunning, match="another program"):
        other.bind(f"{shared_folder}/taken")
        other.listen()
        Listener(shared_folder / "taken", (), None).lock()
    shared_folder.chmod(0o777)
    with pytest.raises(Refused, match="anyone could replace"):
        Listener(shared_folder / "s", (), None).lock()


def test_a_group_needs_a_socket_that_it_can_reach(tmp_path):
    with pytest.raises(InvalidInput, match="set listen to a path outside"):
        Listener.of(Config(store=Path("/s"), socket_group="root"), Path("/s/trajcached.sock"))
    with pytest.raises(InvalidInput, match="there is no group 'no such'"):
        Listener.of(Config(store=Path("/s"), socket_group="no such"), Path("/run/s"))


def test_a_second_daemon_is_refused(tcp, tmp_path):
    assert refusal("--store", tcp.store) == (
        3,
        f"trajcached: another trajcached is already using the store {tcp.store}",
    )
    status, line = refusal("--store", tmp_path, "--listen", tcp.address)
    assert status == 3 and "already using the socket" in line
    assert tcp.client().admin.stats().uptime_seconds


def test_a_newer_store_is_refused_untouched(tmp_path):
    (tmp_path / "format").write_text("99\n")
    before = tmp_path.stat().st_mtime_ns
    status, line = refusal("--store", tmp_path)
    assert status == 1 and "has format 99" in line and "upgrade" in line
    assert os.listdir(tmp_path) == ["format"] and tmp_path.stat().st_mtime_ns == before


def test_a_folder_of_other_things_is_not_cleared_out(tmp_path):
    (tmp_path / "scratch").mkdir()
    with pytest.raises(Refused, match="is not a store"):
        lock_store(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInput, match="is not a folder"):
        lock_store(tmp_path / "file")


def test_tcp_without_tls_does_not_start(tmp_path):
    status, line = refusal("--store", tmp_path / "store", TRAJCACHE_ADDRESS=f"127.0.0.1:{free_port()}")
    assert status == 2 and "needs TLS" in line and not (tmp_path / "store").exists()


def test_faulty_credentials_are_named(tmp_path):
    pem, key = certificate(tmp_path, "server")
    for name, text in {"good": TOKEN, "short": "# a\nhunter2", "empty": "\n"}.items():
        (tmp_path / name).write_text(text)
    good, locked = Tls(pem, key, tmp_path / "good"), certificate(tmp_path, "locked", b"phrase")
    faults = {
        "needs token_file or client_ca": Tls(pem, key),
        "not a PEM certificate and its key": replace(good, key=certificate(tmp_path, "other")[1]),
        "has a passphrase": replace(good, certificate=locked[0], key=locked[1]),
        "short:2: a token is at least 16": replace(good, token_file=tmp_path / "short"),
        "holds no token": replace(good, token_file=tmp_path / "empty"),
        "absent: No such file": replace(good, token_file=tmp_path / "absent"),
        "good is not a PEM certificate": replace(good, client_ca=tmp_path / "good"),
    }
    for complaint, tls in faults.items():
        with pytest.raises(InvalidInput, match=complaint) as caught:
            Credentials(Config(tls=tls))
        assert "hunter2" not in str(caught.value)


def test_a_secret_file_that_steps_could_read_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="steps could read /usr/bin/env"):
        check_private(Path("/usr/bin/env"), tmp_path)


def test_tcp_needs_the_token(tcp):
    for token, complaint in ((None, "needs a token"), (TOKEN[:-1], "is wrong"), (TOKEN + "x", "is wrong")):
        with tcp.remote(token) as client:
            for call in (client.tags, client.empty, lambda: client.lookup("name")):
                with pytest.raises(Forbidden, match=complaint):
                    call()
    with grpc.insecure_channel(tcp.tcp) as plain, pytest.raises(grpc.RpcError) as caught:
        health_pb2_grpc.HealthStub(plain).Check(health_pb2.HealthCheckRequest(), timeout=60)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_tcp_caller_works_but_stays_off_the_host(tcp, tmp_path):
    (tmp_path / "file").write_text("uploaded")
    with tcp.remote() as client:
        state = client.import_path(tmp_path)
        assert client.sh(state, "cat file").stdout == b"uploaded"
        assert client.quarantine() == [] and client.admin.stats().misses
        by_path = [pb.ImportRequest(host_path=bytes(tmp_path))]
        for forbidden in (
            lambda: list(client.connection.upload("Import", by_path, pb.ImportResponse)),
            lambda: client.mount(state),
            lambda: client.commit(tmp_path),
            client.mounts,
            client.shutdown,
            client.space.gc,
            client.space.fsck,
            lambda: client.quarantine(lift="sh"),
        ):
            with pytest.raises(Forbidden, match="Unix socket only"):
                forbidden()
    assert tcp.client().read_file(state, "file") == b"uploaded"


def test_processes_and_ports_work_over_tls(tcp):
    serve = "import socket; s = socket.create_server(('', 80)); print('up'); s.accept()[0].sendall(input().encode())"
    with tcp.remote() as client, client.branch(client.empty())[0] as branch:
        with tcp.remote("wrong") as stranger, pytest.raises(Forbidden):
            stranger.start(branch, ["true"])
        process = branch.start(["/usr/bin/python3", "-IS", "-c", serve], tty=True)
        process.read_until("up", timeout=60)
        process.write("typed\n")
        with branch.forward(80) as address, socket.create_connection(address, 60) as peer:
            assert peer.recv(9) == b"typed"
        assert process.wait(60) == 0


def test_tokens_and_certificates_change_without_a_restart(tcp):
    tokens, second = tcp.keys / "tokens", "0123456789abcdef-second"
    tokens.write_text(second)
    certificate(tcp.keys, "server")
    with tcp.remote() as old, tcp.remote(second) as new:
        new.tags()
        with pytest.raises(Forbidden):
            old.tags()
        tokens.write_text("torn")
        new.tags()
        tokens.write_text(TOKEN)
        old.tags()
    assert second not in tcp.log.read_text() and TOKEN not in tcp.log.read_text()


def test_client_certificates(start_daemon, tmp_path, monkeypatch):
    monkeypatch.setattr("trajcache.connection._RECONNECT_SECONDS", 0.1)
    (pem, key), friend, stranger = (certificate(tmp_path, name) for name in ("server", "friend", "stranger"))
    address = f"127.0.0.1:{free_port()}"
    start_daemon(
        config=f"listen = '{address}'\n[tls]\ncertificate='{pem}'\nkey='{key}'\nclient_ca='{friend[0]}'"
    )
    with Client(address, tls_ca=pem, tls_cert=friend[0], tls_key=friend[1]) as client:
        assert client.tags() == {}
    for own_pem, own_key in (stranger, (None, None)):
        with (
            Client(address, tls_ca=pem, tls_cert=own_pem, tls_key=own_key) as client,
            pytest.raises(Unavailable),
        ):
            client.tags()


def test_health_and_reflection_cover_every_service(tcp):
    protos = "".join(path.read_text() for path in CHECKOUT.glob("proto/trajcache/v1/*.proto"))
    declared = {
        f"trajcache.v1.{line.split()[1]}" for line in protos.splitlines() if line.startswith("service ")
    }
    with grpc.insecure_channel(tcp.address) as channel:
        listed = set(ProtoReflectionDescriptorDatabase(channel).get_services())
        assert declared <= listed
        for name in declared:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert answer.status == answer.SERVING
    assert all(f"rpc {call}(" in protos for name in declared for call in OPEN_CALLS.get(name, "").split())


def test_a_secret_reaches_the_step_and_nothing_else(tcp):
    client, secret = tcp.client(), "s3cr3t-" + os.urandom(8).hex()
    options = {"secrets": {"KEY": secret}}
    [branch] = client.branch(client.empty())
    told = [branch.sh('echo "$KEY"; echo "$KEY" >&2; printf %s "$KEY" | rev; seq 1000; echo $KEY', **options)]
    assert told[0].stdout.startswith(f"[secret]\n{secret[::-1]}".encode()) and told[0].stderr == b"[secret]\n"
    # A divergence, whose report quotes the output; a recipe; and a process that keeps the value in use.
    told += [
        client.sh(branch.head(), 'echo "$KEY"; cat /proc/sys/kernel/random/uuid', **options) for _ in "ab"
    ]
    recipe = {"base": branch.head(), "steps": [{"argv": ["sh", "-c", "echo $KEY"], "secrets": ["KEY"]}]}
    told += [client.realize(recipe, **options), client.explain(recipe, **options)]
    told += [branch.sh("sleep 1000 & echo $KEY", **options), branch.fork(accept_inexact=True)[0].sh("true")]
    told.append(client.sh(branch.at(0), "true", secrets={"KEY": secret * 9000}))
    for faulty in (
        {"secrets": {"KEY": secret + "\0"}},
        {"user": "x", **options},
    ):
        with pytest.raises(TrajCacheError) as caught:
            client.sh(branch.at(0), "true", **faulty)
        told.append(caught.value)
    client.export(branch, tcp.keys / "bundle", format="bundle")
    told += [*client.events(), *branch.log(), client.admin.stats(), (tcp.keys / "bundle").read_bytes()]
    assert secret not in repr(told)
    files = subprocess.run(["find", tcp.folder, "-xdev", "-type", "f"], capture_output=True, text=True).stdout
    assert "data.mdb" in files and "journal.0" in files
    found = subprocess.run(
        ["grep", "-lsF", "--", secret, *files.splitlines()], capture_output=True, text=True
    )
    assert found.stdout == ""


def test_the_manual_sets_up_tcp():
    require_programs("openssl")
    address, (make_keys, connect) = f"127.0.0.1:{free_port()}", blocks("security.md", "sh")
    [settings] = blocks("security.md", "toml")
    daemon = Daemon(config=settings.replace("0.0.0.0:7470", address))

    def run(script):
        subprocess.run(["bash", "-euc", script], cwd=daemon.folder, env=daemon.env, check=True)

    run(make_keys.removeprefix("cd /etc/trajcache\n"))
    with daemon:
        run(connect.replace("node1:7470", address))
