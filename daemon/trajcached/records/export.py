"""Export in the formats that hold history."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from trajcache import bundle
from trajcache.bundle.formats import LINE_FORMATS, convert_each
from trajcache.bundle.source import Selection, first_ancestor, select_branches
from trajcache.errors import NotFound
from trajcache.history import BranchRecord
from trajcache.names import BranchId
from trajcached.operations.targets import Targets
from trajcached.records.history import HistoryReader, StoredHistory
from trajcached.tables.jobs import Membership


class Exporter:
    def __init__(self, targets: Targets, read_history: HistoryReader) -> None:
        self._targets, self._read_history = targets, read_history

    def export(
        self,
        target: str | Membership,
        format: str,
        rights: Iterable[str],
        is_wanted: Callable[[], bool],
        *,
        tree: bool,
        reconstruct_views: bool,
        patches: bool,
        left_out: bundle.LeftOut,
    ) -> Iterator[bytes]:
        """Nothing is sent while a Bundle is built, so `is_wanted` is how that learns of a caller who has gone."""
        granted, history = bundle.Rights.default_and(rights), self._read_history(is_wanted)
        # Comparing each step's two trees is most of the work, and transcripts drop what it finds.
        build = partial(bundle.build, rights=granted, write_sets=format not in LINE_FORMATS, patches=patches)
        if isinstance(target, str):
            selection = self._select(history, target, tree)
            if self._catch_up(part.branch for part in selection.parts if part.until == part.branch.length):
                selection = self._select(history, target, tree)
        elif not (members := self._members(history, target)):
            raise NotFound(f"no branch has the {target}")
        elif format in LINE_FORMATS:
            rule = f"one family of the branches of {target}"
            families = (select_branches(history, each, rule) for each in _families(history, members))
            # A reader each, since one names the makers of a state, whose credentials are masked, only once.
            bundles = (build(self._read_history(is_wanted), each) for each in families)
            return convert_each(bundles, format, reconstruct_views=reconstruct_views, left_out=left_out)
        else:
            selection = select_branches(history, members, f"the branches of {target}")
        built = build(history, selection)
        return bundle.convert(built, format, reconstruct_views=reconstruct_views, left_out=left_out)

    def _catch_up(self, branches: Iterable[BranchRecord]) -> bool:
        """Commit what live branches' processes have written. Returns whether any moved."""
        unreleased = [each for each in branches if each.released_ns is None]
        return sum(self._targets.resolve(each.id).point.index != each.length for each in unreleased) > 0

    def _members(self, history: StoredHistory, chosen: Membership) -> list[BranchRecord]:
        members = history.members(chosen)
        return history.members(chosen) if self._catch_up(members) else members

    def _select(self, history: StoredHistory, text: str, tree: bool) -> Selection:
        target = self._targets.resolve(text)
        if not target.point.parent:
            return bundle.select_state(history, target.state)
        branch, step = self._targets.step(text)
        if tree:
            return bundle.select_family(history, branch.record.id)
        return bundle.select_branch(history, branch.record.id, step)


def _families(history: StoredHistory, members: list[BranchRecord]) -> Iterable[list[BranchRecord]]:
    """Those that share steps stay together. Parents come before their forks."""
    roots: dict[BranchId | None, BranchId] = {}
    families = defaultdict(list)
    for member in members:
        roots[member.id] = roots.get(member.parent) or first_ancestor(history, member).id
        families[roots[member.id]].append(member)
    return families.values()
