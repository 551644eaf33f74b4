"""Every RPC and every `trajctl` command, as work on a `Scene`. In each, `s` is the scene and `x` what `fresh` gave."""

import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.scene import PORT, Scene
from trajcache.records import Outcome

Fields = dict[str, Any]
FLAT = ""
_PIECE_BYTES = 1 << 20


class Operation(NamedTuple):
    """One piece of work, through each interface that offers it. Its time may grow with `job` and nothing else.

    `request` gives the fields of the RPC's request, or a list of those for a stream.
    """

    label: str
    job: str
    command: str = ""
    python: Callable[[Scene, Any], object] | None = None
    rpc: str = ""
    request: Callable[[Scene, Any], Fields | list[Fields]] = lambda s, x: {}
    fresh: Callable[[Scene], object] = lambda s: None
    runs: int = 3


def _action(*argv: str) -> Fields:
    return {"argv": [word.encode() for word in argv]}


def _recipe(s: Scene, _: object) -> Fields:
    steps = [{"action": _action(*argv)} for argv in s.argvs]
    return {"recipe": {"base": "tree", "reuse": "REUSE_FIRST", "steps": steps}}


def _first_step(s: Scene) -> Fields:
    return {"target": "tree", "action": _action(*s.argvs[0]), "reuse": "REUSE_FIRST"}


def _memory(s: Scene, _: object) -> list[Fields]:
    pieces = [{"data": s.image[at : at + _PIECE_BYTES]} for at in range(0, len(s.image), _PIECE_BYTES)]
    return [{"target": "tree"}, *pieces, {"last": True}]


def _connect_once(s: Scene, branch: str) -> None:
    with s.client.forward(branch, PORT) as address, socket.create_connection(address) as peer:
        peer.recv(1)


def _export(kind: str, job: str) -> Operation:
    return Operation(
        f"export, {kind}",
        job,
        f"export {{s.long}} --format {kind} -o out",
        lambda s, x: s.client.export(s.long, s.folder / "out", format=kind),
        "Export",
        lambda s, x: {"target": s.long, "format": f"EXPORT_FORMAT_{kind.upper()}"},
    )


def _command(command: str, job: str = FLAT, **more: Any) -> Operation:
    """Work that is timed through `trajctl` alone."""
    return Operation(" ".join(filter(str.isalpha, command.split()[:2])), job, command, **more)


_FIRST_STEP = "tree --reuse first -- sh -c 'echo 0 >d0/note; echo 0'"
_VERIFIER = "--name tests --version 1 --property passes"
_NAMED = {"verifier": "tests", "version": "1", "checked_property": "passes"}
_OUTCOME = {"outcome": {"status": "done", "authority": "AUTHORITY_RUNTIME", "producer": "caller"}}

# fmt: off
OPERATIONS = [
    Operation("import", "files", "import {x}", lambda s, x: s.client.import_path(x),
              "Import", lambda s, x: [{"host_path": bytes(x)}], Scene.new_files),
    Operation("build, cached", "files", "build {x}", lambda s, x: s.client.build(x), fresh=Scene.built_folder),
    Operation("name", "steps", "name recipe.json", lambda s, x: s.client.name(s.recipe), "Name", _recipe),
    Operation("realize, cached", "steps", "realize recipe.json", lambda s, x: s.client.realize(s.recipe),
              "Realize", _recipe),
    _command("run recipe.json", "steps"),
    Operation("lookup, a name", FLAT, "lookup {s.name}", lambda s, x: s.client.lookup(s.name),
              "Lookup", lambda s, x: {"name": s.name}),
    Operation("lookup, a step", FLAT, f"lookup {_FIRST_STEP}",
              lambda s, x: s.client.lookup_step("tree", s.argvs[0], reuse="first"),
              "Lookup", lambda s, x: {"step": _first_step(s)}),
    Operation("lookup, a batch", "names", "", lambda s, x: s.client.lookup_many([s.name] * len(s.argvs)),
              "BatchLookup", lambda s, x: {"names": [s.name] * len(s.argvs)}),
    Operation("branch", FLAT, "branch {s.long}", lambda s, x: s.client.branch(s.long),
              "Branch", lambda s, x: {"target": s.long}),
    Operation("exec, cached", FLAT, f"exec {_FIRST_STEP}",
              lambda s, x: s.client.exec("tree", s.argvs[0], reuse="first"),
              "Step", lambda s, x: {"exec": _first_step(s)}),
    Operation("exec, on a stream", FLAT, "", lambda s, x: s.client.exec("tree", s.argvs[0], reuse="first"),
              "Pipe", lambda s, x: [{"exec": _first_step(s)}]),
    Operation("exec, executed", FLAT, "exec {x} -- touch {x}", lambda s, x: s.client.exec(x, ["touch", x]),
              "Exec", lambda s, x: {"target": x, "action": _action("touch", x)}, Scene.branch),
    Operation("interrupt", FLAT, "interrupt {x}", lambda s, x: s.client.interrupt(x),
              "Interrupt", lambda s, x: {"branch": x}, Scene.running),
    Operation("start", FLAT, "shell {x} -- true", lambda s, x: s.client.start(x, ["true"]).wait(),
              "Start", lambda s, x: [{"start": {"branch": x, "action": _action("true")}}], Scene.branch),
    Operation("forward", FLAT, f"forward {{x}} {PORT}", _connect_once,
              "Forward", lambda s, x: [{"branch": x, "port": PORT}], Scene.listening),
    Operation("checkpoint, no processes", FLAT, "checkpoint {s.long}", lambda s, x: s.client.checkpoint(s.long),
              "Checkpoint", lambda s, x: {"target": s.long}),
    Operation("log", "steps", "log {s.long}", lambda s, x: s.client.log(s.long),
              "Log", lambda s, x: {"branch": s.long}),
    Operation("branches", "branches", "branches", lambda s, x: s.client.branches(), "ListBranches"),
    Operation("jobs", FLAT, "jobs", lambda s, x: s.client.jobs(), "ListJobs"),
    Operation("release", FLAT, "release {x}", lambda s, x: s.client.release(x),
              "Release", lambda s, x: {"branches": [x]}, Scene.branch),
    Operation("tag", FLAT, "tag {x} tree", lambda s, x: s.client.tag(x, "tree"),
              "Tag", lambda s, x: {"tag": x, "target": "tree"}, Scene.unique),
    Operation("tag, list", "tags", "tag", lambda s, x: s.client.tags(), "ListTags"),
    Operation("show", FLAT, "show {s.long}", lambda s, x: s.client.describe(s.long),
              "Describe", lambda s, x: {"target": s.long}),
    Operation("show, a step", FLAT, "show {s.long}@last", lambda s, x: s.client.log(s.long, last=1),
              "Log", lambda s, x: {"branch": s.long, "last": 1}),

    Operation("ls -R", "files", "ls -R tree", lambda s, x: s.client.ls("tree", recursive=True),
              "GetFiles", lambda s, x: {"target": "tree", "list_only": True}),
    Operation("cat", FLAT, "cat {s.long} d0/note", lambda s, x: s.client.read_file(s.long, "d0/note"),
              "GetFiles", lambda s, x: {"target": s.long, "path": b"d0/note"}),
    Operation("cp, all out", "files", "cp tree:. {x}", lambda s, x: s.client.get("tree", ".", s.folder / x),
              "GetFiles", lambda s, x: {"target": "tree"}, Scene.unique, runs=1),
    Operation("cp, one in", FLAT, "cp key.pem {x}:key", lambda s, x: s.client.put(x, s.folder / "key.pem", "key"),
              "PutFiles", lambda s, x: [{"target": x, "pieces": [{"file": {"path": b"key"}, "data": os.urandom(99)}],
                                         "last": True}], Scene.branch),
    Operation("diff, one change", FLAT, "diff tree {s.long}", lambda s, x: s.client.diff("tree", s.long),
              "Diff", lambda s, x: {"old_target": "tree", "new_target": s.long}),
    Operation("diff, all", "files", "diff empty tree", lambda s, x: s.client.diff("empty", "tree"),
              "Diff", lambda s, x: {"old_target": "empty", "new_target": "tree"}),
    Operation("diff -p, one change", FLAT, "diff -p tree {s.long}", lambda s, x: s.client.patch("tree", s.long),
              "Patch", lambda s, x: {"old_target": "tree", "new_target": s.long}),
    Operation("diff -p, all", "files", "diff -p empty tree", lambda s, x: s.client.patch("empty", "tree"),
              "Patch", lambda s, x: {"old_target": "empty", "new_target": "tree"}),
    _export("tar", "files"),
    *(_export(kind, "steps") for kind in ("bundle", "atif")),
    Operation("mount", FLAT, "mount tree", lambda s, x: s.client.mount("tree"),
              "Mount", lambda s, x: {"target": "tree"}),
    Operation("commit", FLAT, "commit {x}", lambda s, x: s.client.commit(x),
              "Commit", lambda s, x: {"host_path": bytes(x)}, Scene.written_mount),
    Operation("unmount", FLAT, "unmount {x}", lambda s, x: s.client.unmount(x),
              "Unmount", lambda s, x: {"host_path": bytes(x)}, Scene.mount),
    Operation("mounts", FLAT, "mounts", lambda s, x: s.client.mounts(), "ListMounts"),

    Operation("annotations show", FLAT, "annotations show", lambda s, x: s.client.toolbox(), "GetTools"),
    _command("annotations check"),
    _command("annotations schema"),
    Operation("verify, one step", FLAT, "verify {x}", lambda s, x: list(s.client.verify(x)),
              "Verify", lambda s, x: {"target": x}, Scene.checkable),
    Operation("quarantine", FLAT, "quarantine", lambda s, x: s.client.quarantine(), "Quarantine"),
    Operation("events", "events", "events", lambda s, x: list(s.client.events()), "Watch"),
    _command("measure atif.json", "steps"),

    Operation("record outcome", FLAT, "record outcome {x} done --authority runtime",
              lambda s, x: s.client.records.add(x, Outcome("done", "runtime")),
              "AddRecord", lambda s, x: {"target": x, "record": _OUTCOME}, Scene.branch),
    _command("record bind {s.long} model=small"),
    _command("record decision {x}@next --actor model", fresh=Scene.branch),
    _command(f"record result {{s.long}} pass {_VERIFIER}"),
    _command("record reward {s.long} 1 --policy tests --version 1 --source {s.outcome}"),
    # It reads the steps that made the state, to learn which secrets to mask.
    Operation("record verify", "steps", f"record verify {{s.long}} {_VERIFIER} -- true",
              lambda s, x: s.client.records.run_verifier(s.long, ["true"], **_NAMED),
              "RunVerifier", lambda s, x: {"target": s.long, "action": _action("true"), **_NAMED}),
    Operation("record list", "records", "record list {s.long}", lambda s, x: s.client.records.list(s.long),
              "ListRecords", lambda s, x: {"branch": s.long}),
    _command("bundle validate bundle.json", "steps"),
    _command("bundle show bundle.json", "steps"),
    _command("bundle redact bundle.json --content outputs -o out", "steps"),
    _command("bundle convert bundle.json --format atif -o out", "steps"),
    _command("bundle import atif.json -o out", "steps"),
    _command("bundle sign bundle.json --key key.pem", "steps"),
    _command("tree {s.long}", "steps"),
    Operation("tree, as a page", "steps", "tree {s.long} --html out"),

    Operation("stats", FLAT, "stats", lambda s, x: s.client.admin.stats(), "Stats"),
    Operation("stats, a task", "steps", "stats --task long", lambda s, x: s.client.admin.rollout_stats(task="long"),
              "RolloutStats", lambda s, x: {"task": "long"}),
    Operation("stats, a span", "branches", "stats --since 1d", lambda s, x: s.client.admin.rollout_stats(),
              "RolloutStats"),
    Operation("du", "the store", "du", lambda s, x: s.client.space.usage(survey=True),
              "Usage", lambda s, x: {"survey": True}),
    Operation("du, a state", "the state", "du tree", lambda s, x: s.client.space.holders("tree"),
              "Holders", lambda s, x: {"target": "tree"}),
    Operation("gc", "the store", "gc", lambda s, x: s.client.space.gc(), "Collect", runs=1),
    Operation("pin", FLAT, "pin {x}", lambda s, x: s.client.space.pin(x),
              "Pin", lambda s, x: {"target": x}, Scene.state),
    Operation("unpin", FLAT, "unpin {x}", lambda s, x: s.client.space.unpin(x),
              "Pin", lambda s, x: {"target": x, "unpin": True}, Scene.pinned),
    Operation("pin, list", "pins", "pin", lambda s, x: s.client.space.pins(), "ListPins"),
    Operation("rm", FLAT, "rm {x}", lambda s, x: s.client.space.remove(x),
              "Remove", lambda s, x: {"targets": [x]}, Scene.state, runs=1),
    Operation("fsck", "the store", "fsck", lambda s, x: s.client.space.fsck(), "Fsck", runs=1),
    Operation("compact", "free pages", "compact", lambda s, x: s.client.space.compact(), "Compact"),
    Operation("inspect", FLAT, "inspect state tree", lambda s, x: s.client.space.inspect("state", "tree"),
              "Inspect", lambda s, x: {"kind": "state", "key": "tree"}),
    _command("service install --system --root image-root"),
    _command("service uninstall --system --root image-root", runs=1),
    _command("service show unit"),
    _command("doctor", runs=1),
    _command("completion bash"),

    Operation("memory attach", "bytes", "memory attach tree image",
              lambda s, x: s.client.fleet.attach_memory("tree", s.folder / "image"), "AttachMemory", _memory),
    Operation("memory show", FLAT, "memory show {s.remembering}", lambda s, x: s.client.fleet.memory(s.remembering),
              "ReadMemory", lambda s, x: {"target": s.remembering, "describe_only": True}),
    Operation("memory restore", "bytes", "memory restore {s.remembering} --output out",
              lambda s, x: s.client.fleet.restore_memory(s.remembering, s.folder / "out"),
              "ReadMemory", lambda s, x: {"target": s.remembering}),
    Operation("key", FLAT, "key", lambda s, x: s.client.fleet.key(), "GetKey"),
    Operation("push, one change", FLAT, "push {x} --yes", lambda s, x: s.client.fleet.push(x),
              "Push", lambda s, x: {"target": x}, Scene.unpushed),
    Operation("push, all", "files", "push tree --repair --yes", lambda s, x: s.client.fleet.push("tree", repair=True),
              "Push", lambda s, x: {"target": "tree", "repair": True}, runs=1),
    Operation("pull, one change", FLAT, "pull {x}", lambda s, x: s.client.fleet.pull(x),
              "Pull", lambda s, x: {"target": x}, Scene.unpulled),
    Operation("trust remove", FLAT, "trust remove {x}", lambda s, x: s.client.fleet.distrust(x),
              "Trust", lambda s, x: {"remove": [x]}, Scene.trusted_key),
    Operation("trust add", FLAT, "trust add {x}", lambda s, x: s.client.fleet.trust(x),
              "Trust", lambda s, x: {"add": [x]}, Scene.other_key),
    Operation("trust list", FLAT, "trust list", lambda s, x: s.client.fleet.trusted(), "Trust"),

    Operation("shutdown", FLAT, "shutdown", lambda s, x: s.client.shutdown(), "Shutdown",
              fresh=Scene.restarted, runs=1),
    Operation("serve, until it answers", FLAT, "serve", fresh=Scene.stopped, runs=1),
]
# fmt: on
