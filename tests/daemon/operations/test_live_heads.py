"""Whatever uses a live branch's head sees all that its processes have written."""

import io
import json
import sqlite3
import tarfile
from contextlib import closing

import pytest

from tests.daemon.support import Gate, workspace
from tests.support import eventually
from trajcache.errors import InvalidInput

CHECK = {"verifier": "check", "version": "1", "checked_property": "it works"}
# Moves money between two accounts for ever, and counts in two files, the first always at most one ahead.
BUSY = """
import itertools, os, sqlite3
db = sqlite3.connect("bank", isolation_level=None)
db.executescript("pragma synchronous=off; create table a(n, pad); insert into a values (0, ''), (0, '')")
files = [os.open(name, os.O_WRONLY | os.O_CREAT) for name in ("a-count", "z-count")]
for number in itertools.count():
    db.executescript(
        "begin; update a set n = n + 1, pad = randomblob(90000) where rowid = 1;"
        "update a set n = n - 1, pad = randomblob(90000) where rowid = 2; commit"
    )
    for file in files:
        os.pwrite(file, b"%20d" % number, 0)
"""


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client()


def with_late_write(client, *, goes_on):
    """A branch whose background job has written `late` since its last step."""
    first, last = Gate(), Gate()
    [branch] = client.branch(workspace(client))
    assert branch.sh(f"({first.command}; echo written >late; {last.sleep}) &").live
    first.open()
    last.reached() if goes_on else last.open()
    return branch


def exported(client, branch):
    client.export(branch, archive := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        return tar.extractfile(next(each for each in tar if each.name.endswith("late"))).read()


def released(client, branch):
    client.release(branch)
    return client.read_file(branch.log()[-1].result.state, "late")


USES = {
    "head": lambda client, branch: client.read_file(branch.head(), "late"),
    "last": lambda client, branch: client.read_file(client.describe(f"{branch.id}@last").state, "late"),
    "tag": lambda client, branch: client.read_file(client.tag(f"of-{branch.id}", branch), "late"),
    "fork": lambda _, branch: branch.fork(files_only=True)[0].sh("cat late").stdout,
    "verifier": lambda client, branch: (
        client.records.run_verifier(branch, ["cat", "late"], **CHECK).body.run.stdout
    ),
    "export": exported,
    "release": released,
}


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_write_after_the_last_step_is_seen(client, use, goes_on):
    branch = with_late_write(client, goes_on=goes_on)
    assert USES[use](client, branch) == b"written\n"
    client.release(branch)


def test_a_shutdown_keeps_what_processes_wrote(daemon):
    client = daemon.client()
    branch = with_late_write(client, goes_on=True)
    daemon.restart()
    assert branch.sh("cat late").stdout == b"written\n"


def test_looking_at_a_head_that_has_not_changed_makes_no_step(client):
    [branch] = client.branch(workspace(client))
    state = branch.sh(f"{Gate().sleep} &").state
    assert (branch.head(), len(branch.log()), client.describe(branch).branch.live) == (state, 1, True)
    client.release(branch)


def test_a_busy_database_fails_no_step_and_is_taken_at_one_moment(each_driver, tmp_path):
    client = each_driver.client()
    [branch] = client.branch(workspace(client, {"busy.py": BUSY}))
    branch.sh("python3 busy.py & until [ -s z-count ]; do sleep 0.02; done")
    states = {branch.sh("true").state for _ in range(12)}
    client.release(branch)
    assert len(states) > 1
    for state in states:
        client.get(state, "/workspace", folder := tmp_path / state)
        assert int((folder / "a-count").read_text()) - int((folder / "z-count").read_text()) in (0, 1)
        with closing(sqlite3.connect(folder / "bank")) as db:
            assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
            assert db.execute("select sum(n) from a").fetchall() == [(0,)]


def test_a_fork_of_the_files_alone_keeps_the_history(shared_daemon, client):
    gate = Gate()
    [branch] = client.branch(workspace(client))
    branch.sh(f"echo one >file; {gate.sleep} &")
    branch.sh("echo two >file")
    printed = shared_daemon.trajctl("--json", "branch", f"{branch.id}@1", "--files-only").stdout
    early, [late] = client.attach(json.loads(printed)["branches"][0]), branch.fork(files_only=True)
    results = [each.sh("cat file; pgrep -c sleep") for each in (early, late)]
    assert [(each.stdout, each.index, each.live) for each in results] == [
        (b"one\n0\n", 2, False),
        (b"two\n0\n", 3, False),
    ]
    assert len(gate.waiting()) == 1
    with pytest.raises(InvalidInput, match="choose one"):
        branch.fork(files_only=True, accept_inexact=True)
    client.release(branch)


def test_a_replay_is_marked_though_nothing_was_seen_to_differ(shared_daemon):
    client = shared_daemon.client()
    [branch] = client.branch(workspace(client))
    branch.sh(f"{Gate().sleep} &")
    [fork] = branch.fork(accept_inexact=True)
    assert "memory may differ" in client.describe(fork).branch.inexact
    client.release(branch, fork)


def test_a_verifier_beside_services_sees_them_and_leaves_no_trace(shared_daemon):
    client, gate = shared_daemon.client(), Gate()
    [branch] = client.branch(workspace(client))
    head = branch.sh(f"{gate.sleep} &").state
    branch.sh("true")
    check = ["sh", "-c", "touch trace /dev/shm/trace; pgrep sleep"]

    def verdict(target):
        result = client.records.run_verifier(target, check, **CHECK).body
        return result.status, result.run.place

    assert verdict(f"{branch.id}@1") == ("fail", "files")
    assert verdict(branch) == ("pass", "beside")
    assert verdict(branch) == ("fail", "files")
    eventually(lambda: not gate.waiting(), "the processes are gone")
    after = branch.sh("ls . /dev/shm | grep -c trace")
    assert (after.stdout, after.state, after.index) == (b"0\n", head, 3)
    assert after.lost_processes and "a verifier ran beside them" in after.reason
    assert verdict(branch) == ("fail", "fork")
