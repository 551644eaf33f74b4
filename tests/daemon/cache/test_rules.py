"""The reuse rules and the engine's small parts, on plain values."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import msgspec
import pytest
import trio
import trio.testing

from trajcache.names import StateId
from trajcached.base.clock import DAY_NS
from trajcached.base.waiting import FairLimiter
from trajcached.cache import reuse
from trajcached.cache.outputs import Masker
from trajcached.cache.reuse import Evidence, Variant
from trajcached.tables.ledger import Ledger

STATE = StateId("0" * 64 + "." + "0" * 32)
NOON = 20_000 * 86_400 + 43_200
TOMORROW = NOON + 86_400


def run(outcome=b"a", seed=b"1", second=NOON, arrangement="fuse", networked=False, doubt="", **more):
    witnesses = ((seed, second),)
    return Variant(
        f"{outcome}", STATE, outcome, (arrangement,), witnesses, networked, False, True, doubt=doubt, **more
    )


def after(*runs):
    evidence = Evidence(STATE, b"")
    for each in runs:
        evidence, _, contradicted = reuse.with_run(evidence, each, bool, each.witnesses[0][1] * 10**9)
        if contradicted:
            evidence = Evidence(STATE, b"", variants=evidence.variants, divergence=("it differed",))
    return evidence


def cause(evidence, policy="confirmed", second=NOON + 9, **options):
    return reuse.judge(evidence, policy, bool, second * 10**9, **options).cause


def test_confirmation_needs_another_seed_and_another_second():
    assert cause(after(run())) == "unconfirmed"
    assert cause(after(run(), run(seed=b"2"))) == "unconfirmed"
    assert cause(after(run(), run(second=NOON + 1))) == "unconfirmed"
    assert cause(after(run(), run(seed=b"2", second=NOON + 1))) == "confirmed"


def test_callers_who_were_waiting_need_only_agreement():
    evidence = after(run(), run(seed=b"2"))
    assert cause(evidence, waiting_since_ns=NOON * 10**9 - 1) == "agreed"
    assert cause(evidence, waiting_since_ns=NOON * 10**9 + 1) == "unconfirmed"
    assert cause(after(run()), waiting_since_ns=1) == "unconfirmed"


def test_confirmation_lapses_with_the_date_until_one_more_run_agrees():
    runs = [run(), run(seed=b"2", second=NOON + 1)]
    assert TOMORROW * 10**9 // DAY_NS == NOON * 10**9 // DAY_NS + 1
    assert cause(after(*runs), second=TOMORROW) == "lapsed"
    assert cause(after(*runs), "first", second=TOMORROW) == "first"
    assert cause(after(*runs, run(second=TOMORROW)), second=TOMORROW) == "confirmed"


def test_safe_takes_one_plain_run_of_today_and_nothing_else():
    assert cause(after(run(), run(seed=b"2", second=NOON + 1)), "safe") == "not plain"
    assert cause(after(run(plain_runs=1)), "safe") == "plain"
    assert cause(after(run(plain_runs=1)), "safe", second=TOMORROW) == "lapsed"
    assert cause(after(run(plain_runs=2)), "safe") == "unconfirmed"
    assert cause(after(run(plain_runs=1), run(b"b", arrangement="overlay")), "safe") == "diverged"


def test_what_the_first_release_confirmed_counts_only_with_a_run_that_was_checked():
    stored = [
        "id",
        STATE,
        b"a",
        ["fuse"],
        [[b"1", NOON], [b"2", NOON + 1]],
        False,
        False,
        True,
        1,
        NOON // 86_400,
        "",
    ]
    old = msgspec.convert(stored, Variant, dec_hook=lambda kind, text: kind(text))
    evidence = Evidence(STATE, b"", variants=(old,))
    assert [cause(evidence, each) for each in ("safe", "confirmed", "first")] == [
        "not plain",
        "unconfirmed",
        "first",
    ]
    later = [reuse.with_run(evidence, run(doubt=doubt), bool, 1)[0] for doubt in ("", "waited", "timer")]
    assert list(map(cause, later)) == ["confirmed", "waited", "timer"]


def test_audits_thin_out_as_runs_agree():
    runs = [run(seed=b"%d" % number, second=NOON + number) for number in range(80)]
    judged = (reuse.judge(after(*runs[:count]), "confirmed", bool, NOON * 10**9) for count in (2, 10, 80))
    assert list(map(reuse.audit_weight, judged)) == [25, 5, 1]


def test_a_networked_step_needs_first_or_a_deterministic_tool():
    evidence = after(run(networked=True), run(seed=b"2", second=NOON + 1))
    policies = ("confirmed", "deterministic", "first")
    assert [cause(evidence, policy) for policy in policies] == ["networked", "deterministic", "first"]


def test_a_mismatch_across_arrangements_is_no_divergence_but_earns_nothing():
    runs = [run(), run(seed=b"2", second=NOON + 1), run(b"b", arrangement="overlay")]
    assert cause(after(*runs)) == cause(after(*runs), "deterministic") == "unconfirmed"
    settled = after(*runs, run(b"b", b"2", NOON + 1, "overlay"))
    assert reuse.judge(settled, "confirmed", bool, NOON * 10**9).variant.outcome == b"b"
    assert cause(after(*runs, run(b"a", arrangement="overlay"))) == "diverged"


@pytest.mark.parametrize("seed", range(20))
def test_two_outcomes_in_one_arrangement_are_ambiguous_for_good(seed):
    rng, runs = random.Random(seed), []
    for second in range(NOON, NOON + 30):
        runs.append(run(rng.choices([b"a", b"b"], [9, 1])[0], rng.randbytes(1), second, rng.choice("xyz")))
        seen = {(each.arrangements, each.outcome) for each in runs}
        assert (cause(after(*runs)) == "diverged") == (len(seen) > len({place for place, _ in seen}))


@pytest.mark.parametrize("seed", range(50))
def test_secrets_are_masked_however_output_is_cut(seed):
    rng = random.Random(seed)
    values = [bytes(rng.choices(b"xy", k=rng.randint(1, 5))) for _ in range(2)]
    data = bytes(rng.choices(b"xyz", k=60))
    masker, cuts = Masker(values), [0, *sorted(rng.sample(range(60), 20)), 60]
    pieces = [masker.feed(data[start:end]) for start, end in pairwise(cuts)]
    whole = re.sub(b"|".join(sorted(values, key=len, reverse=True)), b"[secret]", data)
    assert b"".join(pieces) + masker.finish() == whole


def test_turns_rotate_between_groups_and_survive_cancellation():
    async def main():
        turns, order, scope = FairLimiter(1), [], trio.CancelScope()

        async def take(group, within):
            with within:
                async with turns.taking(group):
                    order.append(group)

        async with trio.open_nursery() as nursery, turns.taking("holder"):
            for group in ["wide"] * 3 + ["gone", "narrow"]:
                nursery.start_soon(take, group, scope if group == "gone" else trio.CancelScope())
                await trio.testing.wait_all_tasks_blocked()
            scope.cancel()
            await trio.testing.wait_all_tasks_blocked()
        return order, turns.running

    assert trio.run(main) == (["wide", "narrow", "wide", "wide"], 0)


@pytest.mark.parametrize("seed", range(4))
def test_the_ledger_keeps_every_change_through_flushes_and_crashes(store, seed):
    rng, model, ledger = random.Random(seed), {}, Ledger(store)
    keys = [b"%d" % number for number in range(40)]
    for _ in range(300):
        table = ledger.table("test", bytes)
        with ledger.change() as change:
            for key in rng.sample(keys, 3):
                if rng.random() < 0.3:
                    change.delete(table, key)
                    model.pop(key, None)
                else:
                    model[key] = rng.randbytes(rng.choice([1, 200_000]))
                    change.put(table, key, model[key])
        if rng.random() < 0.1:
            ledger.flush()
        if rng.random() < 0.02:
            ledger = Ledger(store)  # without a close, as after a kill
            table = ledger.table("test", bytes)
        assert list(table.scan(b"1")) == sorted(row for row in model.items() if row[0].startswith(b"1"))
        assert list(map(table.get, keys)) == list(map(model.get, keys))
    assert dict(table.scan()) == model


def test_a_row_never_goes_back_while_flushes_overtake_its_readers(store):
    ledger = Ledger(store)
    table, written = ledger.table("test", int), [0]

    def read_on() -> None:
        while (least := written[0]) < 40:
            assert (table.get(b"row") or 0) >= least

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read_on) for _ in range(2)]
        for number in range(1, 41):
            with ledger.change() as change:
                change.put(table, b"row", number)
            written[0] = number
            ledger.flush()
    for reader in readers:
        reader.result()


def test_a_torn_journal_record_is_dropped_whole(store):
    ledger = Ledger(store)
    table = ledger.table("test", int)
    for value in (1, 2):
        with ledger.change() as change:
            change.put(table, b"a", value)
            change.put(table, b"b", value)
    journal = store.folder / "journal.0"
    journal.write_bytes(journal.read_bytes().rstrip(b"\0")[:-1])
    assert dict(Ledger(store).table("test", int).scan()) == {b"a": 1, b"b": 1}
