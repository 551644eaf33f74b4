from contextlib import ExitStack, closing

import pytest

from tests.fusefs.mounts.rig import Rig
from tests.support import require_root
from trajfs.store import Store


@pytest.fixture
def make_rig(store, tmp_path):
    require_root()
    rigs = []

    def make(driver):
        rigs.append(Rig(store, tmp_path, driver))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.mounter.close()


@pytest.fixture(scope="module")
def make_shared_rig(tmp_path_factory):
    """Rigs on one store, for a whole module."""
    require_root()
    folder = tmp_path_factory.mktemp("rigs")
    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(Store(folder / "store")))

        def make(driver):
            rig = Rig(store, folder, driver)
            cleanup.callback(rig.mounter.close)
            return rig

        yield make


@pytest.fixture(params=["fuse", "overlay"])
def rig(request, make_rig):
    return make_rig(request.param)


@pytest.fixture
def fuse(make_rig):
    return make_rig("fuse")


@pytest.fixture
def overlay(make_rig):
    return make_rig("overlay")
