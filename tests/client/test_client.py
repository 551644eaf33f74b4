import io
import json
import os
import pickle
import random
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client.client_support import long_sleep, running
from tests.support import eventually
from trajcache import Client, InvalidInput, NotFound, Refused, StateId, StepFailed
from trajcache.client import files as client_files


def test_a_step_carries_bytes_and_options(shared, base):
    (branch,) = shared.branch(base)
    script = 'cat; printf %s "$1$WORD"; basename "$PWD" >&2; exit 3'
    result = branch.exec(["sh", "-c", script, "sh", b"\xff"], stdin="é", env={"WORD": "w"}, cwd="src")
    assert (result.stdout, result.stderr, result.exit_code) == (b"\xc3\xa9\xffw", b"src\n", 3)
    assert (result.status, result.ok, result.index, result.branch) == ("executed", False, 1, branch.id)
    assert isinstance(result.state, StateId) and result.state.content == result.content
    assert branch.sh("sleep 100", timeout=0.1).ending == "timeout"
    assert b"hunter22" not in branch.sh("echo $KEY", secrets={"KEY": "hunter22"}).stdout
    assert branch.sh("echo ${#KEY}", secrets={"KEY": "hunter22"}).stdout == b"8\n"


def test_a_hit_has_all_the_output(shared, base):
    argv = ["seq", "900000"]
    assert not shared.lookup_step(base, argv, reuse="first")
    first, second = (shared.exec(base, argv, reuse="first") for _ in range(2))
    assert (first.status, second.status, second.execution_id) == ("executed", "hit", first.execution_id)
    expected = "".join(f"{number}\n" for number in range(1, 900_001)).encode()
    assert first.stdout == second.stdout == expected
    assert shared.lookup_step(base, argv, reuse="first").result.stdout == expected


def test_output_is_live_and_a_callback_that_raises_ends_the_step(shared, base):
    (branch,) = shared.branch(base)
    seconds = long_sleep()

    def stop(stream, data):
        eventually(lambda: running(seconds), "the step sleeps")
        raise ValueError(stream, data)

    with pytest.raises(ValueError) as raised:
        branch.sh(f"touch made; echo early >&2; sleep {seconds}", on_output=stop)
    assert raised.value.args == ("stderr", b"early\n")
    eventually(lambda: not running(seconds), "the step ends")
    assert branch.sh("ls").stdout == b"src\nunique\n"


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda client, base: client.exec(base, "ls -l"), InvalidInput, "list of words"),
        (lambda client, base: client.exec(base, []), InvalidInput, "no command"),
        (lambda client, base: client.sh(base, "true", timeout=0), InvalidInput, "timeout"),
        (lambda client, base: client.sh(base, "true", timeout=float("nan")), InvalidInput, "timeout"),
        (lambda client, base: client.sh(base, "true", reuse="always"), InvalidInput, "always"),
        (lambda client, base: client.sh(base, "true", netwrk=True), TypeError, "netwrk"),
        (lambda client, base: client.sh(base, "true", secrets=["NOT_SET_"]), InvalidInput, "NOT_SET_"),
        (lambda client, base: client.call(base, "no_such_tool"), InvalidInput, "no_such_tool"),
        (lambda client, base: client.call(base, "sh", {"command": b""}), InvalidInput, "not JSON"),
        (lambda client, base: client.branch(base, n=0), InvalidInput, "number of branches"),
        (lambda client, base: client.branch("no-such-tag"), NotFound, "no-such-tag"),
        (lambda client, base: client.describe("no-such-tag"), NotFound, "no-such-tag"),
        (lambda client, base: client.read_file(base, "src"), InvalidInput, "is a folder"),
        (lambda client, base: client.read_file(base, "absent"), NotFound, "absent"),
        (lambda client, base: client.import_path("/no/such"), InvalidInput, "/no/such"),
        (lambda client, base: client.import_path(""), InvalidInput, "No such file"),
    ],
)
def test_errors_name_their_cause(shared, base, use, error, words):
    with pytest.raises(error, match=words):
        use(shared, base)
    assert shared.lookup(base).state == base


def test_branches_are_lazy_and_fork_from_any_step(shared, base):
    many = shared.branch(base, n=4096)
    assert (len(many), many.state, many[-1], many[1:3]) == (4096, base, many[4095], [many[1], many[2]])
    with many[-1] as branch:
        first = branch.sh("echo 1 > n")
        branch.sh("echo 2 > n")
        (fork,) = branch.fork(at=1)
        assert (fork.head(), many[0].head()) == (first.state, base)
        assert [entry.action.args for entry in fork.log()] == [{"command": "echo 1 > n"}]
        assert shared.attach(str(branch)).read_file("n") == b"2\n"
    assert shared.describe(branch).branch.released
    assert shared.describe(fork).branch.parent == branch.id
    assert {fork.id, branch.id} & {info.id for info in shared.branches()} == {fork.id}


def test_threads_get_their_own_answers(shared, base):
    states = [shared.write_file(base, "n", str(number)).state for number in range(8)]
    with Client(store=shared.connection.endpoint.store) as client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda state: client.lookup(state).state, states * 50)) == states * 50


_FORKS_BETWEEN_STEPS = """
import os, subprocess, sys, trajcache.errors
client = trajcache.Client(sys.argv[1])
for _ in range(100):
    client.exec(sys.argv[2], ["true"])
    subprocess.run(["true"], preexec_fn=int, check=True)
if not os.fork():
    try:
        trajcache.Client(sys.argv[1]).empty()
    except trajcache.errors.Refused as error:
        os._exit("spawn" not in str(error))
    os._exit(1)
assert os.wait()[1] == 0
"""


def test_a_program_may_fork_between_its_calls(shared_daemon):
    command = [
        sys.executable,
        "-c",
        _FORKS_BETWEEN_STEPS,
        shared_daemon.address,
        shared_daemon.client().empty(),
    ]
    subprocess.run(["env", "-u", "GRPC_ENABLE_FORK_SUPPORT", *command], check=True)


def test_a_step_holds_up_no_other_call(shared, base):
    seconds = long_sleep()
    with Client(store=shared.connection.endpoint.store) as client, ThreadPoolExecutor() as pool:
        (branch,) = client.branch(base)
        step = pool.submit(branch.exec, ["sleep", seconds])
        eventually(lambda: running(seconds), "the step runs")
        assert client.lookup(base) and len(client.exec(base, ["seq", "900000"]).stdout) == 6_188_895
        client.interrupt(branch)
        assert step.result().ending == "cancelled"
        assert branch.sh("echo again").stdout == b"again\n"


def test_closing_ends_the_calls_under_way(shared, base):
    client, seconds = Client(store=shared.connection.endpoint.store), long_sleep()
    with ThreadPoolExecutor() as pool:
        step = pool.submit(client.exec, base, ["sleep", seconds])
        eventually(lambda: running(seconds), "the step runs")
        client.close()
        with pytest.raises(Refused, match="closed"):
            step.result()
    eventually(lambda: not running(seconds), "the step ends")


def test_recipes(shared, tmp_path, monkeypatch):
    (tmp_path / "repo").mkdir()
    step = {"tool": "sh", "args": {"command": "echo ${#KEY} | tee length"}, "secrets": ["KEY"]}
    recipe = {"base": "./repo", "reuse": "first", "steps": [step]}
    (path := tmp_path / "recipe.json").write_text(json.dumps(recipe))
    monkeypatch.setenv("KEY", "hunter22")
    name = shared.name(path)
    assert not shared.lookup(path) and shared.lookup_many([name]) == [None]
    steps = []
    made = shared.realize(path, tag="made", on_step=lambda number, result: steps.append((number, result)))
    assert (made.status, made.name, shared.tags()["made"]) == ("executed", name, made.state)
    assert (steps[0], steps[1][1].stdout) == ((1, None), b"8\n")
    monkeypatch.chdir(tmp_path)
    assert shared.realize(recipe).status == "hit"
    assert not shared.lookup(recipe, secrets={"KEY": "another one"})
    missing = "p-" + "0" * 64
    assert shared.lookup_many([missing, "made", name, path]) == [None, *[made.state] * 3]
    assert shared.lookup_many([name, missing] * 10_001) == [made.state, None] * 10_001


def test_a_failing_step_keeps_those_before_it(shared, base):
    steps = [{"argv": ["sh", "-c", "echo fine | tee kept"]}, {"argv": ["sh", "-c", "echo bad >&2; exit 4"]}]
    for _ in range(2):
        with pytest.raises(StepFailed, match="step 2 failed with exit code 4") as raised:
            shared.realize({"base": base, "steps": steps, "reuse": "first"})
        failure = pickle.loads(pickle.dumps(raised.value))
        assert (failure.step, failure.stdout, failure.stderr) == (2, b"", b"bad\n")
        assert shared.read_file(failure.state, "kept") == b"fine\n"


def test_files_make_a_round_trip(shared, base, tmp_path):
    chance, source = random.Random(2), tmp_path / "source"
    files = {
        os.fsdecode(b"a/b/caf\xe9\n"): b"odd",
        "a/empty": b"",
        "a.txt": b"x",
        "big": chance.randbytes(5 << 20),
    }
    for name, data in files.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(data)
    (source / "link").symlink_to("/nowhere")
    (source / "big").chmod(0o750)
    (branch,) = shared.branch(base)
    assert branch.put(source, "new/copy").index == 1
    assert branch.get("new/copy", out := tmp_path / "out") == []
    assert {name: (out / name).read_bytes() for name in files} == files
    assert (os.readlink(out / "link"), (out / "big").stat().st_mode & 0o777) == ("/nowhere", 0o750)
    assert sorted(entry.path for entry in branch.files("new/copy")) == [b"a", b"a.txt", b"big", b"link"]
    branch.write_file("src/main.txt", "changed")
    changes = {change.path: change.kind for change in shared.diff(base, branch)}
    assert (changes[b"src/main.txt"], changes[b"new/copy/big"]) == ("modified", "added")
    shared.export(branch, archive := io.BytesIO())
    archive.seek(0)
    with tarfile.open(fileobj=archive) as tar:
        assert "new/copy/big" in {os.path.normpath(name) for name in tar.getnames()}


def test_a_put_that_fails_midway_stores_nothing(shared, base, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "a").write_bytes(bytes(3 * client_files.PIECE_BYTES))
    os.mkfifo(source / "z")
    for branch in (branches := shared.branch(base, n=20)):
        with pytest.raises(InvalidInput, match="only files"):
            branch.put(source, "copy")
    assert {branch.write_file("after", "").index for branch in branches} == {1}


def test_an_upload_gives_the_same_state_as_a_path(shared, tmp_path, monkeypatch):
    (folder := tmp_path / "repo/deep").mkdir(parents=True)
    (folder / os.fsdecode(b"caf\xe9")).write_bytes(random.Random(3).randbytes(3 << 20))
    (folder / "hard").hardlink_to(folder / os.fsdecode(b"caf\xe9"))
    (folder / "soft").symlink_to("hard")
    os.mkfifo(folder / "fifo")
    local = shared.import_path(folder.parent)
    monkeypatch.setattr(type(shared.connection), "is_local", False)
    assert shared.import_path(folder.parent) == local


def test_a_mount_never_drops_changes_unasked(shared, base):
    with pytest.raises(Refused), shared.mount(base) as mount:
        (mount / "new").write_text("new")
    assert [each.path for each in shared.mounts()] == [mount.path]
    with mount:
        assert shared.read_file(mount.commit(), "new") == b"new"
    with shared.mount(base, discard=True) as mount:
        (mount / "new").write_text("dropped")
    assert shared.mounts() == []


def test_a_step_run_elsewhere_is_found_under_its_runtime(shared, base):
    with shared.mount(base) as mount:
        (mount / "built").write_text("built")
        committed = shared.commit_step(mount, ["build"], runtime="mine", exit_code=0, stdout=b"done")
    found = shared.lookup_step(base, ["build"], runtime="mine", reuse="first")
    assert (found.state, found.result.stdout) == (committed.state, b"done")
    assert not shared.lookup_step(base, ["build"], runtime="other", reuse="first")


def test_events_resume_and_follow(shared, base):
    last = list(shared.events())[-1].sequence
    events = shared.events(after=last, follow=True)
    threading.Thread(target=shared.branch, args=[base]).start()
    assert next(events).sequence == last + 1
    events.close()


def test_tools_tags_and_verification(shared, base):
    assert "read_file" in shared.toolbox().tools and shared.quarantine() == []
    assert shared.tag("a/b:c", base) == shared.tags()["a/b:c"] == base
    shared.untag("a/b:c")
    assert "a/b:c" not in shared.tags()
    (branch,) = shared.branch(shared.declare_entropy(base, {"id": "uuid"}))
    assert list(shared.describe(branch).entropy.values()) == ["uuid"]
    branch.sh("echo same > file")
    assert [found.verdict for found in shared.verify(branch)] == ["agreed"]
