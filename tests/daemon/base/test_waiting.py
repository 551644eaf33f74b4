import pytest
import trio
from trio.testing import MockClock

from trajcache.errors import Damaged
from trajcached.base.waiting import repeat


@pytest.mark.parametrize(("error", "has_traceback"), [(Damaged, False), (OSError, False), (KeyError, True)])
def test_a_chore_goes_on_after_any_error(error, has_traceback, caplog):
    turns, scope = [], trio.CancelScope()

    async def chore():
        turns.append(None)
        if len(turns) == 1:
            raise error("once")
        scope.cancel()

    async def run():
        with scope:
            await repeat("sweeping", 1, chore)

    trio.run(run, clock=MockClock(autojump_threshold=0))
    [record] = caplog.records
    assert len(turns) == 2
    assert record.message.startswith("sweeping failed") and bool(record.exc_info) == has_traceback
