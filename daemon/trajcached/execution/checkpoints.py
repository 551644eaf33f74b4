"""Between a sandbox's processes and a state that holds them. Every method blocks, and any thread may call it."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache, lru_cache
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from trajcache.hashing import Domain
from trajcache.names import StateId
from trajcached.execution.container import Container
from trajcached.execution.work import Capture
from trajcached.host.fingerprint import Fingerprints
from trajcached.host.restore_class import RestoreClass, describe_host, obstacles
from trajcached.sandbox import Sandbox, Sandboxes, criu
from trajcached.sandbox.criu import Criu, Image, NotExact
from trajcached.sandbox.steps import Caps
from trajcached.tables.graph import Graph
from trajfs import paged_files, reach
from trajfs.mounts import PrivateFiles
from trajfs.objects import Blob
from trajfs.state import Checkpoint, MemoryImage, RootKind, State
from trajfs.store import Batch, Store
from trajfs.trees import show

_SIGNED = Domain("checkpoint")
_UNPACKED_BYTES, _UNPACKED_SECONDS = 256 << 20, 30
# More could take longer to pack than CRIU has left to do, and the processes are frozen meanwhile.
_MOST_PACKED_EARLY = 16 << 20

# Copies a container's processes, and has its files taken at the same moment. Raises NotExact.
TakeMemory = Callable[[Container, Batch, Callable[[], Capture]], Capture]


class ProcessCopy(Struct, frozen=True):
    """Processes that can be restored, on the files of `state`, and the secrets that they were given."""

    state: State
    image: Image
    secrets: Mapping[bytes, Mapping[str, bytes]] = {}


class Signer(Protocol):
    def sign(self, digest: bytes) -> tuple[str, bytes]: ...

    def objection(self, digest: bytes, signer: str, signature: bytes) -> str:
        """Why what is signed so must not be restored, if it must not."""


class Checkpoints:
    def __init__(
        self,
        store: Store,
        graph: Graph,
        program: Criu,
        sandboxes: Sandboxes,
        fingerprints: Fingerprints,
        signer: Signer,
        ceiling: Caps,
    ) -> None:
        self._store, self._criu, self._sandboxes, self._signer = store, program, sandboxes, signer
        self._graph, self._fingerprints, self._ceiling = graph, fingerprints, ceiling
        self._lock, self._unpacking = threading.Lock(), threading.Lock()
        # Forks are mostly restored soon after their checkpoint, or after one another. Oldest first, with deadlines.
        self._unpacked: OrderedDict[StateId, tuple[Image, float]] = OrderedDict()

    def stored(self, container: Container, batch: Batch, take_files: Callable[[], Capture]) -> Capture:
        """A TakeMemory whose state is a checkpoint."""
        if container.secrets:
            raise NotExact("they were given a secret, so their memory is copied only for an immediate fork")
        earlier = cache(lambda: paged_files.EarlierPool(batch, self._earlier_pool(container, batch)))
        packer = lru_cache(1)(lambda image: paged_files.Packer(batch, image.path, earlier()))

        def pack_early(image: Image) -> bool:
            packing, (names, are_all) = packer(image), image.finished_files()
            for name in names:
                packing.add(name, _MOST_PACKED_EARLY)
            return are_all

        snapshot, image = self._dump(container, take_files, pack_early)
        files = replace(snapshot.state, memory=None)
        pool, index = packer(image).finish()
        memory = MemoryImage(
            pool, self._class(files.config.kind, image.notes.keeper_build), Checkpoint(index)
        )
        checkpoint = Checkpoint(index, *self._signer.sign(_signed(files, memory)))
        state = replace(files, memory=replace(memory, checkpoint=checkpoint))
        container.last_checkpoint = state.id
        self._keep(state.id, image)
        return replace(snapshot, state=state)

    def aside(
        self, images: list[Image], container: Container, _: Batch, take_files: Callable[[], Capture]
    ) -> Capture:
        """Once given `images`, a TakeMemory that adds to them and stores no memory."""
        snapshot, image = self._dump(container, take_files)
        images.append(image)
        return snapshot

    def host_class(self, kind: RootKind) -> RestoreClass:
        """That of a checkpoint that is taken here and now. Raises NotExact if there is no CRIU."""
        self._criu.prepare()
        with closing(self._sandboxes.without_root(kind)) as sandbox:
            return self._class(kind, criu.keeper_build(criu.keeper_files(sandbox.link.pid)))

    def objection(self, state_id: StateId) -> str:
        """Why the state is a checkpoint that may not be restored here, if it is."""
        state = self._graph.state(state_id)
        if not (state.memory and (checkpoint := state.memory.checkpoint)):
            return ""
        if found := self._signer.objection(
            _signed(state, state.memory), checkpoint.signer, checkpoint.signature
        ):
            return found
        # `restore` compares the keeper with the very one that it replaces.
        needed = state.memory.restore_class
        return "; ".join(
            obstacles(needed, dict(self._class(state.config.kind, dict(needed).get("keeper", ""))))
        )

    def load(self, state_id: StateId) -> ProcessCopy:
        """Raises NotExact unless it may be restored here. The caller holds the state."""
        state = self._graph.state(state_id)
        memory = state.memory
        assert memory is not None and memory.checkpoint is not None
        self._criu.prepare()
        if objection := self.objection(state_id):
            raise NotExact(objection)
        if kept := self._unpacked.get(state.id):
            return ProcessCopy(state, kept[0])
        with self._unpacking:
            if kept := self._unpacked.get(state.id):
                return ProcessCopy(state, kept[0])
            image = Image()
            paged_files.unpack(self._store, memory.blob, memory.checkpoint.index, image.path)
            self._keep(state.id, image)
            return ProcessCopy(state, image)

    def restore(
        self, copy: ProcessCopy, give_root: Callable[[Sandbox], object], private: PrivateFiles
    ) -> None:
        """Into a fresh sandbox, which `give_root` takes over and puts on the copy's files. Raises NotExact."""
        image, kind = copy.image, copy.state.config.kind
        if lacking := image.notes.files.private - {file.path for file in private}:
            path = show(b"/" + min(lacking))
            raise NotExact(f"a process uses {path}, which its branch wrote into an entropy region")
        criu.restore(
            self._criu, lambda: self._sandboxes.without_root(kind), give_root, image, self._ceiling, kind
        )

    def tidy(self) -> None:
        self._criu.spares.tidy()
        self._drop_old_images()

    def _drop_old_images(self) -> None:
        with self._lock:
            size = sum(image.size for image, _ in self._unpacked.values())
            for state_id, (image, deadline) in list(self._unpacked.items()):
                if deadline < time.monotonic() or (size > _UNPACKED_BYTES and len(self._unpacked) > 1):
                    size -= image.size
                    del self._unpacked[state_id]

    @property
    def needs_tidying(self) -> bool:
        """Does not block."""
        return bool(self._unpacked or self._criu.spares)

    def _dump(
        self,
        container: Container,
        take_files: Callable[[], Capture],
        meanwhile: Callable[[Image], bool] = lambda _: True,
    ) -> tuple[Capture, Image]:
        taken: list[Capture] = []

        def take_private_paths() -> frozenset[bytes]:
            taken.append(take_files())
            return frozenset(file.path for file in taken[-1].private)

        image = criu.dump(self._criu, container.sandbox, take_private_paths, meanwhile)
        return taken[-1], image

    def _earlier_pool(self, container: Container, batch: Batch) -> Blob:
        """Only the branch's own: a pool may hold pages that are no longer used, and they leave with a push."""
        record = container.last_checkpoint and self._graph.states.get(container.last_checkpoint.raw)
        if not (record and record.state.is_checkpoint and record.state.memory):
            return Blob()
        pool = record.state.memory.blob
        keys = [ref.key for ref, _ in reach.walk(self._store.peek, reach.of_blob(pool), bool)]
        return pool if batch.keep(keys) else Blob()

    def _class(self, kind: RootKind, keeper_build: str) -> RestoreClass:
        parts = self._fingerprints.parts(kind)
        own = {name: parts.get(name, "") for name in ("envelope", "host_programs")}
        return tuple(describe_host(parts, own | {"keeper": keeper_build}).items())

    def _keep(self, state_id: StateId, image: Image) -> None:
        with self._lock:
            self._unpacked[state_id] = image, time.monotonic() + _UNPACKED_SECONDS
        self._drop_old_images()


def _signed(state: State, memory: MemoryImage) -> bytes:
    assert memory.checkpoint is not None
    return _SIGNED.of(
        state.without_checkpoint.id.raw, memory.blob, memory.checkpoint.index, memory.restore_class
    )
