"""A way out of a sandbox's private network."""

import os
import shutil
import subprocess

from trajcache.errors import Refused
from trajcached.sandbox.inside import linux
from trajcached.sandbox.inside.traffic import UPLINK

_OPTIONS = ("--configure", "--mtu=65520", "--disable-host-loopback", "--enable-seccomp")


class Uplink:
    def __init__(self, network_namespace: int, user_namespace: int | None) -> None:
        program = shutil.which("slirp4netns")
        if program is None:
            raise Refused("a step with network needs slirp4netns: install it (apt install slirp4netns)")
        ready, announce = os.pipe()
        passed = [announce, network_namespace]
        # It exits when its standard input closes, which covers a daemon that is killed.
        arguments = [program, *_OPTIONS, f"--ready-fd={announce}", "--exit-fd=0", "--netns-type=path"]
        if user_namespace is None:
            arguments.append("--enable-sandbox")  # it confines itself, which only root can do
        else:
            passed.append(user_namespace)
            arguments.append(f"--userns-path=/proc/self/fd/{user_namespace}")
        with open(ready, "rb", buffering=0) as readiness, open(linux.memory_file(), "rb") as log:
            try:
                self._relay = subprocess.Popen(
                    [*arguments, f"/proc/self/fd/{network_namespace}", UPLINK],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    pass_fds=passed,
                    env={},
                    start_new_session=True,
                )
            finally:
                os.close(announce)
            if not readiness.read(1):
                self.close()
                log.seek(0)
                cause = "; ".join(log.read().decode(errors="replace").splitlines())
                raise Refused(f"slirp4netns cannot give the step a network: {cause}")

    def is_alive(self) -> bool:
        return self._relay.poll() is None

    def close(self) -> None:
        with self._relay:
            self._relay.kill()
