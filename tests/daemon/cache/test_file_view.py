import pytest

from tests.fusefs.archive_support import imported, member, tar_of
from trajcache.tools.readers import NotPlain
from trajcache.tools.shell_words import Script
from trajcached.cache.file_view import FileView


def test_a_glob_is_listed_no_further_than_its_limit(store, tmp_path, monkeypatch):
    (tmp_path / "files.tar").write_bytes(tar_of(*(member(f"{number}/a") for number in range(400))))
    view = FileView(store, imported(store, tmp_path / "files.tar"))
    listed, names = [], view._names
    monkeypatch.setattr(view, "_names", lambda folder, path: listed.append(path) or names(folder, path))
    with pytest.raises(NotPlain, match="more than 20,000 files"):
        view.matches(b"/workspace", Script("*/../*").commands[0].words[0])
    assert len(listed) == 1 + 20_000 // 400 + 1
