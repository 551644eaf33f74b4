"""Free-form JSON inside a Bundle: how bytes go in, and how untrusted values are read and shown."""

import base64
import binascii
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from trajcache.names import Name
from trajcache.text.display import shown

T = TypeVar("T")

CUT = b"\n[OMITTED: "


class _Large(float):
    """A float that the reference writes with a plus in its exponent, where msgspec writes none."""


def exact_float(number: str | float) -> float:
    value = float(number)
    if not math.isfinite(value):
        raise ValueError("a number is out of range")
    return _Large(value) if abs(value) >= 1e16 else value


def _spell(value: object) -> str | msgspec.Raw:
    if isinstance(value, Name):
        return str(value)
    if isinstance(value, _Large):
        return msgspec.Raw(repr(value))
    raise TypeError(f"a Bundle cannot hold a {type(value).__name__}")


encode_sorted = msgspec.json.Encoder(order="deterministic", enc_hook=_spell).encode
encode_as_given = msgspec.json.Encoder(enc_hook=_spell).encode


def from_bytes(data: bytes) -> str | dict[str, str]:
    """Text where the bytes are UTF-8, and otherwise an object that holds them exactly."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}


def to_bytes(value: Any) -> bytes | None:
    """The bytes in an object that `from_bytes` made, or None for any other value."""
    if isinstance(value, dict) and len(value) == 1 and isinstance(value.get("base64"), str):
        try:
            return base64.b64decode(value["base64"].encode(), validate=True)
        except binascii.Error:
            return None
    return None


def as_text(value: Any) -> str:
    """Any value as text. Bytes that are not UTF-8 are spelled as escapes."""
    if isinstance(value, str):
        return value
    if (data := to_bytes(value)) is not None:
        return data.decode(errors="backslashreplace")
    return encode_sorted(value).decode()


def one_line(text: str, width: int = 200) -> str:
    line = shown(text[: width + 1])
    return line if len(line) <= width else line[: width - 1] + "…"


def pick(value: Any, key: str, kind: type[T], default: T) -> T:
    """A member of a payload, if the payload is an object and the member is of the kind expected."""
    found = value.get(key) if isinstance(value, dict) else None
    return found if found is not None and isinstance(found, kind) else default


def member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def levels(value: Any) -> Iterator[list[Any]]:
    """Everything in a value, one depth at a time, so that no nesting can exhaust the stack."""
    level = [value]
    while level:
        yield level
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list | tuple)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]


def deeper_than(value: Any, limit: int) -> bool:
    return any(depth > limit for depth, _ in enumerate(levels(value)))


def plain(value: Any) -> Any:
    """A struct as dicts and lists, which the canonical form sorts."""
    return msgspec.json.Decoder(float_hook=exact_float).decode(encode_sorted(value))


def shortened(data: bytes, limit: int) -> bytes:
    """The start and the end, cut between characters, around a note of how much is left out."""
    if len(data) <= limit:
        return data
    head, tail = (_character_start(data, at) for at in (limit // 2, len(data) - limit // 2))
    return b"%s%s%d bytes]\n%s" % (data[:head], CUT, tail - head, data[tail:])


def _character_start(data: bytes, at: int) -> int:
    return next((start for start in range(at, at - 4, -1) if data[start] & 0xC0 != 0x80), at)
