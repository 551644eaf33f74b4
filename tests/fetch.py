"""The large inputs of tests, made once per machine. `python -m tests.fetch` gets them all, side by side."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests import criu_support, installs
from tests.adapters import outside
from tests.containers.daemon_image import podman_with_daemon_image
from tests.released import released
from tests.support import require_programs, require_root

_DEBIAN_PACKAGES = (
    "python3,python3-pip,python3-venv,git,make,gcc,libc6-dev,sqlite3,sudo,tmux,procps,attr,libcap2-bin,"
    "curl,ca-certificates"
)


def debian() -> Path:
    """A small Debian. Do not change it."""

    def make(rootfs: Path) -> None:
        require_programs("debootstrap")
        draft = rootfs.with_suffix(".draft")
        outside.run("rm", "-rf", "--one-file-system", draft)
        outside.run("debootstrap", "--variant=minbase", f"--include={_DEBIAN_PACKAGES}", "bookworm", draft)
        draft.rename(rootfs)

    require_root()
    return outside.made_once(outside.CACHE / "debian", make, "etc")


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
