"""Clean-up that no caller should wait for."""

import queue
import subprocess
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path

from trajfs.mounts.children import log

# A disk hands a deleted file's inode number to the next new file. Git compares that number and the ctime's
# second, so files are kept until any new one must have another second.
_KEEP_SECONDS = 1.1
_TICK_SECONDS = 0.25
_CATCH_UP_SECONDS = 10
_FOLDERS_PER_COMMAND = 1000


class Janitor:
    def __init__(self, folder: Path) -> None:
        self._trash = folder / "trash"
        self._trash.mkdir(exist_ok=True)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._doomed: deque[tuple[float, Path]] = deque()
        self._removing: subprocess.Popen[bytes] | None = None
        self.on_tick: Callable[[], None] = lambda: None
        for leftover in self._trash.iterdir():
            self.remove_soon(leftover)
        self._thread = threading.Thread(target=self._work, name="mount janitor", daemon=True)
        self._thread.start()

    def later(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def catch_up(self) -> None:
        """Wait for the jobs given so far, but not for ever, since one may hang on a mount."""
        done = threading.Event()
        self.later(done.set)
        if self._thread.is_alive():
            done.wait(_CATCH_UP_SECONDS)

    def remove_soon(self, folder: Path) -> None:
        self._doomed.append((time.monotonic() + _KEEP_SECONDS, folder))

    def discard(self, folder: Path) -> None:
        """Take a folder out of sight now, and delete it soon."""
        self.remove_soon(folder.rename(self._trash / uuid.uuid4().hex))

    def close(self) -> None:
        """Finish the jobs. What has not been deleted by then is left for the next start."""
        self._jobs.put(None)
        self._thread.join()
        if self._removing:
            self._removing.kill()
            self._removing.wait()

    def _work(self) -> None:
        next_tick = 0.0
        while True:
            try:
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS
                    self.on_tick()
                    self._remove_due()
                job = self._jobs.get(timeout=_TICK_SECONDS)
                if job is None:
                    return
                job()
            except queue.Empty:
                continue
            except Exception:
                log.exception("cleaning up after a mount failed")

    def _remove_due(self) -> None:
        if self._removing and self._removing.poll() is None:
            return
        due: list[Path] = []
        while self._doomed and self._doomed[0][0] <= time.monotonic() and len(due) < _FOLDERS_PER_COMMAND:
            due.append(self._doomed.popleft()[1])
        if due:
            # Another process, because a large tree would keep the GIL busy.
            self._removing = subprocess.Popen(["rm", "-rf", "--one-file-system", "--", *due])
