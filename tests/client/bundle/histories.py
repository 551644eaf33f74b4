"""Histories written by hand, for the library that turns any history into a Bundle."""

import hashlib
import json
from collections import defaultdict
from itertools import count

from msgspec.structs import replace

from trajcache import bundle as bundles
from trajcache.actions import Action
from trajcache.bundle.source import Edit
from trajcache.history import BranchRecord, Execution, Output, Step
from trajcache.names import BranchId, StateId
from trajcache.records import Binding, Decision, Outcome, Record, Reward, VerifierResult, VerifierRun

START_NS = 1_800_000_000 * 10**9
TRAIN = bundles.Rights.default_and(["training"])
HOSTILE = (
    "</script><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\">"
    "<!-- {script} \x1b[2J\x9b\u202e"
)


def hex_of(seed, digits):
    return hashlib.sha512(str(seed).encode()).hexdigest()[:digits]


def sh(command, **more):
    return Action("sh", {"command": command}, **more)


class Past:
    """A History. A state is the set of its files, so two routes to the same files meet."""

    domain = "store:test"

    def __init__(self):
        self._clock = count(1)
        self.known, self.receipts, self.files, self.filed = {}, {}, {}, {}
        self.taken, self.seeded, self.env = defaultdict(list), defaultdict(list), {}
        self.base = self.state({})

    def state(self, files):
        name = StateId(f"{hex_of(sorted(files.items()), 64)}.{'0' * 32}")
        self.files[name] = files
        return name

    def fork(self, parent=None, n=1, at=None, state=None, **fields):
        sequence, length = next(self._clock), 0
        state = state or self.base
        if parent:
            length = self.known[parent].length if at is None else at
            own = [step for step in self.taken[parent] if step.index <= length]
            state = own[-1].state if own else self.known[parent].base
        made = [BranchId(f"b-{hex_of(sequence, 20)}{number:04x}") for number in range(n)]
        for name in made:
            time = START_NS + sequence * 10**9
            self.known[name] = BranchRecord(
                name, state, parent, length, sequence, time, state, length, **fields
            )
        return made if n > 1 else made[0]

    def step(self, branch, action, out=b"", writes=None, *, hit=None, kind="exec", err=b"", code=0, **facts):
        """`hit` is the step whose receipt is reused."""
        record, sequence = self.known[branch], next(self._clock)
        action = sh(action) if isinstance(action, str) else action
        time, name = START_NS + sequence * 10**9, hit.execution_id if hit else hex_of(sequence, 32)
        files = {path: data for path, data in (self.files[record.head] | (writes or {})).items() if data}
        state = hit.state if hit else self.state(files)
        if not hit and kind == "exec":
            streams = Output(len(out), out), Output(len(err), err)
            run = (time - 5 * 10**8, 5 * 10**8, "exited", False, b"mark", "overlay", b"\1" * 32)
            self.receipts[name] = replace(Execution(name, record.head, state, code, *streams, *run), **facts)
        status, reason = ("hit", "two executions agree") if hit else ("executed", "not run here before")
        name = name if kind == "exec" else ""
        step = Step(branch, record.length + 1, sequence, time, kind, action, status, reason, name, state)
        self.taken[branch].append(step)
        self.known[branch] = replace(record, head=state, length=step.index)
        return step

    def add(self, branch, body, step=None, supersedes=""):
        sequence = next(self._clock)
        step = self.known[branch].length if step is None else step
        name = f"r-{hex_of(sequence, 24)}"
        self.filed[name] = Record(name, branch, step, sequence, START_NS + sequence * 10**9, body, supersedes)
        return name

    def verify(self, branch, status="pass", out=b"4 passed\n", action=None, **more):
        name, code = hex_of(next(self._clock), 32), int(status != "pass")
        run = VerifierRun(
            action or sh("pytest"), name, code, "exited", START_NS, 10**9, False, "overlay", b"\1", out, b""
        )
        state = str(self.known[branch].head)
        return self.add(
            branch, VerifierResult("tests", "1", "tests pass", status, state=state, run=run), **more
        )

    def release(self, branch):
        self.known[branch] = replace(self.known[branch], released_ns=START_NS)

    def of(self, branch, rights=None, until=None):
        return bundles.build(self, bundles.select_branch(self, branch, until), rights)

    def family(self, branch, rights=None, **options):
        return bundles.build(self, bundles.select_family(self, branch), rights, **options)

    def branches(self):
        return self.known.values()

    def branch(self, branch):
        return self.known.get(branch)

    def steps(self, branch):
        return self.taken[branch.id]

    def receipt(self, execution_id):
        return self.receipts.get(execution_id)

    def output(self, output):
        return None if output.blob else output.inline

    def changes(self, before, after):
        old, new = self.files.get(before), self.files.get(after)
        if old is None or new is None:
            return None
        differing = sorted(path for path in old | new if old.get(path) != new.get(path))
        return [("added" if p not in old else "modified" if p in new else "removed", p) for p in differing]

    def edits(self, before, after):
        old, new = self.files[before], self.files[after]
        paths = [path for _, path in self.changes(before, after)]
        return [Edit(path, old.get(path, "").encode(), new.get(path, "").encode()) for path in paths]

    def records(self, branch):
        return [record for record in self.filed.values() if record.branch == branch]

    def record(self, record_id):
        return self.filed.get(record_id)

    def makers(self, state):
        return [Action(env=self.env)]

    def hash_secret(self, value):
        return hashlib.sha256(value).digest()

    def entropy(self, branch):
        return self.seeded[branch.id]


class Judged(Past):
    """A set-up step and two forks, with everything recorded. The second fork's first step is a hit."""

    def __init__(self):
        super().__init__()
        self.trunk = self.fork()
        bound = {
            "task": "fix",
            "model": "m1",
            "harness": {"name": "h", "version": "2"},
            "decoding": {"t": 0.7},
        }
        self.add(self.trunk, Binding(bound))
        self.decide(self.trunk, self.step(self.trunk, "make deps", b"ok\n", {b"/deps": "1"}))
        self.good, self.bad = self.fork(self.trunk, 2)
        self.first = self.step(self.good, "make test", b"1 failed\n", code=1)
        self.decide(self.good, self.first)
        self.decide(self.bad, self.step(self.bad, "make test", hit=self.first))
        self.decide(self.good, self.step(self.good, "fix", writes={b"/a.py": "fixed"}))
        self.results, self.rewards = {}, {}
        for branch, status, value in (self.good, "pass", 1.0), (self.bad, "fail", 0.0):
            self.add(
                branch, Outcome("succeeded", "agent", "agent-1", reason="submitted", budget={"steps": 9})
            )
            self.results[branch] = self.verify(branch, status)
            reward = Reward("tests", "1", value, (self.results[branch],), timing="retrospective")
            self.rewards[branch] = self.add(branch, reward)

    def decide(self, branch, step):
        seen = Decision("agent-1", f"view {step.index}", runtime_view="hidden answer", message="I will try.")
        return self.add(branch, seen)

    def whole(self, rights=TRAIN):
        return self.family(self.trunk, rights)


def as_json(document):
    return json.loads(bundles.dumps(document))


def sealed(document):
    """Bytes with a true digest, worked out by the standard library and not by the code under test."""
    unsealed = {"status": "not_provided", "algorithm": "sha256"}
    unsealed["canonicalization"] = "morphz-at-json-struct-order-v1"
    text = json.dumps(document | {"integrity": unsealed}, ensure_ascii=False, separators=(",", ":"))
    integrity = unsealed | {"status": "digest_provided"}
    integrity["digest"] = f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
    return json.dumps(document | {"integrity": integrity}).encode()


def nodes_of(bundle, kind=None):
    return {node.node_id: node for node in bundle.nodes if kind in (None, node.kind)}


def links_of(bundle, relation=None):
    return {(edge.cause, edge.effect) for edge in bundle.edges if relation in (None, edge.relation)}


def reachable(bundle, start):
    links, reached = links_of(bundle), [start]
    for node in reached:
        reached += [effect for cause, effect in links if cause == node and effect not in reached]
    return set(reached)


def compact():
    """A Bundle in the loose form that the specification's text allows."""
    rights = dict.fromkeys(TRAIN.__struct_fields__, False) | {"retention": True, "training": True}
    decision = {"node_id": "n1", "kind": "decision", "state_before": "s1", "action": {"run": "ls"}}
    reward = {
        "reward_id": "w",
        "policy": "p:1",
        "sources": ["v"],
        "scope": "goal",
        "attribution_target": "n1",
    }
    reward |= {"signal_type": "scalar", "value": 1, "producer": "me", "timing": "online"}
    check = {"verifier_result_id": "v", "verifier": "t:1", "checked_property": "ok", "evidence_refs": ["log"]}
    return {
        "spec_version": "0.1",
        "profiles": ["AT-Core", "AT-Evaluation", "AT-Training"],
        "trajectory_id": "at:other:1",
        "source": {"implementation": "Other", "exporter_version": "3", "cursor": 7},
        "scope": {"selection": "one goal", "goals": ["goal"]},
        "completeness": {"status": "partial"},
        "bindings": {"model": "m"},
        "states": [{"state_id": "s1", "availability": "referenced"}],
        "nodes": [decision],
        "edges": [],
        "outcomes": [],
        "verifier_results": [check | {"status": "pass"}],
        "reward_records": [reward | {"created_at": "2027-01-01T01:00:00+01:00"}],
        "transform": {"exporter": "other@3", "operations": []},
        "disclosure": {"user_content": "included"},
        "rights": rights,
        "integrity": {"status": "not_provided"},
    }


def transcript():
    """ATIF with two calls in one step, a delegate, and a step that was copied from an earlier run."""
    calls = [
        {"tool_call_id": c, "function_name": "bash", "arguments": {"command": f"echo {c}"}} for c in "ab"
    ]
    results = [{"source_call_id": c, "content": f"{c}\n"} for c in "ba"]
    results[0]["subagent_trajectory_ref"] = [{"trajectory_path": "sub.json"}]
    steps = [
        {"source": "user", "message": "Say a and b, café.", "timestamp": "2027-01-01T10:00:00+02:00"},
        {"source": "agent", "message": "Earlier.", "is_copied_context": True},
        {"source": "agent", "message": "Both.", "tool_calls": calls, "observation": {"results": results}},
        {
            "source": "agent",
            "message": "Done.",
            "reasoning_content": "Easy.",
            "metrics": {"logprobs": [-1.5, float("-inf")]},
        },
    ]
    return {
        "schema_version": "ATIF-v1.7",
        "agent": {"name": "helper", "version": "1", "model_name": "m2"},
        "steps": [{"step_id": number} | step for number, step in enumerate(steps, 1)],
    }
