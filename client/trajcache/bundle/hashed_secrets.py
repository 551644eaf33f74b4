"""Finds the values of secrets in text, when only their keyed hashes are known.

A step's own secrets are masked before its output is stored. One that it encoded, put in a path, or saved for
another step to print was stored as it is.
"""

import base64
import re
from collections.abc import Callable, Iterator

from trajcache.bundle.wrapping import unwrapped

_PIECES = [
    re.compile(pattern)
    for pattern in (
        rb"[^\r\n\0]{4,}",
        rb"[=:] ?([^\r\n\0]{4,})",
        rb"[^\s\0]{4,}",
        rb"""[^\s\0"']{4,}""",
        rb"""[=:]([^\s\0"']{4,})""",
        rb"[\w+/.~-]{4,}",
        rb"[\w-]{4,}",
    )
]
_MOST_REMEMBERED = 100_000
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{8,}={0,2}")


class HashedSecrets:
    def __init__(self, hash_secret: Callable[[bytes], bytes]) -> None:
        self._hash = hash_secret
        self._missing: set[bytes] = set()
        self._found: set[bytes] = set()
        self._tried: set[bytes] = set()  # Most words come again and again.

    def __bool__(self) -> bool:
        """Whether any is still to be found."""
        return bool(self._missing)

    def expect(self, hashed: bytes) -> None:
        if hashed not in self._found and hashed not in self._missing:
            self._missing.add(hashed)
            self._tried.clear()

    def find(self, text: bytes) -> Iterator[bytes]:
        if len(self._tried) > _MOST_REMEMBERED:
            self._tried.clear()
        pieces = _pieces(text) - self._tried
        self._tried |= pieces
        for piece in pieces:
            # A value that was read from a file often ends in a newline.
            for hashed in self._hash(piece), self._hash(piece + b"\n"):
                if hashed in self._missing:
                    self._missing.remove(hashed)
                    self._found.add(hashed)
                    yield piece


def _pieces(text: bytes) -> set[bytes]:
    pieces = {piece for pattern in _PIECES for piece in pattern.findall(text)}
    words = set(_BASE64.findall(text))
    if joined := unwrapped(text):
        words.update(_BASE64.findall(joined.text))
    for word in words:
        if len(word) % 4 == 0:
            decoded = base64.b64decode(word).strip()
            # Registries and HTTP encode user:password.
            pieces.update(each for each in (decoded, decoded.partition(b":")[2]) if each and 0 not in each)
    return pieces
