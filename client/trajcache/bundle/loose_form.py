"""Bundles that meet the specification's text without being in the reference serialization.

The text leaves objects open and asks for fewer fields, as in its compact example. Such a Bundle is put into
the reference shape: what it lacks is marked unavailable, and its other keys move to where they are allowed.
"""

from typing import Any

import msgspec

from trajcache.bundle.model import (
    CANONICALIZATION,
    ROWS,
    UNAVAILABLE,
    Bundle,
    Completeness,
    Disclosure,
    Integrity,
    Scope,
    Source,
    Transform,
)
from trajcache.bundle.problems import shape_at
from trajcache.bundle.times import UNKNOWN_TIME
from trajcache.bundle.values import as_text, member, pick

OTHER_FIELDS = "dev.trajcache/other-fields"

_SECTIONS: dict[str, type[msgspec.Struct]] = {
    "source": Source,
    "scope": Scope,
    "completeness": Completeness,
    "transform": Transform,
    "disclosure": Disclosure,
    "integrity": Integrity,
}

_OPTIONAL: dict[str, dict[str, Any]] = {
    "source": {"authority_domain": UNAVAILABLE},
    "scope": {"context_id": UNAVAILABLE, "event_count": 0},
    "completeness": {"reason": "", "material_omissions": []},
    "disclosure": dict.fromkeys(["private_reasoning", "user_content", "raw_event_payloads"], UNAVAILABLE)
    | {"redacted_fields": []},
    "integrity": {"algorithm": "sha256", "canonicalization": CANONICALIZATION},
    "states": dict.fromkeys(["context_id", "availability", "source_event_id"], UNAVAILABLE)
    | {"context_revision": 0},
    "nodes": dict.fromkeys(["actor", "authority_class", "topic", "status", "source_event_id"], UNAVAILABLE)
    | {"timestamp": UNKNOWN_TIME, "external_parents": []},
    "outcomes": {"evidence_refs": [], "asserted_at_node": UNAVAILABLE},
    "verifier_results": dict.fromkeys(["verifier_version", "output", "asserted_at_node"], UNAVAILABLE),
    "reward_records": dict.fromkeys(["policy_version", "aggregation"], UNAVAILABLE),
}

_FREE_FORM = {"states": "delta", "nodes": "payload", "outcomes": "value", "verifier_results": "output"}

_KEYS = {name: frozenset(kind.__struct_encode_fields__) for name, kind in (_SECTIONS | ROWS).items()}


def read_loose_form(document: dict[str, Any]) -> Bundle:
    others = {key: document.pop(key) for key in list(document) if key not in Bundle.__struct_fields__}
    if member(document.get("integrity"), "digest") is not None:
        with shape_at("$.integrity"):  # A digest must name its canonical form.
            msgspec.convert(document["integrity"], Integrity)
    for name in _SECTIONS:
        if extra := _fit(document.get(name), name):
            others[name] = extra
    for name in ROWS:
        for at, row in enumerate(pick(document, name, list, [])):
            if name == "edges" and isinstance(row, dict):
                row.setdefault("edge_id", f"edge:{row.get('relation')}:{row.get('from')}:{row.get('to')}")
            if not (extra := _fit(row, name)):
                continue
            if not (free := _FREE_FORM.get(name)):
                others[f"{name}[{at}]"] = extra
            elif row.get(free) is None:
                row[free] = extra
            else:
                row[free] = extra | {free: row[free]}
    for name, value in pick(document, "bindings", dict, {}).items():
        values = value if isinstance(value, list) else [] if value is None else [value]
        document["bindings"][name] = [as_text(item) for item in values]
    if isinstance(document.setdefault("extensions", {}), dict) and others:
        document["extensions"][OTHER_FIELDS] = others
    with shape_at("$"):
        return msgspec.convert(document, Bundle)


def _fit(value: Any, name: str) -> dict[str, Any]:
    """Fill in one object, and take out and return the keys that the reference has no place for."""
    if not isinstance(value, dict):
        return {}
    for key, default in _OPTIONAL.get(name, {}).items():
        value.setdefault(key, default)
    return {key: value.pop(key) for key in list(value) if key not in _KEYS[name]}
