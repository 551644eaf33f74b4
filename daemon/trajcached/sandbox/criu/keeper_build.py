"""An image holds a running keeper, so it can be restored only beside the very code that the keeper runs."""

import os
from pathlib import Path

from blake3 import blake3

from trajcache.hashing import Domain
from trajcached.sandbox import inside, seccomp

_BUILD = Domain("keeper build")
# Read now, because an upgrade may replace them while the daemon runs.
_SOURCES = {path.name: path.read_bytes() for path in Path(inside.__file__).parent.glob("*.py")}
_digests: dict[tuple[int, ...], bytes] = {}


def keeper_build(files: dict[bytes, str]) -> str:
    """Covers our own code, the system call filters, and the `keeper_files`: its Python and that one's libraries."""
    digests = sorted((path, _digest(link)) for path, link in files.items())
    return _BUILD.of(_SOURCES, seccomp.filters(), digests)[:16].hex()


def _digest(link: str) -> bytes:
    found = os.stat(link)
    identity = found.st_dev, found.st_ino, found.st_ctime_ns
    if identity not in _digests:
        _digests[identity] = blake3(Path(link).read_bytes()).digest()
    return _digests[identity]
