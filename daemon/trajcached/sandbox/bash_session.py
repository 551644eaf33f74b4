"""What a session's bash carries from step to step, and the shell text that restores and reports it.

A step's bash reads a script from one descriptor, evaluates the step's command, and appends a report to the same
file. Only builtins are used, so that this costs no process.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from trajcached.sandbox.inside.linux import EXTRA_DESCRIPTOR as DESCRIPTOR

_OUT, _ERR = DESCRIPTOR + 1, DESCRIPTOR + 2

# Bash sets these itself. The last two are restored by going to the directories.
_AUTOMATIC = re.compile(
    rb"BASH(?:|OPTS|PID|_(?:ALIASES|ARG[CV]0?|CMDS|COMMAND|EXECUTION_STRING|LINENO|MONOSECONDS|REMATCH|SOURCE|SUBSHELL"
    rb"|TRAPSIG|VERSINFO|VERSION|XTRACEFD))|EPOCH(?:REALTIME|SECONDS)|E?UID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS"
    rb"|PPID|S?RANDOM|SECONDS|SHELLOPTS|_|DIRSTACK|PWD"
)
# Of those, these are worth exporting, and these are ordinary variables in a bash that inherits them.
_EXPORTABLE = frozenset(b"BASH BASHOPTS BASH_VERSION EUID SHELLOPTS UID".split())
_INHERITABLE = frozenset(b"EUID GROUPS UID".split())
# A new bash has these, which the session may have unset.
_PRESET = (
    b"BASH_EXECUTION_STRING BASH_LOADABLES_PATH COMP_WORDBREAKS HOME HOSTNAME HOSTTYPE IFS MACHTYPE OLDPWD OPTERR "
    b"OPTIND OSTYPE PATH PS4 SHELL SHLVL TERM"
)
# These belong to one process, or to a terminal.
_UNCARRIED_OPTION = re.compile(
    rb"login_shell|restricted_shell|compat\d+|history|histexpand|monitor|emacs|vi|onecmd|privileged"
)
_QUOTED = rb""""(?:[^"\\]|\\.)*+"|\$'(?:[^'\\]|\\.)*+'|'[^']*+'|\\."""
_TO_THE_LINES_END = rb"(?:%b|[^\n])*+\n" % _QUOTED
_DECLARATION = re.compile(rb"declare -[-\w]+ (\w+)" + _TO_THE_LINES_END, re.DOTALL)
_CONVERTING = re.compile(rb"declare -(\w*[iluc]\w*) (\w+)=")
_COMMAND = re.compile(rb"(?:trap|alias) " + _TO_THE_LINES_END, re.DOTALL)
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|.)", re.DOTALL)
_CONTROLS = dict(zip(b"abeEfnrtv", b"\a\b\x1b\x1b\f\n\r\t\v", strict=True))
_NEEDS_ESCAPE = re.compile(rb"['\\\n]")

_NAME = re.compile(rb"[A-Za-z_]\w*")

# A bash stays in a directory that has been removed. A new one gets there by making it for a moment.
_ENTER = rb"""cd -- %(folder)b || {
  set -- %(folder)b; while [[ ${1%%/*} && ! -e ${1%%/*} ]]; do set -- "${1%%/*}" "$@"; done
  [[ ! -e $1 ]] && mkdir -- "$@" && { cd -- %(folder)b; while (($#)); do rmdir -- "${!#}"; set -- "${@:1:$#-1}"; done; }
}"""
_END = b"\0end\0"
# A failed `&&` ends no shell under `set -e`, and aliases do not touch a quoted name.
_REPORT = b"; ".join(
    rb"\builtin %b >&%d && \builtin printf '\0' >&%d" % (command, DESCRIPTOR, DESCRIPTOR)
    for command in (
        b"printf report",
        b'printf "%q " "$@" ""',
        b"set +o",
        b"shopt -p",
        b"trap -p",
        b"set +eux +o posix",
        b'printf "%q\\n" "${DIRSTACK[@]}"',
        b"umask",
        b"declare -p",
        b"declare -f",
        b"alias -p",
        b"printf end",
    )
)
# Inside a function, its local variables would be taken for the session's.
_ON_EXIT = rb"{ [[ ${FUNCNAME-} ]] || { %b; }; } >/dev/null 2>&1" % _REPORT


class Shell(Struct, frozen=True, array_like=True):
    """Each part is shell text, as bash printed it. `directories` begins with the working directory."""

    arguments: bytes
    options: dict[bytes, bool]
    shell_options: dict[bytes, bool]
    traps: bytes
    directories: tuple[bytes, ...]
    umask: bytes
    variables: dict[bytes, bytes]
    functions: bytes
    aliases: bytes

    @property
    def options_on(self) -> set[bytes]:
        return {name for name, is_on in (self.options | self.shell_options).items() if is_on}

    @property
    def directory(self) -> bytes:
        return unquoted(self.directories[0])

    def values(self) -> dict[bytes, bytes]:
        declared = ((name, *line.partition(b"=")[1:]) for name, line in self.variables.items())
        return {name: unquoted(value[:-1]) for name, is_set, value in declared if is_set}

    def must_inherit(self) -> dict[bytes, bytes]:
        """What a new bash needs in its environment, or it would put a read-only variable in the way."""
        return {name: b"" for name in _INHERITABLE if b"=" in self.variables.get(name, b"")}

    def exports(self, name: bytes) -> bool:
        return b"x" in self.variables.get(name, b"declare --").split()[1]

    def redefines(self, command: bytes) -> bool:
        name = re.escape(command)
        is_function = re.search(rb"(?m)^(?:function )?%b \(\) $" % name, self.functions)
        return bool(is_function or re.search(rb"(?m)^alias (?:-- )?%b=" % name, self.aliases))

    def restoring(
        self, inherited: Iterable[bytes], cwd: bytes, variables: Mapping[bytes, bytes | None]
    ) -> bytes:
        """The script that makes a new bash, which has the `inherited` variables, into this one.

        A step's own `cwd` and `variables` count as a `cd` and an `export` before its command.
        """
        working, *stacked = self.directories
        lines = [
            b"trap -- %b EXIT" % quoted(_ON_EXIT),
            _ENTER % {b"folder": working},
            *(b"pushd -n -- " + directory for directory in reversed(stacked)),
            b"umask %b; set -- %b" % (self.umask, self.arguments),
            b"unset -v %b %b" % (_PRESET, b" ".join(name for name in inherited if is_shell_name(name))),
            b"".join(map(_declaring, self.variables.values())),
            *(
                b"unset -v " + name if value is None else b"export %b=%b" % (name, quoted(value))
                for name, value in variables.items()
            ),
        ]
        if cwd:
            lines.append(b"cd -- %b 2>&%d || { trap - EXIT; exit 126; }" % (quoted(cwd), _ERR))
        # Functions are printed with their patterns as they are, and their aliases already expanded.
        lines += (b"shopt -s extglob", self.functions)
        lines += (_restoring(command) for command in _COMMAND.findall(self.aliases + self.traps))
        last = [
            b"shopt -u " + _named(self.shell_options, False),
            b"shopt -s " + _named(self.shell_options, True),
        ]
        last.append(
            b"set " + b" ".join((b"-o " if on else b"+o ") + name for name, on in self.options.items())
        )
        if not cwd:
            complaint = quoted(
                b"trajcache: cannot go back to %b, so the session is now in /" % self.directory
            )
            last.append(
                b'test "$PWD" = %b || { builtin echo %b >&%d; builtin exit 126; }'
                % (working, complaint, _ERR)
            )
        # Aliases are off until this line has been read.
        return b"\n".join([*lines, b"; ".join(b"builtin " + command for command in last), b""])

    def without(self, secrets: Collection[bytes], before: "Shell") -> tuple["Shell", list[str]]:
        """The shell with no secret in it, and what that cost it. Parts other than variables go back to `before`.

        What `before` held is public, as `PATH` is though it names postgresql and the password is `postgres`.
        """
        values = {secret.strip() for secret in secrets} - {b""}

        def gained_secret(now: bytes, was: bytes) -> bool:
            if now == was or not values:
                return False
            readings = ((now, was), (unquoted(now), unquoted(was)))
            return any(new.count(value) > old.count(value) for value in values for new, old in readings)

        def content(shell: Shell, name: bytes) -> bytes:
            return shell.variables.get(name, b"").split(b" ", 2)[-1]

        dropped = [
            name for name in self.variables if gained_secret(content(self, name), content(before, name))
        ]
        shell = replace(
            self, variables={name: line for name, line in self.variables.items() if name not in dropped}
        )
        losses = [
            "a variable" if gained_secret(name, b"") else f"the variable {name.decode()}" for name in dropped
        ]
        for part in ("arguments", "traps", "directories", "functions", "aliases"):
            now, was = getattr(self, part), getattr(before, part)
            if gained_secret(*(b"\n".join(each) if isinstance(each, tuple) else each for each in (now, was))):
                shell = replace(shell, **{part: was})
                losses.append(f"the change to its {part}")
        return shell, losses


def opening_argv(*, reads_start_up_files: bool) -> list[bytes]:
    """Starts bash as a terminal would, and reports what its start-up files made of it."""
    first = rb'[[ ! ${BASH_ENV-} ]] || \builtin . "$BASH_ENV"; ' if reads_start_up_files else b""
    text = rb"%b%b; \builtin unset HISTFILE; \builtin trap - EXIT" % (first, _REPORT)
    return [b"bash", *([] if reads_start_up_files else [b"--norc"]), b"-i", b"-c", text]


def step_argv(command: bytes) -> list[bytes]:
    """It is all one line, which is parsed before any alias exists, and keeps the command's line numbers.

    Only the command has the real output streams, so that `set -x` and traps show nothing of the rest.
    """
    restore = b"[[ -r /proc/self/fd/%d ]] || exit 126; . /proc/self/fd/%d" % (DESCRIPTOR, DESCRIPTOR)
    closed = b"%d>&- %d>&- %d>&-" % (DESCRIPTOR, _OUT, _ERR)
    # `&&` keeps `set -e` and a trap on ERR from judging the status again. Behind `builtin`, both still work inside.
    run = b"builtin eval -- %b >&%d 2>&%d %b && builtin :" % (quoted(command), _OUT, _ERR, closed)
    # The session goes on, so its trap on EXIT is not due.
    finish = rb'builtin printf "\0status %%d" $? >&%d; %b; builtin trap - EXIT' % (DESCRIPTOR, _REPORT)
    text = b"{ %b; %b; %b; } %d>&1 %d>&2 >/dev/null 2>&1" % (restore, run, finish, _OUT, _ERR)
    return [b"bash", b"--norc", b"-c", text]


def is_shell_name(name: bytes) -> bool:
    return bool(_NAME.fullmatch(name))


def read_report(data: bytes) -> tuple[Shell | None, int | None]:
    """The shell, if it reported in full, and the command's status, if the shell outlived it."""
    before, _, report = data.partition(b"report\0")
    status = re.fullmatch(rb"\0status (\d{1,3})", before)
    exit_code = int(status[1]) if status else None
    parts = report.split(b"\0")
    if len(parts) != 12 or not report.endswith(_END):
        return None, exit_code
    arguments, options, shell_options, traps, _, directories, umask, variables, functions, aliases = parts[
        :10
    ]
    if not directories.strip(b"'\n"):
        return None, exit_code
    shell = Shell(
        arguments.removesuffix(b"'' "),
        _switches(rb"set ([-+])o ([\w-]+)", b"-", options),
        _switches(rb"shopt -([su]) (\w+)", b"s", shell_options),
        b"".join(trap for trap in _COMMAND.findall(traps) if b"printf report" not in trap),
        tuple(directories.splitlines()),
        umask.strip(),
        {line[1]: kept for line in _DECLARATION.finditer(variables) if (kept := _carried(line[1], line[0]))},
        functions,
        aliases,
    )
    return shell, exit_code


def _carried(name: bytes, line: bytes) -> bytes:
    """What the next bash needs of a variable's declaration, if anything."""
    if not _AUTOMATIC.fullmatch(name):
        return line
    flags = line.split(b" ", 2)[1]
    if name in _INHERITABLE and not flags.startswith((b"-a", b"-ir")):
        return line
    return b"declare -x %b\n" % name if name in _EXPORTABLE and b"x" in flags else b""


def _declaring(line: bytes) -> bytes:
    """An attribute that converts values may have come after this one, so it is given last. `08` is no integer."""
    if not (found := _CONVERTING.match(line)) or b"n" in found[1]:
        return line
    flags, name = found.groups()
    plain = flags.translate(None, b"ilucr") or b"-"
    return b"declare -%b %b=%bdeclare -%b %b\n" % (plain, name, line[found.end() :], flags, name)


def _restoring(command: bytes) -> bytes:
    """The end of the script would set off a trap on RETURN, so that one is set only then."""
    if command.startswith(b"trap ") and command.endswith(b" RETURN\n"):
        return b"builtin trap -- %b RETURN" % quoted(rb"\builtin " + command)
    return b"builtin " + command


def _named(options: Mapping[bytes, bool], wanted: bool) -> bytes:
    return b" ".join(name for name, is_on in options.items() if is_on == wanted)


def _switches(pattern: bytes, on: bytes, text: bytes) -> dict[bytes, bool]:
    return {
        name: flag == on for flag, name in re.findall(pattern, text) if not _UNCARRIED_OPTION.fullmatch(name)
    }


def quoted(text: bytes) -> bytes:
    """One word, on one line."""
    return b"$'%b'" % _NEEDS_ESCAPE.sub(lambda found: rb"\n" if found[0] == b"\n" else b"\\" + found[0], text)


def unquoted(text: bytes) -> bytes:
    """What bash has printed, without the quoting that it added."""

    def control(escape: re.Match[bytes]) -> bytes:
        code = escape[1]
        return bytes([int(code, 8) & 255 if code[0] in b"01234567" else _CONTROLS.get(code[0], code[0])])

    def bare(found: re.Match[bytes]) -> bytes:
        piece = found[0]
        if piece.startswith(b"$"):
            return _ESCAPE.sub(control, piece[2:-1])
        if piece.startswith(b'"'):
            return re.sub(rb'\\([$`"\\])', rb"\1", piece[1:-1])
        return piece[1:] if piece.startswith(b"\\") else piece[1:-1]

    return re.sub(_QUOTED, bare, text, flags=re.DOTALL)
