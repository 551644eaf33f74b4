"""The large inputs of tests, made once per machine. `python -m tests.fetch` gets them all, side by side."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests import criu_support, installs
from tests.adapters import outside
from tests.containers.daemon_image import podman_with_daemon_image
from tests.debian import debian
from tests.released import released


def seaweedfs() -> None:
    if not shutil.which("weed"):
        outside.made_once(
            outside.CACHE / "conda", partial(outside.install_from_conda, "seaweedfs"), "bin/weed"
        )


def daemon_image() -> None:
    with podman_with_daemon_image(debian()):
        pass


if __name__ == "__main__":
    inputs = [
        debian,
        daemon_image,
        seaweedfs,
        criu_support.fetch,
        released,
        installs.trainer,
        installs.oldest,
    ]
    inputs += [outside.frameworks, outside.django, outside.node_modules, outside.grpcurl]
    with ThreadPoolExecutor(len(inputs)) as pool:
        for fetching in [pool.submit(fetch) for fetch in inputs]:
            fetching.result()
