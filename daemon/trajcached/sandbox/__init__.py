"""Runs commands in isolation on a mounted folder.

Bubblewrap builds the view of the host once (`factory`). A small process that lives in that view
(`inside.zygote`) copies it into fresh namespaces ahead of need, each with a keeper as process 1
(`inside.keeper`). Opening a sandbox only attaches a folder to a waiting keeper, and running a command only
spawns the command.
"""

from trajcached.sandbox.envelope import ENVELOPE_VERSION
from trajcached.sandbox.pool import Sandboxes
from trajcached.sandbox.process import Process
from trajcached.sandbox.sandbox import Sandbox
from trajcached.sandbox.steps import Command, Finish
from trajcached.sandbox.streams import TerminalSize

__all__ = ["ENVELOPE_VERSION", "Command", "Finish", "Process", "Sandbox", "Sandboxes", "TerminalSize"]
