"""The canonical form, against brute force and against interpreters that really run the calls."""

import cProfile
import io
import posixpath
import pstats
import tarfile
from collections import defaultdict
from itertools import combinations, permutations, product
from pathlib import PurePosixPath
from random import Random

import pytest
from msgspec.structs import replace

from tests.client.naming_support import BASE, EXAMPLE_TOOLS, call, named, run, toolbox_of
from trajcache.actions import Action
from trajcache.provenance import Naming
from trajcache.tools import Toolbox

FILES = toolbox_of(
    put={
        "args": {"path": "path", "text": {"default": ""}},
        "idempotent": True,
        "commutes_with": {"put": {"different": "path"}},
    },
    move={
        "args": {"source": "path", "target": "path"},
        "commutes_with": {
            "move": {"different": ["source", "target"]},
            "put": {"different": ["source", "target"], "from": "path"},
        },
        "inverse_of": {"move": {"same": {"source": "target", "target": "source"}}},
    },
    look={"mutates": False},
    push={},
    pop={"inverse_of": "push"},
    add={"commutes_with": "add", "idempotent": True},
    tag={"args": {"names": "list"}, "commutes_with": {"tag": {"different": "names"}}},
)


def words(alphabet, longest):
    return ("".join(word) for length in range(longest + 1) for word in product(alphabet, repeat=length))


def swaps(word, commuting):
    for at in range(len(word) - 1):
        if word[at : at + 2] in commuting or word[at + 1] + word[at] in commuting:
            yield word[:at] + word[at + 1] + word[at] + word[at + 2 :]


def test_names_are_exactly_the_classes_of_a_non_transitive_relation():
    commuting = {"ab", "bc", "cd"}
    toolbox = toolbox_of(a={"commutes_with": "b"}, b={"commutes_with": "c"}, c={"commutes_with": "d"}, d={})
    by_name = defaultdict(set)
    for word in words("abcd", 6):
        by_name[named([*map(call, word)], toolbox).name].add(word)
    for members in by_name.values():
        reached, frontier = set(), {min(members)}
        while frontier:
            reached |= frontier
            frontier = {other for word in frontier for other in swaps(word, commuting)} - reached
        assert reached == members


def interpret(word, start):
    """i and u count up and down, s sets a flag, c clears it, m mixes the count into a log, r reads."""
    count, flag, log = start
    for letter in word:
        count += (letter == "i") - (letter == "u")
        flag = letter == "s" or (flag and letter != "c")
        log += (count,) * (letter == "m")
    return count, flag, log


def test_equal_names_mean_equal_states_and_reorderings_share_a_name():
    commuting = {"is", "us", "ic", "uc", "ms", "iu"}
    toolbox = toolbox_of(
        i={"commutes_with": ["s", "c", "u"]},
        u={"commutes_with": ["s", "c"], "inverse_of": "i"},
        s={"commutes_with": "m", "idempotent": True},
        c={"idempotent": True, "inverse_of": "s"},
        m={},
        r={"mutates": False},
    )
    actions = {letter: call(letter) for letter in "iuscmr"}
    everything = {*words("iuscm", 6), *words("iuscmr", 4)}
    results = {word: named([actions[letter] for letter in word], toolbox) for word in everything}
    for word, result in results.items():
        canonical = "".join(word[step] for step in result.kept)
        for start in ((0, False, ()), (3, True, ())):
            assert interpret(word, start) == interpret(canonical, start), word
        assert results[canonical].name == result.name
        assert results[canonical].kept == tuple(range(len(canonical))), "not a fixed point"
        assert all(results[other].name == result.name for other in swaps(word, commuting)), word
    assert len({result.name for result in results.values()}) == len(
        {"".join(word[step] for step in result.kept) for word, result in results.items()}
    )
    assert results["isumss"].name == results["ms"].name


def test_a_pair_that_is_idempotent_and_invertible_is_collapsed_but_not_cancelled():
    """Where the package was there already, install then uninstall removes it."""
    toolbox = toolbox_of(install={"idempotent": True}, uninstall={"inverse_of": "install"})
    assert named([call("install"), call("install"), call("uninstall")], toolbox).kept == (0, 2)
    assert "not cancelled" in str(toolbox.claims.contradictions[0])


def random_file_call(random):
    paths = ["a", "./a", "b", "a/b", "a//b/", "c", "/w/a", "/w/c", "b/../a"]
    action = random.choice(
        [
            call("put", path=random.choice(paths)),
            call("move", source=random.choice("abc"), target=random.choice("abc")),
            call(random.choice(["look", "push", "pop"])),
            call("add", name=random.choice("xy")),
        ]
    )
    return replace(action, cwd=random.choice([b"x", b"y"])) if random.random() < 0.1 else action


def test_a_prefix_has_the_name_that_it_has_alone():
    random = Random(1)
    for _ in range(200):
        actions = [random_file_call(random) for _ in range(12)]
        naming = Naming(BASE, b"fingerprint", actions, FILES)
        for length in random.sample(range(13), 13):
            assert naming.prefix(length) == named(actions[:length], FILES)


def test_swapping_a_commuting_pair_anywhere_keeps_the_name():
    random, swapped = Random(2), 0
    for _ in range(500):
        actions = [random_file_call(random) for _ in range(10)]
        name = named(actions, FILES).name
        for at in range(9):
            pair = actions[at : at + 2]
            if named(pair, FILES).name == named(pair[::-1], FILES).name and len(named(pair, FILES).kept) == 2:
                swapped += 1
                assert named([*actions[:at], *pair[::-1], *actions[at + 2 :]], FILES).name == name
    assert swapped > 200


def test_distrusting_every_tool_not_relied_on_changes_nothing():
    random = Random(3)
    for _ in range(300):
        actions = [random_file_call(random) for _ in range(6)]
        result = named(actions, FILES)
        assert (
            named(actions, FILES.distrusting(frozenset(FILES.tools) - result.relied_on)).name == result.name
        )
        assert bool(result.relied_on) == (result.kept != tuple(range(6)))


def test_calls_pass_each_other_only_when_the_claims_allow_it():
    def files(action):
        paths = [action.args[name] for name in ("path", "source", "target") if name in action.args]
        return [PurePosixPath(posixpath.normpath(posixpath.join("/w", path))) for path in paths]

    random, passes = Random(9), 0
    for _ in range(500):
        actions = [random_file_call(random) for _ in range(10)]
        for later, earlier in combinations(named(actions, FILES).kept, 2):
            if later > earlier:
                passes += 1
                one, other = actions[earlier], actions[later]
                assert one.cwd == other.cwd
                assert {one.tool, other.tool} == {"add"} or {one.tool, other.tool} <= {"put", "move"}
                assert not any(
                    a.is_relative_to(b) or b.is_relative_to(a) for a in files(one) for b in files(other)
                )
    assert passes > 100


def commute(first, second):
    return named([first, second], FILES).name == named([second, first], FILES).name


@pytest.mark.parametrize(
    ("first", "second", "apart"),
    [
        ("a", "b", True),
        ("a/x", "a/y", True),
        ("a", "ab", True),
        ("/a", "/b", True),
        ("a", "a", False),
        ("a", "./a", False),
        ("a/b", "a//b/", False),
        ("a", "a/b/c", False),
        (".", "a", False),
        ("/", "/a", False),
        ("a", "/workspace/a", False),
        ("a", "b/../a", False),
        ("a", "~/a", False),
        ("d/" * 40 + "a", "d/" * 40 + "./a", False),
    ],
)
def test_writes_commute_only_on_paths_that_are_surely_apart(first, second, apart):
    assert commute(call("put", path=first, text="1"), call("put", path=second, text="2")) == apart


def test_conditions_cover_several_arguments_and_lists():
    assert commute(call("move", source="a", target="b"), call("put", path="c"))
    assert not commute(call("move", source="a", target="b"), call("put", path="b/x"))
    assert not commute(call("move", source="a", target="b"), call("move", source="b", target="c"))
    assert commute(call("tag", names=["a", "b"]), call("tag", names=["c"]))
    assert not commute(call("tag", names=["a", "b"]), call("tag", names=["c", "b"]))
    assert not commute(call("tag", names=[]), call("tag", names=["c"]))


@pytest.mark.parametrize(("first", "second"), [(1, "1"), (1, 1.0), (1.0, "1.0"), (True, "true"), (0, -0.0)])
def test_values_that_a_program_may_take_for_one_do_not_differ(first, second):
    toolbox = toolbox_of(set={"args": {"key": "json"}, "commutes_with": {"set": {"different": "key"}}})
    pair = [call("set", key=first), call("set", key=second)]
    assert named(pair, toolbox).name != named(pair[::-1], toolbox).name


@pytest.mark.parametrize(
    "setting",
    [{"cwd": b"sub"}, {"env": {b"A": b"1"}}, {"user": "1000"}, {"network": True}, {"secrets": {"K": b"1"}}],
)
def test_calls_are_related_only_in_one_setting(setting):
    x, y = call("add", name="x"), call("add", name="y")
    assert not commute(x, replace(y, **setting))
    assert commute(replace(x, **setting), replace(y, **setting))
    assert named([x, replace(x, **setting)], FILES).kept == (0, 1)
    assert named([call("push"), replace(call("pop"), **setting)], FILES).kept == (0, 1)


def test_inverses_match_on_arguments_and_in_one_direction():
    there, back = call("move", source="a", target="b"), call("move", source="b", target="a")
    assert named([there, call("put", path="c"), back], FILES).kept == (1,)
    assert len(named([there, call("put", path="b"), back], FILES).kept) == 3
    assert named([there, there], FILES).kept == (0, 1)
    assert named([call("pop"), call("push")], FILES).kept == (0, 1)
    assert named([call("push", n=1), call("pop", n=2)], FILES).kept == (0, 1)
    assert named([call("push", n=1), call("pop", n=True)], FILES).kept == (0, 1)


def test_rules_feed_each_other():
    add = call("add", name="x")
    actions = [add, call("push"), call("look"), call("push"), call("pop"), call("pop"), add]
    assert named(actions, FILES).kept == (0,)


def test_a_read_with_its_own_variables_is_kept():
    assert named([Action(tool="look", env={b"PATH": b"."})], FILES).kept == (0,)


def test_a_denial_beats_a_claim():
    toolbox = toolbox_of(a={"commutes_with": "b"}, b={"commutes_with": {"a": False}})
    assert named([call("a"), call("b")], toolbox).name != named([call("b"), call("a")], toolbox).name


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_example_tools_really_do_what_they_claim(tmp_path):
    toolbox, random = Toolbox.load(EXAMPLE_TOOLS), Random(4)
    groups = [
        [call("install", package=name) for name in "abc"],
        [call("add_requirement", requirement=name) for name in ("z", "a>=1", "-e .")],
        [call("put_file", path=path, content=path) for path in ("d/a", "./d/a", "d/b")],
        [call("make_folder", path="new"), call("list_files"), call("remove_folder", path="new")],
    ]
    sequences = [list(order) for group in groups[:3] for order in permutations(group)]
    sequences += [random.choices(group, k=4) for group in groups[:3] for _ in range(3)] + [groups[3], []]
    states = defaultdict(list)
    for number, actions in enumerate(sequences):
        folder = tmp_path / str(number)
        (folder / "vendor").mkdir(parents=True)
        for name in "abc":
            with tarfile.open(folder / "vendor" / f"{name}.tar", "w") as archive:
                archive.addfile(tarfile.TarInfo(f"{name}.py"), io.BytesIO())
        assert [run(action, toolbox, folder).returncode for action in actions] == [0] * len(actions)
        states[named(actions, toolbox).name].append(tree(folder))
    assert all(each == same[0] for same in states.values() for each in same)
    assert len(states[named(groups[0], toolbox).name]) >= 6
    assert len(states[named([], toolbox).name]) == 2


SHAPES = {
    "all commute": lambda n: [call("add", name=str(i)) for i in range(n)],
    "most commute": lambda n: [call("put", path=f"a/{i % (n // 3)}", text=str(i)) for i in range(n)],
    "repeats": lambda n: [call("add", name=str(i % (n // 2))) for i in range(n)],
    "nested pairs": lambda n: (
        [call("push", n=i) for i in range(n // 2)] + [call("pop", n=i) for i in reversed(range(n // 2))]
    ),
    "many settings": lambda n: [Action(tool="add", cwd=b"%d" % i) for i in range(n)],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_work_grows_with_the_length(shape):
    def operations(length):
        actions = SHAPES[shape](length)
        with cProfile.Profile() as profile:
            named(actions, FILES)
        return pstats.Stats(profile).total_calls

    assert operations(10_000) < 14 * operations(1_000)
