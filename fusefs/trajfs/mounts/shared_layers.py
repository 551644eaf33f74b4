"""Lower layers that mounts share. Each is kept for a while after its last mount, so that its caches stay warm."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

_IDLE_LAYERS = 64
# A plain layer takes disk space that no budget counts.
_IDLE_SECONDS_ON_DISK = 60


@dataclass(eq=False)
class Layer:
    path: Path
    drop: Callable[[], None]
    is_on_disk: bool = False


@dataclass(eq=False)
class _Slot:
    layer: Layer | None = None
    users: int = 0
    left_at: float = 0
    making: threading.Lock = field(default_factory=threading.Lock)


class SharedLayers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: dict[Hashable, _Slot] = {}
        # The one that was left first comes first.
        self._idle: OrderedDict[Hashable, _Slot] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    def share(self, held: ExitStack, key: Hashable, make: Callable[[], Layer]) -> Layer:
        """The layer under this key, until `held` closes. Those who want one that is being made wait for it."""
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            slot.users += 1
            self._idle.pop(key, None)
        held.callback(self._leave, key, slot)
        with slot.making:
            slot.layer = slot.layer or make()
            return slot.layer

    def drop_stale(self) -> None:
        stale_at = time.monotonic() - _IDLE_SECONDS_ON_DISK
        with self._lock:
            slots = [
                self._forget(key)
                for place, (key, slot) in enumerate(reversed(list(self._idle.items())))
                if place >= _IDLE_LAYERS
                or not slot.layer
                or (slot.layer.is_on_disk and slot.left_at < stale_at)
            ]
        for slot in slots:
            if slot.layer:
                slot.layer.drop()

    def _forget(self, key: Hashable) -> _Slot:
        del self._idle[key]
        return self._slots.pop(key)

    def _leave(self, key: Hashable, slot: _Slot) -> None:
        with self._lock:
            slot.users -= 1
            if not slot.users:
                slot.left_at, self._idle[key] = time.monotonic(), slot
        self.drop_stale()
