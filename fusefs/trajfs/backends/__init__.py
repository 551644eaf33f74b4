"""Run on other people's sandboxes.

A backend implements `protocol`. `transfer` derives the moving of files from that, and `conformance` says
whether a backend can be trusted. `folder` and `drivers` are our own backends.
"""

from trajfs.backends.conformance import CheckResult, check
from trajfs.backends.finding import find_backend
from trajfs.backends.protocol import Backend, Box, File, Limit, Ran

__all__ = ["Backend", "Box", "CheckResult", "File", "Limit", "Ran", "check", "find_backend"]
