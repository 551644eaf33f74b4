"""The way in for every Bundle and Episode: limits, shape, digest, then the rules."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct

from trajcache.bundle import checks
from trajcache.bundle.loose_form import read_loose_form
from trajcache.bundle.model import CANONICALIZATION, Bundle, Document
from trajcache.bundle.problems import InvalidBundle, Problem, WrongShape, problem
from trajcache.bundle.reading import (
    MAX_BYTES,
    check_density,
    check_depth,
    check_keys_unique,
    decode,
    read_reference,
    utf8,
)
from trajcache.bundle.values import encode_as_given, member
from trajcache.bundle.writing import Canonical, digest
from trajcache.errors import InvalidInput

MAX_ERRORS = 20


class Report(Struct):
    """`document` and its `digest` are given only if there are no errors."""

    errors: list[Problem]
    warnings: list[Problem] = []
    document: Document | None = None
    digest: str = ""

    @property
    def valid(self) -> bool:
        return not self.errors


def validate(file: Path | bytes, *, source: Bundle | None = None, max_bytes: int = MAX_BYTES) -> Report:
    """Check a Bundle or an Episode, and with `source`, that it claims no more than what it was made from."""
    try:
        data = utf8(file, max_bytes)
        check_density(data, max_bytes)
        document, found = _read(data)
        lineage = checks.against_source(document, source) if source else ()
        errors = list(
            islice(chain(_integrity(document, found), checks.errors(document), lineage), MAX_ERRORS)
        )
    except InvalidBundle as error:
        return Report([error.problem])
    if errors:
        return Report(errors)
    return Report(
        [], list(islice(checks.warnings(document), MAX_ERRORS)), document, document.integrity.digest or found
    )


def load(file: Path | bytes, *, max_bytes: int = MAX_BYTES) -> Bundle:
    """A valid Bundle. Raises InvalidBundle with the first thing wrong."""
    report = validate(file, max_bytes=max_bytes)
    if report.errors:
        raise InvalidBundle(report.errors[0])
    if not isinstance(report.document, Bundle):
        raise InvalidInput("this is an Episode, and a Bundle is needed")
    return report.document


def _read(data: bytes) -> tuple[Document, str]:
    """The document, with every row's shape checked, and the digest that it really has."""
    members: dict[str, Raw] = decode(data, dict[str, Raw], "$")

    def peek(name: str) -> Any:
        text = bytes(members.get(name, b"null"))
        check_depth(text, f"$.{name}")
        return decode(text, Any, f"$.{name}")

    if "episode_version" not in members:
        if "spec_version" not in members:
            raise InvalidBundle(problem("$.spec_version", "is missing, so this is not a Bundle"))
        for found in checks.unsupported(peek("spec_version"), peek("profiles")):
            raise InvalidBundle(found)
    try:
        return _hashed(read_reference(members), data)
    except WrongShape:
        if "episode_version" in members or member(peek("integrity"), "canonicalization") == CANONICALIZATION:
            raise
    check_depth(data, "$")
    return _hashed(read_loose_form(decode(data, Any, "$")), data)


def _hashed(document: Document, data: bytes) -> tuple[Document, str]:
    canonical, at, same = Canonical(document), 0, True
    for chunk in canonical:
        same = same and data.startswith(chunk, at)
        at += len(chunk)
    if not same:  # Canonical bytes repeat no key, so only other spellings need this slower look.
        check_keys_unique(data)
    return document, canonical.digest


def _integrity(document: Document, found: str) -> Iterator[Problem]:
    claim = document.integrity
    if claim.status == "not_provided":
        if claim.digest is not None:
            yield problem("$.integrity.digest", "is present, but the status is not_provided")
    elif claim.digest is None:
        yield problem("$.integrity.digest", "is missing")
    elif (claim.algorithm, claim.canonicalization) != ("sha256", CANONICALIZATION):
        yield problem("$.integrity", f"cannot be checked: only sha256 over {CANONICALIZATION} is supported")
    # Some builds of the reference keep the keys of a payload in the order of the file.
    elif claim.digest != found and claim.digest != digest(document, encode_as_given):
        yield problem("$.integrity.digest", "does not match the content, which has changed since", "16")
