"""`stats` for a job, a task or a span of time."""

import json
from datetime import UTC, datetime

import pytest
import trio
from pytest import approx

from trajcache import AsyncClient
from trajcache.client.services.admin import Work
from trajcache.errors import InvalidInput, NotFound

DAY = 86_400


def work(*results):
    return len(results), approx(sum(result.duration for result in results))


def pair(found: Work):
    return found.steps, found.seconds


def test_counts_outlast_the_event_log_and_say_when_branches_are_gone(start_daemon):
    daemon = start_daemon(config="events_kept = 2")
    client = daemon.client()
    stats = client.admin.rollout_stats
    one = client.sh(client.empty(), "echo 1 >a")
    two = client.sh(one.state, "echo 2 >b")
    group = client.branch(two.state, 3, job="run/1", task="t")
    reads = [branch.sh("echo $$ >c", reuse="first") for branch in group]
    edit = group[0].sh("echo 3 >d")
    group[0].write_file("e", "put")
    forks = group[0].fork(2, at=2)
    deep = forks[0].sh("echo 4 >f")
    [heir, sibling] = forks[0].fork(2)
    daemon.skip(100)
    [other] = client.branch(two.state, job="run/1", task="u")
    late = other.sh("echo 5 >g")
    daemon.restart()

    found = stats(job="run", task="t")
    assert (found.rollouts, found.steps, found.incomplete) == (7, 5, [])
    assert pair(found.executed) == work(reads[0], edit, deep) and pair(found.hits) == work(*reads[1:])
    # The group's first ran the set-up, and the heir goes on where its parent stopped.
    assert pair(found.setup_skipped) == work(*[one, two] * 5)
    assert pair(found.inherited) == work(*[reads[0], edit] * 3, deep)
    assert found.saved_seconds == approx(
        found.hits.seconds + found.setup_skipped.seconds + found.inherited.seconds
    )
    assert pair(stats(task="u").setup_skipped) == work(one, two) and pair(stats(task="u").executed) == work(
        late
    )
    assert stats(job="run") == stats() and stats().rollouts == 8

    between = datetime.fromtimestamp(client.describe(other).branch.created_ns / 1e9 - 50, UTC)
    assert (stats(until=between), stats(since=between)) == (found, stats(task="u"))
    assert stats(since=datetime.min, until=datetime.max) == stats()
    assert json.loads(daemon.trajctl("stats", "--until", between.isoformat(), "--json").stdout)["steps"] == 5
    assert "set-up skipped\t12 steps, saving " in daemon.trajctl("stats", "--since", "1d ago").stdout

    async def awaited():
        async with AsyncClient(daemon.address) as waiting:
            return await waiting.admin.rollout_stats(task="t")

    assert trio.run(awaited) == found

    client.release(*group, *forks, heir, sibling)
    daemon.skip(8 * DAY)
    assert client.space.gc().deleted_branches >= 7
    assert stats(task="t").steps == 0
    for partial in stats(task="t"), stats(job="run"), stats(since=between):
        assert "may have been deleted" in partial.incomplete[0]
    after = datetime.fromisoformat(stats().incomplete[0].split()[4])
    assert not [why for why in stats(task="u").incomplete + stats(since=after).incomplete if "deleted" in why]
    assert "not complete\tbranches that ended" in daemon.trajctl("stats", "--task", "t").stdout

    client.release(other)
    daemon.skip(8 * DAY)
    client.space.gc()
    assert stats(job="run/1").incomplete


def test_a_mistaken_question_is_refused(shared_daemon):
    stats = shared_daemon.client().admin.rollout_stats
    with pytest.raises(NotFound, match="no branch has the task 'no such task'"):
        stats(task="no such task")
    with pytest.raises(NotFound, match="no job is called"):
        stats(job="no such job")
    with pytest.raises(InvalidInput, match="ends before it begins"):
        stats(since=datetime(2027, 1, 2), until=datetime(2027, 1, 1))
    assert "neither a time" in shared_daemon.trajctl("stats", "--since", "2027", check=False).stderr
