"""trajctl measure: what caching would save on a set of rollouts."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import get_args

import click
from msgspec.structs import asdict, replace

from trajcache.actions import Reuse
from trajcache.cli.frame import Session, command, complete_target
from trajcache.errors import InvalidInput
from trajcache.measure.density import Density, measure_density
from trajcache.measure.replay import Replay, Replayer
from trajcache.measure.workloads import WORKLOADS, synthetic_rollouts, workload_toolbox
from trajcache.text.display import counted, seconds_text
from trajcache.tools import Toolbox
from trajcache.trajectories import NotATrajectory, Trajectory, read_trajectories

_SUFFIXES = (".json", ".jsonl", ".traj")


@command()
@click.argument("paths", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--annotations",
    metavar="FILE",
    type=click.Path(path_type=Path),
    envvar="TRAJCACHE_ANNOTATIONS",
    help="The claims of your tools, or an MCP tool list.",
)
@click.option("--same-task", is_flag=True, help="Compare all rollouts, whatever their first message.")
@click.option(
    "--workload", "workloads", type=click.Choice(list(WORKLOADS)), multiple=True, help="A synthetic one."
)
@click.option(
    "--rollouts", type=click.IntRange(1, 100_000), metavar="N", default=32, help="Per synthetic workload."
)
@click.option("--replay", metavar="STATE", shell_complete=complete_target, help="Run the rollouts from here.")
@click.option("--reuse", type=click.Choice(get_args(Reuse)), help="The policy to replay under.")
@click.option("--cwd", metavar="DIR", default="", help="Where replayed steps run.")
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), metavar="S", default=300, help="Per step."
)
def measure(
    session: Session,
    paths: tuple[Path, ...],
    annotations: Path | None,
    same_task: bool,
    workloads: tuple[str, ...],
    rollouts: int,
    replay: str | None,
    reuse: Reuse | None,
    cwd: str,
    timeout: float,
) -> None:
    """Estimate what caching would save on your trajectories, or with none, on four synthetic workloads.

    Reads ATIF, OpenAI messages, mini-swe-agent, SWE-agent, OpenHands, Claude Code and Codex files. Nothing is
    run, and no daemon is needed, without --replay. Replayed steps have no network.

    Examples:
      trajctl measure
      trajctl measure runs/ --annotations examples/agent-tools.json
      trajctl measure runs/ --replay base --reuse first
    """
    if replay is None and (reuse or cwd):
        raise click.UsageError("--reuse and --cwd need --replay")
    subjects: list[tuple[str, list[Trajectory], Toolbox, bool]] = []
    if paths:
        toolbox = session.client.toolbox() if replay and not annotations else Toolbox.load(annotations)
        own = [replace(each, task="") if same_task else each for each in _read(session, paths, toolbox)]
        subjects.append(("your trajectories", own, toolbox, False))
    for name in dict.fromkeys(workloads or (() if paths else WORKLOADS)):
        subjects.append((name, synthetic_rollouts(name, rollouts), workload_toolbox(), True))
    densities = [measure_density(*subject) for subject in subjects]
    replays: list[Replay] = []
    if replay is not None:
        replayer = Replayer(session.client, replay, reuse, timeout, os.fsencode(cwd))
        for name, trajectories, toolbox, _ in subjects:
            with session.progress(f"replaying {name}") as update:
                replays.append(replayer.replay(trajectories, toolbox, update))
    reports = [
        asdict(each) | {"replay": replays[at] if replays else None} for at, each in enumerate(densities)
    ]
    session.answer({"reports": reports}, *_lines(densities, replays))
    for advice in _advice(densities, replays, reuse):
        session.note(advice)


def _read(session: Session, paths: Sequence[Path], toolbox: Toolbox) -> list[Trajectory]:
    """A folder holds other JSON too, so there a file of another kind is passed over."""
    files: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        inside = path.is_dir()
        found = [each for each in path.rglob("*") if each.suffix.lower() in _SUFFIXES and each.is_file()]
        for file in sorted(found) if inside else [path]:
            files.setdefault(Path(os.path.realpath(file)), (file, inside))
    by_file: dict[Path, list[Trajectory]] = {}
    others: dict[Path, NotATrajectory] = {}
    with session.progress("reading") as update:
        for done, (real, (file, _)) in enumerate(files.items()):
            update(file.name, done, len(files))
            try:
                by_file[real] = read_trajectories(file, toolbox, outputs=False)
            except NotATrajectory as error:
                others[real] = error.with_traceback(None)
    for part in {part for each in chain(*by_file.values()) for part in each.includes}:
        by_file.pop(part, None)
        others.pop(part, None)
    for real, refusal in others.items():
        if not files[real][1]:
            raise refusal
    if not (trajectories := list(chain(*by_file.values()))):
        raise InvalidInput(f"{paths[0]}: holds no trajectory in a {', '.join(_SUFFIXES)} file")
    if others:
        example = files[next(iter(others))][0]
        session.note(f"passed over {len(others):,} files that are not trajectories, such as {example}")
    if empty := [each for each in trajectories if not each.calls]:
        session.note(
            f"no call that reaches a sandbox was recognized in {counted(len(empty), 'rollout')}, "
            f"such as {empty[0].source} (read as {empty[0].format})"
        )
    if partial := [each for each in trajectories if each.missing]:
        session.note(
            f"read only part of {counted(len(partial), 'rollout')}: {partial[0].source} refers to "
            f"{partial[0].missing[0][:200]!r}, which is not in or beneath its folder"
        )
    if len(formats := sorted({each.format for each in trajectories})) > 1:
        session.note(f"read {', '.join(formats)}; a rollout that was saved in two formats counts twice")
    return trajectories


def _density_column(density: Density) -> dict[str, str]:
    rules = density.rules
    return {
        "": density.name,
        "source": "synthetic" if density.synthetic else "recorded",
        "tasks": f"{density.tasks:,}",
        "rollouts": f"{density.rollouts:,}",
        "calls": f"{density.calls:,}",
        "annotated": f"{density.annotated_share:.0%}",
        "canonical length": f"{density.canonical_length:.0%}",
        "  reads dropped": f"{rules.read:.0%}",
        "  repeats collapsed": f"{rules.repeat:.0%}",
        "  inverses cancelled": f"{rules.inverse:.0%}",
        "calls reordered": f"{rules.reorder:.0%}",
        "orderings per name (log10)": f"{density.log10_orderings:.1f}",
        "distinct histories": f"{density.histories:,}",
        "distinct names": f"{density.names:,}",
    }


def _replay_column(replay: Replay) -> dict[str, str]:
    return {
        "steps replayed": f"{replay.steps:,}",
        "time with no cache": seconds_text(replay.seconds),
        "TrajCache hits": f"{replay.hits:,}",
        "  time saved": seconds_text(replay.seconds_saved),
        "exact-prefix hits": f"{replay.prefix_hits:,}",
        "  time saved ": seconds_text(replay.prefix_seconds_saved),
        "  wrong among them": f"{replay.prefix_wrong:,}",
    }


def _lines(densities: list[Density], replays: list[Replay]) -> Iterator[str]:
    columns = [_density_column(density) for density in densities]
    for column, replay in zip(columns, replays, strict=False):
        column.update(_replay_column(replay))
    widths = [max(map(len, column.values())) + 2 for column in columns]
    for label in columns[0]:
        yield label.ljust(26) + "".join(
            each[label].rjust(width) for each, width in zip(columns, widths, strict=True)
        )


def _advice(densities: list[Density], replays: list[Replay], reuse: Reuse | None) -> Iterator[str]:
    for density in densities:
        if not density.synthetic and density.undeclared_tools:
            busiest = [
                f"{tool[:40]} ({calls:,})" for tool, calls in list(density.undeclared_tools.items())[:5]
            ]
            yield f"calls that no annotation covers: {', '.join(busiest)}"
        if density.tasks == density.rollouts > 1:
            yield "each rollout has a task of its own, so none are compared; --same-task compares them all"
    if any(density.synthetic for density in densities):
        yield "synthetic workloads are made up: they show how the rules behave and measure no real benchmark"
    for replay in replays:
        for cause, calls in list(replay.not_run.items())[:5]:
            yield f"{calls:,} calls were not replayed, as rollouts stopped at: {cause}"
        if unlike := replay.exit_codes_unlike_recorded:
            yield f"{unlike:,} steps exited otherwise than recorded; check the state and --cwd"
    if reuse is None and any(replay.hits < replay.prefix_hits for replay in replays):
        yield "by default only plain commands are reused; --reuse first trusts any run, as exact-prefix does"
