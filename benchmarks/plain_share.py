"""Of the recorded calls that only read with the known readers, the share whose text is classed as plain.

python -m benchmarks.plain_share FOLDER_OF_TRAJECTORIES...
"""

import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trajcache.errors import InvalidInput
from trajcache.tools.plain_text import plain_script
from trajcache.tools.readers import READERS, NotPlain
from trajcache.tools.shell_words import Command, Script
from trajcache.trajectories import read_trajectories

_WRITES = {"sed": re.compile(r"-\w*i.*|--in-place.*"), "find": re.compile("-delete|rm|mv|cp|chmod|touch|sed")}


def _only_reads(command: Command) -> bool:
    """Looser than the allow-list: any options, expansions and scripts count, and so does `find -exec`."""
    program, *arguments = command.words or ["true"]
    writes = _WRITES.get(program)
    return (
        (program in READERS or program in ("cd", "egrep", "fgrep"))
        and not (writes and any(map(writes.fullmatch, arguments)))
        and all(">" not in how or "&" in how or path == "/dev/null" for how, path in command.redirections)
    )


def _commands(folders: list[str]) -> Iterator[str]:
    for path in (path for folder in folders for path in sorted(Path(folder).rglob("*")) if path.is_file()):
        with suppress(InvalidInput):
            for trajectory in read_trajectories(path, outputs=False):
                yield from (
                    call.action.args["command"] for call in trajectory.calls if call.action.tool == "sh"
                )


def main() -> None:
    commands = list(_commands(sys.argv[1:]))
    reading = [each for each in commands if all(map(_only_reads, Script(each).commands))]
    causes: Counter[str] = Counter()
    began = time.process_time()
    for command in reading:
        try:
            plain_script(command.encode())
        except NotPlain as cause:
            causes[str(cause)] += 1
    each_us = (time.process_time() - began) / len(reading) * 1e6
    plain = len(reading) - causes.total()
    print(f"{len(commands):,} shell calls, of which {len(reading):,} only read with the known readers")
    print(f"{plain:,} of those are plain: {plain / len(reading):.1%}, at {each_us:.0f} µs of CPU each")
    for cause, count in causes.most_common(25):
        print(f"{count:6,}  {cause}")


if __name__ == "__main__":
    main()
