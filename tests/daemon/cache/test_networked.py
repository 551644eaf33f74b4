"""Reuse of steps that ask for the network. The daemon's whole outside world is a namespace that the test makes."""

import pytest

from tests.daemon.sandbox.test_network import SERVER, outside  # noqa: F401
from tests.daemon.support import Gate, statuses, thrice, workspace
from tests.daemons import Daemon
from tests.support import eventually
from trajcache.errors import Refused

RAN, HIT = "executed", "hit"
FETCH = f"bash -c 'cat </dev/tcp/{SERVER}/80'"
TOOLS = {"tools": {"pinned": {"run": ["/bin/sh", "-c", FETCH], "deterministic": True}}}


@pytest.fixture
def client(outside):  # noqa: F811
    daemon = outside(Daemon(annotations=TOOLS).__enter__)
    yield daemon.client()
    daemon.close()


def test_only_a_step_that_sent_a_packet_needs_first_or_a_deterministic_tool(client):
    base = workspace(client)
    unused, used = zip(
        *thrice(
            lambda: [
                client.sh(base, command, network=True, reuse="confirmed")
                for command in ("env echo hello", FETCH)
            ]
        ),
        strict=True,
    )
    assert {result.stdout.strip() for result in unused + used} == {b"hello"}
    assert statuses(unused) == [RAN, RAN, HIT]
    assert statuses(used) == [RAN, RAN, RAN]
    assert "uses the network" in used[-1].reason

    accepted = client.sh(base, FETCH, network=True, reuse="first")
    assert (accepted.status, accepted.stdout) == (HIT, b"hello")
    assert not client.sh(base, FETCH, reuse="first").ok
    assert statuses(client.call(base, "pinned", network=True) for _ in range(2)) == [RAN, HIT]

    failures = [client.sh(base, f"{FETCH}; false", network=True, reuse="first") for _ in range(2)]
    assert statuses(failures) == [RAN, RAN]
    assert "used the network and failed" in failures[-1].reason
    assert statuses(client.sh(base, "false", network=True, reuse="first") for _ in range(2)) == [RAN, HIT]

    recipe = {"base": base, "steps": [{"tool": "sh", "args": {"command": f"{FETCH} >got"}, "network": True}]}
    assert statuses(client.realize(recipe | {"reuse": "first"}) for _ in range(2)) == [RAN, HIT]
    assert statuses(thrice(lambda: client.realize(recipe))) == [RAN, RAN, RAN]
    assert not client.lookup(recipe)


def test_a_fork_that_would_repeat_a_networked_step_is_refused_or_marked(client):
    gate = Gate()
    [branch] = client.branch(workspace(client))
    branch.sh(f"{FETCH} >before", network=True)
    assert branch.sh(f"{gate.sleep} &", network=True).live
    client.release(*branch.fork(accept_inexact=True))

    branch.sh(f"{FETCH} >during", network=True)
    with pytest.raises(Refused, match="accept_inexact"):
        branch.fork()
    assert len(gate.waiting()) == 1
    [fork] = client.branch(branch, accept_inexact=True)
    assert "used the network" in client.describe(fork).branch.inexact
    assert fork.sh("pgrep -c sleep; cat during").stdout == b"1\nhello"


def test_the_network_lasts_between_steps_until_a_command_does_not_ask_for_it(client):
    gate = Gate()
    [branch] = client.branch(workspace(client))
    fetching = f"for n in 1 2; do {gate.command}; {FETCH} >draft 2>/dev/null; mv draft got$n; done"
    branch.sh(f"({fetching}; {Gate().sleep}) &", network=True)

    def fetched(name):
        gate.open()
        eventually(lambda: name in [each.path for each in client.ls(branch)], "the job has tried")
        return client.read_file(branch, name)

    client.write_file(branch, "put", "x")
    assert branch.call("read_file", {"path": "put"}).ok and branch.head()
    assert fetched(b"got1") == b"hello"
    branch.sh("true")
    assert fetched(b"got2") == b""
