"""What must be known of a Dockerfile to make other builders treat it as Docker does."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from trajcache.text.documents import read_bytes

_ESCAPE_DIRECTIVE = re.compile(r"(?i)\A\ufeff?(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*([`\\])")
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\S)+""")
_HERE_DOCUMENT = re.compile(r"""\d*<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")
_SOURCE_FLAG = re.compile(r"--from=|--mount=(?:\S*,)?from=")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_NAMES_A_REGISTRY = re.compile(r"(localhost|[^/]*[.:][^/]*)/")


class _Instruction(NamedTuple):
    """Each word comes with its offset in the file."""

    keyword: str
    line: int
    words: list[tuple[int, str]]
    has_here_document: bool


class Dockerfile:
    def __init__(self, text: str) -> None:
        self._text = text
        self._instructions = list(_instructions(text))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(read_bytes(path).decode(errors="surrogateescape"))

    @property
    def here_document_line(self) -> int | None:
        return next((each.line for each in self._instructions if each.has_here_document), None)

    def qualified(self, registry_of: Callable[[str], str]) -> str:
        """The text, with a registry before each image's name that has none."""
        pieces, done = [], 0
        for offset, name in self._images():
            # A variable that only the builder knows may make this a stage's name.
            if not (_NAMES_A_REGISTRY.match(name) or "$" in name.partition(":")[0]):
                pieces += [self._text[done:offset], registry_of(name), "/"]
                done = offset
        return "".join([*pieces, self._text[done:]])

    def _images(self) -> Iterator[tuple[int, str]]:
        arguments: dict[str, str] = {}
        stages, in_stage = {"scratch", ""}, False
        every_stage = stages | {_stage_name(each) for each in self._instructions}
        for instruction in self._instructions:
            words = instruction.words
            if instruction.keyword == "ARG" and not in_stage:
                for _, word in words:
                    name, equals, default = word.partition("=")
                    if equals:
                        arguments[name] = _expanded(default, arguments)
            elif instruction.keyword == "FROM":
                offset, word = _base(instruction)
                if (name := _expanded(word, arguments)).lower() not in stages:
                    yield offset, name
                stages.add(_stage_name(instruction))
                in_stage = True
            elif instruction.keyword in ("COPY", "RUN"):
                for offset, word in words:
                    if not word.startswith("--"):
                        break
                    if flag := _SOURCE_FLAG.match(word):
                        name = word[flag.end() :].partition(",")[0].strip("\"'")
                        if name.lower() not in every_stage and not name.isdigit():
                            yield offset + flag.end(), name


def _base(instruction: _Instruction) -> tuple[int, str]:
    return next((each for each in instruction.words if not each[1].startswith("--")), (0, ""))


def _stage_name(instruction: _Instruction) -> str:
    words = [word.lower() for _, word in instruction.words]
    return words[-1] if instruction.keyword == "FROM" and words[-2:-1] == ["as"] else ""


def _expanded(word: str, arguments: Mapping[str, str]) -> str:
    def value(use: re.Match[str]) -> str:
        given = arguments.get(use[1] or use[2])
        if use[3] is not None:
            return given or use[3]
        return use[0] if given is None else given

    return _VARIABLE.sub(value, re.sub("[\"']", "", word))


def _instructions(text: str) -> Iterator[_Instruction]:
    escape = found[1] if (found := _ESCAPE_DIRECTIVE.match(text)) else "\\"
    # Continuations and comments become spaces, so that offsets stay those of the file.
    joined: list[str] = []
    awaited: list[tuple[str, str]] = []
    start = first_line = 0
    for number, match in enumerate(re.finditer(r".*\n?", text), 1):
        line = match[0].replace("\ufeff", " ")
        if awaited:
            indent, terminator = awaited[0]
            if line.rstrip("\r\n").lstrip(indent) == terminator:
                del awaited[0]
            continue
        if not joined:
            start, first_line = match.start(), number
        if match[0] and line.lstrip()[:1] in ("", "#"):
            joined += [" " * len(line)] * bool(joined)
        elif line.rstrip().endswith(escape):
            joined.append(line.rstrip()[:-1].ljust(len(line)))
        elif words := [(start + word.start(), word[0]) for word in _WORD.finditer("".join([*joined, line]))]:
            keyword, joined = words[0][1].upper(), []
            if keyword in ("RUN", "COPY", "ADD"):
                openings = filter(None, (_HERE_DOCUMENT.fullmatch(word) for _, word in words))
                awaited = [("\t" if opening[1] else "", opening[3]) for opening in openings]
            yield _Instruction(keyword, first_line, words[1:], bool(awaited))
