"""What the daemon says of two runs that differed, as a step's reason and an inexact fork's repeat it."""

import re

from trajcache.bundle.model import REDACTED

_QUOTED_LINES = re.compile(r"(std(?:out|err) line \d+) was .*(?=\))", re.DOTALL)
_DIFFERENCE = re.compile(r"(differed(?: when it was replayed)?) \(.*\)", re.DOTALL)


def without_quoted_lines(reason: str) -> str:
    """They are escaped and cut short, and may be another rollout's, so no credential in them is recognized."""
    return _QUOTED_LINES.sub(r"\1 differed", reason)


def without_difference(reason: str) -> str:
    return _DIFFERENCE.sub(rf"\1 ({REDACTED})", reason)
