"""A task may start eagerly, in its caller's thread, and stay there until it meets another task.

That saves four hand-overs between threads, a tenth of a step's own time. Only one task runs at any moment, eager or
not, so what tasks share needs no locks. An eager task must `enter_trio` before it uses trio's scheduler.
"""

import threading
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import outcome
import trio

from trajcached.base.stop import Stop

T = TypeVar("T")


class _Turn(trio.abc.Instrument):
    """`lock` is held while a task runs. `waiting` counts the tasks that only another task can wake."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiting = 0

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self.lock.acquire()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self.lock.release()


class _ThisThread(threading.local):
    stop: Stop | None = None


_turn, _this_thread = _Turn(), _ThisThread()


def allow() -> None:
    """Call it once, in a task, before any eager task starts."""
    _turn.lock.acquire()
    trio.lowlevel.add_instrument(_turn)


def run(task: Coroutine[Any, Any, T], stop: Stop) -> outcome.Outcome[T] | None:
    """None if it has yet to end: a trio task must then `resume` it, in a scope that is cancelled along with `stop`."""
    with _turn.lock:
        _this_thread.stop = stop
        try:
            task.send(None)
        except StopIteration as end:
            return outcome.Value(end.value)
        except Exception as error:
            return outcome.Error(error)
        finally:
            _this_thread.stop = None
    return None


@types.coroutine
def resume(task: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    return (yield from task.__await__())


def is_eager() -> bool:
    return _this_thread.stop is not None


@types.coroutine
def enter_trio() -> Generator[None, None, None]:
    """Other tasks may run meanwhile, unless this one is in trio already."""
    if is_eager():
        yield


async def enter_trio_if_any_wait() -> None:
    """Only trio's thread can wake a task. No other begins to wait until this one gives up its turn."""
    if _turn.waiting:
        await enter_trio()


@contextmanager
def waiting() -> Iterator[None]:
    """Around each wait that an eager task could end."""
    _turn.waiting += 1
    try:
        yield
    finally:
        _turn.waiting -= 1


async def block(work: Callable[[Stop], T]) -> T:
    """For an eager task: do blocking work in its own thread, while other tasks run."""
    stop, _this_thread.stop = _this_thread.stop, None
    assert stop is not None
    _turn.lock.release()
    try:
        return work(stop)
    finally:
        _turn.lock.acquire()
        _this_thread.stop = stop
        await enter_trio_if_any_wait()
        if stop.requested:
            await enter_trio()
            await trio.lowlevel.checkpoint_if_cancelled()
