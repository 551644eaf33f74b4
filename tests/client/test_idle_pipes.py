from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from tests.support import eventually
from trajcache import idle_pipes


def test_the_streams_of_a_burst_are_kept_until_it_is_over(shared, monkeypatch):
    monkeypatch.setattr(idle_pipes, "_LASTING", 1)
    monkeypatch.setattr(idle_pipes, "_SPARE_SECONDS", 0.3)
    base, together, idle = shared.empty(), Barrier(3), shared.connection._idle
    opened = set()
    put = idle.put
    monkeypatch.setattr(idle, "put", lambda pipe: (opened.add(id(pipe)), together.wait(), put(pipe)))
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(shared.lookup, [base] * 3))
    monkeypatch.setattr(idle, "put", put)
    assert len(opened) == 3
    eventually(lambda: len(idle) == 1, "the spare streams are closed")
    assert shared.lookup(base)
