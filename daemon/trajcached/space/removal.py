"""Removing states, tags and branches on purpose."""

from msgspec import Struct
from msgspec.structs import replace

from trajcache.names import BranchId, StateId
from trajcached.operations.targets import Targets
from trajcached.space.budget import Budget
from trajcached.space.collector import Order
from trajcached.space.holdings import Holdings
from trajcached.space.pace import Pace
from trajcached.tables.graph import NAME_LIKE


class Doomed(Struct, frozen=True):
    id: StateId | BranchId
    tag: str = ""

    @classmethod
    def of(cls, targets: Targets, text: str) -> "Doomed":
        target = targets.resolve(text)
        if target.branch:
            return cls(target.branch.record.id)
        return cls(target.state, "" if NAME_LIKE.fullmatch(text) or "@" in text else text)


def remove(db: Holdings, budget: Budget, doomed: list[Doomed], pace: Pace) -> list[list[str]]:
    """For each, what still holds it. The branches have been released. Call it through `budget.alone`."""
    graph = db.graph
    with db.ledger.change() as change:
        for each in doomed:
            db.events.emit(change, "removed", id=each.id, tag=each.tag)
            if each.tag:
                change.delete(graph.tags, each.tag.encode())
            if isinstance(each.id, BranchId):
                # A collection may have taken it since its release.
                if branch := db.branches.find(each.id):
                    # With a row of its own, it stands for no other member of its cohort.
                    db.branches.save(change, branch)
                    change.put(budget.notes.removed_branches, each.id.raw, True)
                continue
            change.put(budget.notes.removed_states, each.id.raw, True)
            if (record := graph.states.get(each.id.raw)) and record.origin in ("import", "commit"):
                # Importing or committing it again gives it back its origin, and so protects it.
                change.put(graph.states, each.id.raw, replace(record, origin="step", step_key=b""))
    report = budget.collect(Order(explain={each.id for each in doomed if isinstance(each.id, StateId)}), pace)

    def holders(name: StateId | BranchId) -> list[str]:
        if isinstance(name, StateId):
            return report.holders[name.raw] or ["running work"] if name.raw in graph.states else []
        if db.branches.find(name) is None:
            return []
        return [f"its fork {report.heirs[name][0]}" if name in report.heirs else "a mount or running work"]

    return [holders(each.id) for each in doomed]
