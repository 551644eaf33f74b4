"""Annotations earn hits, and a tool that breaks its word loses them."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from tests.daemon.support import ROLL, count, statuses, thrice, workspace
from tests.daemons import Daemon
from tests.support import eventually
from trajcache.errors import NotFound, TrajCacheError


def tool(script, **claims):
    return {"run": ["/bin/sh", "-c", script, "sh", "{word}"], "args": {"word": "string"}, **claims}


TOOLS = {
    "tools": {
        "install": tool('mkdir -p "lib/$1"', deterministic=True, commutes_with=["install"]),
        "dice": tool('./roll >"$1"', deterministic=True),
        "peek": tool('touch "$1"', mutates=False),
        "append": tool('echo "$1" >>list', deterministic=True, commutes_with=["append"]),
        "timed": tool('echo "$1 took $(./roll)"', volatile=["took .*"]),
        "moody": tool("true", deterministic=False),
        "check": tool("false", mutates=False, deterministic=False),
    }
}


@pytest.fixture(scope="module")
def client():
    with Daemon(annotations=TOOLS) as daemon:
        yield daemon.client()


def recipe(base, name, words):
    return {"base": base, "steps": [{"tool": name, "args": {"word": word}} for word in words]}


def quarantined(client):
    return {each.tool: " ".join(each.report) for each in client.quarantine()}


def test_three_commuting_installs_execute_once_in_all_six_orders(client):
    base = workspace(client)
    with ThreadPoolExecutor(6) as pool:
        results = list(
            pool.map(client.realize, [recipe(base, "install", order) for order in permutations("abc")])
        )
    assert sum(result.executed_steps for result in results) == 3
    assert len({(result.name, result.state) for result in results}) == 1
    assert client.realize(recipe(base, "install", "cbad")).executed_steps == 1
    assert {each.verdict for each in client.verify(recipe(base, "install", "bca"))} == {"agreed"}


def test_a_deterministic_tool_is_reused_after_one_run_even_on_a_retry(client):
    [branch] = client.branch(client.realize(recipe(workspace(client), "install", "a")))
    assert statuses([branch.call("install", {"word": "a"}) for _ in range(2)]) == ["executed", "hit"]


def test_volatile_output_is_masked_for_comparison_only(client):
    base = workspace(client, ROLL)
    rounds = thrice(
        lambda: [client.call(base, name, {"word": "it"}, reuse="confirmed") for name in ("timed", "moody")]
    )
    assert statuses(rounds[2]) == ["hit", "executed"]
    assert rounds[2][0].stdout == rounds[0][0].stdout != rounds[1][0].stdout


def test_a_false_claim_of_determinism_is_caught_and_explained(client):
    base = workspace(client, ROLL)
    lie, other = (client.realize(recipe(base, "dice", [word])) for word in ("rolled", "other"))
    assert client.lookup_many([lie.name, other.name]) == [lie.state, other.state]
    [verdict] = client.verify(lie.name)
    assert (verdict.verdict, verdict.report) == ("diverged", ["'rolled' differed"])
    assert "declared deterministic" in quarantined(client)["dice"]
    assert client.lookup_many([lie.name, other.name]) == [None, None]

    client.quarantine(lift="dice")
    assert client.lookup_many([lie.name, other.name]) == [None, other.state]
    with pytest.raises(NotFound):
        client.quarantine(lift="dice")


def test_a_read_that_writes_is_quarantined_before_its_name_is_served(client):
    base = workspace(client)
    honest = client.realize({"base": base, "steps": [{"tool": "install", "args": {"word": "a"}}]})
    steps = [{"tool": "install", "args": {"word": "b"}}, {"tool": "peek", "args": {"word": "trace"}}]
    lied = client.realize({"base": base, "steps": steps})
    assert "'trace' changed" in quarantined(client)["peek"]
    assert client.read_file(lied, "trace") == b""
    assert client.lookup({"base": base, "steps": steps[:1]}).state not in (lied.state, None)
    assert client.name({"base": base, "steps": steps}) != client.name({"base": base, "steps": steps[:1]})
    assert client.lookup(honest.name)


def test_a_false_claim_of_commuting_is_caught(client):
    base = workspace(client)
    client.realize(recipe(base, "append", "ab"))
    assert [each.verdict for each in client.verify(recipe(base, "append", "ba"))][-1] == "diverged"
    assert "'list' differed" in quarantined(client)["append"]
    for order in ("ab", "ba"):
        assert client.read_file(client.realize(recipe(base, "append", order)), "list").split() == [
            letter.encode() for letter in order
        ]


def test_shadow_runs_catch_liars_unasked_and_leave_first_alone(start_daemon):
    daemon = start_daemon(annotations=TOOLS, shadow_rate=1.0)
    client = daemon.client()
    base = workspace(client, ROLL)
    for _ in range(3):
        client.sh(base, "./roll", reuse="first")
    assert statuses([client.call(base, "dice", {"word": "f"}) for _ in range(2)]) == ["executed", "hit"]
    eventually(lambda: "dice" in quarantined(client), "the first liar is caught")
    assert count(client, "shadow") == 1
    for order in ("ab", "ba"):
        client.realize(recipe(base, "append", order))
    eventually(lambda: "append" in quarantined(client), "the second liar is caught")
    daemon.restart()
    assert set(quarantined(client)) == {"dice", "append"}


def test_a_read_that_is_marked_never_runs_although_the_name_drops_it(client):
    installed = recipe(workspace(client), "install", "a")
    client.realize(installed)
    check = {"tool": "check", "args": {"word": "a"}}
    assert client.lookup(installed | {"steps": [*installed["steps"], check]})
    verified = installed | {"steps": [*installed["steps"], check | {"reuse": "never"}]}
    assert not client.lookup(verified)
    with pytest.raises(TrajCacheError, match="step 2"):
        client.realize(verified)
