"""What the thread that polls gRPC leaves to a stream's own thread."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from trajcached.hurry import WouldWait, without_waiting
from trajcached.ledger import Ledger
from trajfs.store import Store


def test_a_change_in_a_hurry_does_not_wait_for_a_long_holder_of_the_lock(tmp_path):
    def write():
        with ledger.change() as change:
            change.put(ledger.meta, b"key", 1)
        return [ledger.meta[b"key"]]

    with closing(Store(tmp_path)) as store, closing(Ledger(store)) as ledger, ThreadPoolExecutor(2) as pool:
        with ledger.lock:
            patient = pool.submit(write)
            with pytest.raises(WouldWait):
                pool.submit(without_waiting, write).result(10)
            assert b"key" not in ledger.meta
        assert patient.result() == without_waiting(write) == [1]
