import json
import os
import shutil
import subprocess

import pytest

from tests.client.client_support import TRAJCTL
from tests.podman_support import make_tiny_rootfs, private_builders
from tests.support import eventually, require_programs
from trajcache.errors import InvalidInput, Refused

BRACES = 'FROM tiny:1\nSHELL ["/bin/bash", "-c"]\nRUN mkdir -p /app/{in,out}\nCOPY . /context\nWORKDIR /app\n'


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    rootfs = make_tiny_rootfs(tmp_path_factory.mktemp("rootfs"), ("sh", "bash", "mkdir"))
    with private_builders("tiny:1", rootfs) as env:
        yield env


@pytest.fixture
def client(shared_daemon, settings, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    return shared_daemon.client()


@pytest.fixture
def context(tmp_path):
    (folder := tmp_path / "context").mkdir()
    (folder / "unique").write_text(str(tmp_path))
    (folder / "Dockerfile").write_text(BRACES)
    return folder


def names(client, state, path):
    return {info.path.decode() for info in client.ls(state, path)}


def stand_in(folder, monkeypatch, program, script):
    (folder / program).write_text(f"#!/bin/sh\n{script}\n")
    (folder / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.mark.parametrize("builder", ["buildah", "podman"])
def test_shell_and_ignore_files_work_as_under_docker(client, context, builder):
    (context / ".containerignore").write_text("unique\n")
    (context / "Dockerfile.dockerignore").write_text(".*\nDockerfile*\n")
    state = client.build(context, builder=builder)
    assert names(client, state, "/app") == {"in", "out"}
    assert names(client, state, "/context") == {"unique"}


@pytest.mark.parametrize("image", ["golang:1.22", "fedora:40"])
def test_a_short_name_means_docker_hub_whatever_the_builders_aliases_say(client, context, image):
    (context / "Dockerfile").write_text(f"FROM {image}\n")
    # The tests' settings block every registry.
    with pytest.raises(Refused, match=f"(?s)Trying to pull docker.io/library/{image}.*is blocked"):
        client.build(context)


def test_docker_is_preferred_when_its_engine_answers(client, context, monkeypatch, tmp_path):
    require_programs("docker")
    stand_in(tmp_path, monkeypatch, "buildah", "exit 1")
    with pytest.raises(Refused, match="docker cannot reach its engine"):
        client.build(context, builder="docker")
    # Podman serves Docker's API, but not BuildKit's.
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    socket, log = os.environ["DOCKER_HOST"], []
    with subprocess.Popen(["podman", "system", "service", "--time=0", socket]) as engine:
        try:
            eventually(lambda: os.path.exists(socket.removeprefix("unix://")), "the engine listens")
            (context / "Dockerfile").write_text("FROM scratch\nCOPY unique /\n")
            assert "unique" in names(client, client.build(context, on_log=log.append), "/")
            (context / "Dockerfile").write_text("FROM scratch\nCOPY <<END /a\nEND\n")
            with pytest.raises(Refused, match="line 2 needs Docker's BuildKit"):
                client.build(context, builder="docker")
        finally:
            engine.terminate()
    assert b"Sending build context to Docker daemon" in b"".join(log)


def test_a_builder_too_old_for_here_documents_is_named(client, context, monkeypatch, tmp_path):
    stand_in(tmp_path, monkeypatch, "buildah", "echo 'buildah version 1.28.2 (image-spec 1.1.0)'")
    stand_in(tmp_path, monkeypatch, "docker", "echo 'podman version 4.3.1'")
    (context / "Dockerfile").write_text("FROM tiny:1\nRUN <<END\nmkdir /a\nEND\n")
    for builder, needed in (("buildah", r"buildah 1\.33 or later, not 1\.28"), ("docker", r"podman 4\.8")):
        with pytest.raises(Refused, match=f"here-document on line 2 needs {needed}"):
            client.build(context, builder=builder)


def test_trajctl_shows_the_log_and_builds_once(client, shared_daemon, settings, context, tmp_path):
    def build(*words):
        argv = [*TRAJCTL, "build", context, "-f", dockerfile, *words]
        return subprocess.run(argv, env=shared_daemon.env | settings, capture_output=True, text=True)

    dockerfile = shutil.move(context / "Dockerfile", tmp_path / "other.Dockerfile")
    first, second = build("--tag", "images/built"), build("--json")
    assert "RUN mkdir" in first.stderr and "STEP" not in second.stderr
    assert first.stdout.strip() == json.loads(second.stdout)["state"] == client.tags()["images/built"]
    assert client.describe("images/built").cwd == b"/app"
    assert "RUN mkdir" in build("--force").stderr
    dockerfile.write_text("FROM tiny:1\nRUN echo the cause; exit 3\n")
    failed = build()
    assert (failed.returncode, failed.stdout) == (2, "") and "\nthe cause\n" in failed.stderr
    assert "exit status 3" in failed.stderr.splitlines()[-1]


def test_missing_inputs_are_named(client, context):
    with pytest.raises(InvalidInput, match="unique is not a folder"):
        client.build(context / "unique")
    with pytest.raises(InvalidInput, match="absent: No such file"):
        client.build(context, dockerfile=context / "absent")
