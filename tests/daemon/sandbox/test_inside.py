import subprocess
import sys
from pathlib import Path

from trajcached import sandbox


def test_the_zygote_leaves_out_the_large_modules_that_every_checkpoint_would_hold():
    program = "import sys; sys.path.append('.'); import inside.zygote; print(*sys.modules)"
    command = [sys.executable, "-I", "-S", "-B", "-c", program]
    modules = set(subprocess.check_output(command, cwd=Path(sandbox.__file__).parent, text=True).split())
    assert "inside.keeper" in modules
    assert not modules & {"typing", "re", "threading", "dataclasses", "pathlib"}
