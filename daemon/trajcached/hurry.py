"""Trying work in a thread that must not wait, so that it is begun again elsewhere only if it has to."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_in_a_hurry = ContextVar("in a hurry", default=False)


class WouldWait(BaseException):
    """No failure, so it passes the handlers of those."""


def about_to_wait() -> None:
    """Call before anything slow that a lookup, hit or fork can reach, and before that has changed anything."""
    if _in_a_hurry.get():
        raise WouldWait


def without_waiting(work: Callable[[], T]) -> T:
    """Raises WouldWait."""
    token = _in_a_hurry.set(True)
    try:
        return work()
    finally:
        _in_a_hurry.reset(token)
