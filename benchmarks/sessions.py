"""A step in a session, and what classing a command adds to a cached step."""

import itertools
from collections.abc import Iterator

from benchmarks import inputs
from benchmarks.harness import Row, interleaved, median, within
from tests.daemons import Daemon
from trajcache import Branch

_NUMBERS = itertools.count()
# About what `conda activate` leaves in a shell.
_ACTIVATE = """
for n in $(seq 20); do export TOOL_$n=/opt/tool/envs/testbed/$n; done
for n in $(seq 6); do
  eval "tool_$n() { local how; case \\$1 in on|off) how=\\$(echo \\$1) || return;; esac; hash -r; }"
done
"""
_READ = "cd /etc/apt && grep -rn %d . | head -20"


def _step(branch: Branch, session: str | None, command: str = "echo %d >note") -> None:
    result = branch.sh(command % next(_NUMBERS), session=session)
    assert result.ok and result.status == "executed", result


def rows(rounds: int = 9, runs: int = 30) -> Iterator[Row]:
    with Daemon() as daemon:
        client = daemon.client()
        base = client.import_path(inputs.image(), rootfs=True)
        inputs.heat(client, base)
        inside, alone = client.branch(base, 2)
        assert inside.sh(_ACTIVATE, session="main").ok
        for label, command, target in (
            ("A step in a session", "echo %d >note", 1.25),
            ("The same, changing the session", "echo 1 >>note; COUNT=%d", None),
        ):
            ours, theirs = interleaved(
                rounds,
                lambda command=command: median(lambda: _step(inside, "main", command), runs),
                lambda command=command: median(lambda: _step(alone, None, command), runs),
            )
            yield within(label, ours, "the same without one", theirs, target)

        # Each is run once and then reused once, so nothing about its text is remembered but what its run left.
        def cached(reuse: str) -> float:
            commands = [_READ % next(_NUMBERS) for _ in range(runs)]
            for command in commands:
                client.sh(base, command, reuse=reuse)
            waiting = iter(commands)

            def hit() -> None:
                assert client.sh(base, next(waiting), reuse=reuse).status == "hit"

            return median(hit, runs)

        plain, trusted = interleaved(rounds, lambda: cached("safe"), lambda: cached("first"))
        yield within("A cached plain command", plain, "the same under `first`", trusted, 1.1)
