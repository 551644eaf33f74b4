"""Enough shell grammar to tell the programs that a script runs from the words that it only mentions.

Literal words, quotes, globs, pipes, lists and redirections are read exactly. All else is read roughly, and noted.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from msgspec import Struct

MOST_NESTING = 40
_OPERATOR = re.compile(r"<<<|<<-?|[<>]\(|\d*[<>][<>&|]?|&>>?|\|\||&&|;;|[;&|()\n]")
_BLANK = re.compile(r"(?:[ \t\r]|\\\n)+|#[^\n]*")
_UNQUOTED = re.compile(r"""[^ \t\r\n;&|()<>'"`$\\]+""")
_QUOTED = re.compile(r'[^"`$\\]+')
_VARIABLE = re.compile(r"\$\{?[#!]?(\w*)")
# Subscripts, offsets and the old `$[...]` are arithmetic, where a variable needs no `$`.
_SUBSCRIPT = re.compile(r"\$(?:\{[#!]?\w+(?:\[|:(?![-=+?]))|\[)([^\n\"]{0,100})")
_ESCAPED_QUOTE = re.compile(r"(?s)\$'((?:[^'\\]|\\.)*+)'?")
_PARENTHESIS = re.compile("[()]")
# A `$` before one of these stands for itself.
_LITERAL_DOLLAR = re.compile(r"\$(?:[ /|)^.,:;=+<>&%\]]|\\(?!\n)|\Z)")
_TILDE = re.compile(r"^~|^\w+\+?=(?:.*:)?~")
_JOINTS = ("|", "&&", "||")
_MOST_REMEMBERED_CHARACTERS = 4096


class TooDeep(Exception):
    pass


class Glob(str):
    """A word that the shell matches against files. `bare` is the word with a NUL for each quoted character."""

    bare: str


class Command(Struct):
    """A simple command. `fed` is its here-documents, and `upstream` the command that pipes into it.

    `joint` is the `|`, `&&` or `||` before it, if any. `redirections` has each operator with its word.
    """

    words: list[str] = []
    redirections: list[tuple[str, str]] = []
    joint: str = ""
    fed: list[str] = []
    upstream: "Command | None" = None


class Script:
    """Every command of a script, those in substitutions too, and every variable that it expands.

    Text that a shell would reject is read as far as it goes. `inexact` names the first thing that was read roughly.
    """

    def __init__(self, text: str, depth: int = 0) -> None:
        self.commands: list[Command] = []
        self.variables: set[str] = set()
        self.inexact = "a carriage return" if "\r" in text else ""
        self._text = text
        self._at = 0
        self._commands_until("", depth)

    def _note(self, construct: str) -> None:
        self.inexact = self.inexact or construct

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _begin(self, joint: str = "", upstream: Command | None = None) -> Command:
        self.commands.append(Command(joint=joint, upstream=upstream))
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
                elif redirection:
                    command.redirections.append((redirection, word))
                else:
                    command.words.append(word)
                redirection = ""
                continue
            operator = match[0]
            if redirection:
                self._note(f"`{redirection}` with no file")
            if operator in ("<(", ">("):
                self._note("a process substitution")
                self._commands_until(")", depth + 1)
                redirection = ""
            elif "<" in operator or ">" in operator:
                if operator.startswith("<<"):
                    self._note("a here-document")
                redirection = operator
            else:
                if operator not in (*_JOINTS, ";", "\n") or not (command.words or operator == "\n"):
                    self._note(
                        f"`{operator}`" if command.words or operator == "(" else f"a stray `{operator}`"
                    )
                if operator == "\n":
                    for reader, end, expands in documents:
                        reader.fed.append(self._document(end, expands, depth))
                    documents.clear()
                    if not (command.words or command.redirections):
                        continue
                elif operator == "(":
                    groups += 1
                    if self._text.startswith(")", self._at):
                        command.words.clear()  # A function's definition, not a call.
                elif operator == ")":
                    if not groups:
                        command.words.clear()  # A pattern of `case`.
                    groups = max(0, groups - 1)
                command = self._begin(
                    operator if operator in _JOINTS else "", command if operator == "|" else None
                )
        if redirection or (command.joint and not command.words):
            self._note("an unfinished command")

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
        self._note("arithmetic")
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
        parts, masks = [], []
        while self._at < len(self._text):
            if match := self._take(_UNQUOTED):
                parts.append(match[0])
                masks.append(match[0])
            elif (part := self._quoted(closer, depth)) is not None:
                parts.append(part)
                masks.append("\0" * len(part))
            else:
                break
        word, bare = "".join(parts), "".join(masks)
        if _TILDE.match(bare):
            self._note("`~`")
        if "{" in bare and re.search(r",|\.\.", bare[bare.index("{") : bare.rfind("}") + 1]):
            self._note("a brace expansion")
        if bare[:1] + bare[-1:] == "{}" and self._text.startswith(("<", ">"), self._at):
            self._note("a variable before a redirection")
        if "*" in bare or "?" in bare or 0 <= bare.find("[") < word.rfind("]"):
            word = Glob(word)
            word.bare = bare
        return word

    def _quoted(self, closer: str, depth: int) -> str | None:
        """The next part of a word, if that is quoted, escaped or expanded."""
        start, character = self._at, self._text[self._at]
        if character == "'":
            if (end := self._text.find("'", start + 1)) < 0:
                self._note("an unclosed quote")
                end = len(self._text)
            self._at = end + 1
            return self._text[start + 1 : end]
        if character == '"':
            self._at += 1
            return "".join(self._expanding('"', depth))
        if match := self._take(_ESCAPED_QUOTE):
            self._note("`$'`")
            return match[1].replace("\\n", "\n").replace("\\'", "'")
        if character not in "$`\\" or character == closer:
            return None
        part = self._expansion(depth).removeprefix("\\")
        if not part and self._text[self._at : self._at + 1] not in (" ", "\t"):
            self._note("a word that is continued on the next line")
        return part

    def _expanding(self, closer: str, depth: int) -> Iterator[str]:
        while self._at < len(self._text):
            if match := self._take(_QUOTED):
                yield match[0]
            elif closer and self._text.startswith('$"', self._at):
                self._at += 1
                yield "$"
            elif self._text[self._at] != '"':
                part = self._expansion(depth)
                yield part[1:] if part in ('\\"', "\\$", "\\`", "\\\\") else part
            else:
                self._at += 1
                if closer:
                    return
        self._note("an unclosed quote")

    def _expansion(self, depth: int) -> str:
        """Step over an escape, a variable or a substitution. What a substitution prints is unknown."""
        start = self._at
        if self._text[start] == "\\":
            self._at += 2
            return self._text[start : self._at].removesuffix("\\\n")
        if _LITERAL_DOLLAR.match(self._text, start):
            self._at += 1
            return "$"
        if self._take_arithmetic("$((", depth):
            return "0"
        for opener, closer in (("$(", ")"), ("`", "`")):
            if self._text.startswith(opener, start):
                self._note("a command substitution")
                self._at += len(opener)
                self._commands_until(closer, depth + 1)
                return "$_"
        if match := _SUBSCRIPT.match(self._text, start):
            self.variables.update(re.findall(r"\w+", match[1]))
        if match := self._take(_VARIABLE):
            self._note(f"`${match[1][:40]}`")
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


_remembered = lru_cache(maxsize=256)(Script)


def read_script(text: str, depth: int) -> Script:
    """Short scripts are read once for all who ask, so leave the result as it is. Raises TooDeep."""
    return (Script if len(text) > _MOST_REMEMBERED_CHARACTERS else _remembered)(text, depth)
