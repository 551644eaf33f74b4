"""Stores to evict from, and ways to look inside them."""

import os
import subprocess
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tests.daemons import Daemon
from tests.support import require_root
from trajcache.errors import NotFound
from trajcache.history import Execution
from trajcache.names import BranchId, StateId
from trajcached.space.receipts import output_refs
from trajcached.tables.graph import Graph, StateRecord
from trajcached.tables.ledger import Ledger
from trajfs import patches, reach
from trajfs.keyset import KeySet
from trajfs.store import Store

MB = 1_000_000
# One run of `build` is enough to trust it, so its states can be rebuilt.
TOOLS = {
    "tools": {
        "build": {
            "args": {"command": "string"},
            "run": ["/bin/sh", "-c", "{command}"],
            "deterministic": True,
        }
    }
}


class Rig:
    def __init__(self, daemon):
        self.daemon, self.client = daemon, daemon.client()
        self.space = self.client.space

    def imported(self, files=(), tag=None):
        with tempfile.TemporaryDirectory() as folder:
            for name, data in {"unique": os.urandom(8), **dict(files)}.items():
                Path(folder, name).write_bytes(data)
            return self.client.import_path(folder, tag=tag)

    def build(self, target, command):
        result = self.client.call(target, "build", {"command": command})
        assert result.ok, result.stderr
        return result

    def fate(self, target):
        state = self.client.lookup(target).state
        # A collection may delete it between the two calls.
        with suppress(NotFound):
            if state is not None:
                return "evicted" if self.space.inspect("state", state)["evicted"] else "kept"
        return "deleted"

    def rows(self, table):
        """Only what a collection has flushed."""
        store = Store(self.daemon.store, readonly=True)
        with closing(store), store.env.begin(db=store.table(table)) as txn:
            return dict(txn.cursor())

    @contextmanager
    def ledger(self):
        """The tables of a daemon that has been stopped."""
        with closing(Store(self.daemon.store)) as store, closing(Ledger(store)) as ledger:
            yield ledger

    def pad_ledger(self, state_id, count):
        """Adds cached states that differ from this one only in their user, and returns the last one's id."""
        with self.ledger() as ledger, ledger.change() as change:
            graph = Graph(ledger)
            state = graph.state(state_id)
            for number in range(count):
                state = replace(state, config=replace(state.config, user=str(number)))
                graph.add(change, state, "step")
        return state.id

    def empty(self):
        client, space = self.client, self.space
        space.gc()
        client.quarantine(lift=[each.tool for each in client.quarantine()])
        for state in space.pins():
            space.unpin(state)
        sizes = {key: msgspec.msgpack.decode(row)[-1] for key, row in self.rows("cohorts").items()}
        branches = [BranchId.from_raw(key + n.to_bytes(2)) for key in sizes for n in range(sizes[key])]
        states = map(StateId.from_raw, self.rows("states"))
        space.remove(*filter(client.lookup, branches), *client.tags(), *states)
        assert not self.rows("states")

    def assert_sound_and_tight(self):
        """Every object that is needed is there, and no other but the bases of patches."""
        self.space.gc()
        assert self.space.fsck().problems == ()
        objects, needed = self.rows("objects"), set()

        def read(key):
            if base := patches.base_of(key, objects[key]):
                needed.add(base)
                return patches.apply(objects[key], objects[base])
            return objects[key]

        def need(refs, contents=True):
            needed.update([ref.key for ref, _ in reach.walk(read, refs, KeySet().add, contents=contents)])

        for row in self.rows("states").values():
            record = msgspec.msgpack.decode(
                row, type=StateRecord, dec_hook=lambda kind, raw: kind.from_raw(raw)
            )
            need(reach.of_state(record.state, contents=not record.evicted), not record.evicted)
        for row in self.rows("executions").values():
            need(
                output_refs(
                    msgspec.msgpack.decode(row, type=Execution, dec_hook=lambda kind, raw: kind.from_raw(raw))
                )
            )
        assert set(objects) == needed

    def corrupt(self, data):
        """Flip a bit on disk, wherever these bytes lie."""
        path = self.daemon.store / "data.mdb"
        image, at = path.read_bytes(), -1
        assert data in image
        with path.open("r+b") as file:
            while (at := image.find(data, at + 1)) >= 0:
                os.pwrite(file.fileno(), bytes([data[0] ^ 1]), at)

    @contextmanager
    def storm(self):
        """Collections that keep nothing they need not, one after another. Gives their results."""
        done, calm, failures = [], threading.Event(), []

        def rage():
            try:
                while not calm.is_set():
                    done.append(self.space.gc(0))
                    self.space.compact()
            except Exception as error:
                failures.append(error)

        thread = threading.Thread(target=rage)
        thread.start()
        try:
            yield done
        finally:
            calm.set()
            thread.join()
        assert not failures


@contextmanager
def on_tmpfs(size, **options):
    """A rig whose store has a filesystem of this size to itself, and a budget above that."""
    require_root()
    daemon = Daemon(config="disk_budget_bytes = 1_000_000_000", annotations=TOOLS, **options)
    daemon.store.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", daemon.store], check=True)
    with ExitStack() as cleanup:
        cleanup.callback(daemon.close)
        cleanup.callback(subprocess.run, ["umount", "--lazy", daemon.store], check=True)
        cleanup.callback(daemon.stop)
        daemon.start()
        yield Rig(daemon)


def filler(name, megabytes):
    """A command that writes a file of this size, always the same, that shares no chunk with another name's."""
    return f"seq -f '{name} %.0f' 9999999 | head -c {int(megabytes * MB)} > {name}"
