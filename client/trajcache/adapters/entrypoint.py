"""Starts an image's ENTRYPOINT in a rollout, as a container engine would."""

import shlex
from collections.abc import Sequence
from typing import Unpack

from trajcache.adapters.rollout import Rollout, as_text
from trajcache.client.options import ActionOptions
from trajcache.client.threads import in_thread
from trajcache.errors import Refused

# Most entrypoints prepare something and then become the framework's command, which only waits. That is ended,
# so that the branch is live only if a service runs. One that takes over a second goes on beside the agent.
# `read` drops the zero bytes between a command line's words.
_START = """
"$@" </dev/null >/dev/null 2>&1 &
first=$!
words() { words=; { read -r words <"/proc/$1/cmdline"; } 2>/dev/null; }
for try in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20; do
  kill -0 $first 2>/dev/null || { wait $first; printf %s $?; exit 1; }
  words $first
  idle=$first
  if [ "$words" = "sh-csleep infinity" ]; then
    for each in /proc/[0-9]*; do
      { read -r pid _ _ parent _ <$each/stat; } 2>/dev/null && [ $parent = $first ] && idle=$pid
    done
    words $idle
  fi
  case $words in sleepinfinity | tail-f/dev/null) kill $idle; wait $first; exit 0 ;; esac
  sleep 0.05
done
exit 0
"""


async def start_entrypoint(
    rollout: Rollout,
    command: Sequence[str] | None,
    entrypoint: Sequence[str] | None = None,
    **options: Unpack[ActionOptions],
) -> None:
    """None stands for the image's own. A rollout that goes on, or starts from a checkpoint, has had it."""
    if entrypoint is None:
        entrypoint = rollout.base.entrypoint
        command = rollout.base.command if command is None else command
    if not entrypoint or rollout.steps:
        return
    branch = (await in_thread(lambda: rollout.client.describe(rollout.branch))).branch
    if branch and branch.live:
        return
    argv = [*entrypoint, *(command or ())]
    result = await rollout.step(
        "checking", ["/bin/sh", "-c", _START, "entrypoint", *argv], "harness", **options
    )
    if not result.ok:
        status = as_text(result.stdout) or f"{result.exit_code} ({as_text(result.stderr).strip()})"
        raise Refused(
            f"the entrypoint `{shlex.join(argv)}` ended with status {status}, so a container would stop"
        )
