"""Sizes and durations as people type them."""

import re
from decimal import Decimal

from trajcache.errors import InvalidInput

_NUMBER = r"(\d{1,19}(?:\.\d{1,19})?|\.\d{1,19})\s*"
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86_400, "d day days"),
        (604_800, "w week weeks"),
    )
    for name in names.split()
}


def parse_size(text: str) -> int:
    """Bytes. `GB` is a power of 1000; `GiB` and `G` are powers of 1024, as in `df` and systemd."""
    found = re.fullmatch(_NUMBER + "(?:([kmgtp])(ib?|b)?|b|bytes?)?", text.strip().lower())
    if not found:
        raise InvalidInput(f'{text[:60]!r} is not a size, such as "50 GB" or "512 MiB"')
    number, prefix, ending = found.groups()
    return int(Decimal(number) * (1000 if ending == "b" else 1024) ** " kmgtp".index(prefix or " "))


def parse_duration(text: str, unit_seconds: float = 1) -> float:
    """How many units the text is, which is also what a bare number means."""
    lowered = text.strip().lower()
    if bare := re.fullmatch(_NUMBER, lowered):
        return float(bare[1])
    part = _NUMBER + r"([a-z]+)\s*"
    parts = re.findall(part, lowered) if re.fullmatch(f"(?:{part}){{1,6}}", lowered) else []
    # To systemd, a capital M is a month.
    if not parts or any(unit not in _SECONDS for _, unit in parts) or re.search(r"M(?![a-zA-Z])", text):
        raise InvalidInput(f'{text[:60]!r} is not a duration, such as "90s", "10m", "1h 30m" or "7 days"')
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) / unit_seconds
