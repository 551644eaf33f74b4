"""Steps that someone else runs on a mount, and then commits."""

import pytest

from tests.daemon.support import workspace
from trajcache.errors import InvalidInput, Refused

RUNTIME = "by hand"


@pytest.fixture
def client(each_driver):
    return each_driver.client()


def commit(client, mount, word, **facts):
    return client.commit_step(mount.path, [word], runtime=RUNTIME, exit_code=0, **facts)


def recorded(client, state, word):
    return client.lookup_step(state, [word], runtime=RUNTIME, reuse="first")


def test_a_step_that_ran_beside_processes_is_not_recorded(client):
    with client.mount(workspace(client)) as mount:
        state = commit(client, mount, "serve", processes_left=True).state
        assert "still running" in commit(client, mount, "stop").reason
        commit(client, mount, "look")
    assert not recorded(client, state, "stop")
    assert recorded(client, state, "look")


def test_an_unknown_ending_is_refused_with_the_choices(client):
    with client.mount(workspace(client)) as mount, pytest.raises(InvalidInput) as refusal:
        commit(client, mount, "build", ending="timed out")
    assert str(refusal.value).startswith("ending: 'timed out' is not one of exited, timeout, ")


def test_a_refused_unmount_does_not_hide_that_entropy_was_read(client):
    base = client.declare_entropy(workspace(client), {"id": "uuid"})
    with client.mount(base) as mount:
        (mount.path / "copy").write_bytes((mount.path / "id").read_bytes())
        with pytest.raises(Refused, match="uncommitted"):
            client.unmount(mount.path)
        assert "read an entropy region" in commit(client, mount, "copy").reason
        commit(client, mount, "look")
        assert recorded(client, client.commit(mount.path).state, "look")
    assert not recorded(client, base, "copy")


def test_a_branch_goes_on_after_a_step_that_left_processes_outside(client):
    [branch] = client.branch(workspace(client))
    with client.mount(branch) as mount:
        commit(client, mount, "serve", processes_left=True)
        commit(client, mount, "stop")
    assert branch.sh("true").ok and len(client.log(branch)) == 3
