"""The commands and code that the manual shows, for tests to run."""

import re

from tests.support import CHECKOUT


def blocks(page: str, language: str) -> list[str]:
    """A page's fenced blocks in that language, in order. There must be some."""
    found = re.findall(f"(?s)```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text())
    assert found, f"{page} has no {language} block"
    return found
