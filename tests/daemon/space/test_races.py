"""Collections beside everything else that the daemon does. TRAJCACHE_STORM_ROUNDS makes the storm longer."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.daemon.space.support import filler
from tests.daemon.support import Gate, count
from tests.support import eventually
from trajcache.errors import Damaged, NotFound, Unavailable
from trajcache.records import Binding
from trajcache.v1 import trajcache_pb2 as pb

ROUNDS = int(os.environ.get("TRAJCACHE_STORM_ROUNDS", 8))
READERS = 16 * len(os.sched_getaffinity(0))


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def test_what_is_protected_always_resolves_in_an_eviction_storm(start_rig, tmp_path):
    rig = start_rig("retention_days = 0")
    client, base = rig.client, rig.imported({"shared": os.urandom(200_000)})
    pinned = rig.space.pin(rig.build(base, filler("a", 0.3)).state)
    contents = client.read_file(pinned, "a")
    (tmp_path / "big").write_bytes(big := os.urandom(300_000))

    def read_the_pinned():
        for _ in range(ROUNDS):
            assert client.read_file(pinned.content, "a") == contents
            with client.mount(pinned) as mount:
                assert (mount / "a").read_bytes() == contents

    def roll_out(seed):
        # Few commands, so that hits, adoptions and rebuilds all land on states that are being evicted.
        chance, branch, expected = random.Random(seed), client.branch(base)[0], [b""]
        for _ in range(ROUNDS * 3):
            word = chance.choice("xy")
            result = rig.build(branch, f"echo {word} >> log; seq 1000; cat log")
            expected.append(expected[-1] + f"{word}\n".encode())
            assert result.stdout.endswith(b"1000\n" + expected[-1])
            if chance.random() < 0.4:
                step = chance.randrange(min(len(expected), 5))
                old, branch = branch, client.branch(branch.at(step))[0]
                del expected[step + 1 :]
                old.release()
                assert step == 0 or branch.read_file("log") == expected[-1]

    def import_and_remove():
        for _ in range(ROUNDS):
            state = client.import_path(tmp_path)
            assert client.read_file(state, "big") == big
            rig.space.pin(state)
            rig.space.remove(state)
            rig.space.unpin(state)

    def pin_what_is_being_evicted():
        steps = [{"tool": "build", "args": {"command": f"echo {number} >> r"}} for number in range(3)]
        for round in range(ROUNDS * 2):
            state = client.realize({"steps": steps[: 1 + round % 3]}, base=base).state
            with suppress(NotFound):
                state = rig.space.pin(state)
                assert state in rig.space.pins()
                assert rig.fate(state) == "kept"
                assert rig.build(state, "cat r").stdout.count(b"\n") == 1 + round % 3
                rig.space.unpin(state)

    with rig.storm() as collections:
        together(
            read_the_pinned,
            lambda: roll_out(1),
            lambda: roll_out(2),
            import_and_remove,
            pin_what_is_being_evicted,
        )
    assert all(
        sum(getattr(each, what) for each in collections) for what in ("evicted_states", "deleted_states")
    )
    assert rig.space.pins() == [pinned]
    rig.assert_sound_and_tight()


def test_a_hold_that_is_taken_during_a_collection_keeps_its_state(rig):
    client, base = rig.client, rig.imported()
    state = client.write_file(base, "a", "held").state
    rig.daemon.stop()
    # Newer states go first, so the mount is made after the survey and before its state's turn.
    newest = rig.pad_ledger(base, 5000)
    rig.daemon.start()
    client.mount(base).unmount()

    def mount_late():
        eventually(lambda: rig.fate(newest) == "deleted", "states are being deleted")
        with suppress(NotFound):
            return client.mount(state)

    if mount := together(lambda: rig.space.gc(0), mount_late)[1]:
        with mount:
            assert (rig.fate(state), (mount / "a").read_text()) == ("kept", "held")
    else:
        assert rig.fate(state) == "deleted"


def test_a_record_that_is_added_during_a_collection_keeps_its_throwaway_branch(start_rig):
    rig = start_rig()
    client, base = rig.client, rig.imported()
    result = client.sh(base, "echo judged > a")
    rig.daemon.stop()
    newest = rig.pad_ledger(base, 5000)
    rig.daemon.start()

    def record_late():
        eventually(lambda: rig.fate(newest) == "deleted", "states are being deleted")
        with suppress(NotFound):
            client.records.add(result.branch, Binding({"model": "small"}))
            return rig.fate(result.state) == "kept"

    if together(lambda: rig.space.gc(0), record_late)[1]:
        assert client.read_file(result.branch, "a") == b"judged\n"


def test_a_kill_during_a_collection_leaves_the_store_sound(start_rig):
    rig, chance = start_rig("retention_days = 0"), random.Random(2)
    branch, acknowledged = rig.client.branch(rig.imported())[0], {}

    def until_killed(job):
        with suppress(Unavailable):
            while rig.daemon.process.poll() is None:
                job()

    def step():
        word = str(len(acknowledged))
        acknowledged[rig.build(branch, f"echo {word} > a; seq 1000").index] = f"{word}\n".encode()
        rig.client.sh(branch.head(), "echo > b")

    def kill():
        steps = len(acknowledged)
        try:
            eventually(lambda: len(acknowledged) > steps + 2, "steps have been taken")
            time.sleep(chance.random() / 10)
        finally:
            rig.daemon.stop(signal.SIGKILL)

    for _ in range(ROUNDS // 4):
        together(lambda: until_killed(step), lambda: until_killed(lambda: rig.space.gc(0)), kill)
        rig.daemon.start()
        assert rig.space.fsck().problems == ()
    assert {index: rig.client.read_file(branch.at(index), "a") for index in acknowledged} == acknowledged
    rig.assert_sound_and_tight()


def test_racing_writers_of_one_state_store_it_once_and_leak_nothing(start_rig, tmp_path):
    rig = start_rig()
    client, folders = rig.client, [tmp_path / str(number) for number in range(8)]
    for folder in folders:
        folder.mkdir()
        (folder / "data").write_bytes(random.Random(1).randbytes(500_000))
    with rig.storm():
        [base] = set(together(*(lambda at=at: client.import_path(at, times="ignore") for at in folders)))
        branches = client.branch(base, 8, reuse="never")
        results = together(*(lambda each=each: each.sh(filler("a", 0.5)) for each in branches))
    assert {result.status for result in results} == {"executed"}
    assert len({result.content for result in results}) == 1
    rig.assert_sound_and_tight()
    assert sum(len(data) for key, data in rig.rows("objects").items() if key[:1] == b"c") == 1_000_000

    assert not any(
        each.holders for each in rig.space.remove(*branches, base, *{each.state for each in results})
    )
    rig.space.compact()
    assert not rig.rows("objects") and not rig.rows("states") and not rig.rows("contents")


def test_many_readers_of_a_deep_evicted_chain_rebuild_each_state_once(rig):
    state = rig.imported()
    for number in range(60):
        state = rig.build(state, f"echo {number} >> log").state
    assert rig.space.gc(rebuildable=True).evicted_states == 60
    earlier = count(rig.client, "rebuild")
    logs = together(*[lambda: rig.client.read_file(state, "log")] * READERS)
    assert set(logs) == {"".join(f"{number}\n" for number in range(60)).encode()}
    assert count(rig.client, "rebuild") - earlier == 60


def test_a_failed_rebuild_wakes_its_waiters_and_can_be_tried_again(rig):
    gate, base = Gate(), rig.imported()
    built, _ = together(lambda: rig.build(base, f"{gate.command}; echo built > a"), gate.open)
    rig.space.gc(rebuildable=True)

    earlier = count(rig.client, "rebuild")

    def read():
        try:
            return rig.client.read_file(built.state, "a")
        except Damaged as error:
            return "cannot be rebuilt" in str(error)

    assert together(read, gate.fail)[0] is True
    assert rig.fate(built.state) == "evicted"
    rig.space.gc()

    def fail_then_open():
        gate.fail()
        gate.open()

    outcomes = together(*[read] * 8, fail_then_open)[:-1]
    assert (outcomes.count(True), outcomes.count(b"built\n")) == (1, 7)
    assert count(rig.client, "rebuild") - earlier == 3
    rig.assert_sound_and_tight()


def test_a_slow_reader_keeps_the_output_that_it_streams(rig):
    result = rig.client.sh(rig.imported(), "seq 4000000")
    request = pb.ExportRequest(target=result.execution_id, format=pb.EXPORT_FORMAT_STDOUT)
    pieces = rig.client.connection.stream("Export", request, pb.ExportResponse)
    first = next(pieces).data
    eventually(lambda: rig.space.gc(0) and not rig.rows("executions"), "the receipt has gone")
    assert first + b"".join(piece.data for piece in pieces) == result.stdout
    with pytest.raises(NotFound):
        rig.client.output(result.execution_id)
    rig.assert_sound_and_tight()
