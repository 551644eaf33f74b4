"""An image that holds one static program and nothing else."""

import contextlib
import subprocess

from tests.daemon.sandbox.support import output
from tests.support import require_programs


def test_an_image_needs_no_tools(sandboxes, tmp_path):
    require_programs("gcc")
    source = b'int puts(const char *); int main() { puts("alone"); }'
    subprocess.run(["gcc", "-static", "-x", "c", "-o", tmp_path / "program", "-"], input=source, check=True)
    with contextlib.closing(sandboxes.open(tmp_path, "image")) as image:
        assert output(image, ["/program"]) == "alone\n"
    assert {path.name for path in tmp_path.rglob("*")} == {"program", ".dockerenv", "dev", "proc", "sys"}
