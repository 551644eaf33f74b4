import pytest

from tests.client.bundle.histories import HOSTILE, Judged, Past
from trajcache.records import Decision, Outcome, Reward


@pytest.fixture
def past():
    return Past()


@pytest.fixture
def judged():
    return Judged()


@pytest.fixture
def hostile(past):
    branch = past.fork()
    past.step(branch, HOSTILE, HOSTILE.encode() + b"\xff", {HOSTILE.encode(): HOSTILE}, err=HOSTILE.encode())
    past.add(branch, Decision(message=HOSTILE + "."))
    outcome = past.add(branch, Outcome(HOSTILE, "agent"))
    past.add(branch, Reward(HOSTILE, "1", HOSTILE, (outcome,), signal_type="label"))
    return past.family(branch, patches=True)
