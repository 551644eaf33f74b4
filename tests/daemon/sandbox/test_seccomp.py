"""What the allow-list answers to every number, which no sandbox could try."""

import errno
import struct

from trajcached.sandbox import seccomp

ALLOWED, REFUSED, UNKNOWN, KILLED = 0x7FFF0000, 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS, 0
X32 = 1 << 30


def answer(architecture, number, argument=0):
    program = seccomp.filters()[0][0]
    call = struct.pack("IIQQ", number, architecture & 0xFFFFFFFF, 0, argument)
    at = value = 0
    while True:
        code, if_so, if_not, operand = struct.unpack_from("HBBI", program, at * 8)
        if code == 0x06:
            return operand
        if code == 0x20:
            [value] = struct.unpack_from("I", call, operand)
        holds = value == operand if code == 0x15 else value >= operand
        at += 1 + {0x20: 0, 0x05: operand}.get(code, if_so if holds else if_not)


def test_each_number_is_answered_by_its_name():
    library, never = seccomp._library(), seccomp._NEVER.encode().split()
    native, x32 = library.seccomp_arch_native(), library.seccomp_arch_resolve_name(b"x32")
    for abi in (native, *seccomp._other_abis()):
        architecture, bit = (native, X32) if abi == x32 else (abi, 0)
        for number in range(600):
            is_reviewed = number < seccomp._FIRST_UNREVIEWED or (bit and number >= 512)
            name = is_reviewed and library.seccomp_syscall_resolve_num_arch(abi, bit | number)
            expected = REFUSED if name in never else ALLOWED if name else UNKNOWN
            assert answer(architecture, bit | number) == expected, (abi, number, name)
    assert (answer(native, 2**32 - 1), answer(1, 0)) == (UNKNOWN, KILLED)


def test_only_dockers_personalities_are_allowed():
    library = seccomp._library()
    call = library.seccomp_arch_native(), library.seccomp_syscall_resolve_name(b"personality")
    values = (0, 8, 0x20000, 0x20008, 0xFFFFFFFF, 2**64 - 1, 1, 0x40000, 0x400000)
    assert [answer(*call, value) for value in values] == [ALLOWED] * 6 + [UNKNOWN] * 3
