"""Folders, tars and container images become states. Objects go into a batch, and the caller commits it."""

from trajfs.importing.job import FIXED_TIME_NS, ImportLimits, Progress
from trajfs.importing.registry import import_reference, resolve_reference
from trajfs.importing.sources import import_path

__all__ = [
    "FIXED_TIME_NS",
    "ImportLimits",
    "Progress",
    "import_path",
    "import_reference",
    "resolve_reference",
]
