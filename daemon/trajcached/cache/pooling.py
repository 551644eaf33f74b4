"""What this store and those that it trusts know of a step, added up.

Each store's variants are kept apart and pooled only when they are judged, so a key that is removed leaves no trace.
"""

from collections.abc import Callable, Collection
from itertools import combinations, islice

from msgspec.structs import replace

from trajcache.names import StateId
from trajcached.base.clock import DAY_NS
from trajcached.cache.reuse import Evidence, Variant


def store_text(origin: str) -> str:
    return f"the store {origin[:20]}" if origin else "this store"


def pooled(evidence: Evidence, trusted: Collection[str], is_present: Callable[[StateId], bool]) -> Evidence:
    """The evidence to judge by. Stores that differ have diverged, however their runs were mounted."""
    variants = [variant for variant in evidence.variants if variant.origin in trusted]
    divergence = evidence.divergence or tuple(why for origin, why in evidence.disputes if origin in trusted)
    by_outcome: dict[bytes, list[Variant]] = {}
    for variant in variants:
        by_outcome.setdefault(variant.outcome, []).append(variant)
    if len(by_outcome) > 1 and not divergence:
        rivals = (
            f"{store_text(one.origin)} and {store_text(other.origin)} got different results"
            for one, other in combinations(variants, 2)
            if one.origin != other.origin and one.outcome != other.outcome
        )
        divergence = tuple(islice(rivals, 1))
    joined = tuple(_joined(agreeing, is_present) for agreeing in by_outcome.values())
    diverged_under = evidence.diverged_under if evidence.divergence else b""
    return replace(evidence, variants=joined, divergence=divergence, diverged_under=diverged_under)


def _joined(variants: list[Variant], is_present: Callable[[StateId], bool]) -> Variant:
    if len(variants) == 1:
        return variants[0]
    witnesses = [witness for variant in variants for witness in variant.witnesses]
    confirms = any(variant.confirmed_day is not None for variant in variants) or any(
        one[0] != other[0] and one[1] != other[1] for one, other in combinations(witnesses, 2)
    )
    latest_ns = max(second for _, second in witnesses) * 10**9
    return replace(
        next((variant for variant in variants if is_present(variant.state)), variants[0]),
        witnesses=tuple(witnesses),
        networked=any(variant.networked for variant in variants),
        wrote_entropy=any(variant.wrote_entropy for variant in variants),
        agreed_ns=max(1, *(variant.agreed_ns for variant in variants)),
        confirmed_day=latest_ns // DAY_NS if confirms else None,
        doubt=min(variant.doubt for variant in variants),
        plain_runs=max(variant.plain_runs for variant in variants),
        volatile=max(variant.volatile for variant in variants),
        runs=sum(variant.runs for variant in variants),
    )
