"""An image holds a running keeper, so it can be restored only beside the very code that the keeper runs."""

import os
from pathlib import Path

from blake3 import blake3

from trajcache.hashing import Domain
from trajcached.sandbox import inside, seccomp
from trajcached.sandbox.criu.layout import Layout
from trajcached.sandbox.sandbox import Sandbox

_BUILD = Domain("keeper build")
# Read now, because an upgrade may replace them while the daemon runs.
_SOURCES = {path.name: path.read_bytes() for path in Path(inside.__file__).parent.glob("*.py")}
_digests: dict[tuple[int, ...], bytes] = {}


def keeper_build(sandbox: Sandbox) -> str:
    """Covers our own code, the system call filters, the Python that runs the keeper, and its libraries."""
    files = {path: _digest(link) for path, link in Layout(sandbox.link.pid).keeper_files().items()}
    return _BUILD.of(_SOURCES, seccomp.filters(), sorted(files.items()))[:16].hex()


def _digest(link: str) -> bytes:
    found = os.stat(link)
    identity = found.st_dev, found.st_ino, found.st_ctime_ns
    if identity not in _digests:
        _digests[identity] = blake3(Path(link).read_bytes()).digest()
    return _digests[identity]
