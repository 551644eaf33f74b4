"""What holds one state, found through the reverse indexes and not by a survey of the store."""

from collections import defaultdict
from collections.abc import Iterator

from trajcache.names import StateId
from trajcached.space.holdings import Holdings
from trajcached.space.pace import Pace
from trajcached.space.retention import Retention, with_descendants
from trajcached.tables.referrers import COHORT_BYTES, Referrer

_MOST_HOLDERS = 10
_INDEXED = b"referrers indexed"


class Holders:
    """It remembers what it has read of branches, so use one for one call, while nothing else deletes."""

    def __init__(self, db: Holdings, pace: Pace) -> None:
        self._db, self._pace = db, pace
        self._retentions: dict[tuple[bytes, bool], Retention] = {}
        self._holds: dict[tuple[bytes, bool], dict[StateId, list[str]]] = {}

    def of(self, state: StateId) -> list[str]:
        """The first few holders, in words."""
        found: dict[str, None] = {}
        for holder in self._all(state):
            found[holder] = None
            if len(found) == _MOST_HOLDERS:
                break
        return list(found)

    def rebuilt_from(self, state: StateId) -> list[StateId]:
        """The evicted states whose rebuilds need this one, parents first."""
        found, seen = [state], {state}
        for parent in self._pace(found):
            children = [child for child in self._evicted_children(parent) if child not in seen]
            seen.update(children)
            found += children
        return found[1:]

    def _all(self, state: StateId) -> Iterator[str]:
        yield from self._direct(state)
        for descendant in self.rebuilt_from(state):
            if any(self._direct(descendant)):
                yield f"state {descendant[:12]}, which is rebuilt from it"

    def _direct(self, state: StateId) -> Iterator[str]:
        graph = self._db.graph
        if (origin := graph.record(state).origin) in ("import", "commit"):
            yield f"its {origin}"
        for tag in self._pace(graph.referrers.of(state, Referrer.TAG)):
            if graph.tags.get(tag) == state:
                yield f"the tag {tag.decode()}"
        if state.raw in graph.pins:
            yield "a pin"
        is_in_branch = False
        for kind in (Referrer.BRANCH, Referrer.COHORT):
            for key in self._pace(graph.referrers.of(state, kind)):
                # A branch's forks can be many, and matter only once it no longer holds its own history.
                for holder in self._held_by(key, False).get(state) or self._held_by(key, True)[state]:
                    is_in_branch = True
                    yield holder
        if state in graph.held():
            mounts = [
                path for path, each in list(self._db.user_mounts.by_path.items()) if each.state == state
            ]
            yield from (f"the mount {path}" for path in mounts)
            if not mounts and not is_in_branch:
                yield "running work"

    def _evicted_children(self, state: StateId) -> Iterator[StateId]:
        graph = self._db.graph
        for key in graph.referrers.of(state, Referrer.EVICTED_CHILD):
            if (child := graph.states.get(key)) and child.evicted and child.parent == state:
                yield StateId.from_raw(key)

    def _held_by(self, key: bytes, with_forks: bool) -> dict[StateId, list[str]]:
        """The holders of the states that a branch has moved to, or of the base of a cohort."""
        if (key, with_forks) not in self._holds:
            cohort, branches = key[:COHORT_BYTES], [key] * (len(key) > COHORT_BYTES)
            held = self._holds[key, with_forks] = defaultdict(list)
            for hold in self._retention(cohort, with_forks).holds(steps_of=branches):
                held[hold.state].append(
                    f"the {'head' if hold.is_head else 'history'} of branch {hold.branch}"
                )
        return self._holds[key, with_forks]

    def _retention(self, cohort: bytes, with_forks: bool) -> Retention:
        if (cohort, with_forks) not in self._retentions:
            cohorts = with_descendants(self._db, [cohort], self._pace) if with_forks else {cohort}
            self._retentions[cohort, with_forks] = Retention(self._db, self._pace, cohorts=cohorts)
        return self._retentions[cohort, with_forks]


def mark_new_store(db: Holdings) -> None:
    """A store without states has nothing to index."""
    if next(db.ledger.scan(db.graph.states.name, b"", b""), None) is None:
        _mark_indexed(db)


def index_older_store(db: Holdings, pace: Pace) -> None:
    """The first release kept no reverse indexes. This reads such a store once; nothing may delete meanwhile."""
    if _INDEXED in db.ledger.meta:
        return
    graph, branches = db.graph, db.branches

    def add(state: StateId, kind: Referrer, key: bytes) -> None:
        with db.ledger.change() as change:
            graph.referrers.add(change, state, kind, key)

    for tag, state in pace(graph.tags.scan()):
        add(state, Referrer.TAG, tag)
    for key, record in pace(graph.states.scan()):
        if record.evicted and record.parent:
            add(record.parent, Referrer.EVICTED_CHILD, key)
    for key, cohort in pace(branches.cohorts.scan()):
        add(cohort.first.record.base, Referrer.COHORT, key)
        if parent := cohort.first.record.parent:
            with db.ledger.change() as change:
                graph.referrers.add_fork(change, parent.raw[:COHORT_BYTES], key)
    for _, row in pace(branches.steps.scan()):
        add(row.step.state, Referrer.BRANCH, row.step.branch.raw)
    _mark_indexed(db)


def _mark_indexed(db: Holdings) -> None:
    with db.ledger.change() as change:
        change.put(db.ledger.meta, _INDEXED, True)
