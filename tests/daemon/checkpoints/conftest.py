import functools
from contextlib import ExitStack

import pytest

from tests import criu_support


@pytest.fixture(scope="package")
def criu_daemons():
    with ExitStack() as stack:
        yield functools.cache(lambda driver: stack.enter_context(criu_support.daemon(driver)))


@pytest.fixture
def daemon(criu_daemons):
    """Shared. The test's branches are released after it."""
    yield (shared := criu_daemons("overlay"))
    release_all(shared)


@pytest.fixture(params=["overlay", "fuse"])
def either_client(request, criu_daemons):
    yield criu_daemons(request.param).client()
    release_all(criu_daemons(request.param))


def release_all(daemon):
    client = daemon.client()
    client.release(*(each.id for each in client.branches()))
