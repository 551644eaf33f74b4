"""Records to and from their protobuf messages, whose fields have the same names."""

import json
from collections.abc import MutableSequence
from typing import Any, get_args

import msgspec

from trajcache import wire
from trajcache.errors import InvalidInput
from trajcache.names import BranchId
from trajcache.records import Body, Record, VerifierRun
from trajcache.text import documents
from trajcache.v1 import records_pb2 as pb

_BODIES = {body.__struct_config__.tag: body for body in get_args(Body)}


def body_message(body: Body, supersedes: str = "") -> pb.Record:
    kind = getattr(getattr(body, "__struct_config__", None), "tag", None)
    if kind not in _BODIES:
        raise InvalidInput(f"{type(body).__name__} is not one of the kinds of record in trajcache.records")
    message = pb.Record(supersedes=supersedes)
    _fill(getattr(message, str(kind)), body)
    return message


def record_message(record: Record) -> pb.Record:
    message = body_message(record.body, record.supersedes)
    for name in ("id", "branch", "step", "sequence", "time_ns"):
        setattr(message, name, getattr(record, name))
    return message


def body_of(message: pb.Record) -> Body:
    if not (kind := message.WhichOneof("body")):
        raise InvalidInput("the record has no body")
    body: Body = _read(getattr(message, kind), _BODIES[kind])
    return body


def record_of(message: pb.Record) -> Record:
    place = (BranchId(message.branch), message.step, message.sequence, message.time_ns)
    return Record(message.id, *place, body_of(message), message.supersedes)


def _fill(message: Any, struct: msgspec.Struct) -> None:
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        name = field.name.removesuffix("_json")
        if (value := getattr(struct, name)) is None:
            continue
        if name != field.name:
            documents.check_values(value, "the record", name)
            setattr(message, field.name, json.dumps(value, ensure_ascii=False))
        elif field.enum_type:
            if value not in (words := wire.enum_numbers(field.enum_type)):
                documents.refuse("the record", name, f"{value!r} is not one of {', '.join(words)}")
            setattr(message, name, words[value])
        elif name == "action":
            message.action.CopyFrom(wire.action_message(value))
        elif field.message_type:
            _fill(getattr(message, name), value)
        else:
            _set(message, name, value)


def _set(message: Any, name: str, value: Any) -> None:
    try:
        if isinstance(getattr(message, name), MutableSequence):
            getattr(message, name).extend([value] if isinstance(value, str) else value)
        else:
            setattr(message, name, value)
    except (TypeError, ValueError):
        documents.refuse("the record", name, f"cannot be {repr(value)[:80]}")


def _read(message: Any, kind: Any) -> Any:
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        name, value = field.name.removesuffix("_json"), getattr(message, field.name)
        if name != field.name:
            value = documents.parse(value.encode(), field.name) if value else None
            documents.check_values(value, "the record", name)
        elif field.enum_type:
            words = wire.enum_numbers(field.enum_type)
            value = next((word for word, number in words.items() if number == value), None)
        elif name == "action":
            value = wire.action_of(value, {secret.name.decode(): b"" for secret in value.secrets})
        elif field.message_type:
            value = _read(value, VerifierRun) if message.HasField(name) else None
        elif isinstance(value, MutableSequence):
            value = tuple(value) or None
        elif field.has_presence:
            value = value if message.HasField(name) else None
        elif isinstance(value, str) and kind is not VerifierRun:
            value = value if value.strip() else None
        if value is not None:
            values[name] = value
    required = kind.__struct_fields__[: len(kind.__struct_fields__) - len(kind.__struct_defaults__)]
    if missing := [name for name in required if name not in values]:
        documents.refuse("the record", missing[0], "missing")
    return kind(**values)
