"""A new RPC or command gets a row in the benchmark of all of them."""

from benchmarks.everything import without_rows
from benchmarks.operations import OPERATIONS


def test_every_rpc_and_command_is_timed():
    assert without_rows(OPERATIONS) == []
    others = [each for each in OPERATIONS if each.label not in ("gc", "bundle sign")]
    assert without_rows(others) == ["Collect", "trajctl bundle sign", "trajctl gc"]
