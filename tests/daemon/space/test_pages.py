"""The commands that the manual shows."""

import subprocess

import pytest

from tests.pages import blocks
from tests.support import require_programs


@pytest.mark.parametrize(
    ("page", "printed"), [("space.md", "held by\ta pin\n"), ("store-format.md", "hello\n")]
)
def test_the_examples_run(rig, tmp_path, page, printed):
    require_programs("jq", "b3sum")
    (tmp_path / "project").mkdir()
    [script] = blocks(page, "sh")
    command = ["bash", "-euo", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=rig.daemon.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout
