"""Backends joined to a real daemon."""

import os
import subprocess
import sys

import pytest

from examples.remote_backend import ServiceBackend
from tests.daemons import next_second
from tests.fusefs.archive_support import fill_awkwardly, on_disk
from tests.support import CHECKOUT
from trajcache.errors import Refused, Unavailable
from trajcached.backend_steps import capture, restore, run_step
from trajfs.backends import Limit
from trajfs.backends.folder import FolderBackend


@pytest.fixture
def client(each_driver):
    return each_driver.client()


@pytest.fixture
def folders(tmp_path):
    (tmp_path / "boxes").mkdir()
    return FolderBackend(tmp_path / "boxes")


@pytest.fixture
def base(client, tmp_path):
    (tmp_path / "repo/src").mkdir(parents=True)
    (tmp_path / "repo/src/a").write_text("text\n")
    return client.import_path(tmp_path / "repo")


def test_a_restored_box_is_exact_and_captures_to_the_same_state(client, folders, tmp_path):
    fill_awkwardly(tmp_path / "in")
    state = client.import_path(tmp_path / "in")
    box = restore(client, folders, state)
    assert on_disk(box.folder) == on_disk(tmp_path / "in")
    assert capture(client, folders, box) == state


def test_a_step_runs_once_and_gives_the_content_of_the_daemons_own(client, folders, base, tmp_path):
    argv = ["sh", "-c", "cat - src/a > b; ln b c; rm src/a; ln -s $NAME link; echo out; echo err >&2"]
    options = {"env": {"NAME": "b"}, "stdin": b"in\n", "reuse": "first"}
    first = run_step(client, folders, base, argv, **options)
    assert (first.status, first.stdout, first.stderr) == ("executed", b"out\n", b"err\n")
    assert first.state.content == client.exec(base, argv, **options).content
    assert run_step(client, folders, first, ["cat", "b"]).state == first.state
    assert not list((tmp_path / "boxes").iterdir())
    folders.create = lambda: pytest.fail("a hit makes no box")
    again = run_step(client, folders, base, argv, **options)
    assert (again.status, again.state, again.stdout) == ("hit", first.state, b"out\n")


def test_only_an_offline_backend_is_confirmed(client, folders, base):
    service, statuses = ServiceBackend(), []
    for _ in range(3):
        statuses.append(
            [
                run_step(client, backend, base, ["cp", "src/a", "b"], reuse="confirmed").status
                for backend in (service, folders)
            ]
        )
        next_second()
    assert statuses == [["executed"] * 2, ["executed"] * 2, ["hit", "executed"]]


@pytest.mark.parametrize("script", ["sleep 60", "sleep 60 &", "kill -9 $$"])
def test_a_step_that_did_not_end_cleanly_is_never_reused(client, folders, base, script):
    options = {"timeout": 0.05 if script == "sleep 60" else None, "reuse": "first"}
    for _ in range(2):
        assert run_step(client, folders, base, ["sh", "-c", script], **options).status == "executed"


def test_a_failure_leaves_no_box_mount_or_record(client, base):
    service = ServiceBackend()
    service.service._read = lambda **_: 1 / 0
    with pytest.raises(Unavailable, match="could not read 'src/a'"):
        run_step(client, service, base, ["rm", "absent"], reuse="first")
    assert not service.service.boxes
    assert not [mount for mount in client.mounts() if mount.state == base]
    assert not client.lookup_step(base, ["rm", "absent"], runtime=service.runtime, reuse="first")


def test_a_backend_without_times_takes_only_states_without_them(client, base, tmp_path):
    service = ServiceBackend()
    service.runtime, service.limits = "timeless", service.limits | {Limit.TIMES}
    with pytest.raises(Refused, match=r'cannot keep file times.*times="ignore"'):
        run_step(client, service, base, ["cp", "src/a", "src/b"])
    step = client.import_path(tmp_path / "repo", times="ignore")
    for argv in (["cp", "src/a", "src/b"], ["cat", "src/b"]):
        step = run_step(client, service, step, argv)
    assert step.stdout == b"text\n"


def test_each_box_gets_its_own_entropy(client, folders, base):
    state = client.declare_entropy(base, {"id": "uuid"})
    assert len({(restore(client, folders, state).folder / "id").read_text() for _ in range(2)}) == 2
    for _ in range(2):
        assert run_step(client, folders, state, ["cat", "id"], reuse="first").status == "executed"


def test_an_image_is_restored_but_not_stepped(client, folders, base, tmp_path):
    image = client.import_path(tmp_path / "repo", rootfs=True)
    assert os.listdir(restore(client, folders, image).folder) == ["src"]
    with pytest.raises(Refused, match="needs a workspace"):
        run_step(client, folders, image, ["true"])


def test_the_example_runs(shared_daemon):
    command = [sys.executable, CHECKOUT / "examples/remote_backend.py"]
    lines = subprocess.check_output(command, env=shared_daemon.env, text=True).splitlines()
    assert [line.split()[0] for line in lines] == ["executed", "hit", "written"]
