"""Reverse indexes, so that what refers to one state or branch is found without reading every row.

A row is written in the same change as the reference. It may outlive the reference, so readers check it,
and a collection deletes the stale ones.
"""

from collections.abc import Iterator
from enum import Enum

from trajcache.names import StateId
from trajcached.tables.ledger import Change, Ledger, Table

COHORT_BYTES = 10
STAMP_BYTES = 16


class Referrer(Enum):
    """Each comment says what the referrer's key is."""

    TAG = b"t"  # the tag
    EVICTED_CHILD = b"e"  # the id of a state that is rebuilt from this one
    COHORT = b"c"  # branches that start from this state
    BRANCH = b"b"  # a branch whose head has moved to this state


class Referrers:
    def __init__(self, ledger: Ledger) -> None:
        self.by_state: Table[bool] = ledger.table("referrers", bool)
        self.forks: Table[bool] = ledger.table("forks", bool)

    def add(self, change: Change, state: StateId, kind: Referrer, key: bytes) -> None:
        change.put(self.by_state, state.stamp + kind.value + key, True)

    def of(self, state: StateId, kind: Referrer) -> Iterator[bytes]:
        return self._suffixes(self.by_state, state.stamp + kind.value)

    def add_fork(self, change: Change, parent_cohort: bytes, cohort: bytes) -> None:
        change.put(self.forks, parent_cohort + cohort, True)

    def forks_of(self, cohort: bytes) -> Iterator[bytes]:
        """The cohorts that were forked from any member of this one."""
        return self._suffixes(self.forks, cohort)

    @staticmethod
    def parse(row_key: bytes) -> tuple[bytes, Referrer, bytes]:
        """A row of `by_state` as the state's stamp, and the referrer's kind and key."""
        stamp, rest = row_key[:STAMP_BYTES], row_key[STAMP_BYTES:]
        return stamp, Referrer(rest[:1]), rest[1:]

    @staticmethod
    def _suffixes(table: Table[bool], prefix: bytes) -> Iterator[bytes]:
        return (key[len(prefix) :] for key, _ in table.scan(prefix))
