"""The system calls that Python does not wrap, or not in builds for old systems, such as conda's."""

import ctypes
import errno
import os
import struct

NEW_MOUNTS, NEW_CGROUP, NEW_UTS, NEW_IPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
NEW_USER, NEW_PIDS, NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
OWN_DIRECTORIES = 0x200
# These four have the same values for mount and for mount_setattr.
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
BIND, RECURSIVE_BIND = 0x1000, 0x4000

# Calls added since Linux 5.1 have one number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _CLONE3, _MOUNT_SETATTR = 428, 429, 435, 442
_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432
_SET_STRING, _CREATE = 1, 6
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _CLOSE_RANGE = 424, 434, 436
_HERE, _NO_FOLLOW, _EMPTY_PATH, _RECURSIVE = -100, 0x100, 0x1000, 0x8000
_PRIVATE = 1 << 18
_INTO_CGROUP = 1 << 33
_SIGKILL, _SIGCHLD = 9, 17
_CLOSE_ON_EXEC = 1
_NEW_SESSION = 0x80
_DEFAULT_SIGNALS, _EVERY_SIGNAL = 0x04, b"\xff" * 128
_OPAQUE_WORDS = 128  # more than either of posix_spawn's structures takes
_SET_DUMPABLE, _SET_NAME, _SET_SECCOMP, _DROP_BOUND = 4, 15, 22, 24
_MSG_INFO, _SHM_INFO, _SEM_INFO = 12, 14, 19
_Summary = ctypes.c_int * 32

_FAULTS = (
    errno.EIO,
    errno.ENOTCONN,
    errno.ECONNABORTED,
    errno.ESTALE,
    errno.ENOMEM,
    errno.EAGAIN,
    errno.ENFILE,
)

# Above the numbers that scripts use, and below any limit that `ulimit -n` would set.
EXTRA_DESCRIPTOR = 21

_libc = ctypes.CDLL(None, use_errno=True)
_syscall, _mount, _prctl, _capset, _unshare = (
    _libc.syscall,
    _libc.mount,
    _libc.prctl,
    _libc.capset,
    _libc.unshare,
)
_long = ctypes.c_long
_prctl.argtypes = (ctypes.c_int, _long, ctypes.c_char_p, _long, _long)


def _checked(result: int, subject: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), subject)
    return result


def raise_if_fault(error: OSError) -> None:
    """Let through the errors that the mount or the machine is to blame for, and not a state or a command."""
    if error.errno in _FAULTS:
        raise error


def clone(namespaces: int, cgroup: int | None = None) -> int:
    """Like fork, into new namespaces. Only for a process with one thread."""
    flags = namespaces if cgroup is None else namespaces | _INTO_CGROUP
    arguments = struct.pack("11Q", flags, 0, 0, 0, _SIGCHLD, 0, 0, 0, 0, 0, cgroup or 0)
    return _checked(_syscall(_CLONE3, arguments, _long(len(arguments))), "clone3")


def spawn(
    path: bytes, argv: list[bytes], env: dict[bytes, bytes], streams: list[int] | bytes, extra: list[int]
) -> int:
    """posix_spawn, in a session of its own. No word may hold a NUL.

    `streams` are output, errors and optionally input, or the path of a terminal that is to control the session.
    `extra` is at most one more descriptor.
    """
    pid, actions, attributes = ctypes.c_int(), (_long * _OPAQUE_WORDS)(), (_long * _OPAQUE_WORDS)()
    _libc.posix_spawn_file_actions_init(actions)
    _libc.posix_spawnattr_init(attributes)
    variables = [b"%s=%s" % pair for pair in env.items()]
    vectors = [(ctypes.c_char_p * (len(words) + 1))(*words) for words in (argv, variables)]
    # Otherwise glibc leaves its own two signals ignored.
    _libc.posix_spawnattr_setsigdefault(attributes, _EVERY_SIGNAL)
    failure = _libc.posix_spawnattr_setflags(attributes, _NEW_SESSION | _DEFAULT_SIGNALS)
    if isinstance(streams, bytes):
        failure = failure or _libc.posix_spawn_file_actions_addopen(actions, 0, streams, os.O_RDWR, 0)
        streams = [0, 0]
    for theirs, ours in [
        *zip((1, 2, 0), streams, strict=False),
        *((EXTRA_DESCRIPTOR, each) for each in extra),
    ]:
        failure = failure or _libc.posix_spawn_file_actions_adddup2(actions, ours, theirs)
    failure = failure or _libc.posix_spawn(ctypes.byref(pid), path, actions, attributes, *vectors)
    _libc.posix_spawn_file_actions_destroy(actions)
    if failure:
        raise OSError(failure, os.strerror(failure), path)
    return pid.value


def open_process(pid: int) -> int:
    return _checked(_syscall(_PIDFD_OPEN, _long(pid), _long(0)), "pidfd_open")


def kill(process: int) -> None:
    _checked(
        _syscall(_PIDFD_SEND_SIGNAL, _long(process), _long(_SIGKILL), None, _long(0)), "pidfd_send_signal"
    )


def close_all_but(descriptor: int) -> None:
    """The standard three stay too. Where Python lacks this call, `os.closerange` tries every number in turn."""
    for first, last in ((3, descriptor - 1), (descriptor + 1, 2**31 - 1)):
        if first <= last:
            _checked(_syscall(_CLOSE_RANGE, _long(first), _long(last), _long(0)), "close_range")


def memory_file() -> int:
    """Unlike a temporary file, it can be had when the disk is full."""
    return _checked(_libc.memfd_create(b"trajcache", _CLOSE_ON_EXEC), "memfd_create")


def memory_folder() -> int:
    """A tmpfs that is mounted nowhere. It goes when the descriptor is closed."""
    context = _checked(_syscall(_FSOPEN, b"tmpfs", _CLOSE_ON_EXEC), "fsopen")
    try:
        _checked(_syscall(_FSCONFIG, context, _SET_STRING, b"mode", b"700", 0), "fsconfig")
        _checked(_syscall(_FSCONFIG, context, _CREATE, None, None, 0), "fsconfig")
        return _checked(_syscall(_FSMOUNT, context, _CLOSE_ON_EXEC, 0), "fsmount")
    finally:
        os.close(context)


def has_system_v_objects() -> bool:
    """In the calling thread's namespace."""
    memory, semaphores, queues = _Summary(), _Summary(), _Summary()
    _libc.shmctl(0, _SHM_INFO, memory)
    _libc.semctl(0, 0, _SEM_INFO, semaphores)
    _libc.msgctl(0, _MSG_INFO, queues)
    return bool(memory[0] or semaphores[7] or queues[0])  # used_ids, semusz and msgpool


def unshare(namespaces: int) -> None:
    _checked(_unshare(namespaces), "unshare")


def join(namespace: int) -> None:
    _checked(_libc.setns(namespace, 0), "setns")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _checked(_mount(source.encode(), target.encode(), kind.encode(), _long(flags), options.encode()), target)


def clone_mounts(paths: list[str]) -> list[int]:
    """Detached copies of the paths and all that is mounted beneath them. A final symlink is not followed."""
    mounts: list[int] = []
    try:
        for path in paths:
            flags = 1 | os.O_CLOEXEC | _RECURSIVE | _NO_FOLLOW
            mounts.append(_checked(_syscall(_OPEN_TREE, _HERE, os.fsencode(path), flags), path))
    except OSError:
        for descriptor in mounts:
            os.close(descriptor)
        raise
    return mounts


def attach(detached: int, target: str) -> None:
    """A final symlink in `target` is covered, not followed."""
    _checked(_syscall(_MOVE_MOUNT, detached, b"", _HERE, target.encode(), 4), target)


def restrict(mounted: int | str, add: int, remove: int = 0) -> None:
    """Change the flags of a mount and those beneath it, and cut them off from mounts made elsewhere."""
    start, path = (mounted, "") if isinstance(mounted, int) else (_HERE, mounted)
    change = struct.pack("4Q", add, remove, _PRIVATE, 0)
    flags = _RECURSIVE | _EMPTY_PATH
    _checked(
        _syscall(_MOUNT_SETATTR, start, path.encode(), flags, change, _long(len(change))), "mount_setattr"
    )


def detach_mount(path: bytes) -> None:
    _checked(_libc.umount2(path, 2), "umount")


def replace_root(folder: str) -> None:
    os.chdir(folder)
    _checked(_libc.pivot_root(b".", b"."), "pivot_root")
    detach_mount(b".")
    os.chdir("/")


def load_filter(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _checked(_prctl(_SET_SECCOMP, 2, header, 0, 0), "seccomp")


def bound_capabilities(kept: frozenset[int]) -> None:
    """No program that is started from now on can hold any others. This process keeps what it has."""
    for capability in range(64):
        if capability not in kept and _prctl(_DROP_BOUND, capability, None, 0, 0) < 0:
            if capability <= max(kept):
                _checked(-1, "dropping capabilities")
            return  # past the last one that this kernel has


def hold_capabilities(mask: int) -> None:
    """Keep those that are in `mask`, and make none inheritable."""
    header, held = struct.pack("Ii", 0x20080522, 0), (ctypes.c_uint32 * 6)()
    _checked(_libc.capget(header, held), "capget")
    low, high = mask & held[1], mask >> 32 & held[4]
    _checked(_capset(header, struct.pack("6I", low, low, 0, high, high, 0)), "capset")


def forbid_inspection() -> None:
    """Close this process's memory and descriptors to ptrace and /proc."""
    _checked(_prctl(_SET_DUMPABLE, 0, None, 0, 0), "prctl")


def rename_process(name: bytes) -> None:
    with open("/proc/self/stat", "rb") as status:
        start, end = map(int, status.read().rpartition(b")")[2].split()[45:47])
    ctypes.memmove(start, name.ljust(end - start, b"\0"), end - start)
    _checked(_libc["prctl"](_SET_NAME, name, _long(0), _long(0), _long(0)), "prctl")
