"""Branches whose steps leave processes running."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.support import ROLL, Gate, workspace
from tests.support import eventually, require_programs
from trajcache.errors import LimitExceeded, Refused

SERVE = (
    "python3 -B -m http.server 8000 >/dev/null 2>&1 & "
    "until (exec 3<>/dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.02; done"
)


def fetch(branch, name):
    return branch.exec(["curl", "-sf", f"http://127.0.0.1:8000/{name}"])


@pytest.fixture
def client(each_driver):
    require_programs("curl", "tmux", "pkill")
    return each_driver.client()


def test_a_server_answers_later_steps_and_each_fork_has_its_own(client):
    [branch] = client.branch(workspace(client), reuse="first")
    assert branch.sh(SERVE).live
    client.write_file(branch, "page", "one")
    forks = branch.fork(2, accept_inexact=True)
    for fork, text in zip(forks, ("two", "three"), strict=True):
        assert fetch(fork, "page").stdout == b"one"
        fork.sh(f"printf {text} >page")
    results = [fetch(each, "page") for each in (branch, *forks)]
    assert [result.stdout for result in results] == [b"one", b"two", b"three"]
    assert all("still running" in result.reason for result in results)
    assert fetch(client.branch(f"{branch.id}@2", accept_inexact=True)[0], "page").stdout == b"one"
    assert not fetch(client.branch(f"{branch.id}@0")[0], "page").ok
    client.release(branch, *forks)


def test_tmux_keeps_its_shell_between_steps(client):
    [branch] = client.branch(workspace(client))
    assert branch.exec(["tmux", "new-session", "-d", "-s", "s", "sh"]).live
    branch.exec(["tmux", "send-keys", "-t", "s", "X=kept", "Enter"])
    branch.exec(["tmux", "send-keys", "-t", "s", "echo $X >f; mv f answer", "Enter"])
    eventually(lambda: b"answer" in [each.path for each in client.ls(branch)], "the shell has written")
    assert client.read_file(branch, "answer") == b"kept\n"
    client.release(branch)


def test_steps_are_reused_again_once_the_processes_are_gone(client):
    gate, base = Gate(), workspace(client)
    [branch] = client.branch(base, reuse="first")
    assert branch.sh(f"({gate.command}; echo last >words) &").live
    gate.open()
    result = eventually(lambda: not (each := branch.sh("cat words")).live and each, "the process has gone")
    assert result.stdout == b"last\n"
    assert client.sh(branch.head(), "wc -c words", reuse="first").status == "executed"
    assert branch.sh("wc -c words").status == "hit"


def test_a_fork_whose_replay_differs_is_refused_or_marked(client):
    gate = Gate()
    [branch] = client.branch(workspace(client, ROLL))
    branch.sh(f"./roll >seed; {gate.sleep} &")
    with pytest.raises(Refused, match=r"accept_inexact .* files_only"):
        branch.fork(2)
    assert len(gate.waiting()) == 1
    [fork] = client.branch(branch, accept_inexact=True)
    assert "'seed' differed" in client.describe(fork).branch.inexact
    assert fork.sh("pgrep -c sleep").stdout == b"1\n"
    client.release(branch, fork)
    assert not gate.waiting()


def test_a_recipe_runs_beside_its_processes_and_is_not_reused(client):
    steps = [
        {"tool": "sh", "args": {"command": each}} for each in (SERVE, "curl -sfo got 127.0.0.1:8000/unique")
    ]
    recipe = {"base": workspace(client), "reuse": "first", "steps": steps}
    realized = client.realize(recipe)
    assert client.read_file(realized, "got") == client.read_file(realized, "unique")
    assert "only their files are kept" in realized.reason
    assert not client.lookup(recipe)


def test_processes_end_with_a_lifetime_and_the_branch_goes_on_after_a_crash(daemon):
    client, lasting, brief = daemon.client(), Gate(), Gate()
    base = workspace(client)
    [branch] = client.branch(base)
    branch.sh(f"{lasting.sleep} &")
    [mayfly] = client.branch(base, lifetime=3)
    try:
        mayfly.sh(f"{brief.sleep} &")
    except Refused as error:
        assert "released" in str(error)
    eventually(lambda: not brief.waiting(), "the lifetime has ended the process")
    daemon.restart(signal.SIGKILL)
    eventually(lambda: not lasting.waiting(), "the crash has ended the process")
    assert not any(each.live for each in client.branches())
    first, second = branch.sh("pgrep -c sleep"), branch.sh("true")
    assert (first.stdout, first.live) == (b"0\n", False)
    assert "lost its processes (the daemon was restarted)" in first.reason
    assert [entry.result.lost_processes for entry in branch.log()] == [False, True, False]
    assert first.lost_processes and not second.lost_processes


def test_a_secret_stays_masked_while_a_process_holds_it(client):
    [branch] = client.branch(workspace(client))
    branch.sh(f"{Gate().sleep} &", secrets={"TOKEN": "hunter-2-token"})
    shown = branch.sh("tr '\\0' '\\n' </proc/$(pgrep sleep)/environ | grep TOKEN")
    assert shown.stdout == b"TOKEN=[secret]\n"
    client.release(branch)


def test_a_replay_does_not_wait_for_a_command_that_was_interrupted(client):
    server, stuck = Gate(), Gate()
    [branch] = client.branch(workspace(client))
    branch.sh(f"{server.sleep} &")
    with ThreadPoolExecutor(2) as pool:
        step = pool.submit(branch.sh, stuck.sleep)
        stuck.reached()
        assert client.interrupt(branch)
        assert step.result().live
    [fork] = client.branch(branch, accept_inexact=True)
    assert "step 2 was interrupted" in client.describe(fork).branch.inexact
    assert fork.sh("pgrep -c sleep").stdout == b"1\n"
    client.release(branch, fork)


def test_a_restart_keeps_the_private_writes(daemon):
    client = daemon.client()
    [branch] = client.branch(client.declare_entropy(workspace(client), {"id": "uuid"}))
    branch.sh("echo before >id")
    branch.sh(f"echo during >>id; {Gate().sleep} &")
    daemon.restart()
    assert branch.sh("cat id").stdout == b"before\nduring\n"


def test_the_limit_on_live_branches_stops_only_what_could_make_another(start_daemon):
    client = start_daemon(config="[limits]\nlive_branches = 1").client()
    base = workspace(client)
    live, other = client.branch(base, 2)
    live.sh(f"{Gate().sleep} &")
    with pytest.raises(LimitExceeded, match="live_branches"):
        other.sh(f"{Gate().sleep} &")
    client.write_file(other, "note", "kept")
    assert client.sh(other.head(), "cat note").stdout == b"kept"


def test_a_replay_that_differs_by_the_time_of_a_put_is_refused(client):
    gate = Gate()
    [branch] = client.branch(workspace(client, ROLL))
    branch.sh(f"({gate.command}; ./roll >seed; {Gate().sleep}) &")
    gate.open()
    eventually(lambda: b"seed" in [each.path for each in client.ls(branch)], "the process has written")
    client.write_file(branch, "page", "one")
    [fork] = branch.fork(accept_inexact=True)
    assert re.search("step 2 differed .*'seed' differed", client.describe(fork).branch.inexact)
    client.release(branch, fork)


def test_a_recipe_does_not_take_a_live_branchs_files_for_the_whole(client):
    [branch] = client.branch(workspace(client))
    branch.sh(f"{Gate().sleep} &")
    with pytest.raises(Refused, match="running processes"):
        client.realize({"base": branch.id, "steps": [{"tool": "sh", "args": {"command": "pgrep sleep"}}]})
    client.release(branch)


def test_a_replay_cannot_repeat_a_put_into_an_entropy_region(client):
    [branch] = client.branch(client.declare_entropy(workspace(client), {"id": "uuid"}))
    branch.sh(f"{Gate().sleep} &")
    client.write_file(branch, "id", "mine")
    [fork] = branch.fork(accept_inexact=True)
    assert re.search("step 2 differed .*entropy region", client.describe(fork).branch.inexact)
    client.release(branch, fork)


def test_steps_that_queued_together_cannot_pass_the_limit_on_live_branches(start_daemon):
    client = start_daemon(config="[limits]\nlive_branches = 2\nrunning_steps = 1").client()
    command = f"sleep 0.1; {Gate().sleep} &"
    with ThreadPoolExecutor(6) as pool:
        steps = [pool.submit(each.sh, command, reuse="never") for each in client.branch(workspace(client), 6)]
    assert sum(isinstance(step.exception(), LimitExceeded) for step in steps) == 4
    assert client.admin.stats().live_branches == 2
