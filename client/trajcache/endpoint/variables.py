"""The variables that set up a daemon which a client starts."""

import os

FILE_VARIABLES = ("TRAJCACHE_ANNOTATIONS", "TRAJCACHE_CONFIG")
_SETTING_VARIABLES = (
    *FILE_VARIABLES,
    "TRAJCACHE_DRIVER",
    "TRAJCACHE_REMOTE",
    "TRAJCACHE_METRICS",
    "TRAJCACHE_CRIU",
)


def asked_settings() -> dict[str, str]:
    """The daemon's variables that are set in this process, with absolute paths."""
    return {
        name: os.path.abspath(os.path.expanduser(value)) if name in FILE_VARIABLES else value
        for name in _SETTING_VARIABLES
        if (value := os.environ.get(name))
    }
