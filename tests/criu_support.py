"""A CRIU that works on this kernel. Debian 12's is too old for new kernels, so a later release's is unpacked."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from tests.adapters import outside
from tests.daemons import Daemon
from tests.support import require, require_programs, require_root

_RELEASE = "testing"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_FOLDER = outside.CACHE / "criu"
_PROGRAM = "criu"


def program() -> Path:
    """The one that TRAJCACHE_CRIU names, or the one that `fetch` got. Without either, the test is skipped."""
    require_root()
    found = Path(os.environ.get("TRAJCACHE_CRIU") or _FOLDER / _PROGRAM)
    require(found.exists(), "CRIU (run `python -m tests.criu_support`, or set TRAJCACHE_CRIU)")
    return found


def daemon(driver: str = "overlay", env: dict[str, str] | None = None, **options) -> Daemon:
    """One that can take checkpoints. Start it with `with`."""
    return Daemon(driver, env={"TRAJCACHE_CRIU": str(program()), **(env or {})}, **options)


def fetch() -> Path:
    require_programs("apt-get", "dpkg-deb")
    return outside.made_once(_FOLDER, _unpack, _PROGRAM) / _PROGRAM


def _unpack(folder: Path) -> None:
    """Apt gets a configuration of its own, so nothing is installed."""
    apt, root = folder / "apt", folder / "root"
    for name in ("lists/partial", "archives/partial", "empty"):
        (apt / name).mkdir(parents=True)
    (apt / "status").touch()
    (apt / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {_mirror()} {_RELEASE} main\n")
    settings = {
        "Dir::State::Lists": apt / "lists",
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
        "Dir::Etc::SourceList": apt / "sources.list",
        "Dir::Etc::SourceParts": apt / "empty",
        "APT::Sandbox::User": "root",
    }
    apt_get = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    outside.run(*apt_get, "update")
    outside.run(*apt_get, "install", "--download-only", "--no-install-recommends", "criu")
    for package in (apt / "archives").glob("*.deb"):
        if package.name.startswith(("criu_", "lib", "zlib")):
            outside.run("dpkg-deb", "--extract", package, root)
    shutil.rmtree(apt)
    libraries = root / f"usr/lib/{platform.machine()}-linux-gnu"
    loader = next(libraries.glob("ld-linux*.so*"))
    draft = folder / "draft"
    draft.write_text(f'#!/bin/sh\nexec "{loader}" --library-path "{libraries}" "{root}/usr/sbin/criu" "$@"\n')
    draft.chmod(0o755)
    outside.run(draft, "--version")
    draft.rename(folder / _PROGRAM)


def _mirror() -> str:
    """The one that this machine gets Debian from."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", "Identifier: Packages"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    require(mirrors, "Debian among apt's sources, after `apt-get update`")
    return mirrors[0]


if __name__ == "__main__":
    print(fetch())
