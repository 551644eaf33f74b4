"""Tasks that start in their callers' threads, among each other and trio's."""

import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import trio

from trajcache.errors import Unavailable
from trajcached.base.waiting import FairLimiter, Flights, KeyedLocks, in_thread
from trajcached.execution.callers import Callers
from trajcached.rpc.bridge import Bridge, Job


@pytest.fixture
def bridge():
    made = Future()

    async def serve():
        made.set_result((Bridge(), end := trio.Event()))
        await end.wait()

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(trio.run, serve)
        bridge, end = made.result()
        yield bridge
        trio.from_thread.run(bridge.cancel, trio_token=bridge.token)
        bridge.token.run_sync_soon(end.set)
        serving.result()


def run(bridge, work, job=None):
    bridge.start_eagerly(job := job or Job(), work)
    return job.wait()


def test_a_task_that_meets_no_other_never_leaves_its_thread(bridge):
    async def work():
        callers = Callers()
        async with callers.sharing(), callers.running(FairLimiter(1), "group"):
            return {threading.get_ident(), await in_thread(lambda _: threading.get_ident())}

    assert run(bridge, work) == {threading.get_ident()}


def test_a_stop_ends_blocking_work_as_a_cancellation_and_waits_for_its_clean_up(bridge):
    blocked, events = threading.Event(), []

    def block(stop):
        with stop.calling((ended := threading.Event()).set):
            blocked.set()
            ended.wait()
        stop.check()

    async def work():
        try:
            await in_thread(block)
        except trio.Cancelled:
            events.append("cancelled")
            raise

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(run, bridge, work)
        blocked.wait()
        trio.from_thread.run(bridge.cancel, trio_token=bridge.token)
        assert events == ["cancelled"] and isinstance(calling.exception(), Unavailable)
    with pytest.raises(Unavailable):
        run(bridge, work)


@pytest.mark.parametrize("seed", range(6))
def test_tasks_take_turns_and_all_end_whoever_waits_or_is_cancelled(bridge, seed):
    limiter, flights, locks, rollouts = FairLimiter(2), Flights(), KeyedLocks(), [Callers() for _ in range(4)]
    in_turn, users = threading.Lock(), {callers: [] for callers in rollouts}

    def check_turn():
        assert in_turn.acquire(blocking=False)
        time.sleep(0.00001)
        in_turn.release()

    async def use(callers, how):
        check_turn()
        users[callers].append(how)
        try:
            assert "alone" not in users[callers] or users[callers] == ["alone"]
            assert sum("step" in each for each in users.values()) <= limiter.capacity
            await in_thread(lambda _: time.sleep(0.0002))
        finally:
            check_turn()
            users[callers].remove(how)

    async def step(callers, key):
        async with callers.sharing():
            with flights.joining(key) as flight:
                while not (callers.overlap or flight.has_room(1)):
                    await callers.wait_unless_overlap(flight)
                with flight.leading():
                    async with callers.running(limiter, key):
                        await use(callers, "step")

    async def release(callers, key):
        async with callers.alone():
            await use(callers, "alone")

    async def rebuild(callers, key):
        async with locks.holding(key):
            await step(callers, key)

    def call_again_and_again(number):
        chance = random.Random(seed * 100 + number)
        for _ in range(60):
            kind = chance.choice([step, step, step, release, rebuild])
            task, job = partial(kind, chance.choice(rollouts), chance.randrange(3)), Job()
            if is_cancelled := chance.random() < 0.2:
                bridge.token.run_sync_soon(job.cancel)
            start = bridge.start_eagerly if chance.random() < 0.8 else bridge.start
            start(job, lambda *_, task=task: task())
            with suppress(*[Unavailable] * is_cancelled):
                job.wait()

    with ThreadPoolExecutor(threads := 2 + seed) as pool:
        list(pool.map(call_again_and_again, range(threads)))
    assert (limiter.running, limiter.queued, flights.callers, locks.busy) == (0, 0, 0, {})
