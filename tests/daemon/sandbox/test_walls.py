"""What a step cannot see or do. Each attempt is harmless even if it were let through."""

import errno
import json
import os
import platform
import socket

import pytest

from tests.daemon.sandbox.support import output, python, run
from tests.support import require, require_programs
from trajcached.sandbox import seccomp

DOCKER_CAPABILITIES = 0xA80425FB
NET_RAW = 1 << 13


def test_capabilities_are_dockers_without_raw_sockets(sandbox):
    status = dict(line.split(":\t") for line in output(sandbox, "cat /proc/self/status").splitlines())
    for kind in ("CapEff", "CapPrm", "CapBnd"):
        assert int(status[kind], 16) == DOCKER_CAPABILITIES & ~NET_RAW
    assert int(status["CapInh"], 16) == int(status["CapAmb"], 16) == 0


def test_every_namespace_is_private(sandbox):
    for kind in ("mnt", "pid", "net", "ipc", "uts", "cgroup"):
        path = f"/proc/self/ns/{kind}"
        assert output(sandbox, ["readlink", path]).strip() != os.readlink(path)


def test_host_files_are_absent(sandbox, tmp_path):
    secrets = [
        tmp_path,
        "/home",
        "/etc/shadow",
        "/etc/ssh",
        "/etc/ssl/private",
        "/etc/pip.conf",
        "/code",
    ]
    for path in secrets:
        assert run(sandbox, ["test", "-e", str(path)]).finish.exit_code == 1, path
    assert output(sandbox, "ls -A /root; cut -d: -f1 /etc/passwd") == "root\nnobody\n"


def test_only_harmless_devices_exist(sandbox):
    devices = set(output(sandbox, "find /dev -printf '%M %p\\n' | sed -n 's/^[bc].* //p'").split())
    assert devices == {
        f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "pts/ptmx")
    }


@pytest.mark.parametrize("path", ["/dev/null", "/dev/stdin", "/proc/interrupts"])
def test_the_hosts_device_nodes_cannot_be_changed(sandbox, path):
    assert "Read-only file system" in run(sandbox, ["chmod", f"--reference={path}", path]).err


def test_kernel_settings_are_read_only_and_kernel_secrets_masked(sandbox):
    assert "cannot create" in run(sandbox, "true >> /proc/sys/kernel/hostname").err
    assert (
        output(sandbox, "find /proc/sys /proc/sysrq-trigger /sys -type f -writable 2>/dev/null; true")
        == "/proc/sys/kernel/ns_last_pid\n"
    )
    assert run(sandbox, "echo 500 > /proc/sys/kernel/ns_last_pid").finish.exit_code
    assert output(sandbox, "cat /proc/keys /proc/timer_list /proc/interrupts 2>/dev/null | head -c1") == ""


def test_the_keeper_is_closed_to_steps(sandbox):
    for path in ("exe", "environ", "mem", "root/etc/passwd", "fd/3"):
        assert "Permission denied" in run(sandbox, ["head", "-c0", f"/proc/1/task/1/{path}"]).err
    assert output(sandbox, r"tr -d '\0' < /proc/1/cmdline") == "init"


def test_the_keeper_survives_signals_from_steps(sandbox):
    output(sandbox, "for signal in INT TERM HUP STOP KILL; do kill -$signal 1; done")
    assert output(sandbox, "echo alive") == "alive\n"


def test_system_calls_that_docker_forbids_are_refused(sandbox):
    """Unfiltered, each of these would succeed or fail for its nonsense arguments, not with this error."""
    new_user_sharing_fs = 0x10000200
    attempts = {
        "unshare": ([0], errno.EPERM),
        "clone": ([new_user_sharing_fs], errno.EPERM),
        "clone3": ([0, 0], errno.ENOSYS),
        "setns": ([-1, 0], errno.EPERM),
        "mount": ([0, 0, 0, 0, 0], errno.EPERM),
        "umount2": ([0, -1], errno.EPERM),
        "open_tree": ([-1, 0, 0], errno.EPERM),
        "keyctl": ([-1], errno.EPERM),
        "add_key": ([0, 0, 0, 0, 0], errno.EPERM),
        "bpf": ([-1, 0, 0], errno.EPERM),
        "perf_event_open": ([0, 0, 0, 0, -1], errno.EPERM),
        "io_uring_setup": ([0, 0], errno.EPERM),
        "userfaultfd": ([-1], errno.EPERM),
        "personality": ([0x400000], errno.ENOSYS),
        "socket": ([int(socket.AF_VSOCK) | 1 << 32, -1, 0], errno.EPERM),
    }
    number = seccomp._library().seccomp_syscall_resolve_name
    calls = {name: [number(name.encode()), *arguments] for name, (arguments, _) in attempts.items()}
    program = f"""
import ctypes, json
libc = ctypes.CDLL(None, use_errno=True)
fail = lambda call: libc.syscall(*map(ctypes.c_long, call)) < 0 and ctypes.get_errno()
print(json.dumps({{name: fail(call) for name, call in {calls}.items()}}))
"""
    assert json.loads(output(sandbox, python(program))) == {
        name: error for name, (_, error) in attempts.items()
    }


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the program is written for x86")
def test_the_filter_covers_32_bit_calls(sandbox):
    require_programs("gcc")
    source = b"""
    int printf(const char *, ...);
    int call(int number) { int r; asm volatile("int $0x80" : "=a"(r) : "a"(number), "b"(0)); return r; }
    int main() { printf("%d %d", call(64), call(310)); }  /* getppid, unshare */
    """
    output(sandbox, "gcc -x c -o probe -", stdin=source)
    ran = run(sandbox, ["./probe"])
    require(ran.finish.exit_code != 139, "a kernel that takes 32-bit calls")
    assert ran.out == f"1 {-errno.EPERM}"


def test_loopback_is_private_and_there_is_no_other_interface(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        program = f"""
import socket
print(socket.socket().connect_ex({address}))
own = socket.create_server({address})
print(socket.socket().connect_ex({address}), [name for _, name in socket.if_nameindex()].count("tap0"))
"""
        assert output(sandbox, python(program)) == f"{errno.ECONNREFUSED}\n0 0\n"
    assert output(sandbox, "tail -n +2 /proc/net/route") == ""
