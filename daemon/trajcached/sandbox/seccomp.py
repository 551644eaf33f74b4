"""System call filters with the reach of Docker's default profile."""

import ctypes
import errno
import functools
import os
import platform
import socket
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from trajcache.errors import Refused
from trajcached.sandbox.inside import linux

_ALLOW, _ERRNO, _KILL = 0x7FFF0000, 0x00050000, 0
_LOAD, _SKIP, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x05, 0x15, 0x35, 0x06
# Where a filter finds these words.
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16 if sys.byteorder == "little" else 20
_MASKED_EQUAL = 7
_OPTIMIZE, _BINARY_TREE = 8, 2

_OTHER_ABIS = {"x86_64": ("x86", "x32"), "aarch64": ("arm",)}
# Calls numbered from here on are newer than this list. They answer ENOSYS, so libraries fall back.
_FIRST_UNREVIEWED = 457
_ARM_PRIVATE = (0xF0001, 0xF0002, 0xF0005)  # breakpoint, cacheflush and set_tls
_X32_NUMBERS = [1 << 30 | number for number in (*range(_FIRST_UNREVIEWED), *range(512, 548))]

_NEVER = (
    "_sysctl acct add_key afs_syscall bdflush bpf break clock_settime clock_settime64 create_module "
    "delete_module fanotify_init finit_module fsconfig fsmount fsopen fspick ftime get_kernel_syms "
    "get_mempolicy getpmsg gtty idle init_module io_uring_enter io_uring_register io_uring_setup ioperm iopl "
    "kcmp kexec_file_load kexec_load keyctl lock lookup_dcookie mbind migrate_pages move_pages mpx "
    "nfsservctl oldfstat oldlstat oldolduname oldstat olduname open_by_handle_at pciconfig_iobase "
    "pciconfig_read pciconfig_write perf_event_open pidfd_getfd process_madvise prof profil "
    "putpmsg query_module quotactl quotactl_fd reboot request_key security set_mempolicy "
    "set_mempolicy_home_node setns settimeofday sgetmask ssetmask stime stty swapoff swapon sysfs syslog "
    "tuxcall ulimit umount uselib userfaultfd ustat vhangup vm86 vm86old vserver"
)
_WHILE_BUILDING = (
    "mount mount_setattr move_mount open_tree pivot_root setdomainname sethostname umount2 unshare"
)
_NAMESPACE_FLAGS = (1 << 17, *(1 << bit for bit in range(25, 31)))
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0xFFFFFFFF)
_INT = 0xFFFFFFFF


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


# An action, a call, and optionally a mask and value that its first argument must match.
_Rule = tuple[int, str, tuple[int, int] | None]


@functools.cache
def filters() -> tuple[list[bytes], bytes]:
    """The filters that every sandbox inherits, and the one that each adds once it is built.

    Loading a filter costs time in proportion to its size, in each sandbox for the last one, and in each
    restored process for all of them.
    """
    refuse = _ERRNO | errno.EPERM
    families: list[_Rule] = [
        (refuse, "socket", (_INT, family)) for family in (socket.AF_VSOCK, socket.AF_ALG)
    ]
    built: list[_Rule] = [(refuse, call, None) for call in _WHILE_BUILDING.split()]
    built += [(refuse, "clone", (flag, flag)) for flag in _NAMESPACE_FLAGS]
    built.append((refuse, "prlimit64", (_INT, 1)))  # later commands would inherit the limits of process 1
    built.append((_ERRNO | errno.ENOSYS, "clone3", None))  # its flags are out of a filter's sight
    return [_allow_list(), _compile(families)], _compile(built)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise Refused("libseccomp is missing: install it (apt install libseccomp2)") from None
    library.seccomp_init.restype = ctypes.c_void_p
    library.seccomp_syscall_resolve_num_arch.restype = ctypes.c_char_p
    return library


def _other_abis() -> list[int]:
    names = _OTHER_ABIS.get(platform.machine(), ())
    return [_library().seccomp_arch_resolve_name(name.encode()) for name in names]


def _allow_list() -> bytes:
    """By ranges of numbers, which libseccomp cannot do: it takes five times the instructions."""
    library = _library()
    allow, unknown = [_statement(_RETURN, _ALLOW)], [_statement(_RETURN, _ERRNO | errno.ENOSYS)]
    personality = [_statement(_LOAD, _FIRST_ARGUMENT)]
    for value in _PERSONALITIES:
        personality += [_statement(_IF_EQUAL, value, 0, 1), *allow]
    special = {name: [_statement(_RETURN, _ERRNO | errno.EPERM)] for name in _NEVER.split()}
    special["personality"] = personality + unknown
    # For each architecture as the kernel reports it, the answer from each number on.
    answers: dict[int, dict[int, list[bytes]]] = defaultdict(dict)
    for abi in (library.seccomp_arch_native(), *_other_abis()):
        is_x32 = abi == library.seccomp_arch_resolve_name(b"x32")
        known = answers[library.seccomp_arch_native() if is_x32 else abi]
        for number in _X32_NUMBERS if is_x32 else (*range(_FIRST_UNREVIEWED), *_ARM_PRIVATE):
            name = library.seccomp_syscall_resolve_num_arch(abi, number)
            known[number], known[number + 1] = special.get(name.decode(), allow) if name else unknown, unknown
    program = [_statement(_LOAD, _ARCHITECTURE)]
    for architecture, known in answers.items():
        body = [_statement(_LOAD, _NUMBER)]
        for (_, answer), (end, following) in pairwise(sorted(known.items())):
            if answer != following:
                body += [_statement(_IF_AT_LEAST, end, len(answer), 0), *answer]
        body += unknown
        program += [_statement(_IF_EQUAL, architecture & _INT, 1, 0), _statement(_SKIP, len(body)), *body]
    return b"".join([*program, _statement(_RETURN, _KILL)])


def _statement(code: int, operand: int, skipped_if_so: int = 0, skipped_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, skipped_if_so, skipped_if_not, operand)


def _compile(rules: Iterable[_Rule]) -> bytes:
    """A filter that allows all else."""
    library = _library()
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    try:
        library.seccomp_attr_set(context, _OPTIMIZE, _BINARY_TREE)
        for abi in _other_abis():
            _check(library.seccomp_arch_add(context, abi))
        for action, call, match in rules:
            number = library.seccomp_syscall_resolve_name(call.encode())
            if number == -1:
                continue  # this libseccomp has never heard of it, so it is not among the allowed calls either
            test = ctypes.byref(_Comparison(0, _MASKED_EQUAL, *match)) if match else None
            _check(library.seccomp_rule_add_array(context, action, number, int(bool(match)), test))
        with open(linux.memory_file(), "rb") as program:
            _check(library.seccomp_export_bpf(context, program.fileno()))
            program.seek(0)
            return program.read()
    finally:
        library.seccomp_release(context)


def _check(result: int) -> None:
    if result < 0:
        raise Refused(f"libseccomp cannot build the sandbox's filter: {os.strerror(-result)}")
