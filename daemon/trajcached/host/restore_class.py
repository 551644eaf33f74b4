"""Files restore anywhere; a memory image only on a host that has all that its maker had."""

import os
import re
from collections.abc import Mapping

from trajcache.errors import InvalidInput

RestoreClass = tuple[tuple[str, str], ...]

_FROM_FINGERPRINT = ("architecture", "cpu_features", "kernel")
_NAME = re.compile("[a-z][a-z0-9_.-]{0,63}")
_VERSION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})")
_MOST_PARTS = 64
_MOST_CHARACTERS = 16384


def describe_host(fingerprint: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """This machine, except for what is given. An empty value takes a part out."""
    if len(given) > _MOST_PARTS:
        raise InvalidInput(f"a restore class has at most {_MOST_PARTS} parts")
    for name, value in given.items():
        if not _NAME.fullmatch(name) or len(value) > _MOST_CHARACTERS:
            raise InvalidInput(
                f"{name[:80]!r} cannot be part of a restore class: use a short lower-case name, "
                f"and a value of up to {_MOST_CHARACTERS} characters"
            )
    parts = {name: fingerprint[name] for name in _FROM_FINGERPRINT}
    parts["page_size"] = str(os.sysconf("SC_PAGE_SIZE"))
    parts |= {name: value.strip() for name, value in given.items()}
    parts["cpu_features"] = " ".join(sorted(set(parts["cpu_features"].lower().replace(",", " ").split())))
    if parts["kernel"] and not _version(parts["kernel"]):
        raise InvalidInput(f"the kernel {parts['kernel'][:40]!r} is not a version such as 6.8")
    return {name: value for name, value in sorted(parts.items()) if value}


def obstacles(restore_class: RestoreClass, host: Mapping[str, str]) -> list[str]:
    """Why the host cannot restore the image. More CPU features and a later kernel will do; all else must be equal."""
    found = []
    for name, needed in restore_class:
        has = host.get(name, "")
        if name == "cpu_features":
            if lacking := sorted(set(needed.split()) - set(has.split())):
                found.append(f"it needs the CPU features {' '.join(lacking[:20])}")
        elif name == "kernel" and _version(needed):
            if _version(has) < _version(needed):
                found.append(f"it needs kernel {needed} or later, and the host has {has or 'none'}")
        elif has != needed:
            found.append(f"it needs {name}={needed}, and the host has {has or 'declared none'}")
    return found


def _version(text: str) -> tuple[int, ...]:
    found = _VERSION.match(text)
    return tuple(map(int, found.groups())) if found else ()
