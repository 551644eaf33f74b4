"""The kinds of name. Each is its own type and has its own spelling, so one never passes for another."""

import re
from typing import ClassVar, Self

from trajcache.errors import InvalidInput


class Name(str):
    """Text that is checked when it is made. `raw` is its compact form, for keys and hashes."""

    __slots__ = ()
    spelling: ClassVar[re.Pattern[str]]
    noun: ClassVar[str]
    prefix: ClassVar[str] = ""

    def __new__(cls, text: str) -> Self:
        if not cls.spelling.fullmatch(text):
            raise InvalidInput(f"{text[:140]!r} is not a {cls.noun}")
        return str.__new__(cls, text)

    @classmethod
    def from_raw(cls, raw: bytes) -> Self:
        return cls(cls.spell(raw))

    @classmethod
    def spell(cls, raw: bytes) -> str:
        return cls.prefix + raw.hex()

    @property
    def raw(self) -> bytes:
        return bytes.fromhex(self[len(self.prefix) :])


class ContentName(Name):
    """The hash of a state without its file times. Known after the work."""

    __slots__ = ()
    spelling = re.compile("[0-9a-f]{64}")
    noun = "content name"


class StateId(Name):
    """A content name and the stamp that pins the file times."""

    __slots__ = ()
    spelling = re.compile(r"[0-9a-f]{64}\.[0-9a-f]{32}")
    noun = "state id"

    @classmethod
    def spell(cls, raw: bytes) -> str:
        return raw.hex(".", -32)

    @property
    def raw(self) -> bytes:
        return bytes.fromhex(self.replace(".", ""))

    @property
    def content(self) -> ContentName:
        return str.__new__(ContentName, self[:64])

    @property
    def stamp(self) -> bytes:
        """Within one store it identifies the state, because it hashes the content too."""
        return bytes.fromhex(self[65:])


class ProvenanceName(Name):
    """The hash of a base, an environment and a canonical action sequence. Known before the work."""

    __slots__ = ()
    spelling = re.compile("p-[0-9a-f]{64}")
    noun = "provenance name"
    prefix = "p-"


class BranchId(Name):
    __slots__ = ()
    spelling = re.compile("b-[0-9a-f]{24}")
    noun = "branch id"
    prefix = "b-"
