import functools
import os
import signal
from contextlib import ExitStack

import pytest

from tests.daemons import Daemon
from tests.debian import debian
from tests.support import require_root
from trajfs.store import Store

_TEARDOWN_SECONDS = 120


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """pytest-timeout stops at a failure, after which a fixture would wait for a hung daemon for ever."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("a fixture did not finish"))
    signal.setitimer(signal.ITIMER_REAL, _TEARDOWN_SECONDS, _TEARDOWN_SECONDS)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "store")
    yield store
    store.close()


@pytest.fixture
def start_daemon():
    """Starts daemons on fresh stores, with the options of `Daemon`."""
    with ExitStack() as daemons:
        yield lambda **options: daemons.enter_context(Daemon(**options))


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def client(daemon):
    return daemon.client()


@pytest.fixture(scope="session")
def shared_daemons():
    """One daemon per driver, started on first use, for tests that neither restart it nor count its events."""
    with ExitStack() as stack:
        yield functools.cache(lambda driver: stack.enter_context(Daemon(driver)))


@pytest.fixture(params=["overlay", "fuse"])
def each_driver(request, shared_daemons):
    if request.param == "overlay":
        require_root()
    return shared_daemons(request.param)


@pytest.fixture
def shared_daemon(shared_daemons):
    return shared_daemons("overlay" if os.geteuid() == 0 else "fuse")


@pytest.fixture(scope="session")
def debian_rootfs():
    return debian()
