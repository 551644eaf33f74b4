"""Agent Trajectory v0.1 Bundles. Nothing here needs a daemon.

`build` projects a `History` into a Bundle. `validate` and `load` are the only ways in for a file. `redact`
derives one Bundle from another, and the `to_` functions read one as rollouts and write other formats.
"""

from trajcache.bundle.atif_in import from_atif
from trajcache.bundle.atif_out import to_atif
from trajcache.bundle.building import build
from trajcache.bundle.chat import to_chat
from trajcache.bundle.episode import to_episode
from trajcache.bundle.formats import convert
from trajcache.bundle.left_out import LeftOut
from trajcache.bundle.model import REDACTED, UNAVAILABLE, Bundle, Episode, Rights
from trajcache.bundle.problems import InvalidBundle, Problem
from trajcache.bundle.redaction import redact
from trajcache.bundle.source import History, select_branch, select_family, select_state
from trajcache.bundle.validation import Report, load, validate
from trajcache.bundle.writing import digest, dumps

__all__ = [
    "REDACTED",
    "UNAVAILABLE",
    "Bundle",
    "Episode",
    "History",
    "InvalidBundle",
    "LeftOut",
    "Problem",
    "Report",
    "Rights",
    "build",
    "convert",
    "digest",
    "dumps",
    "from_atif",
    "load",
    "redact",
    "select_branch",
    "select_family",
    "select_state",
    "to_atif",
    "to_chat",
    "to_episode",
    "validate",
]
