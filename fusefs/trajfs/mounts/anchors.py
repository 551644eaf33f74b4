"""Anchors: plain copies of states that are used often, on which they and their descendants run at disk speed.

An anchor holds only its difference from the anchor that it lies on, so many tasks share one copy of their base.
"""

import os
import sys
import threading
import time
import uuid
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trajcache.errors import TrajCacheError
from trajfs.mounts import anchor_files, gaps
from trajfs.mounts.anchor_files import Anchor
from trajfs.mounts.children import Child, log
from trajfs.mounts.janitor import Janitor
from trajfs.objects import Listing
from trajfs.state import State
from trajfs.store import Store

USES_BEFORE_ANCHOR = 3
# A state from a remote gets its chunks as they are read, and an anchor needs them all.
USES_BEFORE_DOWNLOAD = 64
# In weight. A lighter state is quick enough on FUSE, and a lighter difference is quick to copy for one mount.
LIGHTEST_ANCHOR = 256
LIGHTEST_GAP = 1024

_USES_BETWEEN_REVIEWS = 16
_REMEMBERED_STATES = 32768
_CANDIDATES, _DEEPEST_CHAIN, _LONGEST_ANCESTRY = 8, 6, 16
_QUICK_LOOK, _CLOSE_LOOK = 8, 2048
_SECONDS_AFTER_FAILURE, _SECONDS_AFTER_EVICTION = 600, 60
# A sync would slow the rollouts that the anchor has just been built for. Only a power cut undoes it meanwhile.
_SECONDS_BEFORE_SYNC = 30
_DRAFT = ".draft"


@dataclass(eq=False)
class Line:
    """States of about one weight that descend from one another. Without an anchor, they use their `parent`'s."""

    weight: int
    parent: "Line | None" = None
    anchor: Anchor | None = None
    # The key of the state that it was made for, if that one must have an anchor of its own.
    demanded: bytes = b""
    uses: int = 0
    reviewing: bool = False
    retry_at: float = 0


class Anchors:
    def __init__(self, store: Store, folder: Path, janitor: Janitor) -> None:
        # No larger anchor is built.
        self.most_bytes = sys.maxsize
        self._store = store
        self._folder = folder
        self._janitor = janitor
        self._lock = threading.Lock()
        self._lines: OrderedDict[bytes, Line] = OrderedDict()
        # By the key of their state. The least recently used comes first.
        self._anchors: OrderedDict[bytes, Anchor] = OrderedDict()
        self._reviewer = ThreadPoolExecutor(1, "anchors")
        self._building: tuple[anchor_files.Record, Child] | None = None
        self._closed = False
        folder.mkdir(exist_ok=True)
        loaded: dict[str, Anchor] = {}
        for path in sorted(folder.iterdir(), key=os.path.getmtime):
            with suppress(OSError, msgspec.DecodeError):
                if path.suffix != _DRAFT:
                    anchor_files.load(path, loaded)
            if path.name not in loaded:
                janitor.discard(path)
        for anchor in loaded.values():
            self._add(anchor)

    def line_of(self, state: State) -> Line:
        with self._lock:
            line = self._lines.get(_key(state))
        line = line or Line(gaps.weight(state.tree.root), anchor=self._nearest(state, None, _QUICK_LOOK))
        with self._lock:
            return self._remember(state, line)

    def inherit(self, state: State, line: Line, *, replaces: bool = False) -> Line:
        """The line of a state that was made from one in this line."""
        weight = gaps.weight(state.tree.root)
        with self._lock:
            if replaces:
                self._lines.pop(_key(state), None)
            return self._remember(
                state, Line(weight, line) if abs(weight - line.weight) > LIGHTEST_GAP else line
            )

    def count_use(self, state: State, line: Line, *, is_heavy: bool = False) -> None:
        """A state that is used often, or heavily, gets an anchor, unless one nearly holds it."""
        with self._lock:
            line.uses = max(line.uses + 1, USES_BEFORE_ANCHOR if is_heavy else 0)
            turn = line.uses % _USES_BETWEEN_REVIEWS == USES_BEFORE_ANCHOR
            if turn and gaps.weight(state.tree.root) >= LIGHTEST_ANCHOR:
                self._review_soon(state, line)

    def demand(self, state: State, line: Line) -> Line:
        """Have this state get an anchor, however little its present one lacks. Gives its line from now on."""
        key = _key(state)
        with self._lock:
            line = self._remember(state, line)
            if line.demanded != key:
                line = self._lines[key] = Line(gaps.weight(state.tree.root), line, demanded=key)
            if line.anchor is None:
                self._review_soon(state, line)
            return line

    def best(self, state: State, line: Line) -> Anchor | None:
        with self._lock:
            return self._best(state, line)

    def acquire(self, state: State, line: Line) -> Anchor | None:
        """The anchor to mount this state on, if one is ready. The caller releases it."""
        with self._lock:
            if anchor := self._best(state, line):
                anchor.users += 1
                for each in anchor.chain():
                    self._anchors.move_to_end(_key(each.state))
            return anchor

    def release(self, anchor: Anchor) -> None:
        with self._lock:
            anchor.users -= 1

    def lacks_at_most(self, state: State, anchor: Anchor | None, most: int) -> bool:
        return (
            gaps.gap(
                self._store, state.tree.root, anchor.state.tree.root if anchor else None, _CLOSE_LOOK, most
            )
            <= most
        )

    def states(self) -> list[State]:
        return [record.state for record in self._records()]

    def disk_bytes(self) -> int:
        return sum(record.disk_bytes for record in self._records())

    def evict(self, bytes_wanted: int) -> int:
        """Drop anchors that no mount uses, least recently used first. Returns the bytes that will be freed."""
        if bytes_wanted > 0:
            # It is the janitor that releases the anchor of a closed mount.
            self._janitor.catch_up()
        freed = 0
        with self._lock:
            for _ in range(_DEEPEST_CHAIN):
                for key, anchor in list(self._anchors.items()):
                    if freed < bytes_wanted and not anchor.users:
                        del self._anchors[key]
                        self._janitor.discard(anchor.folder)
                        freed += anchor.record.disk_bytes
                        if anchor.parent:
                            anchor.parent.users -= 1
        return freed

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._building:
                self._building[1].process.kill()
        self._reviewer.shutdown(cancel_futures=True)

    def _records(self) -> list[anchor_files.Record]:
        with self._lock:
            ready = [anchor.record for anchor in self._anchors.values()]
            return [*ready, self._building[0]] if self._building else ready

    def _add(self, anchor: Anchor) -> None:
        self._anchors[_key(anchor.state)] = anchor
        if anchor.parent:
            anchor.parent.users += 1
        if not anchor_files.is_durable(anchor.folder):
            later = threading.Timer(_SECONDS_BEFORE_SYNC, anchor_files.make_durable, [anchor.folder])
            later.daemon = True
            later.start()

    def _is_live(self, anchor: Anchor) -> bool:
        return self._anchors.get(_key(anchor.state)) is anchor

    def _best(self, state: State, line: Line) -> Anchor | None:
        if exact := self._anchors.get(_key(state)):
            return exact
        ancestor: Line | None = line
        for _ in range(_LONGEST_ANCESTRY):
            if ancestor is None:
                break
            if ancestor.anchor and self._is_live(ancestor.anchor):
                return ancestor.anchor
            if ancestor.anchor:
                ancestor.anchor, ancestor.uses = None, 0
                ancestor.retry_at = time.monotonic() + _SECONDS_AFTER_EVICTION
            ancestor = ancestor.parent
        return None

    def _remember(self, state: State, line: Line) -> Line:
        key = _key(state)
        line = self._lines.setdefault(key, line)
        self._lines.move_to_end(key)
        if len(self._lines) > _REMEMBERED_STATES:
            self._lines.popitem(last=False)
        return line

    def _nearest(self, state: State, present: Anchor | None, effort: int) -> Anchor | None:
        """The anchor that lacks least of the state. Unless it is `present` or beneath that, it holds half."""
        whole = gaps.weight(state.tree.root)
        with self._lock:
            if exact := self._anchors.get(_key(state)):
                return exact
            anchors = [
                anchor for anchor in reversed(self._anchors.values()) if anchor.state.shown == state.shown
            ]
        if whole < LIGHTEST_ANCHOR:
            return None
        bases = [anchor for anchor in anchors if anchor.parent is None][:_CANDIDATES]
        anchors.sort(key=lambda anchor: abs(gaps.weight(anchor.state.tree.root) - whole))
        own = present.chain() if present else []
        best, best_gap = None, whole - LIGHTEST_ANCHOR + 1
        for anchor in dict.fromkeys([*own[::-1], *bases, *anchors[:_CANDIDATES]]):
            # Another layer has to be worth its lookups.
            limit = best_gap - best_gap // 8 if best else best_gap if anchor in own else whole // 2
            if gaps.weight(anchor.state.tree.root) + limit > whole:
                found = gaps.gap(self._store, state.tree.root, anchor.state.tree.root, effort, limit)
                if found < limit:
                    best, best_gap = anchor, found
        return best

    def _review_soon(self, state: State, line: Line) -> None:
        if not (line.reviewing or self._closed) and time.monotonic() >= line.retry_at:
            line.reviewing = True
            self._reviewer.submit(self._review, state, line)

    def _review(self, state: State, line: Line) -> None:
        def serves(anchor: Anchor | None) -> bool:
            most = 0 if line.demanded == _key(state) else LIGHTEST_GAP
            return anchor is not None and self.lacks_at_most(state, anchor, most)

        try:
            present = self.best(state, line)
            if serves(present) and line.demanded != _key(state):
                return
            anchor = self._nearest(state, present, _CLOSE_LOOK)
            if not serves(anchor):
                anchor = self._build(state, anchor, line) or anchor
            with self._lock:
                if line.anchor is None:
                    line.anchor = anchor
                elif anchor not in (None, line.anchor):
                    # Relatives may have changed in other ways, so this one is for descendants alone.
                    self._lines[_key(state)] = Line(gaps.weight(state.tree.root), line, anchor)
        except (OSError, TrajCacheError) as error:
            log.warning("no anchor was built: %s", error)
        finally:
            line.reviewing = False

    def _build(self, state: State, parent: Anchor | None, line: Line) -> Anchor | None:
        if parent and len(chain := parent.chain()) >= _DEEPEST_CHAIN:
            parent = chain[_DEEPEST_CHAIN // 2]
        with self._lock:
            if _key(state) in self._anchors or (parent and not self._is_live(parent)):
                return None
            if parent:
                parent.users += 1
        draft = self._folder / f"{uuid.uuid4().hex[:16]}{_DRAFT}"
        try:
            disk = os.statvfs(self._folder)
            disk_bytes = gaps.disk_bytes(
                self._store, state.tree.root, parent.state.tree.root if parent else None
            )
            beneath_bytes = sum(each.record.disk_bytes for each in parent.chain()) if parent else 0
            if disk_bytes > min(self.most_bytes - beneath_bytes, disk.f_bavail * disk.f_frsize // 4):
                return None
            anchor_files.begin(draft, state, parent, disk_bytes)
            if not self._fill(draft, line):
                return None
            loaded = {parent.folder.name: parent} if parent else {}
            anchor = anchor_files.load(draft.rename(draft.with_suffix("")), loaded)
            with self._lock:
                self._add(anchor)
                self._building = None
            return anchor
        finally:
            self._building = None
            if parent:
                self.release(parent)
            if draft.exists():
                self._janitor.discard(draft)

    def _fill(self, draft: Path, line: Line) -> bool:
        fetch = ["fetch"] if line.uses >= USES_BEFORE_DOWNLOAD or not self._store.fetch_missing else []
        with self._lock:
            if self._closed:
                return False
            builder = Child(self._store, "trajfs.mounts.build_anchor", [str(draft), *fetch])
            self._building = anchor_files.read_record(draft), builder
        status = builder.wait()
        if status not in (0, anchor_files.INCOMPLETE):
            line.retry_at = time.monotonic() + _SECONDS_AFTER_FAILURE
        return status == 0


def _key(state: State) -> bytes:
    return (state.tree.root.listing or Listing()).node + state.tree.links + state.shown
