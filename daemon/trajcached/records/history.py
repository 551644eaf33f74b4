"""The store, as the Bundle library reads it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from msgspec.structs import replace

from trajcache.actions import Action
from trajcache.bundle.source import Change, Edit
from trajcache.errors import Damaged, NotFound, Unavailable
from trajcache.history import BranchRecord, Execution, Output, Step
from trajcache.names import BranchId, StateId
from trajcache.records import Record
from trajcache.text.hunks import is_text
from trajcached.base import clock
from trajcached.cache.calls import Calls
from trajcached.cache.index import Index
from trajcached.cache.outputs import read_output
from trajcached.execution.private_folder import PrivateFolder
from trajcached.records.book import RecordBook
from trajcached.tables.branches import Branch, Branches
from trajcached.tables.graph import Graph
from trajcached.tables.jobs import Membership
from trajfs import blobs, diff, entropy
from trajfs.git_patch import is_gits_own
from trajfs.objects import Blob
from trajfs.store import Store

# A step that installs a package changes thousands of files, which nobody reads.
_MOST_EDITS, _MOST_EDIT_BYTES, _MOST_CANDIDATES = 50, 2 << 20, 10_000


class StoredHistory:
    """Serves one export, for as long as it `is_wanted`. It takes no lock, and holds nothing against eviction."""

    def __init__(
        self,
        store: Store,
        graph: Graph,
        index: Index,
        branches: Branches,
        private: PrivateFolder,
        book: RecordBook,
        calls: Calls,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._store, self._graph, self._index = store, graph, index
        self._branches, self._private, self._book = branches, private, book
        self._calls, self._is_wanted = calls, is_wanted
        self.domain = book.domain
        self._traced: set[StateId] = set()
        self._gave_every_secret = False
        # The next step starts from the state that the last one made, and siblings repeat each other.
        self._state = lru_cache(64)(graph.state)
        self._changes = lru_cache(256)(self._compare)

    def branches(self) -> Iterator[BranchRecord]:
        everyone = list(self._branches.all())
        parents = {branch.record.parent for branch in everyone}
        return (_public(each) for each in everyone if not each.throwaway or each.record.id in parents)

    def members(self, chosen: Membership) -> list[BranchRecord]:
        """Oldest first."""
        found = map(_public, self._branches.of(chosen))
        return sorted(found, key=lambda record: (record.sequence, record.id))

    def branch(self, branch: BranchId) -> BranchRecord | None:
        found = self._branches.find(branch)
        return _public(found) if found else None

    def steps(self, branch: BranchRecord) -> Iterator[Step]:
        try:
            for step in self._branches.own_steps(branch):
                self._check_wanted()
                yield step
        except KeyError:
            raise NotFound(f"the steps of {branch.id} have passed their retention period") from None

    def receipt(self, execution_id: str) -> Execution | None:
        return self._index.executions.get(execution_id.encode())

    def output(self, output: Output) -> bytes | None:
        try:
            return read_output(self._store, output)
        except Damaged:
            return None

    def changes(self, before: StateId, after: StateId) -> list[Change] | None:
        return self._changes(before, after)

    def edits(self, before: StateId, after: StateId) -> list[Edit]:
        self._check_wanted()
        with suppress(NotFound, Damaged, Unavailable):
            return list(islice(self._edits(before, after), _MOST_EDITS))
        return []

    def records(self, branch: BranchId) -> Iterator[Record]:
        self._check_wanted()
        return self._book.of(branch)

    def record(self, record_id: str) -> Record | None:
        return self._book.find(record_id)

    def makers(self, state: StateId) -> Iterator[Action]:
        """Each state's once: forks share most of their past."""
        reached: StateId | None = state
        while reached and reached not in self._traced and (record := self._graph.states.get(reached.raw)):
            self._traced.add(reached)
            yield Action(env=dict(record.state.config.env))
            evidence = self._index.evidence.get(record.step_key) if record.step_key else None
            if action := evidence and self._index.actions.get(evidence.action_digest):
                yield action
            reached = record.parent
            if record.saw_secrets and not (action and reached and reached.raw in self._graph.states):
                yield from self._every_secret()

    def _every_secret(self) -> Iterator[Action]:
        """Stands in for steps that were never recorded for reuse, or have been evicted."""
        if not self._gave_every_secret:
            self._gave_every_secret = True
            yield Action(secrets={hashed.hex(): hashed for hashed, _ in self._index.secret_hashes.scan()})

    def hash_secret(self, value: bytes) -> bytes:
        return self._calls.hash_secrets({"_": value})["_"]

    def entropy(self, branch: BranchRecord) -> Iterator[bytes]:
        if found := self._branches.find(branch.id):
            yield from (file.data for file in self._private.read(found) if file.data)
            if record := self._graph.states.get(branch.base.raw) or self._graph.states.get(branch.head.raw):
                yield from entropy.seeded(record.state, found.seed).values()

    def _check_wanted(self) -> None:
        if not self._is_wanted():
            raise Unavailable("the caller has gone")

    def _edits(self, before: StateId, after: StateId) -> Iterator[Edit]:
        old, new = self._state(before), self._state(after)
        changes = diff.changes(self._store, old.tree.root, new.tree.root)
        files = islice((each for each in changes if not is_gits_own(each.path)), _MOST_CANDIDATES)
        room, cwd = _MOST_EDIT_BYTES, new.locate(b"")
        # What is in the working directory comes first, and an edit before a new file.
        for change in sorted(files, key=lambda each: (not each.path.startswith(cwd), each.old is None)):
            sides = [(entry and entry.blob) or Blob() for entry in (change.old, change.new)]
            size = sides[0].size + sides[1].size
            if sides[0] != sides[1] and size <= room and is_text(blobs.read(self._store, sides[1], 0, 512)):
                room -= size
                texts = [blobs.read(self._store, side) for side in sides]
                if all(map(is_text, texts)):
                    yield Edit(b"/" + change.path, *texts)

    def _compare(self, before: StateId, after: StateId) -> list[Change] | None:
        try:
            old, new = self._state(before).tree.root, self._state(after).tree.root
            return [
                (
                    "modified" if each.old and each.new else "added" if each.new else "removed",
                    b"/" + each.path,
                )
                for each in diff.changes(self._store, old, new)
                if each.in_content
            ]
        except (NotFound, Damaged):
            return None


HistoryReader = Callable[[Callable[[], bool]], StoredHistory]


def _public(branch: Branch) -> BranchRecord:
    return replace(branch.record, released_ns=branch.released_ns(clock.now_ns()))
