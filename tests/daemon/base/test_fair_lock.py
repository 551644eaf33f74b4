import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support import eventually
from trajcached.base.fair_lock import FairLock


def test_a_thread_that_asks_again_comes_after_all_who_wait():
    lock, served = FairLock(), []

    def take(name):
        with lock:
            served.append(name)

    with lock:
        for number in range(20):
            threading.Thread(target=take, args=[number]).start()
            eventually(lambda number=number: len(lock._turns) == number + 2, "it waits")
    take("again")
    assert served == [*range(20), "again"]


def test_only_one_thread_is_ever_inside():
    lock, total = FairLock(), [0]

    def add(_):
        with lock:
            before = total[0]
            time.sleep(0)
            total[0] = before + 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(2000)))
    assert total == [2000]
