"""Random branching rollouts, with the cache and without. TRAJCACHE_TEST_STEPS=10000 gives the long run."""

import os
import random
from collections import Counter, defaultdict

from tests.daemon.support import workspace
from tests.daemons import next_second

STEPS = int(os.environ.get("TRAJCACHE_TEST_STEPS", "400"))
FILES = ["a", "b", "d/c"]
# These print neither times nor listing order, and so must be the same with the cache and without.
STEADY = [
    "echo {n} >{f}",
    "echo {n} >>{f}",
    "sed -i s/1/2/ {f}",
    "cat {f}",
    "grep -rc 1 a b | sort",
    "cp {f} {g}",
    "mv {f} {g}",
    "rm -f {f}",
    "ln -f {f} {g}",
    "ln -sfn {f} link; cat link",
    "chmod 7{n}0 {f}; stat -c '%a %h %s' {f}",
    "mkdir -p d",
    "rm -r d",
    "truncate -s {n}00000 {f}",
    "sleep 0.01; touch {f}",
    "sleep 0.01; make -s && cksum out",
    "find . -type f ! -path './.git/*' | sort",
]
UNSTEADY = ["ls -li --full-time", "git init -q; git add -A; git status -s", "find . | head -4", "stat {f}"]
MAKEFILE = "out: a\n\techo building; cat a >out\n"


def observed(result):
    return result.exit_code, result.stdout, result.stderr, result.content


def test_the_cache_changes_nothing_but_the_time(each_driver):
    client, rng = each_driver.client(), random.Random(7)
    base = workspace(client, {"a": "1\n", "b": "2\n", "d/c": "3\n", "Makefile": MAKEFILE})
    executions, tally, scripts = defaultdict(set), Counter(), []

    def take(branch, head, command):
        result = branch.sh(command)
        seen = (*observed(result), result.execution_id)
        if result.status == "hit":
            assert (*seen, result.state) in executions[head, command]
        executions[head, command].add((*seen, result.state))
        tally[result.status] += 1
        return result

    def fresh_command():
        template = rng.choice(UNSTEADY if rng.random() < 0.12 else STEADY)
        first, second = rng.sample(FILES, 2)
        return template in STEADY, template.format(f=first, g=second, n=rng.randint(1, 2))

    # A point is a pair of branches at some step, their state in the cache, and the commands that led there.
    start = (
        client.branch(base, reuse="confirmed")[0].id + "@0",
        client.branch(base, reuse="never")[0].id + "@0",
        base,
        (),
    )
    points = [start]
    while tally.total() < STEPS:
        if len(scripts) in (4, 8):
            next_second()
        cached_at, plain_at, head, script = rng.choice(points) if rng.random() < 0.4 else start
        [cached], [plain] = client.branch(cached_at), client.branch(plain_at)
        # Rollouts mostly follow earlier ones, as samples from one policy do.
        guides = [each for each in scripts[:3] + scripts[-3:] if each[: len(script)] == script]
        guide = rng.choice(guides) if guides else ()
        for _ in range(8):
            follows = len(guide) > len(script) and rng.random() < 0.93
            script = (*script, guide[len(script)] if follows else fresh_command())
            is_steady, command = script[-1]
            result, control = take(cached, head, command), plain.sh(command)
            assert control.status == "executed"
            if is_steady:
                # Git's index holds inode numbers, so two repositories never have one content name.
                width = 3 if any("git add" in each for _, each in script) else 4
                assert observed(result)[:width] == observed(control)[:width], script
            head = result.state
            points.append((f"{cached.id}@{result.index}", f"{plain.id}@{control.index}", head, script))
        scripts.append(script)
    print(dict(tally))
    assert tally["hit"] > STEPS // 20
