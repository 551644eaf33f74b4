"""The calls that do no work: names, lookups, cached steps and forks."""

import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import grpc
import msgspec
from blake3 import blake3

from benchmarks import inputs, steps
from benchmarks.harness import Row, Work, duration, faster, interleaved, median, run, scratch, timed, within
from tests.daemons import BIN, Daemon
from trajcache import Client
from trajcache.actions import Action
from trajcache.provenance import Naming
from trajcache.tools import Toolbox
from trajcache.v1 import trajcache_pb2 as pb
from trajcache.v1 import trajcache_pb2_grpc

EMPTY_CALL = "empty unary grpcio call"
_CHAIN = [["sh", "-c", f"cd /tmp && echo {number} | grep -n {number} | head -5"] for number in range(100)]
_TAIL_ROUNDS = 5
_SPAWN = multiprocessing.get_context("spawn")


def _serve_nothing(address: str) -> None:
    handler = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    server = grpc.server(ThreadPoolExecutor(256), [grpc.method_handlers_generic_handler("E", {"E": handler})])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


@contextmanager
def _empty_call() -> Iterator[Work]:
    with scratch() as folder, grpc.insecure_channel(address := f"unix:{folder}/socket") as channel:
        server = _SPAWN.Process(target=_serve_nothing, args=[address])
        server.start()
        try:
            call = channel.unary_unary("/E/E")
            call(b"", wait_for_ready=True)
            yield lambda: call(b"")
        finally:
            server.kill()


def _record(client: Client) -> tuple[str, list[str]]:
    """A base whose plain commands have been recorded, and the names of 1,000 realized recipes."""
    base = client.empty()
    for argv in _CHAIN:
        client.exec(base, argv)
    recipes = ({"base": base, "reuse": "first", "steps": [{"argv": ["touch", str(n)]}]} for n in range(1000))
    return base, [client.realize(recipe).name for recipe in recipes]


def _cached_steps(client: Client, base: str) -> Work:
    """Each call takes the next step of the chain, on a new branch when the last one is through."""
    branches = iter(client.branch(base, 500))
    work = ((branch, argv) for branch in branches for argv in _CHAIN)

    def take() -> None:
        branch, argv = next(work)
        assert branch.exec(argv).status == "hit"

    return take


def _lookups(client: Client, names: list[str]) -> Work:
    cycle = itertools.cycle(names)

    def look_up() -> None:
        assert client.lookup(next(cycle))

    return look_up


def rows() -> Iterator[Row]:
    with Daemon() as daemon, _empty_call() as empty, grpc.insecure_channel(daemon.address) as channel:
        client = daemon.client()
        base, names = _record(client)
        stub = trajcache_pb2_grpc.TrajCacheServiceStub(channel)
        run("sync")

        def compare(work: Work, baseline: Work = empty, runs: int = 200) -> list[float]:
            return interleaved(9, lambda: median(work, runs), lambda: median(baseline, runs))

        def row(label: str, work: Work, target: float | None = None) -> Row:
            ours, theirs = compare(work)
            return within(label, ours, EMPTY_CALL, theirs, target)

        yield row("Lookup of a name", _lookups(client, names), 1.25)
        yield row("Lookup of a step", lambda: client.lookup_step(base, _CHAIN[0]).result.state, 1.25)
        recipe = {"base": base, "steps": [{"argv": argv} for argv in _CHAIN[:7]]}
        client.realize(recipe)
        yield row("Lookup of a recipe of 7 steps", lambda: client.lookup(recipe).target, 1.25)
        yield row("Lookup of a name, raw unary gRPC", lambda: stub.Lookup(pb.LookupRequest(name=names[0])))
        yield row("Cached step on a branch", _cached_steps(client, base), 1.5)
        request = pb.ExecRequest(target=base, action=pb.Action(argv=[word.encode() for word in _CHAIN[0]]))
        yield row("Cached step on a state, raw `Step`", lambda: stub.Step(pb.StepRequest(exec=request)))
        yield row("The same, raw `Exec`", lambda: list(stub.Exec(request)))
        requests = SimpleQueue[pb.PipeRequest | None]()
        responses, piped = stub.Pipe(iter(requests.get, None)), pb.PipeRequest(exec=request)
        yield row(
            "The same, on an open stream", lambda: (requests.put(piped), next(responses).exec.result.state)
        )
        requests.put(None)
        batch, single = compare(lambda: client.lookup_many(names), runs=20)
        yield faster("Batched lookups, each of 1,000", batch / len(names), EMPTY_CALL, single, 50)
        many, one = compare(lambda: client.branch(base, 4096), lambda: client.branch(base))
        yield within("Fork 4,096 branches", many, "forking one", one, 3)

        toolbox, actions = Toolbox.load(None), [Action("sh", {"command": f"make part-{n}"}) for n in range(7)]
        encode = msgspec.msgpack.Encoder().encode
        ours, theirs = compare(
            lambda: [Naming(base, bytes(32), actions, toolbox).prefix(7) for _ in range(100)],
            lambda: [blake3(encode(actions)).digest() for _ in range(100)],
            20,
        )
        yield within("Name 7 actions, in process", ours / 100, "encoding and hashing them", theirs / 100, 8)

        env = {name: value for name, value in daemon.env.items() if name != "PYTHONDONTWRITEBYTECODE"}

        def process(*argv: str | Path) -> Work:
            return lambda: subprocess.run(argv, env=env, check=True, stdout=subprocess.DEVNULL)

        import_grpc = process(sys.executable, "-c", "import grpc")
        for command, target in (("branch", 1.3), ("lookup", None)):
            ours, theirs = compare(process(BIN / "trajctl", command, base), import_grpc, 5)
            yield within(f"`trajctl {command}`, whole process", ours, "`import grpc`", theirs, target)


def _tail(make_work: Callable[[], Work], callers: int) -> list[float]:
    """p50, p99 and p99.9, over 10,000 calls by callers who each call again at once."""
    works, start = [make_work() for _ in range(callers)], threading.Barrier(callers)

    def call_on(work: Work) -> list[float]:
        work()
        start.wait()
        return [timed(work) for _ in range(10_000 // callers)]

    with ThreadPoolExecutor(callers) as pool:
        samples = sorted(itertools.chain.from_iterable(pool.map(call_on, works)))
    return [samples[int(len(samples) * share)] for share in (0.5, 0.99, 0.999)]


def _keep_busy(address: str, archive: Path) -> None:
    """Imports an image, and runs steps beside that, until it is killed."""
    client = Client(address)
    [branch] = client.branch(client.write_file(client.empty(), "f", os.urandom(8)))
    threading.Thread(target=lambda: [steps.step(branch) for _ in itertools.count()], daemon=True).start()
    while True:
        client.import_path(archive, rootfs=True)


def tail_rows() -> Iterator[Row]:
    with Daemon() as daemon, _empty_call() as empty:
        client = daemon.client()
        base, names = _record(client)
        works = {
            "Lookup": lambda: _lookups(client, names),
            "Cached step": lambda: _cached_steps(client, base),
        }

        def measure(callers: int, label: str) -> Iterator[Row]:
            sides = [lambda: empty, *works.values()]
            rounds = [[_tail(make_work, callers) for make_work in sides] for _ in range(_TAIL_ROUNDS)]
            theirs, *each_work = (
                list(map(statistics.median, zip(*side, strict=True))) for side in zip(*rounds, strict=True)
            )
            for name, ours in zip(works, each_work, strict=True):
                shown = [" / ".join(map(duration, each)) for each in (ours, theirs)]
                ratios = " / ".join(f"{one / other:.2f}x" for one, other in zip(ours, theirs, strict=True))
                yield Row(f"{name}, {label}: p50 / p99 / p99.9", shown[0], f"empty call, {shown[1]}", ratios)

        for callers in (1, 64, 256):
            yield from measure(callers, f"{callers} at once")
        run("tar", "-cf", archive := daemon.folder / "image.tar", "-C", inputs.image(), ".")
        load = _SPAWN.Process(target=_keep_busy, args=[daemon.address, archive])
        load.start()
        try:
            time.sleep(5)
            yield from measure(1, "during imports and steps")
            assert load.is_alive()
        finally:
            load.kill()
