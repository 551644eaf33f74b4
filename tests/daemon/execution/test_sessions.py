"""Sessions. TRAJCACHE_TEST_COMMANDS=5000 and TRAJCACHE_TEST_SEED give other and longer comparisons with a real bash."""

import os
import signal
import tarfile
from random import Random

import pytest

from tests.daemon.cache.plain_support import make_image
from tests.daemon.support import statuses, workspace
from tests.support import require_root
from trajcache.errors import InvalidInput

RAN, HIT = "executed", "hit"
COMMANDS = int(os.environ.get("TRAJCACHE_TEST_COMMANDS", "100"))

VALUES = [
    "1",
    "''",
    "'a b'",
    r"$'x\ny\n'",
    r'"q\"\$\\\`"',
    r"$'\xff\t\e'",
    "'é*'",
    '"it\'s"',
    "$'\\ndeclare -x Z=\"1\"'",
]
CHANGES = [
    *(
        "{v}={x}",
        "export {v}={x}",
        "export -n {v}",
        "unset {v}",
        "{v}+={x}",
        "declare -x {v}",
        "export SHELLOPTS UID",
        "export BASHOPTS; export -n UID",
        "readonly R{n}={x}",
    ),
    *(
        "list=({x} {x})",
        "list[{n}0]={x}",
        "declare -A map; map[k{x}]={x}",
        "unset list map",
        "declare -i count+={n}",
    ),
    *(
        "declare -n ref={v}",
        "declare -u loud={x}",
        "IFS=:{n}",
        "unset IFS",
        "PATH=$PATH:/{n}",
        "unset HOME",
        "TZ=UTC{n}",
    ),
    *(
        "cd /workspace/{d}",
        "cd -P /workspace/{d}",
        "cd ..",
        "cd -",
        "pushd /workspace/{d}",
        "popd",
        "umask 0{n}{n}",
    ),
    *(
        'f{n}() {{ echo {x} "$@"; }}',
        "export -f f{n}",
        "unset -f f{n}",
        "function g-{n} {{ cat <<E\n}}\nf1 () \n$A\nE\n}}",
    ),
    *(
        'echo() {{ builtin echo wrapped "$@"; }}',
        'cd() {{ builtin cd "$@" && B=moved; }}',
        "unset -f echo cd",
    ),
    *(
        "shopt -s extglob\nh() {{ case $1 in +(a|b)) echo yes;; esac; }}",
        "alias l{n}={x}",
        "alias printf='printf -- '",
    ),
    *(
        "unalias -a",
        "alias trap='trap '",
        "shopt -{s} {shopt}",
        "set {sign}o {option}",
        "set -- {x} {x}",
        "shift",
    ),
    *(
        "trap 'A=trapped' USR{one}",
        "trap '' INT",
        "trap - USR1 INT",
        "false",
        "(A=inner; cd /)",
        "getopts ab: opt -a",
    ),
]
PROBE = r"""
declare -p A B R1 R2 R3 list map count ref loud IFS PATH HOME TZ OLDPWD PWD OPTIND opt Z SHLVL 2>/dev/null
declare -f; alias; set +o; shopt; umask; dirs -l; pwd; pwd -P; trap -p USR1 USR2 INT; \builtin printf '<%s>' "$@"
/usr/bin/env -u _ -0 | /usr/bin/sort -z
"""


def change(random):
    def filled(template):
        return template.replace("{x}", random.choice(VALUES).replace("{", "{{"), 1)

    return filled(filled(random.choice(CHANGES))).format(
        v=random.choice("AB"),
        n=random.randint(1, 3),
        one=random.randint(1, 2),
        d=random.choice(["", "src", "link", "'odd $name'"]),
        s=random.choice("su"),
        sign=random.choice("-+"),
        shopt=random.choice(["nullglob", "extglob", "globstar", "nocasematch", "lastpipe", "sourcepath"]),
        option=random.choice(["pipefail", "noglob", "allexport", "noclobber", "physical", "braceexpand"]),
    )


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client()


@pytest.fixture
def branch(client):
    return client.branch(workspace(client, {"src/a.txt": "one\n"}))[0]


def said(branch, command, **options):
    return branch.sh(command, session="main", merge_stderr=True, **options).stdout.decode()


def test_a_session_carries_what_one_real_bash_does_across_forks_and_restarts(daemon):
    client, random = daemon.client(), Random(os.environ.get("TRAJCACHE_TEST_SEED", "1"))
    base = client.sh(client.empty(), "mkdir src 'odd $name'; ln -s src link").state
    # Where the session stood, and the commands that led there.
    points = [(f"{client.branch(base)[0].id}@0", [])]
    for walk in range(COMMANDS // 10):
        if walk % 5 == 4:
            daemon.restart(random.choice([signal.SIGTERM, signal.SIGKILL]))
        start, commands = random.choice(points[-25:])
        [branch] = client.branch(start)
        for _ in range(10):
            commands = [*commands, change(random)]
            points.append((f"{branch.id}@{branch.sh(commands[-1], session='main').index}", commands))
        script = "".join(f"{command}\n" for command in commands) + f"exec >&3\n{PROBE}"
        real = client.sh(
            base, "exec bash --norc -O expand_aliases -s 3>&1 >/dev/null", stdin=script, reuse="never"
        )
        assert branch.sh(PROBE, session="main").stdout.split(b"\n") == real.stdout.split(b"\n"), commands


def test_sessions_fork_and_rewind_apart_and_show_in_no_file(client, branch, tmp_path):
    base = branch.head()
    first = branch.sh("cd src; X=1", session="main")
    branch.sh("X=other", session="second")
    [fork] = branch.fork()
    fork.sh("X=2", session="main")
    [rewound] = branch.fork(at=0)
    assert [said(each, "echo $X $PWD") for each in (branch, fork, rewound)] == [
        "1 /workspace/src\n",
        "2 /workspace/src\n",
        "/workspace\n",
    ]
    assert branch.sh("echo $X $PWD").stdout == b"/workspace\n"
    assert branch.exec(["sh", "-c", "pwd; echo '$X'"], session="main").stdout == b"/workspace/src\n$X\n"
    assert first.content != base.content and client.describe(branch).sessions == ["main", "second"]
    assert not list(client.diff(base, branch))
    names = []
    for target in (base, branch):
        client.export(target, tmp_path / "out.tar", format="tar")
        with tarfile.open(tmp_path / "out.tar") as archive:
            names.append(archive.getnames())
    assert names[0] == names[1]


def test_start_up_files_are_read_once_as_a_terminal_would(client):
    start_up = "case $- in *i*) ;; *) return;; esac\n"
    start_up += "echo noise; echo read >>/tmp/log; export PATH=/env:$PATH; go() { cd /tmp; }\n"
    base = workspace(client, {"/root/.bashrc": start_up, "/tmp/more": "echo more >>/tmp/log"})
    [branch] = client.branch(base)
    assert said(branch, "echo ${PATH%%:*}", env={"BASH_ENV": "/tmp/more"}) == "/env\n"
    assert said(branch, "go; cat log") == "read\nmore\n"
    ending = client.sh(workspace(client, {"/root/.bashrc": "exit"}), "echo alive", session="main")
    assert (ending.stdout, "skipped them" in ending.reason) == (b"alive\n", True)


@pytest.mark.parametrize(
    ("command", "options", "exit_code", "value"),
    [
        ("X=new; exit 7", {}, 7, "new"),
        ("X=new; set -e; false; echo unreached", {}, 1, "new"),
        ("X=new; leave() { local X=local; exit 3; }; leave", {}, 3, "old"),
        ("X=new; exec true", {}, 0, "old"),
        ("X=new; kill -9 $$", {}, 137, "old"),
        ("X=new; sleep 60", {"timeout": 2}, None, "old"),
        ("X=new; if", {}, 2, "old"),
        ("X=new\necho 'open", {}, 2, "new"),
        ("X=new; exec >/dev/null 2>&1 <&-; trap 'echo bye' EXIT", {}, 0, "new"),
        ("X=new", {"cwd": "nowhere"}, 126, "old"),
    ],
)
def test_a_session_is_usable_however_a_step_ends(branch, command, options, exit_code, value):
    said(branch, "X=old; cd src")
    result = branch.sh(command, session="main", **options)
    assert (result.stdout, result.exit_code) == (b"", result.exit_code if exit_code is None else exit_code)
    assert ("as it was before" in result.reason) == (value == "old" and exit_code != 2)
    assert said(branch, "echo $X $PWD") == f"{value} /workspace/src\n"


def test_a_step_sees_nothing_of_what_carries_its_session(branch):
    command = "nothing\nls /proc/self/fd; cat; echo $0 $#; exit 4"
    alone, inside = (branch.sh(command, stdin="in\n", session=name) for name in (None, "main"))
    assert (inside.stdout, inside.stderr, inside.exit_code) == (alone.stdout, alone.stderr, 4)
    said(branch, "set -x")
    assert said(branch, "echo 1").lstrip("+") == " echo 1\n1\n"


def test_a_steps_own_directory_and_variables_stay_and_a_removed_directory_is_still_where_it_is(
    client, branch
):
    said(branch, "true")
    said(branch, "mkdir -p a/b; cd a/b; rm -r ../../a", cwd="src", env={"GIVEN": "it's", "odd.name": "1"})
    before = branch.head()
    assert (
        said(branch, "echo $GIVEN $PWD *; touch f 2>/dev/null || ls /workspace/src")
        == "it's /workspace/src/a/b *\na.txt\n"
    )
    assert branch.head() == before


def test_what_holds_a_secret_is_dropped_and_the_result_says_so(client, branch, shared_daemon):
    secret = 'se"cret\n$' + os.urandom(8).hex()
    command = 'COPY="<$KEY>"; list=(a "$KEY"); KEPT=1; alias leak="$KEY"; echo ${#KEY}'
    results = [
        client.sh(branch.head(), command, session="main", secrets={"KEY": secret}, reuse="first")
        for _ in range(2)
    ]
    assert (statuses(results), results[0].stdout) == ([RAN, HIT], b"25\n")
    for words in ("variable COPY", "variable KEY", "variable list", "aliases, which held a secret"):
        assert all(words in result.reason for result in results)
    assert client.sh(results[0], "echo $KEY$COPY$list$KEPT; alias leak", session="main").stdout == b"1\n"
    assert not any(
        secret[-16:].encode() in path.read_bytes() for path in shared_daemon.store.glob("journal.*")
    )


def test_a_secret_costs_a_session_only_what_gained_it(branch):
    said(branch, "PATH=$PATH:/usr/lib/postgres/bin")
    command = 'PATH=$PATH:/new; URL="u:$(echo $WORD)@host"; declare "of_$(echo $WORD)=1"'
    result = branch.sh(command, session="main", secrets={"WORD": "postgres\n"})
    assert "postgres" not in result.reason
    assert said(branch, "echo ${PATH##*/lib/}$URL${!of_*}") == "postgres/bin:/new\n"


@pytest.mark.parametrize(
    ("set_up", "words"),
    [
        ("cd src", None),
        ("cd src; alias cat='cat -n'", "redefines `cat`"),
        ("cd src; cat() { date; }", "redefines `cat`"),
        ("cd src; trap date DEBUG", "has a trap"),
        ("cd src; set -o pipefail", "`pipefail`"),
        ("cd /proc/self", "/proc"),
        ("cd src; cp /bin/date cat; PATH=$PWD:$PATH", "not the system's own"),
    ],
)
def test_plain_commands_hit_in_a_session_with_nothing_in_their_way(branch, set_up, words):
    said(branch, set_up)
    results = [fork.sh("cat a.txt && cd .", session="main") for fork in branch.fork(2)]
    assert statuses(results) == [RAN, RAN if words else HIT]
    assert (words or "plain command") in results[1].reason


def test_a_recipe_can_open_a_session_that_is_pushed_pulled_collected_and_checked(start_daemon, tmp_path):
    one, other = (start_daemon(env={"TRAJCACHE_REMOTE": f"file://{tmp_path}"}).client() for _ in range(2))
    step = {"tool": "sh", "args": {"command": "BIG=$(seq 40000); cd /tmp"}, "session": "main"}
    state = one.realize({"base": workspace(one), "reuse": "first", "steps": [step]}, tag="ready").state
    one.fleet.push("ready")
    other.fleet.trust(one.fleet.key())
    other.fleet.pull("ready")
    for client in (one, other):
        client.space.gc(0)
        assert client.space.fsck().problems == ()
        assert client.sh(state, "echo ${#BIG} $PWD", session="main").stdout == b"228893 /tmp\n"


def test_a_session_that_a_recipe_opens_in_an_image_has_the_variables_of_any_other(client, tmp_path):
    make_image(tmp_path)
    image = client.import_path(tmp_path, rootfs=True)
    opened = client.realize({"base": image, "steps": [{"argv": ["true"], "session": "main"}]})
    ours, theirs = (client.sh(state, "export -p", session="main").stdout for state in (opened, image))
    assert b"PATH" in ours and ours == theirs


def test_a_session_works_for_another_user_and_says_when_there_is_no_bash(client, tmp_path):
    require_root()
    [branch] = client.branch(workspace(client))
    said(branch, "X=1", user="nobody")
    assert said(branch, "echo $X $UID", user="nobody") == "1 65534\n"
    result = client.sh(empty := client.import_path(tmp_path, rootfs=True), "true", session="main")
    assert (result.exit_code, result.state, b"bash: command not found" in result.stderr) == (127, empty, True)


def test_bad_uses_are_refused_and_trajctl_takes_shell_text(client, branch, shared_daemon):
    with pytest.raises(InvalidInput, match="session"):
        branch.sh("true", session="two words")
    with pytest.raises(InvalidInput, match="only sh and exec"):
        branch.call("read_file", {"path": "unique"}, session="main")
    shared_daemon.trajctl("exec", branch.id, "--session", "main", "--", "cd src;", "X=1")
    assert (
        shared_daemon.trajctl("exec", branch.id, "--session", "main", "--", "echo $X *").stdout == "1 a.txt\n"
    )
    assert client.log(branch)[-1].action.session == "main"


def test_a_session_outlasts_a_low_limit_on_open_files(shared_daemon):
    client = shared_daemon.client()
    [branch] = client.branch(client.empty())
    assert branch.sh("ulimit -n 32; kept=yes; exec 21>file; echo hi >&21", session="main").stderr == b""
    assert branch.sh("echo $kept; cat file", session="main").stdout == b"yes\nhi\n"


def test_a_trap_on_return_does_not_run_between_steps(branch):
    said(branch, "set -u; f() { local file=x; trap 'echo removing $file' RETURN; }; f")
    for _ in range(2):
        assert said(branch, "echo usable") == "usable\n"
    assert said(branch, "file=y; . /dev/null") == "removing y\n"


def test_the_status_of_a_step_is_not_a_second_failure(branch):
    assert branch.sh("trap 'echo failed >>log' ERR; false", session="main").exit_code == 1
    said(branch, "set -e; trap 'echo exited >>log' EXIT")
    assert branch.sh("X=kept; test -e absent && echo present", session="main").exit_code == 1
    assert said(branch, "cat log; echo $X") == "failed\nkept\n"


def test_a_value_is_not_converted_by_an_attribute_that_came_after_it(branch):
    said(branch, "month=08 name=Ann list=(1+1); declare -ir month; declare -lx name; declare -i list")
    assert said(branch, "declare -p month name list") == (
        'declare -ir month="08"\ndeclare -xl name="Ann"\ndeclare -ai list=([0]="1+1")\n'
    )


@pytest.mark.parametrize("source", ["image", "step"])
def test_an_inherited_variable_stays_though_bash_would_set_its_name(client, branch, source):
    env, show = {"UID": "1000", "EUID": "1001", "GROUPS": "staff"}, "declare -p UID EUID GROUPS"
    expected = branch.exec(["bash", "-c", show], env=env).stdout.decode()
    if source == "image":
        [branch] = client.branch(client.realize({"base": branch.head(), "steps": [{"set": {"env": env}}]}))
    assert said(branch, show, env=env if source == "step" else None) == expected
    assert said(branch, show) == expected
    said(branch, "UID=7; export -n GROUPS")
    assert said(branch, "echo $UID $GROUPS; printenv UID GROUPS") == "7 staff\n7\n"


def test_a_user_who_cannot_enter_the_directory_runs_nothing_and_is_told(branch):
    require_root()
    said(branch, "mkdir -m 700 own; cd own; X=1")
    refused = branch.sh("echo ran", session="main", user="nobody")
    assert (refused.exit_code, refused.stdout, b"cannot go back" in refused.stderr) == (126, b"", True)
    assert said(branch, "echo $X $PWD", user="nobody") == "1 /\n"
