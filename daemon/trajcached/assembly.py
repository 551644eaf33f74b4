"""Builds all the parts of one daemon, from the bottom up, and gives each what it needs."""

import shutil
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import asdict

from trajcache.tools import Toolbox
from trajcached.admin.meter import Meter
from trajcached.admin.monitor import Monitor
from trajcached.base.config import Config
from trajcached.base.sampling import Sample
from trajcached.base.waiting import Admission, FairLimiter, in_thread, repeat
from trajcached.cache.calls import Calls
from trajcached.cache.database import Database
from trajcached.cache.remote import Remote
from trajcached.cache.tool_file import ToolFile
from trajcached.execution.checkpoints import Checkpoints
from trajcached.execution.containers import Containers
from trajcached.execution.disk_guard import DiskGuard
from trajcached.execution.engine import Engine, StepHit
from trajcached.execution.executor import Executor
from trajcached.execution.landings import Landings
from trajcached.execution.live_processes import LiveProcesses
from trajcached.execution.private_folder import PrivateFolder
from trajcached.execution.recorder import Recorder
from trajcached.fleet.checkpoint_signer import CheckpointSigner
from trajcached.fleet.keys import Keys
from trajcached.fleet.locations import Locations
from trajcached.host.fingerprint import Fingerprints
from trajcached.operations.audit import Auditor
from trajcached.operations.forks import Forks
from trajcached.operations.imports import Imports
from trajcached.operations.labels import Labels
from trajcached.operations.lookups import Lookups
from trajcached.operations.memory_images import MemoryImages
from trajcached.operations.processes import Processes
from trajcached.operations.recipes import RecipeHit, Recipes
from trajcached.operations.replay import Replayer
from trajcached.operations.rollouts import Rollouts
from trajcached.operations.targets import Targets
from trajcached.operations.user_mounts import UserMounts
from trajcached.records.book import RecordBook
from trajcached.records.export import Exporter
from trajcached.records.history import StoredHistory
from trajcached.records.verifiers import Verifiers
from trajcached.rpc.parts import Parts
from trajcached.sandbox import Sandboxes
from trajcached.sandbox.criu import Criu
from trajcached.sandbox.steps import Caps
from trajcached.space.budget import Budget
from trajcached.space.holdings import Holdings
from trajcached.space.maintenance import Maintenance
from trajcached.space.notes import Notes
from trajcached.space.reserve import Reserve
from trajcached.tables.ledger import Ledger
from trajfs.mounts import Mounter
from trajfs.store import Store

Task = Callable[[], Awaitable[None]]

_TIDY_SECONDS = 0.5


def assemble(
    config: Config, socket_folder: Path, reserve: Reserve, cleanup: ExitStack
) -> tuple[Parts, list[Task]]:
    """The parts, and the tasks that run for as long as the daemon does.

    Call it on the trio thread, with the store's lock. `cleanup` closes the parts, last first.
    """
    limits, toolbox = config.limits, Toolbox.load(config.annotations)

    # The one circle: the store reads through the remote, whose tables are in the store.
    def fetch_missing(key: bytes) -> None:
        assert member is not None
        member.contents.fetch(key)

    store = Store(
        config.store,
        fetch_missing=fetch_missing if config.remote else None,
        is_remote=lambda key: locations.has(key),
    )
    cleanup.callback(store.close)
    ledger = Ledger(store)
    cleanup.callback(ledger.close)
    db = Database.of(store, ledger, toolbox, config.events_kept)
    locations: Locations = Locations(store)
    keys, member = Keys(db, has_remote=bool(config.remote)), None
    scratch = config.store / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)

    # Sandboxes come before other processes: under cgroup v2 they may move the daemon, which must then be alone.
    mounts_folder = config.mounts or socket_folder / "mounts"
    hidden = [config.store, socket_folder, mounts_folder, *map(Path, config.hidden_folders)]
    sandboxes = Sandboxes(config.store / "sandboxes", hidden)
    cleanup.callback(sandboxes.close)
    if config.remote:
        from trajcached.fleet.member import Member

        member = Member(db, config, keys, locations)
    remote = member or Remote()
    mounter = Mounter(store, config.store / "layers", config.driver)
    cleanup.callback(mounter.close)
    fingerprints = Fingerprints(config.label, hidden)
    cleanup.callback(fingerprints.close)

    limiter, admission = FairLimiter(limits.running_steps), Admission()
    step_hits, recipe_hits = Sample[StepHit](config.shadow_rate), Sample[RecipeHit](config.shadow_rate)
    calls, private = Calls(ledger, db.quarantine, config), PrivateFolder(config.store / "private")
    recorder = Recorder(db, fingerprints, remote)
    criu = Criu(config.criu)
    cleanup.callback(criu.close)
    signer, ceiling = CheckpointSigner(keys, config.checkpoint_keys), Caps.of(limits.step_caps())
    checkpoints = Checkpoints(store, db.graph, criu, sandboxes, fingerprints, signer, ceiling)
    containers = Containers(store, mounter, sandboxes, checkpoints, limits)
    disk_guard = DiskGuard(containers, config)
    landings = Landings(db.graph, recorder, containers, checkpoints)
    live = LiveProcesses(db.graph, recorder, containers, checkpoints, landings)
    executor = Executor(store, calls, recorder, containers, fingerprints, disk_guard, landings, live)
    engine = Engine(
        db, calls, executor, live, containers, fingerprints, remote, limiter, admission, step_hits, scratch
    )

    rollouts = Rollouts(db, private, engine, live, containers)
    targets = Targets(db, remote, rollouts.catch_up)
    recipes = Recipes(db, targets, engine, remote, recipe_hits, checkpoints)
    auditor = Auditor(db, calls, targets, engine, recipes)
    forks = Forks(db, engine, containers, Replayer(db, calls, engine, executor, containers), rollouts)
    user_mounts = UserMounts(db, calls, mounter, recorder, engine, rollouts, admission, mounts_folder)

    book = RecordBook(ledger, db.events, db.branches)
    history = partial(StoredHistory, store, db.graph, db.index, db.branches, private, book, calls)
    holdings = Holdings(
        **asdict(db),
        config=config,
        mounter=mounter,
        records=book,
        calls=calls,
        engine=engine,
        containers=containers,
        disk_guard=disk_guard,
        rollouts=rollouts,
        user_mounts=user_mounts,
        notes=Notes(db),
    )
    budget, monitor = Budget(holdings, reserve, limiter, admission), Monitor(holdings, limiter, Meter())
    tool_file = ToolFile(config.annotations, db.quarantine)
    tasks: list[Task] = [
        tool_file.watch,
        partial(auditor.run, step_hits),
        partial(auditor.run, recipe_hits),
        partial(repeat, "tidying the branches", _TIDY_SECONDS, partial(_tidy, rollouts, checkpoints)),
        partial(repeat, "flushing the ledger", _TIDY_SECONDS, partial(_flush, db)),
        budget.watch,
        partial(repeat, "guarding the disk", 0, disk_guard.watch),
        monitor.keep_counts,
        reserve.keep_filled,
    ]
    transfers = None
    if member:
        from trajcached.fleet.transfers import Transfers

        transfers = Transfers(db, member, targets, recipes, engine, admission)
        tasks.append(partial(member.run, budget))
    parts = Parts(
        **asdict(db),
        config=config,
        scratch=scratch,
        stopping=trio.Event(),
        admission=admission,
        fingerprints=fingerprints,
        calls=calls,
        tool_file=tool_file,
        engine=engine,
        targets=targets,
        lookups=Lookups(db, targets, engine, rollouts, remote),
        labels=Labels(db, engine),
        recipes=recipes,
        rollouts=rollouts,
        forks=forks,
        processes=Processes(rollouts, engine, live, containers),
        auditor=auditor,
        imports=Imports(db, engine, admission, fingerprints, scratch, limits.import_caps()),
        user_mounts=user_mounts,
        memory_images=MemoryImages(db, engine, fingerprints, checkpoints),
        records=book,
        verifiers=Verifiers(db.branches, book, engine, rollouts, history),
        exporter=Exporter(targets, history),
        maintenance=Maintenance(holdings, budget),
        keys=keys,
        transfers=transfers,
        monitor=monitor,
    )
    return parts, tasks


async def _tidy(rollouts: Rollouts, checkpoints: Checkpoints) -> None:
    await rollouts.tidy()
    if checkpoints.needs_tidying:
        await in_thread(lambda _: checkpoints.tidy())


async def _flush(db: Database) -> None:
    def flush(_: object) -> None:
        try:
            db.events.trim()
        finally:
            db.ledger.flush()

    if db.ledger.has_unflushed:
        await in_thread(flush)
