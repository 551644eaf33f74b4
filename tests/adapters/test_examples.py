import re
import subprocess
import sys

from tests.adapters import outside
from tests.pages import blocks
from tests.support import CHECKOUT, require_programs


def run(daemon, *argv, cwd=CHECKOUT, **env):
    done = subprocess.run(argv, env=daemon.env | env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_best_of_n_finds_the_fix_and_shares_the_common_steps(shared_daemon):
    *rollouts, best, line = run(shared_daemon, sys.executable, "examples/best_of_n.py", "4").splitlines()
    assert len(rollouts) == 4 and any("hit" in rollout for rollout in rollouts)
    assert best.endswith("score 3") and line == "tiles = board.replace('_', '')"


def test_the_tree_search_prints_a_route_that_works(shared_daemon):
    summary, *route = run(shared_daemon, sys.executable, "examples/tree_search.py").splitlines()
    assert re.fullmatch(r"\d+ states; [1-9]\d* steps led to one that was already known", summary)
    assert shared_daemon.client().read_file(route[-1].split()[0], "words") == b"apple\nfig\npear\n"


def test_the_node_client(shared_daemon, tmp_path):
    (tmp_path / "zebra").write_text(str(tmp_path))
    node = ["node", "examples/node/client.js", tmp_path]
    for status in ("EXECUTED", "HIT"):
        first, *lines = run(shared_daemon, *node, NODE_PATH=str(outside.node_modules())).splitlines()
        assert first == f"set-up STATUS_{status}"
        assert [line.split(" ", 1)[1] for line in lines] == [f"0 zebra rollout {n}" for n in range(3)]


def test_the_grpcurl_lines_of_the_manual(shared_daemon):
    require_programs("jq")
    script = "".join(block for block in blocks("grpc.md", "sh") if "npm" not in block)
    path = f"{outside.grpcurl().parent}:{shared_daemon.env['PATH']}"
    printed = run(shared_daemon, "bash", "-eo", "pipefail", "-c", script, PATH=path)
    for expected in ("trajcache.v1.TrajCacheService\n", '"SERVING"', "\n# Eight puzzle\n", '"kind": "exec"'):
        assert expected in printed


def test_buf_lint(tmp_path):
    buf = outside.node_modules() / ".bin/buf"
    lint = ["env", f"BUF_CACHE_DIR={tmp_path}", buf, "lint"]
    done = subprocess.run(lint, cwd=CHECKOUT / "proto", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
