"""Our two mount drivers as backends, so that the same checks judge them. Each has a scratch store of its own."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar, Literal

from trajfs.backends.folder import FolderBox
from trajfs.backends.protocol import Box, File, Limit
from trajfs.importing import import_path
from trajfs.mounts.mounter import Mounter
from trajfs.state import State
from trajfs.store import Store


class _MountBox(FolderBox):
    def __init__(self, store: Store, mounter: Mounter, state: State, folder: Path) -> None:
        super().__init__(folder)
        self._store, self._mounter = store, mounter
        self._mount = mounter.mount(state, seed=bytes(32), at=folder)

    def list(self) -> Iterator[File]:
        """Commits and mounts again first, so that what is listed and read has been through the store."""
        with self._store.batch() as batch:
            state = self._mount.snapshot(batch, None).state
            batch.commit()
        if state != self._mount.plan.state:
            self._mount.close()
            self._mount = self._mounter.mount(state, seed=bytes(32), at=self.folder)
        return super().list()

    def destroy(self) -> None:
        self._mount.close()
        self.folder.rmdir()


class DriverBackend:
    """Starts a filesystem server, which `close` ends. Raises Refused if the driver cannot work here."""

    driver: ClassVar[Literal["fuse", "overlay"]]
    offline = False

    def __init__(self) -> None:
        self.runtime = f"{self.driver}-driver"
        self.limits = frozenset({Limit.OWNERS, Limit.DEVICES} if os.geteuid() else ())
        with ExitStack() as cleanup:
            # /tmp is often a tmpfs, which overlayfs cannot fully use.
            self._folder = Path(
                tempfile.mkdtemp(prefix="trajcache-driver-", dir=os.environ.get("TMPDIR", "/var/tmp"))
            )
            cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            self._store = Store(self._folder / "store")
            cleanup.callback(self._store.close)
            (self._folder / "blank").mkdir()
            with self._store.batch() as batch:
                self._blank = import_path(batch, self._folder / "blank", rootfs=False)
                batch.commit()
            self._mounter = Mounter(self._store, self._folder / "mounts", self.driver)
            cleanup.callback(self._mounter.close)
            self._cleanup = weakref.finalize(self, cleanup.pop_all().close)

    def create(self) -> Box:
        return _MountBox(self._store, self._mounter, self._blank, Path(tempfile.mkdtemp(dir=self._folder)))

    def close(self) -> None:
        self._cleanup()


class FuseBackend(DriverBackend):
    driver = "fuse"


class OverlayBackend(DriverBackend):
    driver = "overlay"
