"""Base64 and hex that a program has wrapped into lines, read as if it had not."""

import re
from bisect import bisect_right
from itertools import accumulate

# `xxd -p` wraps at 60 characters, `openssl` at 64 and `base64` at 76. The fixed start makes the search fast.
_BREAK = re.compile(rb"\n(?:(?<=[\w+/-]{60}\n)|(?<=[\w+/-]{60}\r\n))(?=[\w+/-])")


class Unwrapped:
    """`text` is the given one without those line ends."""

    def __init__(self, wrapped: bytes) -> None:
        self._lines = _BREAK.split(wrapped)
        self._bare = [line.removesuffix(b"\r") for line in self._lines]
        self.text = b"".join(self._bare)

    def places(self, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Where spans of `text` lie in the wrapped text."""
        starts = list(accumulate(map(len, self._bare), initial=0))
        wrapped_starts = list(accumulate((len(line) + 1 for line in self._lines), initial=0))

        def place(at: int) -> int:
            line = bisect_right(starts, at) - 1
            return wrapped_starts[line] + at - starts[line]

        return [(place(start), place(stop - 1) + 1) for start, stop in spans]


def unwrapped(text: bytes) -> Unwrapped | None:
    """None if nothing in the text looks wrapped."""
    return Unwrapped(text) if _BREAK.search(text) else None
