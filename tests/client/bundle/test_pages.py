"""The manual's pages on trajectories are true."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.pages import blocks
from tests.support import CHECKOUT, reference_file, require_programs
from trajcache import __version__

CLAIM = CHECKOUT / "docs" / "conformance.md"


def evidence():
    return re.findall(r"^\| ([PCAR]\d+) \| .* \| `(\w+\.py)` \| `(\w+)` \|$", CLAIM.read_text(), re.MULTILINE)


def test_r1_the_claim_names_its_versions_limits_and_evidence():
    for words in "v0.1", f"TrajCache {__version__}", "AT-Training", "## Known limits":
        assert words in CLAIM.read_text()
    assert len(evidence()) == 58
    for number, file, test in evidence():
        assert test.startswith(f"test_{number.lower()}_")
        assert f"def {test}(" in Path(__file__).with_name(file).read_text()


def test_every_line_of_the_checklist_has_a_test():
    wanted = re.findall(r"^- ([PCAR]\d+) ", reference_file("spec/checklist.md").read_text(), re.MULTILINE)
    assert [number for number, _, _ in evidence()] == wanted


def test_the_commands_and_code_run_as_written(daemon, tmp_path):
    require_programs("openssl")

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=daemon.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    output = run("bash", "-euxc", "".join(blocks("trajectories.md", "sh")))
    assert output.splitlines().count("valid") == 3 and "completeness\tcomplete" in output
    assert re.findall(r"★ (\d)\n.*~1  \[spelling: (\w+)", output) == [("1", "pass"), ("0", "fail")]
    assert b"small-1" not in (tmp_path / "shared.json").read_bytes()
    printed = run(sys.executable, "-c", "".join(blocks("trajectories.md", "python")))
    assert printed == "['AT-Core', 'AT-Evaluation', 'AT-Training'] 1\n"


def test_the_page_on_training_data_runs_as_written(shared_daemon, tmp_path):
    for command in (
        [sys.executable, "-c", *blocks("training.md", "python")],
        ["bash", "-euc", *blocks("training.md", "sh")],
    ):
        done = subprocess.run(command, cwd=tmp_path, env=shared_daemon.env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    line = json.loads((tmp_path / "chat.jsonl").read_bytes())
    assert [each["content"] for each in line["messages"] if each.get("weight")] == [
        "I will look.",
        "One file.",
    ]
    assert line["trajcache"]["reward"] == 1
