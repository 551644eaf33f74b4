"""The `copy` and `set` steps of recipes."""

import json
import os
import stat

import pytest

from tests.daemon.rig import certificate, free_port
from tests.daemons import Daemon
from trajcache import Client, StepFailed
from trajcache.errors import InvalidInput


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    """Of one daemon: over its socket, and over TLS."""
    keys, address, token = tmp_path_factory.mktemp("keys"), f"127.0.0.1:{free_port()}", "0123456789abcdef"
    pem, key = certificate(keys, "server")
    (keys / "tokens").write_text(token)
    tls = f"[tls]\ncertificate = '{pem}'\nkey = '{key}'\ntoken_file = '{keys}/tokens'"
    with (
        Daemon(config=f"listen = '{address}'\n{tls}") as daemon,
        Client(address, token=token, tls_ca=pem) as remote,
    ):
        daemon.client().empty(tag="empty")
        yield daemon.client(), remote


@pytest.fixture
def client(clients):
    return clients[0]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "src/sub").mkdir(parents=True)
    (tmp_path / "src/sub/data").write_text(str(tmp_path))
    (tmp_path / "src/run").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "src/run").chmod(0o750)
    (tmp_path / "src/link").symlink_to("sub/data")
    return tmp_path / "src"


@pytest.fixture
def recipe(tmp_path):
    def write(*steps, **fields):
        (path := tmp_path / "recipe.json").write_text(json.dumps({"base": "empty", "steps": steps, **fields}))
        return path

    return write


def copy(source, to):
    return {"copy": {"from": source, "to": to}}


def sh(command):
    return {"tool": "sh", "args": {"command": command}, "reuse": "first"}


def test_an_edit_of_a_copied_file_is_a_miss_and_a_touch_is_not(clients, source, recipe):
    local, remote = clients
    path = recipe(copy("./src", "app"), sh("app/run > out; cat app/link >> out"))
    first = remote.realize(path)
    assert local.read_file(first.state, "out") == f"ran\n{source.parent}".encode()
    os.utime(source / "run", (1, 1))
    os.utime(source / "sub", (1, 1))
    assert [client.lookup(path).state for client in clients] == [first.state] * 2

    names = {first.name}
    changes = (
        lambda: (source / "run").write_text("#!/bin/sh\necho RAN\n"),
        lambda: (source / "run").chmod(0o700),
        lambda: (source / "sub/empty").mkdir(),
    )
    for change in changes:
        change()
        assert not local.lookup(path) and local.name(path) == remote.name(path)
        realized = local.realize(path)
        assert realized.executed_steps and realized.name not in names
        names.add(realized.name)
    assert local.read_file(realized.state, "out").startswith(b"RAN")


@pytest.mark.parametrize("over_tls", [False, True])
def test_files_land_where_a_dockerfile_would_put_them(clients, source, recipe, over_tls):
    client = clients[over_tls]
    # Neither an archive nor an image is unpacked.
    client.export("empty", source.parent / "saved.tar")
    (source / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    (source / "index.json").write_text('{"schemaVersion": 2, "manifests": []}')
    steps = [copy("src", "/tmp"), copy("saved.tar", "/tmp"), copy("src/run", "new/"), copy("src/link", "a/b")]
    state = client.realize(recipe(*steps)).state
    assert client.read_file(state, "/tmp/saved.tar") == (source.parent / "saved.tar").read_bytes()
    modes = {info.path: info.mode for info in client.ls(state, "/tmp")}
    assert modes[b"run"] == stat.S_IFREG | 0o750 and stat.S_ISLNK(modes[b"link"]) and b"oci-layout" in modes
    assert client.stat(state, "/tmp").mode & 0o7777 == 0o1777
    assert client.stat(state, "new/run").mtime_ns >= (source / "run").stat().st_mtime_ns - 10**8
    assert client.read_file(state, "a/b") == str(source.parent).encode()


def test_settings_hold_for_later_steps_and_for_branches(client, source, recipe):
    path = recipe(
        {"set": {"env": {"KEPT": "$HOME é", "GONE": "1"}, "cwd": "deep/er"}},
        copy("src/run", "./"),
        {"set": {"env": {"GONE": None}, "cwd": ".."}},
        sh('echo "$PWD $KEPT ${GONE-unset}" > seen'),
    )
    state = client.realize(path).state
    assert client.realize(path).status == "hit"
    (branch,) = client.branch(state)
    seen = branch.sh("cat seen; er/run; echo $KEPT").stdout.decode()
    assert seen == "/workspace/deep $HOME é unset\nran\n$HOME é\n"
    assert client.describe(branch).env == {b"KEPT": "$HOME é".encode()}


def test_a_user_is_set_in_an_image(client, debian_rootfs, source, recipe):
    base = client.import_path(debian_rootfs, rootfs=True)
    path = recipe(
        {"set": {"user": "nobody", "cwd": "/tmp"}}, copy("src/sub", "."), sh("id -un > me"), base=base
    )
    state = client.realize(path).state
    assert client.sh(state, "cat me; stat -c %U data; whoami").stdout == b"nobody\nroot\nnobody\n"


def test_edits_reach_the_processes_of_a_recipe(client, source, recipe):
    waiter = sh("(until [ -e run ]; do sleep 0.01; done; mv run seen) >/dev/null 2>&1 &")
    wait = sh("until [ -e ../seen ]; do sleep 0.01; done; echo $A > a")
    steps = [
        waiter,
        copy("src/run", "."),
        {"set": {"env": {"A": "set"}, "cwd": "sub"}},
        wait | {"timeout": 60},
    ]
    assert client.read_file(client.realize(recipe(*steps)).state, "/workspace/sub/a") == b"set\n"


@pytest.mark.parametrize("step", [copy("src", "file"), copy("src/run", "file/x"), {"set": {"cwd": "file"}}])
def test_an_edit_that_cannot_be_made_is_a_failing_step(client, source, recipe, step):
    with pytest.raises(StepFailed, match="step 2 failed") as caught:
        client.realize(recipe(sh("echo > file"), step))
    assert b"file" in caught.value.stderr and client.read_file(caught.value.state, "file") == b"\n"


def test_a_copy_is_never_named_by_something_that_can_move(client):
    with pytest.raises(InvalidInput, match="must be a whole state id"):
        client.call("empty", "@copy", {"from": "empty", "to": "a"})
    with pytest.raises(InvalidInput, match="takes nothing but args"):
        client.call("empty", "@set", {"cwd": "a"}, user="nobody")


def test_a_copy_in_a_kept_history_outlasts_its_source(client, source):
    (branch,) = client.branch("empty")
    branch.call("@copy", {"from": client.import_path(source), "to": "."})
    branch.sh("rm -r *")
    client.space.gc(0)
    assert client.read_file(branch.at(1), "sub/data") == str(source.parent).encode()
