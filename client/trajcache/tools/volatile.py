"""What may differ between two runs that agree. It shapes how runs are compared, and never what a step sees."""

import re
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from trajcache.annotations import VolatilePath
from trajcache.hashing import Domain

_VOLATILE = Domain("volatile patterns")
_PYTEST_COUNTS = (
    r"(?:\d+ (?:x?passed|x?failed|skipped|deselected|errors?|warnings?)(?:, \d+ [a-z ]+?)*|no tests ran)"
)

TEST_RUNNERS: list[str | VolatilePath] = [
    # pytest, which centres its last line
    rf"^(?P<volatile>=+ ){_PYTEST_COUNTS} in \d+\.\d+",
    rf"^{_PYTEST_COUNTS} in (?P<volatile>\d+\.\d+(?:s| seconds)(?: \([\d:]+\))?(?: =+)?)$",
    VolatilePath("__pycache__"),
    VolatilePath(".pytest_cache"),
    # unittest
    r"^Ran \d+ tests? in (?P<volatile>\d+\.\d+s)$",
    # cargo
    r"^test result: .*; finished in (?P<volatile>\d+\.\d+s)$",
    r"^ +Finished .* target\(s\) in (?P<volatile>(?:\d+m )?[\d.]+s)$",
    VolatilePath("target/.rustc_info.json"),
    VolatilePath("target/*/.fingerprint"),
    VolatilePath("target/*/incremental"),
    VolatilePath("target/*/deps"),
    VolatilePath(".global-cache"),
    # go
    r"^(?:ok  |FAIL)\t\S+\t(?P<volatile>\d+\.\d+s)",
    r"^ *--- (?:PASS|FAIL|SKIP): \S+ \((?P<volatile>\d+\.\d+s)\)$",
    VolatilePath(".cache/go-build"),
    VolatilePath(".config/go/telemetry"),
    # jest, which leaves out a short duration
    r"^Time: +(?P<volatile>[\d.]+ ?m?s(?:, estimated [\d.]+ ?m?s)?)$",
    r"^(?:PASS|FAIL| +(?:✓|✕)) .*(?P<volatile> \([\d.]+ ?m?s\))$",
    VolatilePath("/tmp/jest_*"),
]


class Volatile(Struct, frozen=True):
    """`paths` are globs from the root of a state's tree. `digest` changes whenever a pattern does."""

    output: tuple[re.Pattern[bytes], ...]
    paths: tuple[bytes, ...]
    digest: bytes

    @classmethod
    def of(cls, patterns: Sequence[str | VolatilePath]) -> Self:
        output = (re.compile(each.encode(), re.MULTILINE) for each in patterns if isinstance(each, str))
        globs = (each.path.encode() for each in patterns if isinstance(each, VolatilePath))
        paths = (glob.strip(b"/") if glob[:1] == b"/" else b"**/" + glob.rstrip(b"/") for glob in globs)
        return cls(tuple(output), tuple(paths), _VOLATILE.of(list(patterns))[:8])

    def mask(self, output: bytes) -> bytes:
        """The output as two executions compare it."""
        for pattern in self.output:
            output = pattern.sub(_without_group if "volatile" in pattern.groupindex else b"", output)
        return output


def _without_group(match: re.Match[bytes]) -> bytes:
    start, end = match.span("volatile")
    if start < 0:
        return match[0]
    return match.string[match.start() : start] + match.string[end : match.end()]
