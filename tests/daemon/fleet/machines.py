"""Daemons that share a remote."""

import os

from tests.daemons import Daemon


class Machine(Daemon):
    def __init__(self, remote, env=None, **options):
        super().__init__(env={"TRAJCACHE_REMOTE": remote, **(env or {})}, **options)

    def __enter__(self):
        super().__enter__()
        self.api = self.client()
        self.fleet = self.api.fleet
        self.key = self.fleet.key()
        return self


def introduce(*machines):
    for machine in machines:
        machine.fleet.trust(*(other.key for other in machines if other is not machine))


def recipe_of(base, *commands, **settings):
    return {
        "base": base,
        "steps": [{"tool": "sh", "args": {"command": each}} for each in commands],
        **settings,
    }


class Site:
    def __init__(self, folder, machines):
        self.folder, self.machines = folder, machines
        self.a, self.b, self.c = machines

    def begin(self, scratch):
        introduce(*self.machines)
        (scratch / "base").mkdir()
        (scratch / "base/unique").write_bytes(os.urandom(16))
        self.base, *_ = (machine.api.import_path(scratch / "base") for machine in self.machines)
        self._before = set(self.folder.rglob("*"))

    def recipe(self, *commands, **settings):
        return recipe_of(self.base, *commands, **settings)

    def new_files(self, pattern="**/*"):
        """What this test has put on the remote."""
        return sorted(
            path for path in self.folder.glob(pattern) if path.is_file() and path not in self._before
        )
