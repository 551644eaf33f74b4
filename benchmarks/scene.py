"""A store in which everything has a size: files, history, branches, tags, pins and records."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks import inputs
from benchmarks.harness import run, scratch
from tests.daemons import Daemon
from tests.support import eventually
from trajcache import Client
from trajcache.images import Build
from trajcache.records import Outcome

PORT = 7000
FILES_PER_SIZE = 20
_FILES_PER_FOLDER = 100


class Scene:
    """Has `size` steps in `long`, as many tags, pins and records, and twenty times as many files and branches.

    The methods make what one timed call uses up.
    """

    def __init__(self, size: int, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self.folder = cleanup.enter_context(scratch())
        self.daemon = cleanup.enter_context(Daemon())
        client = self.client = self.daemon.client()
        self.files = inputs.many_files(max(1, size * FILES_PER_SIZE // _FILES_PER_FOLDER), _FILES_PER_FOLDER)
        self.tree, self.empty = client.import_path(self.files, tag="tree"), client.empty(tag="empty")
        # A check waits for the clock to leave the second of the last run, so these are made early.
        self._checkable = [client.branch("tree")[0] for _ in range(9)]
        for number, branch in enumerate(self._checkable):
            branch.sh(f"echo {number} >checked", reuse="first")

        self.argvs = [["sh", "-c", f"echo {number} >d0/note; echo {number}"] for number in range(size)]
        self.recipe = {"base": "tree", "reuse": "first", "steps": [{"argv": each} for each in self.argvs]}
        (self.folder / "recipe.json").write_text(json.dumps(self.recipe))
        self.name = client.realize(self.recipe).name
        [branch] = client.branch("tree", task="long")
        self.long = branch.id
        for number, argv in enumerate(self.argvs):
            client.tag(f"step-{number}", client.space.pin(branch.exec(argv, reuse="first").state))
            self.outcome = client.records.add(branch, Outcome("going", "runtime", terminal=False)).id
        client.branch("tree", size * FILES_PER_SIZE)

        self.image = os.urandom(size * 10_000)
        (self.folder / "image").write_bytes(self.image)
        self.remembering = client.fleet.attach_memory("tree", self.folder / "image")
        self.key = client.fleet.key()
        client.export(self.long, self.folder / "bundle.json", format="bundle")
        client.export(self.long, self.folder / "atif.json", format="atif")
        run("openssl", "genpkey", "-algorithm", "ed25519", "-out", self.folder / "key.pem")

    def unique(self) -> str:
        return f"n{os.urandom(6).hex()}"

    def branch(self) -> str:
        return self.client.branch(self.long)[0].id

    def checkable(self) -> str:
        return self._checkable.pop().id

    def state(self) -> str:
        return self.client.write_file("tree", "d0/note", self.unique()).state

    def pinned(self) -> str:
        return self.client.space.pin(self.state())

    def new_files(self) -> Path:
        """A folder that no import has seen."""
        run("cp", "-al", self.files, folder := self.folder / self.unique())
        return folder

    def built_folder(self) -> Path:
        """A Dockerfile's folder whose image is in the store, so that no builder is timed."""
        ((folder := self.new_files()) / "Dockerfile").write_text("FROM scratch\n")
        self.client.tag(Build(folder / "Dockerfile", folder).tag, "tree")
        return folder

    def mount(self) -> Path:
        return self.client.mount("tree").path

    def written_mount(self) -> Path:
        ((path := self.mount()) / "d0/note").write_text(self.unique())
        return path

    def listening(self) -> str:
        """A branch with a server that closes each connection to PORT."""
        serve = f"import socket; s = socket.create_server(('', {PORT})); print('up')\nwhile 1: s.accept()[0].close()"
        server = self.client.start(branch := self.branch(), ["python3", "-uIS", "-c", serve])
        self._cleanup.enter_context(server).read_until("up")
        return branch

    def running(self) -> str:
        """A branch whose command has begun."""
        branch, heard = self.branch(), list[Any]()
        pool = self._cleanup.enter_context(ThreadPoolExecutor(1))
        pool.submit(self.client.sh, branch, "echo; sleep 60", on_output=lambda *piece: heard.append(piece))
        eventually(lambda: heard, "the command has begun")
        return branch

    @cached_property
    def peer(self) -> Client:
        """Gives the daemon a remote, which its misses consult from now on, and a second daemon to share it with."""
        env = {"TRAJCACHE_REMOTE": f"file://{self.folder}/remote"}
        (self.folder / "remote").mkdir()
        self.daemon.own_env |= env
        self.daemon.restart()
        peer: Client = self._cleanup.enter_context(Daemon(env=env)).client()
        peer.fleet.trust(self.key)
        self.client.fleet.trust(peer.fleet.key())
        self.client.fleet.push(self.tree)
        peer.fleet.pull(self.tree)
        return peer

    def unpushed(self) -> str:
        assert self.peer
        return self.state()

    def unpulled(self) -> str:
        state = self.peer.write_file(self.tree, "d0/note", self.unique()).state
        self.peer.fleet.push(state)
        return state

    def other_key(self) -> str:
        return self.peer.fleet.key()

    def trusted_key(self) -> str:
        self.client.fleet.trust(key := self.other_key())
        return key

    def restarted(self) -> None:
        self.daemon.restart()
        self.client.tags()

    def stopped(self) -> None:
        self.daemon.stop()
