"""Cuts data into pieces of a given size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def split(data: bytes, size: int) -> Iterator[bytes]:
    return (data[at : at + size] for at in range(0, len(data), size))


def grouped(items: Iterable[T], size_of: Callable[[T], int], full: int) -> Iterator[list[T]]:
    """Runs of neighbours, each of which ends once its size has reached `full`."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= full:
            yield group
            group, size = [], 0
    if group:
        yield group
