"""What a dump notes about the sandbox does not depend on what CRIU is doing to it."""

import contextlib
import time
from pathlib import Path

from tests import criu_support
from tests.daemon.sandbox.support import output
from trajcached.sandbox import criu


def test_the_keepers_build_leaves_out_the_code_that_criu_maps_into_it(sandbox, monkeypatch):
    output(sandbox, "sleep 999 &")
    maps = Path(f"/proc/{sandbox.link.pid}/maps")

    def run_as_a_busy_daemon(arguments, pause, **options):
        def late():
            deadline = time.monotonic() + 1
            while "/memfd:" not in maps.read_text() and time.monotonic() < deadline:
                pass
            pause.meanwhile()

        return run(arguments, pause._replace(meanwhile=late), **options)

    with contextlib.closing(criu.Criu(str(criu_support.program()))) as program:
        run = program.run
        monkeypatch.setattr(program, "run", run_as_a_busy_daemon)
        assert criu.dump(program, sandbox, frozenset).notes.keeper_build == criu.keeper_build(sandbox)
