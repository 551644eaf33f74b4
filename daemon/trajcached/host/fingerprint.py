"""The environment fingerprint: what can change a step's outcome besides its state and its action."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from trajcache.hashing import Domain
from trajcached.host.programs import HostPrograms
from trajcached.sandbox import ENVELOPE_VERSION
from trajcached.sandbox.factory import is_rootless
from trajfs.state import RootKind

_FINGERPRINT = Domain("environment fingerprint")
_FEATURE_LINE = re.compile(r"^(?:flags|features|isa)\s*:(.*)$", re.IGNORECASE | re.MULTILINE)


def machine_parts(system: os.uname_result, cpuinfo: str) -> dict[str, str]:
    features = {word for line in set(_FEATURE_LINE.findall(cpuinfo)) for word in line.split()}
    return {
        "architecture": system.machine,
        "cpu_features": " ".join(sorted(features)),
        "kernel": ".".join(re.findall(r"\d+", system.release)[:2]),
    }


class Fingerprints:
    """Safe to call from any thread. `hidden` is what the daemon's Sandboxes were given."""

    def __init__(self, label: str, hidden: Iterable[Path] = (), host_root: Path = Path("/")) -> None:
        self._parts = {
            **machine_parts(os.uname(), (host_root / "proc/cpuinfo").read_text()),
            "envelope": str(ENVELOPE_VERSION),
            "privilege": "rootless" if is_rootless() else "root",
            "label": label,
        }
        self._image = _FINGERPRINT.of(self._parts)
        self._programs = HostPrograms(hidden, host_root)
        self._of_workspace = lru_cache(1)(lambda programs: _FINGERPRINT.of(self._with_programs(programs)))

    def current(self, kind: RootKind) -> bytes:
        """Takes microseconds, except that a workspace's first call scans the host, as do changes to it."""
        return self._image if kind == "image" else self._of_workspace(self._programs.digest())

    def settled(self, kind: RootKind) -> bytes | None:
        """The current fingerprint, unless that would take a scan."""
        if kind == "image":
            return self._image
        programs = self._programs.settled_digest()
        return programs and self._of_workspace(programs)

    def parts(self, kind: RootKind) -> dict[str, str]:
        return dict(self._parts) if kind == "image" else self._with_programs(self._programs.digest())

    def close(self) -> None:
        self._programs.close()

    def _with_programs(self, programs: bytes) -> dict[str, str]:
        return {**self._parts, "host_programs": programs.hex()}
