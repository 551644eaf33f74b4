import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.fleet.servers import BUCKET, s3_env
from trajcache.errors import InvalidInput
from trajcache.names import ProvenanceName
from trajcached.fleet.bucket import Bucket
from trajcached.fleet.leases import Lease

TRUSTED = frozenset({"friend"})


@pytest.fixture(params=["file", "s3"])
def lease(request, tmp_path, monkeypatch):
    """Makes leases on one name."""
    url = f"file://{tmp_path}"
    if request.param == "s3":
        url = f"s3://{BUCKET}/leases"
        for variable, value in s3_env(request.getfixturevalue("s3").port).items():
            monkeypatch.setenv(variable, value)
    bucket, name = Bucket(url, 60), ProvenanceName.from_raw(os.urandom(32))
    return lambda seconds=3600, key="friend": Lease(bucket, name, key, seconds)


def race(leases):
    with ThreadPoolExecutor(len(leases)) as threads:
        return list(threads.map(lambda each: each.look(TRUSTED, True), leases))


def test_one_of_many_takes_the_lease_and_the_rest_see_it_go(lease):
    leases = [lease() for _ in range(3)]
    assert race(leases).count("taken") == 1
    waiting = [each for each in leases if not each.is_held]
    assert set(race(waiting)) == {"held elsewhere"}
    for each in leases:
        each.release()
    assert set(race(waiting)) == {"handed on"}
    assert lease().look(TRUSTED, False) == "free"


def test_a_lease_is_taken_over_only_when_it_stops_changing(lease):
    holder, waiting = lease(), [lease(seconds=0.01) for _ in range(2)]
    assert holder.look(TRUSTED, True) == "taken"
    for _ in range(3):
        holder.renew()
        assert set(race(waiting)) == {"held elsewhere"}
        time.sleep(0.02)
    assert race(waiting).count("taken") == 1


def test_nobody_waits_for_a_store_whose_result_would_not_count(lease):
    assert lease(key="stranger").look(TRUSTED, True) == "taken"
    assert lease().look(TRUSTED, True) == "free"


@pytest.mark.parametrize(
    "url", ["/srv/remote", "file://relative", "s3://", "ftp://x/y", "s3://me:pass@bucket"]
)
def test_a_remote_that_is_no_url_is_refused_without_being_shown(url):
    with pytest.raises(InvalidInput, match="the remote must be") as refusal:
        Bucket(url, 60)
    assert "pass" not in str(refusal.value)
