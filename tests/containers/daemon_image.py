"""The image of deploy/Containerfile. Its layers are kept, so only the first build on a machine is slow."""

import os
import ssl
import subprocess
from contextlib import contextmanager

from tests.adapters import outside
from tests.podman_support import private_podman
from tests.support import CHECKOUT

IMAGE = "localhost/trajcached"
_BASE = "localhost/debian"


@contextmanager
def podman_with_daemon_image(rootfs):
    with outside.locked(store := outside.CACHE / "images"), private_podman(store) as podman:
        if _BASE not in podman("images", "--format={{.Repository}}").split():
            with subprocess.Popen(["tar", "-cC", rootfs, "."], stdout=subprocess.PIPE) as tar:
                outside.run(*podman.command, "import", "-", _BASE, stdin=tar.stdout)
        # The build reaches packages as this machine does.
        arguments = {"BASE": _BASE, "PIP_CERT": "/run/authorities.pem"}
        arguments |= {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ}
        podman(
            "build",
            *("--network=host", "--layers", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"),
            f"--volume={ssl.get_default_verify_paths().cafile}:/run/authorities.pem:ro",
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            *("--file", CHECKOUT / "deploy/Containerfile", "--tag", IMAGE, CHECKOUT),
        )
        yield podman
