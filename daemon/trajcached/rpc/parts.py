"""What the calls are translated into."""

from pathlib import Path
from typing import TYPE_CHECKING

import trio

from trajcached.admin.monitor import Monitor
from trajcached.base.config import Config
from trajcached.base.waiting import Admission
from trajcached.cache.calls import Calls
from trajcached.cache.database import Database
from trajcached.cache.tool_file import ToolFile
from trajcached.execution.engine import Engine
from trajcached.fleet.keys import Keys
from trajcached.host.fingerprint import Fingerprints
from trajcached.operations.audit import Auditor
from trajcached.operations.forks import Forks
from trajcached.operations.imports import Imports
from trajcached.operations.labels import Labels
from trajcached.operations.lookups import Lookups
from trajcached.operations.memory_images import MemoryImages
from trajcached.operations.processes import Processes
from trajcached.operations.recipes import Recipes
from trajcached.operations.rollouts import Rollouts
from trajcached.operations.targets import Targets
from trajcached.operations.user_mounts import UserMounts
from trajcached.records.book import RecordBook
from trajcached.records.export import Exporter
from trajcached.records.verifiers import Verifiers
from trajcached.space.maintenance import Maintenance

if TYPE_CHECKING:
    from trajcached.fleet.transfers import Transfers


class Parts(Database, frozen=True, kw_only=True):
    """`transfers` is None without a remote. Setting `stopping` stops the daemon."""

    config: Config
    scratch: Path
    stopping: trio.Event
    admission: Admission
    fingerprints: Fingerprints
    calls: Calls
    tool_file: ToolFile
    engine: Engine
    targets: Targets
    lookups: Lookups
    labels: Labels
    recipes: Recipes
    rollouts: Rollouts
    forks: Forks
    processes: Processes
    auditor: Auditor
    imports: Imports
    user_mounts: UserMounts
    memory_images: MemoryImages
    records: RecordBook
    verifiers: Verifiers
    exporter: Exporter
    maintenance: Maintenance
    keys: Keys
    transfers: "Transfers | None"
    monitor: Monitor
