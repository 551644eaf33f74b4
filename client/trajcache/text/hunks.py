"""The hunks of a unified diff, in time that grows with the texts' length however much they differ.

difflib takes quadratic time, which one generated file would turn into minutes.
"""

import io
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_CONTEXT_LINES = 3
# The search for the fewest edits may make this many comparisons, and this many more for each line.
# Trying an edit costs as much as several.
_WORK, _WORK_PER_LINE, _WORK_PER_EDIT = 20_000, 4, 12

_Trail = tuple[int, int, int, int, "_Trail"] | None


class _Span(NamedTuple):
    """The lines `old[start:end]`, which become `new[new_start:new_end]`."""

    start: int
    end: int
    new_start: int
    new_end: int


def is_text(data: bytes) -> bool:
    return 0 not in data


def hunks(before: bytes, after: bytes) -> Iterator[bytes]:
    # Only a line feed ends a line. A carriage return is part of it.
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    near: list[_Span] = []
    for edit in _edits(old, new):
        if near and edit.start - near[-1].end > 2 * _CONTEXT_LINES:
            yield _hunk(old, new, near)
            near = []
        if near and edit.start == near[-1].end:
            near[-1] = near[-1]._replace(end=edit.end, new_end=edit.new_end)
        else:
            near.append(edit)
    if near:
        yield _hunk(old, new, near)


def _hunk(old: list[bytes], new: list[bytes], edits: list[_Span]) -> bytes:
    first, last = edits[0], edits[-1]
    lead, trail = min(_CONTEXT_LINES, first.start), min(_CONTEXT_LINES, len(old) - last.end)
    ranges = (
        _range(first.start - lead, last.end + trail),
        _range(first.new_start - lead, last.new_end + trail),
    )
    lines, at = [b"@@ -%s +%s @@\n" % ranges], first.start - lead
    for edit in edits:
        lines += [b" " + line for line in old[at : edit.start]]
        lines += [b"-" + line for line in old[edit.start : edit.end]]
        lines += [b"+" + line for line in new[edit.new_start : edit.new_end]]
        at = edit.end
    lines += [b" " + line for line in old[at : at + trail]]
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _range(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _edits(old: list[bytes], new: list[bytes]) -> Iterator[_Span]:
    """The fewest, if they are quick to find. Otherwise the same between the lines that both have once."""
    whole = _trimmed(old, new, 0, len(old), 0, len(new))
    if (fewest := _fewest_edits(old, new, whole)) is not None:
        yield from fewest
        return
    start = new_start = 0
    for end, new_end in [*_unique_matches(old, new), (len(old), len(new))]:
        if start < end or new_start < new_end:
            gap = _trimmed(old, new, start, end, new_start, new_end)
            fewest = _fewest_edits(old, new, gap)
            yield from [gap] if fewest is None else fewest
        start, new_start = end + 1, new_end + 1


def _trimmed(old: list[bytes], new: list[bytes], start: int, end: int, new_start: int, new_end: int) -> _Span:
    while start < end and new_start < new_end and old[start] == new[new_start]:
        start, new_start = start + 1, new_start + 1
    while start < end and new_start < new_end and old[end - 1] == new[new_end - 1]:
        end, new_end = end - 1, new_end - 1
    return _Span(start, end, new_start, new_end)


def _fewest_edits(old: list[bytes], new: list[bytes], span: _Span) -> list[_Span] | None:
    """Myers's search, or None once it has cost too much."""
    start, end, new_start, new_end = span
    if start == end or new_start == new_end:
        return [span] if start < end or new_start < new_end else []
    work = _WORK + _WORK_PER_LINE * (end - start + new_end - new_start)
    # For each offset between the two texts: the furthest old line, and the edits to it as a linked list.
    reached: dict[int, tuple[int, _Trail]] = {new_start - start: (start, None)}
    while True:
        further: dict[int, tuple[int, _Trail]] = {}
        for offset, (first, trail) in reached.items():
            at = first
            while at < end and at + offset < new_end and old[at] == new[at + offset]:
                at += 1
            work -= _WORK_PER_EDIT + at - first
            new_at = at + offset
            if at == end and new_at == new_end:
                return _in_order(trail)
            if work < 0:
                return None
            if at < end and further.get(offset - 1, (-1,))[0] <= at:
                further[offset - 1] = at + 1, (at, at + 1, new_at, new_at, trail)
            if new_at < new_end and further.get(offset + 1, (-1,))[0] < at:
                further[offset + 1] = at, (at, at, new_at, new_at + 1, trail)
        reached = further


def _in_order(trail: _Trail) -> list[_Span]:
    edits = []
    while trail:
        edits.append(_Span(*trail[:4]))
        trail = trail[4]
    return edits[::-1]


def _unique_matches(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The longest run, in the order of both texts, of lines that each has once."""
    in_old, in_new = Counter(old), Counter(new)
    place = {line: at for at, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    old_place = {place[line]: at for at, line in enumerate(old) if line in place}
    ends: list[int] = []
    previous: dict[int, int] = {}
    for new_at in old_place:
        length = bisect_left(ends, new_at)
        previous[new_at] = ends[length - 1] if length else -1
        ends[length : length + 1] = [new_at]
    run, new_at = [], ends[-1] if ends else -1
    while new_at >= 0:
        run.append((old_place[new_at], new_at))
        new_at = previous[new_at]
    return run[::-1]
