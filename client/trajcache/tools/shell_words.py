"""Enough shell grammar to tell the programs that a script runs from the words that it only mentions."""

import re
from collections.abc import Iterator

from msgspec import Struct

MOST_NESTING = 40
_OPERATOR = re.compile(r"<<<|<<-?|[<>]\(|\d*[<>][<>&|]?|&>>?|\|\||&&|;;|[;&|()\n]")
_BLANK = re.compile(r"(?:[ \t\r]|\\\n)+|#[^\n]*")
_PLAIN = re.compile(r"""[^ \t\r\n;&|()<>'"`$\\]+""")
_QUOTED = re.compile(r'[^"`$\\]+')
_VARIABLE = re.compile(r"\$\{?[#!]?(\w*)")
# Subscripts, offsets and the old `$[...]` are arithmetic, where a variable needs no `$`.
_SUBSCRIPT = re.compile(r"\$(?:\{[#!]?\w+(?:\[|:(?![-=+?]))|\[)([^\n\"]{0,100})")
_ESCAPED_QUOTE = re.compile(r"(?s)\$'((?:[^'\\]|\\.)*+)'?")
_PARENTHESIS = re.compile("[()]")


class TooDeep(Exception):
    pass


class Command(Struct):
    """A simple command. `fed` is its here-documents, and `upstream` the command that pipes into it."""

    words: list[str] = []
    files: list[str] = []
    fed: list[str] = []
    upstream: "Command | None" = None


class Script:
    """Every command of a script, those in substitutions too, and every variable that it expands.

    Text that a shell would reject is read as far as it goes.
    """

    def __init__(self, text: str, depth: int = 0) -> None:
        self.commands: list[Command] = []
        self.variables: set[str] = set()
        self._text = text
        self._at = 0
        self._commands_until("", depth)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _begin(self, upstream: Command | None = None) -> Command:
        self.commands.append(Command(upstream=upstream))
        return self.commands[-1]

    def _commands_until(self, closer: str, depth: int) -> None:
        if depth > MOST_NESTING:
            raise TooDeep
        command, redirection, groups = self._begin(), "", 0
        documents: list[tuple[Command, str, bool]] = []
        while self._at < len(self._text):
            if self._take(_BLANK) or self._take_arithmetic("((", depth):
                continue
            if self._text[self._at] == closer and (closer == "`" or not groups):
                self._at += 1
                return
            if not (match := self._take(_OPERATOR)):
                start = self._at
                word = self._word(closer, depth)
                if redirection == "<<<":
                    command.fed.append(word)
                elif redirection.startswith("<<"):
                    documents.append((command, word, word == self._text[start : self._at]))
                else:
                    (command.files if redirection else command.words).append(word)
                redirection = ""
            elif (operator := match[0]) in ("<(", ">("):
                self._commands_until(")", depth + 1)
                redirection = ""
            elif "<" in operator or ">" in operator:
                redirection = operator
            else:
                if operator == "\n":
                    for reader, end, expands in documents:
                        reader.fed.append(self._document(end, expands, depth))
                    documents.clear()
                elif operator == "(":
                    groups += 1
                    if self._text.startswith(")", self._at):
                        command.words.clear()  # A function's definition, not a call.
                elif operator == ")":
                    if not groups:
                        command.words.clear()  # A pattern of `case`.
                    groups = max(0, groups - 1)
                command = self._begin(command if operator == "|" else None)

    def _take_arithmetic(self, opener: str, depth: int) -> bool:
        """Only if the two parentheses close together. Otherwise they are subshells."""
        if not self._text.startswith(opener, self._at):
            return False
        start, unclosed = self._at + len(opener), 1
        for match in _PARENTHESIS.finditer(self._text, start):
            unclosed += 1 if match[0] == "(" else -1
            if depth + unclosed > MOST_NESTING:
                raise TooDeep
            if not unclosed:
                break
        if unclosed or not self._text.startswith(")", match.end()):
            return False
        body, self._at = self._text[start : match.start()], match.end() + 1
        self.variables.update(re.findall(r"\w+", body))
        self._expand(body, depth)
        return True

    def _expand(self, body: str, depth: int) -> None:
        outer = self._text, self._at
        self._text, self._at = body, 0
        list(self._expanding("", depth + 1))
        self._text, self._at = outer

    def _word(self, closer: str, depth: int) -> str:
        parts = []
        while self._at < len(self._text):
            character = self._text[self._at]
            if match := self._take(_PLAIN):
                parts.append(match[0])
            elif character == "'":
                end = self._text.find("'", self._at + 1)
                end = len(self._text) if end < 0 else end
                parts.append(self._text[self._at + 1 : end])
                self._at = end + 1
            elif character == '"':
                self._at += 1
                parts.extend(self._expanding('"', depth))
            elif match := self._take(_ESCAPED_QUOTE):
                parts.append(match[1].replace("\\n", "\n").replace("\\'", "'"))
            elif character in "$`\\" and character != closer:
                parts.append(self._expansion(depth).removeprefix("\\"))
            else:
                break
        return "".join(parts)

    def _expanding(self, closer: str, depth: int) -> Iterator[str]:
        while self._at < len(self._text):
            if match := self._take(_QUOTED):
                yield match[0]
            elif self._text[self._at] != '"':
                part = self._expansion(depth)
                yield part[1:] if part in ('\\"', "\\$", "\\`", "\\\\") else part
            else:
                self._at += 1
                if closer:
                    return

    def _expansion(self, depth: int) -> str:
        """Step over an escape, a variable or a substitution. What a substitution prints is unknown."""
        start = self._at
        if self._text[start] == "\\":
            self._at += 2
            return self._text[start : self._at].removesuffix("\\\n")
        if self._take_arithmetic("$((", depth):
            return "0"
        for opener, closer in (("$(", ")"), ("`", "`")):
            if self._text.startswith(opener, start):
                self._at += len(opener)
                self._commands_until(closer, depth + 1)
                return "$_"
        if match := _SUBSCRIPT.match(self._text, start):
            self.variables.update(re.findall(r"\w+", match[1]))
        if match := self._take(_VARIABLE):
            self.variables.add(match[1])
        return self._text[start : self._at]

    def _document(self, end: str, expands: bool, depth: int) -> str:
        text, start = self._text, self._at
        last = re.compile(rf"^\t*{re.escape(end)}\r?$", re.MULTILINE).search(text, start)
        body = text[start : last.start() if last else len(text)]
        if expands:
            self._expand(body, depth)
        self._at = last.end() if last else len(text)
        return body
