import http.client
import json
import random
import signal
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.rig import free_port
from tests.support import eventually
from trajcached.admin.tally import Tally
from trajcached.tables.events import Events
from trajcached.tables.ledger import Ledger


def scrape(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def listening_on(pid):
    """The local ends, as the kernel prints them, of the process's TCP listeners."""
    own = {each.readlink().name for each in Path(f"/proc/{pid}/fd").iterdir() if each.is_symlink()}
    rows = [
        line.split()
        for table in Path(f"/proc/{pid}/net").glob("tcp*")
        for line in table.read_text().splitlines()
    ]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def test_metrics_are_off_unless_asked_for(shared_daemon):
    assert listening_on(shared_daemon.process.pid) == []


def test_stats_and_metrics_tell_what_happened_even_after_a_kill(start_daemon):
    port = free_port()
    daemon = start_daemon(config=f"metrics = {port}\ndisk_budget_bytes = '3 GB'")
    assert listening_on(daemon.process.pid) == [f"0100007F:{port:04X}"]
    client = daemon.client()
    base = client.empty()
    first, *hits = [client.sh(base, "echo same", reuse="first") for _ in range(4)]
    misses = [first, *(client.sh(base, "head -c9 /proc/sys/kernel/rand*/uu*") for _ in range(2))]
    misses.append(client.branch(base)[0].sh("sleep 200 &", reuse="never"))
    assert not client.lookup("absent") and client.lookup(base)
    client.mount(base)
    eventually(lambda: "Lookup hit" in client.admin.stats().latencies, "the last answer is counted")

    stats = client.admin.stats()
    assert (stats.hits, stats.misses, stats.divergences) == (3, 4, 1)
    assert stats.miss_reasons == {"new": 1, "never": 1, "not plain": 2}
    assert stats.saved_seconds == pytest.approx(sum(hit.duration for hit in hits))
    assert stats.executed_seconds == pytest.approx(sum(miss.duration for miss in misses))
    assert (stats.live_branches, stats.mounts, stats.running_steps, stats.queued_steps) == (1, 1, 0, 0)
    assert 0 < stats.disk.used_bytes < stats.disk.budget_bytes == 3 * 10**9
    counts = {name: latency.count for name, latency in stats.latencies.items()}
    assert counts.items() >= {"Exec hit": 3, "Exec executed": 4, "Lookup miss": 1, "Mount": 1}.items()

    metrics = scrape(port)
    assert metrics["trajcache_hits_total",] == metrics["trajcache_call_seconds_count", "Exec hit"] == 3
    assert (
        metrics["trajcache_misses_total", "not plain"] == 2 and metrics["trajcache_divergences_total",] == 1
    )
    assert metrics["trajcache_disk_budget_bytes",] == 3 * 10**9 and metrics["process_open_fds",] > 0
    assert daemon.trajctl("stats").stdout.startswith("hits\t3 (42.9% of steps)\nmisses\t4\n  not plain\t2\n")

    recipe = {"base": base, "reuse": "first", "steps": [{"argv": ["touch", name]} for name in "ab"]}
    client.realize(recipe)
    cost = client.admin.stats().executed_seconds - stats.executed_seconds
    client.realize(recipe)
    daemon.restart(signal.SIGKILL)
    after = json.loads(daemon.trajctl("stats", "--json").stdout)
    assert [after[name] for name in ("hits", "misses", "recipe_hits", "recipe_misses")] == [5, 6, 1, 1]
    assert after["saved_seconds"] == pytest.approx(stats.saved_seconds + cost)


def test_each_event_is_counted_once_wherever_the_last_save_fell(store):
    chance, total = random.Random(0), 0
    for _ in range(20):
        ledger = Ledger(store)
        events = Events(ledger, kept=10)
        tally = Tally(ledger, events)
        assert tally.counts().hits == total == round(tally.counts().saved_seconds)
        tally.save()
        for _ in range(chance.randrange(10)):
            with ledger.change() as change:
                events.emit(change, "hit", duration_ns="1000000000")
            total += 1
            if chance.random() < 0.3:
                tally.save()
        events.trim()
        ledger.close()
