"""What a mount reports, as it reaches the rules for reuse."""

import os

import pytest

from tests.daemon.operations.test_external import commit, recorded
from tests.daemon.support import statuses, workspace
from trajcache.errors import LimitExceeded


@pytest.mark.parametrize(
    "script",
    [
        "/bin/echo > /dev/full; true",
        "printf 'write f: no space le'; sleep 0.1; echo ft on device",
    ],
)
def test_a_step_that_complains_of_a_full_disk_is_not_reused(shared_daemon, script):
    client = shared_daemon.client()
    base = workspace(client)
    results = [client.sh(base, script, reuse="first") for _ in range(2)]
    assert statuses(results) == ["executed"] * 2 and "disk full" in results[0].reason


def test_a_recipe_may_write_any_amount_into_a_region(each_driver):
    client = each_driver.client()
    base = client.declare_entropy(workspace(client), {".cache": "remove"})
    command = "mkdir .cache; echo kept > a; ln a .cache/a; truncate -s 1G .cache/large"
    recipe = {"base": base, "steps": [{"tool": "sh", "args": {"command": command}, "reuse": "first"}]}
    first, second = client.realize(recipe), client.realize(recipe)
    assert statuses([first, second]) == ["executed", "hit"]
    assert [change.path.rpartition(b"/")[2] for change in client.diff(base, second.state)] == [b"a"]


def test_a_step_is_not_credited_with_the_changes_of_one_that_could_not_be_committed(each_driver):
    client = each_driver.client()
    base = client.declare_entropy(workspace(client), {"cache": "remove"})
    with client.mount(base) as mount:
        (mount.path / "cache").touch()
        os.truncate(mount.path / "cache", 1 << 30)
        (mount.path / "built").touch()
        with pytest.raises(LimitExceeded):
            commit(client, mount, "build")
        (mount.path / "cache").unlink()
        cleaned = commit(client, mount, "clean")
        commit(client, mount, "look")
    assert "could not be committed" in cleaned.reason and not recorded(client, base, "clean")
    assert recorded(client, cleaned.state, "look")
