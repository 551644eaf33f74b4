"""The annotations file, read again whenever it changes."""

import logging
import os
import threading
from pathlib import Path

import trio

from trajcache.errors import InvalidInput
from trajcache.tools import Toolbox
from trajcached.base.waiting import in_thread
from trajcached.cache.quarantine import Quarantine

_log = logging.getLogger(__name__)
_POLL_SECONDS = 1


class ToolFile:
    """A call that has begun keeps the tools that it began with."""

    def __init__(self, path: Path | None, quarantine: Quarantine) -> None:
        # A pipe can be read only once.
        self._path, self._quarantine = path if path and path.is_file() else None, quarantine
        self._lock = threading.Lock()
        self._seen: tuple[int, ...] | None = None

    async def watch(self) -> None:
        while self._path:
            await trio.sleep(_POLL_SECONDS)
            await in_thread(lambda _: self.current())

    def current(self) -> Toolbox:
        """The tools as the file now has them or, if it has a fault, as it last had them. Blocks."""
        with self._lock:
            if self._path and (identity := _identity(self._path)) != self._seen:
                self._seen = identity
                try:
                    self._quarantine.use(Toolbox.load(self._path))
                except InvalidInput as error:
                    _log.error("%s; the daemon keeps the tools that it had", error)
        return self._quarantine.toolbox


def _identity(path: Path) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
