"""Spotting commands that evidently read the clock, draw random numbers, sleep or set a timer.

Finding nothing is no promise of determinism: what is missed here is left to the comparison of two executions.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from math import inf
from posixpath import basename

from msgspec import Struct

from trajcache.tools.shell_words import MOST_NESTING, Command, TooDeep, read_script

_CLOCK = "reads the clock"
_RANDOM = "draws random numbers"


def _table(clock: str, random: str) -> dict[str, str]:
    return dict.fromkeys(clock.split(), _CLOCK) | dict.fromkeys(random.split(), _RANDOM)


_PROGRAMS = _table(
    clock="date gdate cal ncal hwclock timedatectl uptime time times",
    random="uuidgen uuid dbus-uuidgen mcookie mktemp tempfile shuf pwgen ssh-keygen",
)
_VARIABLES = _table(clock="SECONDS EPOCHSECONDS EPOCHREALTIME", random="RANDOM SRANDOM")
_FILES = _table(
    clock="/proc/uptime /proc/loadavg /proc/stat",
    random="/dev/random /dev/urandom /proc/sys/kernel/random/uuid /proc/sys/kernel/random/boot_id",
)
# Programs that only some arguments make unrepeatable.
_OPTIONS = {
    "sort": (re.compile(r"-[a-zA-Z]{0,9}R[a-zA-Z]*|--random-sort|--sort=random"), _RANDOM),
    "openssl": (re.compile("rand|genrsa|genpkey|-newkey|-genkey"), _RANDOM),
    "printf": (re.compile(r"(?s).*%\([^()]*\)T.*"), _CLOCK),
    "jq": (re.compile(r"(?s).*(?<![\w.$\"/-])now(?![\w.]).*"), _CLOCK),
    # These measure ages, so two runs agree and a later one does not.
    "find": (re.compile(r"-[acm](?:min|time)|(?i:.* ago|yesterday|today)"), _CLOCK),
    "git": (
        re.compile(r"--(?:since|until|after|before|relative-date|date=(?:relative|human))\b.*|.*%[ac]r.*"),
        _CLOCK,
    ),
}
# Their arguments are arithmetic, where a variable needs no `$`.
_CALCULATORS = frozenset({"let", "declare", "typeset", "local", "[["})
_SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh", "su", "runuser", "source", "."})
_KEYWORDS = frozenset({"!", "{", "if", "then", "elif", "else", "do", "while", "until", "coproc"})
# Programs that run their arguments, and which of their short options take a value.
_WRAPPERS = {
    "env": "uC",
    "sudo": "ugChDpRT",
    "doas": "uC",
    "timeout": "sk",
    "nice": "n",
    "ionice": "cn",
    "stdbuf": "ioe",
    "xargs": "InPLdEsa",
    "exec": "a",
    "watch": "n",
    "strace": "eos",
    "flock": "wE",
    "uv": "p",
    **dict.fromkeys(["conda", "mamba", "micromamba"], "np"),
    **dict.fromkeys(["command", "builtin", "nohup", "setsid", "busybox", "poetry", "pipenv", "pdm"], ""),
    **dict.fromkeys(["taskset", "unshare", "chroot", "gosu", "function"], ""),
}
_WITH_AN_OPERAND = frozenset({"flock", "chroot", "gosu", "function"})
_KNOWN = frozenset({*_PROGRAMS, *_OPTIONS, *_SHELLS})
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)([smhd]?)")
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NOT_THE_PROGRAM = re.compile(r"(?s)\w+\+?=.*|[\d.]+[smhd]?|run")


class _Language:
    """Calls in a one-liner that read the clock or draw random numbers, and the files that it opens."""

    def __init__(self, clock: str, random: str) -> None:
        self.calls = f"(?P<clock>{clock})|{random}|/dev/u?random"


_SQL = _Language(
    r"(?i:'now'|\bcurrent_(?:timestamp|date|time)\b|\b(?:now|date|time|datetime|unixepoch)\(\))",
    r"(?i:\b(?:rand|random|randomblob|uuid|gen_random_uuid)\()",
)
_SCRIPTING = _Language(
    r"\b(?:localtime|gmtime|systime|microtime|hrtime|Time\.(?:now|new)|Date\.(?:now|today)|Date\(\))"
    r"|\b(?:performance\.now|new Date\b(?! *\()|date\([\"'][^\"']*[\"']\)|strftime\(\))"
    r"|(?<![\w$@%.'\"/-])time\b(?! *[:=\w])|\bstrftime\(\"[^\"]*\"\)",
    r"\b(?:s?rand\b|mt_rand|random_(?:int|bytes)|Math\.random|random(?:UUID|Bytes|Int)|SecureRandom|uniqid)"
    r"|\bshuffle\b|\.sample\b",
)
_PYTHON = _Language(
    r"\btime\.(?:time|monotonic|perf_counter|process_time|clock_gettime)\w*"
    r"|\b(?:localtime|gmtime|ctime|asctime|now|utcnow|today|time|time_ns|perf_counter|monotonic)\(\)"
    r"|\b(?:datetime|Timestamp)\.now\b|\btime\.strftime\((?:\w+|'[^']*'|\"[^\"]*\")\)|\btimeit\b"
    r"|\b(?:system|popen|run|call|check_output|getoutput)\(\[?[\"']date\b",
    r"\b(?:urandom|getrandom|SystemRandom|uuid[1467]|mk[sd]temp|token_(?:hex|bytes|urlsafe))\b"
    r"|\bsecrets\.\w+\(|\bsecrets (?:import|as)\b"
    r"|(?P<seedable>\brandom\.\w+\(|\brandom (?:import|as)\b|\btorch\.rand\w*\(|__import__\(.random.\))",
)
_LANGUAGES = (
    dict.fromkeys(["python", "pypy", "ipython"], _PYTHON)
    | dict.fromkeys(["perl", "ruby", "node", "nodejs", "php", "awk", "gawk", "mawk"], _SCRIPTING)
    | dict.fromkeys(["sqlite", "psql", "mysql", "duckdb"], _SQL)
)
_SEEDED = re.compile(r"\b(?:seed|manual_seed|Random|default_rng|RandomState)\( *\d")

# Most commands hold none of these words, and are answered without being parsed.
_TELLING = frozenset(
    word.encode()
    for name in (*_PROGRAMS, *_VARIABLES, *_OPTIONS, *_LANGUAGES, *_FILES, "sleep", "timeout")
    for word in re.findall("[A-Za-z]+", name)[-1:]
)
_LETTERS_ONLY = bytes(byte if bytes([byte]).isalpha() else 32 for byte in range(256))
_MOST_REMEMBERED_BYTES = 4096
_MOST_INPUT_BYTES = 128 << 10


class Signs(Struct):
    """What can be read off a command. `unrepeatable` says how it reads the clock or draws random numbers.

    `timer_seconds` is the shortest time that it gives to `timeout`.
    """

    unrepeatable: str = ""
    sleeps: bool = False
    timer_seconds: float = inf


NO_SIGNS = Signs()


class _Scan(Struct):
    """`seen` holds the texts that have been read."""

    signs: Signs
    seen: set[tuple[str, ...]] = set()


def signs_in_script(script: bytes, stdin: bytes = b"") -> Signs:
    return signs_in_argv((b"sh", b"-c", script), stdin)


def signs_in_argv(argv: Sequence[bytes], stdin: bytes = b"") -> Signs:
    text = b" ".join(argv)
    if not stdin and _TELLING.isdisjoint(text.replace(b"\\n", b" ").translate(_LETTERS_ONLY).split()):
        return NO_SIGNS
    find = _signs if len(text) + len(stdin) > _MOST_REMEMBERED_BYTES else _remembered_signs
    return find(tuple(argv), stdin[:_MOST_INPUT_BYTES])


def _signs(argv: tuple[bytes, ...], stdin: bytes) -> Signs:
    # Latin-1 maps every byte to a character, and only ASCII matters here.
    command, signs = (
        Command([word.decode("latin-1") for word in argv], fed=[stdin.decode("latin-1")]),
        Signs(),
    )
    try:
        signs.unrepeatable = _in_command(command, [], 0, _Scan(signs))
    except TooDeep:
        signs.unrepeatable = (
            f"the command nests more than {MOST_NESTING} deep, too deep to check for clock readers"
        )
    return signs


_remembered_signs = lru_cache(maxsize=4096)(_signs)


def _first(reasons: Iterable[str]) -> str:
    return next(filter(None, reasons), "")


def _joined(texts: list[str]) -> list[str]:
    """At most one text, for what many commands may share."""
    return ["\n".join(dict.fromkeys(texts))] if texts else []


def _in_variables(names: Iterable[str]) -> str:
    return _first(f"`${name}` {_VARIABLES[name]}" for name in sorted(_VARIABLES.keys() & names))


def _in_script(text: str, fed: list[str], depth: int, scan: _Scan) -> str:
    fed = _joined(fed)
    # A here-document is met twice, expanded and then run, so nested ones would double the work at each level.
    if (text, *fed) in scan.seen:
        return ""
    scan.seen.add((text, *fed))
    script = read_script(text, depth)
    commands = (_in_command(command, fed, depth + 1, scan) for command in script.commands)
    return _in_variables(script.variables) or _first(commands)


def _input(command: Command, inherited: list[str]) -> list[str]:
    """The texts that a command may read. Any that has no input of its own may be the one to read its script's."""
    if command.fed or not command.upstream:
        return command.fed or inherited
    return command.upstream.fed or inherited if command.upstream.words[:1] == ["cat"] else []


def _in_command(command: Command, inherited: list[str], depth: int, scan: _Scan) -> str:
    """How the command reads the clock or draws random numbers, or the empty string."""
    if depth > MOST_NESTING:
        raise TooDeep
    program, arguments = _unwrapped(command.words)
    scan.signs.sleeps |= program == "sleep"
    wrappers = command.words[: len(command.words) - len(arguments)]
    scan.signs.timer_seconds = min(scan.signs.timer_seconds, _timer_seconds(wrappers))
    files, fed = [word for _, word in command.redirections], _input(command, inherited)
    for word in files if program in ("echo", "printf") else files + arguments:
        if (path := word.rpartition("=")[2]) in _FILES:
            return f"`{path}` {_FILES[path]}"
    if program in _PROGRAMS:
        return "" if _formats_a_given_time(program, arguments) else f"`{program}` {_PROGRAMS[program]}"
    if program in _CALCULATORS:
        return _in_variables(re.findall(r"\w+", " ".join(arguments)))
    if program in ("eval", "trap"):
        return _in_script(" ".join(arguments), fed, depth + 1, scan)
    if program in _OPTIONS:
        option, why = _OPTIONS[program]
        found = _first(f"`{program} {word[:40]}` {why}" for word in arguments if option.fullmatch(word))
        executed = _executed_by_find(arguments) if program == "find" else ()
        return found or _first(_in_command(each, [], depth + 1, scan) for each in executed)
    if language := _language(program):
        return _in_code(language, arguments, fed, scan.seen)
    return _in_shell(arguments, fed, depth + 1, scan) if program in _SHELLS else ""


def _timer_seconds(wrappers: list[str]) -> float:
    """The time that `timeout` is given among these words. One that cannot be read counts as none at all."""
    names = [basename(word) for word in wrappers]
    if "timeout" not in names:
        return inf
    for before, word in pairwise(wrappers[names.index("timeout") :]):
        if before not in ("-k", "-s", "--kill-after", "--signal") and (match := _DURATION.fullmatch(word)):
            return float(match[1]) * _UNIT_SECONDS[match[2]] or inf
    return 0


def _language(program: str) -> _Language | None:
    return _LANGUAGES.get(program.rstrip("0123456789."))


def _executed_by_find(arguments: list[str]) -> Iterator[Command]:
    starts = [at for at, word in enumerate(arguments) if word in ("-exec", "-execdir")]
    return (Command(arguments[start + 1 : end]) for start, end in pairwise([*starts, len(arguments)]))


def _unwrapped(words: list[str]) -> tuple[str, list[str]]:
    """The program that a command really runs, behind assignments, keywords, `env`, `sudo` and the like."""
    wrapper, operand_due, skip, may_be_a_value = "", False, False, False
    for at, word in enumerate(words):
        program = basename(word)
        if skip:
            skip = False
        elif wrapper and word.startswith("-"):
            if wrapper == "command" and word in ("-v", "-V"):
                break
            skip = len(word) == 2 and word[1] in _WRAPPERS[wrapper]
            may_be_a_value = word.startswith("--") and word != "--" and "=" not in word
        elif operand_due:
            operand_due = False
        elif program in _WRAPPERS:
            wrapper, operand_due, may_be_a_value = program, program in _WITH_AN_OPERAND, False
        elif may_be_a_value and not (program in _KNOWN or _language(program)):
            may_be_a_value = False
        elif word not in _KEYWORDS and not _NOT_THE_PROGRAM.fullmatch(word):
            return program, words[at + 1 :]
    return "", []


def _formats_a_given_time(program: str, arguments: list[str]) -> bool:
    return program == "date" and any(re.fullmatch(r"(-d|--date=)?@[\d.]+|-r", word) for word in arguments)


def _in_shell(arguments: list[str], fed: list[str], depth: int, scan: _Scan) -> str:
    for at, word in enumerate(arguments):
        if re.fullmatch("-[a-zA-Z]{0,9}c[a-zA-Z]*|--command", word):
            script = next((each for each in arguments[at + 1 :] if not each.startswith("-")), "")
            return _in_script(script, fed, depth, scan)
    return _first(_in_script(text, [], depth, scan) for text in fed)


def _in_code(language: _Language, arguments: list[str], fed: list[str], seen: set[tuple[str, ...]]) -> str:
    if language is _PYTHON and "-m" in arguments[:2]:
        module = "".join(arguments[arguments.index("-m") + 1 :][:1])
        why = _table(clock="timeit", random="uuid random").get(module)
        return f"`python -m {module}` {why}" if why else ""
    unseen = [text for text in dict.fromkeys(fed) if (language.calls, text) not in seen]
    seen.update((language.calls, text) for text in unseen)
    code = "\n".join([word for word in arguments if not re.fullmatch(r"[\w/-]*\.\w{1,6}", word)] + unseen)
    seeded = _SEEDED.search(code)
    for call in re.finditer(language.calls, code):
        if not (seeded and call.lastgroup == "seedable"):
            text = " ".join(call[0].split())[:40]
            return f"`{text}{')' * text.endswith('(')}` {_CLOCK if call['clock'] else _RANDOM}"
    return ""
