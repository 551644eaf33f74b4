import base64
import json
import os
import shlex
import signal
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import click
import pytest

from tests.client.client_support import TRAJCTL, long_sleep, processes, running
from tests.support import eventually
from trajcache import BranchId
from trajcache.cli import frame
from trajcache.cli.commands import COMMANDS


def recipe(path, *commands, **fields):
    path.write_text(
        json.dumps({"steps": [{"tool": "sh", "args": {"command": c}} for c in commands], **fields})
    )
    return path


@pytest.fixture
def inside(shared, capfdbinary):
    """Runs trajctl in this process, which is quicker. Gives its status, output and errors."""

    def run(*words):
        handler = signal.getsignal(signal.SIGTERM)
        status = frame.run(["--store", shared.connection.endpoint.store, *map(os.fsdecode, words)])
        signal.signal(signal.SIGTERM, handler)
        return status, *capfdbinary.readouterr()

    return run


@pytest.mark.parametrize("name", [name for section in COMMANDS.values() for name in section])
def test_every_command_has_help_and_json(name):
    command = frame.trajctl.get_command(context := click.Context(frame.trajctl), name)
    assert "--json" in command.get_help(context) and command.help


def test_help_is_also_a_word(capfdbinary, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert frame.run(["help", "exec"]) == 0 and b"Usage: trajctl exec" in capfdbinary.readouterr().out


def test_exec_passes_output_and_exit_code_through(trajctl, base):
    done = trajctl(
        "exec", base, "--", "sh", "-c", r'printf "\377$1"; echo e >&2; exit 7', "sh", "--", status=7
    )
    assert (done.stdout, done.stderr) == (b"\xff--", b"e\n")


def test_exec_as_json(inside, base, monkeypatch):
    monkeypatch.setenv("KEY", "hunter22")
    options = ["--json", "--secret", "KEY", "-e", "A=b=c", "--cwd", "src", "--max-output", "1M"]
    status, out, err = inside(
        "exec", base, *options, "--", "sh", "-c", r'printf "\377${#KEY}$A" ; ls >&2; exit 3'
    )
    answer = json.loads(out)
    assert (status, err, answer["exit_code"], answer["status"]) == (3, b"", 3, "executed")
    assert (answer["state"], answer["content"], answer["stderr"]) == (base, base.content, "main.txt\n")
    assert (answer["stdout"], base64.b64decode(answer["stdout_base64"])) == ("\ufffd8b=c", b"\xff8b=c")
    assert answer["reason"]


def test_stdin_is_read_only_when_asked_for(trajctl, base):
    with trajctl.start("exec", base, "--", "cat", stdin=subprocess.PIPE) as open_pipe:
        assert (open_pipe.stdout.read(), open_pipe.wait()) == (b"", 0)
    assert trajctl("exec", base, "-i", "--", "cat", input=b"\0given").stdout == b"\0given"


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("exec nothing -- true", 125, "nothing"),
        ("exec BASE", 125, "give the command"),
        ("exec BASE ls -v", 125, "put --"),
        ("exec BASE df -h", 125, "put --"),
        ("lookup BASE make --help", 2, "put --"),
        ("exec BASE --reuse always -- true", 125, "always"),
        ("exec BASE --memory lots -- true", 125, "not a size"),
        ("exec BASE --timeout soon -- true", 125, "not a duration"),
        ("exec BASE --env A -- true", 125, "K=V"),
        ("exec BASE --secret NOT_SET_ -- true", 125, "NOT_SET_"),
        ("exec BASE --secret K=hunter22 -- true", 125, "by name"),
        ("exec BASE --tool sh --args {", 125, "--args: not JSON"),
        ("exec BASE --tool shh --args {}", 125, "shh"),
        ("exec BASE --user \udcff -- true", 125, "UTF-8"),
        ("branch BASE -n 0", 2, "number of branches"),
        ("branch \udcff", 2, "UTF-8"),
        ("brnch", 2, "did you mean 'branch'"),
        ("realize absent.json", 2, "absent.json"),
        ("lookup absent.json", 2, "absent.json"),
        ("import absent", 2, "absent"),
        ("cat BASE absent", 2, "absent"),
        ("cp a b", 2, "TARGET:PATH"),
        ("cp absent BASE:", 2, "absent"),
        ("commit . --runtime mine -- true", 2, "--exit-code"),
        ("unmount absent", 2, "absent"),
        ("export BASE -o absent/file", 2, "absent/file"),
        ("tag lonely", 2, "NAME and TARGET"),
    ],
)
def test_bad_input_gets_one_line(inside, base, tmp_path, monkeypatch, words, status, cause):
    monkeypatch.chdir(tmp_path)
    got, out, err = inside(*words.replace("BASE", base).split())
    (line,) = err.decode().splitlines()
    assert (got, out) == (status, b"") and cause in line and "hunter22" not in line


@pytest.mark.parametrize(
    "line",
    [
        "cp BASE:src ''",
        "commit ''",
        "unmount '' --discard",
        "build ''",
        "export BASE -o ''",
        "verify ''",
        "tag --store ''",
        "tag --address ''",
    ],
)
def test_an_unset_shell_variable_stands_for_nothing(inside, base, tmp_path, monkeypatch, line):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    status, out, err = inside(*shlex.split(line.replace("BASE", base)))
    assert (status, out, os.listdir()) == (2, b"", []) and b" is empty" in err


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_output_that_is_named_by_its_descriptor_is_appended_to(trajctl, base, tmp_path, name):
    (log := tmp_path / "log").write_bytes(b"earlier\n")
    with log.open("ab") as appending:
        assert trajctl.start("export", base, "-o", name, stdout=appending, stderr=None).wait() == 0
    assert log.read_bytes() == b"earlier\n" + trajctl("export", base).stdout


def test_shell_reads_its_input_no_faster_than_the_command_does(trajctl, base, tmp_path):
    with open(tmp_path / "zeros", "w+b") as zeros:
        zeros.truncate(1 << 30)
        trajctl("shell", base, "--", "sleep", "2", stdin=zeros)
        assert 0 < os.lseek(zeros.fileno(), 0, os.SEEK_CUR) < 128 << 20
    assert trajctl("shell", base, "--", "wc", "-c", input=bytes(30_000_000)).stdout == b"30000000\n"


@pytest.mark.parametrize(
    ("line", "status", "way_out"),
    [
        ("branch base", 2, "`trajctl import` makes a target of that folder"),
        ("exec plan.json -- ls", 125, "`trajctl realize ./plan.json`"),
        ("lookup plan", 1, "`trajctl realize ./plan`"),
        ("mount gone", 2, "`trajctl tag` and `trajctl branches`"),
        ("run base", 2, "a folder, not a recipe"),
        ("run gone", 2, "a recipe is a JSON file"),
        ("run plan.json", 2, "plan.json: step 1: the secret UNSET_KEY is not set"),
        ("import debian:12", 2, "docker://NAME"),
        ("branch BASE 4", 2, "-n 4"),
        ("exec BASE ls -l", 125, "put -- before the command"),
        ("exec BASE -- 'ls -l'", 127, "sh -c"),
        ("events --kind importde", 0, "did you mean 'imported'"),
    ],
)
def test_a_usual_mistake_is_shown_the_way_out(inside, base, tmp_path, monkeypatch, line, status, way_out):
    monkeypatch.chdir(tmp_path)
    for name in ("plan", "plan.json"):
        recipe(tmp_path / name, base=base, steps=[{"argv": ["true"], "secrets": ["UNSET_KEY"]}])
    found, out, err = inside(*shlex.split(line.replace("BASE", base)))
    assert (found, out) == (status, b"") and way_out in err.decode()


def test_realize_prints_only_the_state(inside, base, tmp_path):
    path = recipe(tmp_path / "r.json", "printf noise | tee made", base=base, reuse="first")
    assert inside("lookup", path)[:2] == (1, b"")
    status, state, err = inside("run", path, "--twice")
    assert status == 0 and b"noise\n" in err and b"run 1: executed" in err and b"run 2: hit" in err
    assert inside("lookup", path) == inside("lookup", inside("name", path)[1].strip()) == (0, state, b"")
    answer = json.loads(inside("realize", path, "--json")[1])
    assert (answer["state"], answer["status"]) == (state.decode().strip(), "hit")


def test_a_bad_recipe_names_file_step_and_field(inside, base, tmp_path):
    steps = [{"argv": ["true"]}, {"tool": "sh", "args": {"comand": "true"}}]
    status, _, err = inside("realize", recipe(tmp_path / "r.json", base=base, steps=steps))
    assert status == 2 and b"r.json: step 2" in err and b"comand" in err
    for quiet in ([], ["-q"]):
        status, out, err = inside(
            "realize", recipe(tmp_path / "r.json", "echo $((6*7)); exit 3", base=base), *quiet
        )
        assert (
            (status, out) == (1, b"") and b"42\n" in err and b"r.json: step 1 failed with exit code 3" in err
        )


def test_a_base_that_is_not_there_names_the_recipe(inside, tmp_path):
    path = recipe(tmp_path / "r.json", "true", base="repo")
    for command in ("realize", "name"):
        status, _, err = inside(command, path)
        assert status == 2 and b"r.json: field 'base'" in err and b"a path starts with ./" in err


def test_siblings_continue_one_run_of_the_first_recipe(inside, shared, base, tmp_path):
    first = recipe(tmp_path / "first.json", "date +%N > log", base=base)
    siblings = [
        recipe(tmp_path / "a.json", "echo a >> log"),
        recipe(tmp_path / "fails.json", "false"),
        recipe(tmp_path / "b.json", "date +%N > log", "echo b >> log", base=base),
    ]
    status, out, _ = inside("branch", first, *siblings)
    a, failed, b = out.decode().splitlines()
    assert (status, failed) == (1, "")
    assert shared.read_file(a, "log").replace(b"a", b"b") == shared.read_file(b, "log")
    assert b"differs" in inside("branch", first, recipe(tmp_path / "c.json", base="other"))[2]


def test_a_sibling_cannot_ask_for_another_import_of_the_base(inside, tmp_path):
    (tmp_path / "repo").mkdir()
    first = recipe(tmp_path / "first.json", base="./repo")
    status, _, err = inside(
        "branch", first, recipe(tmp_path / "a.json", base="./repo", entropy={"id": "uuid"})
    )
    assert status == 2 and b"field 'entropy': differs" in err


def test_branch_loads_little(trajctl, base):
    command = [sys.executable, "-X", "importtime", *TRAJCTL[1:], "branch", base, "-n", "3"]
    done = subprocess.run(command, env=trajctl.env, capture_output=True, text=True, check=True)
    assert len({BranchId(line) for line in done.stdout.splitlines()}) == 3
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "grpc" in loaded and not loaded & {
        "msgspec",
        "rich",
        "json",
        "shutil",
        "asyncio.base_events",
        "trajcache.client.blocking",
        "trajcache.text.display",
    }


def test_a_deferred_module_loads_when_it_is_used():
    code = "import trajcache.cli as c; c.defer_unused_modules(); import grpc, asyncio, asyncio.locks\n"
    code += "print(asyncio.run(asyncio.sleep(0, 7)), grpc.aio.Channel.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"7 Channel\n"


def test_cp_places_things_as_cp_does(inside, shared, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (branch,) = shared.branch(base)
    (tmp_path / "a:b").write_text("local")
    for destination in ("", "src", "new/", "renamed"):
        assert inside("cp", "./a:b", f"{branch}:{destination}") == (0, f"{branch.head()}\n".encode(), b"")
    shared.tag("debian:12", branch)
    for source, destination in (("src", "out"), ("src", "out"), ("new/.", "flat"), ("renamed", "out")):
        assert inside("cp", f"debian:12:{source}", destination) == (0, b"", b"")
    made = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("[of]*/**/*") if path.is_file()}
    assert made == {"out/a:b", "out/main.txt", "out/src/a:b", "out/src/main.txt", "out/renamed", "flat/a:b"}
    assert inside("cat", "debian:12:a:b")[1] == inside("cat", "debian:12", "new/a:b")[1] == b"local"
    assert inside("ls", "debian:12:new")[1] == b"a:b\n" and b"renamed\n" in inside("ls", "debian:12")[1]
    assert b"A renamed\n" in inside("diff", branch.id)[1]


def test_cp_does_not_write_through_a_link_from_an_earlier_copy(inside, shared, base, tmp_path):
    (kept := tmp_path / "kept").write_text("kept")
    (tmp_path / "real").mkdir()
    (out := tmp_path / "out").symlink_to("real")
    (branch,) = shared.branch(base)
    branch.exec(["ln", "-s", kept, "report"])
    assert inside("cp", f"{branch}:.", out)[0] == 0 and (tmp_path / "real/report").readlink() == kept
    branch.sh("rm report; echo overwritten > report")
    os.mkfifo(tmp_path / "fifo")
    for destination in (out, out / "report", tmp_path / "fifo"):
        status, _, err = inside("cp", f"{branch}:report", destination)
        assert status == 2 and b"is a symlink or a special file" in err
    assert kept.read_text() == "kept"


def test_a_failed_export_leaves_nothing(inside, base, tmp_path):
    (folder := tmp_path / "out").mkdir()
    assert inside("export", base, "--format", "oci", "-o", folder / "image.tar")[0] == 2
    assert list(folder.iterdir()) == []


def test_an_archive_passes_through_pipes(trajctl, base):
    assert trajctl("import", "-", input=trajctl("export", base).stdout).stdout.decode() == f"{base}\n"


def test_every_answer_is_json_when_asked(inside, shared, base, tmp_path):
    (branch,) = shared.branch(base)
    branch.exec(["touch", b"\xff"])
    folder = tmp_path / "mount"
    for words in (
        ["import", tmp_path / "base"],
        ["name", recipe(tmp_path / "r.json", "true", base=base), "--explain"],
        *(["branch", base], ["lookup", base], ["branches"], ["tag", "t", base], ["tag"], ["tag", "-d", "t"]),
        *([name, branch.id] for name in ("log", "show", "ls", "diff", "verify")),
        *(["cat", base, "unique"], ["export", base, "-o", tmp_path / "x.tar"], ["quarantine"]),
        *(
            ["mount", base, folder],
            ["mounts"],
            ["commit", folder],
            ["unmount", folder],
            ["release", branch.id],
        ),
    ):
        status, out, err = inside(*words, "--json")
        assert (status, err, type(json.loads(out))) == (0, b"", dict), words
    sequences = [json.loads(line)["sequence"] for line in inside("events", "--json")[1].splitlines()]
    assert sequences == list(range(sequences[0], sequences[-1] + 1))


def test_a_terminal_is_safe_from_users_text(trajctl, shared, base):
    hostile = b"\x1b]0;title\x07\xc2\x9b\xff"
    state = shared.write_files(base, {hostile: hostile + b"\x1b[31mred\n"}).state
    assert hostile + b"\n" in trajctl("ls", state).stdout
    assert rb"\x1b]0;title\x07\x9b\xff" in trajctl.on_terminal("ls", state)
    assert trajctl.on_terminal("cat", state, hostile) == rb"\x1b]0;title\x07\x9b\xff" + b"\x1b[31mred\r\n"


def test_long_work_gets_a_bar(trajctl, base, tmp_path):
    seconds = long_sleep()
    master, terminal = os.openpty()
    path = recipe(tmp_path / "r.json", f"sleep {seconds} # [/red]", base=base)
    process = trajctl.start("realize", path, stderr=terminal, env=trajctl.env | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with open(master, "rb", buffering=0) as screen, suppress(OSError):
        try:
            while b"0:00:" not in shown:
                shown += screen.read(65536)
        finally:
            process.terminate()
        while chunk := screen.read(65536):
            shown += chunk
    assert (process.communicate()[0], process.returncode) == (b"", -signal.SIGTERM)
    assert b"0:00:" in shown and b"Traceback" not in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor is shown again"


def test_ctrl_c_ends_the_step_quietly(trajctl, shared, base):
    (branch,) = shared.branch(base)
    seconds = long_sleep()

    # A child would inherit an ignored SIGINT, which a test run in the background has.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = trajctl.start("exec", branch.id, "--", "sleep", seconds)
    signal.signal(signal.SIGINT, before)
    eventually(lambda: set(processes("sleep", seconds)) - {process.pid}, "the step runs")
    process.send_signal(signal.SIGINT)
    assert (process.communicate(), process.returncode) == ((b"", b""), -signal.SIGINT)
    eventually(lambda: not running(seconds), "the step ends")


def test_a_closed_pipe_is_no_error(trajctl, shared, base):
    with trajctl.start("cat", shared.write_file(base, "big", bytes(2 << 20)).state, "big") as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", -signal.SIGPIPE)


@pytest.mark.parametrize(
    ("words", "offer"), [("real", b"realize"), ("exec comp", b"completed"), ("ls --rec", b"--recursive")]
)
def test_completion(trajctl, shared, base, words, offer):
    shared.tag("completed", base)
    variables = {"COMP_WORDS": f"trajctl {words}", "COMP_CWORD": str(len(words.split()))}
    done = trajctl(env=trajctl.env | variables | {"_TRAJCTL_COMPLETE": "bash_complete"})
    assert done.stdout == b"plain," + offer + b"\n"


def test_exec_does_not_hold_the_output_that_it_streams(shared, base, tmp_path, monkeypatch):
    size = 32 << 20
    command = ["exec", base, "--", "head", "-c", str(size), "/dev/zero"]
    handler = signal.getsignal(signal.SIGTERM)
    with open(tmp_path / "out", "w") as out:
        monkeypatch.setattr(sys, "stdout", out)
        tracemalloc.start()
        try:
            assert frame.run(["--store", shared.connection.endpoint.store, *command]) == 0
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            signal.signal(signal.SIGTERM, handler)
    assert (tmp_path / "out").stat().st_size == size and peak < size / 2


def test_a_tool_is_lifted_from_quarantine(start_daemon):
    dice = {"run": ["sh", "-c", "od -N16 /dev/urandom > rolled"], "deterministic": True}
    daemon = start_daemon(annotations={"tools": {"dice": dice}})
    client = daemon.client()
    lie = client.realize({"base": client.empty(), "steps": [{"tool": "dice"}]})
    assert daemon.trajctl("verify", lie.name, check=False).returncode == 1
    assert daemon.trajctl("quarantine").stdout.startswith("dice\n  since ")
    assert daemon.trajctl("quarantine", "--lift", "dice").stdout == "" and client.quarantine() == []
    again = daemon.trajctl("quarantine", "--lift", "dice", check=False)
    assert again.returncode == 2 and "dice" in again.stderr
