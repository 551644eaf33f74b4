"""Removing states, tags and branches on purpose.

It reads only the rows that refer to the targets. Their objects and other rows go in the next collection.
"""

from msgspec import Struct
from msgspec.structs import replace

from trajcache.names import BranchId, StateId
from trajcached.operations.targets import Targets
from trajcached.space.barrier import Barrier
from trajcached.space.budget import Budget
from trajcached.space.collector import drop_anchors_of_removed
from trajcached.space.holders import Holders, index_older_store
from trajcached.space.holdings import Holdings
from trajcached.space.pace import Pace
from trajcached.space.retention import Retention, with_descendants
from trajcached.tables.graph import NAME_LIKE, Graph
from trajcached.tables.ledger import Change


class RemovalTarget(Struct, frozen=True):
    id: StateId | BranchId
    tag: str = ""

    @classmethod
    def of(cls, targets: Targets, text: str) -> "RemovalTarget":
        target = targets.locate(text)
        if target.branch:
            return cls(target.branch.record.id)
        return cls(target.state, "" if NAME_LIKE.fullmatch(text) or "@" in text else text)


def remove(db: Holdings, budget: Budget, targets: list[RemovalTarget], pace: Pace) -> list[list[str]]:
    """For each, what still holds it. The branches have been released. Call it through `budget.alone`."""
    index_older_store(db, pace)
    with db.ledger.change() as change:
        for target in targets:
            _mark(db, change, target)
    branches = [each.id for each in targets if isinstance(each.id, BranchId)]
    states = [each.id for each in targets if isinstance(each.id, StateId)]
    left: dict[StateId | BranchId, list[str]] = {}
    with Barrier(db, pace) as barrier:
        retention = Retention(db, pace, cohorts=_cohorts_around(db, branches, pace))
        retention.delete_lapsed(barrier)
        for branch in filter(db.branches.find, branches):
            fork = retention.kept_forks.get(branch)
            left[branch] = [f"its fork {fork[0]}" if fork else "a mount or running work"]
        holders = Holders(db, pace)
        for state in pace(dict.fromkeys(states)):
            if state.raw in db.graph.states:
                left[state] = holders.of(state) or _delete(db, barrier, [state, *holders.rebuilt_from(state)])
    db.ledger.flush()
    drop_anchors_of_removed(db, {state.raw for state in states})
    budget.collect_after_removal(pace)
    return [left.get(each.id, []) for each in targets]


def _mark(db: Holdings, change: Change, target: RemovalTarget) -> None:
    """From now on it goes as soon as nothing holds it."""
    graph, key = db.graph, target.id.raw
    db.events.emit(change, "removed", id=target.id, tag=target.tag)
    if target.tag:
        change.delete(graph.tags, target.tag.encode())
    if isinstance(target.id, BranchId):
        # A collection may have taken it since its release.
        if branch := db.branches.find(target.id):
            # With a row of its own, it stands for no other member of its cohort.
            db.branches.save(change, branch)
            change.put(db.notes.removed_branches, key, True)
    elif record := graph.states.get(key):
        change.put(db.notes.removed_states, key, True)
        if record.origin in ("import", "commit"):
            # Importing or committing it again gives it back its origin, and so protects it.
            change.put(graph.states, key, replace(record, origin="step", step_key=b""))


def _cohorts_around(db: Holdings, branch_ids: list[BranchId], pace: Pace) -> set[bytes]:
    """The cohorts of the branches, of removed ancestors that were waiting for them, and of all their forks."""
    cohorts, seen = set(), set()
    for branch in map(db.branches.find, branch_ids):
        while branch and branch.record.id not in seen:
            seen.add(branch.record.id)
            cohorts.add(branch.cohort)
            parent = branch.record.parent
            branch = db.branches.find(parent) if parent and parent.raw in db.notes.removed_branches else None
    return with_descendants(db, cohorts, pace)


def _delete(db: Holdings, barrier: Barrier, states: list[StateId]) -> list[str]:
    """Deletes the states, last first. Gives what took hold of the first meanwhile."""
    graph = db.graph

    def delete(change: Change, state: StateId) -> None:
        if state.raw in barrier.states or state in barrier.held:
            barrier.spare_state(state.raw)
            return
        change.delete(graph.states, state.raw)
        change.delete(db.notes.removed_states, state.raw)
        if graph.first_by_content.get(content := state.content.raw) == state:
            pass_on_content_name(graph, content, state, change)

    for state in reversed(states):
        # One change each, so that it sees which states of the same content are left.
        barrier.change_each([state], delete)
    return ["running work"] if states[0].raw in graph.states else []


def pass_on_content_name(graph: Graph, content: bytes, gone: StateId, change: Change) -> None:
    """The oldest other state with that content answers to it."""
    twins = [(each.created_ns, key) for key, each in graph.states.scan(content) if key != gone.raw]
    if twins:
        change.put(graph.first_by_content, content, StateId.from_raw(min(twins)[1]))
    else:
        change.delete(graph.first_by_content, content)
