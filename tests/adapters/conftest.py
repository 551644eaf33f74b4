"""The frameworks run as their users run them: as programs, in a virtual environment of their own."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.adapters import outside
from tests.podman_support import make_tiny_rootfs, private_builders
from tests.support import CHECKOUT

INSIDE = Path(__file__).parent / "inside"

_OFFLINE = {
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_SILENT_STARTUP": "1",
    "INSPECT_DISPLAY": "none",
    "COLUMNS": "400",
}


class User:
    """Someone with a home folder, the frameworks and a daemon."""

    def __init__(self, daemon, folder):
        self.daemon, self.client, self.folder = daemon, daemon.client(), folder
        self.env = {
            name: value for name, value in daemon.env.items() if not name.startswith(("XDG_", "PYTHON"))
        }

        self.env |= _OFFLINE | {
            "HOME": str(folder / "home"),
            "PATH": f"{outside.frameworks()}:{os.environ['PATH']}",
            "PYTHONPATH": str(INSIDE),
        }

    def run(self, *argv, check=True):
        done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **self._where())
        assert not check or done.returncode == 0, (done.stdout + done.stderr)[-8000:]
        return done

    @contextmanager
    def doomed(self, *argv):
        """A harness that is killed at the end of the block."""
        with (
            (self.folder / "doomed.log").open("w") as log,
            subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log, **self._where()) as harness,
        ):
            try:
                yield harness
                assert harness.poll() is None, (self.folder / "doomed.log").read_text()
            finally:
                harness.send_signal(signal.SIGKILL)

    def follow(self, page):
        """Runs the shell and Python blocks of a page of the manual, but for its installation."""
        shutil.copytree(
            CHECKOUT / "examples", self.folder / "examples", ignore=shutil.ignore_patterns("node")
        )
        blocks = re.findall(r"(?s)```(sh|python)\n(.*?)```", (CHECKOUT / f"docs/{page}.md").read_text())
        script = "\n".join(
            text if kind == "sh" else shlex.join(["python", "-c", text]) for kind, text in blocks
        )
        return self.run("bash", "-ec", re.sub(r"(?m)^pip .*", "", script)).stdout

    def write(self, name, value):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(value if isinstance(value, str) else json.dumps(value))
        return path

    def read(self, name):
        return json.loads((self.folder / name).read_bytes())

    def _where(self):
        return {"env": self.env, "cwd": self.folder, "stdin": subprocess.DEVNULL}


@pytest.fixture
def user(shared_daemon, tmp_path):
    return User(shared_daemon, tmp_path)


@pytest.fixture
def debian(user, debian_rootfs):
    if "adapters/debian" not in user.client.tags():
        user.client.import_path(debian_rootfs, rootfs=True, tag="adapters/debian")
    return "adapters/debian"


@pytest.fixture
def tiny_rootfs(tmp_path):
    programs = (
        "sh",
        "bash",
        "cat",
        "chmod",
        "mkdir",
        "rm",
        "sed",
        "seq",
        "head",
        "tee",
        "env",
        "sleep",
        "id",
    )
    root = make_tiny_rootfs(tmp_path / "rootfs", programs)
    (root / "etc").mkdir()
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\nagent:x:1000:1000::/tmp:/bin/bash\n")
    (root / "etc/group").write_text("root:x:0:\nagent:x:1000:\n")
    (root / "usr").mkdir(exist_ok=True)
    (root / "usr/bin").symlink_to("../bin")
    (root / "root").mkdir()
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    return root


@pytest.fixture
def builders(user, tiny_rootfs):
    """`debian:bookworm-slim` is a tiny image."""
    with private_builders("debian:bookworm-slim", tiny_rootfs) as env:
        user.env |= env
        yield
