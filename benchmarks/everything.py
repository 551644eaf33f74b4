"""Time every RPC and every `trajctl` command, on a store and on one ten times as large.

    python -m benchmarks.everything [--size 100] [LABEL]...

A cell has the best time on the small store and on the large one. gRPC is a plain channel with no client around it.
The last column is the growth of the CPU time of the daemon and of the caller, for the interface where it is greatest.
Exits with 1 if an RPC or a command has no row, or if something grew faster than its job.
"""

import pkgutil
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import click
import grpc
from google.protobuf.message_factory import GetMessageClass

from benchmarks.harness import duration, timed
from benchmarks.operations import OPERATIONS, Operation
from benchmarks.scene import FILES_PER_SIZE, Scene
from tests.daemons import BIN
from trajcache import v1
from trajcache.cli.commands import COMMANDS
from trajcache.cli.frame import trajctl

_INTERFACES = ("gRPC", "Python", "trajctl")
# The growth that passes for flat and for tenfold. The daemon's background work adds a little to any call.
_MOST_GROWTH = (2, 15)
_NOISE_SECONDS = 0.003


class Cost(NamedTuple):
    seconds: float
    daemon_cpu: float
    caller_cpu: float


Costs = dict[str, Cost]


@cache
def _methods() -> dict[str, Any]:
    modules = (each.name for each in pkgutil.iter_modules(v1.__path__) if each.name.endswith("_pb2"))
    files = (import_module(f"{v1.__name__}.{name}").DESCRIPTOR for name in modules)
    services = (service for file in files for service in file.services_by_name.values())
    return {method.name: method for service in services for method in service.methods}


def _commands() -> Iterator[str]:
    context = click.Context(trajctl)
    for name in (name for section in COMMANDS.values() for name in section):
        subcommands = getattr(trajctl.get_command(context, name), "commands", None)
        yield from [f"{name} {each}" for each in subcommands] if subcommands else [name]


def without_rows(operations: list[Operation]) -> list[str]:
    """The RPCs and commands that none of these times."""
    rpcs = _methods().keys() - {each.rpc for each in operations}
    commands = (
        name
        for name in _commands()
        if not any(f"{each.command} ".startswith(f"{name} ") for each in operations)
    )
    return [*sorted(rpcs), *(f"trajctl {name}" for name in commands)]


def _raw_call(
    channel: grpc.Channel, operation: Operation, scene: Scene, fresh: object
) -> Callable[[], object]:
    method, fields = _methods()[operation.rpc], operation.request(scene, fresh)
    request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    shape = "_".join(
        "stream" if each else "unary" for each in (method.client_streaming, method.server_streaming)
    )
    path = f"/{method.containing_service.full_name}/{method.name}"
    call = getattr(channel, shape)(path, request.SerializeToString, reply.FromString)
    sent = iter([request(**each) for each in fields]) if isinstance(fields, list) else request(**fields)
    grpc.channel_ready_future(channel).result(60)
    return lambda: list(call(sent)) if method.server_streaming else call(sent)


def _run_command(scene: Scene, words: list[str]) -> None:
    daemon = scene.daemon
    if words[0] == "forward":  # until it has printed its address
        with subprocess.Popen([BIN / "trajctl", *words], env=daemon.env, stdout=subprocess.PIPE) as forward:
            assert forward.stdout and forward.stdout.readline()
            forward.terminate()
        return
    if words != ["serve"]:
        daemon.trajctl(*words, cwd=scene.folder, stdin=subprocess.DEVNULL)
        return
    with daemon.log.open("ab") as log:
        command = [BIN / "trajctl", "serve", *daemon.options]
        daemon.process = subprocess.Popen(command, env=daemon.own_env, stderr=log)
    while not (daemon.store / "address").exists():
        assert daemon.process.poll() is None, daemon.log.read_text()
        time.sleep(0.005)
    scene.client.tags()


def _cpu_seconds(pid: int) -> tuple[float, float]:
    """Of that process, and of this one with the commands that it has run."""
    children, theirs = resource.getrusage(resource.RUSAGE_CHILDREN), 0.0
    with suppress(OSError):
        theirs = time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid makes it
    return theirs, time.process_time() + children.ru_utime + children.ru_stime


def _cost(scene: Scene, operation: Operation, interface: str) -> Cost:
    fresh = operation.fresh(scene)
    with grpc.insecure_channel(scene.daemon.address, [("grpc.max_receive_message_length", -1)]) as channel:
        if interface == "gRPC":
            work = _raw_call(channel, operation, scene, fresh)
        elif interface == "Python" and operation.python:
            work = partial(operation.python, scene, fresh)
        else:
            work = partial(_run_command, scene, shlex.split(operation.command.format(s=scene, x=fresh)))
        before = _cpu_seconds(pid := scene.daemon.process.pid)
        seconds = timed(work)
        after = _cpu_seconds(pid)
    return Cost(seconds, max(0, after[0] - before[0]), after[1] - before[1])


def _measure(size: int, operations: list[Operation]) -> list[Costs]:
    def best(operation: Operation, interface: str) -> Cost:
        samples = [_cost(scene, operation, interface) for _ in range(operation.runs)]
        return Cost(*map(min, zip(*samples, strict=True)))

    with ExitStack() as cleanup:
        scene = Scene(size, cleanup)
        return [
            {
                name: best(each, name)
                for name, offered in zip(_INTERFACES, (each.rpc, each.python, each.command), strict=True)
                if offered
            }
            for each in operations
        ]


def _growth(small: Costs, large: Costs) -> float:
    return max(
        after / (before + _NOISE_SECONDS) if after > before + _NOISE_SECONDS else 1
        for name in small
        for before, after in zip(small[name][1:], large[name][1:], strict=True)
    )


@click.command(help=__doc__)
@click.option("--size", default=100, show_default=True, help="The steps in the small store's history.")
@click.argument("labels", nargs=-1)
def main(size: int, labels: tuple[str, ...]) -> None:
    if missing := without_rows(OPERATIONS):
        sys.exit(f"benchmarks/operations.py has no row for {', '.join(missing)}")
    operations = [each for each in OPERATIONS if each.label.startswith(labels or "")]
    click.echo(
        f"{size:,} → {size * 10:,} steps, tags, pins and records; {FILES_PER_SIZE} times as many files and branches"
    )
    click.echo(f"\n| Work | {' | '.join(_INTERFACES)} | Grows with | CPU |\n|---|---|---|---|---|---|")
    too_steep = False
    for each, small, large in zip(
        operations, _measure(size, operations), _measure(size * 10, operations), strict=True
    ):
        cells = [
            f"{duration(small[name].seconds)} → {duration(large[name].seconds)}" if name in small else ""
            for name in _INTERFACES
        ]
        growth = _growth(small, large)
        too_steep |= (is_steep := growth > _MOST_GROWTH[bool(each.job)])
        row = (each.label, *cells, each.job or "nothing", f"{growth:.1f}x{', TOO STEEP' * is_steep}")
        click.echo(f"| {' | '.join(row)} |")
    sys.exit(too_steep)


if __name__ == "__main__":
    main()
