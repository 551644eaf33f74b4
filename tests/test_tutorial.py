"""The tutorial runs as it is written, and prints what it says that it prints."""

import json
import re
import subprocess

from tests.pages import blocks
from tests.support import CHECKOUT, require_programs


def test_the_tutorial(daemon, tmp_path):
    require_programs("git", "make")
    set_up, *rest = blocks("tutorial.md", "sh")
    (tmp_path / "typed.py").write_text("\n".join(blocks("tutorial.md", "python")))
    script = "\n".join([set_up, f"cp {tmp_path}/typed.py rollouts.py", *rest])
    env = daemon.env | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(["bash", "-euc", script], cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [shown for shown in blocks("tutorial.md", "text") if shown not in done.stdout] == []

    assert re.findall(r"step 1: (\w+)", done.stdout) == ["executed", "hit", "hit", "hit"]
    assert re.findall(r"step 3: executed, exit (\d): make test", done.stdout) == ["0", "2", "0", "2"]
    assert daemon.client().admin.stats().recipe_hits == 1
    assert "rollouts\t6\nsteps\t17\n" in done.stdout and "inherited by forks\t4 steps" in done.stdout
    [work] = tmp_path.glob("tmp.*")
    assert "board.replace" in (work / "project/solver.py").read_text()
    rows = [json.loads(line) for line in (work / "chat.jsonl").read_text().splitlines()]
    assert sorted(row["trajcache"]["reward"] for row in rows) == [0, 0, 0, 0, 1, 1]
