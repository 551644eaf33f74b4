"""Memory images: stored by page, and part of a state."""

import random
import zlib

import pytest

from trajfs import blobs, paged_files, reach
from trajfs.objects import CHUNK_BYTES, Blob, new_directory
from trajfs.paged_files import PAGE_BYTES
from trajfs.state import Checkpoint, MemoryImage, RunConfig, State, Tree


def round_trip(store, folder, files, earlier=None):
    for name in ("in", "out"):
        (folder / name).mkdir(parents=True)
    for name, data in files.items():
        (folder / "in" / name).write_bytes(data)
    with store.batch() as batch:
        pool, index = paged_files.Packer(
            batch, str(folder / "in"), paged_files.EarlierPool(store, earlier or Blob())
        ).finish()
        batch.commit()
    paged_files.unpack(store, pool, index, str(folder / "out"))
    assert {path.name: path.read_bytes() for path in (folder / "out").iterdir()} == files
    return pool


def chunks(store, pool):
    return {digest for _, digest in blobs.chunk_digests(store, pool)}


@pytest.mark.parametrize("seed", range(5))
def test_every_version_comes_back_whole_and_a_pool_keeps_little_that_is_dead(store, tmp_path, seed):
    chance, pages, pool = random.Random(seed), [], None
    for version in range(12):
        for _ in range(chance.randrange(60)):
            short = (b"\0" + chance.randbytes(chance.choice([2, 900]))).ljust(PAGE_BYTES, b"\0")
            page = chance.choice([chance.randbytes(PAGE_BYTES), short, bytes(PAGE_BYTES), *pages[:1]])
            pages.insert(chance.randint(0, len(pages)), page)
        kept = chance.choice([1, 1, 0.9, 0.2])
        pages = [page for page in pages if chance.random() < kept]
        whole = b"".join(pages)
        cut = chance.randint(0, len(pages)) * PAGE_BYTES
        files = {"a": whole[:cut], "b": whole[cut:] + chance.randbytes(chance.randrange(9)), "empty": b""}
        pool = round_trip(store, tmp_path / str(version), files, pool)
        assert len(chunks(store, pool)) * CHUNK_BYTES <= 4 * len(whole) + 2 * CHUNK_BYTES


def test_a_page_that_shifts_all_others_costs_one_chunk(store, tmp_path):
    chance = random.Random(0)
    memory = chance.randbytes(1024 * PAGE_BYTES)
    first = round_trip(store, tmp_path / "1", {"pages": memory, "forked child": memory})
    second = round_trip(store, tmp_path / "2", {"pages": chance.randbytes(PAGE_BYTES) + memory}, first)
    assert len(chunks(store, first)) * CHUNK_BYTES == len(memory)
    assert len(chunks(store, second) - chunks(store, first)) == 1


@pytest.mark.parametrize("written", [0, 9, 20 * PAGE_BYTES, 40 * PAGE_BYTES])
def test_a_file_that_was_read_early_comes_back_whole_even_if_it_was_not_finished(store, tmp_path, written):
    memory = random.Random(0).randbytes(40 * PAGE_BYTES)
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    with store.batch() as batch, open(tmp_path / "in/pages", "wb", 0) as file:
        packer = paged_files.Packer(batch, str(tmp_path / "in"), paged_files.EarlierPool(store, Blob()))
        file.write(memory[:written])
        packer.add("pages")
        file.write(memory[written:])
        pool, index = packer.finish()
        batch.commit()
    paged_files.unpack(store, pool, index, str(tmp_path / "out"))
    assert (tmp_path / "out/pages").read_bytes() == memory


def test_pages_with_one_checksum_stay_apart(store, tmp_path):
    def ending_in_its_checksum(data):
        return data + zlib.crc32(data).to_bytes(4, "little")

    chance = random.Random(0)
    one, other = (ending_in_its_checksum(chance.randbytes(PAGE_BYTES - 4)) for _ in range(2))
    assert zlib.crc32(one) == zlib.crc32(other)
    rest = chance.randbytes(CHUNK_BYTES)
    first = round_trip(store, tmp_path / "1", {"pages": one + rest})
    round_trip(store, tmp_path / "2", {"pages": other + rest + one}, first)


def test_a_callers_memory_image_keeps_the_id_that_the_first_release_gave_it():
    image = MemoryImage(Blob(b"x" * 32, 5), (("kernel", "6.1"),))
    state = State(Tree(new_directory(b"")), RunConfig("image"), memory=image)
    assert state.id == (
        "e1a04ca5ce3f3cebacc73468e1ffa07c1498549edca4ac709dd19d0174ec5758.834a36a04ec208aab66417c1dddfea35"
    )
    assert not state.is_checkpoint


def test_a_checkpoint_needs_its_pool_and_its_index():
    image = MemoryImage(Blob(b"p" * 32, 5), (), Checkpoint(Blob(b"i" * 32, 5)))
    state = State(Tree(new_directory(b"")), RunConfig("image"), memory=image)
    assert {ref.key[1:] for ref in reach.of_state(state)} == {b"p" * 32, b"i" * 32}
    assert not reach.of_state(state, contents=False)
