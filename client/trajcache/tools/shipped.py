"""The tools that every daemon has. Their claims hold in every state, so some tempting ones are absent.

`write_file` does not claim to commute. Links can make two paths one file, and even two unrelated writes
leave their files' times in the order of writing, which `make` reads.
"""

from trajcache.actions import EXEC_TOOL
from trajcache.annotations import Tool
from trajcache.tools.volatile import TEST_RUNNERS

SHELL_TOOL = "sh"

# People write bash, and small images lack it. The state decides which runs, so the choice repeats exactly.
_SHELL = 'command -v bash >/dev/null && exec bash --norc -c "$1" bash; exec /bin/sh -c "$1" sh'

# Devices, pipes and the kernel's files are no part of a state, so using them would break the claims.
_STORED_FILES_ONLY = """\
PATH=/usr/bin:/bin:$PATH
refuse() { printf '%s: %s: %s\\n' "$0" "$1" "$2" >&2; exit 1; }
if [ -e "$1" ]; then
  [ -f "$1" ] || refuse "$1" 'not a regular file'
  case $(readlink -f -- "$1") in /proc/*|/sys/*) refuse "$1" "the kernel's file; use the sh tool";; esac
fi
"""
_READ = _STORED_FILES_ONLY + '[ -e "$1" ] || refuse "$1" "no such file"\nexec cat <"$1"'
_WRITE = (
    _STORED_FILES_ONLY
    + 'case $1 in ?*/*) [ -d "${1%/*}" ] || mkdir -p -- "${1%/*}" || exit;; esac\nexec cat >"$1"'
)

SHIPPED_TOOLS = {
    EXEC_TOOL: Tool(description="Run argv, with no shell.", volatile=TEST_RUNNERS),
    SHELL_TOOL: Tool(
        description="Run a command line in bash, or in /bin/sh where the state has no bash.",
        run=["/bin/sh", "-c", _SHELL, SHELL_TOOL, "{command}"],
        args={"command": "string"},
        volatile=TEST_RUNNERS,
    ),
    "read_file": Tool(
        description="Print a regular file.",
        run=["/bin/sh", "-c", _READ, "read_file", "{path}"],
        args={"path": "path"},
        mutates=False,
        deterministic=True,
    ),
    "write_file": Tool(
        description="Replace a regular file's content, making it and its folders if need be.",
        run=["/bin/sh", "-c", _WRITE, "write_file", "{path}"],
        args={"path": "path", "content": "string"},
        stdin="{content}",
        mutates=True,
        idempotent=True,
        deterministic=True,
    ),
}
