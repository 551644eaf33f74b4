"""The lines that each step changed in text files. They are for reading: masked lines do not apply."""

from typing import Any

from trajcache.bundle.draft import Draft
from trajcache.bundle.source import History
from trajcache.bundle.values import from_bytes, shortened
from trajcache.names import StateId
from trajcache.text.hunks import hunks

MAX_FILE_PATCH_BYTES = 32 << 10
MAX_STEP_PATCH_BYTES = 128 << 10


class StepPatches:
    """Show every step to `learn` before asking for any."""

    def __init__(self, history: History, draft: Draft) -> None:
        self._history, self._draft, self._scrubber = history, draft, draft.scrubber
        self._learned: set[tuple[StateId, StateId, bool]] = set()

    def learn(self, before: StateId, after: StateId) -> None:
        if before != after and (key := (before, after, self._scrubber.seeking)) not in self._learned:
            self._learned.add(key)
            for edit in self._history.edits(before, after):
                self._scrubber.learn_text(edit.old)
                self._scrubber.learn_text(edit.new)

    def of(self, before: StateId, after: StateId) -> list[dict[str, Any]]:
        patches, room, mask = [], MAX_STEP_PATCH_BYTES, self._scrubber.mask_bytes
        for edit in self._history.edits(before, after) if before != after else ():
            # Whole files are masked, since a hunk may hold the middle of a key, or a value without its name.
            whole = b"".join(hunks(mask(edit.old), mask(edit.new)))
            kept = shortened(whole, MAX_FILE_PATCH_BYTES)
            if len(kept) > room or kept != whole:
                self._draft.omissions["patches that are cut or left out for their length"] += 1
            if kept and len(kept) <= room:
                room -= len(kept)
                patches.append({"path": self._scrubber.portable(edit.path), "hunks": from_bytes(kept)})
        return patches
