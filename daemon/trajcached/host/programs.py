"""One digest of the host files that a workspace sees, kept current through inotify."""

import contextlib
import ctypes
import logging
import os
import stat
import struct
import termios
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from trajcache.errors import Unavailable
from trajcache.hashing import Domain
from trajcached.host import folder_scan
from trajcached.host.folder_scan import UNWATCHED, Folder
from trajcached.sandbox import host

_PROGRAMS = Domain("host programs")
_EVENT = struct.Struct("iIII")
_OVERFLOW, _ABOUT_A_FOLDER = 0x4000, 0x40000000
_log = logging.getLogger(__name__)
# PyDLL keeps the interpreter lock, which would cost far more to win back than these calls take.
_libc = ctypes.PyDLL(None)


class HostPrograms:
    def __init__(self, hidden: Iterable[Path] = (), root: Path = Path("/")) -> None:
        self._hidden, self._root = tuple(hidden), root
        self._lock = threading.Lock()
        self._closed = False
        self._inotify = -1
        self._settled: bytes | None = None
        self._refreshes = 0
        self._latest = (0, b"")
        self._forget_everything()

    def settled_digest(self) -> bytes | None:
        """The digest, unless that would take a scan."""
        # In this order: whoever empties the queue clears `_settled` first.
        return self._settled if self._is_quiet() else None

    def digest(self) -> bytes:
        """Reflects every change that was complete before the call. The first call scans the host."""
        if settled := self.settled_digest():
            return settled
        begun_before = self._refreshes
        with self._lock:
            if self._closed:
                raise Unavailable("the daemon is shutting down")
            if self._settled and self._is_quiet():
                return self._settled
            # Callers share a refresh that began after they came. Without watches, every call needs one.
            if self._latest[0] <= begun_before:
                self._settled = None
                self._refreshes += 1
                try:
                    self._latest = self._refreshes, self._refresh()
                except BaseException:
                    self._forget_everything()
                    raise
            return self._latest[1]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._forget_everything()

    def _is_quiet(self) -> bool:
        waiting = ctypes.c_int(1)
        _libc.ioctl(self._inotify, termios.FIONREAD, ctypes.byref(waiting))
        return waiting.value == 0

    def _forget_everything(self) -> None:
        self._settled = None
        inotify, self._inotify = self._inotify, -1
        if inotify >= 0:
            os.close(inotify)
        self._trees: tuple[object, ...] = ()
        self._folders: dict[bytes, Folder] = {}
        self._paths: defaultdict[int, set[bytes]] = defaultdict(set)
        self._outer_watches: set[int] = set()

    def _refresh(self) -> bytes:
        stale = self._read_events()
        if self._inotify < 0:
            self._forget_everything()
            self._inotify = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        view = self._watched_view()
        files, roots = [], {}
        for path, (real, inode) in view.shown.items():
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(real)
                is_folder = stat.S_ISDIR(status.st_mode)
                files.append(
                    (os.fsencode(path), os.fsencode(real), () if is_folder else folder_scan.identity(status))
                )
                if is_folder:
                    roots[os.fsencode(real)] = inode
        skipped = {os.fsencode(os.path.realpath(path)) for path in view.hidden}

        if self._trees != (roots, skipped):
            for tree in list(self._folders):
                self._drop(tree)
            self._trees = (roots, skipped)
            self._keep(folder_scan.scan_trees_apart(self._inotify, list(roots), skipped))
            if self._paths[UNWATCHED]:
                _log.warning(
                    "%d of the host's folders cannot be watched, so workspace steps are slow until you raise "
                    "fs.inotify.max_user_watches and _instances, or list large folders in hidden_folders",
                    len(self._paths[UNWATCHED]),
                )
        else:
            self._rescan(stale | self._paths[UNWATCHED], skipped)

        links = [(os.fsencode(path), os.fsencode(target)) for path, target in view.links.items()]
        digest = _PROGRAMS.of(files, links, sorted(folder.digest for folder in self._folders.values()))
        if not self._paths[UNWATCHED] and UNWATCHED not in self._outer_watches:
            self._settled = digest
        return digest

    def _watched_view(self) -> host.HostView:
        """Look again until the folders that decide the view were all being watched beforehand."""
        self._outer_watches = set()
        watched: set[str] = set()
        while True:
            view = host.survey(self._hidden, self._root)
            fresh = host.deciding_folders(view, self._root) - watched
            if not fresh:
                return view
            watched |= fresh
            readable = (os.fsencode(folder) for folder in fresh if os.access(folder, os.R_OK))
            self._outer_watches |= {folder_scan.add_watch(self._inotify, folder) for folder in readable}

    def _read_events(self) -> set[bytes]:
        """The folders to scan again."""
        stale: set[bytes] = set()
        for watch, mask, name in list(self._events()):
            if mask & _OVERFLOW:
                self._forget_everything()
                return set()
            for path in list(self._paths.get(watch, ())):
                stale.add(path)
                # What lies there now may be another tree, or newly readable.
                if name and mask & _ABOUT_A_FOLDER:
                    self._drop(path + b"/" + name)
        return stale

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        while self._inotify >= 0 and not self._is_quiet():
            data, offset = os.read(self._inotify, 1 << 20), 0
            while offset < len(data):
                watch, mask, _, size = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + size
                yield watch, mask, data[offset - size : offset].rstrip(b"\0")

    def _rescan(self, stale: set[bytes], skipped: set[bytes]) -> None:
        if stale:
            # So that the next write gets another change time than the last.
            time.sleep(host.CLOCK_TICK_SECONDS)
        for path in sorted(stale):
            if old := self._folders.get(path):
                new = folder_scan.scan_folder(self._inotify, path, skipped)
                for child in set(old.children) - set(new.children):
                    self._drop(child)
                self._paths[old.watch].discard(path)
                self._keep({path: new})
                unseen = (child for child in new.children if child not in self._folders)
                self._keep(folder_scan.scan_trees(self._inotify, unseen, skipped))

    def _keep(self, folders: dict[bytes, Folder]) -> None:
        self._folders |= folders
        for path, folder in folders.items():
            self._paths[folder.watch].add(path)

    def _drop(self, tree: bytes) -> None:
        waiting = [tree]
        while waiting:
            path = waiting.pop()
            if folder := self._folders.pop(path, None):
                waiting += folder.children
                self._paths[folder.watch].discard(path)
                if not self._paths[folder.watch]:
                    del self._paths[folder.watch]
                    if folder.watch not in self._outer_watches:
                        _libc.inotify_rm_watch(self._inotify, folder.watch)
