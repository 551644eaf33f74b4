"""Other projects' programs, fetched once per machine."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.support import CHECKOUT, require, require_programs

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "trajcache-tests"
# The last release before the fix of the sitemaps ticket that the recorded trajectory solves.
DJANGO = "4.1.3"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def made_once(folder: Path, make: Callable[[Path], object], last_file: str) -> Path:
    """Whoever comes first makes the folder, and the others wait. It is whole if it has `last_file`."""
    with locked(folder):
        if not (folder / last_file).exists():
            run("rm", "-rf", "--one-file-system", folder)
            make(folder)
    return folder


def cached(name: str, make: Callable[[Path], object], inputs: bytes = b"") -> Path:
    def make_and_mark(folder: Path) -> None:
        make(folder)
        (folder / ".complete").touch()

    return made_once(CACHE / f"{name}-{hashlib.sha256(inputs).hexdigest()[:12]}", make_and_mark, ".complete")


def run(*argv: object, **options) -> None:
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def install_from_conda(package: str, prefix: Path) -> None:
    require_programs("micromamba")
    run("micromamba", "create", "-y", "-c", "conda-forge", package, "-p", prefix)


def _from_conda(package: str) -> Path:
    return cached(package.partition("=")[0], partial(install_from_conda, package)) / "bin"


def new_python() -> Path:
    """Harbor needs 3.12."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [sys.executable, *sorted(pyenv.glob("versions/3.1[2-9]*/bin/python"))]
    for python in filter(None, [*found, shutil.which("python3.12"), shutil.which("python3.13")]):
        probe = [python, "-c", "import sys; sys.exit(sys.version_info < (3, 12))"]
        if subprocess.run(probe, capture_output=True).returncode == 0:
            return Path(python)
    return _from_conda("python=3.12") / "python"


def frameworks() -> Path:
    """The `bin` of a virtual environment with this checkout and all the frameworks."""

    def make(folder: Path) -> None:
        uv = [sys.executable, "-m", "uv"]
        run(*uv, "venv", "--python", new_python(), folder)
        run(*uv, "pip", "install", "--python", folder, "-e", wanted)

    wanted = f"{CHECKOUT}[mini-swe-agent,inspect,harbor,swe-rex]"
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    return cached("frameworks", make, f"{wanted} {project}".encode()) / "bin"


def django() -> Path:
    """Django's source as a git repository, with the two libraries that it needs in `.deps`. Do not change it."""

    def make(folder: Path) -> None:
        pip, source = [sys.executable, "-m", "pip"], folder / "source"
        run(*pip, "download", "--no-deps", "--no-binary", "django", f"django=={DJANGO}", "-d", folder)
        run("tar", "--no-same-owner", "-xf", next(folder.glob("*.tar.gz")), "-C", folder)
        (folder / f"Django-{DJANGO}").rename(source)
        run(*pip, "install", "--no-compile", "--target", source / ".deps", "asgiref", "sqlparse")
        (source / ".gitignore").write_text("__pycache__\n")
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "gc.auto=0"]
        for arguments in (["init"], ["add", "-A"], ["commit", "-m", "Import"], ["repack", "-ad"]):
            run(*git, *arguments, cwd=source)

    return cached("django", make, DJANGO.encode()) / "source"


def asciinema() -> Path:
    """The package, for any Python 3."""

    def make(folder: Path) -> None:
        run(sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder, "asciinema==2.4.0")

    return cached("asciinema", make) / "asciinema"


def node_modules() -> Path:
    """What examples/node needs, and buf."""
    manifest = CHECKOUT / "examples/node/package.json"

    def make(folder: Path) -> None:
        folder.mkdir()
        shutil.copy(manifest, folder)
        run("npm", "install", "--no-audit", "--no-fund", "--no-update-notifier", "@bufbuild/buf", cwd=folder)

    require_programs("node", "npm")
    return cached("node", make, manifest.read_bytes()) / "node_modules"


def grpcurl() -> Path:
    found = shutil.which("grpcurl")
    require(found or shutil.which("micromamba"), "grpcurl or micromamba")
    return Path(found) if found else _from_conda("grpcurl") / "grpcurl"
