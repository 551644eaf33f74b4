"""What a collector needs of the store: the walk, the key set, reservations, and the return of free pages."""

import os
import random
import stat
import subprocess
import sys

import pytest

from trajfs import blobs, importing, reach, trees
from trajfs.free_pages import return_free_pages
from trajfs.keyset import KeySet
from trajfs.objects import CHUNK_BYTES, INDEX_FANOUT, Entry, Kind, new_directory
from trajfs.state import MemoryImage, RunConfig, Slot, State, Tree
from trajfs.store import Store, is_sound


def all_keys(store):
    return [key for page in store.key_pages() for key in page]


def reached(store, refs, **options):
    return {ref.key: ref for ref, _ in reach.walk(store.peek, refs, KeySet().add, **options)}


def allocated(store):
    return (store.folder / "data.mdb").stat().st_blocks * 512


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "source"
    (folder / "many").mkdir(parents=True)
    for number in range(100):
        (folder / "many" / str(number)).write_text(str(number))
    (folder / "twin").hardlink_to(folder / "many" / "7")
    with (folder / "sparse").open("wb") as file:
        file.write(os.urandom(CHUNK_BYTES))
        file.seek(CHUNK_BYTES * INDEX_FANOUT * 3)
        file.write(b"end")
    return folder


def test_a_state_needs_what_its_import_stored(store, folder):
    with store.batch() as batch:
        state = importing.import_path(batch, folder, rootfs=False)
        batch.commit()
    found = reached(store, reach.of_state(state))
    assert {key[:1] for key in set(all_keys(store)) - set(found)} <= {b"t"}  # drafts of directories
    store.delete(set(all_keys(store)) - set(found))
    assert sum(entry.blob.size for _, entry in trees.walk(store, state.tree.root) if entry.blob) == sum(
        path.stat().st_size for path in folder.rglob("*") if path.is_file()
    )
    assert {key[:1] for key in found} == {kind.letter for kind in Kind}
    assert all(ref.span == len(store.peek(key)) for key, ref in found.items() if ref.is_chunk)
    outline = reached(store, reach.of_state(state, contents=False), contents=False)
    assert set(outline) == {key for key in found if key[:1] in b"tl"}


def test_a_memory_image_is_contents_and_a_slot_is_outline(store):
    with store.batch() as batch:
        memory, slot = blobs.write(batch, b"memory"), blobs.write(batch, b"slot")
    slots = (Slot(b"id", "uuid", Entry(stat.S_IFREG, blob=slot)),)
    state = State(Tree(new_directory(b"")), RunConfig("image"), (), slots, MemoryImage(memory, ()))
    assert {ref.key[1:] for ref in reach.of_state(state)} == {memory.digest, slot.digest}
    assert {ref.key[1:] for ref in reach.of_state(state, contents=False)} == {slot.digest}


def test_a_key_set_behaves_as_a_set_and_undoes():
    chance, keys, model, settled = random.Random(5), KeySet(), set(), set()
    # Few buckets, so that each holds many keys.
    pool = [b"c\0" + bytes([chance.randrange(3)]) + chance.randbytes(30) for _ in range(300)]
    keys.settle()
    for _ in range(3000):
        key, choice = chance.choice(pool), chance.random()
        if choice < 0.005:
            keys.settle()
            settled = set(model)
        elif choice < 0.05:
            keys.undo()
            model = set(settled)
        elif choice < 0.5:
            assert keys.add(key) == (key not in model)
            model.add(key)
        else:
            assert (key in keys) == (key in model)


def test_a_sweep_spares_what_batches_claim_and_nothing_else(store):
    def put(batch, data):
        key = Kind.CHUNK.letter + batch.put(Kind.CHUNK, data)
        batch.commit()
        return key

    with store.batch() as batch:
        garbage, again, kept = (put(batch, data) for data in (b"garbage", b"again", b"kept"))
    with store.batch() as early:
        spilled = put(early, b"spilled")
        with store.sweeping() as delete_unreserved:
            with store.batch() as late:
                put(late, b"again")
                assert late.keep([kept])
            assert delete_unreserved(store.key_pages()) == 1
            assert not early.keep([garbage])
    assert set(all_keys(store)) == {spilled, again, kept}
    with store.sweeping() as delete_unreserved:
        assert delete_unreserved(store.key_pages()) == 3


def test_an_import_reservations_the_chunks_that_its_cache_lets_it_skip(store, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 2**62)  # no file is too new to be cached

    def import_folder(batch):
        state = importing.import_path(batch, folder, rootfs=False, cache=tmp_path / "cache")
        return state, {key for key in batch._pending if key[:1] == b"c"}

    with store.batch() as batch:
        import_folder(batch)
        batch.commit()
    with store.batch() as batch:
        state, chunks_put = import_folder(batch)
        assert not chunks_put
        with store.sweeping() as delete_unreserved:
            delete_unreserved(store.key_pages())
        batch.commit()
    assert store.has_all(reached(store, reach.of_state(state)))


def test_returning_free_pages_never_harms_what_is_stored(store):
    chance, stored = random.Random(7), {}
    for _ in range(12):
        with store.batch() as batch:
            for _ in range(400):
                data = chance.randbytes(chance.choice([40, 1500, 5000, CHUNK_BYTES]))
                stored[b"c" + batch.put(Kind.CHUNK, data)] = data
            batch.commit()
        doomed = chance.sample(sorted(stored), len(stored) * 2 // 3)
        store.delete(doomed)
        stored = {key: stored[key] for key in stored.keys() - doomed}
        list(return_free_pages(store))
        assert {key: store.peek(key) for key in all_keys(store)} == stored
        assert allocated(store) < store.table_bytes()["objects"] + (1 << 20)


def test_writers_may_reuse_free_pages_between_the_steps_of_their_return(store):
    with store.batch() as batch:
        keys = [b"c" + batch.put(Kind.CHUNK, os.urandom(3000)) for _ in range(4000)]
        batch.commit()
    store.delete(keys[::2])
    steps = 0
    for _ in return_free_pages(store):
        steps += 1
        with store.batch() as batch:
            keys += [b"c" + batch.put(Kind.CHUNK, os.urandom(3000)) for _ in range(100)]
            batch.commit()
    assert steps > 2
    assert sum(is_sound(key, store.peek(key)) for key in all_keys(store)) == len(keys) - 2000


def test_pages_stay_while_another_process_reads_them(store):
    data = os.urandom(4 << 20)
    with store.batch() as batch:
        key = b"c" + batch.put(Kind.CHUNK, data)
        batch.commit()
    script = (
        f"from pathlib import Path; from {Store.__module__} import Store, is_sound\n"
        f"store = Store(Path({str(store.folder)!r}), readonly=True)\n"
        "with store.env.begin(db=store.objects) as txn:\n"
        f"    print(flush=True); input(); assert is_sound({key!r}, txn.get({key!r}))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as reader:
        reader.stdout.readline()
        store.delete([key])
        list(return_free_pages(store))
        reader.communicate(b"\n")
    assert reader.returncode == 0
    assert allocated(store) > len(data)
    list(return_free_pages(store))
    assert allocated(store) < len(data) // 8
