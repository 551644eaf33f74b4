"""What a tool's author says about it: how it runs, and five claims that are true, false or undeclared.

This module imports nothing else of the project, so any cache or agent framework can adopt it.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

ArgType = Literal["string", "path", "integer", "number", "boolean", "list", "json"]
ArgNames = str | Annotated[list[str], Meta(min_length=1)]
ArgPairs = tuple[tuple[str, str], ...]


class _Record(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Parameter(_Record, frozen=True):
    """One argument of a tool. A string must match the whole of `pattern`."""

    type: ArgType = "string"
    required: bool = True
    default: Any = None
    pattern: str | None = None
    description: str = ""


class Different(_Record, frozen=True):
    """Two calls commute when no value of this tool's `different` is a value of the other's `from`."""

    different: ArgNames
    other: ArgNames | None = field(default=None, name="from")

    @property
    def mine(self) -> tuple[str, ...]:
        return _names(self.different)

    @property
    def theirs(self) -> tuple[str, ...]:
        return _names(self.other or self.different)


class Same(_Record, frozen=True):
    """A call undoes another when these arguments match. An object maps this tool's names to the other's."""

    same: ArgNames | Annotated[dict[str, str], Meta(min_length=1)]

    @property
    def pairs(self) -> ArgPairs:
        if isinstance(self.same, dict):
            return tuple(self.same.items())
        return tuple((name, name) for name in _names(self.same))


class VolatilePath(_Record, frozen=True):
    """A glob for caches whose files may differ between two runs that agree. A relative one matches in any folder."""

    path: Annotated[str, Meta(pattern="[^/*]")]


class Tool(_Record, frozen=True):
    """How a tool runs and what it promises. In `run`, `env` and `stdin`, "{name}" is an argument's value."""

    description: str = ""
    run: Annotated[list[str], Meta(min_length=1)] | None = None
    args: dict[str, ArgType | Parameter] | None = None
    env: dict[str, str] = {}
    stdin: str | None = None
    mutates: bool | None = None
    idempotent: bool | None = None
    deterministic: bool | None = None
    commutes_with: str | list[str] | dict[str, bool | Different | None] | None = None
    inverse_of: str | list[str] | dict[str, bool | Same | None] | None = None
    reuse: Literal["safe", "confirmed", "first", "never"] | None = None
    volatile: list[str | VolatilePath] = []

    @property
    def parameters(self) -> dict[str, Parameter]:
        declared = self.args or {}
        return {name: Parameter(kind) if isinstance(kind, str) else kind for name, kind in declared.items()}

    @property
    def commutations(self) -> Mapping[str, bool | Different]:
        return _by_tool(self.commutes_with)

    @property
    def inverses(self) -> Mapping[str, bool | Same]:
        return _by_tool(self.inverse_of)


class Annotations(_Record, frozen=True):
    """A file of tool definitions and annotations."""

    tools: dict[str, Tool]
    description: str = ""
    schema: str = field(default="", name="$schema")


def _names(names: str | list[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _by_tool(claims: str | list[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    if isinstance(claims, str | list):
        return dict.fromkeys(_names(claims), True)
    return {name: claim for name, claim in (claims or {}).items() if claim is not None}


class Contradiction(Struct, frozen=True):
    """Claims that cannot all hold. `outcome` says which of them still count."""

    tool: str
    problem: str
    outcome: str

    def __str__(self) -> str:
        return f"{self.tool}: {self.problem}; {self.outcome}"


class Claims:
    """The claims that count: those of trusted tools, less the ones that another claim contradicts.

    `commuting[a][b]` lists the pairs (arguments of a, arguments of b) that must share no value; an empty
    list means always. `undoing[b][a]` pairs the arguments on which b undoes a; None means all of them.
    """

    def __init__(self, tools: Mapping[str, Tool], distrusted: frozenset[str] = frozenset()) -> None:
        self._tools = {name: tool for name, tool in tools.items() if name not in distrusted}
        self.reads = {name for name, tool in self._tools.items() if tool.mutates is False}
        self.idempotent = {name for name, tool in self._tools.items() if tool.idempotent}
        self.commuting: dict[str, dict[str, list[tuple[tuple[str, ...], tuple[str, ...]]]]] = {}
        self.undoing: dict[str, dict[str, ArgPairs | None]] = {}
        self.contradictions: list[Contradiction] = []
        for name, tool in self._tools.items():
            for other, commutes in tool.commutations.items():
                if commutes and other in self._tools:
                    self._add_commutation(name, other, commutes)
            for other, undoes in tool.inverses.items():
                if undoes and other in self._tools:
                    self._add_inverse(name, other, undoes)
        self.related = {*self.commuting, *self.undoing, *(a for b in self.undoing.values() for a in b)}
        self.shaping = self.reads | self.idempotent | self.related

    def _add_commutation(self, name: str, other: str, claim: bool | Different) -> None:
        if self._tools[other].commutations.get(name) is False:
            problem = f"it claims to commute with {other}, which denies it"
            self.contradictions.append(Contradiction(name, problem, "they are not reordered"))
            return
        forward = self.commuting.setdefault(name, {}).setdefault(other, [])
        backward = self.commuting.setdefault(other, {}).setdefault(name, [])
        if isinstance(claim, Different):
            forward.append((claim.mine, claim.theirs))
            backward.append((claim.theirs, claim.mine))

    def _add_inverse(self, name: str, other: str, claim: bool | Same) -> None:
        pair = list(dict.fromkeys((other, name)))
        if reads := [tool for tool in pair if self._tools[tool].mutates is False]:
            problem = f"it claims to undo {other}, but {reads[0]} claims to change nothing"
            self.reads.difference_update(pair)
            self.contradictions.append(Contradiction(name, problem, "calls of both are kept"))
        elif repeatable := [tool for tool in pair if tool in self.idempotent]:
            # If aa = a and ab = nothing, then aab is both a and nothing.
            problem = (
                f"it claims to undo {other}, but {repeatable[0]} is idempotent, "
                "so one of the pair can do nothing while the other does something"
            )
            self.contradictions.append(Contradiction(name, problem, "the pair is not cancelled"))
        else:
            self.undoing.setdefault(name, {})[other] = claim.pairs if isinstance(claim, Same) else None


class _McpHints(Struct, rename="camel"):
    read_only_hint: bool | None = None
    idempotent_hint: bool | None = None


class _McpSchema(Struct):
    properties: dict[str, Any] = {}
    required: list[str] = []


class McpTool(Struct, rename="camel"):
    """One entry of an MCP `tools/list` answer. No hint covers determinism or commutation."""

    name: str
    input_schema: _McpSchema
    description: str | None = None
    annotations: _McpHints | None = None

    def as_tool(self) -> Tool:
        hints, schema = self.annotations or _McpHints(), self.input_schema
        return Tool(
            description=self.description or "",
            args={name: Parameter("json", required=name in schema.required) for name in schema.properties},
            mutates=None if hints.read_only_hint is None else not hints.read_only_hint,
            idempotent=hints.idempotent_hint,
        )
