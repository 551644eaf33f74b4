"""Every field of a sound request is spoiled in turn. The answer is a result or a clear refusal."""

import copy

import grpc
from google.protobuf.descriptor import FieldDescriptor as Field

from tests.daemon.support import workspace
from trajcache.v1 import trajcache_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["TrajCacheService"]
JSON = ['{"command": NaN}', '{"command": "\\ud800"}', '{"a": 1e999}', "[" * 9999, f'{{"a": {"9" * 5000}}}']
ODD = {
    Field.TYPE_STRING: ["", "\0", "p-zz", "p-" + "z" * 64, "b-" + "z" * 24, "\U0001f600" * 190, "a" * 70_000],
    Field.TYPE_BYTES: [b"", b"\0", b"\xff=", b"..", b"a" * 200_000],
    Field.TYPE_DOUBLE: [float("nan"), float("inf"), -1.0, 1e-300],
    Field.TYPE_INT32: [-(2**31), 2**31 - 1],
    Field.TYPE_INT64: [-(2**63), 2**63 - 1],
    Field.TYPE_UINT32: [1, 2**32 - 1],
    Field.TYPE_UINT64: [1, 2**64 - 1],
    Field.TYPE_ENUM: [-1, 99],
    Field.TYPE_BOOL: [],
}
# These would reach beyond the test's own store.
LEFT_ALONE = ("host_path", "reference")
UNCLEAR = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.DEADLINE_EXCEEDED)


def spoiled(sound):
    """Copies of the message with one odd value each, and words for that."""
    for field in sound.DESCRIPTOR.fields:
        name, value = field.name, getattr(sound, field.name)
        is_list = hasattr(value, "extend")
        if not field.message_type:
            values = [] if name in LEFT_ALONE else JSON if name == "args_json" else ODD[field.type]
            odd_ones = [(odd, f" = {odd!r:.30}") for odd in values]
        elif value if is_list else sound.HasField(name):
            odd_ones = spoiled(value[0] if is_list else value)
        else:
            continue
        for odd, words in odd_ones:
            message = copy.deepcopy(sound)
            message.ClearField(name)
            message.MergeFrom(type(sound)(**{name: [odd] if is_list else odd}))
            yield message, f".{name}{words}"


def sound_requests(state, branch, mount):
    variable = [{"name": b"A", "value": b"a"}]
    action = {"argv": [b"true"], "env": variable, "secrets": [{"name": b"B", "value": b"b"}], "limits": {}}
    shell = {"tool": "sh", "args_json": '{"command": "true"}'}
    recipe = {"base": state, "steps": [{"action": shell}]}
    return [
        ("Import", {"target": state, "entropy": [{"path": b"id", "policy": "uuid"}]}),
        ("Name", {"recipe": recipe, "explain": True}),
        ("Lookup", {"step": {"target": state, "action": {"tool": "theirs", "limits": {}}, "runtime": "r"}}),
        ("BatchLookup", {"lookups": [{"name": state}]}),
        ("Realize", {"recipe": {"base": state}}),
        ("Branch", {"target": branch}),
        ("Exec", {"target": state, "action": action}),
        ("Interrupt", {}),
        ("Release", {}),
        ("Commit", {"host_path": mount, "step": {"action": {"argv": [b"x"], "limits": {}}, "runtime": "r"}}),
        ("PutFiles", {"target": state, "pieces": [{"file": {"path": b"f"}}], "last": True}),
        ("GetFiles", {"target": state}),
        ("Diff", {"old_target": state, "new_target": state}),
        ("Export", {"target": branch}),
        ("Export", {"target": branch, "format": pb.EXPORT_FORMAT_STDOUT}),
        ("Describe", {}),
        ("Log", {}),
        ("Tag", {"tag": "t", "target": state}),
        ("Verify", {"target": branch}),
        ("Quarantine", {}),
        ("Watch", {}),
    ]


def test_no_odd_value_gives_an_internal_error_or_a_hang(daemon):
    client, unclear, answered = daemon.client(), [], set()
    state = workspace(client)
    [branch] = client.branch(state)
    with grpc.insecure_channel(daemon.address) as channel, client.mount(state, discard=True) as mount:
        for name, fields in sound_requests(state, branch.id, bytes(mount.path)):
            call = channel.stream_stream(f"/{SERVICE.full_name}/{name}")
            for request, words in spoiled(getattr(pb, f"{name}Request")(**fields)):
                try:
                    list(call(iter([request.SerializeToString()]), timeout=60))
                    answered.add(name)
                except grpc.RpcError as error:
                    if error.code() in UNCLEAR:
                        unclear.append(f"{name}{words}: {error.details()}")
    assert not unclear, "\n".join(unclear)
    assert {"Exec", "Commit", "PutFiles"} <= answered
