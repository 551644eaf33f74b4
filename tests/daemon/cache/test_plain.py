"""Plain commands on a real daemon. TRAJCACHE_TEST_COMMANDS=5000 and TRAJCACHE_TEST_SEED give other and longer runs."""

import os
import shlex
from collections import Counter
from random import Random

import pytest

from tests.daemon.cache.plain_support import make_image, make_project, replace_programs
from tests.daemon.support import statuses, thrice, workspace
from tests.support import require_programs

RAN, HIT = "executed", "hit"
COMMANDS = int(os.environ.get("TRAJCACHE_TEST_COMMANDS", "120"))

SAFE_FILES = [
    "a.txt",
    "b.txt",
    "src/main.py",
    "src/up",
    "inside/c.txt",
    "*.txt",
    "src/*/c.*",
    "nothing",
    "/dev/null",
]
TRAP_FILES = [
    *(
        "uuid",
        "traps/hop",
        "traps/*",
        "kernel/uuid",
        "u[u]id",
        "k*/uu?d",
        "inside/../../uuid",
        "/proc/self/stat",
    ),
    *(
        "/pro*/self/stat",
        "../proc/self/status",
        "/dev/fd/../stat",
        '"/proc"/se\\lf/stat',
        ".*/proc/self/stat",
    ),
]
SAFE_FOLDERS = [".", "src", "inside", "src/deep/..", "s*"]
TRAP_FOLDERS = ["traps", "kernel", "kernel/", "/proc/self/", "/proc/sys/kernel/random", "dashes"]
SAFE_READS = [
    *(
        "cat -n {f}",
        "cat <{f}",
        "head -3 {f}",
        "tail -n 2 {f} {f}",
        "nl -ba {f}",
        "wc -l {f}",
        "tac {f}",
        "md5sum {f}",
    ),
    *(
        "grep -n x {f}",
        "grep -rc . {d}",
        "grep -R . {d}",
        "sed -n '1,4p' {f}",
        "sed s/x/y/g {f}",
        "sort -r {f}",
    ),
    *("sort *", "cut -c1-40 {f}", "awk '{{print $1}}' {f}", "diff {f} {f}", "diff -rN {d} src", "od -c {f}"),
    *(
        "find {d} -type f",
        "find -L {d} -maxdepth 1 -printf '%p %s %T@\\n'",
        "ls {d}",
        "ls -la --full-time {d}",
    ),
    *(
        "echo {f}",
        "realpath {f}",
        "pwd",
        "test -e {f}",
        "printf '%s\\n' {f}",
        "cd {d}",
        "cd {d} && cat *",
        "cd ..",
    ),
]
TRAP_READS = [
    *("sed e b.txt", "sed -n '1e date +%N' a.txt", "sed '1s/.*/date +%N/e' a.txt", "sed '1r uuid' a.txt"),
    *("sort -R a.txt", "sort a.txt --random-s", "find . -mmin -60", "find . -newermt '1 hour ago'", "nproc"),
    *(
        "find a.txt -exec date +%N \\;",
        "echo $$ $RANDOM `date +%N`",
        "ls -l --time-style=full-iso /",
        "date +%H",
    ),
    *(
        "awk 'BEGIN{{srand(); print rand()}}'",
        "printf '%(%H)T' -1",
        "diff -u - a.txt <b.txt",
        "head -c 9 /dev/urandom",
    ),
    *(
        "od -N9 </dev/urandom",
        "cat uuid >copy",
        "sed -n 'w copy' uuid",
        "uniq uuid copy",
        "sort -o copy uuid",
    ),
]
FILTERS = ["head -2", "sort", "uniq -c", "wc -c", "tr a-z A-Z", "grep -v x1", "cat - {f}"]
TRAP_VARIABLES = [
    {"PATH": "own:/usr/bin:/bin"},
    {"BASH_FUNC_cat%%": "() { date +%N; }"},
    {"BASH_ENV": "./b.txt"},
    {"CDPATH": "/proc/self/task"},
]


def generate(random):
    """Mostly what should be plain, so that a single trap is often all that stands in the way."""

    def pick(safe, traps):
        return random.choice(traps if random.random() < 0.17 else safe)

    def filled(template):
        return template.format(f=pick(SAFE_FILES, TRAP_FILES), d=pick(SAFE_FOLDERS, TRAP_FOLDERS))

    text = ""
    for joint in ["", *random.choices([" && ", " || ", "; ", "\n"], k=random.choice([0, 0, 1, 2]))]:
        text += (
            joint + filled(pick(SAFE_READS, TRAP_READS)) + random.choice(["", "", " 2>&1", " 2>/dev/null"])
        )
        if random.random() < 0.25:
            text += " | " + filled(random.choice(FILTERS))
    if random.random() < 0.1:
        text = f"sh -c {shlex.quote(text)}"
    return [random.choice(["sh", "bash"]), "-c", text], pick([{}], [{}, {}, *TRAP_VARIABLES])


@pytest.fixture(scope="module")
def client(shared_daemons):
    # Its listings come in one order, whatever has been mounted before.
    return shared_daemons("fuse").client()


@pytest.fixture(scope="module")
def states(client, tmp_path_factory):
    require_programs("cc", "dash", "taskset")
    project, root = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("image")
    make_project(project)
    make_image(root)
    image = client.import_path(root, rootfs=True)
    replace_programs(root)
    return {
        "workspace": (client.import_path(project), "/workspace"),
        "image": (image, "/testbed"),
        "replaced": (client.import_path(root, rootfs=True), "/testbed"),
    }


def test_no_generated_command_that_is_reused_after_one_run_differs_on_another(client, states):
    random, tally = Random(os.environ.get("TRAJCACHE_TEST_SEED", "1")), Counter()
    processor = str(min(os.sched_getaffinity(0)))
    for _ in range(COMMANDS):
        (state, cwd), (argv, env) = random.choice(list(states.values())), generate(random)
        options = {"cwd": cwd, "env": env, "merge_stderr": random.random() < 0.3}
        first = client.exec(state, argv, timeout=20, **options)
        is_plain = bool(client.lookup_step(state, argv, timeout=20, **options))
        # Every step on a state has a seed of its own. This one also has one processor, and is two hours later.
        options["env"] = env | {"LD_PRELOAD": f"{cwd}/own/later.so"}
        other = client.exec(state, ["taskset", "-c", processor, *argv], timeout=20, reuse="never", **options)
        seen = [(each.content, each.exit_code, each.stdout, each.stderr) for each in (first, other)]
        assert seen[0] == seen[1] or not is_plain, (cwd, argv, options)
        tally["plain" if is_plain else "differed" if seen[0] != seen[1] else "other"] += 1
    print(dict(tally))
    assert min(tally["plain"], tally["differed"] * 2) > COMMANDS // 5


@pytest.mark.parametrize(
    ("kind", "command", "env", "words"),
    [
        ("workspace", "cat traps/hop", {}, "'/proc/sys/kernel/random/uuid', which is no part of the state"),
        ("workspace", "grep -R x traps", {}, "/proc"),
        ("workspace", "cat /usr/share/dict/words", {}, "no part of the state"),
        ("workspace", "cd dashes; sort *", {}, "taken for an option"),
        ("workspace", "grep *.txt src/up", {}, "the unquoted `*.txt`"),
        ("workspace", "cd inside; cd ..; ls", {}, "by way of a symlink"),
        ("workspace", "wc a.txt", {"PATH": "own:/usr/bin"}, "`wc` is '/workspace/own/wc'"),
        ("image", "cd nowhere; cd /; find . -name x -quit", {}, "/proc"),
        ("image", "cd a.txt/.. || cat uuid", {}, "`cd` to `..`"),
        ("image", "wc a.txt", {"PATH": "/bin/wc/..:own"}, "`wc` is '/testbed/own/wc'"),
        ("image", "realpath own/far0", {}, "too many symlinks"),
        ("image", "ls -l /etc", {}, "/etc/hostname"),
        ("image", "cat a.txt", {"LD_PRELOAD": "own/later.so"}, "`LD_PRELOAD`"),
        ("image", "cat a.txt", {"LD_LIBRARY_PATH": "own"}, "`LD_LIBRARY_PATH`"),
        ("image", "tail -c uuid", {"_POSIX2_VERSION": "199209"}, "`_POSIX2_VERSION`"),
        ("image", "grep é a.txt", {"LC_CTYPE": "zh_TW"}, "`LC_CTYPE` is not a UTF-8 locale"),
        ("image", "cat a.txt own/*.so | nl | grep -I x", {}, "later.so', which is binary"),
        ("replaced", "tac a.txt", {}, "not the system's own `tac`"),
        ("replaced", "nl a.txt", {}, "`nl` is '/usr/bin/shuf'"),
        ("replaced", "cut -c1 a.txt", {}, "'/usr/local/bin/cut'"),
    ],
)
def test_a_miss_names_what_in_the_state_was_not_plain(client, states, kind, command, env, words):
    state, cwd = states[kind]
    reason = client.lookup_step(state, tool="sh", args={"command": command}, cwd=cwd, env=env).reason
    assert words in reason and "`confirmed`" in reason


@pytest.mark.parametrize(
    "command",
    [
        "cd /testbed && grep -rn x1 --include=*.txt . | head -3",
        "cd /testbed; find . -name '*.py'",
        "cd /testbed; cat own/*.so | wc -c; cat a.txt | grep é | head",
        "ls /",
        "cat nothing",
    ],
)
def test_a_plain_command_hits_on_its_second_run_even_in_one_rollout(client, states, command):
    [branch] = client.branch(states["image"][0])
    env = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib", "LANG": "C.UTF-8"}
    first, second = (branch.exec(["bash", "-c", command], env=env) for _ in range(2))
    assert (statuses([first, second]), second.stdout) == ([RAN, HIT], first.stdout)
    assert "plain command" in second.reason


@pytest.mark.parametrize(
    ("argv", "options"),
    [
        (["bash", "-lc", "cd /testbed && wc a.txt"], {}),
        (["bash", "-lc", "# nothing"], {}),
        (["bash", "-c", "wc a.txt"], {"env": {"BASH_ENV": "/dev/null"}}),
        (["sh", "-c", "cat nothing | cat - missing"], {}),
        (["sh", "-c", "cat nothing | cat - missing"], {"merge_stderr": True}),
    ],
)
def test_start_up_files_and_complaints_in_a_pipeline_need_two_runs(client, states, argv, options):
    results = thrice(lambda: client.exec(states["image"][0], argv, cwd="/testbed", **options))
    assert statuses(results) == [RAN, RAN, HIT]


@pytest.mark.parametrize(
    ("command", "stdin", "second"),
    [("wc", b"a", HIT), ("head -1; cat", b"a", RAN), ("grep -I a", b"a\0", RAN)],
)
def test_input_must_be_text_for_one_program(client, states, command, stdin, second):
    results = [client.exec(states["image"][0], ["sh", "-c", command], stdin=stdin) for _ in range(2)]
    assert statuses(results) == [RAN, second]


def test_nested_shells_are_checked_once_for_each_folder(client, states):
    """Checking each way to reach the innermost would take 8 ** 9 steps."""
    folders = ("src", "src/deep", "own", "traps", "dashes", "../tmp", "../usr")
    text = "cat /testbed/a.txt"
    for _ in range(9):
        text = "".join(f"false && cd /testbed/{each}; " for each in folders) + f"sh -c {shlex.quote(text)}"
    results = [client.exec(states["image"][0], ["sh", "-c", text], cwd="/testbed") for _ in range(2)]
    assert statuses(results) == [RAN, HIT]


def test_a_plain_result_lapses_with_the_date_and_does_not_show_when_its_daemon_started(daemon):
    own = daemon.client()
    base = workspace(own)
    before = [own.sh(base, "ls -la --full-time") for _ in range(2)]
    daemon.skip(86_400)
    daemon.restart()
    after = [own.sh(base, "ls -la --full-time") for _ in range(2)]
    assert statuses(before + after) == [RAN, HIT, RAN, HIT]
    assert "another UTC date" in after[0].reason
