import functools

import pytest

from tests.podman_support import make_tiny_rootfs, private_podman


@pytest.fixture
def client(each_driver):
    return each_driver.client()


@pytest.fixture(scope="session")
def import_debian(debian_rootfs):
    return functools.cache(lambda daemon: daemon.client().import_path(debian_rootfs, rootfs=True))


@pytest.fixture
def debian(each_driver, import_debian):
    return import_debian(each_driver)


@pytest.fixture(scope="session")
def tiny_rootfs(tmp_path_factory):
    """It has none of the mount points that a runtime needs, so the runtime has to make them all."""
    return make_tiny_rootfs(
        tmp_path_factory.mktemp("rootfs"), ("sh", "cat", "id", "true", "mkdir", "rm", "ls")
    )


@pytest.fixture(scope="session")
def podman():
    with private_podman() as podman:
        yield podman
