"""One machine realizes a recipe while the others wait.

A lease is the object leases/NAME/N, made by a write that fails if it exists. Its holder keeps rewriting it.
One that stays the same for too long is dead, and whoever makes N+1 takes over. No two clocks are compared,
and a lease decides only who works, never what is served.
"""

import os
import threading
import time
from contextlib import suppress
from typing import Literal

from trajcache.errors import Damaged, Forbidden, Unavailable
from trajcache.names import ProvenanceName
from trajcached.fleet.bucket import Bucket

_MOST_LEASE_BYTES = 1024

# `free`: nobody whose result would count is at work. `taken`: this lease is now held.
Standing = Literal["free", "taken", "held elsewhere", "handed on"]


class Lease:
    """One caller's turn at one name. Its methods block."""

    def __init__(self, bucket: Bucket, name: ProvenanceName, key: str, seconds: float) -> None:
        self._bucket, self._folder, self._key, self._seconds = bucket, f"leases/{name}", key, seconds
        self.name = name
        self._nonce = os.urandom(8).hex()
        self._held: list[int] = []
        self._watched: tuple[list[str], float] = ([], 0)
        self._has_failed = False
        self._lock = threading.Lock()

    @property
    def is_held(self) -> bool:
        return bool(self._held)

    def look(self, trusted: frozenset[str], may_take: bool) -> Standing:
        """Call again and again while the answer is that another holds it."""
        listed = self._bucket.names(self._folder, quick=True)
        numbers = sorted(int(name) for name in listed if name.isascii() and name.isdigit() and len(name) < 12)
        text = self._read(numbers[-1]) if numbers else None
        seen, since = self._watched
        if text is not None:
            words = [str(numbers[-1]), *text.split()]
            if len(words) != 4 or words[1] not in trusted:
                return "free"
            if words[2] == self._nonce:  # the write landed, and its answer was lost
                self._held = numbers
                return "taken"
            if words != seen:
                self._watched = words, time.monotonic()
                return "handed on" if seen and seen[:3] != words[:3] else "held elsewhere"
            if time.monotonic() - since < self._seconds:
                return "held elsewhere"
        elif numbers or seen:
            self._watched = ([], 0)
            return "handed on"
        if not may_take:
            return "free"
        number = numbers[-1] + 1 if numbers else 0
        try:
            if self._bucket.create(f"{self._folder}/{number}", self._text()):
                self._held = [*numbers, number]
                return "taken"
        except Unavailable:
            # Some servers keep the losers of a race waiting. The next look shows who won.
            if self._has_failed:
                raise
            self._has_failed = True
        return "held elsewhere"

    def renew(self) -> None:
        with self._lock, suppress(Unavailable, Forbidden):
            if self._held:
                self._bucket.put(f"{self._folder}/{self._held[-1]}", self._text(), quick=True)

    def release(self) -> None:
        """If the remote fails, the lease runs out."""
        with self._lock, suppress(Unavailable, Forbidden):
            held, self._held = self._held, []
            for number in held:
                self._bucket.delete(f"{self._folder}/{number}")

    def _read(self, number: int) -> str | None:
        try:
            data = self._bucket.get(f"{self._folder}/{number}", _MOST_LEASE_BYTES, quick=True)
        except Damaged:
            return ""
        return None if data is None else data.decode(errors="replace")

    def _text(self) -> bytes:
        return f"{self._key} {self._nonce} {time.monotonic_ns()}\n".encode()
