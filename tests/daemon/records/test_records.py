"""Records, verifiers and the export of history, through a real daemon."""

import asyncio
import base64
import io
import json
import random
import shutil
import signal

import grpc
import pytest

from benchmarks.bundle import Tables, fill
from trajcache import AsyncClient
from trajcache import bundle as bundles
from trajcache.actions import Action
from trajcache.errors import InvalidInput, LimitExceeded, NotFound, Refused, Unavailable
from trajcache.names import StateId
from trajcache.records import Binding, Decision, Outcome, Reward, VerifierResult
from trajcache.tools import Toolbox
from trajcache.v1 import records_pb2 as pb
from trajcache.v1 import records_pb2_grpc
from trajcached.base.config import Config
from trajcached.cache.calls import Calls
from trajcached.cache.quarantine import Quarantine
from trajcached.execution.branch_rollout import PrivateFolder
from trajcached.records.book import Place, RecordBook
from trajcached.records.history import StoredHistory
from trajcached.tables.branches import Branches, ForkPoint
from trajcached.tables.events import Events
from trajcached.tables.ledger import Ledger

TESTS = {"verifier": "tests", "version": "1", "checked_property": "the file is right"}
DONE = Outcome("succeeded", "agent")


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client()


@pytest.fixture
def base(client, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "origin").write_text(str(tmp_path))
    return client.import_path(tmp_path / "repo", entropy={"machine-id": "machine-id", "seed": "random:32"})


@pytest.fixture
def branch(client, base):
    return client.branch(base)[0]


def exported(client, target, format="bundle", **options):
    file = io.BytesIO()
    client.export(target, file, format=format, **options)
    return file.getvalue()


def bundle_of(client, target, **options):
    return bundles.load(exported(client, target, **options))


def of_kind(bundle, kind):
    return [node for node in bundle.nodes if node.kind == kind]


def test_a_judged_tree_leaves_in_every_format(client, branch):
    records = client.records
    records.add(branch, Binding({"task": "write a", "model": "m", "harness": "h", "decoding": {"t": 1e17}}))
    records.add(f"{branch.id}@next", Decision(view=[{"role": "user", "content": "Go."}]))
    branch.sh("mkdir src; rm origin")
    forks = branch.fork(2)
    for fork in forks:
        result = fork.sh("echo a > src/a; echo done", reuse="first")
        records.add(result, Decision(view="Write it.", message="Writing."))
        records.add(fork, DONE)
        check = records.run_verifier(fork, ["grep", "a", "src/a"], **TESTS)
        records.add(fork, Reward("tests", "1", 1.0, (check.id,)))
    bundle = bundle_of(client, forks[1], tree=True, rights=["training"])
    assert (bundle.profiles, bundle.completeness.status) == (
        ["AT-Core", "AT-Evaluation", "AT-Training"],
        "complete",
    )
    assert [node.node_id for node in of_kind(bundle, "branch")] == [branch.id, forks[0].id, forks[1].id]
    (replay,) = of_kind(bundle, "replay")
    assert (
        replay.payload["receipt"] == f"receipt:{result.execution_id}" and replay.state_after == result.state
    )
    assert [state.delta["changes"] for state in bundle.states[1:]] == [
        {"status": "listed", "removed": ["/workspace/origin"], "added": ["/workspace/src"]},
        {"status": "listed", "added": ["/workspace/src/a"]},
    ]
    episode = exported(client, branch, "episode", tree=True, rights=["training"])
    assert len(bundles.validate(episode, source=bundle).document.transitions) == 3
    lines = exported(client, branch, "chat", tree=True, rights=["training"]).splitlines()
    assert [json.loads(line)["messages"][-1]["content"] for line in lines] == ["Writing."] * 2
    steps = json.loads(exported(client, forks[0], "atif"))["steps"]
    assert [step["message"] for step in steps] == ["Go.", "Write it.", "Writing."]
    for format in "episode", "chat":
        with pytest.raises(Refused, match="training right"):
            exported(client, forks[0], format)


def test_what_a_target_selects(client, base, branch):
    first = branch.sh("echo 1 > a")
    branch.write_file("b", "2")
    client.exec(base, ["true"])
    other, later = client.branch(base)[0], client.branch(first.state)[0]

    def branches(target, **options):
        return [node.node_id for node in of_kind(bundle_of(client, target, **options), "branch")]

    assert branches(branch) == branches(branch.id[:12]) == [branch.id]
    assert branches(branch, tree=True) == [branch.id, later.id]
    assert branches(base) == [branch.id, other.id, later.id]
    assert len(of_kind(bundle_of(client, f"{branch.id}@1"), "decision")) == 1
    assert of_kind(bundle_of(client, branch), "state_transaction")[0].payload["write_set"]["added"] == [
        "/workspace/b"
    ]
    with pytest.raises(NotFound, match="no branch has started"):
        exported(client, branch.head())
    with pytest.raises(InvalidInput, match="not a right"):
        exported(client, branch, rights=["everything"])


def test_the_tree_of_a_throwaway_branch_holds_its_step(client, base, branch):
    branch.sh("true")
    for start, steps in (base, 1), (branch.at(1), 2):
        ran = client.sh(start, "echo aside")
        assert len(of_kind(bundle_of(client, ran.branch, tree=True), "decision")) == steps


def test_records_and_exports_are_the_same_after_a_crash(daemon):
    client = daemon.client()
    branch = client.branch(client.empty())[0]
    branch.sh("echo a > a")
    added = client.records.add(
        branch, Outcome("failed", "runtime", budget={"tokens": 2**63}, value=[1e18, "é"])
    )
    before = exported(client, branch)
    daemon.restart(signal.SIGKILL)
    client = daemon.client()
    assert client.records.list(branch.id) == [added] and exported(client, branch.id) == before


def test_a_verifier_always_runs_on_the_exact_state_and_moves_nothing(client, branch):
    first = branch.sh("echo 1 > a")
    branch.sh("echo 2 > a")
    head, command = branch.head(), ["sh", "-c", "cat a; grep -q 1 a && rm a"]
    cached = client.exec(first.state, command, reuse="first")
    results = [
        client.records.run_verifier(target, command, **TESTS).body for target in (first, first, branch)
    ]
    assert [(each.status, each.state, each.run.stdout) for each in results] == [
        *[("pass", first.state, b"1\n")] * 2,
        ("fail", head, b"2\n"),
    ]
    assert len({cached.execution_id, *(each.run.execution_id for each in results)}) == 4
    assert (branch.head(), len(branch.log())) == (head, 2)
    cited = bundle_of(client, branch, tree=True).verifier_results[0].evidence_refs
    assert cited == [first.state, f"receipt:{results[0].run.execution_id}"]


def test_a_verifier_that_did_not_work_is_no_fail(client, branch):
    run = client.records.run_verifier
    assert run(branch, ["no-such-program"], **TESTS).body.status == "error"
    assert run(branch, ["sleep", "60"], timeout=0.05, **TESTS).body.status == "error"


def test_a_verifier_finds_a_live_branchs_processes(client, branch):
    branch.sh("mkfifo pipe; (echo alive > pipe) >/dev/null 2>&1 &")
    assert (
        client.records.run_verifier(branch, ["cat", "pipe"], timeout=60, **TESTS).body.run.stdout
        == b"alive\n"
    )
    branch.release()


def test_credentials_and_entropy_that_steps_printed_reach_no_export(client, base):
    plain, secret, kept = "plain-c0rrect-horse", "secret-battery-staple", "saved-in-a-set-up-step"
    prepared = client.sh(base, "echo $REGISTRY_AUTH > saved", env={"REGISTRY_AUTH": kept})
    branch, options = (
        client.branch(prepared.state)[0],
        {"env": {"API_TOKEN": plain}, "secrets": {"KEY": secret}},
    )
    script = "cat machine-id; base64 seed; echo $API_TOKEN $KEY; cat saved; touch $API_TOKEN; echo visible"
    printed = branch.sh(script, **options).stdout.split()
    private = branch.sh("od -An -N16 -tx8 /dev/urandom | tr -d ' ' | tee machine-id").stdout.strip()
    client.records.add(branch.at(1), Decision(view="Look around.", reply="Looking."))
    client.records.add(branch.at(2), Decision(reply="And once more."))
    checked = client.records.run_verifier(branch, tool="sh", args={"command": script}, **TESTS, **options)
    assert checked.body.run.stdout.startswith(b"[REDACTED]\n") and len(base64.b64decode(printed[1])) == 32
    seen = [{"role": "user", "content": b" ".join(printed).decode() + "\n"}]
    client.records.add(branch, Decision(view=seen, reply="Done.", steps=0))
    for format in "bundle", "episode", "atif", "chat":
        data = exported(client, branch, format, rights=["training"], reconstruct_views=True, on_note=str)
        hidden = [*printed[:2], private, plain.encode(), secret.encode(), kept.encode()]
        assert b"visible\\n" in data and not [value for value in hidden if value in data]
    assert checked.id in bundle_of(client, branch).disclosure.redacted_fields


def test_a_secret_is_found_though_the_step_that_saved_it_was_not_recorded(client, base):
    secret = "saved-by-a-step-that-read-entropy"
    prepared = client.sh(base, "cat seed >/dev/null; echo $KEY > saved", secrets={"KEY": secret})
    assert "not recorded" in prepared.reason
    branch = client.branch(prepared.state)[0]
    assert secret.encode() in branch.sh("cat saved").stdout
    assert secret.encode() not in exported(client, branch)


def test_a_step_run_by_another_runtime_is_not_the_daemons_word(client, branch):
    with client.mount(branch) as mount:
        client.commit_step(mount.path, ["true"], runtime="podman", exit_code=0, stdout=b"trust me")
    bundle = bundle_of(client, branch)
    (receipt,), (seen,) = of_kind(bundle, "effect_receipt"), of_kind(bundle, "observation")
    assert (receipt.payload["reported_by"], receipt.payload["authority"]) == (
        "podman",
        "no_authoritative_receipt",
    )
    assert receipt.authority_class == seen.authority_class == "external_or_unspecified"


def test_a_correction_is_a_new_record(client, branch):
    step, records = branch.sh("true"), client.records
    old = records.add(step, Decision(view="first"))
    with pytest.raises(Refused, match=old.id):
        records.add(step, Decision(view="second"))
    new = records.add(step, Decision(view="second"), supersedes=old.id)
    with pytest.raises(Refused, match=f"superseded by {new.id}"):
        records.add(step, Decision(view="third"), supersedes=old.id)
    with pytest.raises(InvalidInput, match="like record"):
        records.add(branch, DONE, supersedes=new.id)
    with pytest.raises(InvalidInput, match="about step 1"):
        records.add(f"{branch.id}@next", Decision(view="third"), supersedes=new.id)
    assert records.list(branch) == [old, new]
    episode = json.loads(exported(client, branch, "episode", rights=["training"]))
    assert episode["transitions"][0]["state_view"]["value"] == "second"


def test_a_reward_knows_its_target_and_its_timing(client, branch):
    step, records = branch.sh("true"), client.records
    reward = Reward("p", "1", 1, (records.add(branch, VerifierResult("judge", "1", "style", "pass")).id,))
    early = records.add(step, reward).body
    records.add(branch, DONE)
    late = records.add(branch, reward).body
    assert [(each.per_step, each.timing) for each in (early, late)] == [
        (True, "online"),
        (False, "retrospective"),
    ]


def test_a_wrong_record_is_refused_and_nothing_is_stored(client, base, branch):
    branch.sh("true")
    fork, deep = branch.fork()[0], json.loads("[" * 80 + "]" * 80)
    binding = client.records.add(branch, Binding({"task": "t"}))
    outcome = client.records.add(branch, DONE)
    for target, body, error, words in [
        (base, DONE, InvalidInput, "not a branch"),
        ("b-" + "0" * 24, DONE, NotFound, "no branch"),
        (f"{branch.id}@2", DONE, NotFound, "no step 2"),
        (f"{branch.id}@-1", DONE, InvalidInput, "not a step"),
        (branch, Decision(view="v"), InvalidInput, "which step"),
        (f"{branch.id}@0", Decision(), InvalidInput, "count from 1"),
        (f"{fork.id}@1", Decision(), InvalidInput, "inherited"),
        (f"{fork.id}@0", Binding({"model": "m"}), InvalidInput, "siblings"),
        (f"{branch.id}@1", Decision(caused_by=(outcome.id,)), InvalidInput, "cannot have caused"),
        (f"{branch.id}@1", Decision(denied="no"), InvalidInput, "only a proposal"),
        (f"{branch.id}@1", Decision(view=deep), InvalidInput, "nested deeper"),
        (f"{branch.id}@1", Decision(view="x" * (17 << 20)), LimitExceeded, "16 MiB"),
        (f"{branch.id}@1", Decision(message=7), InvalidInput, "message"),
        (branch, Binding({}), InvalidInput, "object of names"),
        (branch, Outcome(" ", "agent"), InvalidInput, "status"),
        (branch, Outcome("ok", "oracle"), InvalidInput, "not one of"),
        (branch, Outcome("ok", "agent", evidence=("r-" + "0" * 24,)), NotFound, "no record"),
        (branch, VerifierResult("v", "1", "p", "invalidated"), InvalidInput, "supersedes"),
        (branch, Reward("p", "1", 1, ()), InvalidInput, "sources"),
        (branch, Reward("p", "1", 1, (binding.id,)), InvalidInput, "rests on"),
        (branch, Reward("p", "1", float("nan"), (outcome.id,)), InvalidInput, "finite"),
        (branch, Reward("p", "1", "high", (outcome.id,)), InvalidInput, "is a number"),
        (branch, {"status": "ok"}, InvalidInput, "kinds of record"),
    ]:
        with pytest.raises(error, match=words):
            client.records.add(target, body)
    assert client.records.list(branch) == [binding, outcome] and client.records.list(fork) == []


def test_a_client_made_from_the_proto_alone_can_record_but_not_forge(shared_daemon, branch):
    with grpc.insecure_channel(shared_daemon.address) as channel:
        stub, request = records_pb2_grpc.RecordServiceStub(channel), pb.AddRecordRequest(target=branch.id)
        result = request.record.verifier_result
        result.MergeFrom(pb.VerifierResult(**TESTS, status=pb.VERIFIER_STATUS_PASS, state="another state"))
        assert stub.AddRecord(request).record.verifier_result.state == branch.head()
        result.run.execution_id = "made up"
        with pytest.raises(grpc.RpcError) as refusal:
            stub.AddRecord(request)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_cancelled_verifier_records_nothing(shared_daemon, client, branch):
    async def cancel_and_add():
        async with AsyncClient(shared_daemon.address) as waiting:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(
                    waiting.records.run_verifier(branch.id, ["sleep", "600"], **TESTS), 0.3
                )
            return await waiting.records.add(branch.id, DONE)

    added = asyncio.run(cancel_and_add())
    assert client.records.list(branch) == [added]


def test_trajctl_takes_values_as_people_type_them(shared_daemon, client, branch, tmp_path):
    def record(*words, **options):
        return shared_daemon.trajctl("record", *words, **options).stdout.strip()

    branch.sh("true")
    (tmp_path / "my view.json").write_text('[{"role": "user",\r\n "content": "café"}]', "utf-16")
    record("bind", branch.id, "task=007", "model=null", "harness=a=b")
    record("decision", f"{branch.id}@1", "--view", f"@{tmp_path}/my view.json", "--runtime-view", "[INFO] hi")
    source = record("result", branch.id, "fail", "--name", "j", "--version", "1", "--property", "p")
    record("reward", branch.id, "-.5", "--policy", "p", "--version", "1", "--source", source)
    binding, decision, _, reward = (each.body for each in client.records.list(branch))
    assert binding.values == {"task": "007", "model": None, "harness": "a=b"}
    assert (decision.view[0]["content"], decision.runtime_view, reward.value) == ("café", "[INFO] hi", -0.5)


def test_records_last_exactly_as_long_as_a_remaining_branch_rests_on_them(store):
    ledger, dice = Ledger(store), random.Random(3)
    events = Events(ledger, 100)
    branches = Branches(ledger, events, ledger.table("actions", Action))
    book = RecordBook(ledger, events, branches)
    for _ in range(12):
        with ledger.change() as change:
            cohort = branches.add(change, branches.plan(ForkPoint(StateId.from_raw(bytes(48))), 6, None))
        outcomes = {
            each.record.id: book.add(Place(each.record.id), DONE) for each in branches.members(cohort)
        }
        remaining = list(outcomes)
        cites = {name: dice.sample(remaining, dice.randint(1, 2)) for name in remaining}
        for name, others in cites.items():
            book.add(Place(name), Reward("advantage", "1", 1, tuple(outcomes[other].id for other in others)))
        while remaining:
            with ledger.change() as change:
                for name in dice.sample(remaining, dice.randint(1, min(3, len(remaining)))):
                    book.forget(change, name)
                    remaining.remove(name)
            needed = list(remaining)
            for name in needed:
                needed += set(cites[name]).difference(needed)
            assert {name for name in outcomes if list(book.of(name))} == set(needed)
    assert not [row for table in ("records", "record keys") for row in ledger.scan(table, b"", b"")]
    ledger.close()


def test_a_verifiers_record_holds_no_credential_of_the_steps_before_it(client, branch):
    given = {"env": {"API_TOKEN": "plain-c0rrect-horse"}, "secrets": {"KEY": "secret-battery-staple"}}
    branch.sh("echo $API_TOKEN $KEY > saved", **given)
    checked = client.records.run_verifier(branch, ["cat", "saved"], **TESTS)
    assert checked.body.run.stdout == b"[REDACTED] [REDACTED]\n"


def test_an_export_stops_building_when_it_is_no_longer_wanted(tmp_path):
    base = fill(tmp_path / "filled", 60)
    # LMDB opens a folder once in a process.
    tables = Tables(shutil.copytree(tmp_path / "filled", tmp_path / "copy"))
    parts = (tables.graph, tables.index, tables.branches, PrivateFolder(tmp_path / "private"), tables.book)
    calls = Calls(
        tables.ledger, Quarantine(tables.ledger, Events(tables.ledger, 9), Toolbox.load(None)), Config()
    )
    answers = iter([True] * 40 + [False])
    history = StoredHistory(tables.store, *parts, calls, lambda: next(answers))
    try:
        with pytest.raises(Unavailable, match="the caller has gone"):
            bundles.build(history, bundles.select_state(history, base))
    finally:
        tables.ledger.close()
        tables.store.close()
