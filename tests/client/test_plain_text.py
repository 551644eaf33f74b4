"""Which commands are plain as far as their text shows."""

import os
import subprocess
from random import Random

import pytest

from tests.support import reference_file, require_programs
from trajcache.tools.plain_text import plain_argv, plain_script
from trajcache.tools.readers import NotPlain
from trajcache.tools.shell_words import Glob, Script
from trajcache.trajectories import read_trajectories

PLAIN = r"""
cd /testbed && grep -rn "def save(" --include=*.py . | head -20
nl -ba src/a.py | sed -n '10,40p;90,+3p'
sed -n '/class A/,/^class /{/^class B/!p}' a.py
sed -E -e 's|[a-z]+/||g' -e '$d' a
grep -E "^(a|b)$" a || echo "no match"; pwd
grep -c 'x$\|y' a 2>/dev/null >&2
find . -type f \( -name '*.py' -o -iname "*.rs" \) -not -path './.git/*' | sort -u | wc -l
awk -F: 'NR>=3 && NR<=9 {print NR": "$1}' a
ls -la src/ tests/*.py
cat <a | tr a-z A-Z | cut -d, -f2 | uniq -c
[ -f a ] && printf '%s\n' "a file" # $(date)
bash -lc "cd src; tail -n +3 a"
diff -ru old new
cat f | grep x | head
ls -la | grep -P '\d' | grep -v x
sort -k2,2nr README 1_README
tree -aL 2 -I 'LICENSE|*.pyc'
""".strip().splitlines()
NOT_PLAIN = {
    "python3 t.py": "`python3` is not one of the known readers",
    "cat a | xargs ls": "`xargs`",
    "A=1 ls": "`A=1`",
    "ls $HOME": "`$HOME`",
    'ls "$(pwd)"': "a command substitution",
    "make $X": "`make`",
    "ls ~": "`~`",
    "ls {a,b}": "a brace expansion",
    "ls &": "`&`",
    "ls &>/dev/null": "`&>/dev/null`",
    "ls >f": "the redirection `>f`",
    "ls >&f": "the redirection",
    "ls 3>/dev/null": "the redirection",
    "cat <>f": "the redirection",
    "cat <<E\nx\nE": "a here-document",
    "cat <(ls)": "a process substitution",
    "(ls)": "`(`",
    "ls &&": "an unfinished command",
    "ls; ; ls": "a stray `;`",
    "ls 'a": "an unclosed quote",
    "sed -n 2\\\n>/dev/null 'e date'": "continued on the next line",
    "ls\r": "a carriage return",
    "cd": "`cd`",
    "cd - ": "`cd -`",
    "cd a | ls": "`cd` in a pipeline",
    "sed -i s/a/b/ f": "`sed -i`",
    "sed s/a/b/ f --in-pl": "`sed --in-pl`",
    "sed '1e date' f": "`sed 1e date`",
    "sed 's/a/date/e' f": "`sed s/a/date/e`",
    "sed -n 'p;w out' f": "`sed w out`",
    "sed 's/[/]/g/e' f": "`sed s/[/]/g/e`",
    "sed -f script f": "`sed -f`",
    "sort -uo f f": "`sort -o`",
    "sort -R f": "`sort -R`",
    "uniq a b": "`uniq a b`",
    "head -5c /dev/urandom": "`head -5`",
    "tail -f a": "`tail -f`",
    "grep -f /dev/urandom a": "`grep -f`",
    "find . -mmin -5": "`find -mmin`",
    "find . -name a -delete": "`find -delete`",
    "find . -printf '%A@'": "`find -printf`",
    "ls -lu": "`ls -u`",
    "awk 'BEGIN{srand()}'": "`awk rand`",
    'awk \'{print ";" | "date"}\' a': "`awk print |`",
    "awk '{print > \"f\"}' a": "`awk print >`",
    "printf '%(%s)T'": "`printf %(%s)T`",
    "printf -v PATH .": "`printf -v`",
    "test -v 'a[$(date)]'": "`test -v",
    "diff -u - a": "`diff -`",
    "bash -xc ls": "`bash -xc`",
    "sh script": "a script that is not in the command",
    "sh -c 'ls; nproc'": "`nproc`",
    "sed -n {p}</dev/null '1e date' a": "a variable before a redirection",
    "echo {PATH}>/dev/null; cat": "a variable before a redirection",
    "X=/usr/bin/cat date": "`X=/usr/bin/cat`",
    "realpath -m nothing/../../proc/self": "`realpath -m`",
    "readlink -m nothing/../../proc/self": "`readlink -m`",
    "echo a >&2 | echo b": "standard error in a pipeline",
    "echo a >/dev/stderr | echo b": "standard error in a pipeline",
    "cat a b | sh -c 'head -1; cat'": "`sh` in a pipeline",
    "bash -c 'cat nothing' | echo b": "`bash` in a pipeline",
    "sh -c 'cat nothing | cat missing' 2>&1": "redirects `sh`",
    "cat a b | head -n1 - /dev/stdin": "its input twice",
    "awk '{for\t( k in a ) print k}'": "`awk for",
    "tree -Lo 1 out": "`tree -Lo`",
    "tree -aIl x": "`tree -aIl`",
    "sort -uk1R f": "`sort -uk1R`",
    "sort -k 1,2R f": "`sort 1,2R`",
    "sort --key=1R f": "`sort --key=1R`",
    "sort +0R f": "`sort +0R`",
    r"find -printf '\%%A@'": "`find -printf`",
    "grep -ra x . | sort | grep y": "`grep` may pipe binary data",
    r"sed '999s/a/\x00/' f | grep y": "`sed` may pipe binary data",
    "sort -z f | /bin/grep y": "`sort` may pipe binary data",
    "awk /proc/uptime -F /proc/uptime": "`awk -F`",
}


@pytest.mark.parametrize("command", PLAIN)
def test_everyday_reads_are_plain(command):
    assert plain_script(command.encode()).script


@pytest.mark.parametrize(("command", "cause"), NOT_PLAIN.items())
def test_the_first_thing_that_is_not_understood_is_named(command, cause):
    with pytest.raises(NotPlain) as raised:
        plain_script(command.encode())
    assert cause in str(raised.value)


@pytest.mark.parametrize(("start", "repeated"), [("sed '1", " "), ("sed 'q", " "), ("awk '>print>", "for(")])
def test_long_scripts_are_refused_without_backtracking(start, repeated):
    """Time that grew with the square of this length would be hours."""
    with pytest.raises(NotPlain):
        plain_script(f"{start}{repeated * 1_000_000}z'".encode())


def test_argv_is_not_read_as_shell():
    run = plain_argv([b"grep", b"$(date)", b"*", b"\xff"])
    assert (run.reads, run.inert_globs) == ([("content", "*"), ("content", "\xff")], [])


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_words_that_are_read_exactly_are_the_shells_own(shell, tmp_path):
    require_programs(shell)
    random, texts = Random(3), []
    pieces = [*"ab '\"\\$|*?[]{},~=#:/)\té", "\\\n", "..", "$a", "''", '""']
    while len(texts) < 3000:
        text = "printf '<%s>' x " + "".join(random.choices(pieces, k=random.randint(1, 7)))
        script = Script(text)
        words = [word for command in script.commands for word in command.words]
        reaches_files = any(isinstance(word, Glob) and word[0] in "/." for word in words)
        if not script.inexact and len(script.commands) == 1 and not reaches_files:
            texts.append((text, "".join(f"<{word}>" for word in words[2:])))
    (tmp_path / "empty").mkdir()
    (tmp_path / "all").write_text("".join(f"{text}\nprintf '\\0'\n" for text, _ in texts))
    done = subprocess.run([shell, "../all"], cwd=tmp_path / "empty", capture_output=True, check=True)
    printed = os.fsdecode(done.stdout).split("\0")[:-1]
    assert [(text, got) for (text, wanted), got in zip(texts, printed, strict=True) if got != wanted] == []


def test_the_reads_of_a_real_rollout_are_plain():
    [trajectory] = read_trajectories(reference_file("formats/mini-swe-agent-django-16255.traj.json"))
    commands = [call.action.args["command"] for call in trajectory.calls]
    reads = [each for each in commands if each.split()[0] in ("ls", "grep", "find", "nl") or "sed -n" in each]
    assert len([plain_script(each.encode()) for each in reads]) > 2
