"""Actions and enums to and from their protobuf messages, for both ends of the wire."""

import json
from collections.abc import Mapping
from typing import Any

from trajcache.actions import EXEC_TOOL, Action, Limits, Reuse
from trajcache.errors import InvalidInput
from trajcache.history import Ending, Owner, Status
from trajcache.text.documents import parse
from trajcache.v1 import trajcache_pb2 as pb

MAX_MESSAGE_BYTES = 64 << 20
PIECE_BYTES = 1 << 20


def enum_numbers(enum: Any) -> dict[Any, Any]:
    """From an enum's descriptor, its numbers by our words for them, without the unspecified one."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower(): value.number for value in enum.values[1:]}


REUSE: dict[Reuse | None, "pb.Reuse.ValueType"] = enum_numbers(pb.Reuse.DESCRIPTOR)
REUSE[None] = pb.REUSE_UNSPECIFIED
STATUS: dict[Status, "pb.Status.ValueType"] = enum_numbers(pb.Status.DESCRIPTOR)
ENDING: dict[Ending, "pb.Ending.ValueType"] = enum_numbers(pb.Ending.DESCRIPTOR)
OWNER: dict[Owner, "pb.Owner.ValueType"] = enum_numbers(pb.Owner.DESCRIPTOR)
REUSE_OF = {number: name for name, number in REUSE.items()}
STATUS_OF = {number: name for name, number in STATUS.items()}
ENDING_OF = {number: name for name, number in ENDING.items()}

_OWNER_OF = {number: name for name, number in OWNER.items()}
_NO_LIMITS = Limits()


def owner_number(owner: Owner | None) -> "pb.Owner.ValueType":
    if owner is not None and owner not in OWNER:
        raise InvalidInput(f"owner: {owner!r} is not one of {', '.join(OWNER)}")
    return OWNER[owner] if owner else pb.OWNER_UNSPECIFIED


def owner_of(number: "pb.Owner.ValueType") -> Owner:
    if number and number not in _OWNER_OF:
        raise InvalidInput(f"{number} is not an owner")
    return _OWNER_OF.get(number, "agent")


def action_message(action: Action, secrets: Mapping[str, bytes] | None = None) -> pb.Action:
    """`secrets` holds the values to send. Those that a stored action names are sent without one."""
    message = pb.Action(
        tool=action.tool,
        argv=action.argv,
        cwd=action.cwd,
        stdin=action.stdin,
        user=action.user,
        network=action.network,
        merge_stderr=action.merge_stderr,
        background=action.background,
        session=action.session,
    )
    if action.args:
        message.args_json = json.dumps(action.args)
    for name, value in action.env.items():
        message.env.add(name=name, value=value, unset=value is None)
    for variable, value in (secrets or dict.fromkeys(action.secrets, b"")).items():
        message.secrets.add(name=variable.encode(), value=value)
    for field in Limits.__struct_fields__ if action.limits != _NO_LIMITS else ():
        setattr(message.limits, field, getattr(action.limits, field) or 0)
    return message


def action_of(message: pb.Action, secret_hashes: dict[str, bytes]) -> Action:
    args = parse(message.args_json.encode(), "args_json") if message.args_json else {}
    if not isinstance(args, dict):
        raise InvalidInput("args_json must be a JSON object")
    limits = _NO_LIMITS
    if message.HasField("limits"):
        limits = Limits(**{field.name: value for field, value in message.limits.ListFields()})
    return Action(
        message.tool or EXEC_TOOL,
        args,
        tuple(message.argv),
        message.cwd,
        {variable.name: None if variable.unset else variable.value for variable in message.env},
        message.stdin,
        message.user,
        message.network,
        message.merge_stderr,
        limits,
        secret_hashes,
        background=message.background,
        session=message.session,
    )
