"""Steps on mounts that stay in use after their filesystem has failed."""

import os

import pytest

from tests.daemon.support import Gate, workspace
from trajcache.errors import Damaged, TrajCacheError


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


def test_a_read_is_not_blamed_for_what_a_failed_commit_left(shared_daemon):
    client = shared_daemon.client()
    read = {"tool": "read_file", "args": {"path": "unique"}, "runtime": "by hand"}
    for failing in ({"tag": "no tag"}, {"runtime": "long" * 100}):
        with client.mount(base := workspace(client)) as mount:
            (mount.path / "note").write_text("from the first step")
            with pytest.raises(TrajCacheError):
                client.commit_step(mount.path, ["write"], **{"runtime": "by hand"} | failing, exit_code=0)
            assert "could not be committed" in client.commit_step(mount.path, **read, exit_code=0).reason
        assert "read_file" not in [each.tool for each in client.quarantine()]
        assert not client.lookup_step(base, **read, reuse="first")


def test_fsck_finds_an_empty_private_file_and_the_branch_goes_on(daemon, client):
    [branch] = client.branch(client.declare_entropy(workspace(client), {"id": "uuid"}))
    branch.sh("echo mine >id; echo kept >file")
    (daemon.store / "private" / branch.id).write_bytes(b"")
    for use in (lambda: branch.sh("true"), lambda: client.mount(branch)):
        with pytest.raises(Damaged, match="fsck --repair"):
            use()
    [problem] = client.space.fsck().problems
    assert branch.id in problem.cause and not problem.repaired
    client.space.fsck(repair=True)
    assert client.space.fsck().is_clean
    assert branch.sh("cat file; wc -c <id").stdout == b"kept\n37\n"
