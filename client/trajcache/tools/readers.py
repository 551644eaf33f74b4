"""The everyday readers, with the options and scripts that write no file, start no program and use no clock or chance.

This is an allow-list. Each reader's rule turns its arguments into the paths that it reads, or raises NotPlain.
"""

import re
from collections.abc import Callable
from itertools import dropwhile
from typing import Literal, NoReturn

from msgspec import Struct

from trajcache.tools.shell_words import Glob

# How far a read goes from its path:
#   content   the file's bytes
#   text      those, which must hold no NUL
#   name      whether it exists, and the names in it
#   tree      its status and everything beneath it
#   links     that, and whatever the symlinks beneath it lead to
Reach = Literal["content", "text", "name", "tree", "links"]
Reads = list[tuple[Reach, str]]
Rule = Callable[[str, list[str]], Reads]


class NotPlain(Exception):
    """Its message names the first thing that was not understood."""


def shown(word: str) -> str:
    """A word that was decoded as Latin-1, for a message."""
    text = word[:60].encode("latin-1").decode(errors="replace")
    return f"`{text if text.isprintable() else ascii(text)[1:-1]}`"


def _refuse(program: str, word: str) -> NoReturn:
    raise NotPlain(f"it has {shown(f'{program} {word}')}")


class _Options:
    """`letters` are short options, of which those before a colon take a value, as in getopt.

    In `names`, the long options, `=` marks one that takes a value and `?` one that may. `#` allows `-20`.
    """

    def __init__(self, letters: str, names: str = "") -> None:
        self._short = {letter: bool(colon) for letter, colon in re.findall("(.)(:?)", letters)}
        self._long = dict(re.findall(r"([\w-]+)([=?]?)", names))

    def parse(self, program: str, arguments: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
        """The options with their values, and the operands."""
        options: list[tuple[str, str]] = []
        operands: list[str] = []
        words = iter(arguments)
        for word in words:
            if word == "--":
                operands += words
            elif word.startswith("--"):
                name, equals, value = word[2:].partition("=")
                if name not in self._long:
                    _refuse(program, f"--{name}")
                options.append((name, next(words, "") if self._long[name] == "=" and not equals else value))
            elif word == "-" or not word.startswith("-"):
                operands.append(word)
            elif not ("#" in self._short and word[1:].isdecimal()):
                for at, letter in enumerate(word[1:], 2):
                    if letter == "#" or letter not in self._short:
                        _refuse(program, f"-{letter}")
                    takes_value = self._short[letter]
                    options.append((letter, word[at:] or next(words, "") if takes_value else ""))
                    if takes_value:
                        break
        return options, operands


def _contents(paths: list[str]) -> Reads:
    # How much of a pipe is left for a second read depends on timing.
    if paths.count("-") + paths.count("/dev/stdin") > 1:
        raise NotPlain("it reads its input twice")
    return [("content", path) for path in paths if path != "-"]


def _files(letters: str, names: str = "") -> Rule:
    """For a program whose operands are all files to read."""
    options = _Options(letters, names)
    return lambda program, arguments: _contents(options.parse(program, arguments)[1])


def _paths(letters: str) -> Rule:
    """For a program that only resolves its operands. Not with `-m`, which goes on past a missing name."""
    options = _Options(letters)
    return lambda program, arguments: [("name", path) for path in options.parse(program, arguments)[1]]


def _no_files(program: str, arguments: list[str]) -> Reads:
    return []


def _echo(program: str, arguments: list[str]) -> Reads:
    return [("name", word) for word in arguments if isinstance(word, Glob)]


_FORMAT = re.compile(r"(?s)(?!-)(?:[^%]|%%|%[-+ 0#]*\d{0,4}(?:\.\d{0,4})?[sdiuxXocbf])*+")


def _printf(program: str, arguments: list[str]) -> Reads:
    words = arguments[1:] if arguments[:1] == ["--"] else arguments
    # After `--` a format may begin with a dash, as a ruled line does.
    if words and not _FORMAT.fullmatch(words[0] if words is arguments else words[0].lstrip("-")):
        _refuse(program, words[0])
    return _echo(program, words[1:])


def _test(program: str, arguments: list[str]) -> Reads:
    match arguments[:-1] if program == "[" else arguments:
        case [test, path] | ["!", test, path] if re.fullmatch("-[defhLrsx]", test):
            # A glob here could make another test of it.
            return [("name", str(path))]
    _refuse(program, " ".join(arguments))


_UNIQ = _Options("cdDuif:s:w:z", "count repeated unique ignore-case")


def _uniq(program: str, arguments: list[str]) -> Reads:
    """A second operand is written to, and a glob could make one."""
    operands = _UNIQ.parse(program, arguments)[1]
    if len(operands) > 1:
        _refuse(program, " ".join(operands))
    return _contents([str(path) for path in operands])


_GREP = _Options(
    "#EFGPiywxvclLoqsbHhnTZzaIUrRe:m:A:B:C:",
    "extended-regexp fixed-strings basic-regexp perl-regexp regexp= ignore-case word-regexp line-regexp "
    "invert-match count files-with-matches files-without-match max-count= only-matching quiet silent no-messages "
    "byte-offset with-filename no-filename line-number null null-data text binary-files= recursive "
    "dereference-recursive include= exclude= exclude-dir= after-context= before-context= context= color? colour? "
    "line-buffered no-group-separator",
)


def _grep(program: str, arguments: list[str]) -> Reads:
    options, operands = _GREP.parse(program, arguments)
    given = {name for name, _ in options}
    paths = operands if given & {"e", "regexp"} else operands[1:]
    if given & {"R", "dereference-recursive"}:
        return [("links", path) for path in paths or ["."]]
    return [("tree", path) for path in paths or ["."]] if given & {"r", "recursive"} else _contents(paths)


def _delimited(delimiter: str) -> str:
    """A regular expression of sed's, if every sed ends it at the same place: brackets hold no delimiter."""
    bracket = rf"\[\^?+\]?+(?:\[:\w+:\]|\[(?![:.=])|(?!{delimiter})[^][\n])*+\]"
    return rf"(?:\\.|{bracket}|(?!{delimiter})[^\\[\n])*+{delimiter}"


_ADDRESS = rf"(?:\d+(?:~\d+)?|\$|/{_delimited('/')}I?)"
_SED_COMMAND = re.compile(
    rf"[\s;]*+(?:{_ADDRESS}(?: *, *(?:{_ADDRESS}|[+~]\d+))?)? *+!? *+(?:\{{|(?:[}}pPdDnNhHgGx=]|[qQl] *+\d*"
    rf"|s(?P<d>[/|#,:@!%_]){_delimited('(?P=d)')}(?:\\.|(?!(?P=d))[^\\\n])*+(?P=d)[gpiImM\d]*"
    rf") *(?=[;\n}}]|\Z))[\s;]*+"
)
_SED = _Options("nErsze:", "quiet silent regexp-extended separate null-data expression=")


def _sed(program: str, arguments: list[str]) -> Reads:
    options, operands = _SED.parse(program, arguments)
    scripts = [value for name, value in options if name in ("e", "expression")]
    for script in scripts or operands[:1]:
        at = 0
        while at < len(script):
            if not (command := _SED_COMMAND.match(script, at)):
                _refuse(program, script[at:])
            at = command.end()
    return _contents(operands if scripts else operands[1:])


# Looked for in strings and patterns too, so that awk's grammar need not be known.
_AWK_REFUSED = re.compile(
    r"system|getline|rand|time|ENVIRON|PROCINFO|SYMTAB|ARG[CV]|\bfor\s*\([\s(]*\w+[\s)]+in\b|@|\\\n"
)
_AWK = _Options("F:v:")


def _awk(program: str, arguments: list[str]) -> Reads:
    options, operands = _AWK.parse(program, arguments)
    script, *paths = operands or [""]
    # Options end at the script.
    for word in dropwhile(lambda word: word != script, arguments):
        if re.match("-.", word):
            _refuse(program, word)
    for text in (
        script,
        *(value for name, value in options if name == "v"),
        *(each for each in paths if "=" in each),
    ):
        if refused := _AWK_REFUSED.search(text):
            _refuse(program, refused[0])
    if redirection := re.search(r"[>|]", script.partition("print")[2].replace(">=", "").replace("||", "")):
        _refuse(program, f"print {redirection[0]}")
    return _contents(paths)


_LS = _Options(
    "aAlh1dRrtSFpgoGnCxmXvQqbNkBHI:w:",
    "all almost-all human-readable directory recursive reverse classify color? group-directories-first "
    "ignore= hide= full-time time-style=",
)
_LS_NAMES_ALONE = frozenset({*"aA1rCxmXvQqbNBIw", "all", "almost-all", "reverse", "ignore", "hide"})


def _ls(program: str, arguments: list[str]) -> Reads:
    options, operands = _LS.parse(program, arguments)
    given = {name for name, value in options if name != "color" or value not in ("never", "auto")}
    marks_targets = given & {"F", "p", "classify"} and given & {*"lgon", "full-time"}
    reach: Reach = "name" if given <= _LS_NAMES_ALONE else "tree"
    if marks_targets or given & {"color", "group-directories-first"}:
        reach = "links"
    return [(reach, path) for path in operands or ["."]]


_FIND_WORDS = re.compile(r"[()!,]|-(?:not|a|and|o|or|true|false|empty|print0?|prune|quit|depth|xdev|mount)")
_FIND_TESTS = re.compile(
    r"-(?:i?(?:l?name|path|wholename|regex)|regextype|type|(?:max|min)depth|size|perm|user|group)"
)
_FIND_FORMAT = re.compile(r"(?s)(?:[^%\\]|\\[^%]|%-?\d{0,3}(?:[%pPfhsymMdugl]|T[@+YmdHMS]))*+")


def _find(program: str, arguments: list[str]) -> Reads:
    reach: Reach = "links" if arguments[:1] == ["-L"] else "tree"
    words = arguments[1:] if arguments[:1] in (["-L"], ["-H"], ["-P"]) else arguments
    count = next(
        (at for at, word in enumerate(words) if word.startswith("-") or word in ("(", "!")), len(words)
    )
    starts, rest = words[:count] or ["."], iter(words[count:])
    for word in rest:
        if _FIND_TESTS.fullmatch(word):
            next(rest, "")
        elif word == "-newer":
            starts.append(str(next(rest, ".")))
        elif word in ("-readable", "-executable"):
            reach = "links"
        elif not (
            _FIND_FORMAT.fullmatch(next(rest, "")) if word == "-printf" else _FIND_WORDS.fullmatch(word)
        ):
            _refuse(program, word)
    return [(reach, path) for path in starts]


def _following(letters: str, names: str) -> Rule:
    """For a program that looks into folders and through symlinks. `diff` would give its input today's date."""
    options = _Options(letters, names)

    def rule(program: str, arguments: list[str]) -> Reads:
        operands = options.parse(program, arguments)[1]
        if "-" in operands:
            _refuse(program, "-")
        return [("links", path) for path in operands or ["."]]

    return rule


def _without(pattern: str, rule: Rule) -> Rule:
    """For a program that finds options where getopt sees a value or an operand."""

    def narrowed(program: str, arguments: list[str]) -> Reads:
        for word in filter(re.compile(pattern).match, arguments):
            _refuse(program, word)
        return rule(program, arguments)

    return narrowed


class Reader(Struct, frozen=True):
    """`mark` is bytes that the real program holds, by which another that was copied over it is told apart."""

    mark: bytes
    rule: Rule


_ENDS = _files("#qvzn:c:", "lines= bytes= quiet silent verbose")
_SUMS = _files("bt")
_SORT = _files("bdfghiMnrsuVzck:t:", "reverse unique numeric-sort key= field-separator=")
_TREE = _following("adfiFL:I:P:", "dirsfirst noreport prune")
READERS = {
    "[": Reader(b"EXPRESSION1", _test),
    "awk": Reader(b"SUBSEP", _awk),
    "basename": Reader(b"leading directory components", _no_files),
    "cat": Reader(
        b"show-nonprinting", _files("AbeEnstTuv", "number number-nonblank show-all show-ends squeeze-blank")
    ),
    "cmp": Reader(b"ignore-initial", _files("blsn:", "silent quiet")),
    "comm": Reader(b"nocheck-order", _files("123")),
    "cut": Reader(
        b"only-delimited", _files("nszb:c:d:f:", "bytes= characters= delimiter= fields= complement")
    ),
    "diff": Reader(
        b"ignore-blank-lines", _following("uqsrNawbBiypcU:C:W:x:", "unified? brief recursive exclude=")
    ),
    "dirname": Reader(b"last non-slash component", _no_files),
    "echo": Reader(b"Echo the STRING", _echo),
    "false": Reader(b"indicating failure", _no_files),
    "find": Reader(b"mindepth", _find),
    "grep": Reader(b"files-with-matches", _grep),
    "head": Reader(b"Print the first", _ENDS),
    "ls": Reader(b"group-directories-first", _ls),
    "md5sum": Reader(b"MD5", _SUMS),
    "nl": Reader(b"body-numbering", _files("pb:f:h:i:l:n:s:v:w:")),
    "od": Reader(b"address-radix", _files("abcdfilosxvA:j:N:t:")),
    "paste": Reader(b"sequentially corresponding lines", _files("szd:")),
    "printf": Reader(b"Print ARGUMENT", _printf),
    "pwd": Reader(b"avoid all symlinks", _no_files),
    "readlink": Reader(b"value of a symbolic link", _paths("efnqsvz")),
    "realpath": Reader(b"relative-base", _paths("eqz")),
    "sed": Reader(b"regexp-extended", _sed),
    "seq": Reader(b"equal-width", _no_files),
    "sha1sum": Reader(b"SHA1", _SUMS),
    "sha256sum": Reader(b"SHA256", _SUMS),
    # A key, as in `-k1R` or `+0R`, can ask for a random order.
    "sort": Reader(b"version-sort", _without(r"(?:-[a-zMV]*k|--key=)?[\s+]*\d[^/_R]*R", _SORT)),
    "tac": Reader(b"last line first", _files("brs:")),
    "tail": Reader(b"sleep-interval", _ENDS),
    "test": Reader(b"extra argument", _test),
    "tr": Reader(b"squeeze-repeats", _no_files),
    # It takes a value from the next word, so `-Lo 1 out` writes a file.
    "tree": Reader(b"dirsfirst", _without(r"(?s)-[adfiF]*(?:[IP].|L\d*\D)", _TREE)),
    "true": Reader(b"indicating success", _no_files),
    "uniq": Reader(b"skip-fields", _uniq),
    "wc": Reader(b"max-line-length", _files("clmwL", "bytes lines chars words max-line-length")),
}
