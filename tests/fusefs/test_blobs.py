import os
import random

import pytest

from trajcache.errors import Damaged, Refused
from trajfs import blobs
from trajfs.objects import CHUNK_BYTES, INDEX_FANOUT, Blob, Kind
from trajfs.store import Store


@pytest.mark.parametrize("seed", range(4))
def test_any_route_to_the_same_bytes_gives_the_same_blob(store, seed):
    rng = random.Random(seed)
    sizes = [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES - 5, (INDEX_FANOUT + 1) * CHUNK_BYTES]
    model, blob = bytearray(), Blob()
    with store.batch() as batch:
        for _ in range(25):
            size = rng.choice(sizes)
            model = model[:size].ljust(size, b"\0")
            blob = blobs.truncate(batch, blob, size)
            if size:
                number = rng.choice([0, rng.randrange(blobs.chunk_count(size)), blobs.chunk_count(size) - 1])
                start = number * CHUNK_BYTES
                length = min(CHUNK_BYTES, size - start)
                data = rng.choice([rng.randbytes(length), bytes(length), b"x".ljust(length, b"\0")])
                model[start : start + length] = data
                blob = blobs.patch(batch, blob, [(number, data)], size)
            assert blob == blobs.write(batch, bytes(model))
            offset, length = rng.randrange(size + 2), rng.randrange(3 * CHUNK_BYTES)
            assert blobs.read(batch, blob, offset, length) == model[offset : offset + length]


def test_a_sparse_file_costs_what_it_holds(store, tmp_path):
    with (tmp_path / "sparse").open("w+b") as file, store.batch() as batch:
        os.pwrite(file.fileno(), b"middle", 50 << 30)
        file.truncate(100 << 30)
        blob = blobs.write_file(batch, file.fileno(), 100 << 30)
        batch.commit()
    assert list(blobs.extents(store, blob)) == [(50 << 30, b"middle")]
    assert blob.holes == blobs.chunk_count(100 << 30) - 1
    with store.env.begin() as txn:
        assert txn.stat(store.objects)["entries"] == 1 + blobs.height(100 << 30)


def test_damaged_and_missing_chunks_are_never_returned(store):
    with store.batch() as batch:
        blob = blobs.write(batch, b"right")
        batch.commit()
    key = Kind.CHUNK.letter + blob.digest
    with store.writing() as txn:
        txn.put(key, b"wrong", db=store.objects)
    with pytest.raises(Damaged, match="does not match"):
        blobs.read(store, blob)
    with store.writing() as txn:
        txn.delete(key, db=store.objects)
    with pytest.raises(Damaged, match="missing"):
        blobs.read(store, blob)


def test_a_newer_format_is_refused_untouched(tmp_path):
    (tmp_path / "format").write_text("2\n")
    with pytest.raises(Refused, match="has format 2"):
        Store(tmp_path)
    assert os.listdir(tmp_path) == ["format"]


def test_many_tiny_objects_are_written_in_bounded_transactions(store):
    before = store.env.info()["last_txnid"]
    with store.batch() as batch:
        keys = [Kind.CHUNK.letter + batch.put(Kind.CHUNK, b"%d" % number) for number in range(20_000)]
        batch.commit()
    assert store.has_all(keys)
    assert store.env.info()["last_txnid"] - before == 3
