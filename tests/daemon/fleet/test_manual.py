"""The commands that the manual shows for images, backends and sharing."""

import re
import shutil
import subprocess
import sys

from tests.daemon.fleet.machines import Machine
from tests.fusefs.archive_support import Layout, member, tar_of
from tests.pages import blocks
from tests.support import CHECKOUT, require_programs


def run(script, folder, env, shell=("bash", "-euo", "pipefail")):
    done = subprocess.run([*shell, "-c", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_imports_exports_and_backends(shared_daemon, tmp_path):
    require_programs("zstd")
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/file").write_text(str(tmp_path))
    layout = Layout(tmp_path / "layout")
    layout.finish(layout.image(tar_of(member("inside"))))
    preparing = "tar --zstd -cf rootfs.tar.zst -C repo .; tar -cf saved.tar -C layout .\n"
    run(preparing + "".join(blocks("images.md", "sh")), tmp_path, shared_daemon.env)
    assert (tmp_path / "out/file").read_text() == str(tmp_path)
    [program] = blocks("backends.md", "python")
    assert run(program, tmp_path, shared_daemon.env, [sys.executable]).startswith("executed 0")


def test_sharing_and_memory(tmp_path):
    require_programs("make")
    sharing, memory = blocks("fleet.md", "sh")
    _, first, second = re.split("# Machine [AB]", sharing)
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    (tmp_path / "vm.snapshot").write_bytes(b"memory")
    with Machine(f"file://{tmp_path}/remote") as a, Machine(f"file://{tmp_path}/remote") as b:
        made, *_, key = run(first, tmp_path, a.env).split()
        assert run(second, tmp_path, b.env | {"KEY_OF_A": key}).split()[-1] == made
        assert "fetched" in [event.kind for event in b.api.events()]
        b.api.import_path(tmp_path / "examples/project", tag="ready")
        assert "firecracker-1.7" in run(memory, tmp_path, b.env)
