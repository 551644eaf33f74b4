"""What the default must run, what `confirmed` guards against, and what makes it worth asking for."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.daemon.support import ROLL, count, statuses, thrice, workspace
from tests.daemons import next_second
from tests.support import eventually, require_root
from trajcache.client.results import StepFailed

RAN, HIT = "executed", "hit"
SCRIPTS = {
    **ROLL,
    "flaky": "#!/bin/sh\n[ $(od -An -N2 -tu2 /dev/urandom) -gt 9 ]\n",
    "Makefile": "all:\n\t@date +%Y\n",
    "nap": "#!/bin/sh\nsleep 1\n",
    "limited": "#!/bin/sh\nexec timeout 0.05 sh -c 'while :; do :; done'\n",
}


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client()


def recipe_of(base, *commands, **settings):
    return {
        "base": base,
        "steps": [{"tool": "sh", "args": {"command": each}} for each in commands],
        **settings,
    }


@pytest.mark.parametrize(
    "command", ["./flaky", "./limited", "make", "echo x >f; ls -l f", "df", "sleep 0.01", "nproc"]
)
def test_by_default_agreement_proves_nothing(client, command):
    base = workspace(client, SCRIPTS)
    results = thrice(lambda: client.sh(base, command))
    assert statuses(results) == [RAN] * 3
    assert "not a plain command" in results[2].reason


def test_a_miss_names_the_one_policy_that_would_reuse_the_step(client):
    base = workspace(client, SCRIPTS)
    assert client.sh(base, "make").reason.endswith(
        "known readers; reuse `confirmed` reuses it once two runs agree"
    )
    assert client.sh(base, "./limited").reason.endswith("so only `first` reuses it")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("./nap", "waiting"),
        ("sleep 0.2", "waiting"),
        ("./limited", "timer"),
        ("timeout 0.05 sh -c 'while :; do :; done' | tail -1", "timer"),
    ],
)
def test_confirmed_does_not_reuse_waits_and_timers(client, command, words):
    base = workspace(client, SCRIPTS)
    results = thrice(lambda: client.sh(base, command, reuse="confirmed"))
    assert (statuses(results), words in results[2].reason) == ([RAN] * 3, True)
    assert client.sh(base, command, reuse="first").status == HIT


def test_no_policy_records_a_step_that_met_a_cap_and_went_on(client):
    require_root()
    base = workspace(client)
    results = [
        client.sh(base, "tail /dev/zero; true", memory_bytes=30 << 20, reuse="first") for _ in range(2)
    ]
    assert (statuses(results), results[1].exit_code) == ([RAN, RAN], 0)
    assert "cap on memory" in results[1].reason


def test_runs_on_mounts_with_different_pasts_can_diverge(client):
    [branch] = client.branch(workspace(client, ROLL), reuse="confirmed")
    state = branch.sh("touch f").state
    branch.sh("./roll")
    assert "have differed" in client.sh(state, "./roll", reuse="confirmed").reason


def test_work_that_the_fuse_driver_does_for_a_step_is_no_wait(shared_daemons):
    client = shared_daemons("fuse").client()
    base = workspace(client)
    assert thrice(lambda: client.sh(base, "seq 2500 | xargs touch", reuse="confirmed"))[2].status == HIT


def test_a_timer_that_did_not_go_off_is_no_obstacle(client):
    base = workspace(client)
    assert thrice(lambda: client.sh(base, "timeout -k 0.001 5m touch f", reuse="confirmed"))[2].status == HIT


@pytest.mark.parametrize("reuse", [None, "first"])
def test_a_recipes_failing_step_always_runs_again(client, reuse):
    recipe = recipe_of(workspace(client), "touch a; exit 4", **({"reuse": reuse} if reuse else {}))
    before = count(client, "executed")
    for _ in range(3):
        next_second()
        with pytest.raises(StepFailed):
            client.realize(recipe)
    assert count(client, "executed") == before + 3
    assert "always runs again" in client.lookup(recipe).reason


def test_only_a_step_that_could_be_reused_takes_anothers_file_times(client):
    base = workspace(client)
    recorded = client.sh(base, "echo 1 >f", reuse="first").state
    others = {
        reuse: client.sh(base, f"echo 1 >f # {reuse}", reuse=reuse).state
        for reuse in ("confirmed", "safe", "never")
    }
    assert {state.content for state in others.values()} == {recorded.content}
    assert [state == recorded for state in others.values()] == [True, False, False]
    puts = [client.branch(base, reuse=reuse)[0].write_file("g", "2").state for reuse in (None, None, "never")]
    assert puts[0] == puts[1] != puts[2]


def test_a_miss_explains_a_near_match(client):
    base = workspace(client)
    client.sh(base, "cat unique", timeout=30, env={"A": "1"})
    slower = client.lookup_step(base, tool="sh", args={"command": "cat unique"}, timeout=60, env={"A": "1"})
    assert slower.reason.endswith("recorded from this state, but with timeout_seconds 30, not 60")
    assert client.sh(base, "cat unique", timeout=30, env={"A": "1", "B": "2"}).reason.endswith(
        "without the variable 'B'"
    )
    assert "same command" not in client.sh(workspace(client), "cat unique").reason


def test_test_runners_agree_despite_their_durations_and_caches(client):
    # What it prints and stores is what pytest, unittest, cargo, go and jest do.
    runner = r"""#!/bin/sh
n=$(od -An -N2 -tu2 /dev/urandom | tr -d ' ')
printf '%s\n' "==== 1 failed, 2 passed in 0.${n}s ====" "Ran 3 tests in 0.${n}s" "Time:        0.$n s" \
  "test result: ok. 1 passed; 0 failed; finished in 0.${n}s" "--- PASS: TestA (0.${n}s)" "  ✓ adds ($n ms)"
mkdir -p .pytest_cache src/__pycache__ /tmp/jest_0 /root/.cache/go-build/$n
echo $n | tee .pytest_cache/v src/__pycache__/a.pyc /tmp/jest_0/perf $1 >/dev/null
"""
    base = workspace(client, {"runner": runner})
    results = thrice(lambda: client.sh(base, "./runner", reuse="confirmed"))
    assert statuses(results) == [RAN, RAN, HIT]
    assert (results[2].stdout, results[2].state) == (results[0].stdout, results[0].state)
    assert client.read_file(results[2], ".pytest_cache/v").strip() in results[2].stdout
    assert (
        "'report' differed" in thrice(lambda: client.sh(base, "./runner report", reuse="confirmed"))[2].reason
    )


def test_real_pytest_is_confirmed(client, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test_passes():\n    pass\ndef test_fails():\n    assert 1 == 2\n"
    )
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"):
        source = Path(find_spec(name).origin)
        subprocess.run(["cp", "-a", source if name == "py" else source.parent, tmp_path], check=True)
    base = client.import_path(tmp_path)
    results = thrice(lambda: client.sh(base, "python3 -m pytest -q test_it.py", reuse="confirmed"))
    assert b"1 failed, 1 passed in" in results[0].stdout
    assert statuses(results) == [RAN, RAN, HIT]


def test_annotations_reload_and_new_patterns_keep_what_first_recorded(start_daemon):
    daemon = start_daemon(annotations={"tools": {}})
    client, file = daemon.client(), daemon.folder / "tools.json"
    base = workspace(client, ROLL)
    set_up = recipe_of(base, "./roll >a", reuse="first")
    name = client.realize(set_up).name

    def timed():
        return client.sh(base, "echo took $(./roll)", reuse="confirmed")

    def use(*patterns):
        reloads = count(client, "tools reloaded")
        file.write_text(json.dumps({"tools": {"sh": {"volatile": patterns}}}))
        eventually(lambda: count(client, "tools reloaded") > reloads, "the file has been read again")

    assert "have differed" in thrice(timed)[2].reason
    use("took .*")
    next_second()
    assert statuses([timed(), timed()]) == [RAN, HIT]
    assert (client.realize(set_up).status, client.name(set_up)) == (HIT, name)
    file.write_text("{")
    assert "took .*" in client.toolbox().tools["sh"].volatile
    assert "keeps the tools" in daemon.log.read_text()
    use("other")
    assert "have differed" in timed().reason


def test_thin_evidence_is_audited_often_and_the_setting_restores_the_old_default(start_daemon):
    client = start_daemon(config='reuse = "confirmed"', shadow_rate=0.04).client()
    base = workspace(client)
    # At this rate the first hit is sure to be audited.
    assert statuses(thrice(lambda: client.sh(base, "touch f"))) == [RAN, RAN, HIT]
    eventually(lambda: count(client, "shadow") == 1, "the hit has been run again")
