import pytest
from msgspec.structs import replace

from tests.client.naming_support import BASE, EXAMPLE_TOOLS, call, named, toolbox_of
from trajcache.actions import Action, Limits
from trajcache.errors import InvalidInput
from trajcache.names import ProvenanceName, StateId
from trajcache.provenance import Naming
from trajcache.tools import Toolbox

SHIPPED = Toolbox.load(None)
CHANGES = {
    "tool": "other",
    "args": {"a": [1, 2.5, None, True], "é": {"z": "", "y": "x"}},
    "argv": (b"\xff", b""),
    "cwd": b"sub",
    "env": {b"B": b"2", b"A": b"1"},
    "stdin": b"input",
    "user": "1000",
    "network": True,
    "merge_stderr": True,
    "limits": Limits(timeout_seconds=1.5),
    "secrets": {"TOKEN": b"hash"},
}
PAIR = toolbox_of(a={"run": ["a"], "commutes_with": "other"}, other={"run": ["b"]})


def test_vectors():
    """A change here abandons every stored result, and must come with a new version of the domain."""
    found = [
        Action(argv=(b"true",)).digest().hex(),
        Action(**CHANGES).digest().hex(),
        SHIPPED.definitions["exec"].hex(),
        SHIPPED.definitions["sh"].hex(),
        named([], SHIPPED).name,
        named([Action(argv=(b"true",)), call("sh", command="make")], SHIPPED).name,
        named([Action(**CHANGES), call("sh", command="x" * 300)], toolbox_of(other={})).name,
        named([call("other"), call("a"), call("other")], PAIR).name,
    ]
    assert found == [
        "62af0f011bab58d5f41746ed5c0a1e9ee6399a696858c61014bd285a19ea4b87",
        "9245449b0e544f127987f2d6fea4f7d41d7ec497dec8de72ea0273d1616274f2",
        "58e49318af79238b5f0f3a113665952c9b6fc5be7378ffdf0d7f86bd7509fd49",
        "7da4ff719ba7f0871b4db44be928fb3a4e990c7d3442ad4548071f9cc4b69746",
        "p-a5d1bb914b472007ce3163ba4718a57950ad6ee67f3f86ce46d128182de12ef9",
        "p-d09dcc4a8a5201fd5bf7743a3d695cce464644b5bd2a7162fdfa77e2de1b77c3",
        "p-5d99fb52fb748d9649af576dea05c9698e92c13b47d5878ed724af2851826ad8",
        "p-0f41417f812d863feea5937118f2db6e852907c04f28cc896659ae3661c9d2bb",
    ]


@pytest.mark.parametrize("stdin", [b"", b"long" * 100])
def test_every_field_of_an_action_changes_its_digest_and_the_name(stdin):
    # The first release had only the others.
    changes = CHANGES | {"session": "main", "fixed_variables": True, "background": True, "terminal": (24, 80)}
    assert set(changes) == set(Action.__struct_fields__)
    plain = Action(argv=(b"true",), stdin=stdin)
    actions = [plain, *(replace(plain, **{field: value}) for field, value in changes.items())]
    actions += [replace(plain, limits=Limits(cpus=2)), *(replace(plain, env={b"V": v}) for v in (b"", None))]
    toolbox = toolbox_of(other={})
    assert len({action.digest() for action in actions}) == len(actions)
    assert len({named([action], toolbox).name for action in actions}) == len(actions)


def test_equal_actions_have_one_name_however_they_were_made():
    one = Action(args={"a": 1, "b": 2}, argv=(b"x",))
    other = Action("".join(["ex", "ec"]), {"b": 2, "a": 1}, (b"x",), limits=Limits())
    assert named([one], SHIPPED) == named([other], SHIPPED)
    assert named([replace(one, env={b"A": b"", b"B": b""})], SHIPPED) == named(
        [replace(other, env={b"B": b"", b"A": b""})], SHIPPED
    )


def test_base_times_and_fingerprint_change_the_name():
    restamped = StateId(BASE[:-1] + "0")
    starts = [(BASE, b"f"), (restamped, b"f"), (BASE, b"g")]
    names = {Naming(base, fingerprint, [], SHIPPED).prefix(0).name for base, fingerprint in starts}
    assert len(names) == 3
    assert all(isinstance(name, ProvenanceName) for name in names)


def test_a_definition_changes_the_name_but_its_wording_does_not():
    def name(**tool):
        return named([call("t", x="1")], toolbox_of(t={"run": ["t"], "args": {"x": "string"}} | tool)).name

    assert name() == name(
        description="new", reuse="first", volatile=["x"], args={"x": {"description": "new"}}
    )
    changed = [name(), name(run=["u"]), name(env={"A": "1"}), name(deterministic=True)]
    assert len(set(changed)) == 4


def test_undeclared_earns_nothing_and_neither_does_distrusted():
    actions = [call("other"), call("a")]
    assert named(actions, PAIR).name == named(actions[::-1], PAIR).name
    for tool in ("a", "other"):
        wary = PAIR.distrusting(frozenset({tool}))
        assert wary.definitions == PAIR.definitions
        assert named(actions, wary).name != named(actions[::-1], wary).name
        assert named(actions, wary).relied_on == frozenset()
    assert named([call("sh", command="ls")] * 2, SHIPPED).kept == (0, 1)


def test_shipped_writes_keep_their_order_because_make_can_see_it():
    writes = [call("write_file", path=path, content="") for path in ("a.c", "a.o")]
    assert named(writes, SHIPPED).name != named(writes[::-1], SHIPPED).name
    opted_in = toolbox_of(write_file={"commutes_with": {"write_file": {"different": "path"}}})
    assert named(writes, opted_in).name == named(writes[::-1], opted_in).name


def test_explain_shows_each_rule():
    actions = [call("install", package=name) for name in "bab"]
    actions += [call("make_folder", path="x"), call("read_file", path="a"), call("remove_folder", path="x")]
    assert sorted(Naming(BASE, b"", actions, Toolbox.load(EXAMPLE_TOOLS)).explain()) == [
        "cancel inverses: step 4 (make_folder) and step 6 (remove_folder) cancel out",
        "canonical form: 2 of 6 steps: 2, 1",
        "collapse repeats: step 3 (install) repeats step 1 (install)",
        "drop reads: step 5 (read_file) changes nothing",
        "order commuting calls: steps 2, 1 (install) are named in this order",
    ]
    assert "no rule applies" in Naming(BASE, b"", [call("sh", command="ls")], SHIPPED).explain()[0]


def test_a_bad_call_is_not_dropped_unseen():
    with pytest.raises(InvalidInput, match="unknown tool 'raed_file'; did you mean 'read_file'"):
        named([call("raed_file")], SHIPPED)
    with pytest.raises(InvalidInput, match=r"args\.path"):
        named([call("read_file")], SHIPPED)
