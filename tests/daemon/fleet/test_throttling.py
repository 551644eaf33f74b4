"""Steps and transfers outlast a remote's ordinary faults. Only a lookup gives up quickly."""

import os
import threading
import time

import pytest

from tests.daemon.fleet.faulty_s3 import FaultyS3, for_a_while
from tests.daemon.fleet.machines import Machine, introduce, recipe_of
from tests.daemon.fleet.servers import BUCKET, s3_env
from tests.support import eventually
from trajcache.errors import Damaged, Forbidden, Unavailable
from trajcached.fleet.bucket import Bucket

URL = f"s3://{BUCKET}/faults"


@pytest.fixture(scope="module")
def _site():
    # With this patience, a read counts as stalled after 3 s.
    config = "remote_retry_seconds = 6"
    with (
        FaultyS3() as server,
        Machine(URL, s3_env(server.port), config=config) as a,
        Machine(URL, s3_env(server.port), config=config) as b,
    ):
        introduce(a, b)
        yield server, a, b


@pytest.fixture
def site(_site):
    yield _site
    server, _, b = _site
    server.inject(lambda method, key: None)
    eventually(lambda: not is_suspended(b), "lookups ask the remote again")


@pytest.fixture
def connect(site, monkeypatch):
    for name, value in s3_env(site[0].port).items():
        monkeypatch.setenv(name, value)
    return lambda retry_seconds: Bucket(URL, retry_seconds)


def is_suspended(machine):
    log = machine.log.read_text()
    return log.count("until it answers again") > log.count("faults answers again")


def with_file(machine):
    data = os.urandom(1_500_000)
    return machine.api.write_file(machine.api.empty(), "big", data).state, data


def known_without_bytes(a, b):
    state, data = with_file(a)
    a.fleet.push(state)
    b.fleet.pull(state, lazy=True)
    return state, data


def reads_pack(method, key):
    return method == "GET" and "/packs/" in key


@pytest.mark.parametrize(
    ("seconds", "fault"), [(0.5, 503), (0.5, 429), (0.3, "hang up"), (1e-9, "stall"), (1e-9, "stall midway")]
)
def test_a_step_gets_the_bytes_that_it_reads(site, seconds, fault):
    server, a, b = site
    state, data = known_without_bytes(a, b)
    server.inject(for_a_while(seconds, fault, reads_pack))
    assert b.api.sh(state, "cat big", reuse="never").stdout == data
    assert server.injected and not is_suspended(b)


def test_a_push_outlasts_a_500_that_comes_late_in_an_upload(site):
    server, a, b = site
    state, data = with_file(a)

    def fail_late(method, key):
        if method == "PUT" and "/packs/" in key and not server.injected:
            time.sleep(2.2)
            return 500
        return None

    server.inject(fail_late)
    a.fleet.push(state)
    assert len(server.injected) == 1
    assert b.api.read_file(state, "big") == data


def test_a_name_can_be_pushed_twice_where_each_object_takes_one_write_a_second(site):
    server, a, b = site
    written = {}

    def as_gcs_does(method, key):
        if method == "PUT":
            if time.monotonic() - written.get(key, -1) < 1:
                return 429
            written[key] = time.monotonic()
        return None

    server.inject(as_gcs_does)
    state, _ = with_file(a)
    a.api.tag("moving", a.api.empty())
    a.fleet.push("moving")
    a.api.tag("moving", state)
    written.update(dict.fromkeys(written, time.monotonic()))
    a.fleet.push("moving")
    assert any("/tags/" in key for _, key in server.injected)
    assert b.fleet.pull("moving").state == state


def test_a_lookup_outlasts_a_moment_of_throttling(site):
    server, a, b = site
    recipe = recipe_of(known_without_bytes(a, b)[0], "echo made > x", reuse="first")
    a.api.realize(recipe)
    a.fleet.push(recipe)
    server.inject(for_a_while(0.3, 503))
    assert b.api.realize(recipe).status == "hit"
    assert server.injected


def test_a_lookup_gives_up_while_reads_targets_and_pulls_go_on(site):
    server, a, b = site
    state, data = known_without_bytes(a, b)
    tagged, pulled = with_file(a)[0], with_file(a)[0]
    for tag, each in (("tagged", tagged), ("pulled", pulled)):
        a.api.tag(tag, each)
        a.fleet.push(tag)
    others = [lambda method, key: None]

    def fault(method, key):
        is_lookup = method == "LIST" and ("/steps/" in key or "/probe" in key)
        return 503 if is_lookup else others[0](method, key)

    server.inject(fault)
    assert b.api.sh(state, "true", reuse="first").status == "executed"
    for use, expected in (
        (lambda: b.api.read_file(state, "big"), data),
        (lambda: b.api.describe("tagged").state, tagged),
        (lambda: b.fleet.pull("pulled").state, pulled),
    ):
        others[0] = for_a_while(0.3, 503)
        assert is_suspended(b) and use() == expected


def test_a_long_outage_is_waited_for_once_and_any_answer_ends_it(site, connect):
    server, bucket = site[0], connect(0.3)
    bucket.put("object", b"12345")
    server.inject(lambda method, key: 503)
    with pytest.raises(Unavailable, match="503"):
        bucket.read("object", 5, 0, 5)
    assert len(server.injected) > 1 and bucket.is_down
    server.inject(lambda method, key: None)
    assert bucket.size("object") == 5 and not bucket.is_down
    with pytest.raises(Damaged, match="cut short"):
        bucket.read("object", 50, 40, 50)


@pytest.mark.parametrize(("status", "error"), [(400, Unavailable), (403, Forbidden), (404, Unavailable)])
def test_a_refusal_is_not_tried_again(site, connect, status, error):
    site[0].inject(lambda method, key: status)
    with pytest.raises(error):
        connect(600).put("object", b"")
    assert len(site[0].injected) == 1


def test_stopping_ends_the_retries(site, connect):
    bucket = connect(600)
    site[0].inject(lambda method, key: 503)
    threading.Timer(0.2, bucket.closed.set).start()
    with pytest.raises(Unavailable, match="stopping"):
        bucket.size("object")


def test_requests_that_were_queued_before_a_stop_are_not_made(site, connect):
    bucket = connect(600)
    site[0].inject(lambda method, key: 503 if key.endswith("/queued") else None)
    bucket.closed.set()
    with pytest.raises(Unavailable, match="stopping"):
        bucket.size("queued")
    assert not site[0].injected
