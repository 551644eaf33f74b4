"""Whether a running daemon has the settings that this process's variables ask for.

A daemon reads its settings once, apart from its tools. A client that starts one leaves their digests in the store, so
that later clients can compare without a call. Of any other daemon, only the tools are compared.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from blake3 import blake3

from trajcache.endpoint.addresses import knock
from trajcache.endpoint.variables import FILE_VARIABLES, asked_settings
from trajcache.errors import Refused

_FILE = "started-with"
_ANNOTATIONS = "TRAJCACHE_ANNOTATIONS"


def digests() -> dict[str, str]:
    """By variable. A file counts by its place and its bytes. A remote's URL may hold a password."""
    found = {}
    for name, value in asked_settings().items():
        digest = blake3(os.fsencode(value) + b"\0")
        if name in FILE_VARIABLES and os.path.isfile(value):
            with suppress(OSError):
                digest.update_mmap(value)
        found[name] = digest.hexdigest()
    return found


def remember(store: str, pid: int, started_with: dict[str, str]) -> None:
    with open(os.path.join(store, _FILE), "w") as file:
        print(pid, *map("=".join, started_with.items()), file=file)


def check(store: str | None, address: str, annotations: Callable[[], bytes]) -> None:
    """Raises Refused if the daemon at `address` would ignore a setting."""
    asked = asked_settings()
    remembered = _remembered(store, address) if store else None
    for name, digest in digests().items():
        if (remembered or {}).get(name) == digest or (name, asked[name]) == ("TRAJCACHE_DRIVER", "auto"):
            continue
        if name == _ANNOTATIONS:
            if _has_tools(annotations(), asked[name]):
                continue
            problem = f"is running with other annotations than {asked[name]}"
        elif remembered is None:
            continue
        else:
            problem = f"was started with other settings than {name} now gives"
        if store:
            raise Refused(f"the daemon on {store} {problem}; run `trajctl shutdown` and try again")
        raise Refused(f"the daemon at {address} {problem}; restart it with that file, or leave the file out")


def _remembered(store: str, address: str) -> dict[str, str] | None:
    """None unless a client started the daemon that listens now."""
    with suppress(OSError, ValueError), open(os.path.join(store, _FILE)) as file:
        pid, *pairs = file.read().split()
        if int(pid) == knock(address):
            return dict(pair.split("=") for pair in pairs)
    return None


def _has_tools(annotations: bytes, path: str) -> bool:
    from pathlib import Path

    from trajcache.tools import Toolbox

    return Toolbox.load(Path(path)).tools == Toolbox.from_json(annotations, "the daemon's annotations").tools
