"""Export in the formats that hold history."""

from collections.abc import Callable, Iterable, Iterator

from trajcache import bundle
from trajcache.bundle.source import Selection
from trajcached.operations.targets import Targets
from trajcached.records.history import HistoryReader, StoredHistory


class Exporter:
    def __init__(self, targets: Targets, read_history: HistoryReader) -> None:
        self._targets, self._read_history = targets, read_history

    def export(
        self,
        target: str,
        format: str,
        rights: Iterable[str],
        is_wanted: Callable[[], bool],
        *,
        tree: bool,
        reconstruct_views: bool,
    ) -> Iterator[bytes]:
        """Nothing is sent while the Bundle is built, so `is_wanted` is how that learns of a caller who has gone."""
        granted, history = bundle.Rights.default_and(rights), self._read_history(is_wanted)
        built = bundle.build(history, self._select(history, target, tree), granted)
        return bundle.convert(built, format, reconstruct_views=reconstruct_views)

    def _select(self, history: StoredHistory, text: str, tree: bool) -> Selection:
        target = self._targets.resolve(text)
        name, at_step, step = text.partition("@")
        if not (target.branch or at_step):
            return bundle.select_state(history, target.state)
        branch = self._targets.branch(name).record.id
        if tree:
            return bundle.select_family(history, branch)
        return bundle.select_branch(history, branch, int(step) if at_step else None)
