"""Steps on mounts that stay in use after their filesystem has failed."""

import os

import pytest

from tests.daemon.support import Gate, workspace
from trajcache.errors import Damaged


@pytest.fixture
def base(daemon, client):
    """A state whose file `bad` is damaged on disk."""
    data = os.urandom(20_000)
    state = workspace(client, {"bad": data})
    daemon.stop()
    path = daemon.store / "data.mdb"
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(32), path.read_bytes().index(data[9000:9032]))
    daemon.start()
    return state


def test_a_failed_step_is_never_recorded_and_its_mount_goes_on(daemon, base):
    client = daemon.client()
    with client.mount(base) as mount:
        with pytest.raises(OSError):
            (mount.path / "bad").read_bytes()
        for _ in range(2):
            with pytest.raises(Damaged, match="a commit without a step"):
                client.commit_step(mount.path, ["read"], runtime="by hand", exit_code=1)
        client.commit(mount.path)
        client.commit_step(mount.path, ["other"], runtime="by hand", exit_code=0)
    assert not client.lookup_step(base, ["read"], runtime="by hand", reuse="first")

    [branch] = client.branch(base)
    branch.sh(f"{Gate().sleep} &")
    with pytest.raises(Damaged, match="filesystem failed"):
        branch.sh("cat bad")
    assert branch.sh("pgrep -c sleep").stdout == b"1\n"
