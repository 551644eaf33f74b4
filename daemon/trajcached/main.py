"""The `trajcached` command: take the store, serve, and stop cleanly."""

import faulthandler
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import click
import trio
from msgspec.structs import replace

from trajcache import __version__
from trajcache.endpoint.locations import SYSTEM_SOCKET, socket_path
from trajcache.errors import InvalidInput, TrajCacheError
from trajcached.assembly import assemble
from trajcached.base.config import Config
from trajcached.base.listener import AlreadyRunning, Listener, lock_store
from trajcached.rpc.server import Servers
from trajcached.space.reserve import Reserve
from trajcached.supervisor import Supervisor, logs_to_journal, start_logging
from trajfs.mounts.kernel import use_one_heap

F = TypeVar("F", bound=Callable[..., Any])

_log = logging.getLogger(__name__)
_SYSTEM_STORE = Path("/var/lib/trajcache")
_EXIT_STATUSES: dict[type, int] = {InvalidInput: 2, AlreadyRunning: 3}
_CLOSING_SECONDS = 120


async def run(config: Config, listener: Listener, supervisor: Supervisor, *, clean_up: bool) -> None:
    credentials = None
    if listener.tcp:
        from trajcached.rpc.credentials import Credentials

        credentials = Credentials(config)
    lock_store(config.store)
    reserve = Reserve(config.store)
    reserve.release_if_needed(to_start=True)
    listener.lock()
    config = replace(config, mounts=listener.make_mounts_folder(config.mounts))
    address_file = config.store / "address"
    address_file.unlink(missing_ok=True)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals, ExitStack() as cleanup:
        supervisor.tell(STATUS="opening the store")
        parts, tasks = assemble(config, listener.socket.parent, reserve, cleanup)
        parts.user_mounts.recover()
        reserve.refill()
        if clean_up:
            return
        monitor = parts.monitor
        if config.metrics:
            from trajcached.admin.metrics import serve_metrics

            serve_metrics(monitor, config.metrics)
        servers = Servers(parts, listener, credentials)
        # Callers that come before the servers start wait in the socket's queue.
        address_file.with_suffix(".new").write_text(listener.address + "\n", errors="surrogateescape")
        address_file.with_suffix(".new").rename(address_file)
        patience = trio.CancelScope()
        async with trio.open_nursery() as nursery:
            servers.start()
            for task in tasks:
                nursery.start_soon(task)
            nursery.start_soon(_heed, signals, parts.stopping, patience)
            places = " and ".join((listener.address, *listener.tcp))
            _log.info("serving %s on %s with the %s driver", config.store, places, monitor.driver)
            supervisor.tell(READY=1, STATUS=monitor.summary())
            nursery.start_soon(supervisor.keep_watch, monitor.summary)
            gc.freeze()
            # By default, a step that writes a few hundred files would be interrupted by several collections.
            gc.set_threshold(20_000)

            try:
                await parts.stopping.wait()
                supervisor.tell(
                    STOPPING=1, EXTEND_TIMEOUT_USEC=int(config.drain_seconds + _CLOSING_SECONDS) * 10**6
                )
                _log.info("stopping, with %d steps to finish", monitor.unfinished_steps)
                address_file.unlink(missing_ok=True)
                patience.deadline = trio.current_time() + config.drain_seconds
                with patience:
                    await servers.drain()
            finally:
                # Also when a task has failed. Python waits for gRPC's threads at exit, and each open stream has one.
                with trio.CancelScope(shield=True):
                    await servers.stop()
            nursery.cancel_scope.cancel()
        await parts.rollouts.close()
    _log.info("stopped")


async def _heed(signals: AsyncIterator[int], stopping: trio.Event, patience: trio.CancelScope) -> None:
    """The first signal starts the drain, and a second one cuts it short."""
    await anext(signals)
    stopping.set()
    await anext(signals)
    patience.cancel()


def settings_of(file: Path | None, options: dict[str, Any], *, system: bool) -> tuple[Config, Listener]:
    """`options` already has the variables, where the command line was silent."""
    settings: dict[str, Any] = {"store": _SYSTEM_STORE} if system else {}
    if file:
        from trajcached.base.config_file import read_settings

        settings |= read_settings(Path(os.path.expanduser(file)))
    config = Config(**settings | {name: value for name, value in options.items() if value})
    config = replace(config, store=Path(os.path.expanduser(config.store)).resolve())
    return config, Listener.of(config, Path(SYSTEM_SOCKET if system else socket_path(config.store)))


class _Address(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]  # a path may hold spaces


def _option(name: str, variable: str, metavar: str, help: str, **details: Any) -> Callable[[F], F]:
    return click.option(name, envvar=variable, show_envvar=True, metavar=metavar, help=help, **details)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@_option("--store", "TRAJCACHE_STORE", "DIR", "Where everything is kept.", type=Path)
@_option(
    "--listen",
    "TRAJCACHE_ADDRESS",
    "ADDRESS",
    "unix:PATH, or HOST:PORT, which needs [tls] settings. May be repeated.",
    type=_Address(),
    multiple=True,
)
@_option(
    "--driver",
    "TRAJCACHE_DRIVER",
    "auto|overlay|fuse",
    "How states are mounted.",
    type=click.Choice(["auto", "overlay", "fuse"]),
)
@_option("--annotations", "TRAJCACHE_ANNOTATIONS", "FILE", "Tool definitions.", type=Path)
@_option("--remote", "TRAJCACHE_REMOTE", "URL", "An object store to share states through.")
@_option("--metrics", "TRAJCACHE_METRICS", "[HOST:]PORT", "Serve Prometheus metrics; the host is 127.0.0.1.")
@_option("--criu", "TRAJCACHE_CRIU", "PROGRAM", "The CRIU that takes checkpoints.")
@_option("--config", "TRAJCACHE_CONFIG", "FILE", "Settings, in TOML. Options and variables win.", type=Path)
@click.option("--system", is_flag=True, help=f"Default to {_SYSTEM_STORE} and {SYSTEM_SOCKET}.")
@click.option("--clean-up", is_flag=True, help="Clear a dead daemon's mounts, keep their writes, and exit.")
@click.version_option(__version__, message="trajcached %(version)s")
def main(config: Path | None, system: bool, clean_up: bool, **options: Any) -> None:
    """Name, cache, branch and mount sandbox states."""
    # systemd says so when the daemon has stopped by itself, and has left nothing.
    if clean_up and os.environ.get("SERVICE_RESULT") == "success":
        return
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A thread that is busy with an import would otherwise keep a lookup waiting 5 ms for each of its turns.
    sys.setswitchinterval(0.0005)
    use_one_heap()
    # The watchdog's SIGABRT then logs where each thread was.
    faulthandler.enable()
    supervisor = Supervisor()
    try:
        settings, listener = settings_of(config, options, system=system)
        start_logging(settings.log_level)
        if not clean_up or (settings.store / "format").exists():
            trio.run(lambda: run(settings, listener, supervisor, clean_up=clean_up))
    except (TrajCacheError, OSError) as error:
        supervisor.tell(STATUS=error)
        click.echo(f"{'<3>' if logs_to_journal() else ''}trajcached: {error}", err=True)
        sys.exit(_EXIT_STATUSES.get(type(error), 1))
