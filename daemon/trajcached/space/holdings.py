"""Everything that takes space in a store, or keeps something in it."""

from trajcached.base.config import Config
from trajcached.cache.calls import Calls
from trajcached.cache.database import Database
from trajcached.execution.containers import Containers
from trajcached.execution.disk_guard import DiskGuard
from trajcached.execution.engine import Engine
from trajcached.operations.rollouts import Rollouts
from trajcached.operations.user_mounts import UserMounts
from trajcached.records.book import RecordBook
from trajcached.space.notes import Notes
from trajfs.mounts import Mounter


class Holdings(Database, frozen=True):
    config: Config
    mounter: Mounter
    records: RecordBook
    calls: Calls
    engine: Engine
    containers: Containers
    disk_guard: DiskGuard
    rollouts: Rollouts
    user_mounts: UserMounts
    notes: Notes
