"""The toolbox: from an action to the program that runs it, and to what may be assumed about that run."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trajcache.actions import EXEC_TOOL, Action, Reuse
from trajcache.annotations import Annotations, Claims, Parameter, Tool
from trajcache.edits import EDIT_TOOLS, edit_of
from trajcache.errors import InvalidInput
from trajcache.hashing import Domain
from trajcache.text.documents import read_bytes, refuse, suggestion
from trajcache.tools.arguments import argument_problem, as_bytes, placeholder
from trajcache.tools.nondeterminism import NO_SIGNS, Signs, signs_in_argv, signs_in_script
from trajcache.tools.reading import read_tools
from trajcache.tools.shipped import SHELL_TOOL, SHIPPED_TOOLS
from trajcache.tools.volatile import Volatile

# Linux's MAX_ARG_STRLEN, less the final NUL.
MOST_WORD_BYTES = 128 * 1024 - 1
_SESSION_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_DEFINITION = Domain("tool definition")
_EDITS = dict.fromkeys(EDIT_TOOLS, Tool(mutates=True, deterministic=True))


class Invocation(Struct, frozen=True):
    """One call, ready to run. `env` is what the tool adds to the action's own; `stdin` is the whole input.

    `script` is the command line of the `sh` tool, or of any step in a session.
    """

    argv: tuple[bytes, ...]
    env: dict[bytes, bytes]
    stdin: bytes
    definition: bytes
    deterministic: bool | None
    why_not_deterministic: str
    mutates: bool | None
    reuse: Reuse | None
    volatile: Volatile
    signs: Signs
    script: bytes | None


def _template(text: str) -> bytes | str:
    """Bytes stand for themselves, and a string for the argument of that name."""
    return placeholder(text) or text.encode()


class _Prepared:
    """One tool, with everything worked out that does not depend on the call."""

    def __init__(self, name: str, tool: Tool, trusted: bool) -> None:
        self.name = name
        self.tool = tool
        # The claims are included, so that correcting one abandons the results that were stored on its word.
        self.definition = _DEFINITION.of(name, _meaning(tool))
        self.parameters = tool.parameters
        self.takes_anything = tool.args is None and tool.run is None and name != EXEC_TOOL
        self.run = [_template(word) for word in tool.run or ()]
        self.env = {variable.encode(): _template(value) for variable, value in tool.env.items()}
        self.stdin = None if tool.stdin is None else _template(tool.stdin)
        self.volatile = Volatile.of(tool.volatile)
        self.mutates = tool.mutates if trusted else None
        self.deterministic = tool.deterministic if trusted or tool.deterministic is False else None
        self.is_shell = name == SHELL_TOOL and tool.run == SHIPPED_TOOLS[name].run
        # An author can vouch for the program that they chose, but not for whatever a caller sends.
        self.scanned = self.deterministic is None or name in (EXEC_TOOL, SHELL_TOOL)

    def refuse(self, field: str, problem: str) -> NoReturn:
        refuse(f"tool {self.name!r}", field, problem)

    def arguments(self, action: Action) -> dict[str, Any]:
        given = action.args
        if bool(action.argv) != (self.name == EXEC_TOOL):
            self.refuse("argv", "only exec takes argv; use args" if action.argv else "missing")
        if self.takes_anything:
            return given
        for name in given:
            if name not in self.parameters:
                self.refuse(f"args.{name}", "unknown" + suggestion(name, self.parameters))
        values = {}
        for name, parameter in self.parameters.items():
            value = given.get(name)
            if value is None:
                value = parameter.default
            if value is None:
                if parameter.required:
                    self.refuse(f"args.{name}", "missing")
            elif problem := argument_problem(parameter, value):
                self.refuse(f"args.{name}", problem)
            else:
                values[name] = value
        return values

    def word(self, word: bytes, field: str) -> bytes:
        if 0 in word:
            self.refuse(field, "holds a NUL character, which no program can be given")
        if len(word) > MOST_WORD_BYTES:
            self.refuse(field, "longer than the 128 KiB that Linux allows; send it as stdin or a file")
        return word

    def in_session(self, action: Action, script: bytes | None) -> bytes:
        if not _SESSION_NAME.fullmatch(action.session):
            self.refuse("session", "a name has 1 to 64 letters, digits, dots, dashes and underscores")
        if script is None and self.name != EXEC_TOOL:
            self.refuse("session", "only sh and exec run in a session")
        words = (b"'%b'" % word.replace(b"'", b"'\\''") for word in action.argv)
        return b" ".join(words) if script is None else script

    def invoke(self, action: Action) -> Invocation:
        values = self.arguments(action)
        argv = [self.word(word, "argv") for word in action.argv]
        for part in self.run:
            if isinstance(part, bytes):
                argv.append(part)
            elif part in values:
                for item in values[part] if self.parameters[part].type == "list" else (values[part],):
                    argv.append(self.word(as_bytes(item), f"args.{part}"))
        env = {}
        for variable, part in self.env.items():
            if isinstance(part, bytes):
                env[variable] = part
            elif part in values:
                env[variable] = self.word(as_bytes(values[part]), f"args.{part}")
        stdin = action.stdin
        if self.stdin is not None:
            if stdin:
                self.refuse("stdin", "the tool makes its own standard input")
            stdin = self.stdin if isinstance(self.stdin, bytes) else as_bytes(values.get(self.stdin, ""))
        # A file may give `sh` a `command` of another type, which makes more words or none.
        script, signs = argv[-1] if self.is_shell and len(argv) == len(self.run) else None, NO_SIGNS
        if self.scanned:
            signs = signs_in_argv(argv, stdin) if script is None else signs_in_script(script, stdin)
        if action.session:
            script = self.in_session(action, script)
        why = signs.unrepeatable
        if self.deterministic is False:
            why = f"the tool `{self.name}` is declared not deterministic"
        deterministic = False if why else self.deterministic
        return Invocation(
            tuple(argv),
            env,
            stdin,
            self.definition,
            deterministic,
            why,
            self.mutates,
            self.tool.reuse,
            self.volatile,
            signs,
            script,
        )


def _meaning(tool: Tool) -> Tool:
    """The tool without what changes no run: descriptions, shorthand, the reuse policy and volatile patterns."""
    parameters = {name: replace(parameter, description="") for name, parameter in tool.parameters.items()}
    return replace(
        tool,
        description="",
        reuse=None,
        volatile=[],
        args=parameters,
        commutes_with=tool.commutations,
        inverse_of=tool.inverses,
    )


class Toolbox:
    """Every tool that actions may name. Immutable, so threads can share one."""

    def __init__(self, tools: Mapping[str, Tool], distrusted: frozenset[str] = frozenset()) -> None:
        self.tools = tools
        self.distrusted = distrusted
        self.claims = Claims(tools, distrusted)
        self._prepared = {
            name: _Prepared(name, tool, name not in distrusted)
            for name, tool in (dict(tools) | _EDITS).items()
        }
        self.definitions = {name: prepared.definition for name, prepared in self._prepared.items()}
        self.volatile_digests = {name: prepared.volatile.digest for name, prepared in self._prepared.items()}

    @classmethod
    def load(cls, path: Path | None) -> Self:
        """The shipped tools, and those of an annotations file or an MCP tool list."""
        return cls(SHIPPED_TOOLS) if path is None else cls.from_json(read_bytes(path), str(path))

    @classmethod
    def from_json(cls, data: bytes, source: str) -> Self:
        return cls(read_tools(data, source))

    def to_json(self) -> bytes:
        """An annotations file of every tool as declared. Distrust is not part of it."""
        return msgspec.json.encode(Annotations(dict(self.tools)))

    def distrusting(self, tools: frozenset[str]) -> Self:
        """Count the claims by and about exactly these tools as undeclared."""
        return self if tools == self.distrusted else type(self)(self.tools, tools)

    def resolve(self, action: Action) -> Invocation:
        """Raises InvalidInput for an unknown tool, one that has no `run`, or bad arguments."""
        invocation = self._tool(action.tool).invoke(action)
        if action.tool in EDIT_TOOLS:
            edit_of(action)
        elif not invocation.argv:
            raise InvalidInput(f"tool {action.tool!r} cannot be run here: its definition has no `run`")
        return invocation

    def describe(self, action: Action) -> Invocation:
        """As `resolve`, for a step that someone else runs: a tool with no `run` gets an empty argv."""
        return self._tool(action.tool).invoke(action)

    def arguments(self, action: Action) -> dict[str, Any]:
        """The action's arguments, checked, with defaults filled in."""
        return self._tool(action.tool).arguments(action)

    def parameters(self, tool: str) -> Mapping[str, Parameter]:
        return self._tool(tool).parameters

    def unknown(self, name: str) -> InvalidInput:
        return InvalidInput(f"unknown tool {name[:100]!r}{suggestion(name, self.tools)}")

    def _tool(self, name: str) -> _Prepared:
        try:
            return self._prepared[name]
        except KeyError:
            raise self.unknown(name) from None
