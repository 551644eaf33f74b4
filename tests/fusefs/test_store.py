import subprocess
import sys
from contextlib import closing

from trajfs.store import Store

MEASURE_DURING_A_WRITE = """
import sys, threading
from pathlib import Path
from trajfs.store import Store

store = Store(Path(sys.argv[1]))
measuring = threading.Thread(target=lambda: print(*sorted(store.table_bytes()), sep=","))
with store.writing():
    measuring.start()
    measuring.join(0.2)
measuring.join()
"""


def test_opening_a_table_while_another_thread_writes_is_no_deadlock(tmp_path):
    store = Store(tmp_path)
    store.table("unopened")
    store.close()
    # In a process of its own, since this deadlock stops every thread.
    command = [sys.executable, "-c", MEASURE_DURING_A_WRITE, tmp_path]
    assert subprocess.check_output(command, timeout=60) == b"objects,patch bases,unopened\n"


def test_a_store_that_is_open_for_reading_can_be_measured(tmp_path):
    with closing(Store(tmp_path)) as store:
        table = store.table("rows")
        with store.writing() as txn:
            txn.put(b"key", b"value", db=table)
        sizes = store.table_bytes()
    with closing(Store(tmp_path, readonly=True)) as store:
        assert store.table_bytes() == sizes and sizes["rows"]
