"""What the daemon does while CRIU is loading or at work."""

import contextlib
import os
import time
from pathlib import Path

import pytest

from tests import criu_support
from tests.daemon.sandbox.support import output
from trajcached.sandbox import criu
from trajcached.sandbox.criu.run import Run


@pytest.fixture
def program():
    with contextlib.closing(criu.Criu(str(criu_support.program()))) as program:
        yield program


def test_the_keepers_build_leaves_out_the_code_that_criu_maps_into_it(sandbox, program):
    output(sandbox, "sleep 999 &")
    maps = Path(f"/proc/{sandbox.link.pid}/maps")

    def as_a_busy_daemon(_):
        deadline = time.monotonic() + 1
        while "/memfd:" not in maps.read_text() and time.monotonic() < deadline:
            pass
        return True

    notes = criu.dump(program, sandbox, frozenset, as_a_busy_daemon).notes
    assert notes.keeper_build == criu.keeper_build(criu.keeper_files(sandbox.link.pid))


def test_no_process_runs_between_the_copy_of_its_memory_and_that_of_the_files(sandbox, program):
    output(sandbox, "while :; do echo >>/tmp/ticks; done & until [ -s /tmp/ticks ]; do :; done")
    ticks, sizes = Path(f"/proc/{sandbox.link.pid}/root/tmp/ticks"), set()

    def take_files_late():
        time.sleep(0.05)
        sizes.add(ticks.stat().st_size)
        return frozenset()

    criu.dump(program, sandbox, take_files_late, lambda _: sizes.add(ticks.stat().st_size))
    assert len(sizes) == 1


def test_the_files_that_count_as_finished_do_not_change(sandbox, program):
    output(sandbox, "for n in 1 2 3 4; do sleep 999 & done")
    seen = {}

    def read_the_finished(image):
        names, are_all = image.finished_files()
        seen.update({name: Path(image.path, name).read_bytes() for name in names if name not in seen})
        return are_all

    image = criu.dump(program, sandbox, frozenset, read_the_finished)
    read_the_finished(image)
    assert "pages-5.img" in seen and all(Path(image.path, name).read_bytes() == seen[name] for name in seen)


def test_a_criu_that_never_gets_its_last_options_dumps_nothing(sandbox, program, monkeypatch):
    output(sandbox, "sleep 999 &")
    finish, images = Run.finish, []
    monkeypatch.setattr(Run, "finish", lambda run, options, **rest: finish(run, [], **rest))
    with pytest.raises(criu.NotExact, match="CRIU failed"):
        criu.dump(program, sandbox, frozenset, lambda image: images.append(image) or True)
    assert all(name.startswith("trajcache-") for name in os.listdir(images[0].path))
    assert output(sandbox, "pgrep -c sleep").strip() == "1"
