"""`python -m trajcache.adapters.minisweagent`: run or reward a batch, or continue a trajectory."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

import click
from minisweagent.config import get_config_from_spec
from minisweagent.utils.serialize import recursive_merge

from trajcache.adapters.minisweagent.continuing import continued
from trajcache.adapters.minisweagent.recording import record_report
from trajcache.errors import TrajCacheError


@click.group()
def main() -> None:
    """Run mini-swe-agent on TrajCache."""


@main.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def swebench(context: click.Context, arguments: tuple[str, ...]) -> None:
    """`mini-extra swebench`, with each instance in its own image."""
    from trajcache.adapters.minisweagent import batch

    batch.main(list(arguments), context.command_path)


@main.command()
@click.argument("output", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("report", type=click.Path(path_type=Path))
def rewards(output: Path, report: Path) -> None:
    """Record SWE-bench's evaluation REPORT as the rewards of the batch in OUTPUT, and print them."""
    try:
        for instance, reward in record_report(output, report):
            click.echo(f"{instance} {reward}")
    except TrajCacheError as error:
        raise click.ClickException(str(error)) from None


@main.command("continue")
@click.argument("trajectory", type=click.Path(path_type=Path))
@click.option("--turn", type=click.IntRange(0), help="The turns to keep. By default, all that finished.")
@click.option("-n", "ways", type=click.IntRange(1), default=1, help="How many continuations to run at once.")
@click.option(
    "-c", "--config", "specs", multiple=True, help="A file or KEY=VALUE to merge over the saved config."
)
def go_on(trajectory: Path, turn: int | None, ways: int, specs: tuple[str, ...]) -> None:
    """Continue TRAJECTORY, and print the path and exit status of each new one, which is saved beside it."""
    stem = trajectory.name.removesuffix(".json").removesuffix(".traj")
    paths = (trajectory.with_name(f"{stem}.{number}.traj.json") for number in count(1))
    try:
        config = recursive_merge({}, *map(get_config_from_spec, specs))

        def run(path: Path) -> str:
            agent = continued(
                trajectory, turn, config=recursive_merge(config, {"agent": {"output_path": path}})
            )
            try:
                return f"{path} {agent.run()['exit_status']}"
            finally:
                agent.env.cleanup()

        with ThreadPoolExecutor(ways) as pool:
            for line in pool.map(run, islice((path for path in paths if not path.exists()), ways)):
                click.echo(line)
    except (TrajCacheError, FileNotFoundError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main(prog_name="python -m trajcache.adapters.minisweagent")
