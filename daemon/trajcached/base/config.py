"""The daemon's settings, and their defaults. systemd/trajcached.toml explains each.

In a file, a setting whose name ends in _bytes, _seconds or _days may also be text with a unit.
"""

import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from trajcache.actions import Limits, Reuse
from trajcache.endpoint.locations import store_folder
from trajfs.importing import ImportLimits

Positive = Annotated[int, Meta(gt=0, le=2**62)]
_CENTURY_DAYS = 36_500
_IMPORT = ImportLimits()


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class DaemonLimits(Struct, frozen=True):
    """The first five cap each step."""

    timeout_seconds: Annotated[float, Meta(gt=0, le=_CENTURY_DAYS * 86_400)] = 6 * 3600
    memory_bytes: Positive = field(default_factory=lambda: _physical_memory() * 3 // 4)
    processes: Positive = 8192
    written_bytes: Positive = 100 << 30
    output_bytes: Positive = 1 << 30
    running_steps: Positive = field(default_factory=lambda: max(16, 4 * len(os.sched_getaffinity(0))))
    live_branches: Positive = 512
    idle_mounts: Annotated[int, Meta(ge=0, le=2**62)] = 256
    idle_sandboxes: Annotated[int, Meta(ge=0, le=2**62)] = 32
    recipe_steps: Positive = 100_000
    import_entries: Positive = _IMPORT.entries
    import_bytes: Positive = _IMPORT.data_bytes
    import_metadata_bytes: Positive = _IMPORT.metadata_bytes

    def step_caps(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.__struct_fields__ if name != "cpus"})

    def import_caps(self) -> ImportLimits:
        return ImportLimits(self.import_entries, self.import_bytes, self.import_metadata_bytes)


class Tls(Struct, frozen=True):
    """What a TCP listener needs. A caller must pass each of `token_file` and `client_ca` that is set."""

    certificate: Path | None = None
    key: Path | None = None
    token_file: Path | None = None
    client_ca: Path | None = None


class Config(Struct, frozen=True):
    store: Path = field(default_factory=lambda: Path(store_folder()))
    listen: tuple[str, ...] = ()
    socket_group: str = ""
    mounts: Path | None = None
    metrics: str = ""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 30
    driver: Literal["auto", "overlay", "fuse"] = "auto"
    annotations: Path | None = None
    label: str = ""
    hidden_folders: tuple[Annotated[str, Meta(pattern="^/[^\0]*$")], ...] = ()
    reuse: Reuse = "safe"
    shadow_rate: Annotated[float, Meta(ge=0, le=1)] = 0.02
    # A bare 50 that was meant as gigabytes would evict everything.
    disk_budget_bytes: Annotated[int, Meta(ge=10**6, le=2**62)] | None = None
    retention_days: Annotated[float, Meta(ge=0, le=_CENTURY_DAYS)] = 7
    remote: str = ""
    auto_push: bool = False
    lease_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 15
    remote_retry_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 60
    criu: Annotated[str, Meta(min_length=1)] = "criu"
    checkpoint_keys: tuple[Annotated[str, Meta(pattern="^ed25519-[0-9a-f]{64}$")], ...] = ()
    events_kept: Positive = 100_000
    limits: DaemonLimits = field(default_factory=DaemonLimits)
    tls: Tls = field(default_factory=Tls)
