import json
import os

import pytest

from trajcache.errors import InvalidInput, NotFound, Refused
from trajcached.host.restore_class import describe_host, obstacles

OLD = {"architecture": "x86_64", "cpu_features": "avx sse2", "kernel": "5.15"}
NEW = {"architecture": "x86_64", "cpu_features": "avx avx512f sse2", "kernel": "6.8"}


def faults(maker, host, needs=(), has=()):
    return obstacles(tuple(describe_host(maker, dict(needs)).items()), describe_host(host, dict(has)))


def test_the_check_is_asymmetric():
    assert not faults(OLD, NEW)
    assert faults(NEW, OLD) == [
        "it needs the CPU features avx512f",
        "it needs kernel 6.8 or later, and the host has 5.15",
    ]
    assert not faults(OLD | {"kernel": "6.9"}, OLD | {"kernel": "6.10"})
    assert faults(OLD, NEW | {"architecture": "aarch64"})
    assert faults(OLD, OLD, needs={"format": "criu-3"})
    assert not faults(OLD, OLD, has={"format": "criu-3"})
    assert not faults(NEW, OLD, needs={"kernel": "", "cpu_features": "SSE2, avx"})
    with pytest.raises(InvalidInput, match="not a version"):
        describe_host(OLD, {"kernel": "new"})


def test_files_restore_anywhere_and_memory_only_on_a_host_that_can(site, tmp_path):
    a, b, _ = site.machines
    image, out = tmp_path / "image", tmp_path / "out"
    image.write_bytes(os.urandom(1 << 20) + bytes(4 << 20) + b"end")
    state = a.trajctl("memory", "attach", site.base, image, "--needs", "format=vm-2").stdout.strip()
    assert state[:64] != site.base.content
    a.fleet.push(state)

    assert b.api.sh(state, "ls").stdout == b"unique\n"
    with pytest.raises(Refused, match="needs format=vm-2, and the host has vm-1"):
        b.fleet.restore_memory(state, out, {"format": "vm-1"})
    assert not out.exists()
    shown = b.trajctl("memory", "show", state, "--json", check=False)
    assert (shown.returncode, json.loads(shown.stdout)["size"]) == (1, image.stat().st_size)
    b.trajctl("memory", "restore", state, "-o", out, "--host", "format=vm-2")
    assert out.read_bytes() == image.read_bytes()

    for changed in (b.api.sh(state, "touch new"), b.api.write_file(state, "new", "")):
        with pytest.raises(NotFound, match="no memory image"):
            b.fleet.memory(changed.state)
