"""trajctl stats and service."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import click

from trajcache.cli.actions import job_options
from trajcache.cli.frame import Session, command, group
from trajcache.cli.installing import Service
from trajcache.client.services.admin import Admin, RolloutStats, Stats
from trajcache.errors import InvalidInput
from trajcache.text.display import counted, seconds_text, size_text
from trajcache.text.quantities import parse_duration


def _moment_option(context: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    # A bare number might be a year, or seconds since 1970.
    with suppress(InvalidInput, OverflowError):
        if text.strip()[-1:].isalpha():
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text.removesuffix("ago")))
    raise click.BadParameter(
        f'{text[:60]!r} is neither a time, such as "2027-01-31 09:00", nor an age, such as "2h"'
    )


@command()
@job_options
@click.option(
    "--since", metavar="WHEN", callback=_moment_option, help="From this time, or this long ago: 2h."
)
@click.option("--until", metavar="WHEN", callback=_moment_option, help="Up to this time, or this long ago.")
def stats(session: Session, job: str, task: str, since: datetime | None, until: datetime | None) -> None:
    """Show hits, misses by reason, time saved, divergences, load, disk and latencies.

    Counts cover the store's whole life. Latencies are the time inside the daemon, since it started.
    With a job, a task or a span of time, show what those rollouts ran and were spared.

    Examples:
      trajctl stats
      trajctl stats --job nightly --task django-11099
      trajctl stats --since 2h --json
    """
    admin = Admin(session.connection)
    if job or task or since or until:
        chosen = admin.rollout_stats(job=job, task=task, since=since, until=until)
        session.table(chosen, _rollout_rows(chosen))
    else:
        found = admin.stats()
        session.table(found, _rows(found))


def _rollout_rows(found: RolloutStats) -> Iterator[tuple[str, str]]:
    yield "rollouts", f"{found.rollouts:,}"
    yield "steps", f"{found.steps:,}"
    for name, work, verb in (
        ("executed", found.executed, "taking"),
        ("hits", found.hits, "saving"),
        ("set-up skipped", found.setup_skipped, "saving"),
        ("inherited by forks", found.inherited, "saving"),
    ):
        yield name, f"{counted(work.steps, 'step')}, {verb} {_long_time_text(work.seconds)}"
    yield "time saved", _long_time_text(found.saved_seconds)
    yield from (("not complete", why) for why in found.incomplete)


def _rows(found: Stats) -> Iterator[tuple[str, str]]:
    steps, disk = found.hits + found.misses, found.disk
    yield "hits", f"{found.hits:,}" + (f" ({found.hits / steps:.1%} of steps)" if steps else "")
    yield "misses", f"{found.misses:,}"
    for reason, count in found.miss_reasons.items():
        yield f"  {reason}", f"{count:,}"
    yield "recipes", f"{found.recipe_hits:,} reused, {found.recipe_misses:,} executed"
    yield "time saved", _long_time_text(found.saved_seconds)
    yield "time executing", _long_time_text(found.executed_seconds)
    yield "time checking and rebuilding", _long_time_text(found.overhead_seconds)
    yield "divergences", f"{found.divergences:,}"
    yield "quarantined tools", f"{found.quarantined_tools:,}"
    yield "steps", f"{found.running_steps:,} running, {found.queued_steps:,} queued"
    yield "live branches", f"{found.live_branches:,}"
    yield "mounts", f"{found.mounts:,} ({found.driver} driver)"
    used, budget, free = map(size_text, (disk.used_bytes, disk.budget_bytes, disk.free_bytes))
    yield "disk", f"{used} of a budget of {budget}; {free} free on the filesystem"
    yield "uptime", _long_time_text(found.uptime_seconds)
    for operation, latency in found.latencies.items():
        mean, slow = map(seconds_text, (latency.mean_seconds, latency.p99_seconds))
        yield f"latency: {operation}", f"mean {mean}, 99% within {slow}, of {latency.count:,}"


def _long_time_text(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return seconds_text(seconds)


@group()
def service(session: Session) -> None:
    """Run the daemon under systemd.

    Examples:
      sudo trajctl service install --group trajcache
      trajctl service install --user
    """


_scope = click.option(
    "--user/--system",
    default=lambda: os.geteuid() != 0,
    help="Whose service. Default: the system's for root.",
)
_root = click.option(
    "--root", metavar="DIR", help="Only touch the files, under this folder, as for an image."
)


@service.command()
@_scope
@click.option(
    "--group", "socket_group", metavar="NAME", help="Let this group use the daemon, and so act as root."
)
@click.option("--no-start", is_flag=True, help="Enable the service, but neither start nor restart it.")
@_root
def install(session: Session, user: bool, socket_group: str | None, no_start: bool, root: str | None) -> None:
    """Write the unit and a commented settings file, and start or restart the service.

    Settings that are there already are kept. `--store` goes into new ones.

    Examples:
      sudo trajctl service install --group trajcache --store /data/trajcache
      trajctl service install --user
    """
    installed = Service(user=user, root=root)
    installed.install(store=session.store, group=socket_group, start=not no_start)
    files = {"unit": installed.unit_file, "settings": installed.settings_file}
    session.answer(files, *files.values())
    if user:
        session.note("to keep it running while you are logged out, run `loginctl enable-linger`")
        if session.store:
            session.note("clients find that store through TRAJCACHE_STORE or --store")


@service.command()
@_scope
@_root
def uninstall(session: Session, user: bool, root: str | None) -> None:
    """Stop the service and remove its unit. The store and the settings stay.

    Examples:
      sudo trajctl service uninstall
    """
    installed = Service(user=user, root=root)
    removed = installed.uninstall()
    session.note(f"removed {installed.unit_file}" if removed else f"there is no {installed.unit_file}")
    session.answer({"removed": removed})


@service.command()
@click.argument("file", type=click.Choice(["unit", "settings"]))
@_scope
def show(session: Session, file: str, user: bool) -> None:
    """Print the unit or the commented settings, as `install` would write them.

    Examples:
      trajctl service show settings > trajcached.toml
    """
    shown = Service(user=user)
    text = shown.unit_text() if file == "unit" else shown.settings_text()
    session.answer({file: text}, *text.splitlines())
