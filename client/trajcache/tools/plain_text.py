"""Whether a command is plain as far as its text shows, and what the daemon must then look up in the state."""

import re
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from trajcache.tools.readers import READERS, NotPlain, Reads, shown
from trajcache.tools.shell_words import MOST_NESTING, Command, Glob, TooDeep, read_script

# With bytes that the real program holds, as for the readers.
SHELL_MARKS = {
    "bash": (b"BASH_VERSION",),
    "dash": (b"Bad substitution",),
    "sh": (b"BASH_VERSION", b"Bad substitution"),
}
_BUILTINS = frozenset({"[", "echo", "false", "printf", "pwd", "test", "true"})
_SHELL_OPTION = re.compile("-[celu]+|--(?:login|norc|noprofile)")
# An assignment, a job or a login shell's name.
_NO_PATH = re.compile(r"=|\[.|^[%-]")
_TO_NO_FILE = re.compile(r"[12]?(?:>& [12]|>[>|]? /dev/(?:null|stdout|stderr))")
_MAY_PRINT_NUL = re.compile(
    r"(?s)(?:grep|diff) .*(?<= )-(?:\w*a|-text|-binary-files[= ]text)|.* -(?:\w*[zZ]|-null|print0)"
    r"|(?:awk|echo|find|paste|printf|sed|tr) .*(?:\\[0cdouUx]|%[-+ #*.\d]*c)"
)


class Run(Struct, frozen=True):
    """One simple command. Words are decoded as Latin-1, so that each character is a byte.

    `program` is `word`, the command's first, unless that is a builtin. `enters` is where `cd` goes. `script` is
    what a shell runs, and is never empty for one. `login` says that it reads start-up files first. `inert_globs` are
    not operands, so they must match nothing and stay as they are.
    """

    word: str
    joint: str = ""
    program: str = ""
    reads: Reads = []
    inert_globs: Sequence[Glob] = ()
    enters: str = ""
    script: "Sequence[Run]" = ()
    login: bool = False


def plain_argv(argv: Sequence[bytes]) -> Run:
    """Raises NotPlain."""
    return _run(Command([word.decode("latin-1") for word in argv]), 0, in_shell=False)


def plain_script(script: bytes) -> Run:
    """Raises NotPlain."""
    return plain_argv((b"/bin/sh", b"-c", script))


def _script(text: str, depth: int) -> list[Run]:
    try:
        script = read_script(text, depth)
    except TooDeep:
        raise NotPlain(f"it nests more than {MOST_NESTING} deep") from None
    if script.inexact:
        # Only the first program is sure to come before what was read roughly.
        for program in script.commands[0].words[:1]:
            if program.replace("/", "").isalnum():
                _known(program)
        raise NotPlain(f"it has {script.inexact}")
    commands = [command for command in script.commands if command.words or command.redirections]
    runs = [_run(command, depth + 1, in_shell=True) for command in commands]
    for command, pair in zip(commands, pairwise(runs), strict=False):
        if pair[1].joint == "|":
            # What a shell's second command gets from a pipe depends on when its first one read.
            if odd := [run.word for run in pair if run.enters or run.script]:
                raise NotPlain(f"it has {shown(odd[0])} in a pipeline")
            if any(word in ("2", "/dev/stderr") for _, word in command.redirections):
                raise NotPlain("it prints to standard error in a pipeline")
    # How much `grep` prints before it finds a NUL in a pipe depends on timing.
    feeds_grep = False
    for at, run in reversed(list(enumerate(runs))):
        name = run.word.rpartition("/")[2]
        if feeds_grep:
            if _MAY_PRINT_NUL.match(" ".join([name, *commands[at].words[1:]])):
                raise NotPlain(f"{shown(name)} may pipe binary data to `grep`")
            reads: Reads = [("text" if reach == "content" else reach, path) for reach, path in run.reads]
            runs[at] = replace(run, reads=reads)
        feeds_grep = run.joint == "|" and (feeds_grep or name == "grep")
    return runs


def _known(program: str) -> str:
    name = program.rpartition("/")[2]
    is_known = name in READERS or name in SHELL_MARKS or program == "cd"
    if not is_known or isinstance(program, Glob) or _NO_PATH.search(program):
        raise NotPlain(f"{shown(program)} is not one of the known readers")
    return name


def _run(command: Command, depth: int, *, in_shell: bool) -> Run:
    program, *arguments = command.words or ["true"]
    name, reads = _known(program), _redirected(command)
    if name == "cd":
        if not in_shell or reads or len(arguments) != 1 or not re.match("[^-]", arguments[0]):
            raise NotPlain(f"it has {shown(' '.join(command.words))}")
        return Run(program, command.joint, inert_globs=_inert(command, []), enters=arguments[0])
    if name in SHELL_MARKS:
        text, login = _shell_text(name, arguments)
        # That could hide the complaints of its pipelines among their output.
        if command.redirections:
            raise NotPlain(f"it redirects {shown(program)}")
        script = _script(text, depth + 1) or [Run("true")]
        return Run(program, command.joint, program, [], _inert(command, []), script=script, login=login)
    reads += READERS[name].rule(name, arguments)
    is_builtin = in_shell and program in _BUILTINS
    return Run(program, command.joint, "" if is_builtin else program, reads, _inert(command, reads))


def _redirected(command: Command) -> Reads:
    reads: Reads = []
    for operator, word in command.redirections:
        if operator in ("<", "0<") and not isinstance(word, Glob):
            reads.append(("content", word))
        elif not _TO_NO_FILE.fullmatch(f"{operator} {word}"):
            raise NotPlain(f"it has the redirection {shown(operator + word)}")
    return reads


def _inert(command: Command, reads: Reads) -> list[Glob]:
    operands = {id(path) for _, path in reads}
    return [word for word in command.words if isinstance(word, Glob) and id(word) not in operands]


def _shell_text(name: str, arguments: list[str]) -> tuple[str, bool]:
    """The text after `-c`, and whether the shell is a login shell."""
    letters = ""
    for word in arguments:
        if not word.startswith(("-", "+")):
            if "c" in letters:
                return word, "l" in letters
            break
        if not _SHELL_OPTION.fullmatch(word):
            raise NotPlain(f"it has {shown(f'{name} {word}')}")
        letters += "l" if word == "--login" else "" if word.startswith("--") else word
    raise NotPlain(f"`{name}` runs a script that is not in the command")
