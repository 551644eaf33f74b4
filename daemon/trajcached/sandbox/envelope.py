"""The surroundings that every step gets, whoever started the daemon and however."""

import resource

from trajcached.sandbox.inside.spawn import DEFAULT_PATH
from trajcached.sandbox.inside.volatile import HOST_NAME

# Part of every fingerprint. Raise it with any change to what a step can see or do, and when a
# command stops being plain, since a hit trusts the verdict that was recorded.
ENVELOPE_VERSION = 4

UMASK = 0o022

DOCKER_VARIABLES = {b"PATH": DEFAULT_PATH, b"HOSTNAME": HOST_NAME.encode()}
# They make builds repeat, but some programs behave differently with them.
FIXED_VARIABLES = {
    b"LANG": b"C.UTF-8",
    b"TZ": b"UTC",
    b"SOURCE_DATE_EPOCH": b"315532800",  # 1980, the earliest time that a zip file can hold
    b"PYTHONHASHSEED": b"0",
}
# Seeing uid 0, tar would restore an archive's owners, who do not exist under a daemon that is not root.
_ROOTLESS_VARIABLES = {b"TAR_OPTIONS": b"--no-same-owner"}

_UNLIMITED = resource.RLIM_INFINITY
# Soft and hard values. The daemon's own hard limits still bound them.
RESOURCE_LIMITS = {
    resource.RLIMIT_NOFILE: (16384, 524288),
    resource.RLIMIT_STACK: (8 << 20, _UNLIMITED),
    resource.RLIMIT_CORE: (0, 0),
    resource.RLIMIT_MEMLOCK: (8 << 20, 8 << 20),
    resource.RLIMIT_NICE: (0, 0),
    resource.RLIMIT_RTPRIO: (0, 0),
    resource.RLIMIT_AS: (_UNLIMITED, _UNLIMITED),
    resource.RLIMIT_CPU: (_UNLIMITED, _UNLIMITED),
    resource.RLIMIT_DATA: (_UNLIMITED, _UNLIMITED),
    resource.RLIMIT_FSIZE: (_UNLIMITED, _UNLIMITED),
    resource.RLIMIT_NPROC: (_UNLIMITED, _UNLIMITED),
}

# A workspace's /etc. The empty ones are mount points.
ETC_FILES = {
    "hostname": "",
    "hosts": "",
    "resolv.conf": "",
    "passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/tmp:/bin/sh\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n",
    "timezone": "Etc/UTC\n",
}


def variables(fixed: bool, rootless: bool) -> dict[bytes, bytes]:
    """What a command gets besides HOME, unless it says otherwise. The fixed set is closed, so builds repeat."""
    chosen = {b"PATH": DEFAULT_PATH, **FIXED_VARIABLES} if fixed else DOCKER_VARIABLES
    return chosen | _ROOTLESS_VARIABLES if rootless else chosen
