"""The client alone, the oldest dependencies, and the daemon's container."""

import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml
from kubernetes_validate import validate

from tests import installs
from tests.containers.daemon_image import IMAGE, podman_with_daemon_image
from tests.daemon.rig import certificate, free_port
from tests.podman_support import RUN_OPTIONS, make_tiny_rootfs
from tests.support import CHECKOUT, eventually
from trajcached.base.config_file import read_settings

ROLLOUTS = """
import sys, google.protobuf, trajcache
assert google.protobuf.__version__ == "5.29.6"
with trajcache.Client() as client:
    base = client.import_path(sys.argv[1], rootfs=True)
    for number, branch in enumerate(client.branch(base, 3)):
        branch.sh(f"echo {number} >/a; ln /a /b; chown 7 /a")
        [fork] = branch.fork()
        print(fork.sh("echo more >>/b; cat /a", memory_bytes=64 << 20).stdout.decode().split())
    print(client.admin.stats().driver)
"""


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    home = tmp_path_factory.mktemp("trainer")
    env = installs.install("client", installs.trainer(), home / "site") | {"HOME": str(home)}
    return lambda *argv, **more: subprocess.run(
        argv, cwd=home, env=env | more, capture_output=True, text=True
    )


def test_both_packages_ask_for_the_same():
    whole, client = installs.project("."), installs.project("client")
    assert set(client["dependencies"]) < set(whole["dependencies"])
    extras = {
        name: needs for name, needs in whole["optional-dependencies"].items() if name not in ("dev", "stubs")
    }
    assert client["optional-dependencies"] == extras


@pytest.mark.parametrize(
    "platform", ["aarch64-apple-darwin", "x86_64-apple-darwin", "aarch64-manylinux_2_28"]
)
def test_the_client_has_wheels_on(platform):
    command = [*installs.UV, "pip", "compile", "--only-binary=:all:", f"--python-platform={platform}", "-"]
    needs = "\n".join(installs.project("client")["dependencies"])
    assert (
        "grpcio==" in subprocess.run(command, input=needs, capture_output=True, text=True, check=True).stdout
    )


def test_the_client_says_that_it_has_no_daemon(trainer):
    assert trainer("trajctl", "--version").returncode == 0
    for words in (["tag"], ["serve"], ["doctor"], ["service", "show", "unit"]):
        done = trainer("trajctl", *words)
        assert done.returncode == 2 and "only the client is installed" in done.stderr


def test_the_oldest_dependencies_work():
    files = [f"tests/client/{name}.py" for name in ("test_client", "test_recipe", "bundle/test_pages")]
    command = [installs.oldest() / "python", "-m", "pytest", "-qx", "-pno:cacheprovider", *files]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_trainer_runs_rollouts_over_tls_against_the_container(trainer, debian_rootfs, tmp_path):
    (settings := tmp_path / "settings").mkdir()
    address, (pem, _) = f"127.0.0.1:{free_port()}", certificate(settings, "server")
    (settings / "tokens").write_text(token := os.urandom(16).hex())
    tls = 'certificate = "server.pem"\nkey = "server.key"\ntoken_file = "tokens"'
    (settings / "trajcached.toml").write_text(f'listen = "{address}"\n[tls]\n{tls}')
    variables = {"TRAJCACHE_ADDRESS": address, "TRAJCACHE_TLS_CA": pem, "TRAJCACHE_TOKEN": token}
    page = (CHECKOUT / "docs/deploy.md").read_text()
    privileges = shlex.split(" ".join(re.findall(r"--(?:cap-add|device|security-opt) \S+", page)))
    options = [*RUN_OPTIONS[2:], *privileges, "--network=host", f"--volume={settings}:/etc/trajcache:ro"]
    rootfs = make_tiny_rootfs(tmp_path / "rootfs", ("sh", "cat", "ln", "chown"))
    with podman_with_daemon_image(debian_rootfs) as podman:
        container = podman(
            "run", "--detach", *options, IMAGE, "--config=/etc/trajcache/trajcached.toml"
        ).strip()
        try:

            def is_serving():
                assert podman("inspect", "--format={{.State.Running}}", container).strip() == "true"
                return trainer("trajctl", "tag", **variables).returncode == 0

            eventually(is_serving, "the container serves")
            done = trainer("python", "-c", ROLLOUTS, rootfs, **variables)
            assert done.stdout.splitlines() == [*(f"['{n}', 'more']" for n in range(3)), "overlay"], (
                done.stderr
            )
            podman("stop", "--time=100", container)
            assert podman("inspect", "--format={{.State.ExitCode}}", container).strip() == "0"
        finally:
            subprocess.run([*podman.command, "logs", container], stdout=sys.stderr)
            podman("rm", "--force", "--volumes", container)
            podman("image", "prune", "--force", "--filter=until=24h")


def test_the_daemonset_meets_the_schema_and_has_sound_settings(tmp_path):
    resources = list(yaml.safe_load_all((CHECKOUT / "deploy/daemonset.yaml").read_text()))
    assert [each["kind"] for each in resources] == ["ConfigMap", "DaemonSet", "Service"]
    for resource in resources:
        validate(resource, "1.33", strict=True)
    (file := tmp_path / "trajcached.toml").write_text(resources[0]["data"]["trajcached.toml"])
    assert read_settings(file).keys() == tomllib.loads(file.read_text()).keys()
