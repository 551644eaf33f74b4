"""When a real daemon reuses a step, and when it must not."""

import pytest

from tests.daemon.support import ROLL, statuses, thrice, workspace
from tests.daemons import next_second
from tests.support import eventually
from trajcache.client.results import StepFailed
from trajcache.errors import InvalidInput

RAN, HIT = "executed", "hit"


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client()


def test_under_confirmed_the_third_run_is_the_first_hit(client):
    base = workspace(client)
    results = thrice(lambda: client.sh(base, "echo out; echo err >&2; echo 1 >f; exit 3", reuse="confirmed"))
    assert statuses(results) == [RAN, RAN, HIT]
    assert len({(each.state, each.stdout, each.stderr, each.exit_code) for each in results}) == 1
    assert results[2].execution_id == results[0].execution_id
    assert "needs a second" in results[0].reason


def test_rollouts_that_reach_one_state_by_different_routes_share_results(client):
    one, other = client.branch(workspace(client), 2, reuse="first")
    one.sh("printf a >f")
    other.sh("ls")
    other.sh("echo -n a >f")
    assert statuses([one.sh("cat f"), other.sh("cat f")]) == [RAN, HIT]


@pytest.mark.parametrize(
    "difference",
    [{"cwd": "/tmp"}, {"env": {"A": "1"}}, {"stdin": "x"}, {"timeout": 50}, {"merge_stderr": True}],
)
def test_all_that_shapes_a_run_is_in_its_key(client, difference):
    base = workspace(client)
    results = [client.sh(base, "true", reuse="first", **options) for options in ({}, difference, difference)]
    assert statuses(results) == [RAN, RAN, HIT]


def test_the_nearest_policy_wins(client):
    base = workspace(client)
    client.sh(base, "true", reuse="first")
    eager, wary = client.branch(base, 2, reuse="first"), client.branch(base, 2, reuse="never")
    results = [eager[0].sh("true"), wary[0].sh("true"), wary[1].sh("true", reuse="first")]
    assert statuses([*results, eager[1].sh("true", reuse="never")]) == [HIT, RAN, HIT, RAN]


def test_clock_and_random_readers_are_never_confirmed(client):
    base = workspace(client, ROLL)
    commands = ["date +%Y", "uuidgen", "python3 -c 'import os; print(os.urandom(9))'", "./roll"]
    rounds = thrice(lambda: [client.sh(base, command, reuse="confirmed") for command in commands])
    assert {result.status for results in rounds for result in results} == {RAN}
    assert "`date`" in rounds[2][0].reason
    assert "stdout line 1 was" in rounds[2][3].reason


def test_a_diverged_step_is_served_only_under_first_and_from_one_execution(client):
    base = workspace(client, ROLL)
    first, second = (client.sh(base, "./roll | tee rolled") for _ in range(2))
    assert "'rolled' differed" in second.reason
    served = client.sh(base, "./roll | tee rolled", reuse="first")
    assert (served.status, served.state, served.stdout) == (HIT, first.state, first.stdout)
    assert client.read_file(served, "rolled") == served.stdout


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ("touch f; sleep 30", {"timeout": 0.2}, "ran out of time"),
        ("touch f; kill -9 $$", {}, "signal"),
        ("touch f; exit 130", {}, "signal"),
        ("touch f; yes", {"output_bytes": 1000}, "limit of output"),
        ("touch f; head -c 900000 /dev/zero | tr '\\0' x >g", {"written_bytes": 9000}, "bytes written"),
        ("touch f; sleep 30 &", {}, "left processes"),
        ("touch f; cat id >/dev/null", {}, "entropy"),
    ],
)
def test_some_runs_are_never_recorded_but_their_state_is_kept(client, command, options, words):
    base = client.declare_entropy(workspace(client), {"id": "uuid"})
    results = [client.sh(base, command, reuse="first", **options) for _ in range(2)]
    assert statuses(results) == [RAN, RAN]
    assert words in results[1].reason
    assert client.read_file(results[1], "f") == b""


def test_a_repeat_from_the_same_state_is_a_retry_also_in_a_fork(client):
    base = workspace(client)
    branch, sibling = client.branch(base, 2, reuse="first")
    assert statuses([branch.sh("id"), branch.sh("id"), sibling.sh("id")]) == [RAN, RAN, HIT]
    assert "retry" in branch.fork()[0].sh("id").reason
    assert client.branch(f"{branch.id}@0")[0].sh("id").status == HIT


@pytest.mark.parametrize("reuse", ["safe", "first"])
def test_repeating_a_hit_is_a_retry_unless_it_is_plain(client, reuse):
    first, second = client.branch(workspace(client), 2, reuse=reuse)
    assert statuses([first.sh("echo 1"), first.sh("id", reuse="first")]) == [RAN, RAN]
    assert statuses([second.sh("echo 1"), second.sh("echo 1"), second.fork()[0].sh("echo 1")]) == [HIT] * 3
    assert statuses([second.sh("id", reuse="first") for _ in range(2)]) == [HIT, RAN]


def test_a_branch_keeps_one_seed_and_its_entropy_writes_to_itself(client, shared_daemon):
    base = client.declare_entropy(workspace(client), {"id": "uuid"})
    branch, sibling = client.branch(base, 2, reuse="first")
    assert branch.sh("cat id").stdout == branch.sh("cat ./id").stdout != sibling.sh("cat id").stdout
    write = "echo private-$((6 * 7)) >id"
    assert branch.sh(write).state == base
    assert branch.sh("grep -c 'private-4[2]' id").stdout == b"1\n"
    assert branch.fork()[0].sh("grep -c 'private-4[2]' id").stdout == b"0\n"
    assert sibling.sh("pwd").status == RAN
    assert "entropy region" in branch.sh("pwd").reason
    assert sibling.sh(write).status == RAN
    assert not any(b"private-42" in path.read_bytes() for path in shared_daemon.store.glob("journal.*"))

    recipe = {"base": base, "reuse": "first", "steps": [{"tool": "sh", "args": {"command": write}}]}
    assert client.realize(recipe).status == HIT


def test_secrets_are_in_the_key_and_masked_in_output(client):
    base = workspace(client)
    command = 'echo "<$KEY>" ${#KEY}'
    results = [client.sh(base, command, reuse="first", secrets={"KEY": key}) for key in ("k1x", "k2x", "k1x")]
    assert statuses(results) == [RAN, RAN, HIT]
    assert {result.stdout for result in results} == {b"<[secret]> 3\n"}


def test_long_binary_output_is_the_same_live_stored_and_reused(client):
    base, live = workspace(client), []
    command = "python3 -c 'import sys; sys.stdout.buffer.write(bytes(range(256)) * 20000 + bytes(70000))'"
    ran = client.sh(base, command, reuse="first", on_output=lambda _, data: live.append(data))
    hit = client.sh(base, command, reuse="first")
    assert hit.status == HIT
    assert b"".join(live) == ran.stdout == hit.stdout == bytes(range(256)) * 20000 + bytes(70000)


def steps(*commands):
    return [{"tool": "sh", "args": {"command": command}} for command in commands]


def test_a_recipe_is_a_hit_once_all_its_steps_are(client):
    recipe = {"base": workspace(client), "steps": steps("echo 1 >a", "cp a b")}
    name = client.name(recipe)
    assert not client.lookup(name)
    first = client.realize(recipe)
    assert "needs a second" in client.lookup(recipe).reason
    assert client.lookup({**recipe, "reuse": "first"}).state == first.state
    next_second()
    assert statuses([client.realize(recipe), client.realize(recipe)]) == [RAN, HIT]
    assert client.lookup_many([name, "p-" + "0" * 64, recipe]) == [first.state, None, first.state]
    assert client.describe(name[:20]).state == first.state


def test_a_failing_recipe_keeps_the_steps_before(client):
    recipe = {
        "base": workspace(client),
        "reuse": "first",
        "steps": steps("touch a", "echo no >&2; exit 4", "ls"),
    }
    for _ in range(2):
        with pytest.raises(StepFailed) as failure:
            client.realize(recipe)
        assert (failure.value.step, failure.value.exit_code, failure.value.stderr) == (2, 4, b"no\n")
    assert not client.lookup(recipe)
    assert client.lookup({**recipe, "steps": steps("touch a")}).state == failure.value.state
    assert client.realize({**recipe, "steps": steps("touch a", "touch b")}).executed_steps == 1


def test_a_step_that_is_never_reused_runs_inside_a_cached_recipe(client):
    recipe = {"base": workspace(client), "reuse": "first", "steps": steps("touch a", "ls", "touch b")}
    client.realize(recipe)
    recipe["steps"][1]["reuse"] = "never"
    assert client.realize(recipe).executed_steps == 1


def test_a_name_is_withdrawn_when_one_of_its_steps_diverges(client):
    def realized_twice():
        base = workspace(client, {"coin": "#!/bin/sh\necho $(($(od -An -N1 -tu1 /dev/urandom) % 2))\n"})
        for _ in range(2):
            next_second()
            realized = client.realize({"base": base, "steps": steps("./coin", "touch done")})
        return client.lookup_many([realized.name]) == [realized.state] and (base, realized)

    base, realized = eventually(realized_twice, "two throws have agreed")
    throws = set()
    while len(throws) < 2:
        throws.add(client.sh(base, "./coin", reuse="never").stdout)
    assert client.lookup_many([realized.name]) == [None]
    assert "have differed" in client.lookup(realized.name).reason


def test_steps_of_another_runtime_are_recorded_under_the_same_rules(start_daemon):
    client = start_daemon(config='reuse = "confirmed"').client()
    base = workspace(client)

    def run(exit_code=0, argv=("build",)):
        with client.mount(base) as mount:
            (mount.path / "out").write_text("built")
            return client.commit_step(mount.path, argv, runtime="mine-1", exit_code=exit_code, stdout=b"ok")

    first = run()
    assert not client.lookup_step(base, ["build"], runtime="mine-1")
    next_second()
    assert run().state == first.state
    found = client.lookup_step(base, ["build"], runtime="mine-1")
    assert (found.state, found.result.stdout) == (first.state, b"ok")
    assert not client.lookup_step(base, ["build"], runtime="mine-2")
    assert not client.lookup_step(base, ["build"], reuse="first")
    assert "signal" in run(137, ["killed"]).reason
    assert not client.lookup_step(base, ["killed"], runtime="mine-1", reuse="first")


def test_an_unknown_tool_is_refused_before_anything_runs(client):
    base = workspace(client)
    with pytest.raises(InvalidInput, match="unknown tool"):
        client.realize(
            {"base": base, "reuse": "first", "steps": [*steps("touch a"), {"tool": "shh", "args": {}}]}
        )
    assert not client.lookup({"base": base, "reuse": "first", "steps": steps("touch a")})
