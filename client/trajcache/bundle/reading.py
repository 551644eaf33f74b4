"""Untrusted bytes to a Bundle or an Episode. Nothing in them is run, fetched or believed."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_type_hints, overload

import msgspec
from msgspec import Raw

from trajcache.bundle.model import ROWS, Bundle, Document, Episode
from trajcache.bundle.problems import InvalidBundle, problem, shape_at, wrong_shape
from trajcache.bundle.values import deeper_than, exact_float
from trajcache.text import documents

T = TypeVar("T")

MAX_BYTES = 1 << 30
MAX_DEPTH = 100


def too_deep(path: str) -> InvalidBundle:
    return InvalidBundle(problem(path, f"is nested more than {MAX_DEPTH} levels deep", "16"))


def utf8(file: Path | bytes, max_bytes: int = MAX_BYTES) -> bytes:
    try:
        source = file if isinstance(file, bytes) else documents.read_bytes(file, max_bytes)
        if len(source) > max_bytes:
            raise documents.TooLarge
        return documents.utf8(source)
    except documents.TooLarge:
        raise InvalidBundle(problem("$", f"is larger than the limit of {max_bytes:,} bytes", "16")) from None
    except UnicodeError as error:
        raise InvalidBundle(problem("$", f"is not text: {error}", "14")) from None


def check_density(data: bytes, max_bytes: int) -> None:
    """A file of tiny values would take many times its size in memory. Real Bundles have one in 30 bytes."""
    most = max(max_bytes, MAX_BYTES) // 20
    if len(data) > most and sum(map(data.count, (b",", b"[", b"{"))) > most:
        raise InvalidBundle(problem("$", f"holds more than the limit of {most:,} values", "16"))


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, float_hook=exact_float)


def decode(data: bytes | Raw, kind: Any, path: str) -> Any:
    try:
        return _decoder(kind).decode(data)
    except msgspec.ValidationError as error:
        raise wrong_shape(path, error) from None
    except ValueError as error:
        raise InvalidBundle(problem(path, f"is not UTF-8 JSON: {error}", "14")) from None
    except RecursionError:
        raise too_deep(path) from None


def check_depth(data: bytes, path: str) -> None:
    brackets = data.count(b"[") + data.count(b"{")
    if brackets > MAX_DEPTH and deeper_than(decode(data, Any, path), MAX_DEPTH):
        raise too_deep(path)


def check_keys_unique(data: bytes) -> None:
    """Two readers may settle a repeated key differently, and the digest covers only one of its values."""
    with shape_at("$"):
        path = documents.repeated_key(data)
    if path:
        raise InvalidBundle(problem(f"${path}", "is given twice", "16"))


class Rows(Sequence[T]):
    """A collection that stays as text. A row is decoded when it is asked for, and not kept."""

    def __init__(self, texts: list[Raw], kind: Any, path: str) -> None:
        self._texts, self._kind, self._path = texts, kind, path
        for at, text in enumerate(texts):
            if len(text) > 2 * MAX_DEPTH:
                check_depth(bytes(text), f"{path}[{at}]")

    def __len__(self) -> int:
        return len(self._texts)

    @overload
    def __getitem__(self, at: int) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> list[T]: ...
    def __getitem__(self, at: int | slice) -> T | list[T]:
        if isinstance(at, slice):
            return [self[index] for index in range(len(self))[at]]
        row: T = decode(self._texts[at], self._kind, f"{self._path}[{at}]")
        return row

    def __iter__(self) -> Iterator[T]:
        try:
            yield from map(_decoder(self._kind).decode, self._texts)
        except ValueError:
            for at in range(len(self)):
                self[at]  # This time with its path.
            raise

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def read_reference(members: dict[str, Raw]) -> Document:
    """A document in the reference serialization. The shape of a row is checked when it is first read."""
    kind = Episode if "episode_version" in members else Bundle
    kinds = get_type_hints(kind, include_extras=True)
    values: dict[str, Any] = {}
    for name, text in members.items():
        path = f"$.{name}"
        if name not in kinds:
            raise wrong_shape("$", ValueError(f"Object contains unknown field `{name}`"))
        if name in ROWS:
            values[name] = Rows(decode(text, list[Raw], path), ROWS[name], path)
        else:
            check_depth(bytes(text), path)
            values[name] = decode(text, kinds[name], path)
    if missing := [name for name in kinds if name not in values]:
        raise wrong_shape("$", ValueError(f"Object missing required field `{missing[0]}`"))
    return kind(**values)
