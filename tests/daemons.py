"""Real daemon processes for tests."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import CHECKOUT, eventually
from trajcache import Client

BIN = Path(sys.executable).parent
# Each daemon scans and watches the host's programs, and the suite runs many at once. These are large and unused.
_BULKY = [
    "/opt",
    "/usr/src",
    "/usr/lib/google-cloud-sdk",
    "/usr/lib/jvm",
    "/usr/lib/node_modules",
    "/usr/share/icons",
]
# Chromium's first start makes a folder here, which would change every running daemon's fingerprint.
_CHANGED_BY_TESTS = ["/usr/lib/chromium"]


_DAY_SECONDS = 86_400
_running = set()
# What every daemon of this process has skipped. It starts past a midnight that would fall within the run.
_skipped_seconds = 3600 if time.time() % _DAY_SECONDS > _DAY_SECONDS - 3600 else 0


def next_second():
    """Move the clock of every daemon on by a second."""
    global _skipped_seconds
    _skipped_seconds += 1
    for daemon in list(_running):
        daemon.skip(0)


class Daemon:
    """`config` is TOML. Shadow runs are off unless asked for, so that tests can count executions."""

    def __init__(
        self, driver="auto", config="", annotations=None, shadow_rate=0.0, env=None, hidden_folders=()
    ):
        # Not under pytest's folder, whose long paths would not fit a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="tc-"))
        self.store = self.folder / "store"
        self.address = f"unix:{self.store}/trajcached.sock"
        self.log = self.folder / "log"
        hidden = json.dumps([*_BULKY, *_CHANGED_BY_TESTS, *hidden_folders])
        (self.folder / "config.toml").write_text(
            f"shadow_rate = {shadow_rate}\nhidden_folders = {hidden}\n{config}"
        )
        self.options = ["--store", self.store, "--driver", driver, "--config", self.folder / "config.toml"]
        if isinstance(annotations, dict):
            (self.folder / "tools.json").write_text(json.dumps(annotations))
            annotations = self.folder / "tools.json"
        if annotations:
            self.options += ["--annotations", annotations]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TRAJCACHE_")}
        # Whether this machine has a CRIU must not change what a test sees.
        self.own_env = inherited | {"TRAJCACHE_CRIU": "no-criu"} | (env or {})
        self.env = inherited | {"TRAJCACHE_ADDRESS": self.address, "PATH": f"{BIN}:{os.environ['PATH']}"}
        self.process = None
        self._skipped_alone = 0
        self._clients = []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error):
        self.close()

    def skip(self, seconds):
        """Move this daemon's clock on. Its steps and their files keep the real time."""
        self._skipped_alone += seconds
        with open(os.open(self.folder / "clock", os.O_WRONLY | os.O_CREAT), "wb") as clock:
            clock.write(struct.pack("q", int((_skipped_seconds + self._skipped_alone) * 10**9)))

    def program(self):
        return [sys.executable, "-P", CHECKOUT / "tests/clocked_daemon.py", self.folder / "clock"]

    def start(self):
        _running.add(self)
        self.skip(0)
        (self.store / "address").unlink(missing_ok=True)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.program(), *self.options], env=self.own_env, stdin=subprocess.DEVNULL, stderr=log
            )
        eventually(lambda: (self.store / "address").exists() or self.process.poll() is not None, "it serves")
        assert self.process.poll() is None, self.log.read_text()

    def stop(self, signal_number=signal.SIGTERM):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal_number)
            try:
                self.process.wait(90)
            except subprocess.TimeoutExpired:
                self.process.send_signal(signal.SIGABRT)  # it logs where each thread was
                self.process.wait()
                raise AssertionError(f"the daemon did not stop:\n{self.log.read_text()}") from None

    def restart(self, signal_number=signal.SIGTERM):
        self.stop(signal_number)
        self.start()

    def client(self):
        self._clients.append(Client(self.address))
        return self._clients[-1]

    def trajctl(self, *arguments, check=True, **options):
        command = [BIN / "trajctl", *arguments]
        options = {"env": self.env, "capture_output": True, "text": True} | options
        done = subprocess.run(command, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def close(self):
        for client in self._clients:
            client.close()
        if self.process and self.process.returncode == -signal.SIGKILL:
            self.start()  # only a daemon clears up a killed one's mounts
        self.stop()
        _running.discard(self)
        log = self.log.read_text() if self.log.exists() else ""
        mounts = [
            line for line in Path("/proc/self/mounts").read_text().splitlines() if f" {self.folder}/" in line
        ]
        if not mounts:
            shutil.rmtree(self.folder, ignore_errors=True)
        assert not mounts
        assert "Traceback" not in log, log
