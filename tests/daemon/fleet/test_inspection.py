"""Fetched trees are untrusted input. Every state here has true digests and a true id."""

import random
import stat
from contextlib import closing

import pytest
import zstandard
from msgspec.msgpack import encode
from msgspec.structs import replace

from trajcache.errors import Damaged
from trajcached.fleet import packs
from trajcached.fleet.bucket import Bucket
from trajcached.fleet.contents import Contents
from trajcached.fleet.download import Downloads
from trajcached.fleet.locations import Locations
from trajcached.fleet.remote_packs import RemotePacks
from trajcached.fleet.upload import Upload
from trajcached.tables.graph import Graph
from trajcached.tables.ledger import Ledger
from trajfs import blobs, reach, trees
from trajfs.editor import Editor
from trajfs.objects import CHUNK_BYTES, MAX_DEPTH, Blob, Entry, Kind, Listing, new_directory
from trajfs.state import Region, RunConfig, Slot, State, Tree
from trajfs.store import Fork, Leaf, Store

FILE = Entry(stat.S_IFREG | 0o644, blob=Blob())


class End:
    """One store and its view of the remote, without a daemon."""

    def __init__(self, folder, remote):
        self.store = Store(folder)
        self.ledger = Ledger(self.store)
        self.graph, self.remote = (
            Graph(self.ledger),
            RemotePacks(Bucket(f"file://{remote}", 60), Locations(self.store)),
        )
        self.contents = Contents(self.store, self.remote)
        self.downloads = Downloads(self.store, self.graph, self.remote, self.contents)
        self.store.fetch_missing = self.contents.fetch

    def push(self, build):
        with self.store.batch() as batch:
            state = build(batch)
            batch.commit()
        Upload(self.store, self.remote).state(state)
        return state

    def fetch(self, state):
        with self.downloads.state(state.id) as found, self.ledger.change() as change:
            self.graph.add(change, found, "remote")

    def close(self):
        self.remote.close()
        self.ledger.close()
        self.store.close()


@pytest.fixture
def ends(tmp_path):
    with closing(End(tmp_path / "a", tmp_path / "r")) as a, closing(End(tmp_path / "b", tmp_path / "r")) as b:
        yield a, b


def listing(batch, node):
    return trees.describe(node, batch.put(Kind.TREE, encode(node)))


def folder(inside):
    return replace(new_directory(b""), listing=inside)


def state_of(inside, links=b"", **fields):
    return State(Tree(folder(inside), links), **({"config": RunConfig("image")} | fields))


def holding(entries, **fields):
    return lambda batch: state_of(listing(batch, Leaf(entries)), **fields)


def linked(groups, entries):
    return lambda batch: state_of(listing(batch, Leaf(entries)), batch.put(Kind.LINKS, encode(groups)))


def lying(**lie):
    def build(batch):
        inner = replace(listing(batch, Leaf({b"x": FILE})), **lie)
        return state_of(listing(batch, Leaf({b"d": folder(inner)})))

    return build


def with_file(change):
    def build(batch):
        blob = change(blobs.write(batch, b"x" * (3 * CHUNK_BYTES)))
        return state_of(listing(batch, Leaf({b"f": replace(FILE, blob=blob)})))

    return build


def many(batch, count=100):
    return trees.update(batch, Listing(), {b"%d" % number: FILE for number in range(count)})


def shuffled(batch):
    return state_of(listing(batch, Fork(batch.node(many(batch).node).parts[::-1])))


def part_as_whole(batch):
    return state_of(batch.node(many(batch, 1000).node).parts[0])


def nested(depth, names=(b"d",)):
    def build(batch):
        inside = Listing()
        for _ in range(depth):
            inside = listing(batch, Leaf(dict.fromkeys(names, folder(inside))))
        return state_of(inside)

    return build


TWIN = replace(FILE, links=2)
HOSTILE = {
    **{
        f"name {name!r:.12}": (holding({name: FILE}), "is not a name")
        for name in (b"..", b".", b"", b"a/b", b"a\0", b"n" * 256)
    },
    "order": (holding({b"b": FILE, b"a": FILE}), "out of order"),
    "large leaf": (holding({b"%03d" % number: FILE for number in range(33)}), "split in the wrong way"),
    "shuffled trie": (shuffled, "wrong part"),
    "part of a trie": (part_as_whole, "wrong part"),
    "content": (lying(content=bytes(32)), "not what its listing says"),
    "count": (lying(entries=7), "not what its listing says"),
    "no type": (holding({b"x": Entry(0o644)}), "kind that its mode says"),
    "link with bytes": (holding({b"x": replace(FILE, mode=stat.S_IFLNK, target=b"/")}), "kind that its mode"),
    "owner": (holding({b"x": replace(FILE, uid=-1)}), "out of range"),
    "target": (holding({b"x": Entry(stat.S_IFLNK, target=b"a\0b")}), "out of range"),
    "overlay order": (
        holding({b"x": replace(FILE, xattrs=((b"trusted.overlay.redirect", b"/"),))}),
        "attribute",
    ),
    "size": (holding({b"x": replace(FILE, blob=Blob(size=-1))}), "impossible size"),
    "long index": (with_file(lambda blob: replace(blob, size=2 * CHUNK_BYTES)), "beyond its end"),
    "holes": (with_file(lambda blob: replace(blob, holes=1)), "miscounted"),
    "depth": (nested(MAX_DEPTH + 1), "nested more than"),
    "bomb": (nested(40, (b"a", b"b")), "entries"),
    "unlisted link": (holding({b"a": TWIN, b"b": TWIN}), "does not match its hard links"),
    "false link": (
        linked([[b"a", b"b"]], {b"a": TWIN, b"b": replace(TWIN, uid=1)}),
        "differs from its links",
    ),
    "escaping link": (linked([[b"../a", b"b"]], {b"a": TWIN, b"b": TWIN}), "differs from its links"),
    "link table": (linked({"a": 1}, {b"a": FILE}), "malformed"),
    "workspace": (holding({b"usr": FILE}, config=RunConfig("workspace")), "other folders"),
    "variable": (holding({b"x": FILE}, config=RunConfig("image", ((b"A=B", b""),))), "settings"),
    "policy": (holding({b"x": FILE}, regions=(Region(b"y", "random:99999999999"),)), "has the policy"),
    "slot": (
        holding({b"x": FILE}, regions=(Region(b"**", "uuid"),), slots=(Slot(b"../y", "uuid", FILE),)),
        "entropy region can fill",
    ),
}


@pytest.mark.parametrize("build, fault", HOSTILE.values(), ids=HOSTILE)
def test_a_state_that_no_store_could_have_written_is_refused(ends, build, fault):
    a, b = ends
    b.fetch(a.push(lambda batch: state_of(many(batch, 1000))))
    state = a.push(build)
    with pytest.raises(Damaged, match=fault):
        b.fetch(state)
    assert not b.graph.is_present(state.id)


def test_the_deepest_tree_passes(ends):
    ends[1].fetch(ends[0].push(nested(MAX_DEPTH)))


@pytest.mark.parametrize("seed", range(3))
def test_a_line_of_random_edits_arrives_as_it_was_sent(ends, seed):
    (a, b), chance = ends, random.Random(seed)
    tree, files = None, []

    def edit(batch):
        editor = Editor(batch, tree)
        for _ in range(chance.choice((1, 5, 150))):
            path = b"%d/\xff%d" % (chance.randrange(3), chance.randrange(200))
            editor.make_parents(path)
            if chance.random() < 0.2 and (existing := [each for each in files if editor.get(each)]):
                editor.link(chance.choice(existing), path)
            elif chance.random() < 0.2:
                editor.remove(path)
            else:
                blob = blobs.write(batch, chance.randbytes(chance.choice((0, 9, 9, 9, 70_000))))
                editor.put(
                    path, replace(FILE, blob=blobs.truncate(batch, blob, chance.choice((blob.size, 1 << 34))))
                )
                files.append(path)
        return State(editor.finish(), RunConfig("image"))

    for _ in range(6):
        state = a.push(edit)
        tree = state.tree
        if chance.random() < 0.7:
            b.fetch(state)
    b.fetch(state)
    b.contents.complete(reach.of_state(state))
    for ref, _ in reach.walk(a.store.peek, reach.of_state(state), bool):
        assert b.store.peek(ref.key) == a.store.peek(ref.key)


def test_the_end_of_a_long_rollout_takes_few_requests(ends):
    (a, b), tree = ends, None

    def step(batch):
        editor = Editor(batch, tree)
        editor.put(b"%d" % number, replace(FILE, blob=blobs.write(batch, b"file %d" % number)))
        return State(editor.finish(), RunConfig("image"))

    for number in range(100):  # noqa: B007
        state = a.push(step)
        tree = state.tree
    b.fetch(state)
    for name, entry in trees.entries(b.store, tree.root.listing):
        assert blobs.read(b.store, entry.blob) == b"file " + name
    assert b.remote.bucket.traffic.requests < 40


def test_reading_on_reads_further_ahead_and_a_jump_does_not(ends):
    (a, b), data = ends, random.Random(0).randbytes(20 << 20)
    state = a.push(lambda batch: holding({b"f": replace(FILE, blob=blobs.write(batch, data))})(batch))
    b.fetch(state)
    blob, traffic = trees.lookup(b.store, state.tree.root, b"f").blob, b.remote.bucket.traffic
    assert blobs.read(b.store, blob, 19 << 20, 1) == data[19 << 20 :][:1]
    assert traffic.received_bytes < 1 << 20
    assert blobs.read(b.store, blob) == data
    assert traffic.requests < 15 and traffic.received_bytes < 21 << 20


def test_a_second_store_with_the_same_files_sends_only_what_differs(ends):
    data = random.Random(0).randbytes(5 << 20)
    for end, name in zip(ends, (b"one", b"other"), strict=True):
        end.push(
            lambda batch, name=name: holding({name: replace(FILE, blob=blobs.write(batch, data))})(batch)
        )
    assert ends[1].remote.bucket.traffic.sent_bytes < 10_000


@pytest.mark.parametrize("content", [encode([bytes(2 << 20)]), encode([b"a", b"b"]), b"\xc1"], ids=range(3))
def test_a_frame_that_is_too_large_or_not_what_its_index_says_is_refused(content):
    frame = packs.Frame(b"c" + bytes(32), zstandard.compress(content))
    name, data = packs.make_pack((), [], [frame])
    with pytest.raises(Damaged):
        packs.read_frame(name, packs.read_index(name, data[: name.index_size]), 0, memoryview(frame.data))
