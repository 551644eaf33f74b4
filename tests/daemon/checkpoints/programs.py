"""Programs that keep a value in memory alone, and the ways to read and change it."""

from typing import NamedTuple


def out(branch, command, **options):
    result = branch.sh(command, timeout=60, **options)
    assert result.ok, (result.stdout, result.stderr)
    return result.stdout.decode().strip()


def until(condition):
    return f"until {condition}; do sleep 0.02; done"


class Program(NamedTuple):
    """`start` draws a random value. `append` takes a word for WORD, and adds it to the value."""

    needs: str
    start: str
    read: str
    append: str

    def on(self, client, base=None, **options):
        [branch] = client.branch(base or client.empty(), **options)
        out(branch, self.start)
        return branch

    def value(self, branch):
        return out(branch, self.read)

    def adding(self, word):
        return self.append.replace("WORD", word)

    def add(self, branch, word):
        out(branch, self.adding(word))


def _typed(line):
    """The line must end by writing /tmp/answer."""
    return f"rm -f /tmp/answer; tmux send-keys '{line}' Enter; {until('[ -s /tmp/answer ]')}; cat /tmp/answer"


def _in_python(statement):
    return _typed(f'{statement}; print(x, file=open("/tmp/answer", "w"), flush=True)')


TMUX = Program(
    "tmux",
    "tmux new -d bash; " + _typed("x=$SRANDOM; echo $x >/tmp/answer"),
    _typed("echo $x >/tmp/answer"),
    _typed("x+=WORD; echo $x >/tmp/answer"),
)
REPL = Program(
    "tmux",
    "tmux new -d python3 -iS; " + _in_python("import os; x = os.urandom(8).hex()"),
    _in_python("pass"),
    _in_python('x += "WORD"'),
)
REDIS = Program(
    "redis-server",
    "redis-server --save '' --logfile redis.log --daemonize yes; "
    + until('[ "$(redis-cli set x $SRANDOM)" = OK ]'),
    "redis-cli get x",
    "redis-cli append x WORD",
)
_HTTP_SERVER = """
import http.server, os

x = os.urandom(8).hex()

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        global x
        x += self.path[1:]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(x.encode())

http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
HTTP = Program(
    "curl",
    f"python3 -c '{_HTTP_SERVER}' >>server.log 2>&1 & " + until("curl -s 127.0.0.1:8000"),
    "curl -s 127.0.0.1:8000",
    "curl -s 127.0.0.1:8000/WORD",
)
# Jupyter's protocol with nothing but ZeroMQ, because its client library takes a second to import.
_CELL = """
import json, sys, zmq
shell = zmq.Context().socket(zmq.DEALER)
shell.connect("tcp://127.0.0.1:9000")
header = dict(msg_id="1", session="", username="", msg_type="execute_request", version="5.3")
content = dict(code=sys.argv[1], silent=False, user_expressions=dict(x="x"))
shell.send_multipart([b"<IDS|MSG>", b"", *(json.dumps(part).encode() for part in (header, {}, {}, content))])
print(json.loads(shell.recv_multipart()[5])["user_expressions"]["x"]["data"]["text/plain"][1:-1])
"""


def cell(code):
    return f"python3 -c '{_CELL}' '{code}'"


KERNEL = Program(
    "/usr/lib/python3/dist-packages/ipykernel",
    "python3 -m ipykernel_launcher --shell=9000 --Session.key= -f kernel.json >kernel.log 2>&1 & "
    + cell("import os; x = os.urandom(8).hex()"),
    cell("pass"),
    cell('x += "WORD"'),
)
# The cheapest of them: a shell that answers through two named pipes.
SHELL = Program(
    "bash",
    "mkfifo /tmp/in /tmp/out; (x=$SRANDOM; exec 3<>/tmp/in 4<>/tmp/out; while read -ru3 line; do "
    'eval "$line"; echo $x >&4; done) >/dev/null 2>&1 &',
    "echo : >/tmp/in; head -n1 /tmp/out",
    "echo 'x+=WORD' >/tmp/in; head -n1 /tmp/out",
)


def in_background(branch, code):
    """Runs Python code, which then stays as it is."""
    script = f"{code}\nimport signal\nopen('/tmp/ready', 'w').close()\nsignal.pause()"
    branch.write_file("/tmp/background.py", script)
    out(
        branch,
        "rm -f /tmp/ready; python3 -S /tmp/background.py 2>/tmp/errors & "
        + until("[ -e /tmp/ready -o -s /tmp/errors ]"),
    )
    assert branch.read_file("/tmp/errors") == b""
