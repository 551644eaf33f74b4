"""How a FUSE server waits for its next request, on a clock that the test moves."""

from types import SimpleNamespace

from trajfs.mounts.server import loop


def test_a_server_that_lost_its_cpu_sleeps_at_once_for_a_while(monkeypatch):
    now, turn, request = [1.0], [0.0], [(0, 1)]

    def give_way():
        now[0] += turn[0]

    def looks(seconds_per_turn):
        turn[0], began = seconds_per_turn, now[0]
        assert loop._next_events() == request
        return round((now[0] - began) / seconds_per_turn)

    monkeypatch.setattr(loop, "_crowded_until", 0.0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(loop, "os", SimpleNamespace(sched_yield=give_way))
    monkeypatch.setattr(loop, "_poller", SimpleNamespace(poll=lambda timeout, _: request if timeout else []))
    assert [looks(30e-6), looks(30e-6), looks(3e-3), looks(30e-6)] == [3, 3, 1, 0]
    now[0] += 1
    assert looks(30e-6) == 3
