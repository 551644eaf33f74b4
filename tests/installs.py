"""Environments other than the tests' own, each made once per machine."""

import sys
import tomllib
from pathlib import Path

from tests.adapters import outside
from tests.support import CHECKOUT

UV = [sys.executable, "-m", "uv", "--quiet"]


def project(folder: str) -> dict:
    return tomllib.loads((CHECKOUT / folder / "pyproject.toml").read_text())["project"]


def _environment(name: str, *arguments: str) -> Path:
    def make(folder: Path) -> None:
        outside.run(*UV, "venv", "--python", sys.executable, folder)
        outside.run(*UV, "pip", "install", "--python", folder, *arguments)

    return outside.cached(name, make, repr((sys.version, arguments)).encode()) / "bin"


def trainer() -> Path:
    """The client's dependencies, from wheels alone, with the protobuf that OpenHands pins."""
    return _environment(
        "trainer", "--only-binary=:all:", "protobuf==5.29.6", *project("client")["dependencies"]
    )


def oldest() -> Path:
    """Every dependency at its lowest bound."""
    for_tests = ["pytest>=8", "pytest-timeout>=2.3", "jsonschema>=4.20", "hypothesis>=6.100"]
    needs = [*project(".")["dependencies"], *for_tests]
    return _environment("oldest", "--resolution=lowest-direct", "-e", str(CHECKOUT), *needs)


def install(folder: str, environment: Path, site: Path) -> dict[str, str]:
    """Build a folder's wheel and put it in `site`. Gives the variables under which that is used."""
    options = ["--no-deps", "--reinstall", "--python", environment / "python", "--target", site]
    outside.run(*UV, "pip", "install", *options, CHECKOUT / folder)
    return {"PYTHONPATH": str(site), "PATH": f"{site}/bin:{environment}:/usr/bin:/bin"}
