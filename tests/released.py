"""The first release, which made store format 1, run from this repository's history."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.adapters import outside
from tests.daemons import Daemon
from tests.support import CHECKOUT, require

COMMIT = "1e8d889"
# It relied on internals of these versions.
_PINS = ("grpcio==1.86.1", "protobuf==7.37.*")


def released() -> list[str]:
    """The start of a command line that runs Python with that release's packages."""

    def make(folder: Path) -> None:
        archive = subprocess.run(["git", "-C", CHECKOUT, "archive", COMMIT], capture_output=True)
        require(archive.returncode == 0, f"a clone whose history has {COMMIT}")
        folder.mkdir()
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        install = ["pip", "install", "--python", sys.executable, "--target", folder / "site", *_PINS]
        outside.run(sys.executable, "-m", "uv", *install)
        (folder / "complete").touch()

    folder = outside.made_once(
        outside.CACHE / f"release-{COMMIT}-{sys.implementation.cache_tag}", make, "complete"
    )
    path = ":".join(str(folder / part) for part in ("client", "fusefs", "daemon", "site"))
    return ["env", f"PYTHONPATH={path}", sys.executable, "-P"]


class ReleasedDaemon(Daemon):
    """Runs the release until `upgrade`, and then today's code on the same store."""

    is_upgraded = False

    def program(self):
        return super().program() if self.is_upgraded else [*released(), "-m", "trajcached"]

    def script(self, text, **values):
        """Run Python with the release's own `client` and these variables. Gives the `answer` that it sets."""
        lines = [
            f"import json, trajcache; client = trajcache.Client({self.address!r}); answer = None",
            f"globals().update(json.loads({json.dumps(values, default=str)!r}))",
            textwrap.dedent(text),
            "print(json.dumps(answer, default=str))",
        ]
        done = subprocess.run(
            [*released(), "-c", "\n".join(lines)], env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def upgrade(self):
        self.stop()
        self.is_upgraded = True
        self.start()
