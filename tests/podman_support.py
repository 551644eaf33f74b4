"""A podman whose images and containers live under one test's folder."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support import require_programs, require_root

# Podman's default limits are above what many CI machines allow.
RUN_OPTIONS = ["--rm", "--network=none", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]


class Podman:
    def __init__(self, folder: Path, kept_store: Path | None = None) -> None:
        self.command = [
            "podman",
            f"--root={kept_store or folder / 'root'}",
            f"--runroot={folder}/run",
            f"--tmpdir={folder}/tmp",
            f"--storage-driver={'overlay' if kept_store else 'vfs'}",
            "--runtime=runc",
            "--cgroup-manager=cgroupfs",
            "--events-backend=none",
        ]

    def __call__(self, *arguments: object) -> str:
        done = subprocess.run([*self.command, *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run(self, *arguments: object) -> str:
        return self("run", *RUN_OPTIONS, *arguments)


@contextmanager
def private_podman(kept_store: Path | None = None) -> Iterator[Podman]:
    require_root()
    require_programs("podman", "runc")
    if kept_store:
        # Podman remembers where a store's run root is.
        yield Podman(Path("/run/trajcache-tests-podman"), kept_store)
        return
    # Podman refuses a run root as long as pytest's folders are.
    with tempfile.TemporaryDirectory(prefix="podman-") as folder:
        yield Podman(Path(folder))


def make_tiny_rootfs(folder: Path, programs: tuple[str, ...] = ("sh", "cat", "id", "true")) -> Path:
    """A few of the host's programs with their libraries: enough for a container, and quick to copy."""
    for program in programs:
        found = shutil.which(program)
        assert found
        libraries = subprocess.run(["ldd", found], capture_output=True, text=True, check=True).stdout
        for source, target in [
            (found, f"/bin/{program}"),
            *((path, path) for path in re.findall(r"/\S+", libraries)),
        ]:
            copy = folder / target.lstrip("/")
            os.makedirs(copy.parent, exist_ok=True)
            shutil.copy(source, copy)
    return folder


@contextmanager
def private_builders(image: str, rootfs: Path) -> Iterator[dict[str, str]]:
    """Variables that give the builders a storage with this one image, no registry, and no Docker engine."""
    require_root()
    require_programs("buildah", "podman")
    # Podman refuses a run root as long as pytest's folders are.
    with tempfile.TemporaryDirectory(prefix="builders-") as folder:
        files = {
            "CONTAINERS_STORAGE_CONF": f'[storage]\ndriver="vfs"\ngraphroot="{folder}/s"\nrunroot="{folder}/r"\n',
            "CONTAINERS_CONF": f'[engine]\ncgroup_manager="cgroupfs"\nevents_logger="none"\ntmp_dir="{folder}/t"\n',
            "CONTAINERS_REGISTRIES_CONF": "".join(
                f'[[registry]]\nprefix="*.{domain}"\nblocked=true\n' for domain in ("io", "org", "com")
            ),
            "config.json": "{}",
            "Dockerfile": "FROM scratch\nCOPY . /\n",
        }
        for name, text in files.items():
            Path(folder, name).write_text(text)
        env = {name: f"{folder}/{name}" for name in files if name.isupper()}
        env |= {"BUILDAH_ISOLATION": "chroot", "DOCKER_HOST": f"unix://{folder}/docker.sock"}
        env["DOCKER_CONFIG"] = folder
        build = ["buildah", "build", "-t", f"localhost/{image}", "-f", f"{folder}/Dockerfile", str(rootfs)]
        subprocess.run(build, env=os.environ | env, check=True, capture_output=True)
        yield env
