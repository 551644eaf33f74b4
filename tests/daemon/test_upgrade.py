"""What the first release stored opens whole: its stores, its remotes and its Bundles."""

import io
import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.daemon.fleet.machines import Machine
from tests.released import ReleasedDaemon
from trajcache import bundle

LARGE = os.urandom(300_000)

WORK = """
from trajcache.records import Binding, Decision, Outcome, Reward

base = client.import_path(f"{folder}/base", tag="base", entropy={"id": "uuid"})
recipe = {"base": "base", "reuse": "first", "steps": [{"tool": "sh", "args": {"command": "echo set >up"}}]}
realized = client.realize(recipe, tag="task")
plain, live, private = client.branch("task", 3)
client.records.add(plain, Binding({"task": "one"}))
client.records.add(f"{plain}@next", Decision(view=[{"role": "user", "content": "Count."}], message="Counting."))
plain.sh("seq 2000 | tee numbers")
plain.write_file("note", "put")
[fork] = plain.fork(at=1)
fork.sh("echo forked >>numbers; exit 3")
checked = client.records.run_verifier(plain, ["test", "-e", "note"], verifier="v", version="1", checked_property="p")
client.records.add(plain, Outcome("succeeded", "agent"))
client.records.add(plain, Reward("tests", "1", 0.75, (checked.id,)))
client.export(plain, f"{folder}/bundle.json", format="bundle", tree=True)
plain.release()
assert live.sh("echo served >log; sleep 600 >/dev/null 2>&1 &").live
private.sh("echo mine >id")
memory = client.fleet.attach_memory("task", f"{folder}/base/large")
client.space.pin(memory)
for subject in ("base", "task", recipe, plain, memory):
    client.fleet.push(subject)
(client.mount("task") / "unsaved").write_text("kept")
branches = {"plain": plain, "fork": fork, "live": live, "private": private}
answer = {
    **branches,
    "key": client.fleet.key(),
    "tags": client.tags(),
    "memory": memory,
    "logs": {each.id: [(step.kind, step.result.state) for step in each.log()] for each in branches.values()},
    "records": [record.id for record in client.records.list(plain)],
}
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A store with some of everything, and one whose contents are still on the first one's remote. Both upgraded."""
    folder = tmp_path_factory.mktemp("released")
    (folder / "remote").mkdir()
    (folder / "base").mkdir()
    (folder / "base/large").write_bytes(LARGE)
    remote = f"file://{folder}/remote"
    with ExitStack() as stack:
        full, lazy = (stack.enter_context(ReleasedDaemon(env={"TRAJCACHE_REMOTE": remote})) for _ in range(2))
        made = full.script(WORK, folder=folder)
        lazy.script("client.fleet.trust(key); client.fleet.pull('task', lazy=True)", key=made["key"])
        full.upgrade()
        lazy.upgrade()
        yield SimpleNamespace(**made, folder=folder, remote=remote, client=full.client(), lazy=lazy.client())


def test_states_tags_and_uncommitted_writes(old):
    assert old.client.space.fsck().problems in ([], ())
    tags = old.client.tags()
    [recovered] = tags.keys() - old.tags.keys()
    assert old.tags.items() <= tags.items()
    assert old.client.read_file(recovered, "unsaved") == b"kept"
    assert old.client.exec("task", ["cat", "up", "large"]).stdout == b"set\n" + LARGE
    assert old.client.fleet.key() == old.key


def test_histories_and_records(old):
    client = old.client
    for branch, steps in old.logs.items():
        assert [[step.kind, step.result.state] for step in client.log(branch)][: len(steps)] == steps
    assert client.output(client.log(old.plain)[0].result.execution_id)[0].endswith(b"1999\n2000\n")
    assert client.sh(old.fork, "tail -1 numbers").stdout == b"forked\n"
    records = client.records.list(old.plain)
    assert [record.id for record in records] == old.records
    assert (records[1].body.message, records[2].body.status, records[4].body.value) == (
        "Counting.",
        "pass",
        0.75,
    )


def test_old_bundles_are_read_and_old_histories_exported(old):
    exported = io.BytesIO()
    old.client.export(old.plain, exported, format="bundle", tree=True)
    before, now = bundle.load(old.folder / "bundle.json"), bundle.load(exported.getvalue())
    assert (
        [each.value for each in now.reward_records]
        == [each.value for each in before.reward_records]
        == [0.75]
    )


def test_a_live_branch_and_one_with_private_writes_go_on(old):
    assert old.client.sh(old.live, "cat log").stdout == b"served\n"
    assert old.client.sh(old.private, "cat id").stdout == b"mine\n"


def test_a_memory_image(old, tmp_path):
    old.client.space.gc(0)
    old.client.fleet.restore_memory(old.memory, tmp_path / "image")
    assert (tmp_path / "image").read_bytes() == LARGE


def test_contents_that_are_still_remote(old):
    assert old.lazy.read_file("task", "large") == LARGE
    assert old.lazy.space.fsck().is_clean


def test_a_new_store_reads_the_old_remote(old, tmp_path):
    with Machine(old.remote) as new:
        new.fleet.trust(old.key)
        assert new.fleet.pull("task").state == old.tags["task"]
        assert new.api.read_file(old.logs[old.plain][-1][1], "note") == b"put"
        new.fleet.restore_memory(old.memory, tmp_path / "image")
        assert (tmp_path / "image").read_bytes() == LARGE
