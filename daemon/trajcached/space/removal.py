"""Removing states, tags and branches on purpose."""

from msgspec import Struct
from msgspec.structs import replace

from trajcache.names import BranchId, StateId
from trajcached.graph import NAME_LIKE
from trajcached.node import Node
from trajcached.space.collector import Order
from trajcached.space.pace import Pace
from trajcached.space.warden import Warden


class Doomed(Struct, frozen=True):
    id: StateId | BranchId
    tag: str = ""

    @classmethod
    def of(cls, node: Node, text: str) -> "Doomed":
        target = node.targets.resolve(text)
        if target.branch:
            return cls(target.branch.record.id)
        return cls(target.state, "" if NAME_LIKE.fullmatch(text) or "@" in text else text)


def remove(node: Node, warden: Warden, doomed: list[Doomed], pace: Pace) -> list[list[str]]:
    """For each, what still holds it. The branches have been released. Call it through `warden.alone`."""
    graph = node.graph
    with node.ledger.change() as change:
        for each in doomed:
            node.events.emit(change, "removed", id=each.id, tag=each.tag)
            if each.tag:
                change.delete(graph.tags, each.tag.encode())
            if isinstance(each.id, BranchId):
                # A collection may have taken it since its release.
                if branch := node.branches.find(each.id):
                    # With a row of its own, it stands for no other member of its cohort.
                    node.branches.save(change, branch)
                    change.put(warden.notes.removed_branches, each.id.raw, True)
                continue
            change.put(warden.notes.removed_states, each.id.raw, True)
            if (record := graph.states.get(each.id.raw)) and record.origin in ("import", "commit"):
                # Importing or committing it again gives it back its origin, and so protects it.
                change.put(graph.states, each.id.raw, replace(record, origin="step", step_key=b""))
    report = warden.collect(Order(explain={each.id for each in doomed if isinstance(each.id, StateId)}), pace)

    def holders(name: StateId | BranchId) -> list[str]:
        if isinstance(name, StateId):
            return report.holders[name.raw] or ["running work"] if name.raw in graph.states else []
        if node.branches.find(name) is None:
            return []
        return [f"its fork {report.heirs[name][0]}" if name in report.heirs else "a mount or running work"]

    return [holders(each.id) for each in doomed]
