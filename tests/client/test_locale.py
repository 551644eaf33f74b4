"""Names keep their bytes whatever the client's locale."""

import io
import os
import tarfile

import pytest

from tests.daemon.support import workspace
from trajcache.client.folder_tar import folder_tar

NAME = "café".encode()


@pytest.fixture
def latin_1(monkeypatch):
    monkeypatch.setattr(os, "fsdecode", lambda path: os.fsencode(path).decode("latin-1"))


def test_write_file_keeps_the_bytes_of_a_path(shared_daemon, latin_1):
    client = shared_daemon.client()
    assert client.read_file(client.write_file(workspace(client), NAME, b"x").state, NAME) == b"x"


def test_an_uploaded_folder_keeps_the_bytes_of_its_names(tmp_path, latin_1):
    os.symlink(NAME, bytes(tmp_path) + b"/" + NAME)
    with tarfile.open(fileobj=io.BytesIO(b"".join(folder_tar(bytes(tmp_path), False)))) as archive:
        assert [(each.name, each.linkname) for each in archive][1:] == [("./café", "café")]
