"""Many byte strings, searched for at a cost that does not grow with their number."""

from collections.abc import Iterator
from typing import Literal

# Up to this many, looking for each in turn is quicker.
_FEW = 12


class _Group:
    """Wherever a string of 2n - 1 bytes or more stands in a text, it covers one of the text's aligned words of n."""

    def __init__(self, code: Literal["Q", "I", "B"], size: int) -> None:
        self._code, self._size = code, size
        self.shortest = 2 * size - 1
        self._all: set[bytes] = set()
        # Where each word stands in the strings that have it, and their lengths. However many share a word,
        # they have few such shapes.
        self._by_word: dict[int, tuple[tuple[int, int], ...]] = {}

    def add(self, literal: bytes) -> None:
        self._all.add(literal)
        length, view = len(literal), memoryview(literal)
        for at in range(length - self.shortest, length - self._size + 1):  # Tokens of one issuer begin alike.
            shapes = self._by_word.get(word := view[at : at + self._size].cast(self._code)[0], ())
            if (at, length) not in shapes:
                self._by_word[word] = (*shapes, (at, length))

    def spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        if len(self._all) <= _FEW:
            for literal in self._all:
                start = 0
                while (start := text.find(literal, start) + 1) > 0:
                    yield start - 1, start - 1 + len(literal)
            return
        size = self._size
        words = memoryview(text)[: len(text) - len(text) % size].cast(self._code)
        if not self._by_word.keys().isdisjoint(words):
            for number, word in enumerate(words):
                for at, length in self._by_word.get(word, ()):
                    start = number * size - at
                    if 0 <= start <= len(text) - length and text[start : start + length] in self._all:
                        yield start, start + length


class Literals:
    def __init__(self) -> None:
        self._groups = [_Group("Q", 8), _Group("I", 4), _Group("B", 1)]
        self._used: dict[_Group, None] = {}

    def __bool__(self) -> bool:
        return bool(self._used)

    def add(self, literal: bytes) -> None:
        group = next(group for group in self._groups if len(literal) >= group.shortest)
        group.add(literal)
        self._used[group] = None

    def spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        for group in self._used:
            yield from group.spans(text)
