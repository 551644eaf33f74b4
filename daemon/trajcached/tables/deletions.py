"""Up to when branches have been deleted, so that a count over those that remain knows whether it is whole."""

from typing import Any

from trajcache.history import BranchRecord
from trajcached.base import clock
from trajcached.tables.jobs import Membership
from trajcached.tables.ledger import Change, Ledger, Table

_ANY = b"*"


class Deletions:
    """For each job, each task and the whole store: the latest release of a branch that has been deleted."""

    def __init__(self, ledger: Ledger, cohorts: Table[Any]) -> None:
        self._cohorts = cohorts
        self._latest: Table[int] = ledger.table("deleted until", int)

    def begin(self, change: Change) -> None:
        """Call as a branch is added. The first time, it fixes the moment from which deletions are known."""
        if _ANY not in self._latest:
            change.put(self._latest, _ANY, self.latest_ns(Membership()))

    def note(self, change: Change, record: BranchRecord, released_ns: int) -> None:
        for key in _ANY, *_keys(Membership(record.job, record.task)):
            pending = change.writes.get((self._latest.name, key))
            known = self._latest.decode(pending) if pending else self._get(key)
            change.put(self._latest, key, max(known, released_ns))

    def latest_ns(self, chosen: Membership) -> int:
        """0 if none of these has been deleted."""
        return min(map(self._get, _keys(chosen) or [_ANY]))

    def _get(self, key: bytes) -> int:
        if (known := self._latest.get(key)) is not None:
            return known
        # The first release noted no deletions, and had no jobs or tasks.
        return clock.now_ns() if key == _ANY and next(self._cohorts.scan(), None) else 0


def _keys(chosen: Membership) -> list[bytes]:
    return [kind + name.encode() for kind, name in ((b"j", chosen.job), (b"t", chosen.task)) if name]
