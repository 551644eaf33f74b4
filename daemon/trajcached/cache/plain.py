"""Whether a command is plain: it only reads, and can be seen, before it runs, to depend on the state alone.

`trajcache.tools.plain_text` judges its text. This module judges its variables, programs and paths in one state.
"""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from trajcache.errors import TrajCacheError
from trajcache.tools import Invocation
from trajcache.tools.plain_text import SHELL_MARKS, Run, plain_argv, plain_script
from trajcache.tools.readers import READERS, NotPlain, Reach, shown
from trajcache.tools.shell_words import Glob
from trajcached.cache.calls import Call
from trajcached.cache.file_view import FileView, Outside
from trajcached.cache.reuse import Plainness
from trajcached.cache.sessions import shell_in
from trajcached.sandbox.bash_session import Shell
from trajcached.sandbox.envelope import DOCKER_VARIABLES
from trajfs import blobs, trees
from trajfs.objects import Blob
from trajfs.state import State
from trajfs.store import Store

_SYSTEM_FOLDERS = (b"/bin", b"/sbin", b"/usr/bin", b"/usr/sbin", b"/usr/lib/cargo/bin/coreutils")
# These load code, define functions or change how words and options are read.
_MEDDLING = re.compile(
    rb"LD_(?!LIBRARY_PATH$).*|BASH_(?!ENV$|LOADABLES_PATH$).*|MALLOC_.*|GLIBC_TUNABLES|GCONV_PATH|LOCPATH|NLSPATH"
    rb"|SHELLOPTS|BASHOPTS"
    rb"|CDPATH|GLOBIGNORE|EXECIGNORE|POSIXLY_CORRECT|POSIX_PEDANTIC|GREP_OPTIONS|AWKPATH|AWKLIBPATH|GAWK_.*"
    rb"|_POSIX2_VERSION",
    re.DOTALL,
)
# In others, such as GBK and Big5, a `\` or `|` can be the second byte of a character.
_SAFE_LOCALE = re.compile(rb"|C|POSIX|[\w-]+\.(?i:utf-?8)(?:@\w+)?")
# With the last two, bash takes itself for a remote shell and reads ~/.bashrc.
_START_UP = (b"BASH_ENV", b"SSH_CLIENT", b"SSH2_CLIENT")
# What the readers and shells load, and the folders where the loader also looks.
_LOADED = re.compile(
    rb"lib(?:c|m|dl|rt|pthread|acl|attr|cap|selinux|pcre.*|tinfo|ncurses|readline|gmp|mpfr|sigsegv|crypto|z|zstd"
    rb"|systemd|gcc_s|nss_.*)[.-].*|glibc-hwcaps|tls"
)
_HARMLESS_OPTIONS = frozenset(
    b"allexport braceexpand checkwinsize cmdhist complete_fullquote errexit expand_aliases extglob extquote "
    b"force_fignore globasciiranges globskipdots hashall histappend hostcomplete interactive-comments "
    b"interactive_comments noclobber noglob nounset patsub_replacement progcomp promptvars sourcepath".split()
)
_BUSYBOX = b"BusyBox v"
_MOST_PROGRAM_BYTES = 32 << 20
_MOST_FOLDERS = 8
_MOST_GLANCED_BYTES = 2048

# A working directory: its place, and whether the shell's own name for it is that place, free of symlinks.
_Folder = tuple[bytes, bool]


def _text_of(invocation: Invocation) -> Run | Plainness:
    """The command as it was read, or else why its text is not plain."""
    try:
        run = plain_argv(invocation.argv) if invocation.script is None else plain_script(invocation.script)
    except NotPlain as cause:
        return Plainness(why_not=str(cause))
    if invocation.stdin and (0 in invocation.stdin or not _is_one_program(run)):
        return Plainness(why_not="its input is binary or shared by several programs, so timing may matter")
    return run


def _is_one_program(run: Run) -> bool:
    return len(run.script) < 2 and all(map(_is_one_program, run.script))


def at_a_glance(invocation: Invocation) -> Plainness | None:
    """The verdict, if a short text alone gives it. Never slow."""
    text = _text_of(invocation) if sum(map(len, invocation.argv)) < _MOST_GLANCED_BYTES else None
    return text if isinstance(text, Plainness) else None


def plainness(store: Store, state: State, call: Call) -> Plainness:
    """Blocks."""
    if isinstance(run := _text_of(call.invocation), Plainness):
        return run
    config = state.config
    is_root = (call.action.user or config.user).partition(":")[0] in ("", "0", "root")
    given, cwd, shell = call.variables(config), call.cwd(config), None
    try:
        if call.action.session:
            shell = _undisturbing(shell_in(store, state, call.action.session))
            starting = _Check(store, state, dict(config.env), None, is_root=is_root)
            starting.loader(b"")
            starting.program(b"", "bash")
            given = {**shell.values(), **call.variables(replace(config, env=()))}
            cwd = given[b"PWD"] = cwd if call.action.cwd else shell.directory
        if given.get(b"PATH", b"") is None:
            raise NotPlain("shells differ in where they look for programs without a `PATH`")
        variables = {name: value for name, value in given.items() if value is not None}
        for name in (b"LANG", b"LC_ALL", b"LC_CTYPE"):
            if not (
                _SAFE_LOCALE.fullmatch(variables.get(name, b"")) or b"".join(call.invocation.argv).isascii()
            ):
                raise NotPlain(f"its text is not ASCII, and `{name.decode()}` is not a UTF-8 locale")
        check = _Check(store, state, variables, shell, is_root=is_root)
        place, entry = check.view.resolve(b"", cwd)
        if entry is None:
            raise NotPlain("its working directory is missing")
        check.loader(place)
        folder = (place, variables.get(b"PWD", place or b"/") == (place or b"/"))
        if shell:
            check.script(run.script, folder)
        else:
            if call.invocation.script is not None:
                check.program(place, "bash", required=False)
            check.run(run, folder)
    except NotPlain as cause:
        return Plainness(why_not=str(cause))
    except TrajCacheError:
        return Plainness(why_not="its state's files are not at hand to be checked")
    return Plainness(2 if check.reads_start_up_file else 1, piped=tuple(sorted(check.piped)), state=state.id)


def _undisturbing(shell: Shell | None) -> Shell:
    if shell is None:
        raise NotPlain("it opens a session, which reads start-up files")
    if shell.traps:
        raise NotPlain("its session has a trap")
    if unknown := shell.options_on - _HARMLESS_OPTIONS:
        raise NotPlain(f"its session has the option {shown(min(unknown).decode('latin-1'))}")
    if not shell.exports(b"PATH"):
        raise NotPlain("its session does not export `PATH`")
    return shell


class _Check:
    """Follows one command through every way that it can go. Its methods raise NotPlain."""

    def __init__(
        self,
        store: Store,
        state: State,
        variables: Mapping[bytes, bytes],
        shell: Shell | None,
        *,
        is_root: bool,
    ) -> None:
        self._store, self._variables, self._is_root = store, variables, is_root
        self._shell = shell
        self.view = FileView(store, state)
        self.reads_start_up_file = False
        self.piped: set[str] = set()
        # Nested shells would otherwise multiply each other's folders.
        self._checked: set[tuple[int, _Folder]] = set()

    def loader(self, place: bytes) -> None:
        for name in self._variables:
            if _MEDDLING.fullmatch(name):
                raise NotPlain(f"the variable {shown(name.decode('latin-1'))} is set")
        if not self.view.is_workspace and self.view.resolve(b"", b"/etc/ld.so.preload")[1]:
            raise NotPlain("the state has /etc/ld.so.preload")
        if search := self._variables.get(b"LD_LIBRARY_PATH"):
            for folder in re.split(b"[:;]", search):
                _, entry = self.view.resolve(place, folder)
                names = trees.entries(self._store, entry.listing) if entry and entry.listing else ()
                if folder[:1] != b"/" or b"$" in folder or any(_LOADED.fullmatch(name) for name, _ in names):
                    raise NotPlain(
                        f"`LD_LIBRARY_PATH` may replace a system library from {trees.show(folder)}"
                    )

    def run(self, run: Run, folder: _Folder) -> None:
        place = folder[0]
        if self._shell and self._shell.redefines(run.word.encode("latin-1")):
            raise NotPlain(f"its session redefines {shown(run.word)}")
        is_busybox = bool(run.program) and self.program(place, run.program)
        for glob in run.inert_globs:
            if self.view.matches(place, glob):
                raise NotPlain(f"the unquoted {shown(glob)} may match files")
        for reach, word in run.reads:
            # BusyBox's `grep -r` opens the symlinks that it passes.
            follows = is_busybox and reach == "tree" and run.program.endswith("grep")
            self._read(place, "links" if follows else reach, word)
        if run.script and (id(run), folder) not in self._checked:
            self._checked.add((id(run), folder))
            self.reads_start_up_file |= run.login or any(map(self._variables.get, _START_UP))
            self.script(run.script, folder)

    def program(self, place: bytes, program: str, *, required: bool = True) -> bool:
        """Says whether it is BusyBox."""
        spelled, name = program.encode("latin-1"), posixpath.basename(program)
        search = self._variables.get(b"PATH", DOCKER_VARIABLES[b"PATH"])
        if b"%" in search or b"~" in search:
            raise NotPlain("shells differ in how they read its `PATH`")
        marks = (_BUSYBOX, *(SHELL_MARKS.get(name) or (READERS[name].mark,)))
        for path in (
            [spelled] if "/" in program else [posixpath.join(each, spelled) for each in search.split(b":")]
        ):
            if found := self._identify(place, path, marks):
                real, mark = found
                if posixpath.dirname(real) not in _SYSTEM_FOLDERS or not mark:
                    raise NotPlain(
                        f"{shown(program)} is {trees.show(real)}, which is not the system's own `{name}`"
                    )
                return mark == _BUSYBOX
        if required:
            raise NotPlain(f"{shown(program)} is not installed")
        return False

    def _identify(self, place: bytes, path: bytes, marks: tuple[bytes, ...]) -> tuple[bytes, bytes] | None:
        """Where the path leads, if anything is there, and the first mark that it holds as an ELF program."""
        try:
            real, entry = self.view.resolve(place, path)
        except Outside as outside:
            real = os.path.realpath(outside.path)
            if not self.view.is_workspace or outside.path.startswith((b"/proc", b"/dev", b"/sys")):
                raise
            # The host's programs, which the fingerprint covers.
            try:
                status = os.stat(real)
            except OSError:
                return None
            is_program = status.st_mode & 0o170555 == 0o100555 and status.st_size < _MOST_PROGRAM_BYTES
            is_shown = outside.path.startswith((b"/usr/", b"/bin/", b"/sbin/", b"/opt/"))
            return real, _mark_on_host(real, status.st_ctime_ns, marks) if is_program and is_shown else b""
        if entry and entry.blob and entry.mode & 0o111 == 0o111 and entry.blob.size < _MOST_PROGRAM_BYTES:
            return real, _mark_in_store(self._store, entry.blob, marks)
        return (real, b"") if entry else None

    def _read(self, place: bytes, reach: Reach, word: str) -> None:
        matches = self.view.matches(place, word) if isinstance(word, Glob) else []
        if any(path[:1] == b"-" for path in matches):
            raise NotPlain(f"{shown(word)} matches a file whose name would be taken for an option")
        for path in (word.encode("latin-1"), *matches):
            self.view.check(place, path, reach)

    def script(self, runs: Sequence[Run], start: _Folder) -> None:
        """Keeps the folders that the shell may be in after a success and after a failure."""
        succeeded, failed, running = {start}, set[_Folder](), set[_Folder]()
        for at, run in enumerate(runs):
            if run.joint == "|":
                self.piped |= {posixpath.basename(each.program) or "sh" for each in (runs[at - 1], run)}
            elif run.joint == "&&":
                running, succeeded = succeeded, set()
            elif run.joint == "||":
                running, failed = failed, set()
            else:
                running, succeeded, failed = succeeded | failed, set(), set()
            if len(running) > _MOST_FOLDERS:
                raise NotPlain("it may change to too many folders to check")
            for folder in running:
                self.run(run, folder)
                entered = self._entered(folder, run.enters.encode("latin-1")) if run.enters else folder
                if entered:
                    succeeded.add(entered)
                if not (run.enters and entered and self._is_root):
                    failed.add(folder)

    def _entered(self, folder: _Folder, path: bytes) -> _Folder | None:
        place, entry = self.view.resolve(folder[0], path)
        is_literal = (folder[1] or path[:1] == b"/") and (place or b"/") == posixpath.normpath(
            posixpath.join(folder[0] or b"/", path)
        )
        # A shell takes `..` off the name by which it came, where other programs go up from where they are.
        if b".." in path.split(b"/") and not (is_literal and entry):
            raise NotPlain("it has `cd` to `..` by way of a symlink or a missing folder")
        return (place, is_literal) if entry and entry.listing else None


def _mark_in(program: bytes, marks: tuple[bytes, ...]) -> bytes:
    return next((mark for mark in marks if mark in program), b"") if program[:4] == b"\x7fELF" else b""


@lru_cache(maxsize=4096)
def _mark_in_store(store: Store, blob: Blob, marks: tuple[bytes, ...]) -> bytes:
    return _mark_in(blobs.read(store, blob), marks)


@lru_cache(maxsize=256)
def _mark_on_host(path: bytes, changed_ns: int, marks: tuple[bytes, ...]) -> bytes:
    try:
        return _mark_in(Path(os.fsdecode(path)).read_bytes(), marks)
    except OSError:
        return b""
