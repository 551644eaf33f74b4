"""How much of a tree another tree lacks, in weight: one for each entry and one for each chunk."""

import heapq
import sys

from trajfs import diff
from trajfs.objects import CHUNK_BYTES, Entry, Listing
from trajfs.store import Reader

_ENTRY_BYTES = 3072
_EMPTY = Listing()


def weight(entry: Entry) -> int:
    body = entry.blob or entry.listing
    held_chunks = max(0, body.size // CHUNK_BYTES - body.holes) if body else 0
    return 1 + held_chunks + (entry.listing.entries if entry.listing else 0)


def gap(reader: Reader, root: Entry, beneath: Entry | None, effort: int, enough: int = sys.maxsize) -> int:
    """At most this much must lie over `beneath` to give `root`.

    It compares `effort` directories, the heaviest first, and stops once it has found more than `enough`.
    """
    if beneath is None:
        return weight(root)
    known, order = 0, 0
    pending = [(-weight(root), (order, b""), root.listing or _EMPTY, beneath.listing or _EMPTY)]
    while pending and order < effort and known <= enough:
        _, _, ours, theirs = heapq.heappop(pending)
        order += 1
        for name, old, new in diff.changed_names(reader, theirs, ours):
            if new and new.listing and old and old.listing:
                heapq.heappush(pending, (-weight(new), (order, name), new.listing, old.listing))
            elif (known := known + (weight(new) if new else 1)) > enough:
                break
    return known - sum(item[0] for item in pending)


def disk_bytes(reader: Reader, entry: Entry, beneath: Entry | None) -> int:
    """About what a plain layer with that difference takes."""
    if entry.listing and beneath and beneath.listing:
        inside = diff.changed_names(reader, beneath.listing, entry.listing)
        return _ENTRY_BYTES + sum(disk_bytes(reader, new, old) for _, old, new in inside if new)
    body = entry.blob or entry.listing or _EMPTY
    entries = 1 + (entry.listing.entries if entry.listing else 0)
    return max(0, body.size - body.holes * CHUNK_BYTES) + entries * _ENTRY_BYTES
