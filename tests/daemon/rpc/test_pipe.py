"""The open stream, as a client in any language uses it."""

import os
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.daemon.support import Gate, workspace
from trajcache.v1 import trajcache_pb2 as pb


def converse(daemon, requests):
    """Sends everything without waiting for answers."""
    with grpc.insecure_channel(daemon.address) as channel:
        pipe = channel.stream_stream("/trajcache.v1.TrajCacheService/Pipe")
        data = (each if isinstance(each, bytes) else each.SerializeToString() for each in requests)
        return [pb.PipeResponse.FromString(response) for response in pipe(data, timeout=60)]


def step(target, command):
    action = pb.Action(argv=[b"sh", b"-c", command.encode()])
    return pb.PipeRequest(exec=pb.ExecRequest(target=target, action=action, reuse=pb.REUSE_FIRST))


def test_answers_keep_their_order(shared_daemon):
    client = shared_daemon.client()
    base = client.write_file(client.empty(), "unique", os.urandom(8)).state
    commands = ["echo 1 >a", "head -c 3000000 /dev/zero | tee b", "echo 2 >c"]
    for status, branch in zip((pb.STATUS_EXECUTED, pb.STATUS_HIT), client.branch(base, 2), strict=True):
        lookup = pb.PipeRequest(lookup=pb.LookupRequest(name=branch.id))
        requests = [each for command in commands for each in (step(branch.id, command), lookup)]
        responses = converse(shared_daemon, [pb.PipeRequest(), *requests])
        assert responses[0].failure.code == "INVALID_ARGUMENT"
        results = [each.exec.result for each in responses if each.exec.HasField("result")]
        assert [(each.index, each.status) for each in results] == [(1, status), (2, status), (3, status)]
        heads = [each.lookup.state for each in responses if each.HasField("lookup")]
        assert heads == [each.state for each in results]
        assert sum(len(each.exec.stdout) for each in responses) == 3_000_000
        assert len(branch.log()) == 3


def test_a_step_that_waits_holds_up_no_other_stream(shared_daemon):
    client, gate = shared_daemon.client(), Gate()
    base = workspace(client)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(converse, shared_daemon, [step(base, gate.command)])
        gate.reached()
        assert client.lookup(base)
        gate.open()
        assert waiting.result()[-1].exec.result.exit_code == 0


def test_a_large_fork_and_a_long_recipe_are_answered_once(shared_daemon):
    client = shared_daemon.client()
    base = workspace(client)
    recipe = pb.Recipe(base=base, steps=[{"action": pb.Action(argv=[b"true"])}] * 100)
    fork = pb.PipeRequest(branch=pb.BranchRequest(target=base, count=3000))
    forked, looked = converse(shared_daemon, [fork, pb.PipeRequest(lookup=pb.LookupRequest(recipe=recipe))])
    assert len(set(forked.branch.branches)) == 3000
    assert sum(event.kind == "branched" and event.details["state"] == base for event in client.events()) == 1
    assert looked.lookup.reason.startswith("step 1:")
