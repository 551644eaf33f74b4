"""Which commands evidently read the clock or draw random numbers."""

import cProfile
import pstats
from math import inf
from random import Random

import pytest

from tests.client.naming_support import call, toolbox_of
from trajcache.actions import Action
from trajcache.tools import Toolbox
from trajcache.tools.shell_words import Script, TooDeep

SHIPPED = Toolbox.load(None)
UNREPEATABLE = [
    *r"""
date
/bin/date +%s
\date
"date"
uuidgen | tr a-f A-F
ls && date
true; mktemp -d
seq 9 | shuf
seq 9 | sort -R
echo $RANDOM
echo "${RANDOM}x"
echo $((RANDOM % 6))
(( RANDOM > 9 )) && ls
echo $EPOCHSECONDS
echo "built $(date)"
echo `date`
x=$(echo $(date))
echo ${A:-$(date)}
diff <(date) a
(cd sub; date)
{ date; }
if true; then date; fi
for i in 1 2; do uuidgen; done
case x in x) date;; esac
TZ=UTC date
env -u A TZ=UTC date
sudo -u nobody date
timeout -s KILL 5 date
seq 3 | xargs -I {} date
find . -exec date \;
time make
bash -lc 'date'
sh -c "sh -c 'date'"
eval "date"
2>/dev/null date
head -c 8 /dev/urandom
od -N4 </dev/random
dd if=/dev/urandom count=1
cat /proc/sys/kernel/random/uuid
openssl rand -hex 4
printf '%(%s)T' -1
python3 -c 'import time; print(time.time())'
python -c "import os; print(os.urandom(8))"
python3.11 -c 'import random; print(random.random())'
python3 -c 'from random import randint; print(randint(1, 6))'
python3 -c 'import secrets; print(secrets.token_hex())'
python3 -c 'import uuid; print(uuid.uuid4())'
python3 -c 'import datetime; print(datetime.datetime.now())'
python3 -c 'from time import time; print(time())'
python3 -c 'import random, time; random.seed(1); print(time.time())'
uv run python -m timeit pass
node -e 'console.log(Date.now())'
node -p 'Math.random()'
perl -e 'print time'
awk 'BEGIN { srand(); print rand() }'
sqlite3 db "select datetime('now')"
sqlite3 db 'SELECT * FROM t ORDER BY RANDOM()'
echo $((RANDOM % ${#names[@]}))
echo $(( RANDOM % $(wc -l <f) ))
echo $(( ((RANDOM)) ))
echo $(( $(date +%s) / 3600 ))
echo "${coin[RANDOM % 2]}"
echo ${letters:RANDOM%26:1}
echo $[RANDOM % 2]
let x=RANDOM%2
declare -i x=SECONDS
[[ RANDOM -gt 16383 ]]
((date) )
echo $'it\'s'; date
sh -c $'ls\ndate'
function f { date; }; f
trap date EXIT
find . -mmin -5
find . -newermt '1 hour ago'
find . -exec ls {} \; -exec date \;
git log --since=1.hour
git log --format='%h %ar'
jq -n 'now | floor'
timeout --signal KILL 5 date
sudo --preserve-env date
uv run --with numpy python -c 'import time; print(time.time())'
conda run -n base date
flock lock date
bash -Eec date
python3 -c 'import random as r; print(r.randint(0, 1))'
python3 -c 'import torch; print(torch.rand(1) > .5)'
python3 -c 'import time; print(time.strftime("%A, %B"))'
python3 -c 'import os; os.system("date +%F")'
node -p '(new Date).getHours()'
ruby -e 'puts [1, 2].sample'
php -r 'echo date("H");'
""".strip().splitlines(),
    "echo $((1 << ${n}))\ndate",
    "bash -euo pipefail <<EOF\ndate\nEOF",
    "bash -c 'cd src && python3 -' <<EOF\nimport time; time.time()\nEOF",
    "ls\ndate",
    "ls \\\n && date",
    "cat >f <<EOF\n$(date)\nEOF",
    "cat >f <<'EOF'\nit's\nEOF\ndate",
    "python3 - <<'EOF'\nimport time\nprint(time.time())\nEOF",
    "cat <<'EOF' | python3\nimport os; print(os.urandom(1))\nEOF",
    "bash <<EOF\ndate\nEOF",
]
NOT_EVIDENT = [
    *r"""
apt-get update
python date.py
./date.py
cat date
git log --date=short
echo date
echo 'a; date'
echo "a | date"
echo '$(date)' '$RANDOM' \$RANDOM
echo $RANDOM_SEED $MY_RANDOM
echo /dev/urandom
ls # date
grep -rn "time.time()" .
grep -r uuidgen src
sed -i 's/date/time/' f
command -v date
which shuf
date -d @0
date=1
for date in a b; do echo $date; done
case $1 in date) ls;; esac
sort -r f
python3 -m pytest tests/test_random.py -k "now or uuid4"
python3 random.py
python3 -c 'import time; time.sleep(1)'
python3 -c 'import random; random.seed(1); print(random.random())'
awk '{ print $1 }' time.log
sqlite3 db 'select date from t'
bash date.sh
echo $((time + date))
echo "${x:-RANDOM}" RANDOM
find . -name date -exec ls {} +
jq .now now.json
timeout --foreground 5 grep date f
echo date > f; cat f; sh g
python3 -c 'import torch; torch.manual_seed(0); print(torch.rand(1))'
""".strip().splitlines(),
    "cat >f.py <<'EOF'\nimport time\ndate\n$(date) time.time()\nEOF",
    "echo \\\n date",
]


@pytest.mark.parametrize("command", UNREPEATABLE)
def test_evident_readers(command):
    for action in (call("sh", command=command), Action(argv=(b"bash", b"-c", command.encode()))):
        invocation = SHIPPED.resolve(action)
        assert invocation.deterministic is False
        assert invocation.why_not_deterministic.endswith(("reads the clock", "draws random numbers"))


@pytest.mark.parametrize("command", NOT_EVIDENT)
def test_mere_mentions(command):
    invocation = SHIPPED.resolve(call("sh", command=command))
    assert (invocation.deterministic, invocation.why_not_deterministic) == (None, "")


@pytest.mark.parametrize(
    ("command", "sleeps", "timer_seconds"),
    [
        ("make; sudo sleep 1", True, inf),
        ("timeout -k 1 2m make | tail; /bin/timeout --signal KILL 90 make", False, 90),
        ("bash -c 'timeout $T make'", False, 0),
        ("grep timeout 5 sleep", False, inf),
    ],
)
def test_sleeps_and_timers(command, sleeps, timer_seconds):
    signs = SHIPPED.resolve(call("sh", command=command)).signs
    assert (signs.sleeps, signs.timer_seconds) == (sleeps, timer_seconds)


def test_argv_is_not_read_as_shell():
    def why(*argv, stdin=b""):
        return SHIPPED.resolve(Action(argv=argv, stdin=stdin)).why_not_deterministic

    assert why(b"date") == why(b"sh", stdin=b"date\n") == "`date` reads the clock"
    assert why(b"echo", b"$(date)", b"$RANDOM", b"\xff") == why(b"cat", stdin=b"date\n") == ""


def test_vouching_for_the_shell_does_not_cover_the_clock():
    toolbox = toolbox_of(
        sh={"deterministic": True},
        mine={"run": ["mktemp"]},
        vouched={"run": ["mktemp"], "deterministic": True},
    )
    actions = [call("sh", command="ls"), call("sh", command="date"), call("mine"), call("vouched")]
    assert [toolbox.resolve(action).deterministic for action in actions] == [True, False, False, True]


def test_deep_nesting_is_never_reused():
    assert "too deep" in SHIPPED.resolve(call("sh", command="$(" * 5000 + "date")).why_not_deterministic


def test_nested_here_documents_are_not_read_over_and_over(monkeypatch):
    command, read = "ls date", []
    for level in range(8):
        command = f"sh <<E{level}\n$({command}\n)\nE{level}"
    monkeypatch.setattr(
        "trajcache.tools.nondeterminism.read_script",
        lambda text, depth: read.append(text) or Script(text, depth),
    )
    assert SHIPPED.resolve(call("sh", command=command)).deterministic is None
    assert len(read) == 9


@pytest.mark.parametrize(
    "piece", ["python3 f;", "sh f;", "cat >f;", "./f;", "echo $((a));", "((a) );", "tee f|"]
)
def test_work_grows_with_the_command(piece):
    def operations(count):
        action = Action(argv=(b"sh", b"-c", f"echo ls >f; {piece * count}".encode()), stdin=b"ls\n" * count)
        with cProfile.Profile() as profile:
            assert SHIPPED.resolve(action).deterministic is None
        return pstats.Stats(profile).total_calls

    assert operations(200) < 5 * operations(50)


def test_any_text_is_read_to_its_end():
    random = Random(5)
    pieces = [
        *"()`'\"\\$<>|&;{}#\n \t\r",
        "$(",
        "((",
        "$((",
        "<<",
        "<<<",
        "EOF",
        "date",
        "sh -c ",
        "eval ",
        "é",
    ]
    for _ in range(3000):
        text = "".join(random.choices(pieces, k=random.randint(1, 25)))
        assert SHIPPED.resolve(call("sh", command=f"date\n{text}")).deterministic is False
    with pytest.raises(TooDeep):
        Script("<(" * 100)
