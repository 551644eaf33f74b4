"""The words of our types, and the enums of the messages."""

from typing import get_args

import pytest

from trajcache import wire
from trajcache.actions import Reuse
from trajcache.history import Ending, Owner, Status


@pytest.mark.parametrize(
    ("words", "numbers"),
    [(Reuse, wire.REUSE), (Status, wire.STATUS), (Ending, wire.ENDING), (Owner, wire.OWNER)],
)
def test_an_enum_has_exactly_the_words_of_its_type(words, numbers):
    assert numbers.keys() - {None} == set(get_args(words))
