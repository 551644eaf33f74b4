"""The Prometheus endpoint. Nothing is computed between scrapes."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from trajcache.endpoint import parse_address
from trajcache.errors import InvalidInput, Refused
from trajcached.admin.meter import BUCKET_SECONDS
from trajcached.admin.monitor import Monitor

_COUNTERS = {
    "hits": "Steps that were reused.",
    "saved_seconds": "How long the reused steps took when they were recorded.",
    "executed_seconds": "How long the misses took.",
    "overhead_seconds": "How long shadow runs, replays and rebuilds took.",
    "recipe_hits": "Recipes realized with no step executed.",
    "recipe_misses": "Recipes realized by executing some step.",
    "divergences": "Times that two runs of one step differed.",
}
_GAUGES = {
    "running_steps": "Steps that are running.",
    "queued_steps": "Steps that wait for a turn.",
    "step_callers": "Callers whose step is running, is queued, or waits for another caller's run of it.",
    "live_branches": "Branches that have running processes.",
    "mounts": "Users' mounts.",
    "quarantined_tools": "Tools that broke a claim.",
}
_DISK = {
    "used_bytes": "What counts against the budget.",
    "budget_bytes": "The disk budget.",
    "anchor_bytes": "What anchors take.",
    "free_bytes": "What is left on the store's filesystem.",
}


def serve_metrics(monitor: Monitor, address: str) -> None:
    """Serves until the process ends. A port with no host is on the loopback only."""
    host, _, port = address.strip().rpartition(":")
    host = host or "127.0.0.1"
    if not port.isdigit() or parse_address(f"{host}:{port}").startswith("unix:"):
        raise InvalidInput(f"metrics: {address[:100]!r} is not PORT or HOST:PORT")
    registry = CollectorRegistry()
    registry.register(_Readings(monitor))
    ProcessCollector(registry=registry)
    try:
        start_http_server(int(port), host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise Refused(f"cannot serve metrics on {host}:{port}: {error}") from None


class _Readings(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        stats = self._monitor.stats()
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"trajcache_{name}", meaning, stats[name])
        yield _labelled("trajcache_misses", "Steps that were executed.", "reason", stats["miss_reasons"])
        yield _labelled("trajcache_events", "Events in the log.", "kind", stats["events"])
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"trajcache_{name}", meaning, stats[name])
        for name, meaning in _DISK.items():
            yield GaugeMetricFamily(f"trajcache_disk_{name}", meaning, stats["disk"][name])
        calls = HistogramMetricFamily(
            "trajcache_call_seconds", "Time inside the daemon.", labels=["operation"]
        )
        ends = [*map(str, BUCKET_SECONDS), "+Inf"]
        for operation, histogram in sorted(self._monitor.meter.latencies.copy().items()):
            buckets = list(zip(ends, accumulate(histogram.counts), strict=True))
            calls.add_metric([operation], buckets, histogram.seconds)
        yield calls


def _labelled(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in sorted(counts.items()):
        family.add_metric([value], count)
    return family
