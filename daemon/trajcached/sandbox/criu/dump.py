"""Copies a sandbox's processes into an image. They are stopped meanwhile, and then run on."""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from trajcached.sandbox.criu import connections
from trajcached.sandbox.criu.image import Image, Notes
from trajcached.sandbox.criu.keeper_build import keeper_build
from trajcached.sandbox.criu.layout import Layout, file_key, keeper_files
from trajcached.sandbox.criu.program import Criu, NotExact, NotExactNow, join, refusing_on_failure
from trajcached.sandbox.criu.run import Run
from trajcached.sandbox.criu.survey import Survey
from trajcached.sandbox.criu.waits import Waits
from trajcached.sandbox.inside.linux import has_system_v_objects
from trajcached.sandbox.inside.walls import WORKSPACE_FOLDERS
from trajcached.sandbox.sandbox import Sandbox

# Looking again for an obstacle that may pass is cheap, so it is done about twenty times. A dump is not.
_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS, _MOST_RUNS = 0.001, 0.15, 3
# A deleted file that is still open goes into the image.
_MOST_DELETED_BYTES = "2G"
# CRIU finds a watched path by walking these, so the large ones come last.
_SEARCHED_LAST = ("opt", "usr")
_NEVER_SEARCHED = ("proc", "sys", "dev")
# CRIU only warns of these.
_LOSSES = {
    "events will be dropped": "a process has file events that it has not read, and CRIU would drop them",
    "Read queue is dropped": "a process has datagrams that it has not read, and CRIU would drop them",
}

# Takes the state's files, and gives the paths of the branch's own writes into entropy regions.
TakeFiles = Callable[[], frozenset[bytes]]
# Is given the unfinished image again and again while CRIU is at work, until it says that it is done.
Meanwhile = Callable[[Image], bool]

# Each keeper's build, and CRIU's names for its files. A keeper loads nothing once it runs.
_keepers: WeakKeyDictionary[Sandbox, tuple[str, dict[str, bytes]]] = WeakKeyDictionary()


@refusing_on_failure()
def dump(criu: Criu, sandbox: Sandbox, take_files: TakeFiles, meanwhile: Meanwhile = lambda _: True) -> Image:
    """`take_files` is called while the processes are stopped. Only its last call counts, and none after NotExact."""
    criu.prepare()
    if not (sandbox.group and sandbox.group.can_freeze):
        raise NotExact("checkpoints need a cgroup v2 hierarchy that the daemon can write to")
    pause, runs_left = _FIRST_PAUSE_SECONDS, _MOST_RUNS
    while True:
        attempt = _Dump(criu, sandbox, sandbox.group.freezer, take_files)
        try:
            return attempt.take(meanwhile, is_first_run=runs_left == _MOST_RUNS)
        except NotExactNow:
            runs_left -= attempt.ran_criu
            if not runs_left or pause > _LAST_PAUSE_SECONDS:
                raise
        time.sleep(_LAST_PAUSE_SECONDS if attempt.ran_criu else pause)
        pause *= 1.3


class _LoadedDump:
    """CRIU, waiting in a sandbox's namespaces to write `image`."""

    def __init__(self, criu: Criu, sandbox: Sandbox, pid: int, words: list[str | bytes]) -> None:
        self._sandbox, self.image, self.run = sandbox, Image(), Run(criu)
        try:
            self._is_in_its_ipc = self.run.in_its_thread(lambda: _enter(criu, pid))
            if not sandbox.is_alive():  # its number may be another process's by now
                raise NotExact("the sandbox died")
            self.run.start([*words, "-D", f"/proc/self/fd/{self.run.pass_on(self.image.descriptor)}"])
        except BaseException:
            self.close()
            raise

    def is_fit(self) -> bool:
        is_ready = self.run.is_waiting and self._sandbox.is_alive() and self._is_in_its_ipc
        return is_ready and not self.run.in_its_thread(has_system_v_objects)

    def close(self) -> None:
        self.run.close()


def _enter(criu: Criu, pid: int) -> bool:
    """From inside, CRIU leaves a namespace alone. No step can change the host's name.

    Says whether that goes for the System V objects too, as there are none.
    """
    for kind in ("net", "uts", "ipc"):
        join(pid, kind)
    if has_objects := has_system_v_objects():
        join("self", "ipc")
    criu.enter_mounts()
    return not has_objects


class _Dump:
    def __init__(self, criu: Criu, sandbox: Sandbox, freezer: Path, take_files: TakeFiles) -> None:
        self._criu, self._sandbox, self._freezer, self._take_files = criu, sandbox, freezer, take_files
        self._pid = sandbox.link.pid
        self._layout = Layout(self._pid)
        self.ran_criu = False

    def take(self, meanwhile: Meanwhile, *, is_first_run: bool) -> Image:
        waits, spares = Waits(self._freezer), self._criu.spares
        with self._sandbox.frozen(), contextlib.ExitStack() as stack:
            words = self._describe()
            key, load = (
                (self._sandbox, *words),
                partial(_LoadedDump, self._criu, self._sandbox, self._pid, words),
            )
            loaded = stack.enter_context(contextlib.closing(spares.take(key, load)))
            self._image = loaded.image
            # CRIU touches nothing until all that we know to refuse has been looked for.
            self._survey = Survey(self._pid, self._layout.state_mounts(self._sandbox.kind))
            ends = connections.connections(self._pid)
            connections.check(ends, self._survey.sockets)
            self._has_data_in_flight = any(end.unsent_bytes or not end.is_established for end in ends)
            if self._has_data_in_flight:
                stack.enter_context(connections.locked(self._pid))
            self._channel = self._layout.channel()
            if not (is_repeated := self._sandbox in _keepers):
                files = keeper_files(self._pid)  # before CRIU maps its own code into the keeper
                _keepers[self._sandbox] = (
                    keeper_build(files),
                    {file_key(link): path for path, link in files.items()},
                )
            self._keeper_build, self._keeper_files = _keepers[self._sandbox]
            waits.start_again()
            self.ran_criu = True
            # Only CRIU sees some files, such as one that is on its way through a socket.
            may_link = self._survey.has_lost_names or not is_first_run
            warnings = self._copy(loaded.run, lambda: meanwhile(self._image), may_link)
        for sign, cause in _LOSSES.items():
            if sign in warnings:
                raise NotExactNow(cause)
        if is_repeated:
            spares.order(key, load)
        return self._image

    def _copy(self, run: Run, meanwhile: Callable[[], bool], may_link: bool) -> str:
        external = (f"external {key}" for key in (f"unix[{self._channel}]", *self._keeper_files))
        options = [f"tree {self._pid}", *external]
        if may_link:
            # CRIU links a file that has lost its name, and unlinks it at its very end. The files are taken before.
            return run.finish([*options, "link-remap"], self._finish, meanwhile)
        # Otherwise it changes no file, and the processes run none of their own code until we thaw them.
        if not self._survey.has_watches:
            return run.finish(options, meanwhile=meanwhile, at_the_start=self._finish)
        warnings = run.finish(options, meanwhile=meanwhile)
        self._finish()  # reading /dev/shm sooner would give CRIU events that it cannot copy
        return warnings

    def _describe(self) -> list[str | bytes]:
        words: list[str | bytes] = ["dump", "--leave-running", "--freeze-cgroup", str(self._freezer)]
        words += ["--ghost-limit", _MOST_DELETED_BYTES, "--force-irmap"]
        for folder in self._searched_folders():
            words += ["--irmap-scan-path", f"/{folder}"]
        for point in self._layout.external_mounts:
            words += ["--external", b"mnt[%s]:%s" % (point, point)]
        return words

    def _searched_folders(self) -> list[str]:
        if self._sandbox.kind == "workspace":
            return list(WORKSPACE_FOLDERS)
        with os.scandir(f"/proc/{self._pid}/root") as entries:
            names = {entry.name for entry in entries if entry.is_dir(follow_symlinks=False)}
        return sorted(names.difference(_NEVER_SEARCHED), key=lambda name: (name in _SEARCHED_LAST, name))

    def _finish(self) -> None:
        sandbox = self._sandbox
        self._image.write_volatile_files(sandbox.save_volatile_files())
        self._image.write_notes(
            Notes(
                self._keeper_build,
                self._layout.external_mounts,
                f"socket:[{self._channel}]",
                self._keeper_files,
                self._survey.files(self._take_files()),
                self._has_data_in_flight,
                sandbox.last_pid(),
                sandbox.has_network,
                sandbox.caps,
            )
        )
