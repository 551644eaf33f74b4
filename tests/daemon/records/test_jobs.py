"""Owners, replies, jobs and targets, through a real daemon."""

import io
import json
import os
import subprocess

import pytest

from trajcache.errors import InvalidInput, NotFound, Refused
from trajcache.records import Decision, Outcome, Reward

ASK = [{"role": "user", "content": "Go."}]


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client()


@pytest.fixture
def base(client):
    return client.write_file(client.empty(), "unique", os.urandom(8).hex()).state


@pytest.fixture
def job():
    return f"job-{os.urandom(4).hex()}"


@pytest.fixture
def trajctl(shared_daemon):
    return lambda *words: subprocess.run(
        ["trajctl", *words], env=shared_daemon.env, capture_output=True, text=True
    )


def lines_of(client, target=None, format="chat", **options):
    client.export(target, file := io.BytesIO(), format=format, rights=["training"], **options)
    return list(map(json.loads, file.getvalue().splitlines()))


def test_an_owner_is_kept_and_changes_no_hit(client, base):
    owners = ["harness", None, "verifier", "agent"]
    branches = client.branch(base, len(owners))
    results = [
        each.sh("echo $RANDOM > f", reuse="first", owner=owner)
        for each, owner in zip(branches, owners, strict=True)
    ]
    assert [result.status for result in results] == ["executed", "hit", "hit", "hit"]
    branches[0].write_file("tests", "x", owner="verifier")
    branches[0].sh("true")
    assert [each.log()[0].owner for each in branches] == ["harness", "agent", "verifier", "agent"]
    assert [entry.owner for entry in branches[0].fork()[0].log()] == ["harness", "verifier", "agent"]
    with pytest.raises(InvalidInput, match="not one of agent, harness, verifier"):
        branches[0].sh("true", owner="model")


def test_the_log_has_what_each_step_printed(client, base, trajctl):
    (branch,) = client.branch(base)
    results = [branch.sh("echo out; echo err >&2"), branch.sh("seq 100000"), branch.sh("true")]
    printed = [(result.stdout, result.stderr) for result in results]
    assert [(entry.result.stdout, entry.result.stderr) for entry in branch.log()] == printed
    steps = json.loads(trajctl("log", branch.id, "--json").stdout)["steps"]
    assert [
        (step["result"]["stdout"].encode(), step["result"]["stderr"].encode()) for step in steps
    ] == printed


def test_last_is_the_last_step_wherever_a_target_goes(client, base, trajctl):
    (branch,) = client.branch(base)
    last = f"{branch.id}@last"
    assert client.describe(last).state == base
    head = branch.sh("echo one > f").state
    assert trajctl("exec", last, "--", "cat", "f").stdout == "one\n"
    assert client.describe(last).state == head and len(client.log(last)) == len(branch.log()) == 1
    assert client.describe(client.branch(last)[0]).branch.forked_at == 1
    assert client.read_file(last, "f") == b"one\n" and not client.diff(last, branch.at(1))
    assert lines_of(client, last, "bundle") == lines_of(client, branch.at(1), "bundle")
    for step, complaint in ("next", "has not run yet"), ("first", "not a step"):
        with pytest.raises(InvalidInput, match=complaint):
            client.exec(f"{branch.id}@{step}", ["true"])


def test_a_job_is_its_own_branches_and_their_forks(client, base, job, trajctl):
    first, second = (client.branch(base, job=f"{job}/1", task=f"{job} {name}")[0] for name in "ab")
    client.branch(base)[0].sh("echo a stranger")
    for branch, value in (first, 1), (second, 0):
        client.records.add(branch.sh("ls"), Decision(view=ASK, reply=f"ls {value}"))
        ended = client.records.add(branch, Outcome("completed", "runtime"))
        client.records.add(branch, Reward("tests", "1", value, (ended.id,)))
    (fork,), (elsewhere,) = first.fork(), client.branch(first, job=f"{job}x")
    fork.sh("echo unexplained")
    client.sh(first.at(1), "echo a throwaway")
    client.release(first, second)
    notes = []
    about = [line["trajcache"] for line in lines_of(client, job=job, on_note=notes.append)]
    assert [(each["rollout"], each["task"][-1], each["reward"]) for each in about] == [
        (first.id, "a", 1),
        (fork.id, "a", None),
        (second.id, "b", 0),
    ]
    assert len(notes) == 1 and "reply was not recorded: 1" in notes[0]
    assert len(lines_of(client, format="atif", job=job, on_note=str)) == 3
    assert [each.id for each in client.branches(job=job, task=f"{job} b")] == [second.id]
    assert {each.id for each in client.branches(task=f"{job} a")} == {first.id, fork.id, elsewhere.id}
    assert f"{job}/1\t2\t3\t" in trajctl("jobs").stdout
    done = trajctl("export", "--job", job, "--task", f"{job} a", "--format", "chat", "--rights", "training")
    assert (len(done.stdout.splitlines()), done.stderr) == (2, notes[0] + "\n")

    client.branch(base, job=f"{job}/2")
    for error, complaint, options in (
        (InvalidInput, "ambiguous", {"job": job}),
        (NotFound, "no job is called", {"job": job[:-1]}),
        (NotFound, "no branch has", {"task": job}),
        (Refused, "no turn of the model's", {"job": f"{job}/2"}),
        (InvalidInput, "takes the place of a target", {"job": job, "format": "tar"}),
        (InvalidInput, "printable", {"job": "a\0b"}),
    ):
        with pytest.raises(error, match=complaint):
            lines_of(client, **options)


def test_a_job_goes_with_its_last_branch(client, base, job):
    (branch,) = client.branch(base, job=job, task=job)
    assert job in [each.name for each in client.jobs()]
    client.space.remove(branch)
    assert job not in [each.name for each in client.jobs()] and not client.branches(task=job)


def test_a_reply_causes_several_steps_or_none(client, base, trajctl):
    (branch,) = client.branch(base)
    add, said = client.records.add, {"role": "assistant", "content": " both \n"}
    first, _ = branch.sh("echo 1"), branch.sh("echo 2")
    both = add(first, Decision(view=ASK, reply=said, steps=2, token_ids=(7,), logprobs=(-0.1,)))
    assert (both.body.steps, both.body.token_ids, both.body.logprobs) == (2, (7,), (-0.1,))
    added = json.dumps([said, {"role": "user", "content": "1 2"}])
    options = [
        "--steps",
        "0",
        "--continues",
        both.id,
        "--view",
        added,
        "--reply",
        "Done.",
        "--token-ids",
        "[8]",
    ]
    assert trajctl("record", "decision", f"{branch.id}@last", *options).returncode == 0
    (line,) = lines_of(client, branch)
    assert [(each["content"], each.get("weight")) for each in line["messages"]] == [
        ("Go.", None),
        (" both \n", 1),
        ("1 2", None),
        ("Done.", 1),
    ]
    assert [each.kind for each in client.records.list(branch, kinds=["decision"])] == ["decision"] * 2
    for error, complaint, target, body in (
        (Refused, "step 2 has the decision", branch.at(2), Decision()),
        (InvalidInput, "name the first", branch.at(2), Decision(steps=2)),
        (InvalidInput, "assistant message", branch.at(3), Decision(reply={"choices": []})),
        (InvalidInput, "tool_calls", branch.at(3), Decision(reply={"tool_calls": [{"name": "bash"}]})),
        (InvalidInput, "no message", branch.at(3), Decision(reply="a", message="b")),
        (InvalidInput, "2 logprobs", branch.at(3), Decision(token_ids=(1,), logprobs=(0.0, 0.0))),
        (InvalidInput, "finite", branch.at(3), Decision(logprobs=(float("-inf"),))),
        (InvalidInput, "cannot be", branch.at(3), Decision(token_ids=(-1,))),
        (InvalidInput, "list of messages", branch.at(3), Decision(view="text", continues=both.id)),
        (InvalidInput, "whole view", branch.fork()[0].at(3), Decision(view=ASK, continues=both.id)),
    ):
        with pytest.raises(error, match=complaint):
            add(target, body)
    add(first, Decision(view=ASK, reply="only the first"), supersedes=both.id)
    add(branch.at(2), Decision(view=ASK, reply="the second"))
